"""Plans the launch of `preprocess`. Sizes, boxes, means and colour matrices are all arguments."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchframes.core.layout import MAX_PIXEL_STRIDE, WIDEST_LOAD, TensorSpec, ceil_div
from torchframes.core.preprocessing import FITS, Box, Preprocessing, chroma_spacing, fit_axis

from ..common.launch import Launch, describe_device
from .kernel import (
    Blocks,
    FloatBits,
    Geometry,
    PreprocessKernelConfig,
    SharedBox,
    preprocess_blocks,
)
from .resampling import Plane

TENSOR_CORE_ARCH = 80  # Triton uses them from here on


class PreprocessTuning(NamedTuple):
    """The first fields of `PreprocessKernelConfig`, and the launch's options."""

    rows: int
    lanes: int
    tile_rows: int
    tile_cols: int
    gather_cols: int
    stages: int
    warps: int = 4
    registers: int | None = None


class PlaneLayout(NamedTuple):
    plane: Plane
    pixel: int  # elements from one pixel to the next that are read
    channels: int  # that are interleaved, and so are read together


def _describe(spec: TensorSpec, luma: TensorSpec, is_transposed: bool) -> PlaneLayout:
    (_, channels, *sizes), (image, channel, *strides) = spec.shape, spec.strides
    spacings = list(map(chroma_spacing, luma.shape[2:], sizes))
    order = -1 if is_transposed else 1
    (row, col), (down, across) = strides[::order], spacings[::order]
    is_dense = 1 <= col <= MAX_PIXEL_STRIDE
    together = channels if is_dense and 0 < (channels - 1) * channel < col else 1
    is_aligned = is_dense and not spec.ragged and row * spec.itemsize % WIDEST_LOAD == 0
    step, within = 1 if is_dense else col, channel if together > 1 else 0
    plane = Plane(image, channel, row, step, within, int(is_aligned), *down, *across)
    return PlaneLayout(plane, col if is_dense else 1, together)


def choose_tuning(in_halves: bool, arch: int, has_chroma: bool) -> PreprocessTuning:
    if 0 < arch < TENSOR_CORE_ARCH:  # larger products would take minutes to compile
        return PreprocessTuning(16, 16, 16, 64, 64, 1)
    if in_halves:
        return PreprocessTuning(64, 32, 64, 256, 64, 3)
    return PreprocessTuning(64, 16, 64, 64, 64, 2)


def _block_width(
    size: int, scale: float, support: int, layout: PlaneLayout, tuning: PreprocessTuning
) -> int:
    """The columns of the result in a block, for which the whole frame takes the fewest tiles."""

    def tiles(width: int) -> int:
        pixels = (width - 1) * scale + 2 * support * max(1, scale) + 1
        each = ceil_div(int(pixels) * layout.pixel + WIDEST_LOAD - 1, tuning.tile_cols)
        return ceil_div(size, width) * each

    return min(range(1, tuning.lanes // layout.channels + 1), key=tiles)


def plan_preprocess(
    out: TensorSpec, frames: TensorSpec, chroma: TensorSpec | None, settings: Preprocessing
) -> Callable[..., None]:
    """Gives `run(out, frames, chroma, boxes, flips, box, flip)`. All specs are `(N, C, H, W)`.

    `out`, `boxes` and `flips` are contiguous. `box` and `flip` serve where those two are None.
    """
    (count, channels, height, width), (rows, cols) = frames.shape, out.shape[2:]
    is_transposed = height > 1 and 0 < frames.strides[2] < frames.strides[3]
    layout = _describe(frames, frames, is_transposed)
    chroma_layout = layout if chroma is None else _describe(chroma, frames, is_transposed)
    arch = describe_device(frames.device).arch
    # Some AMD matrix units flush subnormal halves to 0.
    in_halves = frames.dtype is torch.uint8 and not torch.version.hip
    tuning, is_cubic = (
        choose_tuning(in_halves, arch, chroma is not None),
        settings.filter == "bicubic",
    )
    config = PreprocessKernelConfig(
        *tuning[:6],
        pixel=layout.pixel,
        chroma_pixel=chroma_layout.pixel,
        is_chroma_interleaved=chroma_layout.channels > 1,
        is_cubic=is_cubic,
        is_bool=frames.dtype is torch.bool,
        in_halves=in_halves,
        precision="tf32x3" if arch >= TENSOR_CORE_ARCH else "ieee",
    )
    (other, other_size), (length, size) = [(height, rows), (width, cols)][
        :: -1 if is_transposed else 1
    ]
    scale = length / fit_axis(settings.fit, length, other, size, other_size)[0]
    block_width = _block_width(size, scale, 1 + is_cubic, layout, tuning)
    blocks = Blocks(
        across=ceil_div(size, block_width),
        down=ceil_div(other_size, tuning.rows),
        groups=channels // layout.channels,
        channels=layout.channels,
        width=block_width,
    )
    floats = np.array([*settings.colors, settings.fill, *settings.scales, *settings.shifts], "f4")
    options = FITS.index(settings.fit), int(settings.filter == "area"), int(is_transposed)
    arguments = {
        "shared": SharedBox(0, 0, width, height, 0),
        "geometry": Geometry(height, width, rows, cols, *options),
        "blocks": blocks,
        "plane": layout.plane,
        "chroma_plane": chroma_layout.plane,
        "floats": FloatBits(*floats.view("i4").tolist()),
        "CONFIG": config,
        "ARCH": arch,
    }
    programs = count * blocks.groups * blocks.down * blocks.across
    launch = Launch(preprocess_blocks, programs, arguments, tuning.warps, tuning.registers)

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
