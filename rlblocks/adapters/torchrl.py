"""TorchRL: a collector's TensorDicts go in, and what its losses read comes out."""

from __future__ import annotations

import functools
import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch

from rlblocks import Batch
from rlblocks.adapters.common import to_numpy
from rlblocks.adapters.discounting import Watch, n_step_and_gamma, spread, steps_covered
from rlblocks.adapters.feedback import feedback_column
from rlblocks.adapters.stacks import frames_of
from rlblocks.adapters.torchrl_groups import (
    FLAGS,
    OUTCOME,
    STEPS,
    after_an_agents_end,
    by_path,
    group_entries,
    nested,
    paths_of,
    truncated_alone,
)
from rlblocks.adapters.torchrl_layout import (
    ENVIRONMENT,
    MASK,
    TRAJECTORY,
    from_rows,
    give_groups_their_agents,
    pack,
    to_rows,
)
from rlblocks.adapters.trainer_buffer import TrainerBuffer
from rlblocks.adapters.trajectories import TrajectoryWriter, episode_ends, in_both
from rlblocks.extras import import_extra

if TYPE_CHECKING:
    from tensordict import TensorDictBase
    from torchrl import data

    from rlblocks import Buffer
else:
    data = import_extra("torchrl.data", "torchrl")

__all__ = ["ReplayBuffer", "to_tensordict"]

_READ_THE_STEPS = (
    f'discount by gamma ** sample["{STEPS}"]. For IQLLoss and REDQLoss, which drop that entry, '
    f'call loss.value_estimator.set_keys({STEPS}=("next", "{STEPS}"))'
)
_TRANSFORMS = ("append_transform", "insert_transform", "transform")


def to_tensordict(batch: Batch) -> TensorDictBase:
    """The batch's fields as they are, plus its ids as "index" and weights as "priority_weight".

    The batch size is the shape of the ids: `[batch]`, or `[batch, length]` for slices.

    Raises:
        ValueError: If a field has one of those two names.
    """
    return pack(batch.fields, batch)


