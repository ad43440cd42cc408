"""Reads and writes at raw addresses, which need not be aligned.

Addresses are plain integers, so a kernel's type does not depend on its tensors' dimensions.
Every index counts elements of the dtype that is read or written.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from .vectors import Emit, Emitter, Number, VectorType, primitive


def _pointer(e: Emitter, dtype: Number, target: Any) -> Any:
    """The place named by a primitive's first two arguments, an address and an index."""
    base = e.builder.inttoptr(e.argument(0, types.intp), e.llvm(dtype).as_pointer())
    place = e.builder.gep(base, [e.argument(1, types.intp)])
    return e.builder.bitcast(place, e.llvm(target).as_pointer())


@primitive
def address_of(array: Any) -> tuple[Any, Emit]:
    def emit(e: Emitter) -> Any:
        fields = e.context.make_array(array)(e.context, e.builder, e.values[0])
        return e.builder.ptrtoint(fields.data, e.llvm(types.int64))

    return types.int64, emit


@primitive
def read(address: Any, index: Any, dtype: Any) -> tuple[Any, Emit]:
    """One scalar."""
    number = dtype.instance_type
    return number, lambda e: e.builder.load(_pointer(e, number, number), align=1)


@primitive
def write(address: Any, index: Any, dtype: Any, value: Any) -> tuple[Any, Emit]:
    """One scalar, converted to `dtype`."""
    number = dtype.instance_type
    return types.none, lambda e: e.builder.store(
        e.argument(3, number), _pointer(e, number, number), align=1
    )


@primitive
def load(address: Any, index: Any, dtype: Any, lanes: Any) -> tuple[Any, Emit]:
    vector = VectorType(dtype.instance_type, lanes.literal_value)
    return vector, lambda e: e.builder.load(_pointer(e, vector.dtype, vector), align=1)


@primitive
def store(address: Any, index: Any, vector: VectorType) -> tuple[Any, Emit]:
    return types.none, lambda e: e.builder.store(
        e.values[2], _pointer(e, vector.dtype, vector), align=1
    )


@primitive
def prefetch(address: Any, index: Any, dtype: Any) -> tuple[Any, Emit]:
    """Start to bring a cache line in. An address outside the tensor does no harm."""

    def emit(e: Emitter) -> None:
        place = _pointer(e, dtype.instance_type, types.uint8)
        reading, locality, data = (cgutils.int32_t(flag) for flag in (0, 3, 1))
        signature = ir.FunctionType(ir.VoidType(), [place.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(e.builder.module, signature, "llvm.prefetch.p0")
        e.builder.call(function, [place, reading, locality, data])

    return types.none, emit
