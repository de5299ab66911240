"""Raw memory access for the numba loops.

Passing an address costs a twentieth of making a numpy view of a tensor, which is what small
batches are bound by. Nothing here checks bounds: the table checks every slot from outside.
"""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_BYTES = ir.IntType(8).as_pointer()
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_TYPES = {int: types.int64, float: types.float64, bool: types.boolean, np.ndarray: types.int64[::1]}


def compiled(function: Callable[..., Any], nogil: bool = False) -> Any:
    """`function`, compiled on first use and cached wherever numba can write."""
    options: dict[str, Any] = {"error_model": "numpy", "nogil": nogil, "no_cfunc_wrapper": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # neither the package nor the user's cache folder is writable
        return numba.njit(**options)(function)


def threaded(function: Callable[..., Any]) -> Any:
    """As `compiled`, and other threads run meanwhile."""
    return compiled(function, nogil=True)


class Entries:
    """A module's loops for Python to call, each compiled for its annotations on first use.

    That skips numba's look at the types of the arguments, which is half the cost of a call.
    """

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        loop = getattr(self._module, name)
        parameters = inspect.signature(loop.py_func).parameters.values()
        entry = loop.compile(tuple(_TYPES[each.annotation] for each in parameters))
        setattr(self, name, entry)
        return entry


def _pointer_to(element: Any) -> Any:
    pointer = types.CPointer(element)

    @intrinsic
    def cast(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(pointer))

        return pointer(types.int64), generate

    return cast


i8, i32, i64 = map(_pointer_to, (types.int8, types.int32, types.int64))
f32, f64 = map(_pointer_to, (types.float32, types.float64))


def _prefetch(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], _BYTES), *map(_INT32, (0, 3, 1))])

    return types.void(types.int64), generate


def _copy(typing: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, start = (builder.inttoptr(address, _BYTES) for address in arguments[:2])
        cgutils.raw_memcpy(builder, to, start, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


def _compare(typing: Any, one: Any, other: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_INT32, [_BYTES, _BYTES, _INT64])
        function = cgutils.get_or_insert_function(builder.module, kind, "memcmp")
        pointers = [builder.inttoptr(address, _BYTES) for address in arguments[:2]]
        return builder.call(function, [*pointers, arguments[2]])

    return types.int32(types.int64, types.int64, types.int64), generate


def _call(typing: Any, function: Any, argument: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_INT64, [_INT64])
        return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return types.int64(types.int64, types.int64), generate


def _call_decoder(
    typing: Any, function: Any, source: Any, target: Any, size: Any, room: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_INT32, [_INT64, _INT64, _INT32, _INT32])
        sizes = [builder.trunc(each, _INT32) for each in arguments[3:]]
        pointer = builder.inttoptr(arguments[0], kind.as_pointer())
        return builder.call(pointer, [*arguments[1:3], *sizes])

    return types.int32(*[types.int64] * 5), generate


call: Any = intrinsic(_call)  # a C function of one pointer, by its address
call_decoder: Any = intrinsic(_call_decoder)  # one of two pointers and two sizes
compare: Any = intrinsic(_compare)
prefetch: Any = intrinsic(_prefetch)
copy: Any = intrinsic(_copy)
