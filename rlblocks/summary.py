"""The text of `Buffer.describe`, and the bytes that a buffer takes."""

import collections
import contextlib
from typing import Any

import torch

from rlblocks.composition import Composition, name_of
from rlblocks.plans.fields import shared_images
from rlblocks.state.state import State
from rlblocks.storage.fields import Field
from rlblocks.storage.frames import pair_bytes
from rlblocks.storage.nesting import MissingFieldError, label, root

_MOST_SHARES = 12


def summarize(state: State, composition: Composition, by: str | None) -> str:
    steps = state.steps
    held, fields, drawable = state.step_slots(), steps.storage.fields, state.count_drawable()
    lines = {
        "rows": f"{len(held):,} of {composition.capacity:,}, {drawable:,} drawable",
        "device": f"{state.device}, {state.kernels.NAME} back end",
        "bytes": f"{count_bytes(state, composition):,}"
        + (f", rows in {state.directory}" * bool(state.directory))
        + (f", {' and '.join(state.compress)} compressed" * bool(state.compress)),
        "eviction": name_of(composition.eviction),
        "sampler": name_of(composition.sampler),
        "readers": ", ".join(map(name_of, composition.readers)),
        "join": _join(composition, state, len(held), drawable),
        "fields": ", ".join(f"{label(key)[1:-1]} {field}" for key, field in fields.items()),
        "ages": _spread(state.ages(held), ",.0f"),
    }
    for name, column in state.columns.items():
        parts = name_of(column.assigner), _spread(column.values[held], ".4g")
        lines[f"priority {name}"] = "; ".join(filter(None, parts))
    if by is None and "task" in fields and not fields["task"].shape:
        by = "task"
    if by is not None and len(held):
        if by not in steps:
            raise MissingFieldError(by, steps.names)
        if by not in steps.fields or steps.fields[by].shape not in ((), (1,)):
            raise ValueError(f"shares need a field with one value a row, which {by!r} is not")
        values = steps.read(state.kernels, held, (by,))[0][by]
        lines[f"share by {by}"] = _shares(values.reshape(-1).tolist())
    lines["faults"] = state.faults.report()
    width = max(map(len, lines))
    return "\n".join(f"{title:<{width}}  {text}" for title, text in lines.items() if text)


def _join(composition: Composition, state: State, held: int, drawable: int) -> str:
    """When steps are joined, and what the other choice would gain."""
    reading, layout = composition.reading, composition.layout
    if layout.on_write:
        if not (reading.stacks_frames or reading.slicer):
            return "on write"
        caveat = "" if state.in_ring_order else ", but draw only rows whose neighbours are held"
        return (
            f'on write; join="read" would store each step once and save most of the memory{caveat}'
        )
    if (
        layout.linked
        and not layout.staged
        and not state.in_ring_order
        and not reading.reads_episode
    ):
        parted = drawable * reading.reach.stride < held
        return "on read" + '; join="write" would make every held row drawable' * parted
    return (
        "on read"
        if reading.readers or state.links
        else (composition.join and f"on {composition.join}") or ""
    )


def _spread(values: Any, style: str) -> str:
    if not len(values):
        return ""
    values = values.cpu()
    least, median, most = (value.item() for value in (values.min(), values.median(), values.max()))
    return f"least {least:{style}}, median {median:{style}}, most {most:{style}}"


def _shares(values: list[Any]) -> str:
    counts = collections.Counter(map(str, values))
    largest = counts.most_common(_MOST_SHARES)
    shares = [f"{value}: {count:,} ({count / len(values):.0%})" for value, count in largest]
    others = len(counts) - len(largest)
    return ", ".join(shares + [f"and {others:,} other values"] * bool(others))


def count_bytes(state: State, composition: Composition) -> int:
    parts = state.ledger, state.columns, state.links, state.drawable, state.freed, state.indexes
    rows = state.steps.storage.nbytes if state.schema else _declared_bytes(state, composition)
    rows += state.streams.last_frames.nbytes
    rows += (state.stage.base + state.stage.room) * state.stage.row_bytes if state.stage else 0
    return rows + _bytes_in((parts, state.streams.numbers), set())


def _declared_bytes(state: State, composition: Composition) -> int:
    """What the fields whose shapes were declared will take, once the first row comes."""
    time = state.time
    fields = {
        key: Field(shape or (), dtype)
        for key, (shape, dtype) in state.declared.items()
        if shape is not None or dtype is None
    }
    if composition.layout.on_write and fields:
        usual = dict.fromkeys(
            filter(None, (time.reward, time.terminated, time.truncated)), Field((), torch.float32)
        )
        with contextlib.suppress(ValueError):  # the readers need more than was declared
            read = composition.reading.try_out(usual | fields, None, time, state.device).fields
            fields = {
                key: field for key, field in read.items() if key in fields or key not in usual
            }
    unstored = [*state.compress, *[time.obs] * bool(state.links and state.links.shares_frames)]
    shared = {} if state.directory else shared_images(state, composition, fields)
    count, next_keys = state.capacity + 1, shared.values()
    return sum(
        pair_bytes(count, field) if key in shared else count * field.nbytes
        for key, field in fields.items()
        if root(key) not in unstored and key not in next_keys
    )


def _bytes_in(part: Any, seen: set[int]) -> int:
    """The bytes of the tensors in `part`, through containers and the table's own objects."""
    if isinstance(part, torch.Tensor):
        new = id(part) not in seen
        seen.add(id(part))
        return part.nbytes * new
    own = type(part).__module__.startswith(
        ("rlblocks.kernels", "rlblocks.state", "rlblocks.indexes")
    )
    if own and hasattr(part, "__dict__"):
        # What is shared with other tables, or only kept to be reused, is not the table's.
        kept = "shared", "vouched", "upcoming", "_kept_views"
        part = {name: value for name, value in vars(part).items() if name not in kept}
    parts = part.values() if isinstance(part, dict) else part if type(part) in (list, tuple) else ()
    return sum(_bytes_in(each, seen) for each in parts)
