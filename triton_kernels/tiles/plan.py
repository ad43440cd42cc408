"""Turns a tile job into launches, and keeps them for the next frames that lie the same way."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from torchframes.core.layout import (
    UNIT,
    Dim,
    Placement,
    Tiling,
    ceil_div,
    describe,
    placement,
    sums_exactly,
    value_range,
)

from ..common.launch import Launch, as_constants, describe_device, fraction
from . import gather_tuning, kernel, vector_tuning
from .config import Cut, Job, Memory

MAX_SLOTS = 2**31 - 2**10  # pieces in one launch, whose indices are 32-bit
OUT_STRIDES = [f"out_{name}_stride" for name in ("outer", "inner", "channel", "row", "col")]
NO_OUTS = (None,) * 5


def _axis_arguments(axis: str, tiling: Tiling, parts: int) -> dict[str, int]:
    whole, rest = divmod(tiling.extent, tiling.tiles)
    return {
        f"{axis}_whole": whole,
        f"{axis}_ratio": fraction(rest, tiling.tiles),
        f"{axis}_parts": parts,
        f"{axis}_slots": tiling.tiles * parts,
        f"per_{axis}_slots": fraction(1, tiling.tiles * parts),
    }


def _fits_float32(job: Job) -> bool:
    """Whether a whole tile's sum is a float32, or exactly one."""
    if sums_exactly(job.dtype):
        lowest, highest = value_range(job.dtype)
        return job.row_tiling.largest * job.col_tiling.largest * max(-lowest, highest) <= 2**24
    return job.dtype.is_floating_point and job.dtype.itemsize < 8 and not job.stats


def _reduce_launch(job: Job, cut: Cut, dims: Sequence[Dim], common: dict[str, Any]) -> Launch:
    outer, inner, channels, rows, cols = dims
    shape = cut.shape
    groups = ceil_div(inner.size, cut.repeats)
    frame_slots = job.row_tiling.tiles * cut.row_parts * job.col_tiling.tiles * cut.col_parts
    bundles = channels.size // shape.channels
    slots = outer.size * groups * frame_slots * bundles
    part_height = ceil_div(job.row_tiling.largest, cut.row_parts)
    span = 1 + sum((dim.size - 1) * dim.frames for dim in dims)
    across, steps = 1, ceil_div(part_height, shape.row_lanes)
    if shape.gather:
        across = ceil_div(cut.part_width, shape.gather.run)
        steps = ceil_div(ceil_div(part_height, shape.gather.depth) * across, shape.lanes)
    arguments = dict(
        common,
        **_axis_arguments("row", job.row_tiling, cut.row_parts),
        **_axis_arguments("col", job.col_tiling, cut.col_parts),
        slots=slots,
        height=rows.size,
        part_height=part_height,
        row_stride=rows.frames,
        mask_row_stride=rows.mask,
        most_steps=steps,
        width=cols.size,
        part_width=cut.part_width,
        col_stride=cols.frames,
        mask_col_stride=cols.mask,
        inner=inner.size,
        repeats=cut.repeats,
        groups=groups,
        per_groups=fraction(1, groups),
        inner_stride=inner.frames,
        mask_inner_stride=inner.mask,
        outer_stride=outer.frames,
        mask_outer_stride=outer.mask,
        bundles=bundles,
        per_bundles=fraction(1, bundles),
        channel_stride=channels.frames,
        mask_channel_stride=channels.mask,
        units_across=across,
        per_units_across=fraction(1, across),
        guarded_span=span if job.memory.ragged else 0,
        field_stride=job.frame_count * channels.size * frame_slots,
        fits_float32=int(_fits_float32(job)),
        PIECES=shape.pieces,
        ROW_LANES=shape.row_lanes,
        LANES=shape.lanes,
        VECTOR=shape.vector,
        UNROLL=shape.unroll,
        GUARDED=shape.guarded,
        PACKED=shape.packed,
        DRIFTS=shape.drifts,
        GATHER=shape.gather and as_constants(shape.gather),
        PIXEL_STRIDE=job.layout.pixel_stride,
        CHANNELS=shape.channels,
    )
    programs = ceil_div(slots, shape.pieces)
    return Launch(kernel.reduce_pieces, programs, arguments, shape.warps, shape.registers)


