"""The three ways to find each window's commonest value.

The argument `frame` is a tuple of a pointer, the height, the width and two strides. `rules` holds
the bits that vote, the fewest votes that count and the value to ignore.
"""

import triton
import triton.language as tl

from ..common.launch import side_by_side
from ..common.sorting import columns, halves, joined, merge, sort


@triton.jit
def _read(
    frame: tl.tuple, row: tl.tensor, col: tl.tensor, rules: tl.tuple, CONFIG: tl.constexpr
) -> tl.tuple:
    """Values in 32 or 64 bits, and whether each lies in the frame and may vote."""
    start, height, width, row_stride, col_stride = frame
    votes = ((row >= 0) & (row < height)) & ((col >= 0) & (col < width))
    values = tl.load(start + side_by_side(row * row_stride, col * col_stride), votes)
    if CONFIG.highest == 1:
        values = values != 0
    if values.dtype.primitive_bitwidth < 32:
        values = values.to(tl.int32)
    if CONFIG.ignores:
        votes &= values != rules[2].to(values.dtype)
    return values, votes


@triton.jit
def _unless_it_stays(
    winners: tl.tensor, most: tl.tensor, own: tl.tensor, rules: tl.tuple, CONFIG: tl.constexpr
) -> tl.tensor:
    if CONFIG.has_minimum:
        winners = tl.where(most >= rules[1], winners, own)
    if CONFIG.ignores:
        winners = tl.where(own == rules[2].to(own.dtype), own, winners)
    return winners


@triton.jit
def _write(
    frame: tl.tuple, out: tl.tuple, row: tl.tensor, col: tl.tensor, modes: tl.tensor
) -> None:
    places = out[0] + side_by_side(row * out[1], col * out[2])
    tl.store(places, modes.to(places.dtype.element_ty), (row < frame[1]) & (col < frame[2]))


@triton.jit
def _reach(index: tl.tensor, size: tl.tensor, RADIUS: tl.constexpr) -> tl.tensor:
    """How long a window is after clipping."""
    return (tl.minimum(index, RADIUS) + tl.minimum(size - index, RADIUS + 1)).to(tl.int32)


@triton.jit
def _longest_run(labels: tl.tuple, absent: tl.tensor) -> tl.tuple:
    """The commonest of some sorted labels, and its votes. The smallest wins a tie.

    The highest `absent` labels are padding, which does not count.
    """
    winners, run = labels[len(labels) - 1], 1 - absent
    most = run
    for i in tl.static_range(len(labels) - 2, -1, -1):
        run = tl.where(labels[i] == labels[i + 1], run + 1, 1)
        winners = tl.where(run >= most, labels[i], winners)
        most = tl.maximum(most, run)
    return winners, most


