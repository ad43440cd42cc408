"""The compile-time form of a walk through a stack: how each tensor is read or written."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchframes.core.layout import (
    WARP,
    WIDEST_LOAD,
    ceil_div,
    power_of_two,
    sums_exactly,
    value_range,
)

from ..common.launch import Device
from .dims import FRAMES, MASK, OUT, Walk, spacing

WORD_BYTES = 8
CACHE_LINE = 128
MOSTLY_READ = 64  # frames, from which a block suits them and not a target that lies across them


@dataclass(frozen=True)
class Form:
    """Everything but dtypes that `walk_stack` is compiled for.

    A tensor is taken `along` one of these, `vector` aligned elements at a time: "cols", "rows",
    "time", "words" (dense columns at any alignment, `vector` to a word) or "nothing" (a mask that
    is the same across a row).
    """

    job: str
    rows: int
    cols: int
    channels: int
    unroll: int
    along: str
    vector: int
    mask_along: str
    mask_vector: int
    out_along: str
    out_vector: int
    outer_shift: int
    row_shift: int
    col_shift: int
    lowest: float
    highest: float  # 1 for bools, which are read as bytes, of which any but 0 is true
    mask_is_still: bool
    varies: bool
    partial: bool
    pivots: bool
    wide: bool
    checked: bool
    rows_are_groups: bool


class Memory(NamedTuple):
    """What a plan may assume about a tensor's address."""

    itemsize: int
    address: int  # modulo WIDEST_LOAD
    ragged: bool  # whether a whole word could leave its storage


class Job(NamedTuple):
    """One walk: everything about it but the data."""

    name: str  # see `stack_sums`, `stack_moments` and `stack_windows`
    walk: Walk
    dtype: torch.dtype
    memories: dict[int, tuple[Memory, ...]]  # of FRAMES, OUT, and MASK if there is one
    device: Device
    partial: bool = False  # whether it writes each part's sums, for a second launch to merge
    pivots: bool = False
    wide: bool = False  # whether its sums need 64 bits
    checked: bool = False  # whether an integer total that overflows fails an assertion
    window: int = 0
    rows_are_groups: bool = False  # see `stack_windows`

    @property
    def mask_is_still(self) -> bool:
        still = spacing(self.walk.time, MASK) == torch.inf
        return MASK in self.memories and still and not self.walk.shifted

    @property
    def varies(self) -> bool:
        """Whether frames differ in the pixels that they use."""
        return self.walk.shifted or (MASK in self.memories and not self.mask_is_still)

    def fits_float32(self, count: int) -> bool:
        """Whether float32 holds every sum of `count` frames exactly."""
        lowest, highest = value_range(self.dtype)
        return sums_exactly(self.dtype) and count * max(-lowest, highest) <= 2**24


class Shape(NamedTuple):
    """What a thread takes from each frame, and how many threads work together."""

    vector: int
    vectors: int
    unroll: int
    warps: int
    registers: int | None = None
    crowd: int = 2048  # threads a processor that are worth cutting time into parts for


def direction(job: Job, tensor: int) -> str:
    """Where a tensor's neighbours in memory are."""
    walk = job.walk
    across = min(spacing(walk.cols, tensor), spacing(walk.channels, tensor))
    down = spacing(walk.rows, tensor)
    if tensor != OUT and not walk.shifted:
        if spacing(walk.time, tensor) < min(across, down) < torch.inf:
            return "time"
        if tensor == MASK and across == torch.inf:
            return "nothing"
    return "rows" if tensor != FRAMES and down < across else "cols"


def _has_dense_rows(walk: Walk, tensor: int) -> bool:
    interleaved = walk.channels.size == 1 or walk.channels[tensor] == 1
    return interleaved and walk.cols[tensor] == walk.channels.size


def _is_aligned(job: Job, tensor: int, along: str, vector: int) -> bool:
    """Whether every run of `vector` elements is dense, whole, and starts where a load can."""
    walk = job.walk
    if along == "nothing" or (walk.shifted and tensor != OUT):
        return False
    if any(m.address % min(WIDEST_LOAD, vector * m.itemsize) for m in job.memories[tensor]):
        return False
    time, outer, rows, cols, channels = walk.dims
    dense, run, others = {
        "cols": (_has_dense_rows(walk, tensor), walk.width, (time, rows)),
        "rows": (rows[tensor] == 1, rows.size, (time, cols, channels)),
        "time": (time[tensor] == 1, vector, (rows, cols, channels)),
    }[along]
    strides = [dim[tensor] for dim in (outer, *others, *walk.extra) if dim.size > 1]
    return dense and math.gcd(run, *strides) % vector == 0


def access(job: Job, tensor: int, vector: int) -> tuple[str, int]:
    """How a tensor is taken by threads that want up to `vector` elements at a time."""
    along, memories = direction(job, tensor), job.memories[tensor]
    vector = min(vector, WIDEST_LOAD // min(memory.itemsize for memory in memories))
    while along == "time" and vector > 1 and not _is_aligned(job, tensor, along, vector):
        vector //= 2
    if _is_aligned(job, tensor, along, vector):
        return along, vector
    in_words = job.dtype.itemsize <= 2 and 1 < vector <= WORD_BYTES // job.dtype.itemsize
    readable = tensor != OUT and along == "cols" and not memories[0].ragged
    if in_words and readable and _has_dense_rows(job.walk, tensor):
        return "words", vector
    return along, 1


def _block(job: Job, shape: Shape) -> tuple[int, int]:
    """Rows and columns. Each choice is a compile, so the menu is short."""
    walk, size = job.walk, WARP * shape.warps * shape.vectors * shape.vector
    if job.rows_are_groups:
        rows = power_of_two(walk.rows.size)
        return rows, size // rows
    if any(direction(job, tensor) == "rows" for tensor in job.memories):
        rows = 4 if walk.rows.size <= 4 else 1 << (size.bit_length() - 1) // 2
        if walk.time.size >= MOSTLY_READ and not job.window and not job.varies:
            rows = min(rows, max(4, size * job.dtype.itemsize // CACHE_LINE))
        cols = min(size // rows, max(power_of_two(walk.width), shape.vector))
        return size // cols, cols
    menu = [cols for cols in (size, size // 4, size // 16, size // 64) if cols >= shape.vector]

    def blocks(cols: int) -> int:
        return ceil_div(walk.width, cols) * ceil_div(walk.rows.size, size // cols)

    cols = next(cols for cols in menu if blocks(cols) <= 1.1 * min(map(blocks, menu)))
    return size // cols, cols


def choose_form(job: Job, shape: Shape) -> Form:
    def taken(tensor: int) -> tuple[str, int]:
        if tensor not in job.memories:
            return "nothing", 1
        if direction(job, tensor) == "time":  # a window's runs start anywhere
            return access(job, tensor, 1 if job.window else shape.unroll)
        return access(job, tensor, shape.vector)

    return Form(
        job.name,
        *_block(job, shape),
        job.walk.channels.size,
        shape.unroll,
        *taken(FRAMES),
        *taken(MASK),
        *taken(OUT),
        *job.walk.shifts,
        *value_range(job.dtype),
        job.mask_is_still,
        job.varies,
        job.partial,
        job.pivots,
        job.wide,
        job.checked,
        job.rows_are_groups,
    )


def count_blocks(job: Job, shape: Shape) -> tuple[int, int, int]:
    walk, (rows, cols) = job.walk, _block(job, shape)
    return walk.outer.size, ceil_div(walk.rows.size, rows), ceil_div(walk.width, cols)
