"""What a call gave, as checked steps and the numbers of their streams."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rlblocks.state.state import State
from rlblocks.storage.devices import moved
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import chosen_first, take
from rlblocks.storage.inputs import as_flags, as_integers
from rlblocks.storage.nesting import Key
from rlblocks.storage.objects import kept
from rlblocks.storage.schema import Schema

_CPU = torch.device("cpu")


def parse(state: State, schema: Schema, data: Any, single: bool) -> Incoming:
    """Checks steps against the fields, and makes the priorities that they carry float64."""
    steps = schema.parse(state.kernels, data, single)
    for key in schema.objects:
        steps.values[key] = kept(steps.values[key], state.copy_objects)
    if schema.ragged:
        screen_lengths(state, steps.values, schema.ragged.values())
    if state.rows_exposed:
        steps.copy_views()
    if steps.carried:
        _refuse_derived(state, steps)
        steps.carried = {
            n: _carried(state, n, v, steps.count, single) for n, v in steps.carried.items()
        }
    return steps


def _refuse_derived(state: State, steps: Incoming) -> None:
    """Rows that bring every derived column are a buffer's `contents`. Others mean a field."""
    derived = [name for name, column in state.columns.items() if column.derived]
    if 0 < len(carried := [name for name in derived if name in steps.carried]) < len(derived):
        raise ValueError(
            f"the field {carried[0]!r} is named like a column that this buffer works out: rename it"
        )


def screen_lengths(state: State, values: dict[Key, Any], keys: Iterable[Key]) -> None:
    """Off the CPU, counts the lengths of ragged rows that were impossible, which become 0."""
    for key in () if state.on_host else keys:
        state.faults.count("length", values[key] < 0)
        values[key] = values[key].clamp(min=0)


def _carried(state: State, name: str, given: Any, count: int, single: bool) -> Tensor:
    values = state.as_reals(name, given)
    if values.shape not in ((count,), (count, 1), () if single else (count,)):
        raise ValueError(f"priority {name!r} must have shape [{count}], got {list(values.shape)}")
    return state.kernels.copy_reals(values.view(count))


def _numbers(state: State, streams: Any, count: int | None) -> tuple[Tensor | int, int, bool]:
    """`streams` as an int or a new int64 `[count]`, how many streams need room, and whether they
    were on the device. A bad stream then becomes the spare, and otherwise raises.
    """
    limit = state.max_streams
    on_device = isinstance(streams, Tensor) and not streams.is_cpu and state.device != _CPU
    on_device |= isinstance(streams, Tensor) and torch.compiler.is_dynamo_compiling()
    numbers = as_integers("streams", streams, state.device if on_device else _CPU)
    if numbers.ndim and numbers.shape != (len(numbers) if count is None else count,):
        wanted = "a list of them" if count is None else f"one for each of {count} rows"
        raise ValueError(f"streams must be one int, or {wanted}; got shape {list(numbers.shape)}")
    if on_device:
        numbers = numbers.expand(count or 1) if numbers.ndim == 0 else numbers
        limit = state.streams.count if state.device == _CPU else limit  # which compiles no growth
        return numbers.clamp(-1, limit).remainder_(limit + 1), limit, True
    values = numbers.numpy().copy()
    least, most = (int(values.min()), int(values.max())) if values.size else (0, 0)
    if least < 0 or most >= limit:
        raise ValueError(
            f"streams must be from 0 to {limit - 1} (max_streams is {limit}), "
            f"got {least if least < 0 else most}"
        )
    given = moved(torch.from_numpy(values), state.device) if values.ndim else most
    return given, most + 1, False


def on_streams(
    state: State, steps: Incoming, streams: Any, mask: Any
) -> tuple[Incoming, Tensor | int, Tensor | None, int]:
    """The steps that count, their streams, where they stood if any were left out, and how many
    streams need room."""
    numbers: Any = state.kernels.right_streams(state.streams, streams, steps.count)
    needed, unchecked = 0, False
    if numbers is None:
        numbers, needed, unchecked = _numbers(state, streams, steps.count)
    mask = None if mask is None else as_flags("mask", mask, steps.count, state.device)
    order = None
    if mask is not None:
        order, real = chosen_first(mask)
        numbers = numbers if isinstance(numbers, int) else take(numbers, order)
        steps = steps.select(order, real)
    if unchecked:
        steps.strays = numbers == needed
        kind = "stream" if needed == state.max_streams else "room"
        state.faults.count(kind, steps.strays, steps.mask)
    return steps, numbers, order, needed


def named_streams(state: State, streams: Any) -> Tensor:
    """Each stream that has room, or the spare for one that is not among `streams`."""
    count, every = state.streams.count, state.ledger.ramp(state.streams.count)
    if streams is None:
        return every
    streams = sorted(streams) if isinstance(streams, set | frozenset) else streams
    chosen = _numbers(state, streams, None)[0]
    if isinstance(chosen, int):
        return every.new_full((1,), min(chosen, count))
    named = torch.zeros(count + 1, dtype=torch.bool, device=state.device)
    return every.masked_fill(~named.index_fill_(0, chosen.clamp(max=count), True)[:-1], count)


def screen_carried(state: State, steps: Incoming) -> None:
    """Raises `ValueError` for a bad priority. Off the CPU it gives way to the assigner's."""
    for name, values in steps.carried.items():
        if (bad := state.screen(state.columns[name], values, steps.mask)) is not None:
            values.masked_fill_(bad, math.nan)
