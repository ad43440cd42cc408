"""What a kernel over time is asked to do, and how it reads and writes each tensor."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchframes.core.layout import (
    LONGEST_NARROW_SUM,
    WARP,
    WIDEST_LOAD,
    ceil_div,
    power_of_two,
    sums_exactly,
    value_range,
)

from ..common.float_pairs import uses_pairs
from ..common.launch import Device
from .dims import FRAMES, MASK, OUT, StackDims, spacing

WORD_BYTES = 8
CACHE_LINE = 128
MOSTLY_READ = 64  # with this many frames, a block follows their layout and not the target's


@dataclass(frozen=True)
class TemporalKernelConfig:
    """Everything but the dtypes that `reduce_over_time` is compiled for.

    A tensor is accessed `along` one of these, `vector` aligned elements at a time: "cols", "rows",
    "time", "words" (dense columns at any alignment, `vector` to a word) or "nothing" (a mask that
    is the same across a row). `TemporalProblem` describes the last fields.
    """

    task: str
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
    pairs: bool


class Alignment(NamedTuple):
    """What a plan may assume about where a tensor starts and ends."""

    itemsize: int
    address: int  # modulo WIDEST_LOAD
    ragged: bool  # whether a whole word could leave its storage


class TemporalProblem(NamedTuple):
    """Everything about one launch except the pixels' values."""

    task: str  # see `sums.py`, `pixel_moments.py` and `windows.py`
    stack: StackDims
    dtype: torch.dtype
    alignments: dict[int, tuple[Alignment, ...]]  # of FRAMES, OUT, and MASK if there is one
    device: Device
    partial: bool = False  # whether it writes each part's sums, for a second launch to merge
    pivots: bool = False  # whether moments are summed around a pivot
    wide: bool = False  # whether its sums need 64 bits
    checked: bool = False  # whether an integer total that overflows fails an assertion
    window: int = 0
    rows_are_groups: bool = False  # see `windows.py`

    @property
    def mask_is_still(self) -> bool:
        """Whether all frames have the same mask."""
        still = spacing(self.stack.time, MASK) == torch.inf
        return MASK in self.alignments and still and not self.stack.shifted

    @property
    def varies(self) -> bool:
        """Whether frames differ in the pixels that they use."""
        return self.stack.shifted or (MASK in self.alignments and not self.mask_is_still)

    @property
    def pairs(self) -> bool:
        """Whether pairs of float32 replace float64. An accumulator's moments need all its bits."""
        sums = self.task in ("stats", "add") and self.dtype.is_floating_point
        divides = self.task == "slide" and self.wide and self.window <= LONGEST_NARROW_SUM
        return (sums or divides) and uses_pairs(self.device.arch, self.dtype)

    def fits_float32(self, count: int) -> bool:
        """Whether float32 holds every sum of `count` frames exactly."""
        lowest, highest = value_range(self.dtype)
        return sums_exactly(self.dtype) and count * max(-lowest, highest) <= 2**24


class TemporalTuning(NamedTuple):
    """How much a thread loads from each frame, and how many threads work together."""

    vector: int
    vectors: int
    unroll: int
    warps: int
    registers: int | None = None
    wanted_threads: int = 2048  # for each SM. With fewer, time is split into parts
    wide_registers: int | None = None  # in place of `registers`, where sums need 64 bits


def direction(problem: TemporalProblem, tensor: int) -> str:
    """The dimension along which a tensor's elements are nearest in memory."""
    stack = problem.stack
    across = min(spacing(stack.cols, tensor), spacing(stack.channels, tensor))
    down = spacing(stack.rows, tensor)
    if tensor != OUT and not stack.shifted:
        if spacing(stack.time, tensor) < min(across, down) < torch.inf:
            return "time"
        if tensor == MASK and across == torch.inf:
            return "nothing"
    return "rows" if tensor != FRAMES and down < across else "cols"


def _has_dense_rows(stack: StackDims, tensor: int) -> bool:
    interleaved = stack.channels.size == 1 or stack.channels[tensor] == 1
    return interleaved and stack.cols[tensor] == stack.channels.size


