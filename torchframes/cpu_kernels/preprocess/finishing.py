"""Turns a band's sums into results: converts the colours, clamps, fills bars and normalises."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numba.core import types

from ...core.preprocessing import Preprocessing
from ..common.compiler import Callback, Constants, inline
from ..common.dtypes import PixelType, decode, encode
from ..common.pointers import load, store
from ..common.vectors import convert, full, lane_numbers, minimum, multiply_add, where
from .resampling import BAND, Band
from .taps import Axis, window


@dataclass(frozen=True)
class ResultConfig(Constants):
    result: PixelType
    is_bfloat16: bool
    single: PixelType  # float32, to reach the bits of a value


class Channel(NamedTuple):
    """A result is `clamp(value * gain + u * u_gain + v * v_gain + offset) * scale + shift`."""

    gain: float
    u_gain: float
    v_gain: float
    offset: float
    low: float
    high: float
    fill: float
    scale: float
    shift: float


def describe_channels(settings: Preprocessing) -> tuple[Channel, ...]:
    """Without chroma, all its factors in `settings.colors` are 0."""
    colors = settings.colors
    mixes = (0, colors.red_v), (colors.green_u, colors.green_v), (colors.blue_u, 0), (0, 0)
    channels = []
    for (u, v), scale, shift in zip(mixes, settings.scales, settings.shifts, strict=True):
        gains = colors.gain, u * colors.chroma_gain, v * colors.chroma_gain
        offset = colors.offset + (u + v) * colors.chroma_offset
        numbers = *gains, offset, colors.low, colors.high, settings.fill, scale, shift
        channels.append(Channel(*map(float, numbers)))
    return tuple(channels)


@inline
def _to_16_bits(config: ResultConfig, values: Any) -> Any:
    """Round to the nearest, and ties to even. Not every CPU has an instruction for this."""
    bits = encode(config.single, values)
    size = bits & 0x7FFFFFFF
    if config.is_bfloat16:
        rounded = (size + 0x7FFF + (size >> 16 & 1)) >> 16
    else:
        normal = (size + (0xFFF - (112 << 23)) + (size >> 13 & 1)) >> 13
        # Floats from 0.5 to 1 are as far apart as the subnormals of float16.
        tiny = encode(config.single, decode(config.single, size, types.float32) + 0.5) - 0x3F000000
        rounded = where(size < 113 << 23, tiny, minimum(normal, 0x7C00))
    return convert(where(values == values, rounded | bits >> 16 & 0x8000, 0x7FFF), types.int16)


@Callback
def finish_band(
    config: ResultConfig,
    channel: Channel,
    axes: tuple[Axis, Axis],
    band: Band,
    addresses: tuple[int, int],
    is_mirrored: bool,
) -> None:
    """`addresses` are those of the sums, which any of U and V follow, and of the results."""
    (down, across), (sums, staged) = axes, addresses
    size, lanes = across.size, lane_numbers(BAND, 1)
    has_pixels = lanes < 0
    for lane in range(band.height):
        first, stop, _ = window(down, band.scratch, band.first + lane * band.direction)
        if first < stop:
            has_pixels = has_pixels | (lanes == lane)
    offset, fill = (
        full(channel.offset, types.float32, BAND),
        full(channel.fill, types.float32, BAND),
    )
    low, high = full(channel.low, types.float32, BAND), full(channel.high, types.float32, BAND)
    shift = full(channel.shift, types.float32, BAND)

    for index in range(size):
        value = multiply_add(load(sums, index * BAND, types.float32, BAND), channel.gain, offset)
        if channel.u_gain != 0:  # so that a NaN in U does not spoil red
            u = load(sums, (size + index) * BAND, types.float32, BAND)
            value = multiply_add(u, channel.u_gain, value)
        if channel.v_gain != 0:
            v = load(sums, (2 * size + index) * BAND, types.float32, BAND)
            value = multiply_add(v, channel.v_gain, value)
        # An infinity becomes NaN, as in the reference, and these comparisons keep NaN.
        value = multiply_add(value, 0, value)
        value = where(value < low, low, value)
        value = where(value > high, high, value)
        first, stop, _ = window(across, band.scratch, index)
        value = where(has_pixels, value, fill) if first < stop else fill
        value = multiply_add(value, channel.scale, shift)
        at = (size - 1 - index if is_mirrored else index) * BAND
        if config.result.itemsize == 2:
            store(staged, at, _to_16_bits(config, value))
        else:
            store(staged, at, value)
