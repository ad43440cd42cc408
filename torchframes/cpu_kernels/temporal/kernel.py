"""Walks a stack patch by patch, and each patch through time, calling an op on dense rows.

The walk knows bytes only, so it is compiled once for all ops and dtypes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numba.core import types
from numpy.typing import NDArray

from ...core.layout import TensorSpec
from ..common.compiler import Kernel, NoConstants, inline
from ..common.copies import Block
from ..common.pointers import address_of, call, read, with_item, write
from ..common.threads import run_shared
from ..tiles.plan import CACHE_LINE
from .patches import COVER_BYTES, Op, Source, Walk, plan_stack
from .visits import ANY_VISIT, MAX_TARGETS, Visit

Targets = Sequence[torch.Tensor | None]
Run = Callable[[Targets, torch.Tensor, torch.Tensor | None, torch.Tensor | None, float], bool]

_COLS, _ROWS = range(2)  # the first of `Walk.axes`
_SIZE, _FRAMES, _MASK, _TARGET, _SHIFT, _SCALE, _STEP, _PARTS, _PERIOD = range(9)  # their fields
_ITEMSIZE, _COPY, _PLACE = range(3)  # those of `Walk.targets`
_FLAGS = np.array([0, 1], np.uint8)


class Addresses(NamedTuple):
    frames: int
    mask: int  # of one true flag if there is no mask
    shifts: int  # or 0
    false: int  # of one false flag
    op: int  # a callback `(Visit, argument)`
    border_op: int  # its masked variant, for pixels that only some frames cover
    settle: int  # or 0


class Rectangle(NamedTuple):
    """Part of a patch."""

    top: int
    bottom: int
    left: int
    right: int


class Cover(NamedTuple):
    """Where a frame and its mask would have the patch's corner, and what the frame covers."""

    frames: int
    mask: int
    top: int
    bottom: int
    left: int
    right: int


@inline
def _span(walk: Walk, axis: int, patch: int) -> tuple[int, int]:
    """Where a patch starts along one axis, and its length."""
    axes = walk.axes
    size, step, parts = axes[axis, _SIZE], axes[axis, _STEP], axes[axis, _PARTS]
    index = patch // axes[axis, _PERIOD] % parts
    return index * step, step if index + 1 < parts else size - index * step


@inline
def _shifted(walk: Walk, patch: int, shifts: int, cover: Cover) -> Cover:
    """Move a frame that covers the whole patch by the pair at `shifts`."""
    frames, mask, top, bottom, left, right = cover
    axes, missed = walk.axes, False
    for axis in range(len(axes)):
        size, scale = axes[axis, _SIZE], axes[axis, _SCALE]
        if scale:
            reach = size // scale
            shift = scale * max(-reach, min(read(shifts, axes[axis, _SHIFT], types.int64), reach))
            start, length = _span(walk, axis, patch)
            first, end = max(shift - start, 0), min(size + shift - start, length)
            frames -= shift * axes[axis, _FRAMES]
            mask -= shift * axes[axis, _MASK]
            missed |= first >= end
            if axis == _COLS:
                left, right = first, end
            elif axis == _ROWS:
                top, bottom = first, end
    return Cover(frames, mask, top, 0 if missed else bottom, left, right)


@inline
def _covered(cover: int, part: Rectangle) -> Rectangle:
    """What the `Cover` at an address has in common with `part`."""
    return Rectangle(
        max(part.top, read(cover, 2, types.int64)),
        min(part.bottom, read(cover, 3, types.int64)),
        max(part.left, read(cover, 4, types.int64)),
        min(part.right, read(cover, 5, types.int64)),
    )


@inline
def _part(walk: Walk, inner: Rectangle, height: int, width: int, number: int) -> Rectangle:
    """Number 0 is what all frames cover, and 1 to 4 its borders. Each holds a vector or nothing."""
    top = max(inner.top, walk.least_rows) if inner.top else 0
    left = max(inner.left, walk.least_cols) if inner.left else 0
    bottom = min(inner.bottom, height - walk.least_rows) if inner.bottom < height else height
    right = min(inner.right, width - walk.least_cols) if inner.right < width else width
    if bottom - top < walk.least_rows or right - left < walk.least_cols:
        top = bottom = height
    if number == 0:
        return Rectangle(top, bottom, left, right)
    if number == 1:
        return Rectangle(0, top, 0, width)
    if number == 2:
        return Rectangle(bottom, height, 0, width)
    if number == 3:
        return Rectangle(top, bottom, 0, left)
    return Rectangle(top, bottom, right, width)


