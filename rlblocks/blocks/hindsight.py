"""What if the agent had wanted what it got?"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from rlblocks.checks import one_of, optional, real_number, setting
from rlblocks.time.window import Window

_callable: Any = attrs.validators.is_callable()


@attrs.frozen
class Hindsight:
    """Replays steps with a goal that their episode achieved (Andrychowicz et al., 2017).

    For `share` of the rows, the desired goal in `obs` and `next_obs` becomes the achieved goal in
    another step's `next_obs`, and the reward is computed again. The other readers see the steps
    with their new goal, so every reward of an n-step return is.

    Args:
        compute_reward: Maps achieved and desired goals `[n, ...]`, or dicts of them, to rewards
            `[n]`. One that needs a third argument, as Gymnasium-Robotics' do, gets numpy arrays
            and empty infos; if it returns one number for them all, it is called for each pair.
        strategy: Which step gives the goal: `"future"`, uniformly from the row's own to the last
            one held; `"geometric"`, the k-th of those with a chance in proportion to
            `discount ** (k - 1)`; `"final"`, the last one held; or `"episode"`, any.
        compute_terminated: Maps the same to flags `[n]`. Without it the stored flags stay.
        achieved_goal, desired_goal: What the observations call them.
        discount: For `"geometric"` alone, which needs it.
    """

    compute_reward: Callable[..., Any] = attrs.field(validator=_callable)
    strategy: str = setting(one_of, "future", "geometric", "final", "episode", default="future")
    share: float = setting(real_number, 0, 1, default=0.8)
    compute_terminated: Callable[..., Any] | None = attrs.field(
        default=None, validator=attrs.validators.optional(_callable)
    )
    achieved_goal: str = "achieved_goal"
    desired_goal: str = "desired_goal"
    discount: float | None = setting(optional(real_number), 0, 1, default=None)

    before = after = 0
    reads_episode = True

    def __attrs_post_init__(self) -> None:
        if (self.strategy == "geometric") != (self.discount is not None):
            raise ValueError(
                'the strategy "geometric" needs discount=, such as 0.99, and no other takes it'
            )

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(**state)  # type: ignore[misc]  # older pickles lack some settings

    @functools.cached_property
    def _functions(self) -> list[tuple[str, Callable[..., Any], bool]]:
        """The role of each field that is computed again, its function, and if that takes infos."""
        given = {"reward": self.compute_reward, "terminated": self.compute_terminated}
        return [(role, each, _takes_info(each)) for role, each in given.items() if each is not None]

    def relabel(self, window: Window) -> dict[Any, Any]:
        """The changed fields of every step in the window."""
        names = window.names
        reached = names.next_obs, self.achieved_goal
        wanted = (names.obs, self.desired_goal), (names.next_obs, self.desired_goal)
        if not (reached in window and wanted[0] in window and wanted[1] in window):
            missing = [".".join(path) for path in (reached, *wanted) if path not in window]
            raise ValueError(
                "hindsight needs observations that are dicts of goals, and the rows lack "
                f"{missing}; for other names, pass Hindsight(..., achieved_goal=..., "
                "desired_goal=...)"
            )
        goals = window.pick(reached, self.strategy, self.discount)
        new: dict[Any, Any] = dict.fromkeys(wanted, goals)
        steps = window.before + 1 + window.after
        if steps == 1:
            pairs = window.at(reached), goals
        else:
            achieved = _each(lambda part: part.flatten(0, 1), window[reached])
            pairs = achieved, _each(lambda part: part.repeat_interleave(steps, 0), goals)
        for role, compute, takes_info in self._functions:
            found = (
                _in_numpy(compute, pairs, window.count * steps) if takes_info else compute(*pairs)
            )
            new[getattr(names, role)] = found if type(found) is Tensor else torch.as_tensor(found)
        try:
            return window.replaced(new, self.share)
        except ValueError as error:
            raise ValueError(
                f"{error}. Achieved and desired goals must have one shape, and compute_reward and "
                "compute_terminated must return one value for each pair of them. Reduce over the "
                "last axis, as in -(achieved != desired).any(-1).float()"
            ) from None

    def __call__(self, window: Window) -> dict[str, Any]:
        return {}


def _takes_info(compute: Callable[..., Any]) -> bool:
    """Whether it cannot be called with two goals alone."""
    try:
        inspect.signature(compute).bind(None, None)
    except TypeError:
        return True
    except ValueError:  # torch's own functions show no signature
        pass
    return False


def _each(function: Callable[[Any], Any], goal: Any) -> Any:
    return function(goal) if type(goal) is Tensor else tree_map(function, goal)


def _as_numpy(part: Tensor) -> np.ndarray:
    return (part if part.is_cpu else part.cpu()).numpy()


def _in_numpy(compute: Callable[..., Any], pairs: tuple[Any, Any], count: int) -> Tensor:
    arrays = [_each(_as_numpy, goals) for goals in pairs]
    result = np.array(compute(*arrays, [{}] * count))
    if not result.ndim:
        pairs_by_row = (tree_map(operator.itemgetter(i), arrays) for i in range(count))
        result = np.array([compute(*pair, {}) for pair in pairs_by_row])
    return torch.from_numpy(result)
