"""Plans to change or remove rows that are held already."""

from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from rlblocks.checks import not_among, one_of
from rlblocks.kernels.structures import FILLER, REMOVED
from rlblocks.plans.steps import screen_lengths
from rlblocks.plans.writes import assign
from rlblocks.state.columns import Column
from rlblocks.state.rows import HeldRows, Rows
from rlblocks.state.state import State
from rlblocks.state.time_fields import flag_names
from rlblocks.storage.devices import masked
from rlblocks.storage.fields import cast
from rlblocks.storage.indexing import take
from rlblocks.storage.inputs import as_numbers, as_objects, as_tensor
from rlblocks.storage.nesting import Key, flatten, label, names, root
from rlblocks.storage.objects import kept
from rlblocks.storage.ragged import is_padded, parse_ragged
from rlblocks.view import TableView

_REDUCIBLE = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.uint8}
_REDUCIBLE |= {torch.int64, torch.int32, torch.int16, torch.int8}


@attrs.define
class Update:
    """Attributes:
    priorities, fields: Each column or key that is written, with its slots and values.
    refreshed: A column, and where its next partial refresh starts.
    """

    priorities: list[tuple[Column, Tensor, Tensor]]
    fields: list[tuple[Key, Tensor, Any]]
    refreshed: tuple[Column, Tensor] | None = None


@attrs.define
class Removal:
    """The slots, their ids marked as removed, and their neighbours if slots are linked."""

    slots: Tensor
    ids: Tensor
    earlier: Tensor
    later: Tensor


def plan_update(state: State, ids: Any, values: Mapping[str, Any], reduce: str | None) -> Update:
    """Writes columns and fields by name."""
    if type(values) is not dict and not isinstance(values, Mapping):
        raise TypeError(f"values must map names to values, got {type(values).__name__}")
    if reduce is not None:
        one_of("reduce", reduce, "add", "max")
    ids = state.as_integers("ids", ids)
    slots, plan = state.locate(ids), Update([], [])
    fields: dict[Key, Any] = {}
    for name, value in values.items():
        if name in state.columns:
            plan.priorities.append(
                _plan_column(state, state.columns[name], ids, slots, value, reduce)
            )
        else:
            fields |= flatten({name: value}, lambda k, _: k in state.steps.fields)
    if fields and state.steps.ragged:
        _parse_ragged(state, fields, slots, reduce)
    for key, leaf in fields.items():
        plan.fields.append(_plan_field(state, key, slots, leaf, reduce))
    return plan if slots.numel() else Update([], [])


def plan_refresh(state: State, view: TableView, name: str, ids: Any, limit: int | None) -> Update:
    """Has a column's assigner score the rows `ids`, or else the next `limit`, or else all."""
    column, ledger, plan = state.column(name), state.ledger, Update([], [])
    if ids is not None:
        slots = state.locate(ids).view(-1)
    else:
        order = ledger.ramp(min(limit or state.capacity, state.capacity))
        size = ledger.size.clamp(min=1)
        slots = torch.where(order < ledger.size, (order + column.refreshed) % size, state.capacity)
        if limit is not None:
            plan.refreshed = column, (column.refreshed + order.shape[0]) % size
    mask = slots < state.capacity
    if state.freed is not None:
        mask &= take(ledger.arrivals, slots) >= 0
    slots = slots[mask] if state.on_host else slots.masked_fill(~mask, state.capacity)
    if slots.numel() and state.steps.keys:
        rows = Rows(state, HeldRows(state, slots, None if state.on_host else mask))
        rows._priorities = {other: take(c.values, slots) for other, c in state.columns.items()}
        scores = assign(state, view, column, rows)[0]
        plan.priorities.append(
            _with_first_frames(
                state, column, _screened(state, column, slots, scores, rows.mask), scores
            )
        )
    return plan


def plan_removal(state: State, ids: Any) -> Removal | None:
    slots, links, spare = state.locate(ids).view(-1), state.links, state.capacity
    if not slots.numel() or not state.steps.keys:
        return None
    if state.freed is None:
        refuse_first_holes(state)
    earlier = later = slots
    if links is not None:
        if links.shares_frames:  # a frame that only the removed step needed goes with it
            frames = take(links.previous, slots)
            slots = torch.cat(
                [slots, torch.where(take(links.roles, frames) == FILLER, frames, spare)]
            )
        earlier, later = take(links.previous, slots), take(links.next, slots)
        earlier = earlier.masked_fill(earlier == slots, spare)
    return Removal(slots, take(state.ledger.ids, slots) | REMOVED, earlier, later)


def refuse_first_holes(state: State) -> None:
    """Raises `ValueError` if a graph takes it that no row was ever removed."""
    earlier = "Call remove([-1]) before the capture, which prepares for it."
    state.graphs.refuse("allow for removed rows", earlier, reads_miss_it=state.gate is None)