@inline
def _present(
    walk: Walk,
    source: Source,
    addresses: Addresses,
    scratch: int,
    part: Rectangle,
    start: int,
    count: int,
    border: bool,
    is_mask: int,
) -> int:
    """Fill a source's table for a visit, staging what needs it. Returns how many frames it has."""
    base = addresses.mask if is_mask else addresses.frames
    height, width, size = part.bottom - part.top, part.right - part.left, source.itemsize
    # A mask that all frames share is staged once for the patch.
    shared = source.time == 0 and addresses.shifts == 0
    present = 0
    for frame in range(count):
        cover = scratch + walk.covers + frame * COVER_BYTES
        top, bottom, left, right = _covered(cover, part)
        if top >= bottom or left >= right:
            continue
        corner = read(cover, is_mask, types.int64) + top * source.rows + left * source.cols
        address = origin = base + corner * size
        if border or source.staged:
            address = scratch + source.slabs + (0 if shared else present * walk.slab * size)
            if border and is_mask:
                blank = Block(addresses.false, 0, 0)
                call(source.copy, Block(address, walk.line, 1), blank, height, width)
            if source.interleaved:
                for row in range(0 if frame else height):
                    to = Block(address + row * walk.line * size, walk.slab, 1)
                    block = Block(origin + row * source.rows * size, source.time, source.cols)
                    call(source.copy, to, block, count, width)
            elif not shared or start + frame == 0:
                inset = (top - part.top) * walk.line + left - part.left
                to = Block(address + inset * size, walk.line, 1)
                block = Block(origin, source.rows, source.cols)
                call(source.copy, to, block, bottom - top, right - left)
        write(scratch + source.table, present, types.int64, address)
        present += 1
    return present


@inline
def _move_targets(
    walk: Walk,
    targets: tuple[int, ...],
    scratch: int,
    start: int,
    height: int,
    width: int,
    inward: bool,
) -> None:
    """Copy the patch that begins at element `start` of each target to scratch, or back."""
    for index in range(len(walk.targets)):
        size, copy = walk.targets[index, _ITEMSIZE], walk.targets[index, _COPY]
        if size:
            home = Block(
                targets[index] + start * size, walk.axes[_ROWS, _TARGET], walk.axes[_COLS, _TARGET]
            )
            staged = Block(scratch + walk.targets[index, _PLACE], walk.line, 1)
            call(copy, staged if inward else home, home if inward else staged, height, width)


