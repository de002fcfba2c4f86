"""A vector of 64 values, one per unit, for use inside numba kernels.

The kernels loop over rows and handle 64 units at each step. LLVM's vectoriser does not find
that form reliably, above all for bytes, so these intrinsics state it. They emit portable LLVM
vectors, which compile to AVX-512, AVX2, SSE or NEON as the processor allows.

`load` and `store` always touch 64 elements and check no bounds: arrays need that much slack.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 64
# Untyped, since numba passes an intrinsic's first argument and its callers do not.
intrinsic: Any = numba.extending.intrinsic
_I32 = ir.IntType(32)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile without the GIL, and cache on disk wherever a folder is writable."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:
        return numba.njit(function, **options)


def inlined(function: Callable[..., Any]) -> Any:
    """A part of a kernel. On its own, it would be compiled once more for each caller above it."""
    return numba.njit(function, inline="always")


class Lanes(types.Type):
    """The numba type of 64 floats, counts, bytes or flags."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, LANES))


_FLAGS = Lanes(types.boolean)
_BYTES = Lanes(types.uint8)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(array.data, [context.cast(builder, args[1], signature.args[1], types.intp)])


@intrinsic
def load(_typing: Any, array: Any, start: Any) -> Any:
    """The 64 elements from `start` on, of a contiguous array."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        address = builder.bitcast(_address(context, builder, signature, args), vector.as_pointer())
        return builder.load(address, align=1, typ=vector)

    return Lanes(array.dtype)(array, start), build


@intrinsic
def store(_typing: Any, array: Any, start: Any, values: Any) -> Any:
    """Write 64 elements from `start` on."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args)
        builder.store(args[2], builder.bitcast(address, args[2].type.as_pointer()), align=1)

    return (types.void(array, start, values), build) if array.dtype == values.dtype else None


@intrinsic
def stream(_typing: Any, array: Any, start: Any, values: Any) -> Any:
    """Store past the cache, without reading what is overwritten. `start` begins a cache line."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args)
        written = builder.store(args[2], builder.bitcast(address, args[2].type.as_pointer()), 64)
        written.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return (types.void(array, start, values), build) if array.dtype == values.dtype else None


@intrinsic
def prefetch(_typing: Any, array: Any, index: Any) -> Any:
    """Ask for the cache line of an element that will be needed soon. It cannot fault."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        call = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(call, [address, _I32(0), _I32(2), _I32(1)])

    return types.void(array, index), build


@intrinsic
def filled(_typing: Any, like: Any, value: Any) -> Any:
    """`value` in every lane, in the element type of the array or lanes `like`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        blank = context.get_value_type(signature.return_type)(ir.Undefined)
        scalar = context.cast(builder, args[1], value, like.dtype)
        first = builder.insert_element(blank, scalar, _I32(0))
        return builder.shuffle_vector(first, blank, ir.VectorType(_I32, LANES)(None))

    return Lanes(like.dtype)(like, value), build


@intrinsic
def where(_typing: Any, flags: Any, chosen: Any, other: Any) -> Any:
    """Per lane, `chosen` where the flag is set, else `other`."""
    return chosen(flags, chosen, other), lambda _context, builder, _sig, args: builder.select(*args)


@intrinsic
def lesser(_typing: Any, left: Any, right: Any) -> Any:
    """Per lane, the smaller value; `right` where either is NaN."""
    return left(left, right), _keep_if("<", left)


@intrinsic
def greater(_typing: Any, left: Any, right: Any) -> Any:
    """Per lane, the larger value; `right` where either is NaN."""
    return left(left, right), _keep_if(">", left)


@intrinsic
def converted(_typing: Any, values: Any, like: Any) -> Any:
    """Floats in the precision of the array `like`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cast = builder.fpext if like.dtype.bitwidth > values.dtype.bitwidth else builder.fptrunc
        return cast(args[0], context.get_value_type(signature.return_type))

    return Lanes(like.dtype)(values, like), build


@intrinsic
def as_bytes(_typing: Any, values: Any) -> Any:
    """Flags as 0 or 1, or floats in [0, 256) rounded down."""

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        result = context.get_value_type(_BYTES)
        if values == _FLAGS:
            return builder.zext(args[0], result)
        return builder.trunc(builder.fptosi(args[0], ir.VectorType(_I32, LANES)), result)

    return _BYTES(values), build


@intrinsic
def as_counts(_typing: Any, values: Any) -> Any:
    """Bytes as 32-bit integers."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.zext(args[0], ir.VectorType(_I32, LANES))

    return Lanes(types.int32)(_BYTES), build


@intrinsic
def as_bits(_typing: Any, flags: Any) -> Any:
    """The flags as one integer, lane 0 in the lowest bit."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.IntType(LANES))

    return types.int64(flags), build


@intrinsic
def as_flags(_typing: Any, bits: Any) -> Any:
    """The opposite of `as_bits`."""

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(_FLAGS))

    return _FLAGS(types.int64), build


@intrinsic
def lowest_bit(_typing: Any, bits: Any) -> Any:
    """The index of the lowest bit that is set."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), build


def _compare(builder: Any, symbol: str, lanes: Lanes, args: Any) -> Any:
    compare = builder.fcmp_ordered if lanes.dtype in types.real_domain else builder.icmp_unsigned
    return compare(symbol, *args)


def _keep_if(symbol: str, lanes: Lanes) -> Any:
    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.select(_compare(builder, symbol, lanes, args), *args)

    return build


def _define(operation: Any, symbol: str, compares: bool) -> None:
    @type_callable(operation)
    def _type(_context: Any) -> Any:
        def result(left: Any, right: Any) -> Any:
            if isinstance(left, Lanes) and left == right:
                return _FLAGS if compares else left
            return None

        return result

    @lower_builtin(operation, Lanes, Lanes)
    def _build(_context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = signature.args[0]
        if compares:
            return _compare(builder, symbol, lanes, args)
        return getattr(builder, f"f{symbol}" if lanes.dtype in types.real_domain else symbol)(*args)


for _name in ("add", "sub", "mul", "and_"):
    _define(getattr(operator, _name), _name, compares=False)
_define(operator.truediv, "div", compares=False)
for _name, _symbol in {"lt": "<", "le": "<=", "eq": "==", "gt": ">"}.items():
    _define(getattr(operator, _name), _symbol, compares=True)
