"""TorchRL's layout of a step, to and from the usual names. Not public."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from rlblocks.adapters.common import with_extra_fields
from rlblocks.extras import import_extra

if TYPE_CHECKING:
    from tensordict import TensorDict, TensorDictBase

    from rlblocks import Batch
else:
    TensorDict = import_extra("tensordict", "torchrl").TensorDict

MASK, TRAJECTORY, ENVIRONMENT = ("collector", "mask"), ("collector", "traj_ids"), "env_index"
_FLAGS = ("done", "terminated", "truncated")


def pack(fields: dict[str, Any], batch: Batch) -> TensorDictBase:
    ids = batch.ids
    weights = batch.weights.reshape(-1, *[1] * (ids.ndim - 1)).expand(ids.shape)
    entries = with_extra_fields({"index": ids, "priority_weight": weights}, fields)
    return TensorDict(entries, batch_size=ids.shape, device=ids.device)


def to_rows(steps: TensorDictBase) -> dict[str, Any]:
    """Steps `[n]` under the usual names. The root's other entries keep theirs."""
    for key in (("next", "reward"), ("next", "done")):
        if steps.get(key, None) is None:
            raise ValueError(
                f"the steps lack {key}. For groups of agents, set it from the groups' own; to "
                "store a TensorDict of another layout, pass it to the buffer's own extend"
            )
    if ENVIRONMENT in steps.keys():  # noqa: SIM118 (a TensorDict iterates over its rows)
        numbers = steps.get(ENVIRONMENT)
        numbers = numbers if torch.is_tensor(numbers) else torch.tensor(numbers.tolist())
        steps = steps.exclude(ENVIRONMENT).contiguous().set(ENVIRONMENT, numbers.reshape(-1))
    # At the root, the reward and flags belong to the step before.
    root = steps.exclude("reward", "index", "priority_weight", MASK, *_FLAGS).to_dict()
    if not root.get("collector", True):
        del root["collector"]
    after = root.pop("next")
    done = after.pop("done").squeeze(1)
    terminated = after.pop("terminated").squeeze(1) if "terminated" in after else done
    truncated = done & ~terminated
    if "truncated" in after:
        flagged = after.pop("truncated").squeeze(1)
        # TorchRL's trainers set this flag alone, on steps whose episodes go on, when they flatten a
        # batch. Where the batch tells its trajectories apart, only `done` ends one.
        labelled = ENVIRONMENT in root or "traj_ids" in root.get("collector", ())
        truncated = truncated | (flagged & done if labelled else flagged)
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


def from_rows(fields: dict[str, Any]) -> dict[str, Any]:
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
