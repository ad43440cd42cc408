"""`box_stats`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.layout import TensorSpec, placement
from ...core.torch_private import can_skip_dispatch
from ..common import checks, plan_cache, registry, stats
from ..common.batching import Dims, batch_first
from ..common.stats import Stats
from .boxes import Boxes, Grads, as_boxes, check_boxes, gradient, reference_stats
from .results import Compute, with_new_results


def _check(frames: Tensor, boxes: Tensor, correction: int, narrow: bool) -> tuple[int, ...]:
    """Check the arguments, and return the results' shape."""
    checks.check_strided("frames", frames)
    checks.check_frames(frames.shape, frames.dtype)
    checks.check_channels_first(frames.shape, narrow)
    check_boxes(boxes, frames)
    checks.check_correction(correction)
    return *frames.shape[:-2], boxes.shape[0]


def _plan(frames: Tensor, boxes: Tensor, correction: int, narrow: bool) -> Compute:
    def plan() -> plan_cache.Run:
        specs = TensorSpec.of(frames), TensorSpec.of(boxes)
        run: plan_cache.Run = registry.kernels("regions", frames).plan_box_stats(*specs, correction)
        return run

    shape = _check(frames, boxes, correction, narrow)
    return with_new_results(shape, stats.stats_dtypes(frames.dtype), frames.device, plan)


def _compute(
    frames: Tensor, boxes: Tensor, correction: int = 0, narrow: bool = False
) -> tuple[Tensor, ...]:
    key = "boxes", placement(frames), placement(boxes), correction, narrow
    compute: Compute = plan_cache.calls.get(key) or plan_cache.remember(
        key, _plan(frames, boxes, correction, narrow)
    )
    return compute(frames, boxes)


def _reference(frames: Tensor, boxes: Tensor, correction: int, narrow: bool) -> tuple[Tensor, ...]:
    _check(frames, boxes, correction, narrow)
    return reference_stats(frames, boxes, correction)


def _fake(frames: Tensor, boxes: Tensor, correction: int, narrow: bool) -> tuple[Tensor, ...]:
    return stats.empty_stats(frames, _check(frames, boxes, correction, narrow))


def _batched(
    info: Any, dims: Dims, frames: Tensor, boxes: Tensor, correction: int, narrow: bool
) -> tuple[tuple[Tensor, ...], int]:
    size, op = info.batch_size, torch.ops.torchframes.box_stats
    frames, boxes = batch_first(frames, dims[0], size), batch_first(boxes, dims[1], size)
    one_frame, one_list = (x.new_empty(()).expand(x.shape[1:]) for x in (frames, boxes))
    shape = _check(one_frame, one_list, correction, narrow)
    if size == 0:
        return stats.empty_stats(frames, (0, *shape)), 0
    if dims[1] is None:
        return op(frames, boxes[0], correction, True), 0
    if dims[0] is None:
        joined = op(frames[0], boxes.flatten(0, 1), correction, True)
        return tuple(field.unflatten(-1, (size, shape[-1])) for field in joined), len(shape) - 1
    samples = [op(frames[i], boxes[i], correction, True) for i in range(size)]
    return tuple(torch.stack(field) for field in zip(*samples, strict=True)), 0


def _backward(
    grads: Grads,
    results: Sequence[Tensor],
    frames: Tensor,
    boxes: Tensor,
    correction: int,
    narrow: bool,
) -> Tensor:
    return gradient(grads, results, frames, boxes, correction)


registry.define(
    "box_stats(Tensor frames, Tensor boxes, int correction=0, bool narrow=False)"
    " -> (Tensor mean, Tensor std, Tensor min, Tensor max, Tensor count)",
    compiled=_compute,
    reference=_reference,
    fake=_fake,
    batched=_batched,
    backward=_backward,
)


def box_stats(frames: Tensor, boxes: Boxes, correction: int = 0, narrow: bool = False) -> Stats:
    """Return the mean, deviation, minimum, maximum and count of each of K boxes, in every frame.

    Args:
        frames: `(..., H, W)` bools, integers of up to 32 bits, int64 or floats, with any strides.
        boxes: Integers `(x1, y1, x2, y2)` with the ends excluded, as a tensor or an array of the
            shape `(K, 4)`, or as a list. They may overlap, and are clipped to the frame. A box
            with no pixel has a count of 0 and a NaN mean.
        correction: The variance divides by `count - correction`. 0 gives NumPy's and OpenCV's
            deviation, and 1 torch's.
        narrow: True if the frames really are at most 4 pixels wide, and not channels-last.

    Returns:
        `Stats` whose fields have the shape `(..., K)`.

    Example:
        >>> frame = torch.tensor([[0, 10, 20], [30, 40, 50]], dtype=torch.uint8)
        >>> stats = torchframes.box_stats(frame, [(0, 0, 2, 1), (1, 0, 99, 99)])
        >>> stats.mean.tolist(), stats.count.tolist()
        ([5.0, 30.0], [2, 4])
    """
    if not torch.jit.is_scripting():
        checks.check_tensors(frames=frames)
        correction = checks.as_integer("correction", correction)
        checks.check_flag("narrow", narrow)
    listed = as_boxes(boxes, frames)
    if not torch.jit.is_scripting():  # noqa: SIM102, since TorchScript would compile both sides
        if can_skip_dispatch(frames, listed, correction, narrow):
            return Stats(*_compute(frames, listed, correction, narrow))
    results = torch.ops.torchframes.box_stats(frames, listed, correction, narrow)
    return Stats(results[0], results[1], results[2], results[3], results[4])
