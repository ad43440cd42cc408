"""Orders the dimensions of frames and their companions for `units.py`, and finds their vectors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torchframes.core.dynamic import common_divisor
from torchframes.core.layout import WIDEST_LOAD, TensorSpec, is_transposed, merge_dims

from .batches import MAX_INDEX, FiveDims


class Axis(NamedTuple):
    """One dimension: its length, and its stride in each tensor."""

    size: int
    frames: int = 0
    mask: int = 0
    second: int = 0  # the reference or the labels
    out: int = 0


class Arrangement(NamedTuple):
    sizes: FiveDims
    frames: FiveDims  # this and the next three are strides
    mask: FiveDims
    second: FiveDims
    out: FiveDims
    transposed: bool  # whether `rows` is the caller's last dimension
    paired: bool  # whether vectors hold two channels in turn, as the rows of a Bayer frame do
    vector: int  # the most pixels that an aligned load can take without leaving the frames


def interleaved(axis: Axis, cols: Axis) -> bool:
    return 0 < axis.frames < cols.frames


def check_countable(sizes: FiveDims, unit_count: int) -> None:
    """For kernels that may take a whole frame as one rectangle, whose indices have 32 bits."""
    if max(sizes.rows, sizes.cols, unit_count) > MAX_INDEX:
        raise ValueError(
            f"frames of {sizes.rows} by {sizes.cols} pixels are too large for this op on a GPU; "
            "cut them into parts"
        )


def _widest_vector(axes: Sequence[Axis], specs: Sequence[TensorSpec | None], step: int) -> int:
    """The most elements to which every row of every tensor is aligned. Pixels lie `step` apart."""
    *others, cols = axes
    vector = common_divisor(WIDEST_LOAD, cols.size * step)
    for field, spec in enumerate(specs, 1):
        if spec is None:
            continue
        if cols[field] != step or (step == 2 and others[2][field] != 1):
            return 1
        strides = [axis[field] for axis in others if step == 1 or axis is not others[2]]
        vector = common_divisor(vector, spec.address // spec.itemsize, *strides)
    return vector


def arrange(
    frames: TensorSpec,
    mask: TensorSpec | None,
    second: TensorSpec | None,
    out_strides: Sequence[int],
    as_channels: Callable[[Axis, Axis], bool] = interleaved,
) -> Arrangement | None:
    """None if the batch has too many dimensions. `out_strides` has one for each of the frames'.

    The densest batch dimension for which `as_channels(axis, cols)` holds becomes the channels.
    """
    specs = frames, mask, second
    strides = [spec.strides if spec else [0] * len(frames.shape) for spec in specs]
    *batch, rows, cols = map(Axis, frames.shape, *strides, out_strides)
    transposed = is_transposed(rows, cols)
    if transposed:
        rows, cols = cols, rows
    batch = list(merge_dims(batch))
    channels = next((axis for axis in reversed(batch) if as_channels(axis, cols)), Axis(1))
    batch = [axis for axis in batch if axis is not channels]
    if len(batch) > 2:
        return None
    outer, inner = [Axis(1), Axis(1), *batch][-2:]
    axes = outer, inner, channels, rows if rows.size > 1 else Axis(1), cols
    step = 2 if cols.frames == channels.size == 2 else 1
    vector = max(1, min(_widest_vector(axes, specs, step), WIDEST_LOAD // frames.itemsize) // step)
    columns = [FiveDims(*column) for column in zip(*axes, strict=True)]
    return Arrangement._make([*columns, transposed, step == 2 and vector > 1, vector])
