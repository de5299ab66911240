"""The wrapper that users hold: it steps the environment, and writes the rows."""

from collections.abc import Callable
from typing import Any, Self

from rlblocks import FrameStack
from rlblocks.adapters.common import map_leaves, with_extra_fields
from rlblocks.adapters.gymnasium.environments import Write, kind_of
from rlblocks.adapters.gymnasium.stacked_frames import (
    StackWatch,
    has_stacking_wrapper,
    newest_in_stack,
)
from rlblocks.adapters.observations import STEP_FIELDS, as_field, copied, declared_fields
from rlblocks.checks import warn

_STACKS_OF_STACKS = (
    "the environment stacks frames and so does the buffer (frame_stack), which gives stacks "
    "of stacks; pass newest_frame=True to the Recorder, so that each frame is stored once"
)


class Recorder:
    """Stands in for an environment, and writes each transition to `buffer`.

    A row has `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`. `next_obs` is
    the true final observation at an episode's end, and a reset is never a row. Other attributes
    (`action_space`, `render`, ...) are the environment's. Apply any wrappers before this one.
    Leaving a `with` block cuts the open episodes, and closes the environment.

    Args:
        env: A single or vector environment, or a PettingZoo parallel one. That gives one row for
            each agent, with the agent's place in `possible_agents` as the field `agent`.
        buffer: A buffer, or a writer to one in another process.
        first_stream: Environment or agent i writes to stream `first_stream + i`. Recorders that
            share a buffer need ranges that do not overlap.
        autoreset_mode: For a vector environment that does not state its own: an `AutoresetMode`,
            "NextStep", "SameStep" or "Disabled".
        newest_frame: For an environment that stacks frames itself. `True` stores the last frame of
            each stack `[k, ...]`. For another layout, a function that takes what `step` returns as
            the observation, `[num_envs, ...]` of a vector environment, and gives what to store.

    Raises:
        ValueError: If a vector environment's autoreset mode is unknown or contradicted, or if
            agents take turns or differ in their shapes.
    """

    def __init__(
        self,
        env: Any,
        buffer: Any,
        *,
        first_stream: int = 0,
        autoreset_mode: Any = None,
        newest_frame: bool | Callable[[Any], Any] = False,
    ) -> None:
        if not (isinstance(newest_frame, bool) or callable(newest_frame)):
            raise TypeError(f"newest_frame must be a bool or a function, got {newest_frame!r}")
        self.env = env
        self.buffer = buffer
        self._declared = declared_fields(buffer)
        self._kind = kind_of(env, first_stream, autoreset_mode, self._declared)
        self._own_fields = dict.fromkeys((*STEP_FIELDS, *self._kind.fields))
        self._newest_frame = newest_frame
        self._watch: StackWatch | None = None
        stacks = any(isinstance(each, FrameStack) for each in getattr(buffer, "readers", ()))
        if stacks and not newest_frame:
            if has_stacking_wrapper(env):
                warn(_STACKS_OF_STACKS)
            else:
                self._watch = StackWatch()

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.buffer.end_episode(self._kind.streams)
        finally:
            self.close()

    def close(self, *arguments: Any, **options: Any) -> Any:
        """Waits until a writer's rows are in its buffer, and closes the environment."""
        try:
            if hasattr(self.buffer, "flush"):
                self.buffer.flush()
        finally:
            result = self.env.close(*arguments, **options) if hasattr(self.env, "close") else None
        return result

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Resets the environment, or those in `options["reset_mask"]`, and cuts their episodes."""
        chosen = (options or {}).get("reset_mask")  # Gymnasium removes it from the dict.
        obs, info = self.env.reset(seed=seed, options=options)
        self.buffer.end_episode(self._kind.reset(obs, chosen))
        return obs, info

    def step(self, action: Any, **fields: Any) -> tuple[Any, Any, Any, Any, Any]:
        """Steps the environment, records the transition and returns what the environment did.

        `fields` are stored with the row. Each is one number for all, or has shape `[num_envs, ...]`
        for a vector environment, or is a dict by agent for PettingZoo.

        Raises:
            ValueError: If the environment needs a reset first, or the buffer refuses the row.
                Whenever a step is taken but cannot be stored, its episode is cut at the gap.
        """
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
            batched = not isinstance(write.streams, int)
            rows = self._as_stored(write.rows, batched)
            if batched:
                self.buffer.extend(rows, write.streams, mask=write.mask)
            else:
                self.buffer.add(rows, write.streams)
            if self._watch is not None:
                self._look_for_stacks(self._watch, rows, batched)
        if write.cut is not None:
            self.buffer.end_episode(write.cut)

    def _as_stored(self, rows: dict[str, Any], batched: bool) -> dict[str, Any]:
        if pick := self._newest_frame:
            for name in "obs", "next_obs":
                stack = rows[name]
                rows[name] = pick(stack) if callable(pick) else newest_in_stack(stack, batched)
        declared = self._declared
        return {name: as_field(value, declared.get(name), batched) for name, value in rows.items()}

    def _look_for_stacks(self, watch: StackWatch, rows: dict[str, Any], batched: bool) -> None:
        step = rows["obs"], rows["next_obs"]
        # The first environment speaks for all.
        found = watch.sees_stacks(*(map_leaves(lambda x: x[0], step) if batched else step))
        if watch.finished:
            self._watch = None
        if found:
            warn(_STACKS_OF_STACKS)