def _is_aligned(problem: TemporalProblem, tensor: int, along: str, vector: int) -> bool:
    """Whether every run of `vector` elements is dense, whole, and starts where a load can."""
    stack = problem.stack
    if along == "nothing" or (stack.shifted and tensor != OUT):
        return False
    if any(m.address % min(WIDEST_LOAD, vector * m.itemsize) for m in problem.alignments[tensor]):
        return False
    time, outer, rows, cols, channels = stack.dims
    dense, run, others = {
        "cols": (_has_dense_rows(stack, tensor), stack.width, (time, rows)),
        "rows": (rows[tensor] == 1, rows.size, (time, cols, channels)),
        "time": (time[tensor] == 1, vector, (rows, cols, channels)),
    }[along]
    strides = [dim[tensor] for dim in (outer, *others, *stack.extra) if dim.size > 1]
    return dense and math.gcd(run, *strides) % vector == 0


def access(problem: TemporalProblem, tensor: int, vector: int) -> tuple[str, int]:
    """The `along` and `vector` of a tensor, for threads that want up to `vector` elements."""
    along, alignments = direction(problem, tensor), problem.alignments[tensor]
    vector = min(vector, WIDEST_LOAD // min(alignment.itemsize for alignment in alignments))
    while along == "time" and vector > 1 and not _is_aligned(problem, tensor, along, vector):
        vector //= 2
    if _is_aligned(problem, tensor, along, vector):
        return along, vector
    in_words = problem.dtype.itemsize <= 2 and 1 < vector <= WORD_BYTES // problem.dtype.itemsize
    readable = tensor != OUT and along == "cols" and not alignments[0].ragged
    if in_words and readable and _has_dense_rows(problem.stack, tensor):
        return "words", vector
    return along, 1


def _block(problem: TemporalProblem, tuning: TemporalTuning) -> tuple[int, int]:
    """A block's rows and columns. Each size compiles separately, so we use only a few."""
    stack, size = problem.stack, WARP * tuning.warps * tuning.vectors * tuning.vector
    if problem.rows_are_groups:
        rows = power_of_two(stack.rows.size)
        return rows, size // rows
    if any(direction(problem, tensor) == "rows" for tensor in problem.alignments):
        rows = 4 if stack.rows.size <= 4 else 1 << (size.bit_length() - 1) // 2
        if stack.time.size >= MOSTLY_READ and not problem.window and not problem.varies:
            rows = min(rows, max(4, size * problem.dtype.itemsize // CACHE_LINE))
        cols = min(size // rows, max(power_of_two(stack.width), tuning.vector))
        return size // cols, cols
    choices = [cols for cols in (size, size // 4, size // 16, size // 64) if cols >= tuning.vector]

    def blocks(cols: int) -> int:
        return ceil_div(stack.width, cols) * ceil_div(stack.rows.size, size // cols)

    cols = next(cols for cols in choices if blocks(cols) <= 1.1 * min(map(blocks, choices)))
    return size // cols, cols


def choose_config(problem: TemporalProblem, tuning: TemporalTuning) -> TemporalKernelConfig:
    def taken(tensor: int) -> tuple[str, int]:
        if tensor not in problem.alignments:
            return "nothing", 1
        if direction(problem, tensor) == "time":  # a window's runs start anywhere
            return access(problem, tensor, 1 if problem.window else tuning.unroll)
        return access(problem, tensor, tuning.vector)

    return TemporalKernelConfig(
        problem.task,
        *_block(problem, tuning),
        problem.stack.channels.size,
        tuning.unroll,
        *taken(FRAMES),
        *taken(MASK),
        *taken(OUT),
        *problem.stack.shifts,
        *value_range(problem.dtype),
        problem.mask_is_still,
        problem.varies,
        problem.partial,
        problem.pivots,
        problem.wide,
        problem.checked,
        problem.rows_are_groups,
        problem.pairs,
    )


def count_blocks(problem: TemporalProblem, tuning: TemporalTuning) -> tuple[int, int, int]:
    stack, (rows, cols) = problem.stack, _block(problem, tuning)
    return stack.outer.size, ceil_div(stack.rows.size, rows), ceil_div(stack.width, cols)