@Kernel
def _walk_patches(
    _: NoConstants,
    walk: Walk,
    addresses: Addresses,
    targets: tuple[int, ...],
    argument: float,
    buffer: NDArray[np.uint8],
    first_patch: int,
    end_patch: int,
) -> None:
    scratch = (address_of(buffer) + CACHE_LINE - 1) & -CACHE_LINE
    axes, frames, mask = walk.axes, walk.frames, walk.mask
    own = scratch + walk.own
    alarm = address_of(buffer) + len(buffer) - 1  # aligning scratch never takes the last byte
    write(alarm, 0, types.uint8, 0)
    target_pitch = walk.line if walk.stages_targets else axes[_ROWS, _TARGET]

    for patch in range(first_patch, end_patch):
        frames_start = mask_start = target_start = 0
        for axis in range(len(axes)):
            position = _span(walk, axis, patch)[0]
            frames_start += position * axes[axis, _FRAMES]
            mask_start += position * axes[axis, _MASK]
            target_start += position * axes[axis, _TARGET]
        width, height = _span(walk, _COLS, patch)[1], _span(walk, _ROWS, patch)[1]
        if walk.loads_targets:
            _move_targets(walk, targets, scratch, target_start, height, width, True)
        homes = targets
        for index in range(len(walk.targets)):
            home = targets[index] + target_start * walk.targets[index, _ITEMSIZE]
            staged = scratch + walk.targets[index, _PLACE]
            homes = with_item(homes, index, staged if walk.stages_targets else home)
        for byte in range(walk.slab * walk.own_bytes if addresses.settle else 0):
            write(own, byte, types.uint8, 0)

        for start in range(0, walk.stack_frames, walk.group):
            count = min(walk.group, walk.stack_frames - start)
            inner = Rectangle(0, height, 0, width)
            for frame in range(count):
                time, entry = start + frame, scratch + walk.covers + frame * COVER_BYTES
                pixels, flags = frames_start + time * frames.time, mask_start + time * mask.time
                cover = Cover(pixels, flags, 0, height, 0, width)
                if addresses.shifts:
                    cover = _shifted(walk, patch, addresses.shifts + 16 * time, cover)
                for field in range(len(cover)):
                    write(entry, field, types.int64, cover[field])
                inner = _covered(entry, inner)

            for number in range(5 if addresses.shifts else 1):
                part, border = _part(walk, inner, height, width, number), number > 0
                rows, cols = part.bottom - part.top, part.right - part.left
                if rows <= 0 or cols <= 0:
                    continue
                present = 0
                for is_mask in range(2 if border or addresses.op == addresses.border_op else 1):
                    source = mask if is_mask else frames
                    present = _present(
                        walk, source, addresses, scratch, part, start, count, border, is_mask
                    )
                if present == 0:
                    continue
                pitch = walk.line if addresses.settle else target_pitch
                corner, corners = part.top * pitch + part.left, targets
                for index in range(len(walk.targets)):
                    size, address = walk.targets[index, _ITEMSIZE], homes[index]
                    if addresses.settle:
                        size, address = walk.own_bytes, own
                    corners = with_item(corners, index, address + corner * size if size else 0)
                onward = walk.group * frames.time
                if start + count == walk.stack_frames:
                    onward = (height - 1) * frames.rows + width - start * frames.time
                visit = Visit(
                    height=1 if walk.flat else rows,
                    width=rows * cols if walk.flat else cols,
                    start=start,
                    frames=present,
                    stack_frames=walk.stack_frames,
                    stack_pixels=walk.stack_pixels,
                    targets=corners,
                    target_pitch=pitch,
                    pixels=scratch + frames.table,
                    pitch=walk.line if border or frames.staged else frames.rows,
                    onward=0 if border or frames.staged else onward,
                    flags=scratch + mask.table,
                    flag_pitch=walk.line if border or mask.staged else mask.rows,
                    scratch=own,
                    alarm=alarm,
                )
                call(addresses.border_op if border else addresses.op, visit, argument)

        if addresses.settle:
            rows, cols = (1, height * width) if walk.flat else (height, width)
            whole = Visit(
                rows, cols, 0, 0, 0, 0, homes, target_pitch, 0, walk.line, 0, 0, 0, own, alarm
            )
            call(addresses.settle, whole, argument)
        if walk.stages_targets:
            _move_targets(walk, targets, scratch, target_start, height, width, False)


def _address(tensor: torch.Tensor | None, otherwise: int = 0) -> int:
    return otherwise if tensor is None else tensor.data_ptr()


def plan_walk(
    op: Op,
    targets: Sequence[TensorSpec | None],
    frames: TensorSpec,
    mask: TensorSpec | None,
    shifted: bool = False,
) -> Run:
    """A function of `(targets, frames, mask, shifts, argument)` that lie as these do.

    The targets all have the same strides. `argument` is handed to the op. The function returns
    whether the op set `Visit.alarm`.
    """
    itemsizes = [0 if target is None else target.itemsize for target in targets]
    strides = next(target for target in targets if target is not None).stride()
    walk, patches, scratch_bytes = plan_stack(op, itemsizes, strides, frames, mask, shifted)

    def compiled(masked: bool) -> int:
        return op.body.address(replace(op.how, masked=masked), ANY_VISIT, 0.0)

    ops = compiled(mask is not None), compiled(True) if mask is not None or shifted else 0
    settle = op.settle.body.address(op.settle.how, ANY_VISIT, 0.0) if op.settle else 0
    walk_patches, elements = _walk_patches.bind(NoConstants()), frames.numel()
    false, absent = _FLAGS.ctypes.data, (0,) * (MAX_TARGETS - len(targets))

    def run(
        targets: Targets,
        frames: torch.Tensor,
        mask: torch.Tensor | None,
        shifts: torch.Tensor | None,
        argument: float,
    ) -> bool:
        alarms = []

        def walk_share(start: int, stop: int) -> None:
            inputs = frames.data_ptr(), _address(mask, false + 1), _address(shifts)
            outputs = (*map(_address, targets), *absent)
            scratch = np.empty(scratch_bytes, np.uint8)
            addresses = Addresses(*inputs, false, *ops, settle)
            walk_patches(walk, addresses, outputs, float(argument), scratch, start, stop)
            alarms.append(scratch[-1])

        run_shared(walk_share, patches, elements)
        return any(alarms)

    return run
