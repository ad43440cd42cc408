"""The interface between the kernel that reads a stack and a reduction over time.

The kernel divides the pixels into *patches*: rectangles whose results stay in cache while all
frames go by. For each patch it calls a *reducer* on one *group* of a few frames after another,
always in dense rows. The *targets* are the tensors that the reducer writes. `totals.py` is a good
example.
"""

from typing import Any, Literal, NamedTuple

from numba.core import types

from ..common.compiler import Callback, inline
from ..common.dtypes import ReadConfig
from ..common.pointers import load, prefetch, read
from ..common.scratch import CACHE_LINE
from ..common.vectors import full

MAX_TARGETS = 6
PREFETCH_BYTES = 512  # how far ahead each frame is fetched


class FrameGroup(NamedTuple):
    """Some frames of one patch. Pitches count elements. Narrow rows are padded to a vector."""

    height: int
    width: int
    start: int  # the number of the first frame
    frames: int  # in this group
    stack_frames: int
    stack_pixels: int  # in each frame
    targets: tuple[int, ...]  # the address of each, or 0 for one that is not kept
    target_pitch: int
    pixels: int  # a table of each frame's address
    pitch: int
    onward: int  # for prefetching: elements from a frame's patch to what the next group reads
    flags: int  # a table of the address of each frame's mask
    flag_pitch: int
    scratch: int  # the reducer's own, which lasts through all groups of a patch
    overflow: int  # the address of a byte that the reducer sets to report an overflow


EXAMPLE_GROUP = FrameGroup._make([0] * len(FrameGroup._fields))._replace(targets=(0,) * MAX_TARGETS)


class TimeReducer(NamedTuple):
    """What to do with each `FrameGroup`. Give it to `kernel.plan_time_reduction`."""

    body: Callback[Any, [FrameGroup, float]]  # the float is passed through from the caller
    config: ReadConfig
    # "updated" targets are read and written, and "written" ones only written. A "series" target has
    # a time dimension of its own. It is never staged, so the reducer must handle narrow rows.
    targets: Literal["updated", "written", "series"]
    state_bytes: int = 0  # of `FrameGroup.scratch`, for each pixel
    # If given, `body` adds to zeroed scratch in place of the single target. After the last frame
    # `settle` is called once, with the real target and with those sums as its scratch.
    settle: "TimeReducer | None" = None


@inline
def locate(config: ReadConfig, group: FrameGroup, row: int, slot: int) -> tuple[int, int]:
    """The column to read for the vector at `slot`, and how far ahead of it to prefetch.

    The column equals `slot`, except that the last vector moves left to end with the row.
    """
    column = max(min(slot, group.width - config.lanes), 0)
    ahead = min(PREFETCH_BYTES // config.pixel.itemsize, group.width)
    if slot + ahead >= group.width:
        next_row = group.pitch if row + 1 < group.height else group.onward - row * group.pitch
        ahead += next_row - group.width
    return column, ahead


@inline
def fetch(
    config: ReadConfig, group: FrameGroup, frame: int, row: int, column: int, ahead: int
) -> tuple[Any, Any]:
    """Load a vector of one frame's bits, and a vector that says which lanes the mask keeps."""
    pixels, at = read(group.pixels, frame, types.int64), row * group.pitch + column
    for line in range(0, config.lanes, CACHE_LINE // config.pixel.itemsize):
        prefetch(pixels, at + ahead + line, config.pixel.bits)
    use = full(1, types.uint8, config.lanes)
    if config.masked:
        flags, flag = read(group.flags, frame, types.int64), row * group.flag_pitch + column
        prefetch(flags, flag + PREFETCH_BYTES, types.uint8)
        use = load(flags, flag, types.uint8, config.lanes)
    return load(pixels, at, config.pixel.bits, config.lanes), use != 0
