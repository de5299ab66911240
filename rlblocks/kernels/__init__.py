"""Stateless operations on a table's tensors. Each back end is a module with the same functions.

`torch_kernels` is the specification. A table picks its back end once, and blocks never name one.
"""

import importlib
from types import ModuleType

import torch

from rlblocks.checks import one_of
from rlblocks.extras import import_extra
from rlblocks.kernels import torch_kernels


def choose_kernels(backend: str, device: torch.device) -> ModuleType:
    """Raises `ValueError` if `backend` cannot serve `device`, `ImportError` if it is missing."""
    one_of("backend", backend, "auto", "numba", "torch", "triton")
    if backend == "auto":
        try:
            return choose_kernels("numba" if device.type == "cpu" else "torch", device)
        except ImportError:
            return torch_kernels
    if backend == "numba":
        if device.type != "cpu":
            raise ValueError(f'backend "numba" serves the CPU, not {device}; use "auto"')
        import_extra("numba", "fast")
    if backend == "triton":
        triton = import_extra("triton", "triton")
        if device.type != "cuda" and not triton.knobs.runtime.interpret:
            raise ValueError(f'backend "triton" serves CUDA devices, not {device}; use "auto"')
    return importlib.import_module(f"rlblocks.kernels.{backend}_kernels")
