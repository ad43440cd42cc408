"""Tile means and statistics in one read.

A *piece* is a tile, or part of a large one. Each piece has its own lanes: `LANES` side by side, each
`VECTOR` elements wide, in `ROW_LANES` rows. A lane starts at an aligned address at or before the
piece's left edge and steps down `ROW_LANES` rows at a time, which the plan makes a multiple of the
vector, so every load is wide and aligned whatever the crop or pitch. Each column of a lane keeps its
own sums, and the columns outside the piece are dropped once, at the end.
"""

import triton
import triton.language as tl

from . import moments
from .launch import align_down, kernel, load_vectors, scale, whole_vectors
from .moments import Moments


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


@triton.jit
def _add_row(
    sums: Moments,
    pixels: tl.tensor,
    flags: tl.tensor,
    use: tl.tensor,
    readable: tl.tensor,
    MASKED: tl.constexpr,
    STATS: tl.constexpr,
) -> Moments:
    VECTOR: tl.constexpr = sums.total.shape[1]
    value = load_vectors(pixels, use & readable, VECTOR)
    if MASKED:
        use = load_vectors(flags, use & readable, VECTOR) != 0
        value = tl.where(use, value, tl.zeros_like(value))
    return moments.add(sums, value, use, STATS)


@triton.jit
def _sum_bytes(
    frames: tl.tensor,
    offset: tl.tensor,
    step: tl.tensor,
    steps: tl.tensor,
    most_steps: tl.tensor,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Column sums of unsigned bytes, four at a time. 16 bits a column hold 257 rows."""
    WORDS: tl.constexpr = VECTOR // 4
    words = align_down(frames, tl.uint32)[0] + whole_vectors(offset >> 2, WORDS)
    even = tl.zeros((offset.shape[0], WORDS), tl.uint32)
    mixed = even
    for done in range(0, most_steps, UNROLL):
        for i in tl.static_range(UNROLL):
            word = load_vectors(words, (i < steps - done)[:, None], WORDS)
            words += whole_vectors(step >> 2, WORDS)
            even += word & 0x00FF00FF
            mixed += word >> 8
    odd = mixed - (even >> 16 << 8)
    columns = tl.join(tl.join(even & 0xFFFF, even >> 16), tl.join(odd & 0xFFFF, odd >> 16))
    return tl.reshape(columns, words.shape[0], VECTOR).to(tl.int32)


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
    element_stride: tl.int64,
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
    PIXEL_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    STATS: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
) -> None:
    MASKED: tl.constexpr = mask is not None
    SPLIT: tl.constexpr = partials is not None
    dtype: tl.constexpr = frames.dtype.element_ty
    ITEM: tl.constexpr = dtype.primitive_bitwidth // 8
    GROUP: tl.constexpr = ROW_LANES * LANES

    # Every value is held once a lane, so that none has to move between threads.
    lane = tl.arange(0, PIECES * GROUP)
    slot = tl.program_id(0) * PIECES + lane // GROUP
    band = scale(slot, per_col_slots)
    group = scale(band, per_row_slots)
    outer = scale(group, per_groups)
    first_frame = (group - outer * groups) * repeats
    frames_left = tl.where(slot < slots, inner - first_frame, 0)
    tile_row, row_part, top, rows = _piece_span(
        band - group * row_slots, height, row_whole, row_ratio, row_parts, part_height, SPLIT
    )
    tile_col, col_part, left, cols = _piece_span(
        slot - band * col_slots, width, col_whole, col_ratio, col_parts, part_width, SPLIT
    )
    corner = outer * outer_stride + first_frame * inner_stride + top * row_stride
    corner += left * PIXEL_STRIDE * element_stride
    out_offset = outer * out_outer_stride + first_frame * out_inner_stride
    out_offset += tile_row * out_row_stride + tile_col * out_col_stride
    if SPLIT:
        out_offset += row_part * col_parts + col_part

    lane_row = lane // LANES % ROW_LANES
    base, origin = align_down(frames, dtype)
    offset = origin + corner + lane_row * row_stride
    lane_start = lane % LANES * VECTOR - (offset.to(tl.int32) & (VECTOR - 1))
    offset += lane_start * element_stride
    span = tl.where(cols > 0, (cols - 1) * PIXEL_STRIDE + CHANNELS, -VECTOR)
    position = lane_start[:, None] + tl.arange(0, VECTOR)[None, :]
    inside = position.to(tl.uint32) < span.to(tl.uint32)[:, None]
    lane_steps = (rows + (ROW_LANES - 1 - lane_row)).to(tl.uint32) // ROW_LANES
    lane_steps = tl.where(lane_start < span, lane_steps.to(tl.int32), 0)
    step = whole_vectors(row_stride * ROW_LANES, VECTOR)
    mask_step = whole_vectors(mask_row_stride * ROW_LANES, VECTOR)
    mask_base, mask_offset = align_down(mask if MASKED else frames, tl.uint8)
    mask_offset += outer * mask_outer_stride + first_frame * mask_inner_stride
    mask_offset += (top + lane_row) * mask_row_stride + (left + lane_start) * mask_col_stride

    for repeat in range(repeats):
        steps = tl.where(repeat < frames_left, lane_steps, 0)
        sums = moments.start(position, dtype, MASKED, STATS, LOWEST, HIGHEST)
        start, mask_start = offset, mask_offset

        # Only a lane's first and last vector can overhang the view. Read those by the element.
        if GUARDED:
            for side in range(2 * (guarded_span > 0).to(tl.int32)):
                at = side * (steps - 1)
                edge = start + at * step
                overhangs = (steps > 0) & ((edge < origin) | (edge + VECTOR > origin + guarded_span))
                pixels = base + whole_vectors(edge, VECTOR)
                flags = mask_base + whole_vectors(mask_start + at * mask_step, VECTOR)
                sums = _add_row(sums, pixels, flags, overhangs[:, None], inside, MASKED, STATS)
                steps -= overhangs.to(tl.int32)
                start += tl.where(overhangs & (side == 0), step, 0)
                mask_start += tl.where(overhangs & (side == 0), mask_step, 0)

        if dtype == tl.uint8 and VECTOR >= 4 and not STATS and not MASKED:
            columns = _sum_bytes(frames, start, step, steps, most_steps, VECTOR, UNROLL)
            sums = Moments(sums[0], sums[1], sums.total + columns, sums[3], sums[4], sums[5])
        else:
            pixels = base + whole_vectors(start, VECTOR)
            flags = mask_base + whole_vectors(mask_start, VECTOR)
            for done in range(0, most_steps, UNROLL):
                for i in tl.static_range(UNROLL):
                    use = (i < steps - done)[:, None]
                    sums = _add_row(sums, pixels, flags, use, True, MASKED, STATS)
                    pixels += step
                    flags += mask_step

        if dtype.is_int() and ITEM == 2 and GROUP * VECTOR > 128:
            sums = Moments(sums[0], sums[1], sums.total.to(tl.int64), sums[3], sums[4], sums[5])
        live = (repeat < frames_left) & (lane % GROUP == 0)
        for channel in tl.static_range(CHANNELS):
            use = inside & (position.to(tl.uint32) % PIXEL_STRIDE == channel)
            piece = moments.reduce(sums, use, GROUP, STATS, LOWEST, HIGHEST)
            if not MASKED:
                piece = Moments(rows * cols, piece[1], piece[2], piece[3], piece[4], piece[5])
            place = out_offset + channel * out_channel_stride
            if SPLIT:
                moments.store_partial(partials + place, field_stride, piece, live, STATS)
            else:
                outs = mean_out, std_out, min_out, max_out, count_out
                moments.store_results(outs, place, piece, live, correction, fits_float32, STATS)

        offset += inner_stride
        mask_offset += mask_inner_stride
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
) -> None:
    """Join the pieces of each tile, always in the same order. Only the dtype of `frames` is used.

    `partials` is `(field, outer, inner, channels, tile_rows, tile_cols, parts)`.
    """
    dtype: tl.constexpr = frames.dtype.element_ty
    lane = tl.arange(0, TILES * PARTS)
    tile = tl.program_id(0).to(tl.int64) * TILES + lane // PARTS
    place = partials + tile * parts + lane % PARTS
    parts_left = tl.where(tile < tiles, parts - lane % PARTS, 0)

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
