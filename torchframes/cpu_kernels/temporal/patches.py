"""Cuts the pixels of a stack into patches, and decides what must pass through scratch.

A *patch* is a rectangle over two of the frames' dimensions, small enough that what an op keeps of
it stays in cache while all frames go by. A tensor whose rows in a patch are not dense is *staged*:
copied to scratch, a patch at a time. No pixel's result depends on the cut.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.layout import TensorSpec, ceil_div
from ..common.compiler import Callback
from ..common.copies import copier
from ..tiles.plan import CACHE_LINE
from .visits import Reading, Visit

GROUP_FRAMES = 8  # read side by side, between two updates of the targets
INTERLEAVED_GROUP_FRAMES = 64  # the same where time is innermost, so as to use whole cache lines
PATCH_BYTES = 3 * 2**17  # of the targets and scratch of one patch
MIN_PATCH = 1024  # pixels, so that frames still stream from memory
MAX_OWN_BYTES = 2**21  # of an op's own scratch, for which a patch shrinks below that
MIN_PATCHES = 8  # so that small frames also make work for many threads
COVER_BYTES = 48  # of one frame's `Cover`


class Op(NamedTuple):
    """What to do with the frames of each `Visit`."""

    body: Callback[Any, [Visit, float]]
    how: Reading
    # A "series" has a result for each frame, so it is never staged, even if narrower than a vector.
    targets: Literal["updated", "written", "series"]
    own_bytes: int = 0  # of scratch, for each pixel
    # With this, `body` adds to zeroed scratch instead of the one target. After the last frame
    # `settle` visits the target, with that scratch as its `Visit.scratch`.
    settle: "Op | None" = None


class Axis(NamedTuple):
    """One dimension of the pixels, with its stride in elements in each tensor."""

    size: int
    frames: int
    mask: int
    target: int
    shift: int = 0  # the column of `shifts` that moves it
    scale: int = 0  # elements for each step of that shift; 0 if it does not move


class Cut(NamedTuple):
    """How patches divide an `Axis`. The last one takes all that is left."""

    step: int
    parts: int
    period: int  # patches between two steps


_UNIT = Axis(1, 0, 0, 0)
_FRAMES, _MASK, _TARGET = (Axis._fields.index(name) for name in ("frames", "mask", "target"))


class Source(NamedTuple):
    """The frames or the mask."""

    itemsize: int
    copy: int  # the address of its `copier`
    time: int  # strides
    rows: int
    cols: int
    staged: int
    interleaved: int  # whether time is its innermost dimension
    table: int  # where in scratch each frame's address is
    slabs: int  # and the staged frames


class Walk(NamedTuple):
    """What the kernel needs to know of the shapes."""

    axes: NDArray[np.int64]  # an `Axis` and its `Cut` a row: columns, rows, then the others
    targets: NDArray[np.int64]  # of each: its itemsize or 0, its `copier`, its place in scratch
    frames: Source
    mask: Source
    stack_frames: int
    stack_pixels: int
    group: int
    flat: int  # whether rows are so narrow that a patch is taken as one row
    least_rows: int  # of a rectangle that holds a vector
    least_cols: int
    line: int  # elements in a staged row
    slab: int  # and in a staged patch
    loads_targets: int
    stages_targets: int
    covers: int  # places in scratch
    own: int
    own_bytes: int


class Plan(NamedTuple):
    walk: Walk
    patches: int
    scratch_bytes: int  # for each thread


def _merged_axes(
    shape: Sequence[int], strides: Sequence[Sequence[int]], shifted: bool
) -> list[Axis]:
    """At least two axes, innermost in the target first. Those that step evenly are joined."""
    axes = [Axis(*axis) for axis in zip(shape, *strides, strict=True)]
    if shifted:
        axes[-2:] = (axis._replace(shift=i, scale=1) for i, axis in enumerate(axes[-2:]))
    merged: list[Axis] = []
    for axis in sorted((a for a in axes if a.size > 1 or a.scale), key=lambda a: a.target):
        inner = merged[-1] if merged else None
        if inner and not inner.scale and axis[1:4] == tuple(s * inner.size for s in inner[1:4]):
            size, scale = axis.size * inner.size, axis.scale * inner.size
            merged[-1] = inner._replace(size=size, shift=axis.shift, scale=scale)
        else:
            merged.append(axis)
    return merged + [_UNIT] * (2 - len(merged))


def _is_dense(tensor: int, cols: Axis, rows: Axis, lanes: int) -> bool:
    """Whether vectors can read a tensor's patch where it lies."""
    if cols.size >= lanes:
        return cols[tensor] == 1
    return cols[tensor] == 1 and rows[tensor] == cols.size and cols.size * rows.size >= lanes


