"""What each library means by its rows and flags."""

import attrs
import numpy as np

from rlblocks.adapters.common import leaves
from rlblocks.adapters.offline.arrays import Arrays
from rlblocks.adapters.offline.ends import Ends
from rlblocks.adapters.offline.steps import Steps, read

_OGBENCH = {"observations", "actions", "terminals"}
_OGBENCH_EXTRAS = {"next_observations", "valids", "qpos", "qvel", "button_states", "oracle_reps"}
_EXORL = {"observation", "action", "reward"}
_UNKNOWN, _STATE_ACTION_REWARD, _ACTION_REWARD_STATE = 1, 2, 3  # RLDS's `AlignmentType`
_PASS_DUMMY_FIRST = (
    "pass dummy_first=True if each action and reward led to the observation of its row, as in "
    "ExORL, or dummy_first=False if they follow it"
)


@attrs.define
class Conventions:
    """Reads arrays as their library does, unless `ends` or `dummy_first` says otherwise."""

    ends: Ends
    dummy_first: bool | None
    # Of data in no known layout, and without flags.
    _begin_with_zeros: list[bool] = attrs.field(init=False, factory=list)  # One for each episode.
    _hints_at_dummies: bool = attrs.field(init=False, default=False)

    def table(self, arrays: Arrays) -> Steps:
        """Many episodes, end to end."""
        arrays.require("obs", "action")
        names = set(arrays.names)
        compact = {"terminals", "valids"} <= names and not arrays.has("truncated")
        if compact or _OGBENCH <= names <= _OGBENCH | _OGBENCH_EXTRAS:
            return self._ogbench(arrays)
        if _is_rlds(arrays):
            return self._read(arrays, arrays.steps(), None)
        if _is_exorl(arrays) or (names == _EXORL and self.dummy_first):
            steps = arrays.steps()
            marked = "step_type" in names or arrays.has("episode")
            alone = self.ends.time_limit is None and not _has_later_dummies(steps, arrays)
            return self._read(arrays, steps, None, marks_limits=marked or alone)
        if arrays.has_final_obs():
            steps = self.episode(arrays.as_one_episode(), None)
            if not (steps.terminated | steps.truncated)[:-1].any():
                return steps
        arrays.require("reward")
        steps = arrays.steps()
        if not (arrays.has("terminated", "ended", "began", "episode") or arrays.has_masks()):
            if self.ends.dones != "truncated":
                advice = "; if no step is terminal, pass dones='truncated'"
                if names == _EXORL and self.dummy_first is None:
                    advice = f"; {_PASS_DUMMY_FIRST}"
                arrays.require("terminated", advice=advice)
            steps = attrs.evolve(steps, unexplained=steps.truncated)
        if "episode_terminals" in names and steps.next_obs is None:
            # d3rlpy's first format. Its reader leaves out a last episode that has no end.
            ends = np.flatnonzero(steps.terminated | steps.truncated)
            unfinished = np.arange(len(steps)) > (ends[-1] if len(ends) else len(steps))
            steps = attrs.evolve(
                steps, truncated=steps.truncated | unfinished, zeros_after_end=True
            )
        return self._read(arrays, steps, None, self._marks_limits(arrays))

    def _marks_limits(self, arrays: Arrays) -> bool:
        """Whether a table shows where episodes stop, and not only where they terminate."""
        if arrays.has("truncated", "began", "episode"):
            return True
        if self.ends.dones == "terminated" and not arrays.has("next_obs"):
            return not all(key.startswith("done") for key in arrays.keys("ended"))
        return arrays.has("ended") or (arrays.has("terminated") and arrays.has_masks())

    def episode(self, arrays: Arrays, usual: str | None) -> Steps:
        """One episode. `usual` is what its library means by `dones`."""
        arrays.require("obs", "action")
        steps = arrays.steps()
        if {"acts", "terminal"} <= set(arrays.names):  # imitation sets it at a time limit too
            ends, usual = steps.terminated, "terminated"
            steps = attrs.evolve(
                steps, terminated=ends & False, truncated=steps.truncated | ends, unexplained=ends
            )
        ended = steps.terminated | steps.truncated
        if usual is None and not steps.final_obs and (ended[:-2] & ~ended[1:-1]).any():
            return self._read(arrays, steps, None, self._marks_limits(arrays))  # It holds several.
        return self._read(arrays, steps, usual)

    def require_clear(self) -> None:
        """Raises `ValueError` if all episodes together leave open whether they have dummies."""
        if self.dummy_first is None and self._hints_at_dummies and all(self._begin_with_zeros):
            raise ValueError(
                f"every episode begins with an action and a reward of zero; {_PASS_DUMMY_FIRST}"
            )

    def _look_for_dummies(self, arrays: Arrays, steps: Steps, first: np.ndarray) -> None:
        """Zeros are a hint under dm_env's names, or if the actions are continuous."""
        zeros = all(_are_dummies((steps.action, steps.reward), row) for row in first)
        self._begin_with_zeros.append(zeros)
        names = set(arrays.names)
        if zeros and (names >= _EXORL or names & {"discount", "discounts"} or _are_real(steps)):
            self._hints_at_dummies = True

    def _read(
        self, arrays: Arrays, steps: Steps, usual: str | None, marks_limits: bool = True
    ) -> Steps:
        steps, dummy_first = self.ends.cut_at_gaps(steps, marks_limits), self.dummy_first
        if _is_exorl(arrays):
            terminated = ~arrays.flags("discount")
            truncated = steps.truncated & ~terminated
            steps = attrs.evolve(
                steps, terminated=terminated, truncated=truncated, unexplained=None
            )
        if not marks_limits:
            dummies = _is_exorl(arrays) if dummy_first is None else dummy_first
            steps = self.ends.with_time_limits(steps, extra_rows=dummies)
        last = steps.terminated | steps.truncated
        if steps.next_obs is not None or steps.final_obs:
            if dummy_first:
                raise ValueError("dummy_first is for data with one observation for each action")
        elif not (arrays.has_flags() or _is_exorl(arrays) or steps.reward is None):
            self._look_for_dummies(arrays, steps, _first_rows(last))
        if _is_exorl(arrays) and not steps.final_obs:
            if "step_type" in arrays.names:  # dm_env's, where 0 begins an episode
                last[:-1] |= arrays.column("step_type")[1:] == 0
            first = _first_rows(last)
            if dummy_first is None and not all(_are_dummies(steps.action, row) for row in first):
                raise ValueError(
                    f"the keys are ExORL's, but a first action is no dummy; {_PASS_DUMMY_FIRST}"
                )
            dummy_first = dummy_first is not False
            steps = attrs.evolve(steps, truncated=last & ~steps.terminated)
        rlds = _is_rlds(arrays) and not steps.final_obs
        if rlds and dummy_first is None:
            dummy_first = _is_shifted(arrays)
        if dummy_first or rlds:
            steps = steps.ending_in_observations(last)
        if dummy_first:
            steps = steps.after_dummies()
        elif rlds and steps.unexplained is not None and "discount" in arrays.names:
            terminated = steps.unexplained & (arrays.column("discount") == 0)
            steps = attrs.evolve(steps, terminated=terminated, unexplained=None)
        if not arrays.has("ended"):  # It shows only where episodes begin or stop.
            usual = usual or "truncated"
        elif "new_obs" in arrays.names:  # RLlib reads its old `dones` as `terminateds`.
            usual = "terminated"
        return self.ends.settled(steps, usual)

    def _ogbench(self, arrays: Arrays) -> Steps:
        """`terminals` marks where a trajectory stops, and only `masks` says what is terminal."""
        if self.dummy_first:
            raise ValueError("the keys are OGBench's, which has no dummies; leave out dummy_first")
        steps, stops = arrays.steps(), arrays.flag("terminated")
        terminal = steps.terminated
        steps = attrs.evolve(steps, terminated=stops & False, truncated=stops, unexplained=stops)
        if steps.next_obs is None:
            last = ~arrays.flags("valids") if "valids" in arrays.names else stops
            steps = attrs.evolve(steps, unexplained=last).ending_in_observations(last)
            terminal = terminal & steps.transitions()[0]
        if arrays.has_masks():
            truncated = steps.truncated & ~terminal
            steps = attrs.evolve(steps, terminated=terminal, truncated=truncated, unexplained=None)
        return self.ends.settled(self.ends.cut_at_gaps(steps, True), "truncated")


