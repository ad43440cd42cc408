"""Describes how tensors lie in memory, in the terms that kernels and their plans use."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch

from .dynamic import packaging

# A row whose pixels are at most this many elements apart is read whole, including what lies between
# them. That covers RGB, RGBA, YUYV and Bayer frames.
MAX_PIXEL_STRIDE = 4
WARP = 32
WIDEST_LOAD = 16  # bytes that one GPU thread can load at once
LONGEST_NARROW_SUM = 2**15  # this many 8- or 16-bit values can be summed in 32 bits
# The standard deviation of normal noise, divided by its median absolute deviation (MAD).
MAD_TO_STD = 1.482602218505602
# A hot pixel exceeds its neighbours by more than this multiple of their range. A star of 1.5 pixels
# FWHM does not.
SPIKE = 4
SPECTRUM_BLOCK = 4  # frequencies on a side, over which alignment averages a spectrum
BORDER_FADE = 8  # pixels over which the edges that align frames fade out towards the border
OVERFLOW_MESSAGE = (
    "accumulate_: integer overflow, the sum does not fit the dtype of total; use a wider total or "
    "a FrameAccumulator, or pass overflow='wrap'"
)


class Dim(NamedTuple):
    """One dimension: its length, and its stride in elements in the frames, mask and output."""

    size: int
    frames: int
    mask: int
    out: int


UNIT = Dim(1, 0, 0, 0)
AnyDim = TypeVar("AnyDim", bound=Any)  # a `Dim`, or a named tuple like it with more strides


class Layout(NamedTuple):
    """Frames as batch x channels x rows x columns, with the columns closest together in memory."""

    batch: tuple[Dim, ...]  # outermost first
    channels: Dim  # channels that are interleaved within each pixel, and so are read together
    rows: Dim
    cols: Dim
    transposed: bool  # whether `rows` is the caller's last dimension
    dense: bool  # whether a row is best read whole, with the gaps between its pixels

    @property
    def pixel_stride(self) -> int:
        """The number of elements that a kernel reads for each pixel."""
        return self.cols.frames if self.dense else 1


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def power_of_two(least: int) -> int:
    """The smallest power of two that is at least `least`."""
    return 1 << (least - 1).bit_length()


def value_range(dtype: torch.dtype) -> tuple[float, float]:
    """The lowest and highest value of a dtype. For floats they are the infinities."""
    if dtype.is_floating_point:
        return -torch.inf, torch.inf
    if dtype == torch.bool:
        return 0, 1
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def sums_exactly(dtype: torch.dtype) -> bool:
    """Whether sums and sums of squares of this dtype are kept as integers."""
    return not dtype.is_floating_point and dtype.itemsize <= 2


def relative_rounding(dtype: torch.dtype) -> float:
    """How much rounding can make two equal distances differ, relative to the values' size."""
    return 2 * torch.finfo(dtype).eps if dtype.is_floating_point else 0.0


def largest_step(dtype: torch.dtype) -> float:
    """The largest quantisation step that `clipped_mean` believes: that of data with 16 levels.

    Repeated values that lie farther from the median are outliers, such as saturated pixels.
    """
    return torch.inf if dtype.is_floating_point else (256.0**dtype.itemsize - 1) / 15


Placement = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device, int, bool]


def placement(tensor: torch.Tensor) -> Placement:
    """The fields of the tensor's `TensorSpec` as a plain tuple, which is quicker to build."""
    if packaging.get():  # a traced call is never cached, and dynamic sizes cannot be hashed
        return object()  # type: ignore[return-value]
    storage = tensor.untyped_storage()
    ragged = (storage.data_ptr() | storage.nbytes()) % WIDEST_LOAD != 0
    address = tensor.data_ptr() % WIDEST_LOAD
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address, ragged


