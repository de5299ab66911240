"""Fields whose first axis differs from row to row.

On the host a row is one blob of just its values, which travels as an object until a block or a
batch gets it padded. On a device it is padded to its width from the start. Either way its length
is an ordinary field beside it.
"""

import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlblocks.checks import whole_number
from rlblocks.storage.blobs import GROWTH, as_array, as_bytes
from rlblocks.storage.fields import NUMPY_DTYPES, Field, as_dtype, cast, dtype_name
from rlblocks.storage.free_memory import require_room_to_sample
from rlblocks.storage.indexing import pick
from rlblocks.storage.inputs import as_integers, as_numbers, as_tensor, plain
from rlblocks.storage.nesting import Key, label
from rlblocks.storage.opaque import Opaque

LENGTH = Field((), torch.int64)
_CPU = torch.device("cpu")


def _numeric(kind: Any) -> torch.dtype:
    dtype = as_dtype("Ragged", kind)
    if dtype is None:
        raise TypeError("Ragged holds numbers; declare a field of anything else as object")
    return dtype


def _shape(shape: Any) -> tuple[int, ...] | None:
    if not isinstance(shape, Sequence | None):
        raise TypeError(f"shape must list the axes after the ragged one, got {shape!r}")
    return None if shape is None else tuple(whole_number("shape", size) for size in shape)


def _width(width: Any) -> int | None:
    return None if width is None else whole_number("width", width)


@attrs.frozen(repr=False)
class Ragged:
    """Declares a field whose first axis may differ from row to row, and may be empty.

    `add` takes one array, and `extend` a list of them. A batch has the field as
    `[batch, longest, *shape]`, and int64 `[batch]` lengths as `<name>_length`. Rows that are
    padded already may be added in that form too.

    Args:
        shape: The axes after the ragged one; by default those of the first rows.
        fill: What a batch has beyond each row's length.
        width: Pads every batch to this length, as a device or a compiled step needs. A longer row
            is refused.
    """

    dtype: torch.dtype = attrs.field(converter=_numeric)
    shape: tuple[int, ...] | None = attrs.field(default=None, converter=_shape)
    fill: float = attrs.field(default=0, kw_only=True, eq=repr)  # so that NaN equals itself
    width: int | None = attrs.field(default=None, kw_only=True, converter=_width)

    def __attrs_post_init__(self) -> None:
        try:
            fill = cast("fill", as_numbers("fill", self.fill), self.dtype, any_int=True).item()
        except (TypeError, ValueError, RuntimeError):
            name = dtype_name(self.dtype)
            raise ValueError(
                f"fill must be a number that {name} holds, got {self.fill!r}"
            ) from None
        object.__setattr__(self, "fill", fill)

    def __repr__(self) -> str:
        options = f", {list(self.shape)}" if self.shape else ""
        options += f", fill={self.fill}" * bool(self.fill)
        options += f", width={self.width}" * bool(self.width)
        return f"Ragged({dtype_name(self.dtype)}{options})"


def length_key(key: Key) -> Key:
    return f"{key}_length" if isinstance(key, str) else (*key[:-1], f"{key[-1]}_length")


def ragged_field(ragged: Ragged, shape: tuple[int, ...], device: torch.device) -> Field:
    """How `device` stores it, with entries of `shape` unless it has its own."""
    ragged = attrs.evolve(ragged, shape=shape if ragged.shape is None else ragged.shape)
    if device.type != "cpu" and ragged.width and ragged.shape is not None:
        return Field((ragged.width, *ragged.shape), ragged.dtype, ragged)
    return Field((), None, ragged)


def entry_shape(key: Key, value: Any, single: bool) -> tuple[int, ...]:
    """The axes after the ragged one, in the first of these rows that shows any."""
    rows = _by_row(key, value, 0 if single else 1)[1]
    shapes = (tuple(as_numbers(key, row).shape) for row in rows)
    return next((shape[1:] for shape in shapes if shape != (0,)), ())


def fill_entry(ragged: Ragged, device: torch.device = _CPU) -> Tensor:
    return torch.full(ragged.shape or (), ragged.fill, dtype=ragged.dtype, device=device)


