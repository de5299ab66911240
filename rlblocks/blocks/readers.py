"""What does a replayed row look like?

A reader is a pure function of the steps around a row. It says how far it looks `before` and
`after`, which fields it `needs` (by their role in `TimeFields`), `replaces` and `adds`.
"""

import math
from typing import Any

import attrs
import torch
from torch import Tensor

from rlblocks.checks import real_number, setting, whole_number
from rlblocks.table.nesting import Key, renamed
from rlblocks.time.fields import flag_names
from rlblocks.time.window import Window


def _discounted(window: Window, steps: int, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    """Of up to `steps` rewards: their discounted sum, the last step, and the next one's factor."""
    places, real = window.ahead(steps)
    rewards = window.read(places, window.names.reward)[window.names.reward]
    return window.kernels.discount(rewards, real, gamma)


@attrs.frozen
class NStep:
    """Makes a row cover up to `n` steps, and adds `discount`, float32 `[batch]`.

    `reward` becomes the discounted sum; `next_obs` and the flags are the last step's. `discount`
    is `gamma ** k` for the k steps covered, and 0 after termination, so that the target is always
    `reward + discount * value(next_obs)`.
    """

    n: int = setting(whole_number)
    gamma: float = setting(real_number, 0, 1)

    before = 0
    adds = ("discount",)

    @property
    def after(self) -> int:
        return self.n - 1

    @property
    def needs(self) -> tuple[str, ...]:
        return ("reward", "next_obs") if self.n > 1 else ()

    @property
    def replaces(self) -> tuple[str, ...]:
        return ("reward", "next_obs", "terminated", "truncated") if self.n > 1 else ()

    def __call__(self, window: Window) -> dict[Key, Any]:
        names = window.names
        if self.n == 1:
            ended = window.read(window.centre, names.terminated)[names.terminated]
            return {"discount": ended.eq(0).reshape(-1).float().mul_(self.gamma)}
        last = window.places.select(1, window.before + self.after)
        values = window.read(last, names.next_obs, *flag_names(names))
        values[names.reward], window.last_covered, factors = _discounted(window, self.n, self.gamma)
        return values | {"discount": factors.mul_(values[names.terminated].eq(0).reshape(-1))}


@attrs.frozen
class FrameStack:
    """Takes single frames and gives `obs` and `next_obs` as `[batch, k, ...]`, oldest first.

    An episode's start repeats its first frame.
    """

    k: int = setting(whole_number)

    after = 0
    adds = ()
    needs = replaces = ("obs", "next_obs")

    @property
    def before(self) -> int:
        return self.k - 1

    def __call__(self, window: Window) -> dict[Key, Any]:
        names = window.names
        values = window.read(window.behind(self.k), names.obs)
        steps = window.behind(self.k, window.last_covered)
        newest = window.read(steps[:, -1:], names.next_obs)
        for key, earlier in window.read(steps[:, 1:], names.obs).items():
            key = renamed(key, names.next_obs)
            values[key] = torch.cat([earlier, newest[key]], 1)
        return values


@attrs.frozen
class DiscountedReturn:
    """Adds `field`: the discounted sum of the rewards from each step to its episode's end.

    It looks `horizon` steps ahead at most, by default until `gamma ** horizon` is 0.01, and a row
    waits that long before it is held.
    """

    gamma: float = setting(real_number, 0, 1)
    horizon: int = setting(whole_number, default=attrs.Factory(lambda s: _horizon(s.gamma), True))
    field: str = "return"

    before = 0
    needs = ("reward",)
    replaces = ()

    @property
    def after(self) -> int:
        return self.horizon - 1

    @property
    def adds(self) -> tuple[str, ...]:
        return (self.field,)

    def __call__(self, window: Window) -> dict[Key, Any]:
        return {self.field: _discounted(window, self.horizon, self.gamma)[0]}


def _horizon(gamma: float) -> int:
    if gamma == 1:
        raise ValueError("a return with gamma=1 needs a horizon: the length of the longest episode")
    return math.ceil(math.log(0.01) / math.log(gamma)) if gamma else 1


Reader = NStep | FrameStack | DiscountedReturn
