"""Reads and writes at raw addresses, which need not be aligned.

Addresses are plain integers, so a kernel's type does not depend on its tensors' dimensions.
Every index counts elements of the dtype that is read or written.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.misc import CPointer

from .vectors import Emit, Emitter, Number, VectorType, primitive


def _pointer(e: Emitter, dtype: Number, target: Any) -> Any:
    """A pointer to the element that a primitive's first two arguments name: address and index."""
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
def pointer(address: Any, dtype: Any) -> tuple[Any, Emit]:
    """A C pointer, to index like an array. Unlike the other functions, it needs alignment."""
    result = CPointer(dtype.instance_type)
    return result, lambda e: e.builder.inttoptr(e.argument(0, types.intp), e.llvm(result))


@primitive
def with_item(addresses: Any, index: Any, address: Any) -> tuple[Any, Emit]:
    """A tuple of addresses, with one replaced."""

    def emit(e: Emitter) -> Any:
        builder, items = e.builder, e.values[0]
        wanted, new = e.argument(1, types.intp), e.argument(2, addresses.dtype)
        for i in range(len(addresses)):
            chosen = builder.icmp_signed("==", wanted, wanted.type(i))
            item = builder.select(chosen, new, builder.extract_value(items, i))
            items = builder.insert_value(items, item, i)
        return items

    return addresses, emit


@primitive
def read(address: Any, index: Any, dtype: Any) -> tuple[Any, Emit]:
    """One scalar."""
    number = dtype.instance_type
    return number, lambda e: e.builder.load(_pointer(e, number, number), align=1)


@primitive
def read_int(address: Any, index: Any, dtype: Any) -> tuple[Any, Emit]:
    """One scalar as int64, because Numba turns a mix of unsigned and signed into a float."""
    number = dtype.instance_type

    def emit(e: Emitter) -> Any:
        value = e.builder.load(_pointer(e, number, number), align=1)
        return e.context.cast(e.builder, value, number, types.int64)

    return types.int64, emit


@primitive
def write(address: Any, index: Any, dtype: Any, value: Any) -> tuple[Any, Emit]:
    """One scalar, converted to `dtype`."""
    number = dtype.instance_type
    return types.none, lambda e: e.builder.store(
        e.argument(3, number), _pointer(e, number, number), align=1
    )


