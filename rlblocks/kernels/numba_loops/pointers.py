"""Raw memory access for the numba loops.

Passing an address costs a twentieth of making a numpy view of a tensor, which is what small
batches are bound by. Nothing here checks bounds: the table checks every slot from outside.
"""

import functools
import gc
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, register_jitable

_BYTES = ir.IntType(8).as_pointer()
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_TYPES = {int: types.int64, float: types.float64, bool: types.boolean}


def compiled(function: Callable[..., Any], **options: bool) -> Any:
    """`function`, compiled on first use and cached wherever numba can write."""
    chosen: dict[str, Any] = {
        "error_model": "numpy",
        "no_cfunc_wrapper": True,
        "no_rewrites": True,
        **options,
    }
    try:
        return numba.njit(cache=True, **chosen)(function)
    except RuntimeError:  # neither the package nor the user's cache folder is writable
        return numba.njit(**chosen)(function)


def inner(function: Callable[..., Any]) -> Any:
    """As `compiled`, for a function that only loops call, which halves its time to compile."""
    return register_jitable(error_model="numpy", no_cfunc_wrapper=True, no_rewrites=True)(function)


def vectorised(function: Callable[..., Any]) -> Any:
    """As `inner`, and a sum may be taken in any order."""
    options = {"error_model": "numpy", "no_cfunc_wrapper": True, "no_rewrites": True}
    return register_jitable(fastmath={"reassoc", "contract"}, **options)(function)


def threaded(function: Callable[..., Any]) -> Any:
    """As `compiled`, and other threads run meanwhile."""
    return compiled(function, nogil=True)


class Entries:
    """A module's loops for Python to call, each compiled for its annotations on first use.

    That skips numba's look at the types of the arguments, which is half the cost of a call.
    """

    def __init__(self, module: ModuleType) -> None:
        for name, loop in vars(module).items():
            if getattr(loop, "__module__", None) == module.__name__ and name[0] != "_":
                setattr(self, name, functools.partial(self._first_call, name, loop))

    def _first_call(self, name: str, loop: Any, *arguments: Any) -> Any:
        setattr(self, name, entry := entry_of(loop))
        return entry(*arguments)

    if TYPE_CHECKING:  # at run time it would slow every lookup down

        def __getattr__(self, name: str) -> Any: ...


def entry_of(loop: Any) -> Any:
    parameters = inspect.signature(loop.py_func).parameters.values()
    collects = gc.isenabled()
    try:
        gc.disable()  # compiling makes many objects, and each collection goes through torch's too
        return loop.compile(tuple(_TYPES[each.annotation] for each in parameters))
    finally:
        if collects:
            gc.enable()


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


def _prefetching(locality: int) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        options = map(_INT32, (0, locality, 1))
        builder.call(function, [builder.inttoptr(arguments[0], _BYTES), *options])

    def typed(typing: Any, address: Any) -> Any:
        return types.void(types.int64), generate

    return intrinsic(typed)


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


def python_function(name: str, arguments: int) -> Any:
    """A function of Python's C API whose arguments and result are all words."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        kind = ir.FunctionType(_INT64, [_INT64] * arguments)
        declared = cgutils.get_or_insert_function(builder.module, kind, name)
        words = cgutils.unpack_tuple(builder, given[0])
        return builder.call(builder.bitcast(declared, kind.as_pointer()), words)

    def typed(typing: Any, words: Any) -> Any:
        return types.int64(types.UniTuple(types.int64, arguments)), generate

    return intrinsic(typed)


call: Any = intrinsic(_call)  # a C function of one pointer, by its address
call_decoder: Any = intrinsic(_call_decoder)  # one of two pointers and two sizes
compare: Any = intrinsic(_compare)
prefetch, prefetch_far = _prefetching(3), _prefetching(2)  # into the first cache, or the second
copy: Any = intrinsic(_copy)