def _merge_launch(sizes: Sequence[int], parts: int, common: dict[str, Any]) -> Launch:
    lanes = 8 if parts <= 32 else 256
    _, inner, channels, tile_rows, tile_cols = sizes
    arguments = dict(
        common,
        tiles=math.prod(sizes),
        parts=parts,
        inner=inner,
        channels=channels,
        tile_rows=tile_rows,
        tile_cols=tile_cols,
        TILES=256 // lanes,
        PARTS=lanes,
    )
    return Launch(kernel.merge_pieces, ceil_div(math.prod(sizes), 256 // lanes), arguments, 8)


class Plan:
    """The launches for one job."""

    def __init__(self, job: Job, cut: Cut, correction: int) -> None:
        layout = job.layout
        dims = *(UNIT, UNIT, *layout.batch)[-2:], layout.channels, layout.rows, layout.cols
        sizes = *(dim.size for dim in dims[:3]), job.row_tiling.tiles, job.col_tiling.tiles
        lowest, highest = value_range(job.dtype)
        common = dict(
            zip(OUT_STRIDES, (dim.out for dim in dims), strict=True),
            correction=correction,
            STATS=job.stats,
            LOWEST=lowest,
            HIGHEST=highest,
            ARCH=job.device.arch,
        )
        parts = cut.row_parts * cut.col_parts
        self.merge = _merge_launch(sizes, parts, common) if parts > 1 else None
        self.scratch = job.fields * math.prod(sizes) * parts
        if self.merge:
            for i, name in enumerate(OUT_STRIDES):
                common[name] = parts * math.prod(sizes[i + 1 :])
        self.reduce = _reduce_launch(job, cut, dims, common)

    def __call__(
        self, frames: torch.Tensor, mask: torch.Tensor | None, outs: Sequence[torch.Tensor]
    ) -> None:
        # The usual call, by the shortest way: on one frame each Python call shows in the time.
        packed = self.reduce.packed
        if packed is not None and self.merge is None and packed.run((frames, mask, *outs)):
            return
        unused = NO_OUTS[len(outs) :]
        if self.merge is None:
            self.reduce.run((frames, mask, None, *outs, *unused))
        else:
            partials = frames.new_empty(self.scratch, dtype=torch.int64)
            self.reduce.run((frames, mask, partials, *NO_OUTS))
            self.merge.run((frames, partials, *outs, *unused))


@functools.lru_cache(maxsize=1024)
def _plan(
    frames: Placement,
    mask: Placement | None,
    tilings: tuple[Tiling, Tiling],
    out_strides: tuple[int, ...],
    stats: bool,
    correction: int,
) -> Plan | None:
    """None if the batch is too much for one launch."""
    shape, strides, dtype, device, address, ragged = frames
    mask_strides = mask_address = None
    if mask is not None:
        _, mask_strides, _, _, mask_address, mask_ragged = mask
        mask_address = None if mask_ragged else mask_address
    layout = describe(shape, strides, mask_strides, out_strides)
    rows, cols = tilings[::-1] if layout.transposed else tilings
    memory = Memory(address, ragged, mask_address)
    job = Job(layout, rows, cols, dtype, memory, mask is not None, stats, describe_device(device))
    cut = vector_tuning.choose_cut(job)
    if cut is None:
        job = gather_tuning.with_channels(job)
        cut = gather_tuning.choose_cut(job)
    slots = job.tile_count * job.layout.channels.size * cut.row_parts * cut.col_parts
    if len(job.layout.batch) > 2 or slots > MAX_SLOTS:
        return None
    return Plan(job, cut, correction)


def find_plan(
    frames: torch.Tensor,
    mask: torch.Tensor | None,
    tilings: tuple[Tiling, Tiling],
    outs: Sequence[torch.Tensor],
    correction: int,
) -> Plan | None:
    """What `reduce_tiles` runs for tensors placed as these are, if one plan does it all."""
    places = placement(frames), None if mask is None else placement(mask)
    return _plan(*places, tilings, outs[0].stride(), len(outs) > 1, correction)


def _reduce_in_slices(
    frames: torch.Tensor,
    mask: torch.Tensor | None,
    tilings: tuple[Tiling, Tiling],
    outs: Sequence[torch.Tensor],
    correction: int,
) -> None:
    """Halve the shortest batch dimension, which ends in the fewest launches."""
    _, dim = min((size, dim) for dim, size in enumerate(frames.shape[:-2]) if size > 1)
    masks = (None, None) if mask is None else mask.chunk(2, dim)
    halves = (tensor.chunk(2, dim) for tensor in (frames, *outs))
    for half_mask, half, *half_outs in zip(masks, *halves, strict=True):
        reduce_tiles(half, half_mask, tilings, half_outs, correction)


def reduce_tiles(
    frames: torch.Tensor,
    mask: torch.Tensor | None,
    tilings: tuple[Tiling, Tiling],
    outs: Sequence[torch.Tensor],
    correction: int,
) -> None:
    """Fill `(mean,)` or `(mean, std, min, max, count)`, which all have the same strides.

    `mask` has the frames' shape. Nothing may be empty.
    """
    plan = find_plan(frames, mask, tilings, outs, correction)
    if plan is None:
        _reduce_in_slices(frames, mask, tilings, outs, correction)
    else:
        plan(frames, mask, outs)
