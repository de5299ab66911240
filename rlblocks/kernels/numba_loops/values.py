"""The caller's arrays and numbers, checked and copied where they lie.

In Python, a look at each field and an assignment for each cost more than all else in an `add`.
These loops hold the GIL, and read only the layouts that Python's and numpy's C headers publish.

`forms_at` points to the count of fields, the types of `TYPES`, and then a form for each field.
"""

import sys

import numpy as np

from rlblocks.kernels.numba_loops.common import AHEAD
from rlblocks.kernels.numba_loops.pointers import (
    compiled,
    copy,
    f32,
    f64,
    i8,
    i32,
    i64,
    inner,
    prefetch,
    python_function,
)

TYPES = np.ndarray, float, np.float64, True
_ARRAY, _FLOAT, _NUMPY_FLOAT, _TRUE, FORMS = range(1, 6)
KEY, SCALAR, NUMBER, AXES, SHAPE, TARGET, STRIDE, WIDTH, SOURCE, CELL, FORM_SIZE = range(11)
"""A form: the key; numpy's type for its dtype, and Python's if it has one; its count of axes, and
the address of their lengths; its span in a storage, if any; and two words to work in."""

_HEADER = object.__basicsize__  # an object's type ends its header, and its own data follows
_DATA, _NDIM, _LENGTHS, _DTYPE, _FLAGS = (_HEADER + 8 * word for word in (0, 1, 2, 5, 6))
_BYTE_ORDER, _SWAPPED = _HEADER + 10, ord(">" if sys.byteorder == "little" else "<")
_CONTIGUOUS = 1
_FLOAT32_MAX = float(np.finfo(np.float32).max)

_item = python_function("PyDict_GetItem", 2)
_as_int = python_function("PyLong_AsLongLongAndOverflow", 2)


@inner
def type_of(value: int) -> int:
    return i64(value + _HEADER - 8)[0]


@compiled
def data_of(array: int) -> int:
    """As a numpy array's `ctypes.data`, in a tenth of the time."""
    return i64(array + _DATA)[0]


@inner
def array_rows(array: int, forms_at: int, form_at: int, single: bool) -> int:
    """How many rows an object has, if it is a contiguous array of this form; else -1."""
    form, leading = i64(form_at), 0 if single else 1
    if type_of(array) != i64(forms_at)[_ARRAY]:
        return -1
    dtype, lengths = i64(array + _DTYPE)[0], i64(i64(array + _LENGTHS)[0])
    if (
        i64(dtype + _HEADER)[0] != form[SCALAR]
        or i8(dtype + _BYTE_ORDER)[0] == _SWAPPED
        or not i32(array + _FLAGS)[0] & _CONTIGUOUS
        or i32(array + _NDIM)[0] != leading + form[AXES]
    ):
        return -1
    for axis in range(form[AXES]):
        if lengths[leading + axis] != i64(form[SHAPE])[axis]:
            return -1
    form[SOURCE] = i64(array + _DATA)[0]
    return 1 if single else lengths[0]


@inner
def is_number(value: int, forms_at: int, form_at: int) -> bool:
    """Whether an object is a number that a field of this form holds without loss."""
    forms, form, kind, cell_at = i64(forms_at), i64(form_at), type_of(value), form_at + 8 * CELL
    kind = forms[_FLOAT] if kind == forms[_NUMPY_FLOAT] else kind
    if form[AXES] or (kind != form[SCALAR] and kind != form[NUMBER]):
        return False
    form[SOURCE] = cell_at
    if kind == form[SCALAR] or (kind == forms[_FLOAT] and form[WIDTH] == 8):
        form[SOURCE] = value + _HEADER
    elif kind == forms[_FLOAT]:
        f32(cell_at)[0] = f64(value + _HEADER)[0]
        return abs(f64(value + _HEADER)[0]) <= _FLOAT32_MAX
    elif form[WIDTH] == 1:
        i8(cell_at)[0] = value == forms[_TRUE]
    else:
        number = _as_int((value, cell_at))
        overflowed, form[CELL] = i32(cell_at)[0], number
        return not overflowed
    return True


@inner
def form_of(forms_at: int, field: int) -> int:
    return forms_at + 8 * (FORMS + FORM_SIZE * field)


@compiled
def count_rows(forms_at: int, values: int, single: bool) -> int:
    """How many rows the dict `values` has; -1 unless every field is there, in its stored form.

    Sets each form's `SOURCE` to where the values lie.
    """
    count = -1
    for field in range(i64(forms_at)[0]):
        form_at = form_of(forms_at, field)
        value = _item((values, i64(form_at)[KEY]))
        rows = array_rows(value, forms_at, form_at, single) if value else -1
        if rows < 0 and value and single and is_number(value, forms_at, form_at):
            rows = 1
        if rows < 0 or 0 <= count != rows:
            return -1
        count = rows
    return count


@compiled
def copy_rows(forms_at: int, start: int, slots_at: int, count: int, spare: int) -> None:
    """Writes what `count_rows` found to `start` and onward or, if that is -1, to the slots."""
    slots = i64(slots_at)
    for block in range(0, count, AHEAD):  # in blocks, so that a packed row is fetched once
        for field in range(i64(forms_at)[0]):
            form = i64(form_of(forms_at, field))
            target_at, stride, width = form[TARGET], form[STRIDE], form[WIDTH]
            for i in range(block, min(block + AHEAD, count) if target_at else 0):
                if i + AHEAD < count:
                    later = slots[i + AHEAD] if start < 0 else start + i + AHEAD
                    prefetch(target_at + later * stride)
                slot = slots[i] if start < 0 else start + i
                if slot != spare:
                    copy(target_at + slot * stride, form[SOURCE] + i * width, width)
