"""The wrapper that users hold: it steps the environment, and writes the rows."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, Self

from rlblocks import claims
from rlblocks.adapters.common import with_extra_fields
from rlblocks.adapters.gymnasium.environments import NOT_RESET, Write, kind_of
from rlblocks.adapters.gymnasium.simulators import PartialReset, partial_reset
from rlblocks.adapters.gymnasium.stacked_frames import Frames
from rlblocks.adapters.gymnasium.streams import (
    begin_writing,
    cut_abandoned,
    end_writing,
    take_streams,
)
from rlblocks.adapters.gymnasium.teams import Team
from rlblocks.adapters.observations import STEP_FIELDS, as_field, copied, declared_fields
from rlblocks.checks import whole_number

_SETTINGS = ("first_stream", "autoreset_mode", "newest_frame", "drop_truncated")


class Recorder:
    """Stands in for an environment, and writes each transition to `buffer`.

    A row has `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`. `next_obs` is
    the true final observation at an episode's end, and a reset is never a row. Other attributes
    (`action_space`, `render`, ...) are the environment's. Where that is Gymnasium's, this is a
    `Wrapper` or a `VectorWrapper`. What wrappers around it change is not recorded.

    Args:
        env: A single or vector environment, or a PettingZoo parallel one. That gives one row for
            each agent, with the agent's place in `possible_agents` as the field `agent`.
        buffer: A buffer, or a writer to one in another process.
        first_stream: Environment or agent i writes to stream `first_stream + i`. By default it
            takes the lowest streams that no other recorder or writer holds.
        autoreset_mode: For a vector environment that does not state its own: an `AutoresetMode`,
            "NextStep", "SameStep" or "Disabled".
        newest_frame: For an environment that stacks frames itself. `True` stores the last frame of
            each stack `[k, ...]`. For another layout, a function that takes what `step` returns as
            the observation, `[num_envs, ...]` of a vector environment, and gives what to store.
            `False` stores observations as they are, even if the buffer then stacks stacks. By
            default that is refused: Gymnasium's and ManiSkill's wrappers at once, and other stacks
            of up to 16 frames on the host as soon as the first 200 steps show them.
        drop_truncated: For an environment that resets in the same step and gives no final
            observation: leave its truncated steps out, and end their episodes a step early. Its
            terminated steps get their own `obs` as `next_obs`, and its flags are read on the host.

    Raises:
        ValueError: If a vector environment's autoreset mode is unknown or contradicted, agents take
            turns or differ in their shapes, or the buffer's stacks would not be what the agent saw.
    """

    def __init__(
        self,
        env: Any,
        buffer: Any,
        *,
        first_stream: int | None = None,
        autoreset_mode: Any = None,
        newest_frame: bool | Callable[[Any], Any] | None = None,
        drop_truncated: bool = False,
    ) -> None:
        if not (isinstance(newest_frame, bool | None) or callable(newest_frame)):
            raise TypeError(f"newest_frame must be a bool or a function, got {newest_frame!r}")
        self.env = env
        self.buffer = buffer
        self._first_stream = (
            first_stream if first_stream is None else whole_number("first_stream", first_stream, 0)
        )
        self._declared = declared_fields(buffer)
        self._kind = kind_of(env, autoreset_mode, drop_truncated, self._declared)
        self._kind.streams += self._first_stream or 0
        self._own_fields = dict.fromkeys((*STEP_FIELDS, *self._kind.fields))
        self._frames = Frames(env, buffer, newest_frame)
        self._writing = False
        self._become_wrapper()
        with contextlib.suppress(ValueError):  # Their holder may be gone by the first reset.
            self._take_streams(self._first_stream)

    def _become_wrapper(self) -> None:
        gymnasium = sys.modules.get("gymnasium")  # An environment of its kind has imported it.
        if gymnasium is None:
            return
        vector = gymnasium.vector
        for kind, wrapper in (
            (gymnasium.Env, gymnasium.Wrapper),
            (vector.VectorEnv, vector.VectorWrapper),
        ):
            if isinstance(self.env, kind) and not isinstance(self, wrapper):
                own: type = type(self)
                self.__class__ = _wrapper_class(own, wrapper)
                wrapper.__init__(self, self.env)
                return

    def _take_streams(self, first: int | None) -> None:
        self._kind.streams = take_streams(self.buffer, self, len(self._kind.streams), first)

    @property
    def streams(self) -> list[int]:
        """The stream of each environment or agent. Free ones are chosen anew at the first reset."""
        return self._kind.streams.tolist()

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS or (
            name in ("env", "buffer") and vars(self).get(name, value) is not value
        ):
            raise AttributeError(f"{name} is fixed: make a new Recorder({name}=...)")
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.env = state["env"]
        self._become_wrapper()
        vars(self).update(state if "_frames" in state else _migrated(state))
        taken = any(claims.holder_of(self.buffer, each) is not None for each in self.streams)
        self._take_streams(None if taken else self.streams[0])
        self._writing &= not taken
        if self._writing:
            begin_writing(self.buffer, self, self._kind.streams)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self, *arguments: Any, **options: Any) -> Any:
        """Cuts its episodes, frees its streams, waits for a writer, and closes the environment."""
        try:
            if self._writing:
                self._writing = False
                end_writing(self.buffer, self._kind.streams)
            if hasattr(self.buffer, "flush"):
                self.buffer.flush()
        finally:
            claims.release(self.buffer, self)
            result = self.env.close(*arguments, **options) if hasattr(self.env, "close") else None
        return result

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None, **others: Any
    ) -> tuple[Any, Any]:
        """Resets the environment, and cuts the episodes that this ends.

        Of a vector environment, only those are cut that are named by Gymnasium's
        `options["reset_mask"]`, ManiSkill's `options["env_idx"]` or Isaac Lab's `env_ids=`.

        Raises:
            ValueError: If `first_stream` names streams that another recorder or a writer holds.
        """
        # Before the call, as Gymnasium removes its mask from the dict.
        partial = partial_reset(self.env, options, others.get("env_ids"))
        return self._restart(self.env.reset(seed=seed, options=options, **others), partial)

    def reset_to(self, state: Any, env_ids: Any = None, **others: Any) -> tuple[Any, Any]:
        """Isaac Lab's reset to a given state, which cuts episodes as `reset` does."""
        partial = partial_reset(self.env, None, env_ids)
        return self._restart(self.env.reset_to(state, env_ids, **others), partial)

    def _restart(self, outcome: tuple[Any, Any], partial: PartialReset | None) -> tuple[Any, Any]:
        obs, info = outcome
        if self._writing:
            cut_abandoned(self.buffer)
        else:
            # In `env = Recorder(...)`, the one before is dropped only after this one is made.
            self._take_streams(self._first_stream)
            partial = None
        cut = self._kind.reset(obs, partial)
        self._frames.start_episodes(cut)
        self.buffer.end_episode(cut)
        if not self._writing:
            self._writing = True
            begin_writing(self.buffer, self, self._kind.streams)
        return obs, info

    def step(self, action: Any, **fields: Any) -> tuple[Any, Any, Any, Any, Any]:
        """Steps the environment, records the transition and returns what the environment did.

        `fields` are stored with the row. Each is one number for all, or has shape `[num_envs, ...]`
        for a vector environment, or is a dict by agent for PettingZoo.

        Raises:
            ValueError: If the environment needs a reset first, or the buffer refuses the row.
                Whenever a step is taken but cannot be stored, its episode is cut at the gap.
        """
        if not self._writing:
            raise ValueError(NOT_RESET)
        # Copied first, because an environment may write into the arrays it is given or gave.
        kept_action = self._kind.prepare(self.env, action)
        if fields:
            with_extra_fields(self._own_fields, fields)
            fields = copied(fields)
        outcome = self.env.step(action)
        try:
            if len(outcome) != 5:
                raise ValueError(
                    "step must return (obs, reward, terminated, truncated, info), but returned "
                    f"{len(outcome)} values; wrap an environment of the old Gym for Gymnasium"
                )
            for write in self._kind.writes(kept_action, fields, outcome):
                self._write(write)
        except BaseException:
            self.buffer.end_episode(self._kind.streams)
            raise
        return outcome

    def _write(self, write: Write) -> None:
        if write.rows is not None:
            batched, declared = not isinstance(write.streams, int), self._declared
            rows = self._frames.stored(write.rows, write.streams, write.mask)
            rows = {name: as_field(rows[name], declared.get(name), batched) for name in rows}
            if batched:
                self.buffer.extend(rows, write.streams, mask=write.mask)
            else:
                self.buffer.add(rows, write.streams)
        if write.cut is not None:
            self.buffer.end_episode(write.cut)


class _AsWrapper:
    """Where a recorder differs from Gymnasium's wrappers: it leaves the environment as it is."""

    env: Any

    @property
    def spec(self) -> Any:
        return self.env.spec

    def set_wrapper_attr(self, *arguments: Any, **options: Any) -> Any:
        return self.env.set_wrapper_attr(*arguments, **options)

    def __del__(self) -> None:
        """In Gymnasium 1.1, a dropped vector wrapper would close the environment."""

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self).__bases__[0],), vars(self)


@functools.cache
def _wrapper_class(recorder: type, wrapper: type) -> type:
    names = {"__module__": recorder.__module__, "__doc__": recorder.__doc__}
    return type(recorder.__name__, (recorder, _AsWrapper, wrapper), names)


def _migrated(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a recorder that version 0.1 pickled."""
    env, kind = state["env"], state["_kind"]
    vars(kind).update(_team=Team(env), _drop_truncated=True)
    frames = Frames(env, state["buffer"], state["_newest_frame"])
    kept = {name: state[name] for name in state if name not in ("_watch", "_newest_frame")}
    return kept | {"_frames": frames, "_first_stream": None, "_writing": kind._obs is not None}
