"""Tile means and statistics in one read.

A *piece* is a tile, or part of a large one, and has lanes of its own. In `tile_walks` they lie
`LANES` side by side, each `VECTOR` elements wide, in `ROW_LANES` rows, and step down together. In
`tile_gathers`, which serves where wide loads do not, they take the piece's pixels in turn.
Sizes are run-time arguments, so a new frame size compiles nothing.
"""

import triton
import triton.language as tl

from ..common import moments
from ..common.launch import align_down, await_earlier_kernels, kernel, scale
from ..common.moments import Moments
from . import gather_loads, vector_loads
from .gather_loads import Source
from .vector_loads import Lanes, Walk


@triton.jit
def _piece_span(
    slot: tl.tensor,
    size: tl.tensor,
    whole: tl.tensor,
    ratio: tl.tensor,
    parts: tl.tensor,
    part_size: tl.tensor,
    SPLIT: tl.constexpr,
) -> tl.tuple:
    """Along one axis: a piece's tile, its part of that tile, its first pixel and its length."""
    tile = slot // parts if SPLIT else slot
    part = slot - tile * parts
    base = tile.to(tl.int64) * whole
    first = base + scale(tile, ratio)
    length = tl.minimum(base + whole + scale(tile + 1, ratio), size) - first
    if SPLIT:
        skipped = part.to(tl.int64) * part_size
        first += skipped
        length = tl.minimum(tl.maximum(length - skipped, 0), part_size)
    return tile, part, first, length.to(tl.int32)


