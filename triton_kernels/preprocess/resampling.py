"""Reads the pixels of one plane that a program resamples: a strip of columns, a block at a time.

Aligned uint8 and uint16 take the fast way. The strip's first tile is read in wide loads, with
weights that are worked out only once, and the plan makes strips no wider than that. All else is
gathered an element at a time. Both ways are in one kernel, so a new frame size compiles nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.launch import align_down, side_by_side, whole_vectors
from .products import RowWeighing, add_columns, add_rows, no_rows, to_means
from .weights import BlockTaps, column_weights, normaliser

VECTOR = tl.constexpr(8)  # 16-bit words in a wide load


class PlaneStrides(NamedTuple):
    """Strides in elements, and the spacing of the samples as a fraction of luma pixels."""

    image: tl.int64
    group: tl.int64  # between the channels that are not interleaved
    row: tl.int64
    step: tl.int64  # between a row's elements, of which each pixel has `FORMAT.pixel`
    channel: tl.int32  # between interleaved channels
    channels: tl.int32
    is_aligned: tl.int32  # whether it may be read in wide loads
    rows_over: tl.int32
    rows_under: tl.int32
    cols_over: tl.int32
    cols_under: tl.int32


class PlaneStrip(NamedTuple):
    """The columns of a plane that a program reads. Elements count from `start`."""

    start: tl.tensor  # in the plane's first row
    wide_end: tl.tensor  # the elements that wide loads can take
    end: tl.tensor
    plane: PlaneStrides
    taps: BlockTaps
    centres: tl.tensor  # of each output
    origins: tl.tensor  # each output's first element
    gains: tl.tensor  # what normalises each output's weights
    weights: tl.tuple  # for each wide load of a row


@triton.jit
def open_strip(
    start: tl.tensor,
    plane: PlaneStrides,
    taps: BlockTaps,
    outputs: tl.tuple,
    FORMAT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> PlaneStrip:
    """`outputs` are each output's column within the strip, and its channel."""
    start += taps.first * (plane.step * FORMAT.pixel)
    skipped = (start.to(tl.int64) & 15).to(tl.int32) * FORMAT.per_word // 2 * plane.is_aligned
    end = skipped + (taps.length - 1) * FORMAT.pixel + (plane.channels - 1) * plane.channel + 1
    end = tl.where(taps.length > 0, end, 0)
    centres = taps.centre + outputs[0] * taps.filter.scale
    origins = skipped + outputs[1] * plane.channel
    weights = ()
    if CONFIG.in_halves:
        # Tensor cores take their operands from shared memory in 16-bit words. So bytes are read two
        # at a time, and the first and the second each have a matrix of weights.
        for first in tl.static_range(0, FORMAT.words, CONFIG.load_words):
            matrices = ()
            for i in tl.static_range(FORMAT.per_word):
                elements = (first + tl.arange(0, CONFIG.load_words)) * FORMAT.per_word + i
                matrices += (column_weights(taps, elements, centres, origins, FORMAT, CONFIG),)
            weights += (matrices,)
    gains = normaliser(taps, centres, CONFIG) * tl.maximum(taps.filter.scale, 1.0)
    wide_end = plane.is_aligned * (FORMAT.words * FORMAT.per_word)
    return PlaneStrip(start - skipped, wide_end, end, plane, taps, centres, origins, gains, weights)


