"""TorchRL: a collector's TensorDicts go in, and what its losses read comes out."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch

from rlblocks import Batch
from rlblocks.adapters.callers import Warner, calling_object
from rlblocks.adapters.common import (
    feedback_column,
    n_step_and_gamma,
    steps_covered,
    to_numpy,
)
from rlblocks.adapters.torchrl_layout import (
    ENVIRONMENT,
    MASK,
    TRAJECTORY,
    from_rows,
    pack,
    to_rows,
)
from rlblocks.adapters.trajectories import TrajectoryWriter
from rlblocks.extras import import_extra

if TYPE_CHECKING:
    from tensordict import TensorDictBase
    from torchrl import data, objectives, trainers
    from torchrl.trainers import algorithms

    from rlblocks import Buffer
else:
    data, objectives, trainers, algorithms = (
        import_extra(f"torchrl.{name}", "torchrl")
        for name in ("data", "objectives", "trainers", "trainers.algorithms")
    )

__all__ = ["ReplayBuffer", "to_tensordict"]

_PATIENCE = 100  # batches without an error coming back, before a warning
_STEPS = "steps_to_next_obs"
_TRANSFORMS = ("append_transform", "insert_transform", "transform")


def to_tensordict(batch: Batch) -> TensorDictBase:
    """The batch's fields as they are, plus its ids as "index" and weights as "priority_weight".

    The batch size is the shape of the ids: `[batch]`, or `[batch, length]` for slices.

    Raises:
        ValueError: If a field has one of those two names.
    """
    return pack(batch.fields, batch)


class ReplayBuffer:
    """Gives `buffer` the methods of TorchRL's `TensorDictReplayBuffer` that a training loop uses.

    Steps are stored under the usual names (`obs`, `reward`, `next_obs`, ...), so every preset
    works, and come back in TorchRL's layout.

    Args:
        batch_size: The default for `sample`.
        priority_key: Where the loss leaves its error.
        column: The priority column for that error; "surprise" if there is one.

    Raises:
        ValueError: If the buffer has no such `column`.
    """

    # These lead a collector to call `share` before it copies this into other processes.
    shared, _storage = False, None

    def __init__(
        self,
        buffer: Buffer,
        *,
        batch_size: int | None = None,
        priority_key: Any = "td_error",
        column: str | None = None,
    ) -> None:
        self.buffer = buffer
        self.batch_size = batch_size
        self.priority_key = priority_key
        self.column = feedback_column(buffer, column)
        self.write_count = 0
        self._unanswered = 0
        self._writer = TrajectoryWriter(buffer)
        self._warn = Warner()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_expected" in state:  # Pickled by version 0.1.
            state.update(_writer=TrajectoryWriter(state["buffer"]), _warn=Warner())
            state["_writer"].load_state_dict({"expected": state.pop("_expected")})
        vars(self).update(state)

    def __getattr__(self, name: str) -> Any:
        advice = "its rlblocks buffer, .buffer, has the settings and the other calls"
        if name in _TRANSFORMS:
            advice = "transform each sample yourself, or give the buffer n_step= or frame_stack="
        raise AttributeError(f"the rlblocks ReplayBuffer has no {name!r}: {advice}")

    def __len__(self) -> int:
        return len(self.buffer)

    def __iter__(self) -> Iterator[TensorDictBase]:
        """Samples of `batch_size` without end, or one epoch if the sampler has epochs."""
        size = self._size(None)
        if hasattr(self.buffer.sampler, "remaining"):
            yield from map(self._to_steps, self.buffer.epoch(size))
        else:
            yield from map(self.sample, itertools.repeat(None))

    def __getitem__(self, index: Any) -> Any:
        """Stored steps, as in `buffer.contents()`, which this calls: it copies them all.

        An int or a slice counts from the oldest step. A tensor holds ids, as `extend` and
        `sample()["index"]` give them. A key gives that entry of every step.

        Raises:
            IndexError: For a position that is out of range, or the id of a step that is not held.
        """
        held = self.buffer.contents()
        fields = {k: v for k, v in held.fields.items() if k not in self.buffer.columns}
        steps = self._to_steps(Batch(fields, held.ids, held.weights)) if fields else pack({}, held)
        if isinstance(index, torch.Tensor | np.ndarray | list):
            ids = torch.as_tensor(index, device=held.ids.device)
            if ids.dtype == torch.bool:
                return steps[ids]
            if not torch.isin(ids, held.ids).all():
                raise IndexError(
                    "not all of these are ids of held steps; for positions, use replay[:][index]"
                )
            ordered, positions = held.ids.sort()
            index = positions[torch.searchsorted(ordered, ids.contiguous())]
        return steps[index]

    @property
    def storage(self) -> Any:
        """What TorchRL's trainers ask of a storage: its `device` and `max_size`."""
        return SimpleNamespace(device=self.buffer.device, max_size=self.buffer.capacity)

    @property
    def sampler(self) -> Any:
        """The buffer's sampler, so that `replay.sampler.beta = ...` works.

        For whole slices drawn uniformly, it is the TorchRL `SliceSampler` that would draw the same,
        as `TdMpc2Trainer` inspects that.
        """
        sampler = self.buffer.sampler
        if (
            not hasattr(sampler, "length")
            or hasattr(sampler, "beta")
            or sampler.pad
            or sampler.burn_in
            or (sampler.stride, sampler.ends) != (1, "avoid")
        ):
            return sampler
        return data.SliceSampler(
            slice_len=sampler.length, traj_key=TRAJECTORY, output_layout="batch_time"
        )

    def add(self, step: TensorDictBase) -> torch.Tensor:
        """Stores one step, of batch size `[]` or `[*envs]`, and returns ids of that shape."""
        return self.extend(step.unsqueeze(-1)).squeeze(-1)

    def extend(self, steps: TensorDictBase) -> torch.Tensor:
        """Stores steps of batch size `[time]` or `[*envs, time]`, and returns ids of that shape.

        The padding that `("collector", "mask")` marks is left out. A buffer that joins steps
        follows each trajectory from batch to batch by `"env_index"` or `("collector", "traj_ids")`,
        else by its row. It cuts an episode where an observation is not the one that the step before
        led to, and warns once if that happens within a batch.

        Raises:
            ValueError: If `steps` has no batch axis, or lacks `("next", "reward")` or
                `("next", "done")`.
        """
        if steps.ndim == 0:
            raise ValueError("steps need a time axis: pass step.unsqueeze(-1)")
        if 0 in steps.shape:
            return torch.empty(steps.shape, dtype=torch.int64, device=self.buffer.device)
        flat, device = steps.reshape(-1), self.buffer.device
        places = torch.arange(len(flat))
        if (mask := flat.get(MASK, None)) is not None:
            places = places[mask.reshape(-1).cpu()]
            flat = flat[places]
        rows = to_rows(flat)
        if self.buffer.tracks_episodes and len(flat):
            written = self._join(rows, to_numpy(places // steps.shape[-1]))
        else:
            written = self.buffer.extend(rows)
        self.write_count += len(flat)
        ids = torch.full((steps.numel(),), -1, device=device)
        return ids.index_copy_(0, places.to(device), written).reshape(steps.shape)

    def _join(self, rows: dict[str, Any], batch_rows: np.ndarray) -> torch.Tensor:
        if n_step_and_gamma(self.buffer)[0] > 1 and _has_reward(rows["next_obs"]):
            raise ValueError("n-step returns would not sum each group's reward: use n_step=1")
        ids = rows.get("collector", {}).get("traj_ids")
        labels = rows.get(ENVIRONMENT, ids)
        keys = batch_rows if labels is None else to_numpy(labels).reshape(-1)
        _, first, same_key = np.unique(keys, return_index=True, return_inverse=True)
        if (batch_rows != batch_rows[first[same_key]]).any():
            keys = batch_rows  # Each environment numbers its own trajectories.

        def warn() -> None:
            self._warn(
                "some steps do not start at the observation that the step before led to, so their "
                "episodes were cut there. If the batch holds several environments, keep its axis "
                f"of environments or its {TRAJECTORY}"
            )

        if ids is None:
            ids = torch.zeros_like(rows["terminated"], dtype=torch.int64)
        return self._writer.write(rows, keys, ids.reshape(-1), warn)

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether `sample` has anything to draw. It may draw a step twice, so any size will do."""
        return self._writer.warm_up.can_sample()

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """Steps in TorchRL's layout, with "index" and "priority_weight" as in `to_tensordict`.

        A buffer with a `gamma` adds "steps_to_next_obs", shaped like the flags, at the root and
        under "next"; the losses discount by it. Slices with padding or burn-in have
        `("collector", "mask")`, by which the losses skip those steps. With `return_info`, a dict
        of the ids and weights comes second.

        Warns if the loss of the calling trainer would discount otherwise than the buffer, and if
        the buffer wants errors back and a hundred batches have brought none.
        """
        size = self._size(batch_size)
        if (trainer := calling_object(trainers.Trainer)) is not None:
            self._check_loss(trainer.loss_module)
            if batch_size is not None and isinstance(trainer, algorithms.TdMpc2Trainer):
                size //= trainer.loss_module.horizon  # It counts steps, and the buffer slices.
        sample = self._to_steps(self._writer.warm_up.sample(size))
        self._unanswered += self.column is not None
        if self._unanswered == _PATIENCE:
            self._warn(
                f"this buffer ranks rows by {self.column!r}, but no errors have come back: call "
                "update_tensordict_priority after the loss, or use a preset that needs no feedback"
            )
        if return_info:
            return sample, {name: sample[name] for name in ("index", "priority_weight")}
        return sample

    def _size(self, batch_size: int | None) -> int:
        batch_size = self.batch_size if batch_size is None else batch_size
        if batch_size is None:
            raise ValueError("pass a batch_size to sample() or to the ReplayBuffer")
        return batch_size

    def _check_loss(self, loss: Any) -> None:
        n_step, gamma = n_step_and_gamma(self.buffer)
        if gamma is None:
            return
        theirs = getattr(loss, "gamma", None)
        if theirs is None and getattr(loss, "default_value_estimator", None) is not None:
            theirs = getattr(loss.value_estimator, "gamma", None)
        self._warn.compare_gammas(gamma, theirs, loss)
        # These hand their value estimator only the observation, the action and "next".
        selects = isinstance(loss, objectives.IQLLoss | objectives.REDQLoss)
        if n_step > 1 and selects and loss.value_estimator.tensor_keys.steps_to_next_obs == _STEPS:
            self._warn(
                f"{type(loss).__name__} would discount n-step rows as if they covered one step: "
                f'call loss.value_estimator.set_keys({_STEPS}=("next", "{_STEPS}"))'
            )

    def _to_steps(self, batch: Batch) -> TensorDictBase:
        fields, covered = dict(batch.fields), None
        _, gamma = n_step_and_gamma(self.buffer)
        if gamma is not None and "discount" in fields:
            if _STEPS in fields:
                raise ValueError("the steps went through MultiStep: give the buffer no gamma")
            covered = steps_covered(fields.pop("discount"), gamma)[..., None]
        if batch.ids.ndim == 2 and "mask" in fields:
            fields["collector"] = {**fields.get("collector", {}), "mask": batch.ids != -1}
        entries = from_rows(fields)
        if covered is not None:
            entries[_STEPS] = entries["next"][_STEPS] = covered
        return pack(entries, batch)

    def update_tensordict_priority(self, sample: TensorDictBase) -> None:
        """Writes the size of the error that a loss left in `sample`, if the buffer wants it.

        Of several errors for one step, the largest counts.

        Raises:
            ValueError: If `sample` has no `priority_key`.
        """
        if self.column is None:
            return
        error = sample.get(self.priority_key, None)
        if error is None:
            raise ValueError(f"the sample has no {self.priority_key!r}: run the loss on it first")
        self.update_priority(sample["index"], error)

    def update_priority(self, index: torch.Tensor, priority: Any) -> None:
        """The same for the ids `index`, and errors shaped `[*index.shape, ...]`."""
        if self.column is not None:
            largest = torch.as_tensor(priority).abs().reshape(*index.shape, -1).amax(-1)
            self.buffer.update_items(index, {self.column: largest})
            self._unanswered = 0

    def empty(self, empty_write_count: bool = True) -> None:
        """Drops every step, and sets `write_count` to 0 unless told to keep it."""
        self._writer.clear()
        self.write_count *= not empty_write_count

    def state_dict(self) -> dict[str, Any]:
        """The buffer's state and the open trajectories, so that a run resumes in mid-episode."""
        return {"buffer": self.buffer.state_dict(), **self._own_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores a `state_dict`; see `Buffer.load_state_dict`."""
        self.buffer.load_state_dict(state["buffer"])
        self._load_own_state(state)

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Saves the same as `state_dict` in the directory `path`, without a copy in memory."""
        Path(path).mkdir(parents=True, exist_ok=True)
        self.buffer.save(Path(path, "buffer.ckpt"))
        torch.save(self._own_state(), Path(path, "trajectories.partial"))
        Path(path, "trajectories.partial").replace(Path(path, "trajectories.pt"))

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Restores what `dumps` saved; see `Buffer.load`."""
        state = torch.load(Path(path, "trajectories.pt"), "cpu", weights_only=True)
        self.buffer.load(Path(path, "buffer.ckpt"))
        self._load_own_state(state)

    def _own_state(self) -> dict[str, Any]:
        return {"write_count": self.write_count, **self._writer.state_dict()}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        self.write_count = state["write_count"]
        self._writer.load_state_dict(state)

    def share(self, shared: bool = True) -> NoReturn:
        """Raises `TypeError`: a collector calls this before it writes from other processes."""
        raise TypeError(
            "other processes cannot write to this buffer: leave out the collector's "
            "replay_buffer=, and pass the batches that it yields to extend()"
        )


def _has_reward(entries: Any) -> bool:
    return isinstance(entries, dict) and (
        "reward" in entries or any(map(_has_reward, entries.values()))
    )
