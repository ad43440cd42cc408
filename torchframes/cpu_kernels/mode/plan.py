"""Cuts a mode filter into tiles, and lays out a thread's scratch.

A tile is gathered with its halo into *planes*, which hold one value for each of its pixels. A
pixel's *key* is its value without the bits below `bitshift`. It *abstains* if it is ignored or lies
outside the frame. A *run* is a stretch of one row with one key, and a key's *rank* is its place
among the tile's distinct keys. A *score* is `votes * VOTE + LAST_RANK - rank`, so the highest wins.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...core.layout import UNIT, Dim, TensorSpec, ceil_div, merge_dims, power_of_two
from ..common.compiler import Constants
from ..common.dtypes import pixel_of
from ..common.vectors import Number

TILE_COLS = 128
MIN_TILE_ROWS = 32
MAX_TILE_ROWS = 96  # with the widest halo, an index into a plane must fit in 16 bits
VOTE = 2**16
LAST_RANK = VOTE - 1
ABSTAINS = LAST_RANK  # in place of a rank
CHUNK = 32  # ranks whose histogram bins are one vector
MAX_CHUNKS = 8  # 16 bits hold the votes of the widest window and this many numbers
BLOCK = 128  # ranks under one bound of the sliding histogram
ALIGNMENT = 64
OVERRUN = 512  # bytes past the end of a buffer that a vector, or its runs, may touch
MIN_SWEPT_LENGTH = 5  # pixels in the mean run; histograms are faster for shorter ones
RUN_COST = 12_000  # of sweeping one, in units of one pixel's `itemsize * side**4` for pairs


@dataclass(frozen=True)
class Labels(Constants):
    """The frames' dtype."""

    bits: Number
    itemsize: int
    boolean: bool
    lanes: int
    square: int  # the side that is transposed in registers


class Scratch(NamedTuple):
    """Where each buffer starts."""

    pixels: int  # planes
    keys: int
    abstaining: int
    ranks: int
    window: int  # a vector for each pixel of a small window
    spill: int  # one vector
    starts: int  # of each run, in a plane
    run_keys: int  # later the distinct keys, in the order that they were met
    run_ranks: int
    links: int  # from each run to the next with its key
    slots: int  # of a hash table
    run_count: int
    key_count: int
    order: int  # for each rank, an index into the distinct keys
    spare: int  # one index for each key
    digits: int  # counts for a radix sort
    ramp: int  # how much of a window lies at or after a column, by their distance
    bins: int  # of either kind of histogram
    bounds: int
    leaders: int  # a vector for each pixel of a row
    scores: int  # of the winners, `TILE_COLS` to a row


class Job(NamedTuple):
    """What the kernels need to know of the shapes and arguments."""

    itemsize: int
    rows: int
    cols: int
    row_stride: int
    col_stride: int
    tile_rows: int
    bands: int  # tiles down a frame
    strips: int  # tiles across it
    pitch: int  # of a plane, whose last column abstains so that no run leaves its row
    radius: int
    key_bits: int  # those of a pixel that its key keeps
    min_count: int
    ignoring: int
    filler: int  # the value of every pixel that abstains
    swept_runs: int  # the most in a tile for which a sweep is fastest


class Tile(NamedTuple):
    out: int  # the address of its corner
    height: int
    width: int
    size: int  # of its planes
    source: int  # the address of the part of its planes that lies in the frame
    rows: int  # of that part
    cols: int
    corner: int  # where that part starts in a plane
    clipped: int  # whether there is any other part


class Plan(NamedTuple):
    how: Labels
    job: Job
    batch: NDArray[np.int64]  # one `Dim` a row, innermost first
    units: int
    scratch: Scratch
    scratch_bytes: int


def _labels_of(dtype: torch.dtype) -> Labels:
    size = dtype.itemsize
    return Labels(
        pixel_of(dtype).bits, size, dtype == torch.bool, min(64, 128 // size), max(4, 16 // size)
    )


def compares_pairs(radius: int, itemsize: int) -> bool:
    """Whether pairs are faster than histograms. A vector holds fewer wide keys."""
    return radius <= (3 if itemsize <= 2 else 2)


def _swept_runs(plane: int, radius: int, itemsize: int) -> int:
    if not compares_pairs(radius, itemsize):
        return plane // MIN_SWEPT_LENGTH
    if radius <= (0 if itemsize == 8 else 1):
        return 0  # even on masks, a sweep would not repay its compilation
    return plane * itemsize * (2 * radius + 1) ** 4 // RUN_COST


def _scratch(how: Labels, job: Job) -> tuple[Scratch, int]:
    side = 2 * job.radius + 1
    plane = (job.tile_rows + side - 1) * job.pitch
    histograms = not compares_pairs(job.radius, how.itemsize)
    runs = plane if histograms else job.swept_runs
    sizes = Scratch(
        pixels=plane * how.itemsize,
        keys=plane * how.itemsize * (job.key_bits != -1),
        abstaining=plane,
        ranks=2 * plane * histograms,
        window=side**2 * how.lanes * how.itemsize * (not histograms),
        spill=0,
        starts=2 * runs,
        run_keys=8 * runs,
        run_ranks=2 * runs,
        links=2 * runs,
        slots=2 * power_of_two(2 * runs),
        run_count=0,
        key_count=0,
        order=2 * runs,
        spare=2 * runs,
        digits=2 * 256,
        ramp=2 * (job.pitch + TILE_COLS),
        bins=max(4 * plane, MAX_CHUNKS * CHUNK * job.pitch) * histograms,
        bounds=4 * ceil_div(plane, BLOCK),
        leaders=2 * CHUNK * TILE_COLS * histograms,
        scores=4 * job.tile_rows * TILE_COLS,
    )
    padded = (ceil_div(size + OVERRUN, ALIGNMENT) * ALIGNMENT for size in sizes)
    # The search for runs reads one element before a plane.
    *starts, total = itertools.accumulate(padded, initial=ALIGNMENT)
    scratch = Scratch(*starts)
    if not sizes.keys:
        scratch = scratch._replace(keys=scratch.pixels)
    return scratch, total + ALIGNMENT


def plan_tiles(
    frames: TensorSpec, radius: int, bitshift: int, min_count: int, ignore: int | None
) -> Plan:
    how = _labels_of(frames.dtype)
    *leading, rows, cols = frames.shape
    *_, row_stride, col_stride = frames.stride()
    batch = merge_dims(
        Dim(size, frames.stride()[dim], 0, math.prod(frames.shape[dim + 1 :]))
        for dim, size in enumerate(leading)
    )

    radius = min(radius, max(rows, cols) - 1)
    bands = ceil_div(rows, min(max(MIN_TILE_ROWS, 8 * radius), MAX_TILE_ROWS))
    tile_rows = ceil_div(rows, bands)
    pitch = min(cols, TILE_COLS) + 2 * radius + 1
    plane = (tile_rows + 2 * radius) * pitch
    job = Job(
        itemsize=how.itemsize,
        rows=rows,
        cols=cols,
        row_stride=row_stride,
        col_stride=col_stride,
        tile_rows=tile_rows,
        bands=bands,
        strips=ceil_div(cols, TILE_COLS),
        pitch=pitch,
        radius=radius,
        key_bits=-1 << bitshift,
        min_count=min(min_count, (2 * radius + 1) ** 2 + 1),
        ignoring=int(ignore is not None),
        filler=int(ignore or 0),
        swept_runs=_swept_runs(plane, radius, how.itemsize),
    )
    units = math.prod(leading) * job.bands * job.strips
    return Plan(how, job, np.array(batch[::-1] or [UNIT], np.int64), units, *_scratch(how, job))