@triton.jit
def _add_wide_tiles(
    sums: tl.tuple,
    strip: PlaneStrip,
    down: BlockTaps,
    weighing: RowWeighing,
    FORMAT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Masks would cost more than the loads. So columns past the strip repeat its last ones, and a
    tile that would pass the last tap moves up, as far as the plane allows."""
    corner, rows = strip.start + down.first * strip.plane.row, tl.arange(0, CONFIG.tile_rows)
    last_vector = tl.maximum(strip.end - 1, 0) // (FORMAT.per_word * VECTOR)
    pitch = whole_vectors(strip.plane.row.to(tl.int32) // FORMAT.per_word, VECTOR)
    lowest = tl.maximum(down.length - CONFIG.tile_rows, -down.first)
    count = tl.where(strip.end > 0, down.length * strip.plane.is_aligned, 0)
    for first_new in tl.range(0, count, CONFIG.tile_rows, num_stages=CONFIG.stages):
        top = tl.minimum(first_new, lowest)
        words, _ = align_down(corner + top * strip.plane.row, tl.uint16)
        narrow = no_rows(CONFIG)
        for i in tl.static_range(len(strip.weights)):
            cols = i * CONFIG.load_words + tl.arange(0, CONFIG.load_words)
            cols = tl.minimum(cols // VECTOR, last_vector) * VECTOR + cols % VECTOR
            # A thread's rows lie 16 apart, so this way it keeps one address and not one for each.
            near = (rows & 15)[:, None] * pitch + cols[None, :]
            pixels = tl.load(words + near + ((rows & ~15) * pitch)[:, None])
            narrow = add_columns(narrow, pixels, strip.weights[i], FORMAT.kind, CONFIG)
        is_new = (rows >= first_new - top) & (rows < down.length - top)
        sums = add_rows(sums, narrow, top, is_new, weighing, FORMAT.kind, CONFIG)
    return sums


@triton.jit
def _add_gathered_tiles(
    sums: tl.tuple,
    strip: PlaneStrip,
    down: BlockTaps,
    weighing: RowWeighing,
    FORMAT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    plane, rows = strip.plane, tl.arange(0, CONFIG.tile_rows)
    corner = strip.start + down.first * plane.row
    count = tl.where(strip.wide_end < strip.end, down.length, 0)
    for top in tl.range(0, count, CONFIG.tile_rows, disable_licm=True):
        narrow = no_rows(CONFIG)
        is_tap = rows < down.length - top
        for left in tl.range(strip.wide_end, strip.end, CONFIG.gather_cols, num_stages=1):
            cols = left + tl.arange(0, CONFIG.gather_cols)
            offsets = side_by_side((top + rows)[:, None] * plane.row, cols[None, :] * plane.step)
            pixels = tl.load(
                corner + offsets, is_tap[:, None] & (cols < strip.end)[None, :], other=0
            )
            weights = column_weights(strip.taps, cols, strip.centres, strip.origins, FORMAT, CONFIG)
            narrow = add_columns(narrow, pixels, (weights,), FORMAT.kind, CONFIG)
        sums = add_rows(sums, narrow, top, is_tap, weighing, FORMAT.kind, CONFIG)
    return sums


@triton.jit
def resample(
    strip: PlaneStrip,
    down: BlockTaps,
    middle: tl.tensor,
    FORMAT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """One block `(CONFIG.rows, outputs)`, or for pairs U and V. Values in a bar mean nothing."""
    # Adding a product of zeros gives the centres, and so the weights, the layout of a product's
    # rows. The weights then reach the tensor cores without passing through shared memory.
    no_weights = tl.zeros((16, CONFIG.outputs), tl.float16)
    zeros = tl.dot(tl.zeros((CONFIG.rows, 16), tl.float16), no_weights)
    centres = down.centre + tl.arange(0, CONFIG.rows) * down.filter.scale + tl.sum(zeros, 1)
    takes_both_ways = (strip.wide_end > 0) & (strip.wide_end < strip.end)
    gain = 1.0 / tl.maximum(strip.taps.filter.scale, 1.0)
    weighing = RowWeighing(down.filter, centres, gain, tl.where(takes_both_ways, 0.5, 1.0) * middle)
    sums = zeros, zeros
    if CONFIG.in_halves:
        sums = _add_wide_tiles(sums, strip, down, weighing, FORMAT, CONFIG)
    sums = _add_gathered_tiles(sums, strip, down, weighing, FORMAT, CONFIG)
    row_gains = normaliser(down, centres, CONFIG)
    return to_means(sums, row_gains[:, None], strip.gains[None, :], middle, FORMAT.kind)
