"""Dispatch modes that give a simulated device some of CUDA's habits."""

import contextlib
from unittest import mock

import torch
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_SCATTERS = {aten.index_put, aten.index_put_, aten.scatter, aten.scatter_}
_EMPTY = {aten.empty, aten.empty_like, aten.new_empty}


class Unordered(TorchDispatchMode):
    """Takes the liberties that CUDA takes and the CPU does not.

    Of duplicate indices the first wins, a sort that was not asked to be stable reverses its ties,
    new memory holds junk, and float prefix sums are associated as in parallel.
    """

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, packet = kwargs or {}, op.overloadpacket
        if packet in (aten.index_put, aten.index_put_):
            target, (index,), values = args
            return op(target, [index.flip(0)], values.flip(0))
        if packet in _SCATTERS:
            target, axis, index, values = args
            return op(target, axis, index.flip(axis), values.flip(axis))
        if packet is aten.sort and not kwargs.get("stable"):
            values, order = op(args[0].flip(-1), *args[1:], **kwargs)
            return values, args[0].shape[-1] - 1 - order
        if packet is aten.cumsum and args[0].is_floating_point():
            values, axis = args
            assert axis in (-1, values.ndim - 1)
            return kogge_stone(values) if values.numel() == values.shape[-1] else sklansky(values)
        result = op(*args, **kwargs)
        return result.fill_(99) if packet in _EMPTY else result


def kogge_stone(values):
    """As CUB's warps scan, to which torch hands a single row. Sums can move across a zero."""
    for level in range(values.shape[-1].bit_length()):
        values = values + pad(values, (2**level, 0))[..., : -(2**level)]
    return values


def sklansky(values):
    """As torch's own kernel scans several rows, in ATen/native/cuda/ScanUtils.cuh."""
    lanes = torch.arange(values.shape[-1], device=values.device)
    for level in range(values.shape[-1].bit_length()):
        left_half = values[..., (lanes >> level << level) - 1]
        values = torch.where((lanes >> level) % 2 == 1, values + left_half, values)
    return values


class Recording(TorchDispatchMode):
    """Like a CUDA graph, replays operations on the same tensors, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.calls.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old):
                    old.copy_(new)
                else:  # such as a dtype, which a graph holds as a constant
                    assert old == new, op


@contextlib.contextmanager
def capturing():
    """Gives a `Recording`, during which torch says that it captures a graph."""
    says = {"is_initialized": lambda: True, "is_current_stream_capturing": lambda: True}
    with mock.patch.multiple(torch.cuda, **says), Recording() as recording:
        yield recording
