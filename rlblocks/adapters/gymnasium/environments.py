"""Which steps of each kind of environment are transitions, and where their episodes end.

Each kind has `reset`, which returns the streams to cut; `prepare`, which comes before a step and
copies the action; and `writes`, which turns the step's outcome into what the buffer is told.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rlblocks.adapters.common import map_leaves, per_row, to_numpy
from rlblocks.adapters.gymnasium import simulators
from rlblocks.adapters.gymnasium.simulators import DISABLED, NEXT_STEP, SAME_STEP, PartialReset
from rlblocks.adapters.gymnasium.teams import Team
from rlblocks.adapters.observations import as_columns, copied, rows_that_differ

NOT_RESET = "call reset() on the Recorder before step()"
_ENDED = f"an episode has ended: {NOT_RESET}"
_DROP_TRUNCATED = "pass drop_truncated=True to the Recorder to leave such steps out"


class Write(NamedTuple):
    """Rows for some streams. One row has an int for its stream, and no first axis."""

    rows: dict[str, Any] | None
    streams: Any
    mask: Any = None
    cut: Any = None  # The streams whose episode is cut afterwards.


def kind_of(
    env: Any, autoreset_mode: Any, drop_truncated: bool, declared: Mapping[str, Any]
) -> "Single | Vector | Agents":
    """Its `streams` count from 0. Raises `ValueError` for what cannot be recorded."""
    if (count := simulators.count_of(env)) is not None:
        return Vector(env, count, autoreset_mode, drop_truncated, declared)
    if autoreset_mode is not None:
        raise ValueError("autoreset_mode is for vector environments; this has no num_envs")
    if hasattr(env, "agent_iter"):
        raise ValueError(
            "the agents of this environment take turns, so a step is no transition; "
            "record PettingZoo's parallel_env() instead"
        )
    # PettingZoo's spaces are methods that take an agent.
    if callable(getattr(env, "observation_space", None)) and hasattr(env, "possible_agents"):
        return Agents(env)
    return Single(env)


class Single:
    """One environment, on one stream."""

    fields = ()

    def __init__(self, env: Any) -> None:
        self.streams = np.arange(1)
        self._team = Team(env)
        self._obs: Any = None
        self._ended = False

    def reset(self, obs: Any, partial: PartialReset | None) -> np.ndarray:
        self._obs, self._ended = copied(obs), False
        self._team.reset()
        return self.streams

    def prepare(self, env: Any, action: Any) -> Any:
        if self._ended and not _resets_itself(env):
            raise ValueError(_ENDED)
        return copied(action)

    def writes(self, action: Any, fields: dict[str, Any], outcome: tuple[Any, ...]) -> list[Write]:
        obs, reward, terminated, truncated, _ = outcome
        if isinstance(terminated, dict) or isinstance(truncated, dict):
            reward, terminated, truncated = self._team.joined(reward, terminated, truncated)
            obs, action = self._team.completed(self._obs, obs, action)
        before, self._obs, was_reset = self._obs, copied(obs), self._ended
        terminated, truncated = _own_flag(terminated), _own_flag(truncated)
        done = terminated | truncated
        self._ended = done if isinstance(done, bool) else bool(done.all())
        row = _step(before, action, reward, self._obs, terminated, truncated) | fields
        return [] if was_reset else [Write(row, int(self.streams[0]))]


class Vector:
    """Environments that step together, each on its own stream."""

    fields = ()

    def __init__(
        self,
        env: Any,
        count: int,
        autoreset_mode: Any,
        drop_truncated: bool,
        declared: Mapping[str, Any],
    ) -> None:
        if simulators.withholds_final_obs(env) and not drop_truncated:
            raise ValueError(
                "the environment gives no last observation of a truncated episode; set "
                f"compute_final_obs=True in its cfg, or {_DROP_TRUNCATED}"
            )
        self.streams = np.arange(count)
        self._mode = simulators.autoreset_mode_of(env, autoreset_mode)
        self._drop_truncated = drop_truncated
        self._declared = declared
        self._spaces = {
            "obs": getattr(env, "single_observation_space", None),
            "action": getattr(env, "single_action_space", None),
        }
        # AsyncVectorEnv(shared_memory=False) still makes a pending autoreset after a manual reset.
        self._reset_stays_pending = self._mode == NEXT_STEP and not getattr(
            simulators.unwrapped(env), "shared_memory", True
        )
        self._team = Team(env)
        self._obs: Any = None
        self._ended: Any = None  # Whose episode is over and not yet reset; None for nobody's.

    def reset(self, obs: Any, partial: PartialReset | None) -> np.ndarray:
        before, self._obs = self._obs, self._columns("obs", obs)
        if partial is None or before is None:
            self._ended = self._ended if self._reset_stays_pending else None
            return self.streams
        chosen = partial.mask(len(self.streams))
        if self._ended is not None and not self._reset_stays_pending:
            self._ended = self._ended & ~_like(chosen, self._ended)
        if not partial.obeyed:
            return self.streams[chosen | rows_that_differ(before, self._obs)]
        # The others are observed again, with new noise. Their episodes go on from where they were.
        self._obs = _select(chosen, self._obs, before)
        return self.streams[chosen]

    def prepare(self, env: Any, action: Any) -> Any:
        # Tensors are not read: their finished environments are masked until they are reset.
        if self._mode == DISABLED and isinstance(self._ended, np.ndarray) and self._ended.any():
            raise ValueError(_ENDED)
        return self._columns("action", action)

    def writes(self, action: Any, fields: dict[str, Any], outcome: tuple[Any, ...]) -> list[Write]:
        obs, reward, terminated, truncated, info = outcome
        if isinstance(terminated, dict) or isinstance(truncated, dict):
            reward, terminated, truncated = self._team.joined(reward, terminated, truncated)
        before, self._obs = self._obs, self._columns("obs", obs)
        terminated, truncated = _flags(terminated), _flags(truncated)
        rows = _step(before, action, reward, self._obs, terminated, truncated)
        done = _of_every_agent(terminated | truncated)
        mask, cut = None if self._ended is None else ~self._ended, None
        if self._mode == SAME_STEP:
            rows["next_obs"], unknown = _with_final_obs(before, self._obs, done, info)
            if unknown.any():
                mask, cut = self._leave_out(unknown & ~to_numpy(_of_every_agent(terminated)))
        elif self._mode == DISABLED and self._ended is not None:
            self._ended = self._ended | done
        else:
            self._ended = done
        count = len(self.streams)
        for name, value in fields.items():
            rows[name] = map_leaves(lambda leaf: per_row(leaf, count), self._columns(name, value))
        return [Write(rows, self.streams, mask, cut)]

    def _columns(self, name: str, value: Any) -> Any:
        return as_columns(copied(value), self._spaces.get(name), self._declared.get(name))

    def _leave_out(self, lost: np.ndarray) -> tuple[Any, Any]:
        """The mask and the cut for steps whose `next_obs` is needed and unknown."""
        if not lost.any():
            return None, None
        if not self._drop_truncated:
            raise ValueError(
                f"environment {lost.argmax()} was truncated and reset in the same step, and its "
                f"info has no 'final_obs', so the step has no next_obs; {_DROP_TRUNCATED}"
            )
        return ~lost, self.streams[lost]


class Agents:
    """A PettingZoo parallel environment. Each agent's steps are rows on its own stream."""

    fields = ("agent",)

    def __init__(self, env: Any) -> None:
        self._numbers = {agent: number for number, agent in enumerate(env.possible_agents)}
        self.streams = np.arange(len(self._numbers))
        self._obs: dict[Any, Any] | None = None  # Of the agents whose episode is open.
        for name in "observation_space", "action_space":
            spaces = {agent: getattr(env, name)(agent) for agent in self._numbers}
            shapes = {agent: getattr(space, "shape", None) for agent, space in spaces.items()}
            if len(set(shapes.values())) > 1:
                raise ValueError(
                    f"the agents share a buffer, so their {name}s need one shape, but have "
                    f"{shapes}; pad them with a wrapper"
                )

    def reset(self, obs: Any, partial: PartialReset | None) -> np.ndarray:
        self._obs = {agent: copied(obs[agent]) for agent in self._numbers if agent in obs}
        return self.streams

    def prepare(self, env: Any, action: Any) -> Any:
        if not self._obs:
            raise ValueError(_ENDED)
        if not isinstance(action, Mapping):
            raise TypeError(f"the actions must be a dict by agent, got {type(action).__name__}")
        return copied(action)

    def writes(self, action: Any, fields: dict[str, Any], outcome: tuple[Any, ...]) -> list[Write]:
        obs, reward, terminated, truncated, _ = outcome
        before = self._obs or {}
        after = {agent: copied(obs[agent]) for agent in self._numbers if agent in obs}
        self._obs = {
            agent: seen
            for agent, seen in after.items()
            if not (terminated.get(agent) or truncated.get(agent))
        }
        writes = []
        for agent, seen in before.items():
            number, next_obs = self._numbers[agent], after.get(agent)
            stream, died = int(self.streams[number]), bool(terminated.get(agent))
            if agent not in action or (next_obs is None and not died):
                writes.append(Write(None, stream, cut=stream))
                continue
            next_obs = seen if next_obs is None else next_obs
            timed_out = bool(truncated.get(agent))
            row = _step(seen, action[agent], reward[agent], next_obs, died, timed_out)
            for name, value in fields.items():
                by_agent = isinstance(value, Mapping) and value.keys() <= self._numbers.keys()
                row[name] = value[agent] if by_agent else value
            writes.append(Write(row | {"agent": number}, stream))
        return writes


