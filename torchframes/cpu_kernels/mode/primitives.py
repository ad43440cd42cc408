"""Bit tricks and block moves for the mode filter."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from ..common.vectors import Emit, Emitter, VectorType, primitive


@primitive
def lane_bits(condition: VectorType) -> tuple[Any, Emit]:
    """An integer whose bit i is lane i, of at most 64."""

    def emit(e: Emitter) -> Any:
        bits = e.builder.bitcast(e.values[0], ir.IntType(condition.lanes))
        return e.builder.zext(bits, e.llvm(types.int64))

    return types.int64, emit


@primitive
def lowest_bit(bits: Any) -> tuple[Any, Emit]:
    """The position of the lowest bit that is set. There must be one."""
    return types.int64, lambda e: e.builder.cttz(e.argument(0, types.int64), cgutils.true_bit)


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
