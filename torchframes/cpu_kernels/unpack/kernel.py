"""Unpacks rows of bytes. Each pixel has bits in two bytes, which two shuffles bring to its lane."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.core import types
from numpy.typing import NDArray
from torch import Tensor

from ...core.layout import UNIT, Dim, TensorSpec, dims_of, merge_dims
from ...core.packings import Packing
from ..common.batches import batch_table, frame_offsets
from ..common.compiler import Constants, Kernel
from ..common.pointers import load, store, take
from ..common.threads import run_shared
from ..common.vectors import Emit, Emitter, VectorType, convert, lane_numbers, primitive

VECTOR_PIXELS = 8
LOADED_BYTES = 16  # for those pixels, which need only 10 or 12


@dataclass(frozen=True)
class UnpackConfig(Constants):
    packing: Packing
    group_bytes: int
    group_pixels: int


@primitive
def _unpacked(constants: Any, packed: VectorType, count: Any) -> tuple[Any, Emit]:
    """The first `count` pixels in a vector of bytes."""
    config, result = constants.value, VectorType(types.uint16, count.literal_value)
    places = [divmod(lane, config.group_pixels) for lane in range(result.lanes)]

    def part(e: Emitter, which: int) -> Any:
        builder, each = e.builder, e.llvm(result)
        fields = [config.packing.pixels[pixel][which] for _, pixel in places]
        firsts = [group * config.group_bytes for group, _ in places]
        wanted = [first + field.start // 8 for first, field in zip(firsts, fields, strict=True)]
        bits = e.convert(e.shuffle(e.values[1], wanted), types.uint8, types.uint16)
        bits = builder.lshr(bits, each([field.start % 8 for field in fields]))
        bits = builder.and_(bits, each([2**field.length - 1 for field in fields]))
        return builder.shl(bits, each([field.shift for field in fields]))

    return result, lambda e: e.builder.or_(part(e, 0), part(e, 1))


@Kernel
def _unpack(
    config: UnpackConfig,
    rows: NDArray[np.int64],
    groups: Dim,
    byte_stride: int,
    frames: int,
    out: int,
    start: int,
    stop: int,
) -> None:
    """Unpack the groups from `start` to `stop`, counted through all rows."""
    size, pixels = config.group_bytes, config.group_pixels
    is_dense = byte_stride == 1 and groups.frames == size and groups.out == pixels
    offsets = convert(lane_numbers(config.group_bytes, 1), types.int64) * byte_stride
    for row in range(start // groups.size, (stop - 1) // groups.size + 1):
        source, _, target = frame_offsets(rows, row)
        group = max(start - row * groups.size, 0)
        end = min(stop - row * groups.size, groups.size)
        while is_dense and group * size + LOADED_BYTES <= end * size:
            packed = load(frames, source + group * size, types.uint8, LOADED_BYTES)
            store(out, target + group * pixels, _unpacked(config, packed, VECTOR_PIXELS))
            group += VECTOR_PIXELS // pixels
        while group < end:
            first = source + group * groups.frames
            few = take(frames, first, types.uint8, offsets, True)
            store(out, target + group * groups.out, _unpacked(config, few, config.group_pixels))
            group += 1


def plan_unpack(frames: TensorSpec, packing: Packing) -> Callable[[Tensor, Tensor], None]:
    """`run(out, frames)` fills the contiguous `out`."""
    size, pixels = packing.group_bytes, len(packing.pixels)
    kernel = _unpack.bind(UnpackConfig(packing, size, pixels))
    shape, byte_stride = (*frames.shape[:-1], frames.shape[-1] // size), frames.strides[-1]
    out_strides = frames.new_empty((*shape, pixels), frames.dtype).strides[:-1]
    dims = dims_of(shape, (*frames.strides[:-1], byte_stride * size), None, out_strides)
    *rows, groups = merge_dims(dims) or [UNIT]
    table, count = batch_table(rows), frames.numel() // size

    def run(out: Tensor, frames: Tensor) -> None:
        def work(start: int, stop: int) -> None:
            kernel(table, groups, byte_stride, frames.data_ptr(), out.data_ptr(), start, stop)

        run_shared(work, count, 2 * count * pixels)

    return run
