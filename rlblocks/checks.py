"""Checks of arguments, with errors that name the argument."""

import difflib
import inspect
import math
import numbers
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import attrs
import torch

Class = TypeVar("Class", bound=type)
_graphs: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if type(value) is int and value >= least:
        return value
    kind = "a positive integer" if least == 1 else f"an integer of at least {least}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be {kind}, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be {kind}, got {value}")
    return int(value)


def real_number(name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    if isinstance(value, torch.Tensor) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (math.isfinite(value) and least <= float(value) <= most):
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be finite and {bounds}, got {value}")
    return float(value)


def one_of(name: str, value: Any, *choices: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def setting(check: Callable[..., Any], *bounds: Any, **options: Any) -> Any:
    """An attrs field whose every value goes through `check`."""

    def convert(value: Any, field: Any) -> Any:
        return check(field.name, value, *bounds)

    return attrs.field(converter=attrs.Converter(convert, takes_field=True), **options)


def explains_settings(kind: Class) -> Class:
    """Has an attrs class say what to do about a setting that cannot be assigned."""
    assign: Any = kind.__setattr__
    known = list(inspect.signature(kind).parameters)
    # A setting with a hook of its own is fixed, or lives in a tensor that a graph sees.
    on_the_host = [field.name for field in attrs.fields(kind) if field.on_setattr is None]

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name in on_the_host and name in known and value != getattr(self, name, value):
            refuse_under_graphs(self, f"set {name}")
        try:
            assign(self, name, value)
        except AttributeError as error:
            block = type(self).__name__
            if name in known:
                raise AttributeError(f"{name} is fixed: build a new {block}({name}=...)") from error
            raise AttributeError(f"in {block}, {not_among('setting', name, known)}") from error

    kind.__setattr__ = __setattr__  # type: ignore[method-assign, assignment]
    return kind


def guard_settings(block: Any, graphs: Any) -> None:
    """Notes that the `graphs` of a table may repeat calls of `block`."""
    if _can_guard(block):
        _graphs.setdefault(block, weakref.WeakSet()).add(graphs)


def refuse_under_graphs(block: Any, change: str) -> None:
    """Raises `ValueError` if a graph would go on without this `change` of a block's setting."""
    for graphs in _graphs.get(block, ()) if _can_guard(block) else ():
        graphs.refuse(change)


def _can_guard(block: Any) -> bool:
    return type(block).__hash__ is object.__hash__ and hasattr(block, "__weakref__")


def require_setting(owner: Any, kind: type, name: str, advice: str) -> None:
    """Refuses to assign a name that `kind` would never read. A subclass may have a use for it."""
    if name.startswith("_"):
        return
    known = getattr(type(owner), name, None)
    is_read_only = isinstance(known, property) and known.fset is None
    if is_read_only or name in inspect.get_annotations(kind):
        raise AttributeError(f"{name} is fixed: build a new {kind.__name__}")
    if known is None and type(owner) is kind:
        raise AttributeError(f"{kind.__name__} has no setting {name!r}: {advice}")


def not_among(kind: str, name: Any, known: Iterable[str]) -> str:
    """The message for a name that is not there, with the nearest that is."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
    return f"there is no {kind} {name!r}, only {names}{hint}"


def optional(check: Callable[..., Any]) -> Callable[..., Any]:
    """`check`, letting `None` pass."""
    return lambda name, value, *bounds: None if value is None else check(name, value, *bounds)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def field_names(name: str, value: Any) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, list | tuple) else (None,)
    if not all(isinstance(each, str) for each in names):
        raise TypeError(f"{name} must be a list of field names, got {value!r}")
    return names


def fractions(name: str, shares: Any, count: int, part: str) -> tuple[float, ...]:
    """`count` shares, one for each `part`, scaled to a sum of 1."""
    if not isinstance(shares, Iterable) or isinstance(shares, Mapping):
        raise TypeError(f"{name} must be a list of one number a {part}, got {shares!r}")
    given = [real_number(f"{name}[{at}]", share) for at, share in enumerate(shares)]
    if len(given) != count or not 0 < sum(given) < math.inf:
        raise ValueError(f"{name} must be {count} numbers, not all 0; got {given}")
    return tuple(number / sum(given) for number in given)


def on_host(values: torch.Tensor) -> bool:
    """Whether a look at `values` is free: no device to wait for, and no graph to break."""
    return values.is_cpu and not torch.compiler.is_dynamo_compiling()


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, which repeats every choice that the host makes."""
    if torch.compiler.is_dynamo_compiling() or not torch.cuda.is_initialized():
        return False
    return torch.cuda.is_current_stream_capturing()


def stays_put(tensor: torch.Tensor) -> torch.Tensor:
    """Tells `torch.compile` that a CUDA graph may use `tensor` where it lies, and write to it."""
    if tensor.is_cuda and not torch.compiler.is_dynamo_compiling():
        torch._dynamo.mark_static_address(tensor, guard=False)
    return tensor


def state_tensor(values: Any, dtype: torch.dtype = torch.float64, device: Any = "cpu") -> Any:
    """A copy that can be written in any autograd mode, and by a graph."""
    if is_capturing():  # each replay would begin with these values again
        raise ValueError(
            "a captured step cannot set a block up: run the same step once outside the graph first"
        )
    with torch.inference_mode(False):
        given = torch.as_tensor(values, dtype=dtype, device=getattr(values, "device", "cpu"))
        return stays_put(given.to(device, non_blocking=given.is_cpu, copy=True))


def warn(message: str) -> None:
    """Warns at the user's own line, however deep in the package the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "rlblocks":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
