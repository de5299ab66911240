"""Tensors travel as numpy arrays, which Ray sends without pickling their contents."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rlblocks.storage.fields import NUMPY_DTYPES
from rlblocks.storage.inputs import as_tensor


def pack(tree: Any) -> Any:
    def packed(tensor: Tensor) -> Any:
        if tensor.dtype in NUMPY_DTYPES:
            return tensor.numpy(force=True)
        return tensor.detach().to("cpu", copy=True)  # a view would take its whole storage along

    return tree_map_only(Tensor, packed, tree)


def unpack(tree: Any) -> Any:
    def unpacked(array: np.ndarray) -> Any:
        return array if array.dtype.kind in "OSU" else as_tensor(array, torch.device("cpu"))

    return tree_map_only(np.ndarray, unpacked, tree)
