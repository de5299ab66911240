"""What if the agent had wanted what it got?"""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

from rlblocks.checks import one_of, real_number, setting
from rlblocks.time.window import Window

_callable: Any = attrs.validators.is_callable()


@attrs.frozen
class Hindsight:
    """Replays steps with a goal that their episode achieved (Andrychowicz et al., 2017).

    For `share` of the rows, the desired goal in `obs` and `next_obs` becomes the achieved goal in
    another step's `next_obs`, and the reward is computed again. The other readers see the steps
    with their new goal, so every reward of an n-step return is.

    Args:
        compute_reward: Maps achieved and desired goals `[n, ...]` to rewards `[n]`.
        strategy: Which step gives the goal: `"future"`, uniformly from the row's own to the last
            one held; `"final"`, the last one held; or `"episode"`, any.
        compute_terminated: Maps the same to flags `[n]`. Without it the stored flags stay.
        achieved_goal, desired_goal: What the observations call them.
    """

    compute_reward: Callable[[Tensor, Tensor], Tensor] = attrs.field(validator=_callable)
    strategy: str = setting(one_of, "future", "final", "episode", default="future")
    share: float = setting(real_number, 0, 1, default=0.8)
    compute_terminated: Callable[[Tensor, Tensor], Tensor] | None = attrs.field(
        default=None, validator=attrs.validators.optional(_callable)
    )
    achieved_goal: str = "achieved_goal"
    desired_goal: str = "desired_goal"

    before = after = 0
    reads_episode = True

    def relabel(self, window: Window) -> dict[Any, Any]:
        """The changed fields of every step in the window."""
        names = window.names
        reached = names.next_obs, self.achieved_goal
        wanted = (names.obs, self.desired_goal), (names.next_obs, self.desired_goal)
        if missing := [".".join(path) for path in (reached, *wanted) if path not in window]:
            raise ValueError(
                "hindsight needs observations that are dicts of goals, and the rows lack "
                f"{missing}; for other names, pass Hindsight(..., achieved_goal=..., "
                "desired_goal=...)"
            )
        achieved = window[reached]
        changed: dict[Any, Tensor] = {path: window[path] for path in wanted}
        if any(desired.shape != achieved.shape for desired in changed.values()):
            shapes = [list(each.shape[2:]) for each in (achieved, *changed.values())]
            raise ValueError(f"achieved and desired goals must have one shape, got {shapes}")
        goals = window.pick(reached, self.strategy).unsqueeze(1).expand_as(achieved)
        chosen = window.random() < self.share
        changed = {path: _where(chosen, goals, desired) for path, desired in changed.items()}
        pairs = achieved.flatten(0, 1), goals.flatten(0, 1)
        functions = {"compute_reward": names.reward, "compute_terminated": names.terminated}
        for function, name in functions.items():
            if (compute := getattr(self, function)) is not None:
                old = window[name]
                changed[name] = _where(chosen, _checked(function, compute(*pairs), old), old)
        return changed

    def __call__(self, window: Window) -> dict[str, Any]:
        return {}


def _where(chosen: Tensor, new: Tensor, old: Tensor) -> Tensor:
    new = new if new.dtype == old.dtype else new.to(old.dtype)
    return torch.where(chosen.view(-1, *[1] * (old.ndim - 1)), new, old)


def _checked(function: str, result: Any, old: Tensor) -> Tensor:
    """`result`, which has one entry a step, in the shape `[rows, steps, ...]` of `old`."""
    result = torch.as_tensor(result, device=old.device)
    shape = (old.shape[:2].numel(), *old.shape[2:])
    if result.shape != shape and (result.shape != shape[:1] or result.numel() != old.numel()):
        raise ValueError(
            f"{function} must return one value for each of its {shape[0]} pairs of goals, of shape "
            f"{list(shape)}; got {list(result.shape)}. Reduce over the last axis, as in "
            "-(achieved != desired).any(-1).float()"
        )
    return result.reshape(old.shape)
