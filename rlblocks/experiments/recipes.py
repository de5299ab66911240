"""A factory with its options: how an experiment names a buffer or an agent."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs

import rlblocks
from rlblocks.experiments.names import import_callable, unknown


@attrs.frozen
class Recipe:
    """`factory` with its keyword `options`, under the `name` that results show."""

    name: str
    factory: Callable[..., Any]
    options: dict[str, Any]
    key: str = attrs.field(default="", repr=False)  # the text that named the factory, if any

    @classmethod
    def parse(cls, spec: Any, kind: str, built_in: Mapping[str, Callable[..., Any]]) -> "Recipe":
        """Takes a built-in name, "module:function", a callable, or {use, name, **options}."""
        if isinstance(spec, Recipe):
            return spec
        options = dict(spec) if isinstance(spec, Mapping) else {"use": spec}
        name = options.pop("name", None)
        use = options.pop("use", name)
        if use is None:
            raise ValueError(f"each {kind} needs the key 'use' or 'name', got {spec!r}")
        if callable(use):
            return cls(str(name or name_of(use)), use, options)
        if not isinstance(use, str):
            raise TypeError(f"a {kind} must be a name, 'module:function' or callable, got {use!r}")
        if ":" not in use and use not in built_in:
            raise unknown(kind, use, built_in)
        return cls(str(name or use), built_in.get(use) or import_callable(use), options, use)

    def takes(self, name: str) -> bool:
        """Whether `build` passes the offer `name` on."""
        parameters = inspect.signature(self.factory).parameters
        # A factory's **options usually end at a Buffer, which takes these offers and no other.
        return name in parameters or (self._takes_any and name in ("seed", "device", "readers"))

    @property
    def _takes_any(self) -> bool:
        parameters = inspect.signature(self.factory).parameters.values()
        return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    def build(self, *args: Any, **offers: Any) -> Any:
        """Calls the factory with `args`, the options, and those `offers` that it takes."""
        taken = {name: value for name, value in offers.items() if self.takes(name)}
        try:
            return self.factory(*args, **{**taken, **self.options})
        except (TypeError, ValueError) as error:
            known = [*inspect.signature(self.factory).parameters]
            known += _preset_options() if self._takes_any else []
            raise explain(error, self.name, known) from error


def name_of(factory: Any) -> str:
    """A short name for a function, class, partial or callable object."""
    factory = getattr(factory, "func", factory)
    return getattr(factory, "__name__", type(factory).__name__)


def explain(error: Exception, name: str, known: list[str]) -> ValueError:
    """Why building `name` failed, with the nearest match if the cause is a misspelt option."""
    if misspelt := re.search(r"(?:unexpected keyword argument|no option) '([^']*)'", str(error)):
        error = unknown("option", misspelt[1], known)
    return ValueError(f"{name}: {error}")


def _preset_options() -> list[str]:
    return [*inspect.signature(rlblocks.Buffer).parameters, "gamma", "n_step", "frame_stack"]
