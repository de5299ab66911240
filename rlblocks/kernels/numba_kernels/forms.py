"""What `numba_loops.values` must know of some fields."""

from collections.abc import Mapping

import numpy as np

from rlblocks.kernels.numba_loops.values import FORM_SIZE, FORMS, TYPES
from rlblocks.storage.fields import NUMPY_DTYPES, Field
from rlblocks.storage.nesting import Key
from rlblocks.storage.schema import PYTHON_NUMBERS


class Forms:
    """The loops' `forms_at` is its `address`. No value fits a field whose dtype numpy lacks."""

    def __init__(self, fields: Mapping[Key, Field], spans: Mapping[Key, tuple[int, ...]]) -> None:
        self._shapes = {key: np.array(field.shape, np.int64) for key, field in fields.items()}
        words = [len(fields), *map(id, TYPES)]
        for key, shape in self._shapes.items():
            dtype, span = fields[key].dtype, spans.get(key, (0, 0, fields[key].nbytes))
            scalar = id(NUMPY_DTYPES[dtype].type) if dtype in NUMPY_DTYPES else 0
            number = id(PYTHON_NUMBERS[dtype][0]) if dtype in PYTHON_NUMBERS else 0
            words += [id(key), scalar, number, len(shape), shape.ctypes.data, *span, 0, 0]
        self._words = np.array(words, np.int64)
        self.address = self._words.ctypes.data

    def address_of(self, key: Key) -> int:
        """Of one field's form."""
        return self.address + 8 * (FORMS + FORM_SIZE * list(self._shapes).index(key))
