"""What the ops over a stack of frames share: checks, and the handling of masks and shifts."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from . import checks, registry
from .batching import batch_first, batch_mask
from .checks import known, shown

SHIFT_DTYPES = (
    torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32, torch.int64,
)  # fmt: skip
# GPU kernels index a shifted frame, of up to 4 channels, with 32-bit integers.
LONGEST_SHIFTED_SIDE = 2**27


def kernels(frames: Tensor) -> ModuleType:
    return registry.kernels("temporal", frames)


def expand_mask(mask: Tensor | None, frames: Tensor) -> Tensor | None:
    return None if mask is None else mask.expand(frames.shape)


def check_stack_shape(shape: Sequence[int], dtype: torch.dtype) -> None:
    checks.check_frames(shape, dtype)
    if len(shape) < 3:
        raise ValueError(
            f"frames must have the shape (T, ..., H, W), with time first, got {shown(shape)}; "
            "for a single frame pass frames[None]"
        )


def check_stack(frames: Tensor, mask: Tensor | None) -> None:
    checks.check_strided("frames", frames)
    check_stack_shape(frames.shape, frames.dtype)
    if mask is not None:
        checks.check_mask(mask, frames)


def check_some_frames(frames: Tensor, mask: Tensor | None) -> None:
    check_stack(frames, mask)
    if known(frames.shape[0] == 0):
        raise ValueError(
            f"statistics need at least one frame, but the stack has the shape {shown(frames.shape)}"
        )


def as_shifts(shifts: Any) -> Any:
    """Convert a list or array of (down, right) pairs to a tensor."""
    if shifts is None or isinstance(shifts, (Tensor, Proxy)):
        return shifts
    try:
        # Arrays go by way of lists, since torch refuses flipped and big-endian ones.
        pairs = [pair.tolist() if hasattr(pair, "tolist") else pair for pair in shifts]
        return (
            torch.tensor(pairs, device="cpu") if pairs else torch.zeros(0, 2, device="cpu").long()
        )
    except (TypeError, ValueError, RuntimeError) as error:
        message = f"shifts must be (down, right) pairs of 64-bit integers: {error}"
        raise TypeError(message) from error


def check_shifts(shifts: Tensor, frames: Tensor, single: bool, narrow: bool) -> None:
    """`frames` is always a stack. `single` tells whether the user passed just one frame."""
    checks.check_channels_first(frames.shape[1:], narrow)
    checks.check_strided("shifts", shifts)
    if shifts.dtype not in SHIFT_DTYPES:
        raise TypeError(
            f"shifts must be integers, got {shifts.dtype}; frames move by whole pixels, "
            "so pass shifts.round().long()"
        )
    if not shifts.is_cpu:
        checks.check_device("shifts", shifts, frames)
    shape = (1, *shifts.shape) if single and shifts.dim() == 1 else shifts.shape
    if len(shape) != 2 or known(shape[0] != frames.shape[0]) or known(shape[1] != 2):
        raise ValueError(
            f"shifts must have the shape {shown((frames.shape[0], 2))}, one (down, right) pair "
            f"for each frame, got {shown(shifts.shape)}"
        )
    if any(known(side > LONGEST_SHIFTED_SIDE) for side in frames.shape[-2:]):
        raise ValueError(
            f"frames with shifts may be up to {LONGEST_SHIFTED_SIDE:,} pixels high and wide, got "
            f"{shown(frames.shape[-2:])}; add slices of them instead"
        )


def shifts_for_kernels(shifts: Tensor | None, frames: Tensor) -> Tensor | None:
    """Return the shifts as contiguous int64 on the frames' device."""
    if shifts is None:
        return None
    if shifts.device == frames.device or torch.cuda.is_current_stream_capturing():
        return shifts.to(frames.device, torch.int64).contiguous()
    # CUDA reads pageable memory before the copy call returns, so the user may change the shifts
    # afterwards. The call may wait for the stream, which shifts on the device avoid.
    pageable = torch.empty(shifts.shape, dtype=torch.int64, device="cpu").copy_(shifts)
    return pageable.to(frames.device, non_blocking=True)


def reference_shift(values: Tensor, use: Tensor, shifts: Tensor) -> tuple[Tensor, Tensor]:
    """Shift each frame of `values`, and of the mask `use`, which must have the same shape."""
    moves = shifts.to(values.device, torch.int64).reshape(-1, *[1] * (values.dim() - 1), 2)
    for column, dim in enumerate((-2, -1)):
        size = values.shape[dim]
        places = torch.arange(size, device=values.device).view(-1, *[1] * (-1 - dim))
        sources = places - moves[..., column].clamp(-2 * LONGEST_SHIFTED_SIDE, 2**62)
        inside = (sources >= 0) & (sources < size)
        index = torch.where(inside, sources, 0).expand(values.shape)
        values, use = values.gather(dim, index), use.gather(dim, index) & inside
    return values, use


def used_pixels(frames: Tensor, mask: Tensor | None) -> Tensor:
    return (frames.new_ones((), dtype=torch.bool) if mask is None else mask).expand(frames.shape)


def batch_after_time(
    size: int, frames: Tensor, dim: int | None, mask: Tensor | None, mask_dim: int | None
) -> tuple[Tensor, Tensor | None]:
    """For vmap: put the mapped dimension second, so that time stays first."""
    frames = batch_first(frames, dim, size)
    check_stack_shape(frames.shape[1:], frames.dtype)
    if mask is not None:
        mask = batch_mask(mask, mask_dim, frames).transpose(0, 1)
    return frames.transpose(0, 1), mask
