"""The fields that time-aware blocks read."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from rlblocks.table.fields import Field
from rlblocks.table.nesting import Key, names, renamed, root
from rlblocks.table.rows import Rows


@attrs.frozen(kw_only=True)
class TimeFields:
    """What the rows call these fields. Rows that are never truncated may set `truncated=None`."""

    obs: str = "obs"
    reward: str = "reward"
    next_obs: str = "next_obs"
    terminated: str = "terminated"
    truncated: str | None = "truncated"


def flag_names(time: TimeFields) -> list[str]:
    return [time.terminated] if time.truncated is None else [time.terminated, time.truncated]


def episode_ends(time: TimeFields, rows: Rows) -> Tensor:
    """bool `[n]`: whether either flag is set."""
    flags = [rows.tensor(name) for name in flag_names(time)]
    ends = torch.logical_or(flags[0], flags[-1])
    return ends if ends.ndim == 1 else ends.reshape(-1)


def as_truncated(time: TimeFields, flags: Mapping[Key, Tensor]) -> Tensor:
    """The `truncated` flags of steps whose episodes are cut, unless they had terminated."""
    assert time.truncated is not None
    truncated, terminated = flags[time.truncated], flags.get(time.terminated)
    if terminated is None or terminated.numel() != truncated.numel():
        return torch.ones_like(truncated)
    return truncated.masked_fill(terminated.reshape(truncated.shape) == 0, 1)


def check_fields(
    time: TimeFields, fields: Mapping[Key, Field], blocks: Iterable[Any], taken: Collection[str]
) -> None:
    """Raises `ValueError` unless `fields` suit the readers and slicing in `blocks`."""
    present = names(fields)
    for block in blocks:
        joins = bool(block.needs and time.truncated)
        for role in [*block.needs, "terminated", *["truncated"] * joins]:
            name = getattr(time, role)
            if name not in present:
                other = "None if episodes are never cut short, or " if role == "truncated" else ""
                raise ValueError(
                    f"{block} needs a field {name!r}, and the rows have {present}. Add it, or pass "
                    f"time_fields=TimeFields({role}=...) with {other}your name for it"
                )
            field = fields.get(name)
            numeric = field is not None and field.dtype is not None
            if role == "reward" and not (field and field.dtype and field.dtype.is_floating_point):
                raise ValueError(f"{block} needs the field {name!r} to be floating point")
            if name in flag_names(time) and not (numeric and field and math.prod(field.shape) == 1):
                raise ValueError(f"field {name!r} must be one flag a row, got {field or 'a nest'}")
        if "obs" in block.needs:
            _check_frames(time, fields)
        for name in block.adds:
            if name in present or name in taken:
                raise ValueError(f"{block} adds a field {name!r}, and would hide yours: rename it")


def _check_frames(time: TimeFields, fields: Mapping[Key, Field]) -> None:
    obs = {renamed(k, time.next_obs): f for k, f in fields.items() if root(k) == time.obs}
    following = {key: field for key, field in fields.items() if root(key) == time.next_obs}
    if obs != following or any(field.dtype is None for field in obs.values()):
        got = " and ".join(", ".join(map(str, part.values())) for part in (obs, following))
        raise ValueError(
            f"to be stacked, {time.obs!r} and {time.next_obs!r} must be numbers of the same "
            f"shapes and dtypes, got {got}"
        )
