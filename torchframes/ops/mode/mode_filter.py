"""`mode_filter`: the commonest value around each pixel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.layout import TensorSpec, placement, value_range
from ...core.torch_private import can_skip_dispatch
from ..common import checks, plan_cache, registry, stats

MAX_RADIUS = 32
# No window has this many votes, so a larger `min_count` can be lowered to it.
MORE_THAN_ANY_WINDOW = 2**15


def label_bits(dtype: torch.dtype) -> int:
    return 1 if dtype is torch.bool else 8 * dtype.itemsize


def check_settings(radius: int, bitshift: int, min_count: int) -> None:
    if not 0 <= radius <= MAX_RADIUS:
        fix = "; for a wider window, filter a subsampled frame such as frames[..., ::2, ::2]"
        raise ValueError(
            f"radius must be from 0 to {MAX_RADIUS}, got {radius}"
            + (fix if radius > 0 else "; 1 gives a window of 3×3 pixels")
        )
    if bitshift < 0:
        raise ValueError(f"bitshift must be 0 or more, got {bitshift}; 0 votes on whole values")
    if min_count < 1:
        raise ValueError(f"min_count must be 1 or more, got {min_count}; 1 lets any winner stand")


def _check(frames: Tensor, radius: int, bitshift: int, min_count: int, narrow: bool) -> None:
    checks.check_strided("frames", frames)
    if frames.is_floating_point():
        raise TypeError(
            f"the mode filter counts equal values, so it needs integer frames, got {frames.dtype}; "
            "pass labels such as frames.round().int(), or filter before converting to float"
        )
    checks.check_frames(frames.shape, frames.dtype)
    checks.check_channels_first(frames.shape, narrow)
    check_settings(radius, bitshift, min_count)
    bits = label_bits(frames.dtype)
    if bitshift >= bits:
        raise ValueError(
            f"bitshift must be from 0 to {bits - 1} for {frames.dtype} frames, got {bitshift}; "
            "it is the number of low bits to leave out of the vote"
        )


def _plan(
    frames: Tensor, radius: int, bitshift: int, min_count: int, ignore: int | None, narrow: bool
) -> Callable[[Tensor], Tensor]:
    _check(frames, radius, bitshift, min_count, narrow)
    lowest, highest = value_range(frames.dtype)
    if ignore is not None and not lowest <= ignore <= highest:
        ignore = None
    settings = radius, bitshift, min(min_count, MORE_THAN_ANY_WINDOW), ignore

    def plan() -> Any:
        return registry.kernels("mode", frames).plan_mode_filter(TensorSpec.of(frames), *settings)

    return plan_cache.with_new_result(frames.shape, frames.dtype, frames, plan)


def _filter(
    frames: Tensor,
    radius: int = 1,
    bitshift: int = 0,
    min_count: int = 1,
    ignore: int | None = None,
    narrow: bool = False,
) -> Tensor:
    settings = radius, bitshift, min_count, ignore, narrow
    key = "mode_filter", placement(frames), settings
    compute = plan_cache.calls.get(key) or plan_cache.remember(key, _plan(frames, *settings))
    modes: Tensor = compute(frames)
    return modes


def _windows(values: Tensor, radius: int) -> Tensor:
    """Each pixel's window along a new last dimension, with 0 outside the frame."""
    padded, side = torch.nn.functional.pad(values, [radius] * 4), 2 * radius + 1
    height, width = values.shape[-2:]
    columns = torch.stack([padded.narrow(-2, i, height) for i in range(side)], -1)
    return torch.cat([columns.narrow(-2, i, width) for i in range(side)], -1)


