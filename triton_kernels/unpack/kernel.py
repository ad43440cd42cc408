"""The kernel of `unpack`, and its plan. A thread makes eight pixels, which is one wide store."""

import torch
import triton
import triton.language as tl

from torchframes.core.layout import WARP, TensorSpec, ceil_div, dims_of, merge_dims
from torchframes.core.packings import PACKINGS, Packing

from ..common import packed
from ..common.batches import Run
from ..common.launch import (
    align_down,
    await_earlier_kernels,
    describe_device,
    kernel,
    whole_vectors,
)
from ..common.planes import PlaneLaunch, own_block, plane_start
from ..common.sorting import joined

PIXELS = tl.constexpr(8)
THREADS = tl.constexpr(128)
UNROLL = 2


@triton.constexpr_function
def _field(name: str, pixel: int, field: int, part: int) -> int:
    """The start, length or shift of a `BitField`, for one of a thread's pixels."""
    packing = PACKINGS[name]
    group, own = divmod(pixel, len(packing.pixels))
    return packing.pixels[own][field][part] + (8 * group * packing.group_bytes if part == 0 else 0)


@triton.jit
def _load_words(
    places: tl.tensor, stride: tl.tensor, size: tl.tensor, BYTES: tl.constexpr, WORDS: tl.constexpr
) -> tl.tuple:
    """The first `size` of each lane's bytes, as three words. WORDS allows whole aligned loads."""
    words = ()
    if WORDS:
        address = places.to(tl.int64)
        lead, first = address.to(tl.int32) & 3, (address & -4).to(tl.pointer_type(tl.int32))
        reach = tl.where(size > 0, lead + size, 0)
        loaded = [tl.load(first + i, reach > 4 * i, other=0) for i in (0, 1, 2, 3)]
        for i in tl.static_range(3):
            words += (packed.join(loaded[i], loaded[i + 1], lead),)
    else:
        for start in tl.static_range(0, BYTES, 4):
            word = tl.zeros_like(size)
            for i in tl.static_range(start, min(start + 4, BYTES)):
                word |= tl.load(places + i * stride, i < size, other=0).to(tl.int32) << i % 4 * 8
            words += (word,)
    return words


@triton.jit
def _pixel(words: tl.tuple, NAME: tl.constexpr, PIXEL: tl.constexpr) -> tl.tensor:
    value = tl.zeros_like(words[0])
    for field in tl.static_range(2):
        bits = words[_field(NAME, PIXEL, field, 0) // 32] >> _field(NAME, PIXEL, field, 0) % 32
        value |= (bits & (1 << _field(NAME, PIXEL, field, 1)) - 1) << _field(NAME, PIXEL, field, 2)
    return value.to(tl.uint16)


@kernel
def unpack_rows(
    frames: tl.tensor,
    out: tl.tensor,
    frames_offset: tl.int64,
    out_offset: tl.int64,
    frames_outer: tl.int64,
    frames_inner: tl.int64,
    out_outer: tl.int64,
    out_inner: tl.int64,
    blocks: tl.int32,
    inners: tl.int32,
    stride: tl.int64,
    width: tl.int64,
    NAME: tl.constexpr,
    DEPTH: tl.constexpr,
    WORDS: tl.constexpr,
    ALIGNED: tl.constexpr,
    UNROLL: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Eight pixels take DEPTH bytes. With ALIGNED, every row of the result is whole vectors."""
    block, row = own_block(blocks, inners)
    source = frames + plane_start(row, frames_offset, frames_outer, frames_inner)
    base, origin = align_down(out, tl.uint16)
    target = origin + plane_start(row, out_offset, out_outer, out_inner)
    first = block.to(tl.int64) * (UNROLL * THREADS) + tl.arange(0, THREADS)

    await_earlier_kernels(ARCH)
    loaded, sizes = (), ()
    for i in tl.static_range(UNROLL):
        index = first + i * THREADS
        size = tl.minimum(width - index * PIXELS, PIXELS).to(tl.int32)
        places = source + index * DEPTH * (1 if WORDS else stride)
        loaded += (_load_words(places, stride, size * DEPTH // 8, DEPTH, WORDS),)
        sizes += (size,)
    for i in tl.static_range(UNROLL):
        pixels = ()
        for pixel in tl.static_range(PIXELS):
            pixels += (_pixel(loaded[i], NAME, pixel),)
        start, column = target + (first + i * THREADS) * PIXELS, tl.arange(0, PIXELS)[None, :]
        if ALIGNED:
            places = (base + whole_vectors(start, PIXELS))[:, None] + column
            tl.store(places, joined(pixels), sizes[i][:, None] > 0)
        else:
            tl.store((base + start)[:, None] + column, joined(pixels), column < sizes[i][:, None])


def plan_unpack(frames: TensorSpec, packing: Packing) -> Run:
    """`run(out, frames)`."""
    *batch, size = frames.shape
    stride, width = frames.strides[-1], size * 8 // packing.bit_depth
    out = frames.new_empty((*batch, width), torch.uint16)
    rows = list(merge_dims(dims_of(batch, frames.strides[:-1], None, out.strides[:-1])))
    if rows and rows[-1].frames == size * stride and rows[-1].out == width:  # no gaps between rows
        width *= rows.pop().size
    arguments = dict(
        stride=stride,
        width=width,
        NAME=next(name for name in PACKINGS if PACKINGS[name] == packing),
        DEPTH=packing.bit_depth,
        WORDS=stride == 1 and not frames.ragged,
        ALIGNED=width % PIXELS.value == 0,
        UNROLL=UNROLL,
        ARCH=describe_device(frames.device).arch,
    )
    blocks = ceil_div(width, UNROLL * THREADS.value * PIXELS.value)
    launch = PlaneLaunch(unpack_rows, rows, blocks, arguments, THREADS.value // WARP)
    return lambda out, frames: launch.run(frames, out)
