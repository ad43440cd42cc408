"""`frame_stats` and `window_mean`, which make new tensors from a stack of frames."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.layout import TensorSpec, mask_spec, optional_placement, placement
from ...core.torch_private import can_skip_dispatch
from ..common import checks, plan_cache, registry, stacks, stats
from ..common.batching import Dims
from ..common.checks import known, shown
from ..common.stats import Stats

# frame_stats


def _check_stats(frames: Tensor, mask: Tensor | None, correction: int) -> None:
    stacks.check_some_frames(frames, mask)
    checks.check_correction(correction)


def _plan_stats(
    frames: Tensor, mask: Tensor | None, correction: int
) -> Callable[[Tensor, Tensor | None], tuple[Tensor, ...]]:
    _check_stats(frames, mask, correction)
    shape, dtypes = frames.shape[1:], stats.stats_dtypes(frames.dtype)
    allocators = [plan_cache.allocator(shape, dtype, frames.device) for dtype in dtypes]
    run: plan_cache.Run = plan_cache.do_nothing
    if frames.numel():
        spec = TensorSpec.of(frames)
        outs = [spec.new_empty(shape, dtype) for dtype in dtypes]
        run = stacks.kernels(frames).plan_stats(outs, spec, mask_spec(mask, frames), correction)

    def compute(frames: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        outs = tuple(allocate() for allocate in allocators)
        run(outs, frames, mask)
        return outs

    return compute


def _stats(frames: Tensor, mask: Tensor | None = None, correction: int = 0) -> tuple[Tensor, ...]:
    key = "frame_stats", placement(frames), optional_placement(mask), correction
    compute = plan_cache.calls.get(key) or plan_cache.remember(
        key, _plan_stats(frames, mask, correction)
    )
    results: tuple[Tensor, ...] = compute(frames, mask)
    return results


def _reference_stats(
    frames: Tensor, mask: Tensor | None = None, correction: int = 0
) -> tuple[Tensor, ...]:
    _check_stats(frames, mask, correction)
    use = stacks.used_pixels(frames, mask)
    results = stats.reference_stats(stats.widen(frames), use, (0,), frames.dtype, correction)
    return tuple(result.contiguous() for result in results)


def _fake_stats(
    frames: Tensor, mask: Tensor | None = None, correction: int = 0
) -> tuple[Tensor, ...]:
    _check_stats(frames, mask, correction)
    return stats.empty_stats(frames, frames.shape[1:])


def _batched_stats(
    info: Any, dims: Dims, frames: Tensor, mask: Tensor | None, correction: int
) -> tuple[tuple[Tensor, ...], int]:
    frames, mask = stacks.batch_after_time(info.batch_size, frames, dims[0], mask, dims[1])
    return torch.ops.torchframes.frame_stats(frames, mask, correction), 0


def _stats_backward(
    grads: Sequence[Tensor | None],
    results: Sequence[Tensor],
    frames: Tensor,
    mask: Tensor | None,
    correction: int,
) -> Tensor:
    return stats.stats_gradient(
        grads, results, frames, mask, correction, lambda group: group, lambda flags: flags.sum(0)
    )


registry.define(
    "frame_stats(Tensor frames, Tensor? mask=None, int correction=0)"
    " -> (Tensor mean, Tensor std, Tensor min, Tensor max, Tensor count)",
    compiled=_stats,
    reference=_reference_stats,
    fake=_fake_stats,
    batched=_batched_stats,
    backward=_stats_backward,
)


# window_mean

MOST_REREADS = 8  # of a frame, by windows that are summed separately


def check_window(size: int, step: int) -> None:
    if known(size < 1):
        raise ValueError(f"size must be at least 1 frame, got {int(size)}")
    if known(step < 1):
        raise ValueError(f"step must be at least 1 frame, got {int(step)}")


def _window_shape(frames: Tensor, size: int, step: int) -> tuple[int, ...]:
    """Check the arguments, and return the result's shape."""
    stacks.check_stack(frames, None)
    check_window(size, step)
    if known(size > frames.shape[0]):
        raise ValueError(
            f"a window of {int(size)} frames is longer than the stack, which has the shape "
            f"{shown(frames.shape)} with time first; size may be up to {int(frames.shape[0])}"
        )
    return (frames.shape[0] - size) // step + 1, *frames.shape[1:]


def _bounded(step: int, frames: Tensor) -> int:
    """A step that gives the same windows, and cannot make a stride overflow."""
    return frames.shape[0] if known(step > frames.shape[0]) else step


