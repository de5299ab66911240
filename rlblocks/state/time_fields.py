"""The fields that say what happened in a step."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from rlblocks.checks import flag, setting
from rlblocks.storage.fields import Field
from rlblocks.storage.nesting import Key, names


@attrs.frozen(kw_only=True)
class TimeFields:
    """What the rows call these fields. Rows that are never truncated may set `truncated=None`.

    Where steps are joined, one whose `obs` is not its stream's last `next_obs` begins a new
    episode. `continuous=False` says that the two differ on purpose, as with noise or a running
    normalization: only the flags and `end_episode` then end an episode.
    """

    obs: str = "obs"
    reward: str = "reward"
    next_obs: str = "next_obs"
    terminated: str = "terminated"
    truncated: str | None = "truncated"
    continuous: bool = setting(flag, default=True)


def flag_names(time: TimeFields) -> list[str]:
    """The flags that end an episode. Each is one a step, or one for each agent."""
    return [time.terminated] if time.truncated is None else [time.terminated, time.truncated]


def missing_field(block: Any, name: str, time: TimeFields, fields: Mapping[Key, Any]) -> ValueError:
    message = f"{block} needs a field {name!r}, and the rows have {names(fields)}"
    for role, called in attrs.asdict(time).items():
        if called == name:
            other = "None if episodes are never cut short, or " if role == "truncated" else ""
            message += (
                f". Add it, or pass time_fields=TimeFields({role}=...) with {other}your name for it"
            )
    return ValueError(message)


def check_flags(time: TimeFields, fields: Mapping[Key, Field], needed_by: Any) -> list[str]:
    """The flags among `fields`. Raises `ValueError` for an unfit one, or one that is needed."""
    present = [name for name in flag_names(time) if name in names(fields)]
    for name in flag_names(time):
        if name not in present and needed_by is not None:
            raise missing_field(needed_by, name, time, fields)
    for name in present:
        field, agents = fields.get(name), getattr(fields.get(time.terminated), "shape", ())
        if not (field and field.dtype and (math.prod(field.shape) == 1 or field.shape == agents)):
            raise ValueError(
                f"field {name!r} must be one flag a row, or one for each agent as "
                f"{time.terminated!r} has; got {field or 'a nest'}"
            )
    return present


def as_truncated(time: TimeFields, flags: Mapping[Key, Tensor]) -> Tensor:
    """The `truncated` flags `[n, ...]` of steps whose episodes are cut, unless they terminated."""
    assert time.truncated is not None
    truncated, terminated = flags[time.truncated], flags.get(time.terminated)
    if terminated is None or not terminated.numel():
        return torch.ones_like(truncated)
    if terminated.shape == truncated.shape and terminated.dtype is truncated.dtype is torch.bool:
        return truncated >= terminated  # set, or not terminated, in one launch
    going_on = terminated == 0
    if terminated.numel() != truncated.numel():
        going_on = going_on.reshape(truncated.shape[0], -1).any(1)
        return truncated.masked_fill(going_on.view(-1, *[1] * (truncated.ndim - 1)), 1)
    return truncated.masked_fill(going_on.reshape(truncated.shape), 1)
