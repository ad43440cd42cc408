"""The kernels of `tile_histograms`, and their plan.

`prepare` zeroes the counts and works out the edges. Then a program counts one subtile in shared
memory and adds its counters to the result. Small tiles, and GPUs without PTX, add each pixel to the
result instead. Integer sums do not depend on their order, so either way the counts repeat.
"""

import functools

import torch
import triton.language as tl
from torch import Tensor

from torchframes.core.bins import Bins
from torchframes.core.layout import WARP, TensorSpec, Tiling, ceil_div, sums_exactly

from ..common import units
from ..common.arrangement import arrange
from ..common.batches import FiveDims, Run, plan_in_slices
from ..common.launch import (
    Launch,
    await_earlier_kernels,
    describe_device,
    float_bits,
    from_bits,
    kernel,
)
from . import binning, counters
from .binning import BinRule
from .shared_histograms import count_in_shared_memory
from .unit_tiles import MOST_TILES, UnitGeometry, UnitMenu, own_subtile, plan_units, result_spec

SHARED_MENU = UnitMenu(threads=256, lanes=(256,), heights=(4, 1, 2), fewest_pixels=2**15)
DIRECT_MENU = UnitMenu(threads=128, lanes=(1, 8, 32), heights=(4,), fewest_pixels=2**8)
REGISTERS = 64
SMALLEST_SHARED_TILE = 512  # pixels
PIXELS_PER_COUNTER = 4  # at least, since each counter has to be cleared and read
MOST_PASSES = 16  # over the frames, each for as many bins as there are counters
BLOCK = tl.constexpr(1024)


@kernel
def prepare(
    out: tl.tensor,
    edges: tl.tensor,
    size: tl.int64,
    number: tl.int32,
    low: tl.int64,
    high: tl.int64,
    width: tl.int64,
    INTEGERS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """With INTEGERS, edges are rounded up, so that float32 orders them among 16-bit values."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    await_earlier_kernels(ARCH)
    tl.store(out + index, 0, index < size)
    if tl.program_id(0) <= number // BLOCK:
        edge = index.to(tl.float64) * from_bits(width) + from_bits(low)
        edge = tl.where(index == number, from_bits(high), edge)
        if INTEGERS:
            edge = tl.maximum(tl.ceil(edge), -(2.0**20))  # the first must stay finite
        tl.store(edges + index, edge, index <= number)


@kernel
def count_directly(
    frames: tl.tensor,
    mask: tl.tensor,
    edges: tl.tensor,
    out: tl.tensor,
    geometry: UnitGeometry,
    frame_strides: FiveDims,
    mask_strides: FiveDims,
    rule: BinRule,
    BOOLS: tl.constexpr,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    subtile = own_subtile(geometry, CONFIG)
    pixels = units.source(frames, subtile.frame, frame_strides)
    flags = units.source(mask if CONFIG.masked else frames, subtile.frame, mask_strides)
    counts = (out + subtile.out)[:, None]

    await_earlier_kernels(ARCH)
    for step in range(geometry.steps):
        rows, uses, _ = units.read(pixels, flags, subtile.area, step, subtile.lane, BOOLS, CONFIG)
        for i in tl.static_range(CONFIG.height):
            index = binning.find_bins(rows[i], uses[i], True, edges, rule, ARCH)
            tl.atomic_add(counts + index, 1, index >= 0, sem="relaxed")


def has_shared_counters(arch: int) -> bool:
    return arch > 0


def _plan_counting(
    tilings: tuple[Tiling, Tiling],
    bins: Bins,
    frames: TensorSpec,
    mask: TensorSpec | None,
    edges: TensorSpec,
    out: TensorSpec,
) -> Run:
    layout = arrange(frames, mask, None, out.strides[:-1])
    if layout is None or out.numel() // bins.number > MOST_TILES:
        plan_slice = functools.partial(_plan_counting, tilings, bins)
        return plan_in_slices(plan_slice, (frames, mask, edges, out), layout is None)
    device, words = describe_device(frames.device), counters.WORDS.value
    slots = 256 if frames.itemsize == 1 else bins.number
    pixels = tilings[0].largest * tilings[1].largest
    arguments = dict(
        frame_strides=layout.frames,
        mask_strides=layout.mask,
        rule=binning.describe_bins(bins, frames.dtype, device.arch),
        BOOLS=frames.dtype is torch.bool,
        ARCH=device.arch,
    )
    is_worthwhile = pixels >= max(SMALLEST_SHARED_TILE, slots // 4) and slots <= MOST_PASSES * words
    if not (is_worthwhile and has_shared_counters(device.arch)):
        narrow = layout._replace(vector=1, paired=False)
        plan = plan_units(narrow, tilings, DIRECT_MENU, device, mask is not None)
        arguments |= dict(geometry=plan.geometry, CONFIG=plan.config)
        direct = Launch(count_directly, plan.programs, arguments, plan.config.threads // WARP)
        return lambda *tensors: direct.run(tensors)

    fewest = max(SHARED_MENU.fewest_pixels, PIXELS_PER_COUNTER * min(slots, words))
    menu = SHARED_MENU._replace(fewest_pixels=fewest)
    plan = plan_units(layout, tilings, menu, device, mask is not None, frames.itemsize == 1)
    room = min(words, pixels // plan.parts // PIXELS_PER_COUNTER) // slots
    copies = 1 << (min(WARP, max(room, 1)).bit_length() - 1)
    arguments |= dict(first_bin=0, geometry=plan.geometry, copies=copies, CONFIG=plan.config)
    warps = plan.config.threads // WARP
    launch = Launch(count_in_shared_memory, plan.programs, arguments, warps, REGISTERS)

    def run(*tensors: Tensor) -> None:
        for first_bin in range(0, slots, words):
            launch.run(tensors, (first_bin,))

    return run


def plan_tile_histograms(
    frames: TensorSpec, mask: TensorSpec | None, tilings: tuple[Tiling, Tiling], bins: Bins
) -> Run:
    """`run(out, frames, mask)`."""
    out = frames.new_empty((*result_spec(frames, tilings).shape, bins.number), torch.int64)
    batch, dtype = frames.shape[:-2], binning.edge_dtype(frames.dtype)
    edges = TensorSpec((*batch, bins.number + 1), (*[0] * len(batch), 1), dtype, frames.device)
    count = _plan_counting(tilings, bins, frames, mask, edges, out)
    arguments = dict(
        size=out.numel(),
        number=bins.number,
        low=float_bits(bins.low),
        high=float_bits(bins.high),
        width=float_bits(bins.width),
        INTEGERS=sums_exactly(frames.dtype),
        ARCH=describe_device(frames.device).arch,
    )
    # NumPy rounds an edge's product and its sum one after the other.
    first = Launch(prepare, ceil_div(out.numel() + 1, BLOCK.value), arguments, 4, fuses=False)

    def run(out: Tensor, frames: Tensor, mask: Tensor | None) -> None:
        edges = out.new_empty(bins.number + 1, dtype=dtype)
        first.run((out, edges))
        count(frames, mask, edges, out)

    return run