def _reference(
    frames: Tensor,
    radius: int = 1,
    bitshift: int = 0,
    min_count: int = 1,
    ignore: int | None = None,
    narrow: bool = False,
) -> Tensor:
    """Sort each window, count the votes in each run of equal labels, and take the best run."""
    _check(frames, radius, bitshift, min_count, narrow)
    values = stats.widen(frames)
    may_vote = torch.ones_like(values, dtype=torch.bool) if ignore is None else values != ignore
    labels, order = _windows(values & -(1 << bitshift), radius).sort(-1)
    ballots = _windows(may_vote.int(), radius).gather(-1, order)
    runs = (labels != torch.cat([labels[..., :1], labels[..., :-1]], -1)).long().cumsum(-1)
    votes = torch.zeros_like(ballots).scatter_add(-1, runs, ballots).gather(-1, runs)
    winners = labels.gather(-1, votes.argmax(-1, keepdim=True)).squeeze(-1)
    stands = may_vote & (votes.amax(-1) >= min(min_count, MORE_THAN_ANY_WINDOW))
    return torch.where(stands, winners, values).to(frames.dtype).contiguous()


def _fake(
    frames: Tensor,
    radius: int = 1,
    bitshift: int = 0,
    min_count: int = 1,
    ignore: int | None = None,
    narrow: bool = False,
) -> Tensor:
    _check(frames, radius, bitshift, min_count, narrow)
    return frames.new_empty(frames.shape)


def _batched(info: Any, dims: Sequence[int], frames: Tensor, *others: Any) -> tuple[Tensor, int]:
    *settings, narrow = others
    frames = frames.movedim(dims[0], 0)
    checks.check_frames(frames.shape[1:], frames.dtype)
    # One sample's shape is checked, since a batch of narrow frames would look channels-last.
    checks.check_channels_first(frames.shape[1:], narrow)
    return torch.ops.torchframes.mode_filter(frames, *settings, narrow=True), 0


registry.define(
    "mode_filter(Tensor frames, int radius=1, int bitshift=0, int min_count=1, int? ignore=None,"
    " bool narrow=False) -> Tensor",
    compiled=_filter,
    reference=_reference,
    fake=_fake,
    batched=_batched,
    backward=None,
)


def as_settings(radius: Any, bitshift: Any, min_count: Any, ignore: Any) -> tuple[Any, ...]:
    """Convert the filter's settings to Python integers, or raise TypeError."""
    ignore = int(ignore) if isinstance(ignore, bool) else ignore
    return (
        checks.as_integer("radius", radius),
        checks.as_integer("bitshift", bitshift),
        checks.as_integer("min_count", min_count),
        None if ignore is None else checks.as_integer("ignore", ignore),
    )


def mode_filter(
    frames: Tensor,
    radius: int = 1,
    bitshift: int = 0,
    min_count: int = 1,
    ignore: int | None = None,
    narrow: bool = False,
) -> Tensor:
    """Replace each pixel by the commonest value in the square window around it.

    The smallest value wins a tie. Each channel is filtered by itself.

    Args:
        frames: `(..., H, W)` integers or bools, with any strides and any label values.
        radius: From 0 to 32. The window is `2 * radius + 1` pixels wide, and clipped at the border.
        bitshift: Votes are on `value >> bitshift`, and the winner is shifted back.
        min_count: A pixel stays as it is if the winner has fewer votes. 3 gives Pillow's result.
        ignore: Pixels of this value do not vote, and stay as they are.
        narrow: True if the frames really are at most 4 pixels wide, and not channels-last.

    Returns:
        A contiguous tensor of the frames' shape and dtype.

    Example:
        >>> labels = torch.tensor([[1, 1, 2, 2], [1, 7, 2, 2], [1, 1, 2, 2]], dtype=torch.uint8)
        >>> torchframes.mode_filter(labels)[1].tolist()
        [1, 1, 2, 2]
    """
    if not torch.jit.is_scripting():
        checks.check_tensors(frames=frames)
        radius, bitshift, min_count, ignore = as_settings(radius, bitshift, min_count, ignore)
        checks.check_flag("narrow", narrow)
        if can_skip_dispatch(frames, radius, bitshift, min_count, ignore, narrow):
            return _filter(frames, radius, bitshift, min_count, ignore, narrow)
    modes: Tensor = torch.ops.torchframes.mode_filter(
        frames, radius, bitshift, min_count, ignore, narrow
    )
    return modes
