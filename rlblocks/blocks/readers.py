"""What does a replayed row look like?"""

import math
from typing import Any

import attrs

from rlblocks.checks import field_names, optional, real_number, setting, whole_number
from rlblocks.time.window import Window


@attrs.frozen(repr=False)
class NStep:
    """Makes a row cover up to `n` steps, and adds `discount`, float32 `[batch]`.

    `reward` becomes the discounted sum; `next_obs` and the flags are the last step's. `discount`
    is `gamma ** k` for the k steps covered, and 0 after termination, so that the target is always
    `reward + discount * value(next_obs)`. With a flag for each agent it is `[batch, agents]`.

    Args:
        sums: More fields that are summed as `reward` is, such as a cost.
        from_last: More fields that are the last step's; by default, all named `next_...`.
    """

    n: int = setting(whole_number)
    gamma: float = setting(real_number, 0, 1)
    sums: tuple[str, ...] = setting(field_names, default=())
    from_last: tuple[str, ...] | None = setting(optional(field_names), default=None)

    before = 0
    returned_fields = ("discount",)

    @property
    def after(self) -> int:
        """How many later steps a row may cover."""
        return self.n - 1

    def __call__(self, window: Window) -> dict[str, Any]:
        if "discount" in window:
            raise ValueError(f"{self} adds a field 'discount', and would hide yours: rename it")
        names, row = window.names, {}
        if self.n > 1:
            row[names.reward] = window.discounted_sum(names.reward, self.gamma, self.n)
            last = names.next_obs, names.terminated, names.truncated or names.terminated
            if self.from_last is None:
                window.cover(self.n, last, prefix="next_")
            else:
                window.cover(self.n, last + self.from_last)
        for name in self.sums:
            row[name] = window.discounted_sum(name, self.gamma, self.n)
        row["discount"] = window.discount(self.gamma, self.n)
        return row

    def __repr__(self) -> str:
        sums = f", sums={list(self.sums)}" if self.sums else ""
        last = "" if self.from_last is None else f", from_last={list(self.from_last)}"
        return f"{type(self).__name__}(n={self.n}, gamma={self.gamma}{sums}{last})"


@attrs.frozen(repr=False)
class FrameStack:
    """Takes single frames and gives `obs` and `next_obs` as `[batch, k, ...]`, oldest first.

    An episode's start repeats its first frame.

    Args:
        keys: The entries of a dict observation to stack, all by default. The others stay single.
    """

    k: int = setting(whole_number)
    keys: tuple[str, ...] | None = setting(optional(field_names), default=None)

    after = 0
    returned_fields = ("obs", "next_obs")

    @property
    def before(self) -> int:
        """How many earlier frames a stack has."""
        return self.k - 1

    @property
    def stacks_frames(self) -> bool:
        """Whether each frame is in several rows, and so worth storing once."""
        return self.k > 1

    def __attrs_post_init__(self) -> None:
        if self.keys == ():
            raise ValueError("keys must name at least one entry to stack, or be left out for all")

    def __call__(self, window: Window) -> dict[Any, Any]:
        obs, next_obs = window.names.obs, window.names.next_obs
        if self.keys is None:
            stack, next_stack = window.stacks(obs, next_obs, self.k)
            return {obs: stack, next_obs: next_stack}
        row = {}
        for key in self.keys:
            if obs in window and (obs, key) not in window:
                raise ValueError(f"{self} needs {obs!r} to be a dict with the entry {key!r}")
            row[obs, key], row[next_obs, key] = window.stacks((obs, key), (next_obs, key), self.k)
        return row

    def __repr__(self) -> str:
        keys = "" if self.keys is None else f", keys={list(self.keys)}"
        return f"{type(self).__name__}(k={self.k}{keys})"


@attrs.frozen
class DiscountedReturn:
    """Adds `field`: the discounted sum of the rewards from each step to its episode's end.

    It looks `horizon` steps ahead at most, by default until `gamma ** horizon` is 0.01, and a row
    waits that long before it can be drawn.
    """

    gamma: float = setting(real_number, 0, 1)
    horizon: int = setting(whole_number, default=attrs.Factory(lambda s: _horizon(s.gamma), True))
    field: str = "return"

    before = 0

    @property
    def after(self) -> int:
        """How many later steps the sum may cover."""
        return self.horizon - 1

    @property
    def returned_fields(self) -> tuple[str, ...]:
        """What it returns, so that a clash with another reader is refused at once."""
        return (self.field,)

    def __call__(self, window: Window) -> dict[str, Any]:
        if self.field in window:
            raise ValueError(f"{self} adds a field {self.field!r}, and would hide yours: rename it")
        return {self.field: window.discounted_sum(window.names.reward, self.gamma, self.horizon)}


def _horizon(gamma: float) -> int:
    if gamma == 1:
        raise ValueError("a return with gamma=1 needs a horizon: the length of the longest episode")
    return math.ceil(math.log(0.01) / math.log(gamma)) if gamma else 1
