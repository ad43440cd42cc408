"""What sorting and bisection share: reading each pixel's series of values, and clipping it.

The argument `stack` is a tuple of the frames' view, the mask's view and the number of frames. A
view is a pointer, each pixel's offset from it, and the stride of time.
"""

import triton
import triton.language as tl

from torchframes.core import layout

from ..common.launch import side_by_side

MAD_TO_STD = tl.constexpr(layout.MAD_TO_STD)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _load(view: tl.tuple, times: tl.tensor, use: tl.tensor) -> tl.tensor:
    return tl.load(view[0] + side_by_side(times.to(tl.int64) * view[2], view[1][None, :]), use)


@triton.jit
def read(stack: tl.tuple, first: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """A row of values for each pixel, from frame `first`, in 32 or 64 bits, and which are used."""
    frames, mask, length = stack
    times = first + tl.arange(0, CONFIG.slots)[:, None]
    use = tl.broadcast_to(times < length, (CONFIG.slots, CONFIG.pixels))
    values = _load(frames, times, use)
    if CONFIG.masked:
        use &= _load(mask, times, use) != 0
    if CONFIG.highest == 1:
        values = values != 0
    if values.dtype.primitive_bitwidth < 32:
        values = values.to(tl.float32 if values.dtype.is_floating() else tl.int32)
    return tl.trans(values), tl.trans(use)


@triton.jit
def as_float(values: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Values from `read` as float32 if that holds them, and otherwise as float64."""
    return values.to(tl.float32 if CONFIG.narrow or values.dtype == tl.float32 else tl.float64)


@triton.jit
def halfway(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Of two floats. In float32 it has the bits that float64 would round to."""
    total = low + high
    if low.dtype == tl.float32:
        middle = tl.where(tl.abs(total) < INFINITY, total * 0.5, low * 0.5 + high * 0.5)
    else:
        middle = tl.where(low == high, low, total * 0.5)
    return middle


@triton.jit
def rank_of(quantile: tl.tensor, count: tl.tensor) -> tl.tuple:
    """How many values lie before the quantile's lower one, and the share of the way to the next.

    From a half on, the share is negative and counts back from that next one.
    """
    place = quantile * (count - 1).to(tl.float64)
    rank = tl.floor(place)
    share = place - rank
    return rank.to(tl.int32), tl.where(share < 0.5, share, share - 1)


@triton.jit
def interpolate(
    low: tl.tensor, high: tl.tensor, share: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """As NumPy rounds it, from the nearer end. An infinity has no distance to take a share of."""
    low, high = as_float(low, CONFIG), as_float(high, CONFIG)
    bits = share.to(tl.int64, bitcast=True)  # integers are quicker to compare
    span = (high - low).to(tl.float64) if CONFIG.narrow else high.to(tl.float64) - low
    value = (tl.where(bits < 0, high, low) + span * share).to(low.dtype)
    if CONFIG.highest == INFINITY:
        value = tl.where((tl.abs(low) < INFINITY) & (tl.abs(high) < INFINITY), value, low + high)
        value = tl.where((bits == 0) | (low == high), low, value)
    return value


@triton.jit
def standard_deviation(total: tl.tensor, squares: tl.tensor, count: tl.tensor) -> tl.tensor:
    """From sums of the differences from the median, which is too near the mean to cancel."""
    spread = squares - total * total / count.to(total.dtype)
    spread = tl.where(spread >= 0, spread, INFINITY)  # if the squares overflowed
    return tl.sqrt(spread / count.to(total.dtype))


@triton.jit
def with_slack(least: tl.tensor, centre: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The largest distance from `centre` that equals `least` but for the frames' rounding."""
    return least + (tl.abs(centre) + least) * CONFIG.rounding


@triton.jit
def step_for_zero(
    mad: tl.tensor, least: tl.tensor, is_shared: tl.tensor, centre: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """A MAD of 0 becomes the least distance above 0, if two values share that.

    Otherwise it becomes 1 for integers, and stays 0 for floats.
    """
    is_small = (least <= tl.full((), CONFIG.largest_step, least.dtype)) | (centre == 0)
    step = tl.where(
        is_shared & is_small & (least < INFINITY), least, 0.0 if CONFIG.rounding > 0 else 1.0
    )
    return tl.where(mad == 0, step, mad)


@triton.jit
def mad_to_std(mad: tl.tensor) -> tl.tensor:
    return mad * tl.full((), MAD_TO_STD, mad.dtype)


@triton.jit
def clip_bounds(centre: tl.tensor, deviation: tl.tensor, sigma: tl.tensor) -> tl.tuple:
    # `abs` keeps the product from being fused with the sums, which would round them differently.
    reach = tl.abs(deviation * sigma)
    return centre - reach, centre + reach
