"""Tianshou: a buffer for its collectors, its off-policy algorithms and their trainer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch

from rlblocks.adapters.common import (
    EpisodeWriter,
    fill_in_lock_step,
    info_columns,
    leaves,
    map_leaves,
    to_numpy,
    with_extra_fields,
)
from rlblocks.adapters.discounting import n_step_and_gamma, require_gamma, steps_covered
from rlblocks.adapters.feedback import feedback_column, no_errors
from rlblocks.adapters.stacks import frames_of, newest_frames
from rlblocks.adapters.trainer_buffer import TrainerBuffer
from rlblocks.extras import import_extra

if TYPE_CHECKING:
    from tianshou import algorithm as algorithms
    from tianshou import data

    from rlblocks import Buffer
else:
    data = import_extra("tianshou.data", "tianshou")
    algorithms = import_extra("tianshou.algorithm", "tianshou")

__all__ = ["ReplayBuffer"]

_OUR_NAMES = {
    "obs": "obs",
    "act": "action",
    "rew": "reward",
    "obs_next": "next_obs",
    "terminated": "terminated",
    "truncated": "truncated",
}
_NO_POSITIONS = (
    "an rlblocks buffer has no positions to read or write: use sample(), or contents(), "
    "update_items() and save() of .buffer"
)


class _Indices(np.ndarray):
    """Places in the latest sample. Their class tells them from positions that a user makes up."""

    __array_priority__ = 1  # So that `np.stack` keeps the class.
    stale = False


class _Terminations:
    """`replay.terminated`, which only the latest sample's indices can read."""

    def __init__(self, replay: ReplayBuffer) -> None:
        self._replay = replay

    def __getitem__(self, index: Any) -> np.ndarray:
        _require_indices(index)
        self._replay._stage = "summing"
        return np.asarray(self._replay._meta.terminated[index])

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(_NO_POSITIONS)


