"""`shift_frames`: moves frames by whole or fractional pixels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy

from ...core.layout import TensorSpec, placement
from ...core.torch_private import can_skip_dispatch
from ..common import checks, plan_cache, registry, stacks, stats
from ..common.batching import Dims, batch_first
from ..common.checks import known, shown
from .interpolation import TAPS, shift_axis


def _check_shapes(
    shape: Sequence[int], dtype: torch.dtype, shifts_shape: Sequence[int], narrow: bool
) -> None:
    checks.check_frames(shape, dtype)
    checks.check_channels_first(shape, narrow)
    wanted = (shape[0], 2) if len(shifts_shape) == 2 and len(shape) > 2 else (2,)
    pairs = zip(shifts_shape, wanted, strict=False)
    if len(shifts_shape) != len(wanted) or any(known(size != right) for size, right in pairs):
        each = f", or {shown((shape[0], 2))} for one each" if len(shape) > 2 else ""
        raise ValueError(
            f"shifts for frames of the shape {shown(shape)} must have the shape (2,) for one "
            f"(down, right) pair{each}; got {shown(shifts_shape)}"
        )


def _check(frames: Tensor, shifts: Tensor, filter: str, narrow: bool) -> None:
    checks.check_strided("frames", frames)
    checks.check_strided("shifts", shifts)
    checks.check_choice("filter", filter, tuple(TAPS))
    if shifts.dtype is torch.bool or shifts.dtype not in checks.FRAME_DTYPES:
        raise TypeError(f"shifts must be integers or floats, in pixels, got {shifts.dtype}")
    if not shifts.is_cpu:
        checks.check_device("shifts", shifts, frames)
    _check_shapes(frames.shape, frames.dtype, shifts.shape, narrow)
    if any(known(side > stacks.LONGEST_SHIFTED_SIDE) for side in frames.shape[-2:]):
        raise ValueError(
            f"shift_frames takes frames of up to {stacks.LONGEST_SHIFTED_SIDE:,} rows and columns, "
            f"got {shown(frames.shape[-2:])}; shift slices of them instead"
        )


def _for_kernels(shifts: Tensor, frames: Tensor) -> Any:
    """The shifts as contiguous float64 on the frames' device."""
    shifts = shifts.double().contiguous()
    if shifts.device == frames.device:
        return shifts
    # The bits travel as whole shifts do, so that the user may change them after the call.
    uploaded: Any = stacks.shifts_for_kernels(shifts.view(torch.int64), frames)
    return uploaded.view(torch.float64)


def _plan(
    frames: Tensor, shifts: Tensor, filter: str, fill: float | None, narrow: bool
) -> Callable[[Tensor, Tensor], Tensor]:
    _check(frames, shifts, filter, narrow)
    is_shared = shifts.dim() == 1

    def plan() -> plan_cache.Run:
        spec = TensorSpec.of(frames[None] if is_shared else frames)
        run: plan_cache.Run = registry.kernels("alignment", frames).plan_shift(
            spec, TAPS[filter], math.nan if fill is None else fill
        )
        return (lambda *tensors: run(*(each[None] for each in tensors))) if is_shared else run

    return plan_cache.with_new_result(frames.shape, stats.mean_dtype(frames.dtype), frames, plan)


def _shift(
    frames: Tensor,
    shifts: Tensor,
    filter: str = "bicubic",
    fill: float | None = None,
    narrow: bool = False,
) -> Tensor:
    layouts = placement(frames), placement(shifts)
    key = "shift_frames", layouts, filter, repr(fill), narrow  # NaN itself equals no key
    compute = plan_cache.calls.get(key) or plan_cache.remember(
        key, _plan(frames, shifts, filter, fill, narrow)
    )
    moved: Tensor = compute(frames, _for_kernels(shifts, frames))
    return moved


def _reference(frames: Tensor, shifts: Tensor, filter: str, fill: Any, narrow: bool) -> Tensor:
    _check(frames, shifts, filter, narrow)
    values = stats.widen_to_float(frames)
    moves = shifts.to(values.dtype).to(values.device)
    moves = moves.reshape(*shifts.shape[:-1], *[1] * (frames.dim() - shifts.dim() + 1), 2)
    values, rows_inside = shift_axis(values, moves[..., 0], -2, TAPS[filter])
    values, cols_inside = shift_axis(values, moves[..., 1], -1, TAPS[filter])
    filler = stats.constant(values, math.nan if fill is None else fill)
    moved = torch.where(rows_inside & cols_inside, values, filler)
    return moved.to(stats.mean_dtype(frames.dtype)).contiguous()


