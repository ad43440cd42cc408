"""Chooses how a program reads a stack, and the parts that time is split into."""

import math

from torchframes.core.layout import WARP, WIDEST_LOAD, Dim, ceil_div, power_of_two, sums_exactly

from .config import WORD_BYTES, TemporalProblem, TemporalTuning, access, count_blocks, direction
from .dims import FRAMES, MASK, OUT

SHORTEST_PART = 128  # frames. A shorter part is not worth its scratch
LONGEST_SHORT_WINDOW = 16
SHORTEST_RUN = 8  # windows in a part whose first frames are still in the cache
LONGEST_GROUP = 32  # frames of a window that a thread holds in float32
MOST_GROUP_ROWS = 16
PAIR_RUN = 16  # frames that share the float64 instructions of `pair_moments.add`
FEW_FRAMES = 4  # the loop over fewer frames is not unrolled

MERGE_TUNING = TemporalTuning(vector=1, vectors=1, unroll=8, warps=2)
SUM_MERGE_TUNING = MERGE_TUNING._replace(unroll=32, registers=64, wide_registers=64)


def _widest_vector(problem: TemporalProblem, wanted: int) -> int:
    """The most elements, up to `wanted`, that one load takes from the frames and the mask alike."""
    follows = (
        MASK in problem.alignments
        and not problem.mask_is_still
        and direction(problem, MASK) == "cols"
    )
    sources = (FRAMES, MASK) if follows else (FRAMES,)
    if direction(problem, FRAMES) == "cols":
        for most in WIDEST_LOAD, WORD_BYTES:
            vector = min(wanted, most // problem.dtype.itemsize)
            if all(access(problem, tensor, vector)[1] == vector for tensor in sources):
                return vector
    return 1


def _is_read_in_words(problem: TemporalProblem, vector: int) -> bool:
    """Each vector is then two loads, which need the registers."""
    return access(problem, FRAMES, vector)[0] == "words"


def _tune_sums(problem: TemporalProblem) -> TemporalTuning:
    """An assertion changes how ptxas assigns registers, so checked sums have their own budgets."""
    few, vector = problem.stack.time.size < FEW_FRAMES, _widest_vector(problem, 8)
    if problem.stack.shifted:  # rows share the work of finding where a frame lands
        unroll, registers = (2, 80) if vector == 8 else (4, 128)
        if problem.checked:
            registers = {8: 64, 4: 96}.get(vector, registers)
        return TemporalTuning(vector, 4 if vector > 1 else 8, 1 if few else unroll, 2, registers)
    transposed_masks = problem.varies and direction(problem, MASK) == "rows"
    if transposed_masks or direction(problem, OUT) == "rows":  # the block must be long both ways
        vector = _widest_vector(problem, 8 if few else 16)
        vectors = min(8, max(16, 32 // problem.dtype.itemsize) // vector)
        if few:  # without vectors, a block of two warps would be narrower than a warp
            return TemporalTuning(vector, vectors, 1, 2 if problem.checked and vector > 1 else 4)
        if transposed_masks:
            return TemporalTuning(vector, vectors, 2, 8, 128)
        return TemporalTuning(vector, vectors, 4, 8, 128 if problem.checked else 96)
    in_words = _is_read_in_words(problem, vector)
    vectors = max(2 if in_words else 1, 4 // vector)
    if few:
        return TemporalTuning(vector, vectors, 1, 8)
    registers = 128 if in_words else 48 + 16 * vectors
    wide_registers = 96 if problem.checked and problem.dtype.itemsize >= 4 else None
    unroll = 4 if problem.task == "add" and vector == 4 and problem.dtype.itemsize == 4 else 8
    return TemporalTuning(vector, vectors, unroll, 4, registers, wide_registers=wide_registers)


def _tune_moments(problem: TemporalProblem) -> TemporalTuning:
    vector = _widest_vector(problem, 4 if sums_exactly(problem.dtype) else 2)
    unroll = {1: 8 if problem.varies else 16, 8: 4}.get(problem.dtype.itemsize, 8)
    unroll = PAIR_RUN if problem.pairs else unroll
    unroll = 1 if problem.stack.time.size < FEW_FRAMES else unroll
    registers = 128 if problem.pairs or _is_read_in_words(problem, vector) else 64
    return TemporalTuning(vector, max(1, 2 // vector), unroll, 4, registers)


def _window_registers(vector: int) -> int | None:
    """Left to itself, the compiler saves registers by keeping few single loads in flight."""
    return 128 if vector == 1 else None


def _tune_slide(problem: TemporalProblem) -> TemporalTuning:
    vector = _widest_vector(problem, 4)
    tuning = TemporalTuning(
        vector, 4 // vector, 4, 8 if direction(problem, OUT) == "rows" else 4, wanted_threads=4096
    )
    if problem.window <= LONGEST_SHORT_WINDOW:
        has_gaps = vector == 1 and problem.stack.channels.size > 1
        warps = tuning.warps // 2 if has_gaps else tuning.warps
        return tuning._replace(warps=warps, registers=_window_registers(vector))
    # Fewer threads, each with more loads in flight, leave the cache room for their windows.
    tuning = tuning._replace(unroll=8, registers=64, wanted_threads=512)
    return (
        tuning if _parts_wanted(problem, tuning) > 1 else tuning._replace(unroll=16, registers=128)
    )


def _longest_group(problem: TemporalProblem) -> int:
    return LONGEST_GROUP // (2 if problem.wide else 1)


def with_groups_as_rows(problem: TemporalProblem) -> TemporalProblem:
    """A "spans" problem whose rows are the groups of a span, if a block has the rows to spare."""
    stack, group = problem.stack, _longest_group(problem)
    groups, time = ceil_div(problem.window, group), stack.time
    in_line = stack.width > 1 and all(
        direction(problem, tensor) == "cols" for tensor in problem.alignments
    )
    if not (1 < groups <= MOST_GROUP_ROWS and in_line and stack.outer.size == 1):
        return problem
    rows = Dim(groups, group * time.frames, 0, group * time.out)
    return problem._replace(stack=stack._replace(outer=stack.rows, rows=rows), rows_are_groups=True)


def _tune_spans(problem: TemporalProblem) -> TemporalTuning:
    group = min(_longest_group(problem), max(4, power_of_two(problem.window)))
    warps = max(4, power_of_two(problem.stack.rows.size)) if problem.rows_are_groups else 4
    vector = _widest_vector(problem, max(1, 16 // group))
    registers = _window_registers(vector) if group <= 8 else None
    return TemporalTuning(vector, 1, group, warps, registers, wanted_threads=4096)


def choose_tuning(problem: TemporalProblem) -> TemporalTuning:
    if problem.task == "spans":
        return _tune_spans(problem)
    if any(direction(problem, tensor) == "time" for tensor in problem.alignments):
        registers = 64 if problem.task == "add" else None
        unroll = 16 if problem.dtype.itemsize <= 2 else 8
        unroll = PAIR_RUN if problem.pairs and problem.task == "stats" else unroll
        return TemporalTuning(1, 1, unroll, 4, registers)
    if problem.task == "slide":
        return _tune_slide(problem)
    return _tune_moments(problem) if problem.task in ("moments", "stats") else _tune_sums(problem)


def _count_threads(problem: TemporalProblem, tuning: TemporalTuning) -> int:
    return math.prod(count_blocks(problem, tuning)) * WARP * tuning.warps


def _parts_wanted(problem: TemporalProblem, tuning: TemporalTuning) -> int:
    return tuning.wanted_threads * problem.device.processors // _count_threads(problem, tuning)


def _rereads_cheaply(problem: TemporalProblem, tuning: TemporalTuning) -> bool:
    """Whether a window stays in the cache from part to part, and threads have time to read it."""
    if (
        not 0 < problem.window <= LONGEST_SHORT_WINDOW
        or problem.wide
        or _widest_vector(problem, 4) == 1
    ):
        return False
    pixels = problem.stack.outer.size * problem.stack.rows.size * problem.stack.width
    is_busy = 2 * pixels > _count_threads(problem, tuning) * tuning.vectors * tuning.vector
    return (
        is_busy
        and problem.window * pixels * problem.dtype.itemsize <= problem.device.cache_bytes // 4
    )


def choose_part_length(problem: TemporalProblem, tuning: TemporalTuning, length: int) -> int:
    """The frames, or windows, for each program: few enough to fill the GPU."""
    lead_in = problem.window * (
        2 if problem.task == "slide" else 4
    )  # each part reads one window more
    step = problem.window if problem.task == "spans" else tuning.unroll
    if _rereads_cheaply(problem, tuning):  # short parts write the result in order, which is faster
        return ceil_div(max(SHORTEST_RUN, lead_in // 2), step) * step
    parts = min(_parts_wanted(problem, tuning), length // max(SHORTEST_PART, lead_in))
    if problem.task in ("moments", "stats"):  # a part takes as long to merge as two frames to add
        parts = min(parts, math.isqrt(length // 2))
    if parts <= 1:
        return length
    return ceil_div(ceil_div(length, parts), step) * step