class ReplayBuffer(TrainerBuffer, data.ReplayBufferManager):
    """Puts `buffer` in the place of a `VectorReplayBuffer` or `PrioritizedVectorReplayBuffer`.

    Tianshou's algorithms index the buffer after sampling from it. Here those indices address the
    latest sample, not the stored rows, so any eviction policy works.

    Args:
        buffer_num: The number of environments, each of which is a stream.
        algorithm: The one that learns from it. A buffer with an `n_step` needs it, to check its
            `gamma` and horizon. It is not pickled: set `replay.algorithm` again.
        column: The priority column for the learner's errors; "surprise" if there is one.
        info_fields: Entries of each step's `info` to store as fields, such as "task".
        save_only_last_obs: Of observations `[k, ...]` that the environment has stacked, stores
            only the newest frame. The buffer needs `frame_stack=k`, and stacks them again.

    Raises:
        ValueError: If the buffer has no such `column`, or does not fit `algorithm` or
            `save_only_last_obs`.
    """

    algorithm: Any = None
    # How far an algorithm is with the latest sample: "drawn", "summing" a return, or "summed".
    _stage: str | None = None

    def __init__(
        self,
        buffer: Buffer,
        buffer_num: int = 1,
        *,
        algorithm: Any = None,
        column: str | None = None,
        info_fields: Sequence[str] = (),
        save_only_last_obs: bool = False,
    ) -> None:
        if save_only_last_obs and not frames_of(buffer):
            raise ValueError("save_only_last_obs needs a buffer with frame_stack=, to stack again")
        # Collectors insist on this base class. Its constructor would allocate a second buffer.
        self._meta: Any = data.Batch()  # Where the base class looks up `rew`, `done`, ...
        self.buffer = buffer
        self.buffer_num = buffer_num
        self.maxsize = buffer.capacity
        self.options = {"ignore_obs_next": False}
        self.column = feedback_column(buffer, column)
        self.info_fields = info_fields
        self.save_only_last_obs = save_only_last_obs
        self._n_step, self._gamma = n_step_and_gamma(buffer)
        self._writer = EpisodeWriter(buffer, buffer_num)
        self._returns = np.zeros(buffer_num)
        self._lengths = np.zeros(buffer_num, dtype=np.int64)
        self._fields_with_nan: set[str] = set()
        self._latest: np.ndarray | None = None
        self._horizon = 1  # How many steps the algorithm has walked from the latest sample.
        self.algorithm = algorithm
        self._check_algorithm()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"algorithm": None, "_stage": None, "_latest": None}

    def __getattr__(self, name: str) -> Any:
        """The arrays that `compute_nstep_return` reads, in the order in which it reads them."""
        if name not in (*self._reserved_keys, "weight", "last_index"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name == "terminated" and self._stage:
            return _Terminations(self)
        if name == "done" and self._stage == "summing":
            return self._meta.done
        if name == "rew" and self._stage == "summing":
            self._stage = "summed"
            return self._meta.rew
        if name == "rew" and self._stage == "drawn" and self._meta.rew.ndim > 1:
            return self._meta.rew  # An algorithm of several agents first deals the rewards out.
        raise AttributeError(f"{name} is an array by position, and {_NO_POSITIONS}")

    def __len__(self) -> int:
        return len(self.buffer)

    def __repr__(self) -> str:
        return f"ReplayBuffer({self.buffer!r}, buffer_num={self.buffer_num})"

    def reset(self, keep_statistics: bool = False) -> None:
        """Empties the buffer, and forgets the open episodes' returns unless told to keep them."""
        self._writer.warm_up.clear()
        self._fields_with_nan.clear()
        if not keep_statistics:
            self._returns[:], self._lengths[:] = 0, 0

    def set_beta(self, beta: float) -> None:
        """Sets the exponent of the importance weights.

        Raises:
            TypeError: If the buffer's sampler has none.
        """
        if not hasattr(self.buffer.sampler, "beta"):
            raise TypeError(f"{self.buffer.sampler} has no beta to set: use presets.prioritized")
        self.buffer.sampler.beta = beta

    def hasnull(self) -> bool:
        """Whether a NaN was added since the last reset."""
        return bool(self._fields_with_nan)

    def isnull(self) -> Any:
        """The fields that had one, for the collector's error message."""
        return data.Batch({name: np.ones(1, dtype=bool) for name in self._fields_with_nan})

    def add(self, batch: Any, buffer_ids: Any = None) -> tuple[Any, Any, Any, Any]:
        """Stores one step of each environment in `buffer_ids` (default all).

        Returns each step's place in its episode, the episode's return and length (0 unless it has
        ended), and 0 for its start.

        Raises:
            ValueError: If the buffer would stack stacks, or other stacks than the policy saw.
        """
        streams = np.arange(self.buffer_num) if buffer_ids is None else np.asarray(buffer_ids)
        if np.ndim(batch.terminated) == 0:  # As Tianshou's buffer for one environment takes it.
            batch = data.Batch.stack([batch])
        if np.shape(batch.rew)[:1] != streams.shape:
            raise ValueError(
                f"expected one reward for each of {len(streams)} environments, "
                f"got shape {list(np.shape(batch.rew))}"
            )
        rows, self._stage = self._to_rows(batch, self._lengths[streams] == 0), None
        restarted = self._writer.write(rows, streams)
        if self._returns.shape[1:] != rows["reward"].shape[1:]:  # One reward for each agent.
            self._returns = np.zeros((self.buffer_num, *rows["reward"].shape[1:]))
        self._returns[restarted], self._lengths[restarted] = 0, 0
        self._fields_with_nan.update(name for name, value in rows.items() if _has_nan(value))

        done = rows["terminated"] | rows["truncated"]
        returns, lengths = self._returns[streams] + rows["reward"], self._lengths[streams] + 1
        self._returns[streams], self._lengths[streams] = returns, lengths
        self._returns[streams[done]], self._lengths[streams[done]] = 0, 0
        returns[~done] = 0
        return lengths - 1, returns, lengths * done, np.zeros_like(lengths)

    def update(self, buffer: Any) -> np.ndarray:
        """Adds the transitions of one of Tianshou's own buffers, and returns their indices there.

        Raises:
            TypeError: If `buffer` is an rlblocks buffer.
        """
        indices = buffer.sample_indices(0)

        def read(at: np.ndarray) -> dict[str, Any]:
            return self._to_rows(buffer[at], np.zeros(len(at), dtype=bool))

        fill_in_lock_step(self.buffer, read, indices[:, None])
        return indices

    def _to_rows(self, batch: Any, begins: np.ndarray) -> dict[str, Any]:
        rows = {ours: _to_arrays(batch[theirs]) for theirs, ours in _OUR_NAMES.items()}
        for flag in ("terminated", "truncated"):
            rows[flag] = rows[flag].astype(bool)
        if (frames := frames_of(self.buffer)) and self.save_only_last_obs:
            rows = newest_frames(rows, frames, begins)
        elif frames:
            done, advice = rows["terminated"] | rows["truncated"], "pass save_only_last_obs=True"
            self._stacks.require_frames(rows["obs"], rows["next_obs"], done, advice)
        infos = [batch.info[i] for i in range(len(rows["reward"]))] if self.info_fields else []
        return with_extra_fields(rows, info_columns(infos, self.info_fields))

    def sample(self, batch_size: int | None) -> tuple[Any, np.ndarray]:
        """A Tianshou `Batch` of arrays, with `weight`, and indices that hold until the next call.

        Raises:
            ValueError: For a `batch_size` of 0 or None, a buffer that returns slices or does not
                fit `algorithm`, or one that expects errors back and gets none.
        """
        if not batch_size:
            raise ValueError(
                f"batch_size must be positive, got {batch_size}: this buffer is off-policy. "
                ".buffer.contents() has every stored transition; an on-policy algorithm needs "
                "Tianshou's own buffer, and CQL needs calibrated=False"
            )
        self._check_algorithm()
        batch = self._writer.warm_up.sample(batch_size).to("cpu")
        if batch.ids.ndim != 1:
            raise ValueError("Tianshou's algorithms take transitions, but the buffer gives slices")
        if self.column is not None:
            self._feedback.drawn(self.buffer, self.column, batch.ids)
        fields = map_leaves(to_numpy, {k: batch[v] for k, v in _OUR_NAMES.items()})
        done = fields["terminated"] | fields["truncated"]
        self._ids = batch.ids
        self._drawn = data.Batch(fields, done=done, weight=batch.weights.numpy(), info=data.Batch())

        # Tianshou sums rewards by walking `next` until `done`. So a row that covers k steps is laid
        # out as a chain of k links, `batch_size` apart, whose first link pays the whole return.
        steps = steps_covered(batch, self.buffer).numpy()
        links = np.arange(steps.max())[:, None]
        rewards = np.zeros((len(links) * batch_size, *fields["rew"].shape[1:]))
        rewards[:batch_size] = fields["rew"]
        self._meta = data.Batch(
            rew=rewards,
            done=(links >= steps - 1).reshape(-1),
            terminated=np.tile(fields["terminated"], len(links)),
        )
        if isinstance(self._latest, _Indices):
            self._latest.stale = True
        self._latest, self._horizon, self._stage = np.arange(batch_size).view(_Indices), 1, "drawn"
        return self._drawn[np.arange(batch_size)], self._latest

    def _check_algorithm(self) -> None:
        for learner in _learners(self.algorithm):
            name = type(learner).__name__
            if self._n_step > 1 and isinstance(learner, algorithms.ICMOffPolicyWrapper):
                raise ValueError(
                    f"the buffer has n_step={self._n_step}, so the curiosity model would get an "
                    "obs_next that many steps ahead: use n_step=1 and n_step_return_horizon=1"
                )
            if self.column and isinstance(learner, algorithms.MultiAgentOffPolicyAlgorithm):
                raise no_errors(self.column)
            if not hasattr(learner, "gamma"):  # It computes no target, or leaves that to others.
                continue
            horizon = getattr(learner, "n_step", getattr(learner, "n_step_return_horizon", 1))
            if horizon != self._n_step:
                raise self._wrong_horizon(horizon)
            if self._gamma is not None and self._n_step > 1:
                require_gamma(self._gamma, learner.gamma, name)

    def next(self, index: Any) -> np.ndarray:
        """For Tianshou's algorithms: the next link of each chain that `sample` laid out."""
        _require_indices(index)
        self._horizon += 1
        return index + len(self._ids) * ~self._meta.done[index]

    def unfinished_index(self) -> np.ndarray:
        """For Tianshou's algorithms, which ask once a return, when their walk is over."""
        if self._stage != "summing":
            self._refuse()
        horizon, self._horizon = self._horizon, 1
        if horizon != self._n_step:
            raise self._wrong_horizon(horizon)
        if self._n_step > 1 and self.algorithm is None:
            raise ValueError(
                f"the buffer has n_step={self._n_step} and gamma={self._gamma}, and Tianshou does "
                "not show it the algorithm's: pass algorithm= to the ReplayBuffer, or set "
                "replay.algorithm after unpickling"
            )
        return np.empty(0, dtype=np.int64)  # Every chain ends in `done`.

    def get_buffer_indices(self, start: int, stop: int) -> Any:
        """For collectors, which want the length of an episode."""
        return range(start, stop)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, range):  # A collector wants an episode's length. Its rows may be gone.
            return data.Batch(step=np.array(index))
        _require_indices(index)
        if index is not self._latest and not self._meta.done[index].all():
            raise self._wrong_horizon(self._horizon)
        return self._drawn[np.asarray(index) % len(self._ids)]

    def update_weight(self, index: np.ndarray, new_weight: Any) -> None:
        """Writes the size of each signed error `[batch]`, if the buffer has a column for it.

        Raises:
            ValueError: If `index` is not what the latest `sample` returned, or the algorithm
                ignores the buffer's priorities, weights or horizon.
        """
        if index is not self._latest:
            raise ValueError("update_weight takes the indices of the latest sample, unchanged")
        stage, self._stage = self._stage, None
        if self._n_step > 1 and stage != "summed":
            raise self._wrong_horizon(1)
        error, weights = torch.as_tensor(new_weight).detach().cpu(), self._drawn.weight
        # An algorithm that knows no priorities hands back the importance weights it was given.
        if not np.array_equal(error, weights):
            if self.column is not None:
                self._feedback.write(self.buffer, self.column, self._ids, error)
        elif self.column is not None:
            raise no_errors(self.column)
        elif (weights != weights[0]).any():
            raise ValueError(
                "the algorithm ignores the importance weights of this buffer's sampler: use a "
                "preset that replays uniformly, such as fifo or reservoir"
            )

    def _wrong_horizon(self, horizon: int) -> ValueError:
        return ValueError(
            f"the algorithm's n_step_return_horizon is {horizon}, but the buffer has "
            f"n_step={self._n_step}: give the buffer the same horizon, and the same gamma"
        )

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises `TypeError`, as rows have no positions."""
        raise TypeError(_NO_POSITIONS)

    # Inherited, these would act on the latest sample as if it were the stored rows.
    sample_indices = prev = get = set_batch = set_array_at_key = _refuse
    dropnull = save_hdf5 = _refuse


def _require_indices(index: Any) -> None:
    if not isinstance(index, _Indices) or index.stale:
        raise TypeError(f"only the indices of the latest sample can be looked up; {_NO_POSITIONS}")


def _learners(algorithm: Any) -> list[Any]:
    """An algorithm, and those inside it: the one that it wraps, or one for each agent."""
    if algorithm is None:
        return []
    if not isinstance(algorithm, algorithms.Algorithm):
        raise TypeError(f"algorithm must be one of Tianshou's, got {type(algorithm).__name__}")
    return [part for part in algorithm.modules() if isinstance(part, algorithms.Algorithm)]


def _has_nan(value: Any) -> bool:
    return any(leaf.dtype.kind == "f" and np.isnan(leaf).any() for leaf in leaves(value))


def _to_arrays(value: Any) -> Any:
    if isinstance(value, data.Batch | Mapping):
        return {key: _to_arrays(part) for key, part in value.items()}
    return data.to_numpy(value)
