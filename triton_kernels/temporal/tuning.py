"""Chooses by rule the shape of a program that walks a stack, and the parts that time is cut in."""

import math

from torchframes.core.layout import WARP, WIDEST_LOAD, Dim, ceil_div, power_of_two, sums_exactly

from .config import WORD_BYTES, Job, Shape, access, count_blocks, direction
from .dims import FRAMES, MASK, OUT

SHORTEST_PART = 128  # frames; a shorter part is not worth its scratch
LONGEST_SHORT_WINDOW = 16
SHORTEST_RUN = 8  # windows of a part whose lead-in comes from the cache
LONGEST_GROUP = 32  # frames of a window that a thread holds in float32
MOST_GROUP_ROWS = 16
FEW_FRAMES = 4  # fewer are not unrolled

MERGE_SHAPE = Shape(vector=1, vectors=1, unroll=8, warps=2)


def _widest_vector(job: Job, wanted: int) -> int:
    """The most elements, up to `wanted`, that one load takes from the frames and the mask alike."""
    follows = MASK in job.memories and not job.mask_is_still and direction(job, MASK) == "cols"
    sources = (FRAMES, MASK) if follows else (FRAMES,)
    if direction(job, FRAMES) == "cols":
        for most in WIDEST_LOAD, WORD_BYTES:
            vector = min(wanted, most // job.dtype.itemsize)
            if all(access(job, tensor, vector)[1] == vector for tensor in sources):
                return vector
    return 1


def _is_read_in_words(job: Job, vector: int) -> bool:
    """Each vector is then two loads, which need the registers."""
    return access(job, FRAMES, vector)[0] == "words"


def _sums_shape(job: Job) -> Shape:
    few, vector = job.walk.time.size < FEW_FRAMES, _widest_vector(job, 8)
    if job.walk.shifted:  # rows share the work of finding where a frame lands
        unroll, registers = (2, 80) if vector == 8 else (4, 128)
        return Shape(vector, 4 if vector > 1 else 8, 1 if few else unroll, 2, registers)
    turned_masks = job.varies and direction(job, MASK) == "rows"
    if turned_masks or direction(job, OUT) == "rows":  # both sides of the block must be long
        vector = _widest_vector(job, 8 if few else 16)
        vectors = min(8, max(16, 32 // job.dtype.itemsize) // vector)
        if few:
            return Shape(vector, vectors, 1, 4)
        return (
            Shape(vector, vectors, 2, 8, 128) if turned_masks else Shape(vector, vectors, 4, 8, 96)
        )
    in_words = _is_read_in_words(job, vector)
    vectors = max(2 if in_words else 1, 4 // vector)
    registers = 128 if in_words else 48 + 16 * vectors
    return Shape(vector, vectors, 1, 8) if few else Shape(vector, vectors, 8, 4, registers)


def _moments_shape(job: Job) -> Shape:
    vector = _widest_vector(job, 4 if sums_exactly(job.dtype) else 2)
    unroll = {1: 8 if job.varies else 16, 8: 4}.get(job.dtype.itemsize, 8)
    unroll = 1 if job.walk.time.size < FEW_FRAMES else unroll
    registers = 128 if _is_read_in_words(job, vector) else 64
    return Shape(vector, max(1, 2 // vector), unroll, 4, registers)


def _window_registers(vector: int) -> int | None:
    """Left to itself, the compiler saves registers by keeping few single loads in flight."""
    return 128 if vector == 1 else None


def _slide_shape(job: Job) -> Shape:
    vector = _widest_vector(job, 4)
    shape = Shape(vector, 4 // vector, 4, 8 if direction(job, OUT) == "rows" else 4, crowd=4096)
    if job.window <= LONGEST_SHORT_WINDOW:
        has_gaps = vector == 1 and job.walk.channels.size > 1
        warps = shape.warps // 2 if has_gaps else shape.warps
        return shape._replace(warps=warps, registers=_window_registers(vector))
    # Fewer threads, each with more loads in flight, leave the cache room for their windows.
    shape = shape._replace(unroll=8, registers=64, crowd=512)
    return shape if _parts_wanted(job, shape) > 1 else shape._replace(unroll=16, registers=128)


def _longest_group(job: Job) -> int:
    return LONGEST_GROUP // (2 if job.wide else 1)


def with_groups_as_rows(job: Job) -> Job:
    """A "spans" job whose rows are the groups of a span, if a block has the rows to spare."""
    walk, group = job.walk, _longest_group(job)
    groups, time = ceil_div(job.window, group), walk.time
    in_line = walk.width > 1 and all(direction(job, tensor) == "cols" for tensor in job.memories)
    if not (1 < groups <= MOST_GROUP_ROWS and in_line and walk.outer.size == 1):
        return job
    rows = Dim(groups, group * time.frames, 0, group * time.out)
    return job._replace(walk=walk._replace(outer=walk.rows, rows=rows), rows_are_groups=True)


def _spans_shape(job: Job) -> Shape:
    group = min(_longest_group(job), max(4, power_of_two(job.window)))
    warps = max(4, power_of_two(job.walk.rows.size)) if job.rows_are_groups else 4
    vector = _widest_vector(job, max(1, 16 // group))
    registers = _window_registers(vector) if group <= 8 else None
    return Shape(vector, 1, group, warps, registers, crowd=4096)


def choose_shape(job: Job) -> Shape:
    if job.name == "spans":
        return _spans_shape(job)
    if any(direction(job, tensor) == "time" for tensor in job.memories):
        return Shape(1, 1, 16 if job.dtype.itemsize <= 2 else 8, 4)
    if job.name == "slide":
        return _slide_shape(job)
    return _moments_shape(job) if job.name in ("moments", "stats") else _sums_shape(job)


def _count_threads(job: Job, shape: Shape) -> int:
    return math.prod(count_blocks(job, shape)) * WARP * shape.warps


def _parts_wanted(job: Job, shape: Shape) -> int:
    return shape.crowd * job.device.processors // _count_threads(job, shape)


def _rereads_cheaply(job: Job, shape: Shape) -> bool:
    """Whether a window stays in the cache from part to part, and threads have time to read it."""
    if not 0 < job.window <= LONGEST_SHORT_WINDOW or job.wide or _widest_vector(job, 4) == 1:
        return False
    pixels = job.walk.outer.size * job.walk.rows.size * job.walk.width
    is_busy = 2 * pixels > _count_threads(job, shape) * shape.vectors * shape.vector
    return is_busy and job.window * pixels * job.dtype.itemsize <= job.device.cache_bytes // 4


def choose_part_length(job: Job, shape: Shape, length: int) -> int:
    """The frames, or windows, for each program: few enough to fill the GPU."""
    lead_in = job.window * (2 if job.name == "slide" else 4)  # each part reads one window more
    step = job.window if job.name == "spans" else shape.unroll
    if _rereads_cheaply(job, shape):  # short parts write the result in order, which is faster
        return ceil_div(max(SHORTEST_RUN, lead_in // 2), step) * step
    parts = min(_parts_wanted(job, shape), length // max(SHORTEST_PART, lead_in))
    if job.name in ("moments", "stats"):  # a part takes as long to merge as two frames to add
        parts = min(parts, math.isqrt(length // 2))
    if parts <= 1:
        return length
    return ceil_div(ceil_div(length, parts), step) * step