@dataclass(frozen=True)
class TensorSpec:
    """Everything that a launch plan may know about a tensor. It can be made without a tensor.

    Its methods have the same names and meanings as a tensor's.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    address: int = 0  # of the first element, modulo WIDEST_LOAD
    ragged: bool = False  # whether the storage's start or size is no multiple of WIDEST_LOAD

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorSpec":
        if packaging.get():
            return cls._of_traced(tensor)
        shape, *rest = placement(tensor)
        return cls(tuple(shape), *rest)  # type: ignore[arg-type]

    @classmethod
    def _of_traced(cls, tensor: torch.Tensor) -> "TensorSpec":
        """A package aligns each storage. A dynamic offset counts as the worst that it can be."""

        def remainder(size: Any) -> Any:
            """A number if the remainder is the same at every batch size, else an expression."""
            return (size.node.expr if isinstance(size, torch.SymInt) else size) % WIDEST_LOAD

        start = remainder(tensor.storage_offset() * tensor.itemsize)
        address = next((n for n in range(WIDEST_LOAD) if start == n), tensor.itemsize)
        ragged = remainder(tensor.untyped_storage().nbytes()) != 0
        sizes = tuple(tensor.shape), tensor.stride()
        return cls(*sizes, tensor.dtype, tensor.device, address, ragged)

    def new_empty(self, shape: Sequence[int], dtype: torch.dtype) -> "TensorSpec":
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return TensorSpec(tuple(shape), strides, dtype, self.device)

    def narrow(self, dim: int, start: int, length: int) -> "TensorSpec":
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        address = self.address + start * self.strides[dim] * self.itemsize
        return replace(self, shape=shape, address=address % WIDEST_LOAD)

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def is_contiguous(self) -> bool:
        dense = self.new_empty(self.shape, self.dtype).strides
        dims = zip(self.shape, self.strides, dense, strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in dims)

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize


def optional_placement(tensor: torch.Tensor | None) -> Placement | None:
    return None if tensor is None else placement(tensor)


def mask_spec(mask: torch.Tensor | None, frames: torch.Tensor) -> TensorSpec | None:
    """The spec of the mask expanded to the frames' shape, which is how plans take it."""
    return None if mask is None else TensorSpec.of(mask.expand(frames.shape))


def dims_of(
    shape: Sequence[int],
    strides: Sequence[int],
    mask_strides: Sequence[int] | None,
    out_strides: Sequence[int],
) -> list[Dim]:
    columns = zip(shape, strides, mask_strides or [0] * len(shape), out_strides, strict=True)
    return [Dim(*column) for column in columns]


def stack_dims(frames: TensorSpec, mask: TensorSpec | None, out: TensorSpec) -> list[Dim]:
    """The dimensions of a stack. `mask` has its shape, and `out` has its shape or one frame's."""
    mask_strides = None if mask is None else mask.stride()
    return dims_of(
        frames.shape, frames.stride(), mask_strides, (0, *out.strides)[-len(frames.shape) :]
    )


def is_transposed(rows: AnyDim, cols: AnyDim) -> bool:
    """Whether memory is best read down the columns of a frame, not along its rows."""
    return bool(rows.size > 1 and (cols.size == 1 or 0 < rows.frames < cols.frames))


def merge_dims(dims: Iterable[AnyDim]) -> tuple[AnyDim, ...]:
    """Sort dimensions by stride, drop those of length 1, and join those that act as one."""
    merged: list[AnyDim] = []
    for dim in sorted((d for d in dims if d.size > 1), key=lambda d: d[1:], reverse=True):
        if merged and merged[-1][1:] == tuple(stride * dim.size for stride in dim[1:]):
            merged[-1] = dim._replace(size=merged[-1].size * dim.size)
        else:
            merged.append(dim)
    return tuple(merged)


def describe(
    shape: Sequence[int],
    strides: Sequence[int],
    mask_strides: Sequence[int] | None,
    out_strides: Sequence[int],
) -> Layout:
    """The layout of `(..., H, W)` frames, a mask expanded to their shape, and an output."""
    *batch, rows, cols = dims_of(shape, strides, mask_strides, out_strides)
    transposed = is_transposed(rows, cols)
    if transposed:
        rows, cols = cols, rows

    # A mask has no gaps between its pixels, so with a mask only a row without gaps is read whole.
    dense = 1 <= cols.frames <= (MAX_PIXEL_STRIDE if mask_strides is None else 1)
    channels = UNIT
    if dense:
        channels = next((d for d in batch if d.frames == 1 and 1 < d.size <= cols.frames), UNIT)
    if channels is not UNIT:
        batch.remove(channels)
    return Layout(merge_dims(batch), channels, rows, cols, transposed, dense)


class Tiling(NamedTuple):
    """Tiles along one axis. Edge i lies at `min(size, i * extent // tiles)`."""

    tiles: int
    extent: int  # the frame's size, or more than that if the last tile is partial

    @property
    def largest(self) -> int:
        """The size of the largest tile, in pixels."""
        return ceil_div(self.extent, self.tiles)
