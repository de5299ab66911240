"""Whether a loss discounts n-step rows as the buffer summed them. Not public.

A library shows its buffer no loss, least of all in a loop that the user wrote. But the loss
computes with the buffer's tensors, and torch's `__torch_function__` lets them see how.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlblocks import Batch, Buffer, NStep

_SUMS = {"add", "radd", "iadd", "addcmul"}


def n_step_and_gamma(buffer: Buffer) -> tuple[int, float | None]:
    """(1, None) for a buffer without an `NStep`."""
    found = [(each.n, each.gamma) for each in buffer.readers if isinstance(each, NStep)]
    return found[0] if found else (1, None)


def steps_covered(batch: Batch, buffer: Buffer) -> Tensor:
    """int64, shaped like the ids: the k of `discount == gamma ** k`; 1 where any k would do.

    Raises `ValueError` for a `discount` that another reader than `NStep` made.
    """
    n_step, gamma = n_step_and_gamma(buffer)
    if gamma is None and "discount" in batch and "discount" not in buffer.table:
        raise ValueError(
            "this library's losses do not read the `discount` that your reader adds: "
            "give the buffer n_step= and gamma= instead"
        )
    if n_step == 1 or gamma in (None, 0, 1):
        return torch.ones_like(batch.ids)
    discount = batch["discount"].reshape(*batch.ids.shape, -1).amax(-1)  # 0 for an agent that ended
    steps = discount.log() / discount.new_tensor(gamma, dtype=torch.float64).log()
    return torch.where(discount > 0, steps, 1).round().clamp(1, n_step).long()


def require_gamma(ours: float, theirs: Any, learner: str) -> None:
    """`theirs` is a number, or a tensor that holds it as well as its dtype can."""
    theirs = torch.as_tensor(theirs).detach()
    theirs = theirs if theirs.is_floating_point() else theirs.float()
    if not ((theirs - ours).abs() <= max(torch.finfo(theirs.dtype).eps, 1e-7)).all():
        raise ValueError(
            f"the buffer sums n-step returns with gamma={ours:g}, but {learner} has "
            f"gamma={theirs.flatten()[0]:g}: give both the same"
        )


class Watch(NamedTuple):
    """Makes tensors that raise `ValueError` in a target that is discounted otherwise.

    That is one where a reward is added to a masked value in which the discount has no part, or
    where another gamma is raised to the steps covered. The target itself is a plain tensor.
    """

    gamma: float
    advice: str  # for a loss that ignores the discount

    def reward(self, tensor: Tensor) -> Tensor:
        return _watched(tensor, self, {"reward"})

    def flag(self, tensor: Tensor) -> Tensor:
        return _watched(tensor, self, {"flag"})

    def discount(self, tensor: Tensor) -> Tensor:
        """For the discount, or the steps covered. Its `view_as` spreads it over a row's agents."""
        return _watched(tensor, self, {"discount"})


def _watched(tensor: Tensor, watch: Watch, sources: set[str]) -> Tensor:
    watched = tensor.as_subclass(_Watched)
    watched.watch, watched.sources = watch, sources
    return watched


class _Watched(Tensor):
    watch: Watch
    sources: set[str]  # what it was computed from

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        only_first = name == "getitem" or name.endswith("_as")  # the others give places or shapes
        parts = [part for part in args[: 1 if only_first else None] if isinstance(part, cls)]
        sources = {source for part in parts for source in part.sources}
        with torch._C.DisableTorchFunctionSubclass():
            if name in ("pow", "rpow") and len(args) == 2:
                base, exponent = args if name == "pow" else args[::-1]
                if isinstance(exponent, cls) and "discount" in exponent.sources:
                    require_gamma(exponent.watch.gamma, base, "the loss")
            elif name in _SUMS and len(parts) > 1 and "reward" in sources:
                if "discount" in sources:
                    return func(*args, **kwargs or {})
                if "flag" in sources:
                    raise ValueError(
                        "the loss discounts an n-step row as if it covered one step: "
                        + parts[0].watch.advice
                    )
            elif name == "view_as" and "discount" in sources and args[0].numel() < args[1].numel():
                func = spread
            result = func(*args, **kwargs or {})
            return (
                _watched(result, parts[0].watch, sources)
                if parts and type(result) is Tensor
                else result
            )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def spread(value: Tensor, like: Tensor) -> Tensor:
    """`value` `[*rows, 1]` for each of `like` `[*rows, *agents, ...]`."""
    return value.reshape(*value.shape, *[1] * (like.ndim - value.ndim)).expand(like.shape)