@kernel
def reduce_pieces(
    frames: tl.tensor,
    mask: tl.tensor,
    partials: tl.tensor,
    mean_out: tl.tensor,
    std_out: tl.tensor,
    min_out: tl.tensor,
    max_out: tl.tensor,
    count_out: tl.tensor,
    slots: tl.int32,
    # Rows
    height: tl.int64,
    row_whole: tl.int64,
    row_ratio: tl.uint64,
    row_parts: tl.int32,
    part_height: tl.int32,
    row_slots: tl.int32,
    per_row_slots: tl.uint64,
    row_stride: tl.int64,
    mask_row_stride: tl.int64,
    out_row_stride: tl.int64,
    most_steps: tl.int32,
    # Columns
    width: tl.int64,
    col_whole: tl.int64,
    col_ratio: tl.uint64,
    col_parts: tl.int32,
    part_width: tl.int32,
    col_slots: tl.int32,
    per_col_slots: tl.uint64,
    col_stride: tl.int64,
    mask_col_stride: tl.int64,
    out_col_stride: tl.int64,
    # Batch: outer x inner. A program takes the same pieces from `repeats` inner frames.
    inner: tl.int32,
    repeats: tl.int32,
    groups: tl.int32,
    per_groups: tl.uint64,
    inner_stride: tl.int64,
    mask_inner_stride: tl.int64,
    out_inner_stride: tl.int64,
    outer_stride: tl.int64,
    mask_outer_stride: tl.int64,
    out_outer_stride: tl.int64,
    out_channel_stride: tl.int64,
    # For GATHER. A piece takes CHANNELS of the channels, which are cut into `bundles` of them.
    bundles: tl.int32,
    per_bundles: tl.uint64,
    channel_stride: tl.int64,
    mask_channel_stride: tl.int64,
    units_across: tl.int32,
    per_units_across: tl.uint64,
    guarded_span: tl.int64,  # the view's length in elements if a vector could leave its storage
    field_stride: tl.int64,
    correction: tl.int64,
    fits_float32: tl.int32,
    PIECES: tl.constexpr,
    ROW_LANES: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
    GUARDED: tl.constexpr,
    PACKED: tl.constexpr,
    DRIFTS: tl.constexpr,
    GATHER: tl.constexpr,
    PIXEL_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    STATS: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    MASKED: tl.constexpr = mask is not None
    BOOL: tl.constexpr = HIGHEST == 1  # read as bytes, of which any but 0 is true
    SPLIT: tl.constexpr = partials is not None
    GROUP: tl.constexpr = ROW_LANES * LANES

    # Every value is held once a lane, so that none has to move between threads.
    lane = tl.arange(0, PIECES * GROUP)
    APART: tl.constexpr = 1 if GATHER is None else GATHER.apart
    member = lane // APART % GROUP
    slot = tl.program_id(0) * PIECES + lane // (GROUP * APART) * APART + lane % APART
    exists = slot < slots
    if GATHER is not None:
        first_channel = (slot - scale(slot, per_bundles) * bundles) * CHANNELS
        slot = scale(slot, per_bundles)
    band = scale(slot, per_col_slots)
    group = scale(band, per_row_slots)
    outer = scale(group, per_groups)
    first_frame = (group - outer * groups) * repeats
    tile_row, row_part, top, rows = _piece_span(
        band - group * row_slots, height, row_whole, row_ratio, row_parts, part_height, SPLIT
    )
    tile_col, col_part, left, cols = _piece_span(
        slot - band * col_slots, width, col_whole, col_ratio, col_parts, part_width, SPLIT
    )
    corner = outer * outer_stride + first_frame * inner_stride + top * row_stride
    corner += left * col_stride
    mask_corner = outer * mask_outer_stride + first_frame * mask_inner_stride
    mask_corner += top * mask_row_stride + left * mask_col_stride
    out_offset = outer * out_outer_stride + first_frame * out_inner_stride
    out_offset += tile_row * out_row_stride + tile_col * out_col_stride
    if SPLIT:
        out_offset += row_part * col_parts + col_part
    frames_left = tl.where(exists, inner - first_frame, 0)
    frames_to_read = tl.where(cols > 0, frames_left, 0)

    if GATHER is None:
        # With any more arithmetic in an address, Triton 3.6 passes pointers through shared memory.
        lane_row = lane // LANES % ROW_LANES
        column = lane % LANES * VECTOR
        base, origin = align_down(frames, frames.dtype.element_ty)
        corner += origin + lane_row * row_stride + column
        mask_base, mask_origin = align_down(mask if MASKED else frames, tl.uint8)
        mask_corner += mask_origin + lane_row * mask_row_stride + column
        span = tl.maximum((cols - 1) * PIXEL_STRIDE + CHANNELS, 0)
        steps = ((rows + (ROW_LANES - 1 - lane_row)).to(tl.uint32) // ROW_LANES).to(tl.int32)
    else:
        corner += first_channel * channel_stride
        mask_corner += first_channel * mask_channel_stride
        out_offset += first_channel * out_channel_stride
        turns = gather_loads.take_turns(
            member, units_across, per_units_across, most_steps, GROUP, GATHER
        )
        steps = rows

    await_earlier_kernels(ARCH)
    for repeat in range(repeats):
        steps_now = tl.where(repeat < frames_to_read, steps, 0)
        if GATHER is not None:
            # A constant stride lets one address serve all the channels.
            pixels = Source(frames + corner, row_stride, col_stride, 1)
            flags = Source(
                (mask if MASKED else frames) + mask_corner,
                mask_row_stride, mask_col_stride, mask_channel_stride,
            )  # fmt: skip
            pieces = gather_loads.by_units(
                pixels, flags, turns, steps_now, cols, GATHER, GROUP, UNROLL,
                CHANNELS, BOOL, MASKED, STATS, LOWEST, HIGHEST, ARCH,
            )  # fmt: skip
        else:
            pixels = Walk(base, corner, row_stride * ROW_LANES)
            flags = Walk(mask_base, mask_corner, mask_row_stride * ROW_LANES)
            lanes = Lanes(column, span, steps_now, most_steps, origin, origin + guarded_span)
            if PACKED:
                pieces = vector_loads.by_words(
                    pixels, flags, lanes, GROUP, VECTOR, UNROLL, GUARDED, DRIFTS,
                    PIXEL_STRIDE, CHANNELS, BOOL, MASKED, STATS, ARCH,
                )  # fmt: skip
            else:
                pieces = vector_loads.by_columns(
                    pixels, flags, lanes, GROUP, VECTOR, UNROLL, GUARDED,
                    PIXEL_STRIDE, CHANNELS, MASKED, STATS, LOWEST, HIGHEST,
                )  # fmt: skip

        live = (repeat < frames_left) & (member == 0)
        for channel in tl.static_range(CHANNELS):
            piece = pieces[channel]
            if not MASKED:
                piece = Moments(rows * cols, piece[1], piece[2], piece[3], piece[4], piece[5])
            place = out_offset + channel * out_channel_stride
            if SPLIT:
                moments.store_partial(partials + place, field_stride, piece, live, STATS)
            else:
                outs = mean_out, std_out, min_out, max_out, count_out
                moments.store_results(outs, place, piece, live, correction, fits_float32, STATS)

        corner += inner_stride
        mask_corner += mask_inner_stride
        out_offset += out_inner_stride


@kernel
def merge_pieces(
    frames: tl.tensor,
    partials: tl.tensor,
    mean_out: tl.tensor,
    std_out: tl.tensor,
    min_out: tl.tensor,
    max_out: tl.tensor,
    count_out: tl.tensor,
    tiles: tl.int64,
    parts: tl.int32,
    inner: tl.int32,
    channels: tl.int32,
    tile_rows: tl.int32,
    tile_cols: tl.int32,
    out_outer_stride: tl.int64,
    out_inner_stride: tl.int64,
    out_channel_stride: tl.int64,
    out_row_stride: tl.int64,
    out_col_stride: tl.int64,
    correction: tl.int64,
    TILES: tl.constexpr,
    PARTS: tl.constexpr,
    STATS: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Join the pieces of each tile, always in the same order. Only the dtype of `frames` is used.

    `partials` is `(field, outer, inner, channels, tile_rows, tile_cols, parts)`.
    """
    dtype: tl.constexpr = frames.dtype.element_ty
    lane = tl.arange(0, TILES * PARTS)
    tile = tl.program_id(0).to(tl.int64) * TILES + lane // PARTS
    place = partials + tile * parts + lane % PARTS
    parts_left = tl.where(tile < tiles, parts - lane % PARTS, 0)

    await_earlier_kernels(ARCH)
    merged = moments.load_partial(place, tiles * parts, parts_left > 0, dtype, STATS)
    for done in range(PARTS, parts, PARTS):
        more = moments.load_partial(place + done, tiles * parts, parts_left > done, dtype, STATS)
        pairs = [tl.join(merged[i], more[i]) for i in (0, 1, 2, 3, 4, 5)]
        merged = moments.reduce(pairs, pairs[0] > 0, 1, STATS, LOWEST, HIGHEST)
    column = [field[:, None] for field in merged]
    merged = moments.reduce(column, column[0] > 0, PARTS, STATS, LOWEST, HIGHEST)

    index = tile.to(tl.int32)
    offset = index % tile_cols * out_col_stride
    index //= tile_cols
    offset += index % tile_rows * out_row_stride
    index //= tile_rows
    offset += index % channels * out_channel_stride
    index //= channels
    offset += index % inner * out_inner_stride + index // inner * out_outer_stride
    outs = mean_out, std_out, min_out, max_out, count_out
    live = (tile < tiles) & (lane % PARTS == 0)
    moments.store_results(outs, offset, merged, live, correction, False, STATS)