def _innermost(tensor: int, axes: Sequence[Axis]) -> Axis | None:
    moving = (axis for axis in axes if axis.size > 1 and axis[tensor])
    return min(moving, key=lambda axis: axis[tensor], default=None)


def _patch_axes_first(axes: list[Axis], op: Op, passes: dict[int, int]) -> list[Axis]:
    """Choose the columns and rows of a patch. `passes` counts the visits to each tensor."""

    lanes = op.how.lanes

    def cost(pair: tuple[int, ...]) -> tuple[float, int]:
        cols, rows = (axes[index] for index in pair)
        area = min(cols.size * rows.size, MIN_PATCH)
        width = area if cols.size < lanes else min(cols.size, MIN_PATCH)
        copies = passes[_FRAMES] * (128 / area + 16 / width)  # starting a visit, and a row
        for tensor, count in passes.items():
            if not _is_dense(tensor, cols, rows, lanes):
                wastes_lines = _innermost(tensor, axes) not in (cols, rows, None)
                copies += count * (4 if wastes_lines else 1 + (cols.size < lanes))
        return copies, rows.frames

    pairs = list(itertools.permutations(range(len(axes)), 2))
    if op.targets == "series":
        pairs = [(0, rows) for rows in range(1, len(axes) if axes[0].size >= lanes else 2)]
    best = min(pairs, key=cost)
    return [axes[i] for i in best] + [axis for i, axis in enumerate(axes) if i not in best]