def _plan_column(
    state: State, column: Column, ids: Tensor, slots: Tensor, value: Any, reduce: str | None
) -> tuple[Column, Tensor, Tensor]:
    kernels, ledger = state.kernels, state.ledger
    if reduce is None and slots.ndim == 1:
        values = kernels.right_priorities(ledger, value, slots.numel(), column.least)
        if values is not None:
            return _with_first_frames(state, column, slots, values)
    values = state.as_reals(column.name, value)
    by_slice = slots.shape[:-1], (*slots.shape[:-1], 1)
    if state.links and state.links.sliced and slots.ndim > 1 and values.shape in by_slice:
        # A slice is drawn by its first step after the burn-in, whose ids are -1.
        first = (ids != -1).to(torch.int8).argmax(-1, keepdim=True) if slots.numel() else slots
        slots = slots.gather(-1, first).view(values.shape)
    slots, values = _align(column.name, slots, values, (), reduce)
    values = kernels.copy_reals(values)
    if reduce is not None:
        slots = _screened(state, column, slots, values, only_finite=True)
        values = kernels.combine(ledger, column.values, slots, values, reduce == "add")
    return _with_first_frames(state, column, _screened(state, column, slots, values), values)


def _screened(
    state: State,
    column: Column,
    slots: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    only_finite: bool = False,
) -> Tensor:
    """`slots`, with the spare where a device has counted a bad priority."""
    bad = state.screen(column, values, mask, only_finite)
    return slots if bad is None else masked(slots, bad, state.capacity)


def _with_first_frames(
    state: State, column: Column, slots: Tensor, values: Tensor
) -> tuple[Column, Tensor, Tensor]:
    """An episode's first frame is ranked as its first step is, so that they leave together."""
    links = state.links
    if not (column.ranked and links is not None and links.shares_frames):
        return column, slots, values
    frames = take(links.previous, slots)
    fillers = torch.where(take(links.positions, frames) < 0, frames, state.capacity)
    return column, torch.cat([fillers, slots]), values.repeat(2)


def _align(
    key: Key, slots: Tensor, values: Any, shape: tuple[int, ...], reduce: str | None
) -> tuple[Tensor, Any]:
    """Flat slots, and a value of `shape` for each."""
    leading, given = slots.shape, values.shape
    if len(leading) == 1 and given == leading + shape:
        return slots, values
    if reduce is not None and not given:  # one number for all, as in counting visits
        return slots.view(-1), values.expand(slots.numel(), *shape).contiguous()
    if given in (leading + shape, leading + shape + (1,)) or (shape == (1,) and given == leading):
        return slots.view(-1), values.reshape(slots.numel(), *shape)
    if len(leading) > 1 and given in (leading[:-1] + shape, leading[:-1] + shape + (1,)):
        # Earlier steps go last and so win: a slice is drawn by its first step.
        count = leading[:-1].numel()
        each = torch.arange(count, device=slots.device).repeat(leading[-1])
        slots = slots.reshape(count, leading[-1]).flip(1).T.reshape(-1)
        return slots, take(values.reshape(count, *shape), each)
    raise ValueError(
        f"{label(key)} must have shape {list(leading + shape)} to match the ids, got {list(given)}"
    )


def _parse_ragged(state: State, given: dict[Key, Any], slots: Tensor, reduce: str | None) -> None:
    """Turns the ragged ones among the `given` fields into their stored form and their lengths."""
    fields = state.steps.fields
    for key, length in state.steps.ragged.items():
        if length in given and key not in given:
            raise ValueError(f"field {label(length)} can be updated only with {label(key)}")
        if key not in given:
            continue
        if reduce is not None:
            raise TypeError(f"field {label(key)} is ragged, and has no {reduce!r}")
        axes = slots.ndim + len(fields[length].shape)
        made = parse_ragged(state.kernels, key, fields[key], given, axes, state.device)
        if axes and length not in given and is_padded(given[key], axes):
            raise ValueError(
                f"the padding of {label(key)} would become part of its rows: also give "
                f"{label(length)}, or a list of one array a row"
            )
        screen_lengths(state, made, [length])
        given |= {k: v if axes else v.reshape(v.shape[1:]) for k, v in made.items()}


def _plan_field(
    state: State, key: Key, slots: Tensor, value: Any, reduce: str | None
) -> tuple[Key, Tensor, Any]:
    storage, time = state.steps.storage, state.time
    fixed = [getattr(index, "fixed_field", None) for index in state.indexes.built.values()]
    if state.joins_steps:
        fixed += flag_names(time) + [time.obs, time.next_obs] * bool(state.steps.frames)
    if root(key) in fixed:
        raise ValueError(
            f"field {label(key)} cannot be updated: the buffer's episodes or tasks are built on it"
        )
    if key not in storage.fields:
        known = [*state.columns, *names(storage.keys)]
        reason = not_among("field or column", label(key).strip("'"), known)
        raise ValueError(f"{reason} (a field to fill in later needs a placeholder in the rows)")
    field = storage.fields[key]
    values: Any
    if reduce is not None and field.dtype not in _REDUCIBLE:
        raise TypeError(f"field {label(key)} is {field}, for which torch has no {reduce!r}")
    if field.ragged:
        values = value
    elif field.dtype is None:
        values = kept(as_objects(key, value, single=slots.ndim == 0), state.copy_objects)
    else:
        numbers = cast(key, as_numbers(key, value), field.dtype, root(key) == time.reward)
        values = as_tensor(numbers, state.device)
    slots, values = _align(key, slots, values, field.shape, reduce)
    if reduce is None:
        values = take(values, state.kernels.last_writers(state.ledger, slots))
    else:
        values = state.kernels.combine(state.ledger, storage[key], slots, values, reduce == "add")
    return key, slots, storage.blobs[key].encode(values) if key in storage.blobs else values
