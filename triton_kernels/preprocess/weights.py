"""The filter's weights. The kernel works them out, since each frame may have its own box."""

from typing import NamedTuple

import triton
import triton.language as tl

FAR = tl.constexpr(1e9)  # a pixel at which every weight is 0
ROUNDER = tl.constexpr(1.5 * 2**23)  # a float32 this large has no fraction


class AxisFilter(NamedTuple):
    """Where a box's resized pixels lie among a plane's samples, and how far each reaches.

    Pixel i of the result has its centre at `(dividend + i * step) / divisor`. These are integers,
    since float32 is too coarse for the far side of a frame.
    """

    dividend: tl.tensor
    step: tl.tensor
    divisor: tl.tensor
    start: tl.tensor  # the samples of the box
    stop: tl.tensor
    scale: tl.tensor  # samples for each resized pixel
    slope: tl.tensor  # the filter's units for each sample
    radius: tl.tensor  # in samples, at which the weights fall to 0


class BlockTaps(NamedTuple):
    """The samples along one axis that a block draws on. Positions count from `first`."""

    first: tl.tensor
    length: tl.tensor
    centre: tl.tensor  # of the block's first pixel
    filter: AxisFilter


@triton.jit
def make_filter(
    axis: tl.tuple, over: tl.tensor, under: tl.tensor, is_area: tl.tensor, CONFIG: tl.constexpr
) -> AxisFilter:
    """For a plane whose samples lie `over / under` pixels apart."""
    start, length = axis.start.to(tl.int64) * under, axis.length.to(tl.int64) * under
    divisor = 2 * axis.resized * over
    scale = tl.div_rn((2 * length).to(tl.float32), divisor.to(tl.float32))
    width = tl.where(is_area, tl.minimum(scale, 1.0), tl.maximum(scale, 1.0))
    return AxisFilter(
        2 * start * axis.resized + (2 * axis.first + 1) * length,
        2 * length,
        divisor,
        (start // over).to(tl.int32),
        ((start + length + over - 1) // over).to(tl.int32),
        scale,
        1.0 / width,
        tl.where(is_area, (scale + 1) / 2, width * (2 if CONFIG.is_cubic else 1)),
    )


@triton.jit
def find_taps(filter: AxisFilter, axis: tl.tuple, index: tl.tensor, count: tl.tensor) -> BlockTaps:
    """For `count` pixels of the result, from `index` on."""
    place = tl.minimum(
        tl.maximum(index, axis.shown_start - count), axis.shown_stop
    )  # or bars overflow
    dividend, divisor = filter.dividend + place * filter.step, filter.divisor.to(tl.float32)
    whole = (dividend.to(tl.float32) / divisor).to(tl.int32)
    centre = (dividend - whole * filter.divisor).to(tl.float32) / divisor
    first = whole + tl.floor(centre - filter.radius + 0.5).to(tl.int32)
    last = whole + tl.ceil(centre + (count - 1) * filter.scale + filter.radius - 0.5).to(tl.int32)
    first, last = tl.maximum(first, filter.start), tl.minimum(last, filter.stop)
    return BlockTaps(first, tl.maximum(last - first, 0), centre + (whole - first), filter)


@triton.jit
def _if_tap(taps: BlockTaps, pixels: tl.tensor) -> tl.tensor:
    """Moves the pixels that are not taps to where no weight reaches. They are whole floats."""
    # As unsigned integers, floats keep their order, and the negative ones come last.
    limit = taps.length.to(tl.float32).to(tl.uint32, bitcast=True)
    return tl.where(pixels.to(tl.uint32, bitcast=True) < limit, pixels, FAR)


@triton.jit
def weigh(
    filter: AxisFilter, pixels: tl.tensor, centres: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """The weights do not sum to 1, which `normaliser` makes up for."""
    t = tl.abs(tl.fma(pixels, filter.slope, (0.5 - centres) * filter.slope))
    if CONFIG.is_cubic:  # Keys' cubic with a = -0.5
        rest = tl.maximum(2 - t, 0.0)
        weights = tl.where(t < 1, (1.5 * t - 2.5) * t * t + 1, (0.5 * rest - 0.5) * rest * rest)
    else:  # a triangle for "bilinear", and a trapezoid for "area"
        weights = tl.clamp(filter.radius * filter.slope - t, 0.0, 1.0)
    return weights.to(tl.float16 if CONFIG.in_halves else tl.float32)


@triton.jit
def normaliser(taps: BlockTaps, centres: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """One over the sum of each resized pixel's weights, as they were rounded."""
    firsts = tl.floor(centres - taps.filter.radius)[:, None] + tl.arange(0, 8)[None, :]
    totals = tl.zeros(firsts.shape, tl.float32)
    for offset in range(0, (2 * taps.filter.radius).to(tl.int32) + 2, 8):
        weights = weigh(taps.filter, _if_tap(taps, firsts + offset), centres[:, None], CONFIG)
        totals += weights.to(tl.float32)
    return 1.0 / tl.sum(totals, 1)


@triton.jit
def column_weights(
    taps: BlockTaps,
    elements: tl.tensor,
    centres: tl.tensor,
    origins: tl.tensor,
    FORMAT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """`(elements, outputs)`. An output weighs one element of each pixel, from its origin on."""
    pixels = elements.to(tl.float32)[:, None] - origins.to(tl.float32)[None, :]
    if FORMAT.pixel > 1:
        nearest = tl.fma(pixels, 1 / FORMAT.pixel, ROUNDER) - ROUNDER
        pixels = tl.where(nearest * FORMAT.pixel == pixels, nearest, FAR)
    return weigh(taps.filter, _if_tap(taps, pixels), centres[None, :], CONFIG)