def _slide_in_parts(out: Tensor, frames: Tensor, size: int, step: int) -> None:
    """Find every window and keep each `step`-th, a part at a time to bound the memory."""
    if isinstance(out.shape[0], torch.SymInt):  # a package cannot loop over a dynamic size
        kept = step * torch.arange(out.shape[0], device=out.device)
        out.copy_(_window(frames, size).index_select(0, kept))
        return
    length = max(len(out), size // 4) // step
    for first in range(0, len(out), length):
        part = out[first : first + length]
        span = frames.narrow(0, first * step, (len(part) - 1) * step + size)
        part.copy_(_window(span, size)[::step])


def _plan_window(frames: Tensor, size: int, step: int) -> Callable[[Tensor], Tensor]:
    shape, dtype = _window_shape(frames, size, step), stats.mean_dtype(frames.dtype)

    def plan() -> Any:
        if step > 1 and size > MOST_REREADS * step:
            return lambda out, frames: _slide_in_parts(out, frames, size, step)
        spec = TensorSpec.of(frames)
        out = spec.new_empty(shape, dtype)
        if step > 1:  # the windows lie side by side in a view that has `size` frames
            windows = frames.unfold(0, size, _bounded(step, frames)).movedim(-1, 0)
            spec, out = TensorSpec.of(windows), spec.new_empty((1, *shape), dtype)
        return stacks.kernels(frames).plan_window_mean(out, spec, size)

    return plan_cache.with_new_result(shape, dtype, frames, plan)


def _window(frames: Tensor, size: int, step: int = 1) -> Tensor:
    key = "window_mean", placement(frames), size, step
    compute = plan_cache.calls.get(key) or plan_cache.remember(
        key, _plan_window(frames, size, step)
    )
    means: Tensor = compute(frames)
    return means


def _reference_window(frames: Tensor, size: int, step: int) -> Tensor:
    """Build sums of 1, 2, 4 ... frames by doubling, and add those whose bit is set in `size`."""
    _window_shape(frames, size, step)
    count, sums = frames.shape[0] - size + 1, stats.widen_to_float(frames)
    if not isinstance(count, int):  # a program with dynamic sizes may be given too few frames
        sums = checks.fail_unless(torch.full((), count, device=sums.device) > 0, sums)
    size, span, start, terms = int(size), 1, 0, []
    while span <= size:
        if size & span:
            terms.append(sums.narrow(0, start, count)[:: _bounded(step, frames)])
            start += span
        if 2 * span <= size:
            sums = sums[:-span] + sums[span:]
        span *= 2
    # Divide by a tensor: torch may replace division by a number with a less exact multiplication.
    means = sum(terms[1:], terms[0]) / sums.new_full((1,), size)
    return means.to(stats.mean_dtype(frames.dtype)).contiguous()


def _fake_window(frames: Tensor, size: int, step: int) -> Tensor:
    return frames.new_empty(_window_shape(frames, size, step), dtype=stats.mean_dtype(frames.dtype))


def _batched_window(
    info: Any, dims: Dims, frames: Tensor, size: int, step: int
) -> tuple[Tensor, int]:
    frames, _ = stacks.batch_after_time(info.batch_size, frames, dims[0], None, None)
    return torch.ops.torchframes.window_mean(frames, size, step), 1


def _window_backward(
    grads: Sequence[Tensor], results: Sequence[Tensor], frames: Tensor, size: int, step: int
) -> Tensor:
    """Each frame gets the mean gradient of its `size` windows. Those not in the result count 0."""
    count = frames.shape[0]
    padded = grads[0].new_zeros((count + size - 1, *frames.shape[1:]))
    padded[size - 1 : count : _bounded(step, frames)] = grads[0]
    gradient: Tensor = torch.ops.torchframes.window_mean(padded, size)
    return gradient.to(frames.dtype)


registry.define(
    "window_mean(Tensor frames, SymInt size, SymInt step=1) -> Tensor",
    compiled=_window,
    reference=_reference_window,
    fake=_fake_window,
    batched=_batched_window,
    backward=_window_backward,
    linear=True,
)


def frame_stats(frames: Tensor, mask: Tensor | None = None, correction: int = 0) -> Stats:
    """Return the mean, deviation, minimum, maximum and count of each pixel over time.

    Args:
        frames: `(T, ..., H, W)` with any strides. They are read once.
        mask: Bools that broadcast to the frames; true means "use".
        correction: The variance divides by `count - correction`. 0 gives NumPy's and OpenCV's
            deviation, and 1 torch's.

    Returns:
        `Stats` whose fields have the shape of one frame.

    Example:
        >>> frames = torch.tensor([[[10, 5]], [[20, 5]]], dtype=torch.uint8)
        >>> stats = torchframes.frame_stats(frames)
        >>> stats.mean.tolist(), stats.std.tolist()
        ([[15.0, 5.0]], [[5.0, 0.0]])
    """
    if not torch.jit.is_scripting():
        checks.check_tensors(frames=frames, mask=mask)
        correction = checks.as_integer("correction", correction)
        if can_skip_dispatch(frames, mask, correction):
            return Stats(*_stats(frames, mask, correction))
    results = torch.ops.torchframes.frame_stats(frames, mask, correction)
    return Stats(results[0], results[1], results[2], results[3], results[4])


def window_mean(frames: Tensor, size: int, step: int = 1) -> Tensor:
    """Return the mean of every `size` consecutive frames: a moving average over time.

    8- and 16-bit integers are summed exactly, and a NaN spoils only the windows that hold it.

    Args:
        frames: `(T, ..., H, W)` with any strides.
        size: The number of frames in a window, from 1 to T.
        step: How many frames apart the windows start. `step=size` bins the frames in time. Frames
            after the last whole window are left out.

    Returns:
        `((T - size) // step + 1, ..., H, W)` in float32, or float64 for float64 frames.

    Example:
        >>> frames = torch.tensor([0, 10, 20, 60], dtype=torch.uint8).view(4, 1, 1)
        >>> torchframes.window_mean(frames, 2).flatten()
        tensor([ 5., 15., 40.])
        >>> torchframes.window_mean(frames, 2, step=2).flatten()
        tensor([ 5., 40.])
    """
    if not torch.jit.is_scripting():
        checks.check_tensors(frames=frames)
        size, step = checks.as_integer("size", size), checks.as_integer("step", step)
        if can_skip_dispatch(frames, size, step):
            return _window(frames, size, step)
    means: Tensor = torch.ops.torchframes.window_mean(frames, size, step)
    return means