def parse_ragged(
    kernels: ModuleType, key: Key, field: Field, given: Mapping[Key, Any], axes: int, device: Any
) -> dict[Key, Any]:
    """The rows `given[key]`, after so many `axes`, as they are stored; and their lengths.

    Any lengths in `given` cut the rows. Off the CPU, a row with an impossible one gets -1.
    """
    ragged, name = field.ragged, length_key(key)
    leading, rows = _by_row(key, given[key], axes)
    lengths = given.get(name)
    if lengths is not None:
        at_hand = isinstance(lengths, Tensor) and field.dtype is not None
        lengths = as_integers(label(name), lengths, lengths.device if at_hand else _CPU)
        if lengths.shape != leading:
            raise ValueError(
                f"field {label(name)} must have shape {list(leading)}, one length a row; got "
                f"{list(lengths.shape)}"
            )
        lengths = lengths.view(-1)
    values: Any
    if field.dtype is None:
        values, lengths = _as_blobs(kernels, key, ragged, rows, lengths)
        values = values.reshape(leading or 1)
    else:
        values, lengths = _as_padded(key, ragged, rows, lengths, device)
        values = values.view(*(leading or (1,)), *values.shape[1:])
    return {key: values, name: lengths.view(leading or 1)}


def is_padded(value: Any, axes: int) -> bool:
    """Whether the rows, after so many `axes`, come as one array of numbers."""
    is_array = isinstance(value, Tensor | np.ndarray) and not getattr(value, "is_nested", False)
    return is_array and value.dtype != object and value.ndim > axes


def _by_row(key: Key, value: Any, axes: int) -> tuple[tuple[int, ...], Any]:
    """The shape of the leading axes, and the rows as a list or as one array."""
    if isinstance(value, Tensor) and value.is_nested and axes:
        value = value.unbind()
    if is_padded(value, axes):
        leading = tuple(value.shape[:axes])
        value = plain(key, value) if isinstance(value, Tensor) else value
        return leading, value.reshape(math.prod(leading), *value.shape[axes:])
    leading, rows = (), [value]
    for _ in range(axes):
        try:
            (size,) = {len(each) for each in rows if not isinstance(each, str | bytes | Mapping)}
        except (TypeError, ValueError):
            raise TypeError(
                f"field {label(key)} must be a list of one array a row, got {str(value)[:60]!r}"
            ) from None
        leading, rows = (*leading, size), [row for each in rows for row in each]
    return leading, rows


def _checked(key: Key, ragged: Ragged, row: Any, axes: int = 0) -> Any:
    """As numbers of the shape `[length, *shape]` after so many `axes`."""
    values, shape = as_numbers(key, row), ragged.shape or ()
    if tuple(values.shape) == (0,):  # an empty list has no more axes, and no dtype
        return fill_entry(ragged)[None][:0]
    if values.ndim <= axes or tuple(values.shape[axes + 1 :]) != shape:
        raise ValueError(
            f"each row of {label(key)} must have shape [{', '.join(['length', *map(str, shape)])}]"
            f", got {list(values.shape[axes:])} (add takes one array, and extend a list of them; "
            "Ragged(dtype, shape) declares the other axes)"
        )
    return values


def _require_fit(key: Key, ragged: Ragged, lengths: Any, room: Any = None) -> None:
    """Takes numbers on the host. `room` is how long the given rows are."""
    if room is not None and (wrong := (lengths < 0) | (lengths > room)).any():
        at = int(wrong.argmax())
        raise ValueError(
            f"field {label(length_key(key))} must be from 0 to the length of its row, "
            f"{np.broadcast_to(room, wrong.shape)[at]}; got {lengths[at]}"
        )
    if ragged.width and lengths.max(initial=0) > ragged.width:
        raise ValueError(
            f"a row of {label(key)} has the length {lengths.max()}, which is beyond its "
            f"width={ragged.width}; shorten it, or raise the width"
        )


