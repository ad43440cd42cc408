"""Cuts a block of labels into *runs*: pixels that follow each other and have the same label."""

from typing import NamedTuple

from numba.core import types

from ..common.compiler import Callback
from ..common.dtypes import PixelType, decode
from ..common.pointers import load, read_int, store, take, write
from ..common.vectors import bit_count, convert, full, lane_bits, lane_numbers, lowest_bit, where

BLOCK = 2**13  # pixels, whose labels and runs stay in the cache while many frames use them
MIN_MEAN_RUN = 4  # pixels; shorter runs are added faster one pixel at a time
NO_REGION = -1
LABEL_LANES = 16
COMPARED = 64  # labels at once, with their neighbours
# The fields of a run, which are int32.
LABEL, START, LENGTH, RUN_FIELDS = range(4)


class LabelBlock(NamedTuple):
    """Where a block's labels are, and where they and their runs go."""

    source: int  # the address of the frame's first label
    row_stride: int
    stride: int
    width: int
    start: int  # of the block, in pixels of the frame
    pixels: int
    regions: int
    longest: int  # run; longer ones are split
    labels: int  # for int32 labels, with room for COMPARED more
    runs: int
    found: int  # for the number of runs, or -1 if they are too short to be listed


@Callback
def find_runs(label: PixelType, block: LabelBlock) -> None:
    """Copy a block's labels, with NO_REGION for those that do not count, and list its runs."""
    labels, pixels, stride = block.labels, block.pixels, block.stride
    row, column = divmod(block.start, block.width)
    offsets = convert(lane_numbers(LABEL_LANES, 1), types.int64) * stride
    done = 0
    while done < pixels:
        source = block.source + (row * block.row_stride + column * stride) * label.itemsize
        at, length = 0, min(pixels - done, block.width - column)
        while at + LABEL_LANES <= length:
            many = decode(
                label, take(source, at * stride, label.bits, offsets, stride != 1), types.int64
            )
            many = where(convert(many, types.uint64) < block.regions, many, NO_REGION)
            store(labels, done + at, convert(many, types.int32))
            at += LABEL_LANES
        while at < length:
            one = decode(label, load(source, at * stride, label.bits, 1), types.int64)
            one = where(convert(one, types.uint64) < block.regions, one, NO_REGION)
            store(labels, done + at, convert(one, types.int32))
            at += 1
        done, row, column = done + length, row + 1, 0

    # The padding differs from every label, so the last run ends with the block.
    store(labels, pixels, full(NO_REGION - 1, types.int32, COMPARED))
    found = start = ends_seen = at = 0
    while at < pixels:
        these = load(labels, at, types.int32, COMPARED)
        ends = lane_bits(these != load(labels, at + 1, types.int32, COMPARED))
        ends_seen += bit_count(ends)
        if ends_seen * MIN_MEAN_RUN > BLOCK:
            found = -1
            break
        while ends:
            stop = at + lowest_bit(ends) + 1
            ends &= ends - 1
            region = read_int(labels, start, types.int32)
            while region != NO_REGION and start < stop:
                length = stop - start if stop - start < block.longest else block.longest
                write(block.runs, found * RUN_FIELDS + LABEL, types.int32, region)
                write(block.runs, found * RUN_FIELDS + START, types.int32, start)
                write(block.runs, found * RUN_FIELDS + LENGTH, types.int32, length)
                found, start = found + 1, start + length
            start = stop
        at += COMPARED
    write(block.found, 0, types.int64, found)
