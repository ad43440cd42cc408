"""Averages and whitens the cross spectrum, as `ops/alignment/spectra.py` defines it.

A thread takes one column of a row of blocks, and loads each complex value as one 64-bit word.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from torchframes.core.layout import SPECTRUM_BLOCK, WARP, TensorSpec, ceil_div

from ..common.batches import divide
from ..common.launch import Launch, await_earlier_kernels, describe_device, kernel

THREADS, BLOCK, PARTS = tl.constexpr(128), tl.constexpr(SPECTRUM_BLOCK), tl.constexpr(7)


class Factors(NamedTuple):
    spectra: tl.tensor
    reference: tl.tensor
    down: tl.tensor
    right: tl.tensor


class SpectrumSizes(NamedTuple):
    references: tl.int32  # one for all frames, or one for each
    channels: tl.int32
    height: tl.int32
    width: tl.int32


@triton.jit
def _own_columns(sizes: SpectrumSizes) -> tl.tuple:
    """This program's frame, row of blocks and first column."""
    band, block = divide(tl.program_id(0), tl.cdiv(sizes.width, THREADS))
    frame, band = divide(band, tl.cdiv(sizes.height, BLOCK))
    return frame.to(tl.int64), band, block * THREADS


@triton.jit
def _load_complex(values: tl.tensor, offsets: tl.tensor, exists: tl.tensor) -> tl.tuple:
    words = tl.load(values.to(tl.pointer_type(tl.int64)) + offsets, exists, other=0)
    real, imaginary = words.to(tl.int32), (words >> 32).to(tl.int32)
    return real.to(tl.float32, bitcast=True), imaginary.to(tl.float32, bitcast=True)


@triton.jit
def _cross(
    factors: Factors, frame: tl.tensor, y: tl.tensor, x: tl.tensor, sizes: SpectrumSizes
) -> tl.tuple:
    """The real and imaginary parts and the gain, which are all 0 outside the spectrum."""
    exists, area = (y < sizes.height) & (x < sizes.width), sizes.height.to(tl.int64) * sizes.width
    own = frame * sizes.channels * area + y.to(tl.int64) * sizes.width + x
    other = tl.where(sizes.references > 1, own, y.to(tl.int64) * sizes.width + x)
    real, imaginary = tl.zeros(own.shape, tl.float32), tl.zeros(own.shape, tl.float32)
    for channel in range(sizes.channels):
        a, b = _load_complex(factors.spectra + 2 * channel * area, own, exists)
        c, d = _load_complex(factors.reference + 2 * channel * area, other, exists)
        real, imaginary = real + (a * c + b * d), imaginary + (b * c - a * d)
    gain = tl.load(factors.down + sizes.height + y, y < sizes.height, other=0)
    gain += tl.load(factors.right + sizes.width + x, x < sizes.width, other=0)
    loss = tl.where(gain > 0, 1 / gain, 0)
    return real * loss, imaginary * loss, tl.where(exists, gain, 0)


@triton.jit
def _turned(real: tl.tensor, imaginary: tl.tensor, angle: tl.tensor) -> tl.tuple:
    cos, sin = tl.cos(angle), tl.sin(angle)
    return real * cos + imaginary * sin, imaginary * cos - real * sin


@kernel
def average_blocks(
    out: tl.tensor, factors: Factors, shifts: tl.tensor, sizes: SpectrumSizes, ARCH: tl.constexpr
) -> None:
    frame, band, left = _own_columns(sizes)
    x, y = left + tl.arange(0, THREADS)[None, :], band * BLOCK + tl.arange(0, BLOCK)[:, None]

    await_earlier_kernels(ARCH)
    real, imaginary, gain = _cross(factors, frame, y, x, sizes)
    down = tl.load(factors.down + y, y < sizes.height, other=0) * tl.load(shifts + 2 * frame)
    right = tl.load(factors.right + x, x < sizes.width, other=0) * tl.load(shifts + 2 * frame + 1)
    parts = tl.sqrt(real * real + imaginary * imaginary), real, imaginary
    parts += _turned(real, imaginary, down) + _turned(gain, tl.zeros_like(gain), down)
    sums = ()  # type: tl.tuple
    for part in tl.static_range(PARTS):
        sums += (tl.sum(parts[part], 0, keep_dims=True),)
    sums = sums[:3] + _turned(sums[3], sums[4], right) + _turned(sums[5], sums[6], right)

    bands, cols = tl.cdiv(sizes.height, BLOCK), tl.cdiv(sizes.width, BLOCK)
    col = left // BLOCK + tl.arange(0, THREADS // BLOCK)
    count = tl.minimum(sizes.height - band * BLOCK, BLOCK) * tl.minimum(
        sizes.width - col * BLOCK, BLOCK
    )
    for part in tl.static_range(PARTS):
        total = tl.sum(tl.reshape(sums[part], (THREADS // BLOCK, BLOCK)), 1)
        places = out + ((frame * PARTS + part) * bands + band) * cols + col
        tl.store(places, total / count, col < cols)


@kernel
def whiten(
    out: tl.tensor,
    factors: Factors,
    noise: tl.tensor,
    divisors: tl.tensor,
    sizes: SpectrumSizes,
    ARCH: tl.constexpr,
) -> None:
    frame, band, left = _own_columns(sizes)
    x, y = left + tl.arange(0, THREADS)[None, :], band * BLOCK + tl.arange(0, BLOCK)[:, None]
    bands, cols = tl.cdiv(sizes.height, BLOCK), tl.cdiv(sizes.width, BLOCK)
    col, opposite = tl.minimum(x // BLOCK, cols - 1), tl.where(y > 0, sizes.height - y, 0) // BLOCK

    await_earlier_kernels(ARCH)
    real, imaginary, gain = _cross(factors, frame, y, x, sizes)
    real -= tl.load(noise + frame * cols + col) * gain
    own = divisors + frame * bands * cols + col
    weight = 2 / (tl.load(own + band * cols) + tl.load(own + tl.maximum(opposite, 0) * cols))
    low = (real * weight).to(tl.uint32, bitcast=True).to(tl.int64)
    high = (imaginary * weight).to(tl.int32, bitcast=True).to(tl.int64)
    places = out.to(tl.pointer_type(tl.int64)) + (frame * sizes.height + y) * sizes.width + x
    tl.store(places, low | high << 32, (y < sizes.height) & (x < sizes.width))


def _plan(function: Any, spectra: TensorSpec) -> Callable[..., None]:
    count, channels, height, width, _ = spectra.shape
    programs = count * ceil_div(height, SPECTRUM_BLOCK) * ceil_div(width, THREADS.value)
    sizes, arch = SpectrumSizes(1, channels, height, width), describe_device(spectra.device).arch
    launch = Launch(function, programs, {"sizes": sizes, "ARCH": arch}, THREADS.value // WARP)

    def run(out: Tensor, spectra: Tensor, reference: Tensor, *others: Tensor) -> None:
        launch.run((out, spectra, reference, *others), reference.shape[:1])

    return run


def plan_blocks(spectra: TensorSpec) -> Callable[..., None]:
    """`run(out, spectra, reference, down, right, shifts)`, all contiguous float32."""
    return _plan(average_blocks, spectra)


def plan_whiten(spectra: TensorSpec) -> Callable[..., None]:
    """`run(out, spectra, reference, down, right, noise, sizes)`, all contiguous float32."""
    return _plan(whiten, spectra)
