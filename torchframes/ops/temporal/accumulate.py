"""`accumulate_` and `running_mean_`, which add frames to a tensor in place."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ...core.layout import TensorSpec, mask_spec, placement, value_range
from ...core.torch_private import can_skip_dispatch
from ..common import checks, plan_cache, registry, stacks, stats
from ..common.batching import Dims, batch_first, batch_mask
from ..common.checks import known, shown
from .overflow import OVERFLOW_CHOICES, checked_sum, has_wrapped, is_checked, overflow_error

Addition = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, float], None]

TOTAL_DTYPES = (
    torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32, torch.uint64,
    torch.int64, torch.float32, torch.float64,
)  # fmt: skip


def _holds(total: torch.dtype, frames: torch.dtype) -> bool:
    """Whether `total` is an allowed dtype that can hold every value of the dtype `frames`."""
    if total not in TOTAL_DTYPES:
        return False
    (lowest, highest), (least, most) = value_range(total), value_range(frames)
    return lowest <= least and most <= highest


def _check_dtypes(total: torch.dtype, frames: torch.dtype, blend: bool) -> None:
    if blend and not (total.is_floating_point and total in TOTAL_DTYPES):
        raise TypeError(
            f"average must be float32 or float64, got {total}, in which small steps would be "
            "lost; start from frame.float()"
        )
    if not _holds(total, frames):
        roomy = (d for d in TOTAL_DTYPES if _holds(d, frames))
        allowed = ", ".join(str(dtype).removeprefix("torch.") for dtype in roomy)
        raise TypeError(
            f"total has the dtype {total}, which cannot hold sums of {frames} frames; give it one "
            f"of {allowed}, or use a FrameAccumulator, which widens its sums itself"
        )


def _check_shapes(name: str, shape: Sequence[int], frames_shape: Sequence[int]) -> None:
    pairs = zip(reversed(shape), reversed(frames_shape), strict=False)
    fits = len(shape) >= 2 and 0 <= len(frames_shape) - len(shape) <= 1
    if not fits or any(known(size != other) for size, other in pairs):
        raise ValueError(
            f"{name} has the shape {shown(shape)} and the frames {shown(frames_shape)}; pass one "
            f"(..., H, W) frame of {name}'s shape, or a stack of them with time first"
        )


def _check_alpha(alpha: float) -> None:
    if not 0 <= alpha <= 1:
        raise ValueError(
            f"alpha must be from 0 to 1, got {alpha}; it is the weight of each new frame"
        )


def _check(
    total: Tensor,
    frames: Tensor,
    mask: Tensor | None,
    shifts: Tensor | None,
    blend: bool,
    narrow: bool = False,
) -> Tensor:
    """Check the arguments, and return the frames as a stack. `blend` means `running_mean_`."""
    name = "average" if blend else "total"
    checks.check_strided(name, total)
    checks.check_strided("frames", frames)
    checks.check_frames(frames.shape, frames.dtype)
    _check_shapes(name, total.shape, frames.shape)
    _check_dtypes(total.dtype, frames.dtype, blend)
    checks.check_device(name, total, frames)
    if mask is not None:
        checks.check_mask(mask, frames)
    single = frames.dim() == total.dim()
    stack = frames[None] if single else frames
    if shifts is not None:
        stacks.check_shifts(shifts, stack, single, narrow)
    return stack


def _undo_overflow(
    total: Tensor, frames: Tensor, mask: Tensor | None, shifts: Tensor | None
) -> None:
    """Restore `total` and raise OverflowError, after the CPU kernel has seen a sum wrap.

    If later frames brought the sum back into range, the total is right and nothing happens.
    """

    def sum_in(dtype: torch.dtype) -> Tensor:
        sums = torch.zeros_like(total, dtype=dtype)
        add_frames(sums, frames, mask, shifts, overflow="wrap", narrow=True)
        return sums

    before = (stats.widen(total) - sum_in(torch.int64)).to(total.dtype)
    rough_sum = sum_in(torch.float64)
    wrapped = has_wrapped(before, total, rough_sum)
    if wrapped.any():
        total.copy_(before)
        raise overflow_error(before, rough_sum, wrapped)


def _plan(
    total: Tensor,
    frames: Tensor,
    mask: Tensor | None,
    shifts: Tensor | None,
    blend: bool,
    overflow: str,
    narrow: bool,
) -> Addition:
    """Check the arguments, and return a function that runs the op on tensors of this layout."""
    stack = _check(total, frames, mask, shifts, blend, narrow)
    checked = is_checked(total.dtype, overflow)
    name = "average" if blend else "total"
    check_overlap = checks.overlap_check(name, total, frames=frames, mask=mask, shifts=shifts)
    if stack.numel() == 0:
        return plan_cache.do_nothing
    specs = TensorSpec.of(total), TensorSpec.of(stack), mask_spec(mask, stack)
    run = stacks.kernels(stack).plan_add(*specs, shifts is not None, blend, checked)

    def add(
        total: Tensor, frames: Tensor, mask: Tensor | None, shifts: Tensor | None, alpha: float
    ) -> None:
        check_overlap(total, frames, mask, shifts)
        shifts = stacks.shifts_for_kernels(shifts, frames)
        increment_version((total,))
        if run(total, frames, mask, shifts, alpha):
            _undo_overflow(total, frames, mask, shifts)

    return add


def add_frames(
    total: Tensor,
    frames: Tensor,
    mask: Tensor | None = None,
    shifts: Tensor | None = None,
    overflow: str = "raise",
    narrow: bool = False,
    alpha: float | None = None,
) -> None:
    """Run `accumulate_`, or with `alpha` `running_mean_`, directly on CPU or CUDA tensors."""
    blend = alpha is not None
    key = (
        "add",
        placement(total),
        placement(frames),
        mask is not None and placement(mask),
        shifts is not None and placement(shifts),
        blend,
        overflow,
        narrow,
    )
    add = plan_cache.calls.get(key) or plan_cache.remember(
        key, _plan(total, frames, mask, shifts, blend, overflow, narrow)
    )
    add(total, frames, mask, shifts, alpha or 0.0)


def batch_addition(
    info: Any, dims: Dims, total: Tensor, frames: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """For vmap: make the mapped dimensions `dims` of the three tensors a batch dimension."""
    if dims[0] is None:
        raise ValueError("the first argument must be mapped over, or every sample would add to it")
    total, frames = total.movedim(dims[0], 0), batch_first(frames, dims[1], info.batch_size)
    _check_shapes("the first argument", total.shape[1:], frames.shape[1:])
    if frames.dim() > total.dim():
        return total, *stacks.batch_after_time(info.batch_size, frames, 0, mask, dims[2])
    return total, frames, None if mask is None else batch_mask(mask, dims[2], frames)


# accumulate_


def check_accumulate(
    total: Tensor,
    frames: Tensor,
    mask: Tensor | None = None,
    shifts: Tensor | None = None,
    overflow: str = "raise",
    narrow: bool = False,
) -> Tensor:
    checks.check_choice("overflow", overflow, OVERFLOW_CHOICES)
    return _check(total, frames, mask, shifts, False, narrow)


def reference_accumulate(
    total: Tensor,
    frames: Tensor,
    mask: Tensor | None = None,
    shifts: Tensor | None = None,
    overflow: str = "raise",
    narrow: bool = False,
) -> Tensor:
    stack = check_accumulate(total, frames, mask, shifts, overflow, narrow)
    values, use = stats.widen(stack), stacks.used_pixels(stack, mask)
    if shifts is not None:
        values, use = stacks.reference_shift(values, use, shifts)
    before = stats.widen(total)
    values = torch.where(use, values.to(before.dtype), 0)
    checked = is_checked(total.dtype, overflow)
    return (checked_sum(total, values) if checked else before + values.sum(0)).to(total.dtype)


def _batched_accumulate(
    info: Any,
    dims: Dims,
    total: Tensor,
    frames: Tensor,
    mask: Tensor | None,
    shifts: Tensor | None,
    overflow: str,
    narrow: bool,
) -> None:
    total, frames, mask = batch_addition(info, dims, total, frames, mask)
    if shifts is not None:  # check one sample, since a batch of narrow frames looks channels-last
        checks.check_channels_first(total.shape[1:], narrow)
    accumulate = functools.partial(
        torch.ops.torchframes.accumulate_, overflow=overflow, narrow=True
    )
    if shifts is None or dims[3] is None:
        accumulate(total, frames, mask, shifts)
        return
    axis, mask = frames.dim() - total.dim(), stacks.expand_mask(mask, frames)
    # Each sample has its own shifts, but one launch takes only one shift for each time step.
    for i in range(info.batch_size):
        own_mask = None if mask is None else mask.select(axis, i)
        own_shifts = shifts.select(dims[3], i)
        accumulate(total[i], frames.select(axis, i), own_mask, own_shifts)


registry.define_in_place(
    "accumulate_(Tensor(a!) total, Tensor frames, Tensor? mask=None, Tensor? shifts=None,"
    ' str overflow="raise", bool narrow=False)',
    compiled=add_frames,
    reference=reference_accumulate,
    check=check_accumulate,
    batched=_batched_accumulate,
)


# running_mean_


def _running_mean(
    average: Tensor, frames: Tensor, alpha: float, mask: Tensor | None = None
) -> None:
    _check_alpha(alpha)
    add_frames(average, frames, mask, alpha=alpha)


def _check_running_mean(
    average: Tensor, frames: Tensor, alpha: float, mask: Tensor | None = None
) -> Tensor:
    _check_alpha(alpha)
    return _check(average, frames, mask, None, True)


def _reference_running_mean(
    average: Tensor, frames: Tensor, alpha: float, mask: Tensor | None = None
) -> Tensor:
    """In closed form: a frame's weight shrinks by `1 - alpha` for each later frame that is used."""
    stack = _check_running_mean(average, frames, alpha, mask)
    before, use = stats.widen(average), stacks.used_pixels(stack, mask)
    used = use.to(before.dtype)
    count, fading = used.sum(0), before.new_full((), 1 - alpha)
    terms = alpha * fading ** (count - used.cumsum(0)) * stats.widen(stack).to(before.dtype)
    return (fading**count * before + torch.where(use, terms, 0).sum(0)).to(average.dtype)