class ReplayBuffer(TrainerBuffer):
    """Gives `buffer` the methods of TorchRL's `TensorDictReplayBuffer` that a training loop uses.

    Steps are stored under the usual names (`obs`, `reward`, `next_obs`, ...), so every preset
    works, and come back in TorchRL's layout.

    Args:
        batch_size: The default for `sample`.
        priority_key: Where the loss leaves its error.
        column: The priority column for that error; "surprise" if there is one.
        count_steps: Whether a batch size counts steps and not slices, as `TdMpc2Trainer` needs.
        check_loss: Whether n-step samples raise `ValueError` in a loss that has another `gamma`
            or ignores their horizon. The check reads the device and breaks a compiled graph.

    Raises:
        ValueError: If the buffer has no such `column`.
    """

    # These lead a collector to call `share` before it copies this into other processes.
    shared, _storage = False, None
    count_steps, check_loss = False, True
    _latest: TensorDictBase | None = None  # the sample in which a loss may leave its errors
    _told_of_gaps = False

    def __init__(
        self,
        buffer: Buffer,
        *,
        batch_size: int | None = None,
        priority_key: Any = "td_error",
        column: str | None = None,
        count_steps: bool = False,
        check_loss: bool = True,
    ) -> None:
        self.buffer = buffer
        self.batch_size = batch_size
        self.priority_key = priority_key
        self.column = feedback_column(buffer, column)
        self.count_steps, self.check_loss = count_steps, check_loss
        self.write_count = 0
        self._writer = TrajectoryWriter(buffer)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_expected" in state:  # Pickled by version 0.1.
            state["_writer"] = TrajectoryWriter(state["buffer"])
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
            yield from map(self._hand_out, self.buffer.epoch(size))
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

        With `count_steps` and whole slices drawn uniformly, it is the TorchRL `SliceSampler` that
        would draw the same, as `TdMpc2Trainer` inspects that.
        """
        sampler = self.buffer.sampler
        reader = getattr(sampler, "slice_reader", None)
        if not self.count_steps or reader is None or hasattr(sampler, "beta"):
            return sampler
        if (reader.burn_in, reader.stride, reader.ends or "avoid") != (0, 1, "avoid"):
            return sampler
        return data.SliceSampler(
            slice_len=reader.length, traj_key=TRAJECTORY, output_layout="batch_time"
        )

    def add(self, step: TensorDictBase) -> torch.Tensor:
        """Stores one step, of batch size `[]` or `[*envs]`, and returns ids of that shape."""
        return self.extend(step.unsqueeze(-1)).squeeze(-1)

    def extend(self, steps: TensorDictBase) -> torch.Tensor:
        """Stores steps of batch size `[time]` or `[*envs, time]`, and returns ids of that shape.

        The padding that `("collector", "mask")` marks is left out. A buffer that joins steps
        follows each trajectory from batch to batch by `"env_index"` or `("collector", "traj_ids")`,
        else by its row, and in a flat batch by its observations. It cuts an episode where an
        observation is not the one that the step before led to.

        Raises:
            ValueError: If `steps` has no batch axis, or lacks a reward or `done` under
                "next", or if `frame_stack` would give other stacks than the steps show.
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
        held = self.buffer.table.fields
        rows = to_rows(flat, groups=not held or OUTCOME in held)
        if self.buffer.tracks_episodes and len(flat):
            written = self._join(rows, to_numpy(places // steps.shape[-1]))
        else:
            written = self.buffer.extend(rows)
        self.write_count += len(flat)
        ids = torch.full((steps.numel(),), -1, device=device)
        return ids.index_copy_(0, places.to(device), written).reshape(steps.shape)

    def _join(self, rows: dict[str, Any], batch_rows: np.ndarray) -> torch.Tensor:
        if frames_of(self.buffer):
            obs, next_obs = in_both(rows["obs"], rows["next_obs"])
            advice = "leave out either frame_stack or the environment's CatFrames"
            self._stacks.require_frames(obs, next_obs, episode_ends(rows), advice)
        if OUTCOME in rows and n_step_and_gamma(self.buffer)[0] > 1:
            self._cut_where_an_agent_times_out(rows)
        ids = rows.get("collector", {}).get("traj_ids")
        labels = rows.get(ENVIRONMENT, ids)
        keys = batch_rows if labels is None else to_numpy(labels).reshape(-1)
        _, first, same_key = np.unique(keys, return_index=True, return_inverse=True)
        if (batch_rows != batch_rows[first[same_key]]).any():
            keys = batch_rows  # Each environment numbers its own trajectories.
        found_all = True
        if labels is None and not batch_rows.any():
            keys, found_all = self._writer.follow(rows)
        goes_on = after_an_agents_end(rows) if OUTCOME in rows else None
        if ids is not None and goes_on is not None:
            # Once an agent is done, a collector gives each step of the episode a new id.
            if labels is ids and batch_rows.any():
                keys = batch_rows
            elif labels is ids:
                keys, found_all = self._writer.rejoin(rows, keys, to_numpy(goes_on))
            ids = None
        if not found_all:
            self._on_gap(labelled=False)
        if ids is None:
            ids = torch.zeros_like(episode_ends(rows), dtype=torch.int64)
        on_gap = functools.partial(self._on_gap, labelled=labels is not None)
        return self._writer.write(rows, keys, ids.reshape(-1), on_gap)

    def _cut_where_an_agent_times_out(self, rows: dict[str, Any]) -> None:
        """Its value must be taken at that step, and a row has one `next_obs` for all agents."""
        alone = truncated_alone(rows)
        if frames_of(self.buffer) and alone.any():
            raise ValueError(
                "an agent is truncated while others go on, which cuts the n-step returns and "
                "would cut the stacks too: use CatFrames in place of frame_stack, or n_step=1"
            )
        rows["truncated"] = rows["truncated"] | (alone[:, None] & ~rows["terminated"])

    def _on_gap(self, labelled: bool) -> None:
        gap = "some steps do not start at the observation that the step before led to"
        advice = (
            "If the batch holds several environments, keep its axis of environments or its "
            f"{TRAJECTORY}, or number them in {ENVIRONMENT!r}. If they differ on purpose, give the "
            "buffer time_fields=TimeFields(continuous=False)"
        )
        if frames_of(self.buffer) and not labelled:
            raise ValueError(f"{gap}, so their frames cannot be stacked. {advice}")
        if not self._told_of_gaps:
            warnings.warn(f"{gap}, so their episodes were cut there. {advice}", stacklevel=5)
            self._told_of_gaps = True

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether `sample` has anything to draw. It may draw a step twice, so any size will do."""
        return self._writer.warm_up.can_sample()

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """Steps in TorchRL's layout, with "index" and "priority_weight" as in `to_tensordict`.

        A buffer with an `n_step` adds "steps_to_next_obs" at the root, under "next" and beside each
        group's reward; the losses discount by it. Slices with padding or burn-in have
        `("collector", "mask")`, by which the losses skip those steps. With `return_info`, a dict
        of the ids and weights comes second. Errors that a loss has left in the sample before, and
        that nobody has written back, are written first.

        Raises:
            ValueError: If the buffer wants errors back and a hundred batches have brought none.
        """
        size = self._size(batch_size)
        self._collect_errors()
        sample = self._hand_out(self._writer.warm_up.sample(size))
        if return_info:
            return sample, {name: sample[name] for name in ("index", "priority_weight")}
        return sample

    def _size(self, batch_size: int | None) -> int:
        batch_size = self.batch_size if batch_size is None else batch_size
        if batch_size is None:
            raise ValueError("pass a batch_size to sample() or to the ReplayBuffer")
        reader = getattr(self.buffer.sampler, "slice_reader", None)
        length = reader.length if reader and self.count_steps else 1
        if batch_size % length:
            raise ValueError(f"with count_steps, batch_size must be a multiple of {length}")
        return batch_size // length

    def _collect_errors(self) -> None:
        """Some of TorchRL's trainers never pass on the errors that their loss has computed."""
        latest, self._latest = self._latest, None
        if (
            latest is not None
            and self.column is not None
            and latest.get(self.priority_key, None) is not None
            and self._feedback.is_owed(self.buffer, self.column)
        ):
            self.update_tensordict_priority(latest)

    def _hand_out(self, batch: Batch) -> TensorDictBase:
        self._collect_errors()
        sample = self._to_steps(batch)
        if self.column is not None:
            advice = "call update_tensordict_priority after the loss"
            self._feedback.drawn(self.buffer, self.column, batch.ids, advice)
            # An error that was stored with the steps would pass for the loss's.
            self._latest = sample if sample.get(self.priority_key, None) is None else None
        return sample

    def _to_steps(self, batch: Batch) -> TensorDictBase:
        fields, (n_step, gamma) = dict(batch.fields), n_step_and_gamma(self.buffer)
        if gamma is not None and STEPS in fields:
            raise ValueError("the steps went through MultiStep: give the buffer no gamma")
        covered = steps_covered(batch, self.buffer) if "discount" in fields else None
        discount = None if gamma is None else fields.pop("discount", None)
        if batch.ids.ndim == 2 and "mask" in fields:
            fields["collector"] = {**fields.get("collector", {}), "mask": batch.ids != -1}
        if OUTCOME in fields:
            entries = group_entries(
                fields, None if discount is None or not gamma else discount == 0
            )
        else:
            entries = from_rows(fields)
        if gamma is not None and covered is not None and (n_step > 1 or OUTCOME not in batch):
            watch = Watch(gamma, _READ_THE_STEPS) if n_step > 1 and self.check_loss else None
            entries = _with_steps(entries, covered[..., None], watch)
        steps = pack(entries, batch)
        if OUTCOME in batch:
            give_groups_their_agents(steps)
        return steps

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
            self._feedback.write(self.buffer, self.column, index, torch.as_tensor(priority))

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


def _with_steps(
    entries: dict[str, Any], steps: torch.Tensor, watch: Watch | None
) -> dict[str, Any]:
    """TorchRL's estimators view the steps covered as the reward, so each group gets its own."""
    after = by_path(entries["next"])
    for path in paths_of(after, "reward"):
        after[(*path[:-1], STEPS)] = spread(steps, after[path]).contiguous()
    after.setdefault((STEPS,), steps)
    if watch is not None:
        kinds = {("reward",): watch.reward, FLAGS: watch.flag, (STEPS,): watch.discount}
        for names, watched in kinds.items():
            after |= {path: watched(after[path]) for path in paths_of(after, *names)}
    return entries | {STEPS: after[(STEPS,)], "next": nested(after)}