@primitive
def add_atomically(address: Any, index: Any, value: Any) -> tuple[Any, Emit]:
    """Add to an aligned int64 that other threads may add to at the same time."""
    return types.none, lambda e: e.builder.atomic_rmw(
        "add", _pointer(e, types.int64, types.int64), e.argument(2, types.int64), "monotonic"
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
def store_after(address: Any, index: Any, vector: VectorType, skipped: Any) -> tuple[Any, Emit]:
    """Like `store`, but the first `skipped` lanes are written back as they were."""

    def emit(e: Emitter) -> None:
        builder, place = e.builder, _pointer(e, vector.dtype, vector)
        none = builder.icmp_signed("==", e.argument(3, types.int32), cgutils.int32_t(0))
        with builder.if_else(none, likely=True) as (whole, partial):
            with whole:
                builder.store(e.values[2], place, align=1)
            with partial:
                numbers = VectorType(types.int8, vector.lanes)
                lanes = e.llvm(numbers)(list(range(vector.lanes)))
                kept = builder.icmp_signed("<", lanes, e.argument(3, numbers))
                mixed = builder.select(kept, builder.load(place, align=1), e.values[2])
                builder.store(mixed, place, align=1)

    return types.none, emit


@primitive
def load_every(address: Any, index: Any, dtype: Any, lanes: Any, step: Any) -> tuple[Any, Emit]:
    """Elements `step` apart. It also reads the gap after the last one."""
    vector = VectorType(dtype.instance_type, lanes.literal_value)
    span = VectorType(vector.dtype, vector.lanes * step.literal_value)
    wanted = list(range(0, span.lanes, step.literal_value))
    return vector, lambda e: e.shuffle(
        e.builder.load(_pointer(e, vector.dtype, span), align=1), wanted
    )


@primitive
def take(address: Any, index: Any, dtype: Any, offsets: VectorType, apart: Any) -> tuple[Any, Emit]:
    """Gather the elements at `index + offsets` if `apart`, and otherwise do a plain `load`."""
    vector = VectorType(dtype.instance_type, offsets.lanes)

    def emit(e: Emitter) -> Any:
        builder, first = e.builder, _pointer(e, vector.dtype, vector.dtype)
        result = cgutils.alloca_once(builder, e.llvm(vector))
        with builder.if_else(e.argument(4, types.boolean)) as (scattered, adjacent):
            with scattered:
                value = e.llvm(vector)(None)
                for lane in map(cgutils.int32_t, range(vector.lanes)):
                    place = builder.gep(first, [builder.extract_element(e.values[3], lane)])
                    value = builder.insert_element(value, builder.load(place, align=1), lane)
                builder.store(value, result)
            with adjacent:
                builder.store(builder.load(_pointer(e, vector.dtype, vector), align=1), result)
        return builder.load(result)

    return vector, emit


@primitive
def store_every(address: Any, index: Any, vector: VectorType, step: Any) -> tuple[Any, Emit]:
    """Like `store`, to elements `step` apart. What lies between them is not touched."""

    def emit(e: Emitter) -> None:
        builder, first = e.builder, _pointer(e, vector.dtype, vector.dtype)
        gap = e.argument(3, types.intp)
        with builder.if_else(builder.icmp_signed("==", gap, gap.type(1))) as (adjacent, scattered):
            with adjacent:
                builder.store(e.values[2], _pointer(e, vector.dtype, vector), align=1)
            with scattered:
                for lane in map(gap.type, range(vector.lanes)):
                    place = builder.gep(first, [builder.mul(gap, lane)])
                    builder.store(builder.extract_element(e.values[2], lane), place, align=1)

    return types.none, emit


@primitive
def transpose(
    source: Any, index: Any, pitch: Any, target: Any, target_pitch: Any, dtype: Any, side: Any
) -> tuple[Any, Emit]:
    """Copy a square, whose side is a power of two, so that its rows become columns."""
    row = VectorType(dtype.instance_type, side.literal_value)
    half = row.lanes // 2

    def emit(e: Emitter) -> None:
        builder = e.builder

        def rows_from(corner: Any, step: Any) -> list[Any]:
            places = (
                builder.gep(corner, [builder.mul(step, step.type(i))]) for i in range(2 * half)
            )
            return [builder.bitcast(place, e.llvm(row).as_pointer()) for place in places]

        corner = _pointer(e, row.dtype, row.dtype)
        rows = [builder.load(at, align=1) for at in rows_from(corner, e.argument(2, types.intp))]
        zipped = [lane + other for lane in range(row.lanes) for other in (0, row.lanes)]
        order = ir.VectorType(cgutils.int32_t, row.lanes)
        for _ in range(half.bit_length()):
            rows = [
                builder.shuffle_vector(upper, lower, order(lanes))
                for upper, lower in zip(rows[:half], rows[half:], strict=True)
                for lanes in (zipped[: row.lanes], zipped[row.lanes :])
            ]
        corner = builder.inttoptr(e.argument(3, types.intp), corner.type)
        for value, at in zip(rows, rows_from(corner, e.argument(4, types.intp)), strict=True):
            builder.store(value, at, align=1)

    return types.none, emit


@primitive
def prefetch(address: Any, index: Any, dtype: Any) -> tuple[Any, Emit]:
    """Ask the CPU to start loading a cache line. An address outside the tensor does no harm."""

    def emit(e: Emitter) -> None:
        place = _pointer(e, dtype.instance_type, types.uint8)
        reading, locality, data = (cgutils.int32_t(flag) for flag in (0, 3, 1))
        signature = ir.FunctionType(ir.VoidType(), [place.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(e.builder.module, signature, "llvm.prefetch.p0")
        e.builder.call(function, [place, reading, locality, data])

    return types.none, emit


@primitive
def call(address: Any, *arguments: Any) -> tuple[Any, Emit]:
    """Run a `Callback`. Nothing checks that the arguments have the types it was compiled for."""

    def emit(e: Emitter) -> None:
        values = [cgutils.voidptr_t(None), *e.values[1:]]  # constants have no value at run time
        signature = ir.FunctionType(cgutils.voidptr_t, [value.type for value in values])
        e.builder.call(e.builder.inttoptr(e.values[0], signature.as_pointer()), values)

    return types.none, emit


def _bytes_at(e: Emitter, index: int) -> Any:
    return e.builder.inttoptr(e.argument(index, types.intp), cgutils.voidptr_t)


@primitive
def copy_bytes(target: Any, source: Any, count: Any) -> tuple[Any, Emit]:
    return types.none, lambda e: cgutils.raw_memcpy(
        e.builder, _bytes_at(e, 0), _bytes_at(e, 1), e.argument(2, types.intp), 1
    )


@primitive
def fill_bytes(target: Any, value: Any, count: Any) -> tuple[Any, Emit]:
    return types.none, lambda e: cgutils.memset(
        e.builder, _bytes_at(e, 0), e.argument(2, types.intp), e.argument(1, types.uint8)
    )
