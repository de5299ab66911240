"""Tianshou: a buffer for its collectors, its off-policy algorithms and their trainer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch

from rlblocks.adapters.callers import Warner, calling_module, calling_object
from rlblocks.adapters.common import (
    EpisodeWriter,
    feedback_column,
    fill_in_lock_step,
    info_columns,
    leaves,
    map_leaves,
    n_step_and_gamma,
    steps_covered,
    to_numpy,
    with_extra_fields,
)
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


class ReplayBuffer(data.ReplayBufferManager):
    """Puts `buffer` in the place of a `VectorReplayBuffer` or `PrioritizedVectorReplayBuffer`.

    Tianshou's algorithms index the buffer after sampling from it. Here those indices address the
    latest sample, not the stored rows, so any eviction policy works. For n-step returns give the
    buffer the algorithm's `gamma`, and its `n_step_return_horizon` as `n_step`.

    Args:
        buffer_num: The number of environments, each of which is a stream.
        column: The priority column for the learner's errors; "surprise" if there is one.
        info_fields: Entries of each step's `info` to store as fields, such as "task".
        save_only_last_obs: Of observations `[k, ...]` that the environment has stacked, stores
            only the newest frame. A buffer with `frame_stack=k` stacks them again.

    Raises:
        ValueError: If the buffer has no such `column`.
    """

    def __init__(
        self,
        buffer: Buffer,
        buffer_num: int = 1,
        *,
        column: str | None = None,
        info_fields: Sequence[str] = (),
        save_only_last_obs: bool = False,
    ) -> None:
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
        self._walked = False
        self._warn = Warner()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _warn=Warner(), _walked=True)  # Version 0.1 pickled neither.

    def __getattr__(self, name: str) -> Any:
        if name not in (*self._reserved_keys, "weight", "last_index"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if not (_within_update() and name in self._meta):
            raise AttributeError(f"{name} is an array by position, and {_NO_POSITIONS}")
        return self._meta[name]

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
        """
        streams = np.arange(self.buffer_num) if buffer_ids is None else np.asarray(buffer_ids)
        if np.ndim(batch.terminated) == 0:  # As Tianshou's buffer for one environment takes it.
            batch = data.Batch.stack([batch])
        rows = self._to_rows(batch)
        if rows["reward"].shape[:1] != streams.shape:
            raise ValueError(
                f"expected one reward for each of {len(streams)} environments, "
                f"got shape {list(rows['reward'].shape)}"
            )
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
        fill_in_lock_step(self.buffer, lambda at: self._to_rows(buffer[at]), indices[:, None])
        return indices

    def _to_rows(self, batch: Any) -> dict[str, Any]:
        rows = {ours: _to_arrays(batch[theirs]) for theirs, ours in _OUR_NAMES.items()}
        for flag in ("terminated", "truncated"):
            rows[flag] = rows[flag].astype(bool)
        if self.save_only_last_obs:
            for name in ("obs", "next_obs"):
                rows[name] = map_leaves(lambda frames: frames[:, -1], rows[name])
        infos = [batch.info[i] for i in range(len(rows["reward"]))] if self.info_fields else []
        return with_extra_fields(rows, info_columns(infos, self.info_fields))

    def sample(self, batch_size: int | None) -> tuple[Any, np.ndarray]:
        """A Tianshou `Batch` of arrays, with `weight`, and indices that hold until the next call.

        Warns once if the algorithm has another `gamma` than the buffer.

        Raises:
            ValueError: For a `batch_size` of 0 or None, or a buffer that returns slices.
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
        fields = map_leaves(to_numpy, {k: batch[v] for k, v in _OUR_NAMES.items()})
        done = fields["terminated"] | fields["truncated"]
        self._ids = batch.ids
        self._drawn = data.Batch(fields, done=done, weight=batch.weights.numpy(), info=data.Batch())

        # Tianshou sums rewards by walking `next` until `done`. So a row that covers k steps is laid
        # out as a chain of k links, `batch_size` apart, whose first link pays the whole return.
        steps = np.ones(batch_size, dtype=np.int64)
        if self._gamma is not None:
            steps = steps_covered(batch["discount"], self._gamma).numpy()
        links = np.arange(steps.max())[:, None]
        rewards = np.zeros((len(links) * batch_size, *fields["rew"].shape[1:]))
        rewards[:batch_size] = fields["rew"]
        self._meta = data.Batch(
            rew=rewards,
            done=(links >= steps - 1).reshape(-1),
            terminated=np.tile(fields["terminated"], len(links)),
        )
        self._latest, self._horizon, self._walked = np.arange(batch_size), 1, False
        return self._drawn[self._latest], self._latest

    def _check_algorithm(self) -> None:
        if self._gamma is None or (algorithm := calling_object(algorithms.Algorithm)) is None:
            return
        if self._n_step > 1 and isinstance(algorithm, algorithms.ICMOffPolicyWrapper):
            self._warn(
                f"with n_step={self._n_step}, the curiosity model gets an obs_next that many steps "
                "ahead; for one step, use n_step=1 and n_step_return_horizon=1"
            )
        algorithm = getattr(algorithm, "wrapped_algorithm", algorithm)
        self._warn.compare_gammas(self._gamma, getattr(algorithm, "gamma", None), algorithm)

    def next(self, index: Any) -> np.ndarray:
        """For Tianshou's algorithms: the next link of each chain that `sample` laid out."""
        if not _within_update():
            self._refuse()
        self._horizon += 1
        return index + len(self._ids) * ~self._meta.done[index]

    def unfinished_index(self) -> np.ndarray:
        """For Tianshou's algorithms, which ask once a return, when their walk is over."""
        if not _within_update():
            self._refuse()
        if self._latest is not None and self._horizon != self._n_step:
            raise self._wrong_horizon()
        self._horizon, self._walked = 1, True
        return np.empty(0, dtype=np.int64)  # Every chain ends in `done`.

    def get_buffer_indices(self, start: int, stop: int) -> Any:
        """For collectors, which want the length of an episode."""
        return range(start, stop)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, range):  # A collector wants an episode's length. Its rows may be gone.
            return data.Batch(step=np.array(index))
        by_algorithm = isinstance(index, np.ndarray) and _within_update()
        if self._latest is None or not (by_algorithm or index is self._latest):
            raise TypeError(
                "only the indices of the latest sample can be looked up; "
                "buffer.contents() has the stored rows"
            )
        if by_algorithm and not self._meta.done[index].all():
            raise self._wrong_horizon()
        return self._drawn[index % len(self._ids)]

    def update_weight(self, index: np.ndarray, new_weight: Any) -> None:
        """Writes the size of each signed error `[batch]`, if the buffer has a column for it.

        Raises:
            ValueError: If `index` is not what the latest `sample` returned.
        """
        if index is not self._latest:
            raise ValueError("update_weight takes the indices of the latest sample, unchanged")
        if self._n_step > 1 and not self._walked and _within_update():
            self._warn(
                f"the buffer has n_step={self._n_step}, but the algorithm computed no n-step "
                "return: if its targets are of one step, give the buffer no n_step"
            )
        if self.column is None:
            return
        error = torch.as_tensor(new_weight).detach().cpu()
        # An algorithm that knows no priorities hands back the importance weights it was given.
        if np.array_equal(error, self._drawn.weight):
            self._warn(
                f"this buffer ranks rows by {self.column!r}, but the algorithm sent no errors "
                "back: use a preset that needs no feedback, such as fifo or reservoir"
            )
            return
        self.buffer.update_items(self._ids, {self.column: error.abs()})

    def _wrong_horizon(self) -> ValueError:
        return ValueError(
            f"the algorithm's n_step_return_horizon is {self._horizon}, but the buffer has "
            f"n_step={self._n_step}: give the buffer the same horizon, and the same gamma"
        )

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises `TypeError`, as rows have no positions."""
        raise TypeError(_NO_POSITIONS)

    # Inherited, these would act on the latest sample as if it were the stored rows.
    sample_indices = prev = get = set_batch = set_array_at_key = _refuse
    dropnull = save_hdf5 = _refuse


def _within_update() -> bool:
    """Whether an algorithm is asking. Its trainer's hooks, like a user's loop, mean stored rows."""
    return calling_module("tianshou").startswith("tianshou.algorithm.")


def _has_nan(value: Any) -> bool:
    return any(leaf.dtype.kind == "f" and np.isnan(leaf).any() for leaf in leaves(value))


def _to_arrays(value: Any) -> Any:
    if isinstance(value, data.Batch | Mapping):
        return {key: _to_arrays(part) for key, part in value.items()}
    return data.to_numpy(value)