def _batched_running_mean(
    info: Any, dims: Dims, average: Tensor, frames: Tensor, alpha: float, mask: Tensor | None
) -> None:
    average, frames, mask = batch_addition(info, (*dims[:2], dims[3]), average, frames, mask)
    torch.ops.torchframes.running_mean_(average, frames, alpha, mask)


registry.define_in_place(
    "running_mean_(Tensor(a!) average, Tensor frames, float alpha, Tensor? mask=None)",
    compiled=_running_mean,
    reference=_reference_running_mean,
    check=_check_running_mean,
    batched=_batched_running_mean,
)


def accumulate_(
    total: Tensor,
    frames: Tensor,
    mask: Tensor | None = None,
    shifts: Tensor | None = None,
    overflow: str = "raise",
    narrow: bool = False,
) -> Tensor:
    """Add one frame, or a whole stack in one pass, to `total` in place.

    Args:
        total: `(..., H, W)` of float32, float64, or integers that can hold any value of the frames.
        frames: One frame of `total`'s shape, or a stack `(T, ..., H, W)`, with any strides.
        mask: Bools that broadcast to the frames; true means "use". It moves with `shifts`.
        shifts: `(T, 2)` integers, as a tensor, array or list. Frame t lands moved down and right by
            that much, and what leaves the frame is dropped.
        overflow: What happens if a sum does not fit an integer `total`. With "raise" the CPU raises
            `OverflowError` and leaves `total` as it was, and a GPU fails with a device-side
            assertion. With "wrap" the sum wraps around, as in `add_`.
        narrow: True if frames with `shifts` really are at most 4 pixels wide, not channels-last.

    Returns:
        `total`.

    Example:
        >>> total = torch.zeros(1, 2, dtype=torch.int32)
        >>> torchframes.accumulate_(total, torch.full((3, 1, 2), 200, dtype=torch.uint8))
        tensor([[600, 600]], dtype=torch.int32)
    """
    if not torch.jit.is_scripting():
        checks.check_tensors(total=total, frames=frames, mask=mask)
        shifts = stacks.as_shifts(shifts)
        checks.check_flag("narrow", narrow)
        checks.check_choice("overflow", overflow, OVERFLOW_CHOICES)
        if can_skip_dispatch(total, frames, mask, shifts, overflow, narrow):
            add_frames(total, frames, mask, shifts, overflow, narrow)
            return total
    result: Tensor = torch.ops.torchframes.accumulate_(
        total, frames, mask, shifts, overflow, narrow
    )
    return result


def running_mean_(
    average: Tensor, frames: Tensor, alpha: float, mask: Tensor | None = None
) -> Tensor:
    """Blend frames into `average` in place: `average += alpha * (frame - average)` for each.

    Args:
        average: `(..., H, W)` of float32 or float64.
        frames: One frame of `average`'s shape, or a stack of them, with any strides.
        alpha: The weight of each new frame, from 0 to 1.
        mask: Bools that broadcast to the frames. Where it is false, `average` stays as it is.

    Returns:
        `average`.

    Example:
        >>> frames = torch.full((2, 1, 2), 100, dtype=torch.uint8)
        >>> torchframes.running_mean_(torch.zeros(1, 2), frames, alpha=0.5)
        tensor([[75., 75.]])
    """
    if not torch.jit.is_scripting():
        checks.check_tensors(average=average, frames=frames, mask=mask)
        alpha = checks.as_real("alpha", alpha, "a number from 0 to 1")
        if can_skip_dispatch(average, frames, alpha, mask):
            _running_mean(average, frames, alpha, mask)
            return average
    result: Tensor = torch.ops.torchframes.running_mean_(average, frames, alpha, mask)
    return result