@triton.jit
def sort_windows(
    frame: tl.tuple,
    out: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    rules: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    """A thread sorts the windows down one column. Each two share all their rows but one."""
    SIDE: tl.constexpr = 2 * CONFIG.radius + 1
    ROWS: tl.constexpr = CONFIG.rows + 2 * CONFIG.radius
    col, slots = left + tl.arange(0, CONFIG.cols), tl.arange(0, CONFIG.slots)[:, None]
    down, across = slots // SIDE, slots % SIDE
    seen_rows = tl.where(down < ROWS, top + (down - CONFIG.radius), -1)
    values, votes = _read(frame, seen_rows, col[None, :] + (across - CONFIG.radius), rules, CONFIG)
    highest = tl.full(values.shape, CONFIG.highest, values.dtype)  # which also stands for no vote
    labels = columns(tl.trans(tl.where(votes, values, highest) & rules[0].to(values.dtype)))
    rows = ()  # type: tl.tuple
    for i in tl.static_range(ROWS):
        rows += sort(labels[i * SIDE : (i + 1) * SIDE])

    modes = ()  # type: tl.tuple
    for i in tl.static_range(CONFIG.rows):
        if i % 2 == 0:
            shared = sort(rows[(i + 1) * SIDE : (i + SIDE) * SIDE], SIDE) if SIDE > 1 else ()
            window = shared + rows[i * SIDE : (i + 1) * SIDE]
        else:
            window = shared + rows[(i + SIDE - 1) * SIDE : (i + SIDE) * SIDE]
        if SIDE > 1:
            window = merge(window, len(shared))
        if CONFIG.ignores:
            voters = tl.sum((votes & (down >= i) & (down < i + SIDE)).to(tl.int32), 0)
        else:
            voters = _reach(top + i, frame[1], CONFIG.radius) * _reach(col, frame[2], CONFIG.radius)
        winners, most = _longest_run(window, SIDE * SIDE - voters)
        is_centre = (down == i + CONFIG.radius) & (across == CONFIG.radius)
        own = tl.sum(tl.where(is_centre, values, 0), 0)
        modes += (_unless_it_stays(winners, most, own, rules, CONFIG),)
    row = top + tl.arange(0, CONFIG.rows)[:, None]
    _write(frame, out, row, col[None, :], tl.trans(joined(modes)))


@triton.jit
def _ones(condition: tl.tensor) -> tl.tensor:
    """1 where the condition holds, and 0 elsewhere. A cast would use the slow conversion unit."""
    return tl.where(condition, tl.full((), 1, tl.float16), tl.full((), 0, tl.float16))


@triton.jit
def _window_sums(ones: tl.tensor, bands: tl.tuple) -> tl.tensor:
    """Sum each window on tensor cores. A row's sums are small enough to be exact in float16."""
    return tl.dot(bands[0], tl.dot(ones, bands[1], out_dtype=tl.float16))


@triton.jit
def _highest(labels: tl.tensor) -> tl.tensor:
    """`tl.max` widens float16, so it gets only what is left after comparing in pairs."""
    if labels.dtype == tl.float16 and labels.shape[1] > 8:
        left, right = halves(labels)
        highest = _highest(tl.maximum(left, right))
    else:
        highest = tl.max(labels).to(labels.dtype)
    return highest


@triton.jit
def count_labels(
    frame: tl.tuple,
    out: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    radius: tl.tensor,
    rules: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    """Takes the labels of a tile and its margin in turn, highest first, and counts each in every
    window. So the time grows with the number of labels, but hardly with the radius."""
    seen, own = tl.arange(0, 2 * CONFIG.cols), tl.arange(0, CONFIG.cols)
    down, across = seen[None, :] - own[:, None], seen[:, None] - own[None, :]
    bands = (
        _ones((down >= 0) & (down <= 2 * radius)),
        _ones((across >= 0) & (across <= 2 * radius)),
    )
    values, votes = _read(
        frame, top - radius + seen[:, None], left - radius + seen[None, :], rules, CONFIG
    )
    votes &= (seen[:, None] < 2 * radius + CONFIG.cols) & (seen[None, :] < 2 * radius + CONFIG.cols)
    values &= rules[0].to(values.dtype)

    # A label that has been counted becomes `spent`, which is below the others.
    BITS: tl.constexpr = frame[0].dtype.element_ty.primitive_bitwidth
    if BITS == 8:  # in pairs, with half the instructions and registers
        labels = tl.where(votes, values + (1 - CONFIG.lowest), 0).to(tl.float16)
        spent = tl.full((), 0, tl.float16)
        # This changes no value. It has Triton keep them as tensor cores take them.
        labels = tl.maximum(labels, -tl.dot(bands[1], bands[0], out_dtype=tl.float16))
    else:
        spent = tl.full((), CONFIG.lowest - (1 if BITS == 16 else 0), values.dtype)
        labels = tl.where(votes, values, spent)
    if BITS >= 32:  # where no value is spare
        lowest_votes = _window_sums(_ones(votes & (values == spent)), bands)

    most = tl.zeros((CONFIG.cols, CONFIG.cols), tl.float32)
    winners = tl.full((CONFIG.cols, CONFIG.cols), spent, labels.dtype)
    label = _highest(labels)
    while label > spent:
        if BITS == 8:
            ones = tl.maximum(labels - (label - 1).to(tl.float16), spent)
            labels -= ones * label
        else:
            ones = _ones(labels == label)
            labels = tl.where(labels == label, spent, labels)
        sums = _window_sums(ones, bands)
        winners = tl.where(sums >= most, label, winners)
        most = tl.maximum(most, sums)
        label = _highest(labels)

    if BITS == 8:
        winners = winners.to(tl.int32) + (CONFIG.lowest - 1)
    elif BITS >= 32:
        winners = tl.where(lowest_votes >= most, spent, winners)
        most = tl.maximum(most, lowest_votes)
    row, col = top + own[:, None], left + own[None, :]
    if CONFIG.ignores or CONFIG.has_minimum:
        winners = _unless_it_stays(
            winners, most, _read(frame, row, col, rules, CONFIG)[0], rules, CONFIG
        )
    _write(frame, out, row, col, winners)


@triton.jit
def _column_counts(matches: tl.tensor) -> tl.tensor:
    return tl.sum(matches.to(tl.int32), 0, keep_dims=True)


@triton.jit
def _running_sums(
    above: tl.tensor, entering: tl.tensor, leaving: tl.tensor, radius: tl.tensor
) -> tl.tensor:
    """Sum each window down its columns, and then across as the difference of two prefix sums."""
    leaving = leaving.to(tl.int32)
    down = above + tl.cumsum(entering.to(tl.int32) - leaving, 0) + leaving
    # Two rows share a word, which halves what passes between threads.
    shifts = 16 * tl.arange(0, 2)[None, :, None]
    pairs = tl.sum(tl.reshape(down, (down.shape[0] // 2, 2, down.shape[1])) << shifts, 1)
    prefix = tl.cumsum(pairs, 1)
    last = tl.minimum(tl.arange(0, down.shape[1]) + 2 * radius, down.shape[1] - 1)
    sums = tl.gather(prefix, tl.broadcast_to(last[None, :], prefix.shape), 1) - prefix + pairs
    return tl.reshape(sums[:, None, :] >> shifts & 0xFFFF, down.shape)


@triton.jit
def _labels(
    frame: tl.tuple, row: tl.tensor, col: tl.tensor, rules: tl.tuple, CONFIG: tl.constexpr
) -> tl.tuple:
    """The lowest label also stands for no vote, so this tells too where it is a real one."""
    values, votes = _read(frame, row, col, rules, CONFIG)
    values &= rules[0].to(values.dtype)
    lowest = tl.full((), CONFIG.lowest, values.dtype)
    return tl.where(votes, values, lowest), votes & (values == lowest)


@triton.jit
def _next_label(parts: tl.tuple, label: tl.tensor) -> tl.tensor:
    """The lowest one above `label`, or else the lowest of all, since the differences wrap."""
    unsigned: tl.constexpr = tl.uint64 if label.dtype.primitive_bitwidth == 64 else tl.uint32
    start = label.to(unsigned) + 1
    least = tl.min(parts[0].to(unsigned) - start, 0)
    for i in tl.static_range(1, len(parts)):
        least = tl.minimum(least, tl.min(parts[i].to(unsigned) - start, 0))
    return (start + tl.min(least)).to(label.dtype)


@triton.jit
def slide_windows(
    frame: tl.tuple,
    out: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    radius: tl.tensor,
    rules: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    """As `count_labels`, but lowest first and without matrices.

    A thread holds one column: the rows `above` the first window's last, of which the first leave
    as the window moves down, and the rows that enter. A quarter of the threads hold the margin.
    """
    MARGIN: tl.constexpr = CONFIG.cols // 3
    seen, own = tl.arange(0, CONFIG.cols + MARGIN)[None, :], tl.arange(0, CONFIG.rows)[:, None]
    col = tl.where(seen < 2 * radius + CONFIG.cols, left - radius + seen, -1)
    entering, lowest_enters = _labels(frame, top + radius + own, col, rules, CONFIG)
    leaving, lowest_leaves = _labels(frame, top - radius + own, col, rules, CONFIG)
    label = tl.full((), CONFIG.lowest, entering.dtype)
    above, count = (leaving,), _column_counts(lowest_leaves)
    for first in tl.static_range(CONFIG.rows, MARGIN, CONFIG.rows):
        labels = tl.full(entering.shape, CONFIG.lowest, label.dtype)
        if 2 * radius > first:  # this also keeps too many loads from being in flight
            row = tl.where(own + first < 2 * radius, top - radius + first + own, -1)
            labels, is_lowest = _labels(frame, row, col, rules, CONFIG)
            count += _column_counts(is_lowest)
        above += (labels,)

    most = _running_sums(count, lowest_enters, lowest_leaves, radius)
    winners = tl.full(most.shape, CONFIG.lowest, label.dtype)
    following = _next_label(above + (entering,), label)
    while following > label:
        label, count = following, tl.zeros(seen.shape, tl.int32)
        for i in tl.static_range(len(above)):
            count += _column_counts(above[i] == label)
        sums = _running_sums(count, entering == label, leaving == label, radius)
        winners = tl.where(sums > most, label, winners)
        most = tl.maximum(most, sums)
        following = _next_label(above + (entering,), label)

    row, col = top + own, tl.where(seen < CONFIG.cols, left + seen, frame[2])
    if CONFIG.ignores or CONFIG.has_minimum:
        winners = _unless_it_stays(
            winners, most, _read(frame, row, col, rules, CONFIG)[0], rules, CONFIG
        )
    _write(frame, out, row, col, winners)
