"""Plans the launch of `preprocess`. Sizes, boxes, means and colour matrices are all arguments."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchframes.core.dynamic import typical
from torchframes.core.layout import MAX_PIXEL_STRIDE, WIDEST_LOAD, TensorSpec, ceil_div
from torchframes.core.preprocessing import FITS, Box, Preprocessing, chroma_spacing, fit_axis

from ..common.launch import Launch, describe_device
from .kernel import (
    FloatBits,
    PlaneFormat,
    PreprocessKernelConfig,
    ResizeGeometry,
    SharedBox,
    StripGrid,
    preprocess_strips,
)
from .resampling import PlaneStrides

TENSOR_CORE_ARCH = 80  # Triton uses them from here on
WARPS = 4
LONGEST_PITCH = 2**24  # bytes, so that offsets within a tile fit 32 bits
PROGRAMS_WANTED = 4  # for each SM. With fewer, strips are cut into parts


class PreprocessTuning(NamedTuple):
    """The first fields of `PreprocessKernelConfig`, and then the rest."""

    rows: int
    outputs: int
    tile_rows: int
    gather_cols: int
    stages: int
    load_words: int
    words: int  # 0 if there are to be no wide loads
    registers: int | None = None


def choose_tuning(itemsize: int, in_halves: bool, has_chroma: bool, arch: int) -> PreprocessTuning:
    if 0 < arch < TENSOR_CORE_ARCH:  # larger products would take minutes to compile
        return PreprocessTuning(16, 16, 16, 32, 1, 32, 64 * in_halves)
    if not in_halves:
        return PreprocessTuning(64, 16, 64, 32, 1, 0, 0, registers=128)
    # 168 registers let three programs share an SM, but with chroma they would spill.
    return PreprocessTuning(64, 32 // itemsize, 64, 32, 3, 64, 128, None if has_chroma else 168)


def _describe(
    spec: TensorSpec, luma: TensorSpec, is_transposed: bool, tuning: PreprocessTuning
) -> tuple[PlaneStrides, PlaneFormat]:
    """The frames, or the chroma."""
    (_, channels, *sizes), (image, channel, *strides) = spec.shape, spec.strides
    order, is_chroma = -1 if is_transposed else 1, spec is not luma
    row, col = strides[::order]
    down, across = list(map(chroma_spacing, luma.shape[2:], sizes))[::order]
    is_dense = 1 <= col <= MAX_PIXEL_STRIDE
    words, pitch = tuning.words, row * spec.itemsize
    fills_a_tile = words > 0 and is_dense and sizes[::order][0] >= tuning.tile_rows
    is_aligned = int(
        fills_a_tile and not spec.ragged and pitch % WIDEST_LOAD == 0 and pitch < LONGEST_PITCH
    )
    kind = "floats" if not words else "bytes" if spec.itemsize == 1 else "words"
    if is_chroma and col == 1 and across[0] >= 2 * across[1]:  # its rows are half as long
        words //= 2
    is_even = (image | row | spec.address) % 2 == 0
    if is_chroma and kind == "bytes" and (channel, col) == (1, 2) and is_even:
        kind, image, row, col = "pairs", image // 2, row // 2, 1
    is_interleaved = not is_chroma and is_dense and 0 < (channels - 1) * channel < col
    interleaved = (channel, channels) if is_interleaved else (0, 1)
    plane = PlaneStrides(
        image, channel, row, 1 if is_dense else col, *interleaved, is_aligned, *down, *across
    )
    return plane, PlaneFormat(col if is_dense else 1, kind, 2 if kind == "bytes" else 1, words)


def _strip_width(size: int, scale: float, radius: float, most: int, room: float) -> int:
    """The most columns of the result whose pixels are fewer than `room`, evened out over strips."""
    fitting = int((room - 2 * radius - 1) / scale) + 1
    width = fitting if 2 <= fitting < most else most
    return ceil_div(size, ceil_div(size, width))


def plan_preprocess(
    out: TensorSpec, frames: TensorSpec, chroma: TensorSpec | None, settings: Preprocessing
) -> Callable[..., None]:
    """Gives `run(out, frames, chroma, boxes, flips, box, flip)`. All specs are `(N, C, H, W)`.

    `out`, `boxes` and `flips` are contiguous. `box` and `flip` serve where those two are None.
    """
    (count, channels, height, width), (rows, cols) = frames.shape, out.shape[2:]
    is_transposed = height > 1 and 0 < frames.strides[2] < frames.strides[3]
    device, is_cubic = describe_device(frames.device), settings.filter == "bicubic"
    # Some AMD matrix units flush subnormal halves to 0.
    in_halves = frames.dtype in (torch.uint8, torch.uint16) and not torch.version.hip
    tuning = choose_tuning(frames.itemsize, in_halves, chroma is not None, device.arch)
    config = PreprocessKernelConfig(
        *tuning[:6],
        is_cubic=is_cubic,
        is_bool=frames.dtype is torch.bool,
        in_halves=in_halves,
        precision="tf32x3" if device.arch >= TENSOR_CORE_ARCH else "ieee",
        has_ptx=device.arch > 0,
    )
    plane, format = _describe(frames, frames, is_transposed, tuning)
    uv, uv_format = _describe(chroma or frames, frames, is_transposed, tuning)

    # Strips are planned for the whole frame. A smaller box needs no more of a tile.
    length, other, size, other_size = (
        (height, width, rows, cols) if is_transposed else (width, height, cols, rows)
    )
    scale = length / fit_axis(settings.fit, length, other, size, other_size)[0]
    skipped = WIDEST_LOAD * (1 if chroma is None else 2)  # bytes before a strip's first pixel
    room = (2 * tuning.words - skipped) * plane.is_aligned / (format.pixel * frames.itemsize)
    radius = (1 + is_cubic) * max(1, scale)
    strip_width = _strip_width(size, scale, radius, tuning.outputs // plane.channels, room)
    across, groups = ceil_div(size, strip_width), channels // plane.channels
    parts = ceil_div(PROGRAMS_WANTED * device.processors, typical(count) * groups * across)
    strip_height = ceil_div(other_size, parts * tuning.rows) * tuning.rows
    strips = StripGrid(
        across, ceil_div(other_size, strip_height), groups, strip_width, strip_height
    )
    middle = 128 if chroma else round((1 / settings.colors.gain + 1) / 2)
    floats = np.array(
        [*settings.colors, middle, settings.fill, *settings.scales, *settings.shifts], "f4"
    )
    options = FITS.index(settings.fit), int(settings.filter == "area"), int(is_transposed)
    arguments = {
        "shared": SharedBox(0, 0, width, height, 0),
        "geometry": ResizeGeometry(height, width, rows, cols, *options),
        "strips": strips,
        "plane": plane,
        "uv": uv,
        "floats": FloatBits(*floats.view("i4").tolist()),
        "FORMAT": format,
        "UV_FORMAT": uv_format,
        "CONFIG": config,
        "ARCH": device.arch,
    }
    programs = count * groups * strips.down * across
    launch = Launch(preprocess_strips, programs, arguments, WARPS, tuning.registers)

    def run(
        out: Tensor,
        frames: Tensor,
        chroma: Tensor | None,
        boxes: Tensor | None,
        flips: Tensor | None,
        box: Box,
        flip: bool,
    ) -> None:
        launch.run((out, frames, chroma, boxes, flips), (*box, int(flip)))

    return run
