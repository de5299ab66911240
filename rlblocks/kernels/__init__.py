"""Stateless operations on a table's tensors. Each back end is a module with the same functions.

`torch_kernels` is the specification. A table picks its back end once, and blocks never name one.
"""

import functools
import importlib
import os
import shutil
from types import ModuleType

import torch

from rlblocks.checks import one_of, warn
from rlblocks.extras import import_extra
from rlblocks.kernels import torch_kernels

_NOT_BUILT = (
    "rlblocks was installed without its C++ extension. Install a C++17 compiler (g++, Xcode's "
    "command line tools or Visual Studio's build tools) and Python's headers (python3-dev), and "
    "then rlblocks again with pip install --force-reinstall --no-deps --no-cache-dir"
)


def choose_kernels(backend: str, device: torch.device) -> ModuleType:
    """Raises `ValueError` if `backend` cannot serve `device`, `ImportError` if it is missing."""
    one_of("backend", backend, "auto", "native", "torch", "triton")
    if backend == "auto":
        return _fastest_on_cpu() if device.type == "cpu" else torch_kernels
    if backend == "native":
        if device.type != "cpu":
            raise ValueError(f'backend "native" serves the CPU, not {device}; use "auto"')
        return _native()
    if backend == "triton":
        triton = import_extra("triton", "triton")
        if device.type != "cuda" and not triton.knobs.runtime.interpret:
            raise ValueError(f'backend "triton" serves CUDA devices, not {device}; use "auto"')
        if device.type == "cuda" and not triton.knobs.build.impl:
            _require_c_compiler()
    return importlib.import_module(f"rlblocks.kernels.{backend}_kernels")


def _require_c_compiler() -> None:
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]  # where Triton looks
    if not any(map(shutil.which, names)):
        raise ImportError(
            f'backend "triton" needs a C compiler, and found no {" or ".join(names)}: install one, '
            'name it in the environment variable CC, or use backend="auto"'
        )


def _native() -> ModuleType:
    try:
        return importlib.import_module("rlblocks.kernels.native_kernels")
    except ImportError as error:
        raise ImportError(f"{_NOT_BUILT} ({error})") from error


@functools.cache
def _fastest_on_cpu() -> ModuleType:
    try:
        return _native()
    except ImportError:
        warn(f"buffers on the CPU give the same rows, but many times more slowly: {_NOT_BUILT}")
        return torch_kernels