def _step(
    obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any
) -> dict[str, Any]:
    flags = {"terminated": terminated, "truncated": truncated}
    return {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, **flags}


def _resets_itself(env: Any) -> bool:
    """Whether a single environment's `Autoreset` wrapper will turn the next step into a reset."""
    try:
        return bool(env.get_wrapper_attr("autoreset"))
    except AttributeError:
        return False


def _flags(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.bool()
    if (flags := np.asarray(value)).dtype.kind not in "biuf" and value is not None:
        raise ValueError(f"terminated and truncated must be or hold bools, got {str(value)[:60]}")
    return flags.astype(bool)


def _own_flag(value: Any) -> Any:
    """A single environment's flag: a bool, or an array with one for each agent."""
    if isinstance(value, (bool, np.bool_)):
        return bool(value)
    flags = to_numpy(_flags(value))
    return flags.item() if flags.size == 1 else flags


def _of_every_agent(flags: Any) -> Any:
    return flags if flags.ndim == 1 else flags.reshape(len(flags), -1).all(1)


def _like(value: Any, model: Any) -> Any:
    """`value` as a tensor on the same device if `model` is one, and otherwise as no tensor."""
    if isinstance(model, torch.Tensor):
        return torch.as_tensor(value, device=model.device)
    return to_numpy(value) if isinstance(value, torch.Tensor) else value


def _with_final_obs(before: Any, obs: Any, done: Any, info: Any) -> tuple[Any, np.ndarray]:
    """`obs` with the last observation of each finished environment, and whose is unknown.

    Those keep the observation `before` the step, so that no row shows two episodes.
    """
    final = simulators.final_obs_in(info)
    unknown = np.zeros(len(done), bool)
    unbatched = isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)
    if final is not None and not unbatched:
        return _select(done, final, obs), unknown
    finished = to_numpy(done)
    if not finished.any():
        return obs, unknown
    obs = _select(done, before, obs)
    for index in np.flatnonzero(finished):
        if final is None or final[index] is None:
            unknown[index] = True
        else:
            map_leaves(lambda column, last, i=index: _put(column, i, last), obs, final[index])
    return obs, unknown


def _put(column: Any, index: int, value: Any) -> None:
    column[index] = copied(value) if column.dtype == object else _like(value, column)


def _select(done: Any, where_done: Any, elsewhere: Any) -> Any:
    def select(other: Any, chosen: Any) -> Any:
        where: Any = torch.where if isinstance(other, torch.Tensor) else np.where
        rows = _like(done, other).reshape(-1, *[1] * (other.ndim - 1))
        return where(rows, _like(chosen, other), other)

    return map_leaves(select, elsewhere, where_done)
