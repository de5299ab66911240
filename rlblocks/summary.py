"""The text of `Buffer.describe`."""

import collections
from typing import Any

from rlblocks.composition import Composition, name_of
from rlblocks.table.nesting import MissingFieldError, label, names
from rlblocks.time.timeline import Timeline

_MOST_SHARES = 12


def summarize(composition: Composition, timeline: Timeline, by: str | None) -> str:
    store = timeline.store
    held, fields = store.step_slots(), store.storage.fields
    drawable = int(store.drawable_count())
    lines = {
        "rows": f"{len(held):,} of {composition.capacity:,}, {drawable:,} drawable",
        "device": f"{store.device}, {store.kernels.NAME} back end",
        "bytes": f"{timeline.nbytes():,}"
        + (f", rows in {store.directory}" * bool(store.directory)),
        "eviction": name_of(composition.eviction),
        "sampler": name_of(composition.sampler),
        "readers": ", ".join(map(name_of, composition.readers)),
        "fields": ", ".join(f"{label(key)[1:-1]} {field}" for key, field in fields.items()),
        "ages": _spread(store.ages(held), ",.0f"),
    }
    for name, column in store.columns.items():
        parts = name_of(column.assigner), _spread(column.values[held], ".4g")
        lines[f"priority {name}"] = "; ".join(filter(None, parts))
    if by is None and "task" in fields and not fields["task"].shape:
        by = "task"
    if by is not None and len(held):
        if by not in names(fields):
            raise MissingFieldError(by, names(fields))
        if by not in fields or fields[by].shape not in ((), (1,)):
            raise ValueError(f"shares need a field with one value a row, which {by!r} is not")
        lines[f"share by {by}"] = _shares(store.read(held, (by,))[0][by].reshape(-1).tolist())
    lines["faults"] = store.faults.report()
    width = max(map(len, lines))
    return "\n".join(f"{title:<{width}}  {text}" for title, text in lines.items() if text)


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
