"""The filter's weights along one axis. They are worked out in the kernel, since each frame may have
its own box."""

from typing import NamedTuple

import triton
import triton.language as tl

FAR = tl.constexpr(1e9)  # a pixel at which every weight is 0
ROUNDER = tl.constexpr(1.5 * 2**23)  # a float32 this large has no fraction


class Taps(NamedTuple):
    """The pixels along one axis that a block draws on. Positions count from `first`."""

    first: tl.tensor
    count: tl.tensor  # type: ignore[assignment]
    centre: tl.tensor  # of the block's first resized pixel
    scale: tl.tensor  # pixels for each resized pixel
    slope: tl.tensor  # the filter's units for each pixel
    radius: tl.tensor  # in pixels, at which the weights fall to 0


@triton.jit
def find_taps(
    axis: tl.tuple,
    index: tl.tensor,
    count: tl.tensor,
    over: tl.tensor,
    under: tl.tensor,
    CONFIG: tl.constexpr,
) -> Taps:
    """For `count` pixels of the result from `index` on. Samples lie `over / under` pixels apart."""
    start, length, resized = axis.start.to(tl.int64), axis.length.to(tl.int64), axis.resized
    place = tl.minimum(tl.maximum(axis.first + index, -count), resized)  # bars could overflow
    # The centre is a fraction of integers, since float32 is too coarse for a frame's far side.
    divisor = 2 * resized * over
    dividend = (2 * start * resized + (2 * place + 1) * length) * under
    whole = (dividend.to(tl.float32) / divisor.to(tl.float32)).to(tl.int32)
    centre = (dividend - whole * divisor).to(tl.float32) / divisor.to(tl.float32)
    scale = tl.div_rn((2 * length * under).to(tl.float32), divisor.to(tl.float32))
    width = tl.where(axis.is_area, tl.minimum(scale, 1.0), tl.maximum(scale, 1.0))
    radius = tl.where(axis.is_area, (scale + 1) / 2, width * (2 if CONFIG.is_cubic else 1))
    first = whole + tl.floor(centre - radius + 0.5).to(tl.int32)
    last = whole + tl.ceil(centre + (count - 1) * scale + radius - 0.5).to(tl.int32)
    first = tl.maximum(first, (start * under // over).to(tl.int32))
    last = tl.minimum(last, (((start + length) * under + over - 1) // over).to(tl.int32))
    return Taps(
        first, tl.maximum(last - first, 0), centre + (whole - first), scale, 1.0 / width, radius
    )


@triton.jit
def if_tap(taps: Taps, pixels: tl.tensor) -> tl.tensor:
    """Moves the pixels that are not taps to where no weight reaches. They are whole floats."""
    # As unsigned integers, floats keep their order, and the negative ones come last.
    limit = taps.count.to(tl.float32).to(tl.uint32, bitcast=True)
    return tl.where(pixels.to(tl.uint32, bitcast=True) < limit, pixels, FAR)


@triton.jit
def weigh(taps: Taps, pixels: tl.tensor, centres: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The weights do not sum to 1, which `normaliser` makes up for."""
    t = tl.abs(tl.fma(pixels, taps.slope, (0.5 - centres) * taps.slope))
    if CONFIG.is_cubic:  # Keys' cubic with a = -0.5
        rest = tl.maximum(2 - t, 0.0)
        weights = tl.where(t < 1, (1.5 * t - 2.5) * t * t + 1, (0.5 * rest - 0.5) * rest * rest)
    else:  # a triangle for "bilinear", and a trapezoid for "area"
        weights = tl.clamp(taps.radius * taps.slope - t, 0.0, 1.0)
    return weights.to(tl.float16 if CONFIG.in_halves else tl.float32)


@triton.jit
def normaliser(taps: Taps, centres: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """One over the sum of each resized pixel's weights, as they were rounded."""
    pixels, total = tl.floor(centres - taps.radius), tl.zeros(centres.shape, tl.float32)
    for _ in range((2 * taps.radius).to(tl.int32) + 2):
        total += weigh(taps, if_tap(taps, pixels), centres, CONFIG).to(tl.float32)
        pixels += 1
    return 1.0 / total


@triton.jit
def lane_weights(
    taps: Taps,
    elements: tl.tensor,
    centres: tl.tensor,
    origins: tl.tensor,
    PIXEL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """`(elements, lanes)`. A lane weighs every PIXEL-th element from its origin on."""
    pixels = elements.to(tl.float32)[:, None] - origins.to(tl.float32)[None, :]
    if PIXEL > 1:
        nearest = tl.fma(pixels, 1 / PIXEL, ROUNDER) - ROUNDER
        pixels = tl.where(nearest * PIXEL == pixels, nearest, FAR)
    return weigh(taps, if_tap(taps, pixels), centres[None, :], CONFIG)
