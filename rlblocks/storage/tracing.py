"""Torch's modes under which a new tensor has no memory of its own, so that no kernel can use it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

P = ParamSpec("P")
T = TypeVar("T")
_KEYS = torch._C._TorchDispatchModeKey

count_modes = torch._C._len_torch_dispatch_stack
in_transform = torch._C._are_functorch_transforms_active


def is_tracing() -> bool:
    """Under `torch.func`, fake mode or `make_fx`. The two calls above are a quicker first look."""
    return in_transform() or bool(count_modes() and _modes_of_torch())


def _modes_of_torch() -> list[object]:
    keys = _KEYS.FAKE, _KEYS.PROXY, _KEYS.FUNCTIONAL
    return [key for key in keys if torch._C._get_dispatch_mode(key) is not None]


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Steps out of those modes. Raises `ValueError` where a graph is being recorded."""
    modes = _modes_of_torch()
    if _KEYS.PROXY in modes:
        raise ValueError(
            "make_fx and torch.export cannot record a buffer's calls; make them "
            "outside the traced function, or use torch.compile"
        )
    outside_modes = _disable_current_modes() if modes else contextlib.nullcontext()
    with temporarily_clear_interpreter_stack(), outside_modes:
        yield


def with_real_tensors(method: Callable[P, T]) -> Callable[P, T]:
    """Runs `method` outside those modes."""

    @functools.wraps(method)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        if is_dynamo_compiling() or not is_tracing():
            return method(*arguments, **options)
        with real_tensors():
            return method(*arguments, **options)

    return call
