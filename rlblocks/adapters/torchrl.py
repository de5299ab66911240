"""TorchRL: a collector's TensorDicts go in, and what its losses read comes out."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from rlblocks.adapters.common import (
    differ,
    feedback_column,
    map_leaves,
    n_step_and_gamma,
    steps_covered,
    to_numpy,
    with_extra_fields,
)
from rlblocks.extras import import_extra

if TYPE_CHECKING:
    from tensordict import TensorDict, TensorDictBase

    from rlblocks import Batch, Buffer
else:
    TensorDict = import_extra("tensordict", "torchrl").TensorDict

__all__ = ["ReplayBuffer", "to_tensordict"]

_FLAGS = ("done", "terminated", "truncated")
_MASK, _TRAJECTORY = ("collector", "mask"), ("collector", "traj_ids")
_PATIENCE = 100  # batches without an error coming back, before a warning


def to_tensordict(batch: Batch) -> TensorDictBase:
    """The batch's fields as they are, plus its ids as "index" and weights as "priority_weight".

    The batch size is the shape of the ids: `[batch]`, or `[batch, length]` for slices.

    Raises:
        ValueError: If a field has one of those two names.
    """
    return _pack(batch.fields, batch)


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
        self._expected: dict[str, Any] | None = None  # What continues each environment.

    def __len__(self) -> int:
        return len(self.buffer)

    def add(self, step: TensorDictBase) -> torch.Tensor:
        """Stores one step, of batch size `[]` or `[*envs]`, and returns ids of that shape."""
        return self.extend(step.unsqueeze(-1)).squeeze(-1)

    def extend(self, steps: TensorDictBase) -> torch.Tensor:
        """Stores steps of batch size `[time]` or `[*envs, time]`, and returns ids of that shape.

        Each environment is a stream, and the padding that `("collector", "mask")` marks is left
        out. A buffer that joins steps cuts an episode wherever `("collector", "traj_ids")` changes
        or an observation is not the one that the step before led to, so flattened batches are safe.

        Raises:
            ValueError: If `steps` has no batch axis, or lacks `("next", "reward")` or
                `("next", "done")`.
        """
        if steps.ndim == 0:
            raise ValueError("steps need a time axis: pass step.unsqueeze(-1)")
        if 0 in steps.shape:
            return torch.empty(steps.shape, dtype=torch.int64, device=self.buffer.device)
        time = steps.shape[-1]
        flat = steps.reshape(-1)
        rows = _to_rows(flat)
        mask = flat.get(_MASK, None)
        mask = None if mask is None else mask.reshape(-1)
        expected = None
        if self.buffer.tracks_episodes:
            expected = self._cut_at_gaps(rows, flat.get(_TRAJECTORY, None), mask, time)
        ids = self.buffer.extend(rows, torch.arange(len(flat)) // time, mask=mask)
        self._expected = expected  # Only now: refused steps leave a gap.
        self.write_count += len(flat) if mask is None else int(mask.sum())
        return ids.reshape(steps.shape)

    def sample(self, batch_size: int | None = None) -> TensorDictBase:
        """Steps in TorchRL's layout, with "index" and "priority_weight" as in `to_tensordict`.

        A buffer with a `gamma` adds "steps_to_next_obs", from which TorchRL's losses discount.
        Slices with padding or burn-in have `("collector", "mask")`, by which they skip those steps.
        Warns if the buffer wants errors back and a hundred batches have brought none.
        """
        batch_size = self.batch_size if batch_size is None else batch_size
        if batch_size is None:
            raise ValueError("pass a batch_size to sample() or to the ReplayBuffer")
        batch = self.buffer.sample(batch_size)
        self._unanswered += self.column is not None
        if self._unanswered == _PATIENCE:
            warnings.warn(
                f"this buffer ranks rows by {self.column!r}, but no errors have come back: call "
                "update_tensordict_priority after the loss, or use a preset that needs no feedback",
                stacklevel=2,
            )
        fields = dict(batch.fields)
        _, gamma = n_step_and_gamma(self.buffer)
        if gamma is not None:
            if "steps_to_next_obs" in fields:
                raise ValueError("the steps went through MultiStep: give the buffer no gamma")
            fields["steps_to_next_obs"] = steps_covered(fields.pop("discount"), gamma)
        if batch.ids.ndim == 2 and "mask" in fields:
            fields["collector"] = {**fields.get("collector", {}), "mask": batch.ids != -1}
        return _pack(_from_rows(fields), batch)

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

    def empty(self) -> None:
        self.buffer.clear()
        self.write_count = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "buffer": self.buffer.state_dict(),
            "write_count": self.write_count,
            "expected": self._expected,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer.load_state_dict(state["buffer"])
        self.write_count, self._expected = state["write_count"], state["expected"]

    def share(self, shared: bool = True) -> NoReturn:
        raise TypeError(
            "other processes cannot write to this buffer: leave out the collector's "
            "replay_buffer=, and pass the batches that it yields to extend()"
        )

    def _cut_at_gaps(self, rows: dict[str, Any], trajectory: Any, mask: Any, time: int) -> Any:
        """Marks the steps that their successors do not continue, in `rows` and in the buffer.

        Returns the observation and trajectory that would continue each environment.
        """
        count = len(rows["reward"])
        if trajectory is None:
            trajectory = torch.zeros_like(rows["terminated"], dtype=torch.int64)
        if mask is not None:
            trajectory = trajectory.where(mask, -1)

        def at(name: str, index: slice) -> dict[str, Any]:
            return map_leaves(lambda x: x[index], {"obs": rows[name], "trajectory": trajectory})

        gap = torch.zeros_like(rows["terminated"])
        gap[:-1] = differ(at("obs", slice(1, None)), at("next_obs", slice(-1)))
        gap[time - 1 :: time] = False
        rows["truncated"] = rows["truncated"] | (gap & ~rows["terminated"])

        if self._expected is None or len(self._expected["trajectory"]) != count // time:
            self.buffer.end_episode()
        else:
            interrupted = differ(at("obs", slice(0, None, time)), self._expected)
            self.buffer.end_episode(to_numpy(interrupted).nonzero()[0])
        return map_leaves(torch.clone, at("next_obs", slice(time - 1, None, time)))


def _pack(fields: dict[str, Any], batch: Batch) -> TensorDictBase:
    ids = batch.ids
    weights = batch.weights.reshape(-1, *[1] * (ids.ndim - 1)).expand(ids.shape)
    entries = with_extra_fields({"index": ids, "priority_weight": weights}, fields)
    return TensorDict(entries, batch_size=ids.shape, device=ids.device)


def _to_rows(steps: TensorDictBase) -> dict[str, Any]:
    for key in (("next", "reward"), ("next", "done")):
        if steps.get(key, None) is None:
            raise ValueError(
                f"the steps lack {key}; to store a TensorDict of another layout, "
                "pass it to the buffer's own extend"
            )
    # At the root, the reward and flags belong to the step before.
    root = steps.exclude("reward", "index", "priority_weight", _MASK, *_FLAGS).to_dict()
    if not root.get("collector", True):
        del root["collector"]
    after = root.pop("next")
    done = after.pop("done").squeeze(1)
    terminated = after.pop("terminated").squeeze(1) if "terminated" in after else done
    truncated = done & ~terminated
    if "truncated" in after:
        truncated = truncated | after.pop("truncated").squeeze(1)
    reward = after.pop("reward").squeeze(1)
    before = {key: root.pop(key) for key in after if key in root}
    if list(before) == list(after) == ["observation"] and torch.is_tensor(after["observation"]):
        before, after = before["observation"], after["observation"]
    rows = {
        "obs": before,
        "reward": reward,
        "next_obs": after,
        "terminated": terminated,
        "truncated": truncated,
    }
    return with_extra_fields(rows, root)


def _from_rows(fields: dict[str, Any]) -> dict[str, Any]:
    before, after = (
        dict(obs) if isinstance(obs, dict) else {"observation": obs}
        for obs in (fields.pop("obs"), fields.pop("next_obs"))
    )
    terminated, truncated = fields.pop("terminated")[..., None], fields.pop("truncated")[..., None]
    reward = fields.pop("reward")
    after.update(
        reward=reward[..., None] if reward.ndim < terminated.ndim else reward,
        done=terminated | truncated,
        terminated=terminated,
        truncated=truncated,
    )
    root_flags = {name: torch.zeros_like(terminated) for name in _FLAGS}
    return {**fields, **before, **root_flags, "next": after}