def _patch_shape(cols: Axis, rows: Axis, area: int, lanes: int) -> tuple[int, int]:
    """Rows as long as can be, unless a tensor lies across them and needs long columns too."""
    crosswise = any(0 < rows[tensor] < cols[tensor] for tensor in (_FRAMES, _MASK, _TARGET))
    longest = max(math.isqrt(area), area // rows.size) if crosswise else area
    unit = CACHE_LINE if longest >= CACHE_LINE else lanes
    width = min(cols.size, ceil_div(ceil_div(cols.size, ceil_div(cols.size, longest)), unit) * unit)
    height = max(area // width, ceil_div(lanes, width))
    if crosswise and height > CACHE_LINE // 2:
        height = round(height / CACHE_LINE) * CACHE_LINE
    return min(height, rows.size), width


def _cuts(axes: Sequence[Axis], steps: Sequence[int], least: Sequence[int]) -> list[Cut]:
    """Patches that follow each other are neighbours in the frames, and none is below `least`."""
    cuts, period = {}, 1
    for i in sorted(range(len(axes)), key=lambda i: axes[i].frames * steps[i]):
        cuts[i] = Cut(steps[i], ceil_div(axes[i].size - least[i] + 1, steps[i]), period)
        period *= cuts[i].parts
    return [cuts[i] for i in range(len(axes))]


class _Scratch:
    """Hands out places in a thread's scratch."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        start = self.size
        self.size += ceil_div(size, CACHE_LINE) * CACHE_LINE
        return start


def plan_stack(
    op: Op,
    itemsizes: Sequence[int],
    target_strides: Sequence[int],
    frames: TensorSpec,
    mask: TensorSpec | None,
    shifted: bool,
) -> Plan:
    """`itemsizes` has one entry for each target, which is 0 if that is not kept."""
    (count, *shape), lanes = frames.shape, op.how.lanes
    frames_time, *frames_strides = frames.stride()
    mask_time, *mask_strides = [0] * len(frames.shape) if mask is None else mask.stride()
    passes = {_FRAMES: count, _TARGET: 2 * int(np.count_nonzero(itemsizes))}
    if mask is not None:
        passes[_MASK] = count if mask_time or shifted else 1
    axes = _merged_axes(shape, (frames_strides, mask_strides, target_strides), shifted)
    cols, rows, *others = axes = _patch_axes_first(axes, op, passes)
    staged = {tensor for tensor in passes if not _is_dense(tensor, cols, rows, lanes)}
    if op.targets == "series":
        staged.discard(_TARGET)

    def is_interleaved(tensor: int, time: int) -> bool:
        innermost = _innermost(tensor, axes)
        return innermost is not None and 0 < time < innermost[tensor] and count > 1

    interleaved = is_interleaved(_FRAMES, frames_time) or is_interleaved(_MASK, mask_time)
    group = min(count, GROUP_FRAMES)
    if interleaved:  # even groups, since a short last one could not be transposed in registers
        group = ceil_div(count, ceil_div(count, INTERLEAVED_GROUP_FRAMES))
    pixels, itemsize = math.prod(shape), frames.itemsize
    slab_bytes = itemsize * (_FRAMES in staged) + (_MASK in staged)
    area = PATCH_BYTES // (sum(itemsizes) + op.own_bytes + group * slab_bytes or 1)
    area = max(min(area, pixels // MIN_PATCHES), MIN_PATCH)
    area = max(min(area, MAX_OWN_BYTES // max(op.own_bytes, 1)), lanes)
    height, width = _patch_shape(cols, rows, area, lanes)

    flat = cols.size < lanes
    least_rows, least_cols = min(rows.size, ceil_div(lanes, width)), min(cols.size, lanes)
    ones = [1] * len(others)
    cuts = _cuts(axes, [width, height, *ones], [least_cols, least_rows, *ones])
    widest, tallest = (
        max(cut.step, axis.size - cut.step * (cut.parts - 1))
        for axis, cut in zip(axes[:2], cuts[:2], strict=True)
    )
    # An odd number of vectors keeps a staged column out of a single set of the cache.
    line = widest if flat else (ceil_div(widest, lanes) | 1) * lanes
    slab = (ceil_div(tallest * line, lanes) | 1) * lanes
    scratch = _Scratch()

    def source(tensor: int, size: int, time: int) -> Source:
        table = scratch.take(8 * group)
        slabs = scratch.take(group * slab * size if shifted or tensor in staged else 0)
        flags = int(tensor in staged), int(is_interleaved(tensor, time) and not shifted)
        return Source(size, copier(size), time, rows[tensor], cols[tensor], *flags, table, slabs)

    targets = [
        (size, size and copier(size), scratch.take(slab * size * (_TARGET in staged)))
        for size in itemsizes
    ]
    walk = Walk(
        axes=np.array([axis + cut for axis, cut in zip(axes, cuts, strict=True)], np.int64),
        targets=np.array(targets, np.int64),
        frames=source(_FRAMES, itemsize, frames_time),
        mask=source(_MASK, 1, mask_time),
        stack_frames=count,
        stack_pixels=pixels,
        group=group,
        flat=int(flat),
        least_rows=least_rows,
        least_cols=least_cols,
        line=line,
        slab=slab,
        loads_targets=int(_TARGET in staged and op.targets == "updated"),
        stages_targets=int(_TARGET in staged),
        covers=scratch.take(COVER_BYTES * group),
        own=scratch.take(slab * op.own_bytes),
        own_bytes=op.own_bytes,
    )
    return Plan(walk, math.prod(cut.parts for cut in cuts), scratch.size + CACHE_LINE)