def _fake(frames: Tensor, shifts: Tensor, filter: str, fill: Any, narrow: bool) -> Tensor:
    _check(frames, shifts, filter, narrow)
    return frames.new_empty(frames.shape, dtype=stats.mean_dtype(frames.dtype))


def _batched(
    info: Any, dims: Dims, frames: Tensor, shifts: Tensor, filter: str, fill: Any, narrow: bool
) -> tuple[Tensor, int]:
    frames = batch_first(frames, dims[0], info.batch_size)
    shifts = batch_first(shifts, dims[1], info.batch_size)
    # One sample's shapes are checked, since a batch of narrow frames would look channels-last.
    _check_shapes(frames.shape[1:], frames.dtype, shifts.shape[1:], narrow)
    shift = torch.ops.torchframes.shift_frames
    if shifts.dim() == 2:
        return shift(frames, shifts, filter, fill, True), 0
    return shift(frames.flatten(0, 1), shifts.flatten(0, 1), filter, fill, True).view_as(frames), 0


# A schema cannot have NaN as a default, so None stands for it.
registry.define(
    'shift_frames(Tensor frames, Tensor shifts, str filter="bicubic", float? fill=None,'
    " bool narrow=False) -> Tensor",
    compiled=_shift,
    reference=_reference,
    fake=_fake,
    batched=_batched,
    backward=registry.through_reference,
    has_gradient=lambda *_: True,  # the shifts have one even where the frames are integers
)


def _as_shifts(shifts: Any) -> Any:
    """Convert lists and arrays to float64. Tensors in a list keep their gradient."""
    if isinstance(shifts, (Tensor, Proxy)):
        return shifts
    try:
        # Arrays go by way of lists, since torch refuses flipped and big-endian ones.
        items = list(shifts)
        if items and all(isinstance(item, Tensor) for item in items):
            return torch.stack(items)
        items = [item.tolist() if isinstance(item, np.ndarray) else item for item in items]
        pairs = torch.tensor(items, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"shifts must be (down, right) pairs of numbers: {error}") from error
    return pairs if items else pairs.view(0, 2)


def shift_frames(
    frames: Tensor,
    shifts: Tensor,
    filter: str = "bicubic",
    fill: float = math.nan,
    narrow: bool = False,
) -> Tensor:
    """Move frames down and to the right, by whole or fractional pixels.

    `result[y, x]` is the frame's value at `(y - down, x - right)`. It is `fill` where that place is
    outside `[0, H - 1] x [0, W - 1]`, and everywhere if the shift is not finite. Near an edge the
    filter repeats the edge's pixels. Along an axis whose shift is whole, pixels are copied exactly.
    Along any other, a NaN spreads to every result whose filter reaches it. Nothing is clipped, so
    "bicubic" and "lanczos" overshoot at sharp edges. Both frames and shifts have gradients.

    Args:
        frames: `(..., H, W)` with any strides.
        shifts: `(T, 2)`, with a (down, right) pair for each frame of `(T, ..., H, W)`, as
            `estimate_shifts` gives them. Or `(2,)`, which moves all frames alike. Integers or
            floats: a tensor on the host or the frames' device, a list or an array.
        filter: "bilinear" reads 2 pixels along each axis. "bicubic" reads 4, with a = -0.75 as in
            torch and OpenCV. "lanczos" reads 8, with Lanczos-4 weights that sum to 1.
        fill: The value where nothing lands.
        narrow: True if the frames really are at most 4 pixels wide, and not channels-last.

    Returns:
        A contiguous tensor of the frames' shape, in float32, or float64 for float64 frames.

    Example:
        >>> frame = torch.tensor([[10, 20, 40, 80]], dtype=torch.uint8)
        >>> torchframes.shift_frames(frame, (0, 1.5), filter="bilinear")
        tensor([[nan, nan, 15., 30.]])
    """
    if not torch.jit.is_scripting():
        checks.check_tensors(frames=frames)
        shifts, fill = _as_shifts(shifts), checks.as_real("fill", fill)
        checks.check_choice("filter", filter, tuple(TAPS))
        checks.check_flag("narrow", narrow)
        if can_skip_dispatch(frames, shifts, filter, fill, narrow):
            return _shift(frames, shifts, filter, fill, narrow)
    moved: Tensor = torch.ops.torchframes.shift_frames(frames, shifts, filter, fill, narrow)
    return moved
