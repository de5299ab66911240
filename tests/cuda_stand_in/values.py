"""Gives CUDA tensors their values, from import on.

Each operation is rehearsed by torch's CUDA host code, which checks it, allocates its result and
launches kernels that do nothing. The CPU's kernel then runs on the same memory. A captured graph
keeps its operations with their addresses and no tensor, so it goes stale as a real one does.
"""

import contextlib
import ctypes
import functools
import threading

import torch
from torch._inductor import config as inductor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.cuda_stand_in import LIBRARY

aten, CPU = torch.ops.aten, torch.device("cpu")
runtime = ctypes.CDLL(LIBRARY)
launches = ctypes.c_long.in_dll(runtime, "launches")

_NEED_A_DRIVER = "mm mv addmm addmm_ addmv dot bmm exp2 _cdist_forward _euclidean_dist"
_NO_VALUES = """empty empty_strided empty_like new_empty new_empty_strided record_stream is_pinned
    set_ resize_ _unsafe_view lift_fresh"""
NEED_A_DRIVER, NO_VALUES = (
    {getattr(aten, name) for name in names.split()} for names in (_NEED_A_DRIVER, _NO_VALUES)
)


def on_host(value):
    """The same argument for the CPU's kernel. A tensor keeps its memory, but does not own it."""
    if type(value) in (list, tuple):
        return [on_host(each) for each in value]
    if isinstance(value, torch.device):
        return CPU
    if isinstance(value, torch.Generator) and value.device != CPU:
        return None
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device=CPU)
    owner = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), CPU, owner.nbytes())
    layout = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype, device=CPU).set_(memory, *layout)


def has_cuda(value):
    if type(value) in (list, tuple):
        return any(map(has_cuda, value))
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type == "cuda"


def filled(result, values):
    """The rehearsal's `result` with `values`; a new one if its shape depended on them."""
    if isinstance(values, list | tuple):
        parts = map(filled, result or [None] * len(values), values)
        return list(parts) if isinstance(values, list) else tuple(parts)
    if not isinstance(values, torch.Tensor):
        return values
    if result is None or result.shape != values.shape:
        device = "cuda" if result is None else result.device
        result = torch.empty(values.shape, dtype=values.dtype, device=device)
    assert result.dtype == values.dtype
    on_host(result).copy_(values)
    return result


def for_cpu(op, args, kwargs):
    options = {name: on_host(value) for name, value in kwargs.items() if name != "pin_memory"}
    return functools.partial(op, *on_host(args), **options)


@functools.cache
def is_composite(op):
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


@functools.cache
def computes(op):
    return not (op.is_view or op.overloadpacket in NO_VALUES or torch.Tag.inplace_view in op.tags)


class Values(TorchDispatchMode):
    captured = None  # the operations of the graph that is being captured

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if not computes(op) or not has_cuda((args, tuple(kwargs.values()))):
            return op(*args, **kwargs)
        in_place, compute = op._schema.is_mutable, None
        if op.overloadpacket in NEED_A_DRIVER:
            launches.value += 1
            compute = for_cpu(op, args, kwargs)
            result = kwargs.get("out", args[0]) if in_place else None
        else:
            runtime.rehearse(1)
            try:
                result = op(*args, **kwargs)
            finally:
                runtime.rehearse(0)
        compute = compute or for_cpu(op, args, kwargs)
        if Values.captured is None:
            values = compute()
            return result if in_place else filled(result, values)
        if result is None and not in_place:
            result = filled(None, compute())
        Values.captured.append((compute, None if in_place else on_host(result)))
        return result


@contextlib.contextmanager
def without_values():
    """Only torch's host code runs, and what it reads from the device is zeros."""
    runtime.rehearse(1)
    try:
        with _disable_current_modes():
            yield
    finally:
        runtime.rehearse(0)


def after(owner, name):
    """Makes a function run after each call of a method."""
    method = getattr(owner, name)

    def wrap(function):
        def both(self, *args, **kwargs):
            method(self, *args, **kwargs)
            function(self)

        setattr(owner, name, both)

    return wrap


@after(torch.cuda.CUDAGraph, "capture_begin")
def _(graph):
    Values.captured = graph.operations = []


@after(torch.cuda.CUDAGraph, "capture_end")
def _(graph):
    Values.captured = None


@after(torch.cuda.CUDAGraph, "replay")
def _(graph):
    with _disable_current_modes():
        for compute, result in graph.operations:
            values = compute()
            if result is not None:
                filled(result, values)


def in_every_thread(thread, start=threading.Thread._bootstrap_inner):
    with Values():
        start(thread)


threading.Thread._bootstrap_inner = in_every_thread
torch.cuda._device_count_nvml = lambda: 1
# The first would open the real driver, and the second would time kernels.
inductor.use_static_cuda_launcher = inductor.triton.autotune_pointwise = False
torch.cuda.init()
Values().__enter__()
