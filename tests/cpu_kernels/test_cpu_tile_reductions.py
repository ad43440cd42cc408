"""A tile reduction that the library does not have, written against `TileReduction` alone."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from numba.core.types import int16, int64, uint8
from oracle import random_frames
from test_cpu_tiles import interleaved

from torchframes.core.layout import TensorSpec, Tiling, mask_spec
from torchframes.cpu_kernels.common.compiler import inline
from torchframes.cpu_kernels.common.dtypes import pixel_of
from torchframes.cpu_kernels.common.pointers import load, read, store, write
from torchframes.cpu_kernels.common.vectors import convert, full
from torchframes.cpu_kernels.tiles.kernel import plan_tile_reduction
from torchframes.cpu_kernels.tiles.reduction import TileReduction


@inline
def add_rows(config, args, columns, rows):
    threshold, lanes = args[1], config.lanes
    for slot in range(0, rows.width, lanes):
        # The last vector overlaps the one before, so its counts stay at `slot` until the end.
        column = min(slot, rows.width - lanes)
        counts = full(0, int16, lanes) if rows.first else load(columns.address, slot, int16, lanes)
        for row in range(rows.height):
            above = load(rows.pixels, row * rows.pitch + column, uint8, lanes) > threshold
            if config.masked:
                flags = load(rows.flags, row * rows.flag_pitch + column, uint8, lanes)
                above = above & (flags != 0)
            counts += convert(above, int16)
        store(columns.address, column if rows.last else slot, counts)


@inline
def fold(config, columns, start, pixels, partial):
    count = 0
    for pixel in range(pixels):
        count += read(columns.address, start + pixel * columns.stride, int16)
    write(partial, 0, int64, count)


@inline
def merge(config, partial, other):
    write(partial, 0, int64, read(partial, 0, int64) + read(other, 0, int64))


@inline
def finish(config, args, index, partial):
    write(args[0], index, int64, read(partial, 0, int64))


@dataclass(frozen=True)
class CountAbove(TileReduction):
    """Counts the bytes above a threshold. Its `args` are the output's address and the threshold."""

    source: str = Path(__file__).read_text("utf-8")  # so that the disk cache notices an edit here

    add_rows = staticmethod(add_rows)
    fold = staticmethod(fold)
    merge = staticmethod(merge)
    finish = staticmethod(finish)


def check(frames, grid, mask=None):
    reduction = CountAbove(pixel_of(torch.uint8), 32, column_bytes=2, partial_bytes=8)
    out = torch.empty(*frames.shape[:-2], *grid, dtype=torch.int64)
    tilings = tuple(map(Tiling, grid, frames.shape[-2:]))
    specs = TensorSpec.of(frames), mask_spec(mask, frames)
    run = plan_tile_reduction(reduction, *specs, tilings, out.stride())
    run(frames, mask, lambda: (out.data_ptr(), 100))
    above = (frames > 100) & (True if mask is None else mask)
    np.testing.assert_array_equal(out, oracle.tile_stats(frames, grid, mask=above)[4])


@pytest.mark.parametrize(
    ("shape", "grid"),
    [
        pytest.param((2, 37, 83), (3, 4), id="plain"),
        pytest.param((5, 83), (2, 40), id="narrow tiles"),
        pytest.param((300, 5), (1, 2), id="several strips"),
        pytest.param((600, 300), (1, 2), id="several subtiles"),
        pytest.param((3, 1280), (3, 2), id="tiles of one row"),
    ],
)
def test_counts_in_any_layout(shape, grid):
    frames = random_frames(shape)
    check(frames, grid)
    check(frames.mT, grid[::-1])
    check(frames.repeat_interleave(5, -1)[..., ::5], grid)


def test_counts_in_masked_channels():
    check(interleaved((14, 53, 3), torch.uint8), (2, 3), random_frames((14, 53), torch.bool))
