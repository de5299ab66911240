"""A field of blobs as a tensor `[capacity, ...]`, which reads only the rows that are asked for."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rlblocks.storage.blobs import Blobs


class BySlot(Tensor):
    """Indexing by slots copies those rows, and any other use copies all of them."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _source: Blobs

    @staticmethod
    def __new__(cls, source: Blobs) -> "BySlot":
        shape = (len(source) - 1, *source.shape[1:])
        device = source.no_rows.device
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=source.dtype, device=device)
        tensor._source = source
        return tensor

    def whole(self) -> Tensor:
        return self._source[:-1]

    def __getitem__(self, index: Any) -> Tensor:
        first, *rest = index if type(index) is tuple and index else (index,)
        if first is None or first is ...:
            return self.whole()[index]
        if isinstance(first, slice):
            return self._source[slice(*first.indices(len(self)))][(slice(None), *rest)]
        slots = np.asarray(first)
        slots = np.arange(len(self))[slots] if slots.dtype == bool else slots.astype(np.int64)
        if slots.size and not -len(self) <= slots.min() <= slots.max() < len(self):
            raise IndexError(f"a slot is out of bounds for a capacity of {len(self)}")
        rows = self._source[slots.reshape(-1) % len(self)]
        if not rest:
            return rows.view(*slots.shape, *self.shape[1:])
        return rows[(torch.arange(slots.size, device="cpu").view(slots.shape), *rest)]

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.whole().numpy()

    def tolist(self) -> Any:
        return self.whole().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.whole())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op is torch.ops.aten.index_select.default and type(args[0]) is cls and args[1] == 0:
            return args[0][args[2].view(-1)]
        if op is torch.ops.aten.detach.default:
            return cls(args[0]._source)
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs or {}))
        return op(*args, **kwargs)
