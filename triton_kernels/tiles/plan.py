"""Turns a tile job into launches, and keeps them for the next frames that lie the same way."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchframes.core.layout import (
    UNIT,
    Dim,
    TensorSpec,
    Tiling,
    ceil_div,
    describe,
    sums_exactly,
    value_range,
)

from ..common.launch import Launch, as_constants, describe_device, fraction
from . import gather_tuning, kernel, vector_tuning
from .config import Cut, Job, Memory

Run = Callable[[torch.Tensor, torch.Tensor | None, Sequence[torch.Tensor]], None]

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


def _plan_in_slices(
    frames: TensorSpec,
    mask: TensorSpec | None,
    tilings: tuple[Tiling, Tiling],
    outs: Sequence[TensorSpec],
    correction: int,
) -> Run:
    """For a batch that is too much for one launch, take its shortest dimension in equal slices."""
    size, dim = min((size, dim) for dim, size in enumerate(frames.shape[:-2]) if size > 1)
    has_too_many_dims = (
        len(
            describe(
                frames.shape,
                frames.strides,
                None if mask is None else mask.strides,
                outs[0].strides,
            ).batch
        )
        > 2
    )
    step = 1 if has_too_many_dims else ceil_div(size, 2)
    slices = [(dim, start, min(step, size - start)) for start in range(0, size, step)]
    plan = functools.cache(plan_tile_stats)  # most slices lie alike
    runs = [
        plan(
            frames.narrow(*at),
            mask and mask.narrow(*at),
            tilings,
            tuple(out.narrow(dim, 0, at[2]) for out in outs),
            correction,
        )
        for at in slices
    ]

    def run(frames: torch.Tensor, mask: torch.Tensor | None, outs: Sequence[torch.Tensor]) -> None:
        mask = None if mask is None else mask.expand(frames.shape)
        for at, run_slice in zip(slices, runs, strict=True):
            own_mask = None if mask is None else mask.narrow(*at)
            run_slice(frames.narrow(*at), own_mask, [out.narrow(*at) for out in outs])

    return run


def plan_tile_stats(
    frames: TensorSpec,
    mask: TensorSpec | None,
    tilings: tuple[Tiling, Tiling],
    outs: Sequence[TensorSpec],
    correction: int,
) -> Run:
    """`run(frames, mask, outs)` fills `(mean,)` or `(mean, std, min, max, count)`.

    The outputs all have the same strides. `mask` has the frames' shape, and nothing is empty.
    """
    layout = describe(
        frames.shape, frames.strides, None if mask is None else mask.strides, outs[0].strides
    )
    rows, cols = tilings[::-1] if layout.transposed else tilings
    memory = Memory(
        frames.address, frames.ragged, None if mask is None or mask.ragged else mask.address
    )
    job = Job(
        layout,
        rows,
        cols,
        frames.dtype,
        memory,
        mask is not None,
        len(outs) > 1,
        describe_device(frames.device),
    )
    cut = vector_tuning.choose_cut(job)
    if cut is None:
        job = gather_tuning.with_channels(job)
        cut = gather_tuning.choose_cut(job)
    slots = job.tile_count * job.layout.channels.size * cut.row_parts * cut.col_parts
    if len(job.layout.batch) > 2 or slots > MAX_SLOTS:
        return _plan_in_slices(frames, mask, tilings, outs, correction)
    return Plan(job, cut, correction)