def _is_rlds(arrays: Arrays) -> bool:
    """An episode's last row holds only its last observation, and is the one with the flags."""
    flags = {key for role in ("terminated", "truncated", "ended") for key in arrays.keys(role)}
    marks = {"is_first", "is_last"} & set(arrays.names)
    return (
        bool(flags and marks) and flags <= {"is_last", "is_terminal"} and not arrays.has("next_obs")
    )


def _is_shifted(arrays: Arrays) -> bool:
    """Whether RLDS's optional `alignment` says that action and reward led to the observation."""
    if "alignment" not in arrays.names:
        return False
    found = set(arrays.column("alignment").tolist())
    if found == {_ACTION_REWARD_STATE} or found <= {_UNKNOWN, _STATE_ACTION_REWARD}:
        return _ACTION_REWARD_STATE in found
    raise ValueError(
        f"the steps' 'alignment' is {sorted(found)}; shift them to SAR or ARS, as with "
        "rlds.transformations.shift_keys"
    )


def _is_exorl(arrays: Arrays) -> bool:
    """Each row is a `TimeStep` of dm_env with the action that led to it. No flag but `discount`."""
    others = arrays.has_flags() or arrays.has("next_obs") or "next_step_type" in arrays.names
    return set(arrays.names) >= _EXORL | {"discount"} and not others


def _first_rows(last: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.roll(last, 1) | (np.arange(len(last)) == 0))


def _are_real(steps: Steps) -> bool:
    """Whether some action is no whole number."""
    actions = leaves(read(steps.action, slice(None)))
    return any(leaf.dtype.kind == "f" and (leaf % 1).any() for leaf in actions)


def _has_later_dummies(steps: Steps, arrays: Arrays) -> bool:
    """Whether an episode seems to begin unmarked: a continuous action is not zero by chance."""
    if len(steps) < 2:
        return False
    later = [leaf.reshape(len(leaf), -1) for leaf in leaves(read(steps.action, slice(1, None)))]
    actions = np.nan_to_num(np.hstack(later))
    goes_on = arrays.flags("discount")[:-1] if _is_exorl(arrays) else True
    return bool((actions % 1).any() and ((actions == 0).all(1) & goes_on).any())


def _are_dummies(tree: object, row: int | np.integer) -> bool:
    values = leaves(read(tree, slice(row, row + 1)))
    return all(((leaf == 0) | (leaf != leaf)).all() for leaf in values)