def _as_blobs(
    kernels: ModuleType, key: Key, ragged: Ragged, rows: Any, given: Tensor | None
) -> tuple[np.ndarray, Tensor]:
    entry, lengths = fill_entry(ragged), None if given is None else given.numpy()
    if not isinstance(rows, list):
        rows = _checked(key, ragged, rows.cpu() if isinstance(rows, Tensor) else rows, 1)
    if lengths is not None:  # first, as the padding may be beyond the dtype
        rows = [_checked(key, ragged, row) for row in rows] if isinstance(rows, list) else rows
        _require_fit(key, ragged, lengths, np.array([len(row) for row in rows], np.int64))
        rows = [row[:length] for row, length in zip(rows, lengths.tolist(), strict=True)]
    rows = list(rows)
    blobs = kernels.ready_blobs(rows, entry[None], NUMPY_DTYPES.get(ragged.dtype))
    for at in [at for at, blob in enumerate(blobs) if blob is None]:
        row = rows[at].cpu() if isinstance(rows[at], Tensor) else rows[at]
        blobs[at] = as_bytes(cast(key, _checked(key, ragged, row), ragged.dtype)).tobytes()
    sizes = np.fromiter(map(len, blobs), np.int64, len(blobs))
    GROWTH.note(int(sizes.sum()))
    _require_fit(key, ragged, sizes := sizes // entry.nbytes)
    return as_array(blobs), torch.from_numpy(sizes)


def _as_padded(
    key: Key, ragged: Ragged, rows: Any, lengths: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    assert ragged.width is not None
    room: Any
    if isinstance(rows, list):
        rows = [cast(key, _checked(key, ragged, row), ragged.dtype) for row in rows]
        room = np.array([len(row) for row in rows], np.int64)
        place = device if any(isinstance(row, Tensor) and not row.is_cpu for row in rows) else _CPU
        rows = [as_tensor(row, place) for row in rows]
        rows = pad_sequence(rows, batch_first=True) if rows else fill_entry(ragged)[None, None][:0]
    else:
        rows = cast(key, _checked(key, ragged, rows, 1), ragged.dtype)
        room = rows.shape[1]
    rows = as_tensor(rows, device)[:, : ragged.width]
    if lengths is None:
        _require_fit(key, ragged, np.asarray(room))
        lengths = torch.full(rows.shape[:1], room, device=device) if type(room) is int else None
        lengths = as_tensor(room, device) if lengths is None else lengths
    elif lengths.is_cpu and not torch.compiler.is_dynamo_compiling():
        _require_fit(key, ragged, lengths.numpy(), room)
        lengths = as_tensor(lengths, device)
    else:
        wrong = (lengths < 0) | (lengths > rows.shape[1])
        wrong = wrong if type(room) is int else wrong | (lengths > as_tensor(room, device))
        lengths = lengths.masked_fill(wrong, -1)
    return refilled(ragged, widened(ragged, rows, 1, ragged.width), lengths), lengths


def widened(ragged: Ragged, values: Tensor, axis: int, width: int) -> Tensor:
    """`values` cut or filled up to `width` along their ragged `axis`."""
    if (missing := width - values.shape[axis]) <= 0:
        return values.narrow(axis, 0, width)
    shape = (*values.shape[:axis], missing, *values.shape[axis + 1 :])
    return torch.cat([values, values.new_full(shape, ragged.fill)], axis)


def refilled(ragged: Ragged, values: Tensor, lengths: Tensor) -> Tensor:
    """A copy of padded `values`, with the fill beyond their `lengths`."""
    order = torch.arange(values.shape[lengths.ndim], device=values.device)
    return pick(order < lengths[..., None], values, fill_entry(ragged, values.device))


def unpadded(values: Tensor, lengths: Tensor) -> list[bytes]:
    """The blobs of padded `values`. Waits for the device."""
    rows = values.flatten(0, lengths.ndim - 1).cpu()
    pairs = zip(rows, lengths.flatten().tolist(), strict=True)
    return [as_bytes(row[:length]).tobytes() for row, length in pairs]


def padded(kernels: ModuleType, ragged: Ragged, values: Any) -> Tensor:
    """Rows in the form that they are stored in, as a tensor `[..., width, *shape]`."""
    if isinstance(values, Tensor):
        return values
    blobs, entry = values.ravel().tolist(), fill_entry(ragged)[None]
    width = ragged.width or max(map(len, filter(None, blobs)), default=0) // entry.nbytes
    require_room_to_sample(len(blobs), len(blobs) * width * entry.nbytes, _CPU)
    rows = kernels.pad_blobs(blobs, entry, width)
    return rows if values.ndim == 1 else rows.view(*values.shape, *rows.shape[1:])


class PaddedRows(Opaque):
    """The blobs of a field with a width, as a compiled graph reads them."""

    def __init__(self, kernels: ModuleType, ragged: Ragged, blobs: np.ndarray) -> None:
        self._kernels, self._ragged, self._blobs = kernels, ragged, blobs
        super().__init__(self[:0])

    def __getitem__(self, index: Any) -> Tensor:
        return padded(self._kernels, self._ragged, self._blobs[index])
