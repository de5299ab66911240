"""TorchRL's layout of a step, to and from the usual names. Not public."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from rlblocks.adapters.common import with_extra_fields
from rlblocks.adapters.torchrl_groups import (
    FLAGS,
    by_path,
    group_rows,
    has_groups,
    paths_of,
    pop_flags,
)
from rlblocks.extras import import_extra

if TYPE_CHECKING:
    from tensordict import TensorDict, TensorDictBase

    from rlblocks import Batch
else:
    TensorDict = import_extra("tensordict", "torchrl").TensorDict

MASK, TRAJECTORY, ENVIRONMENT = ("collector", "mask"), ("collector", "traj_ids"), "env_index"


def pack(fields: dict[str, Any], batch: Batch) -> TensorDictBase:
    ids = batch.ids
    weights = batch.weights.reshape(-1, *[1] * (ids.ndim - 1)).expand(ids.shape)
    entries = with_extra_fields({"index": ids, "priority_weight": weights}, fields)
    return TensorDict(entries, batch_size=ids.shape, device=ids.device)


def give_groups_their_agents(steps: TensorDictBase) -> None:
    """Adds the axis of agents to the batch size of each group that has a reward or flags."""
    after = by_path(steps["next"].to_dict())
    for path in paths_of(after, "reward", "done"):
        size = after[path].shape[:-1]
        for part in (steps, steps["next"]) if len(path) > 1 else ():
            group = part.get(path[:-1], None)
            if group is not None and all(v.shape[: len(size)] == size for v in group.values()):
                group.batch_size = size


def to_rows(steps: TensorDictBase, groups: bool) -> dict[str, Any]:
    """Steps `[n]` under the usual names. The root's other entries keep theirs.

    Without `groups`, their rewards and flags count as part of the observations.
    """
    if ENVIRONMENT in steps.keys():  # noqa: SIM118 (a TensorDict iterates over its rows)
        numbers = steps.get(ENVIRONMENT)
        numbers = numbers if torch.is_tensor(numbers) else torch.tensor(numbers.tolist())
        steps = steps.exclude(ENVIRONMENT).contiguous().set(ENVIRONMENT, numbers.reshape(-1))
    # At the root, the reward and flags belong to the step before.
    root = steps.exclude("reward", "index", "priority_weight", MASK, *FLAGS).to_dict()
    if not root.get("collector", True):
        del root["collector"]
    after = root.pop("next", {})
    labelled = ENVIRONMENT in root or "traj_ids" in root.get("collector", ())
    if groups and has_groups(after):
        return group_rows(root, after, labelled)
    for name in ("reward", "done"):
        if name not in after:
            raise ValueError(
                f"the steps lack {('next', name)}. To store a TensorDict of another layout, pass "
                "it to the buffer's own extend"
            )
    flags: Any = {(name,): after.pop(name).squeeze(1) for name in FLAGS if name in after}
    terminated, truncated = pop_flags(flags, (), labelled)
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
    root_flags = {name: torch.zeros_like(terminated) for name in FLAGS}
    return {**fields, **before, **root_flags, "next": after}
