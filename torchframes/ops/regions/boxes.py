"""Checks boxes, and gives their statistics and gradients in plain torch."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy

from ...core.samples import is_tv_tensor
from ...core.torch_private import can_skip_dispatch
from ..common import checks, stats

Boxes = Tensor | list[list[int]] | list[tuple[int, int, int, int]]
Grads = Sequence[Tensor | None]
Part = tuple[int, int]  # of the boxes: the first, and how many

BOX_DTYPES = (torch.int32, torch.int64)
SHORT_DTYPES = (torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32)
MOST_MASKED = 2**24  # pixels in the masks of the boxes that plain torch takes at once


def check_boxes(boxes: Tensor, frames: Tensor) -> None:
    if boxes.dtype not in BOX_DTYPES:
        fix = "boxes.round().long()" if boxes.is_floating_point() else "boxes.long()"
        raise TypeError(f"boxes must be int32 or int64, got {boxes.dtype}; pass {fix}")
    checks.check_strided("boxes", boxes)
    if boxes.dim() != 2 or checks.known(boxes.shape[1] != 4):
        raise ValueError(
            f"boxes must have the shape (K, 4), with a row (x1, y1, x2, y2) for each box, got "
            f"{checks.shown(boxes.shape)}; pass one box as [box], and use torch.vmap to give each "
            "frame its own boxes"
        )
    checks.check_device("boxes", boxes, frames)


def _from_numbers(boxes: Any) -> Tensor:
    expected = "boxes must be a tensor, an array or a list of boxes (x1, y1, x2, y2)"
    if not isinstance(boxes, (list, tuple, np.ndarray)):
        raise TypeError(f"{expected}, got {type(boxes).__name__}")
    if torch.compiler.is_compiling():
        return torch.as_tensor(boxes) if len(boxes) else torch.zeros((0, 4), dtype=torch.int64)
    try:
        array = np.asarray(boxes)
    except ValueError:
        raise ValueError(f"{expected}, but their lengths differ; give each 4 integers") from None
    if array.shape in ((0,), (0, 4)):  # NumPy makes an empty list an array of floats
        array = np.zeros((0, 4), np.int64)
    if array.dtype.kind not in "iu" or (array.dtype == np.uint64 and (array >= 2**63).any()):
        fix = "; pass numpy.rint(boxes).astype(int)" if array.dtype.kind == "f" else ""
        raise TypeError(f"boxes must hold integers that fit int64, got {array.dtype}{fix}")
    return torch.from_numpy(array.astype(np.int64))


def _python_boxes(boxes: Any, frames: Tensor) -> Any:
    if type(boxes) is not Tensor:
        if isinstance(boxes, Proxy):
            return boxes
        if is_tv_tensor(boxes, "BoundingBoxes") and boxes.format.name != "XYXY":
            raise ValueError(
                f"boxes must be (x1, y1, x2, y2), got the format {boxes.format.name}; convert them "
                'with torchvision\'s ConvertBoundingBoxFormat("XYXY")'
            )
        boxes = boxes if isinstance(boxes, Tensor) else _from_numbers(boxes)
    if boxes.dtype in SHORT_DTYPES:
        boxes = boxes.long()
    if isinstance(frames, Proxy):
        return torch.ops.aten.to.other(boxes, frames.new_empty((), dtype=boxes.dtype))
    if not boxes.is_cpu or frames.is_cpu:
        return boxes
    if frames.is_cuda and _is_capturing():
        raise RuntimeError("a CUDA graph needs a tensor of boxes that is on the GPU")
    # Pinned memory would be read later, when the caller may have changed it.
    return boxes.clone().to(frames.device, non_blocking=frames.is_cuda)


def as_boxes(boxes: Boxes, frames: Tensor) -> Tensor:
    """Convert boxes to the tensor that the op takes. It can be scripted."""
    if not torch.jit.is_scripting():
        converted: Tensor = _python_boxes(boxes, frames)
        return converted
    if isinstance(boxes, Tensor):
        return boxes.to(frames.device)
    if torch.jit.isinstance(boxes, list[list[int]]):
        rows = boxes
    else:
        rows = [[box[0], box[1], box[2], box[3]] for box in boxes]
    if len(rows) == 0:
        return frames.new_zeros((0, 4), dtype=torch.int64)
    return torch.tensor(rows, device=frames.device)


def _is_capturing() -> bool:
    return not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


def _masks(boxes: Tensor, frames: Tensor) -> Iterator[tuple[Part, Tensor]]:
    """The masks `(boxes, H, W)` of a few boxes at a time, or of all if sizes are symbolic."""
    count, pixels = boxes.shape[0], frames.numel()
    parts = [(0, count)]
    if checks.known(count * pixels > MOST_MASKED):
        step = max(1, MOST_MASKED // pixels)
        parts = [(first, min(step, count - first)) for first in range(0, count, step)]
    y, x = (torch.arange(size, device=frames.device) for size in frames.shape[-2:])
    for part in parts:
        x1, y1, x2, y2 = (boxes.narrow(0, *part)[:, i, None] for i in range(4))
        yield part, ((y1 <= y) & (y < y2))[:, :, None] & ((x1 <= x) & (x < x2))[:, None, :]


def reference_stats(frames: Tensor, boxes: Tensor, correction: int) -> tuple[Tensor, ...]:
    values, parts = stats.widen(frames).unsqueeze(-3), []
    for _, mask in _masks(boxes, frames):
        shape = *frames.shape[:-2], *mask.shape
        parts.append(
            stats.reference_stats(
                values.expand(shape), mask.expand(shape), (-2, -1), frames.dtype, correction
            )
        )
    return tuple(torch.cat(field, -1).contiguous() for field in zip(*parts, strict=True))


def _part_gradient(
    grads: Grads,
    results: Sequence[Tensor],
    part: Part,
    pixels: Tensor,
    mask: Tensor | None,
    correction: int,
) -> Tensor:
    """The gradient that some of the boxes give to `pixels`, in the dtype of the means."""
    grads = [None if grad is None else grad.narrow(-1, *part) for grad in grads]
    results = [result.narrow(-1, *part) for result in results]
    pixels = pixels.to(results[0].dtype).unsqueeze(-3)
    pixels = pixels.expand(*results[0].shape, *pixels.shape[-2:])
    return stats.stats_gradient(
        grads,
        results,
        pixels,
        mask,
        correction,
        spread=lambda values: values[..., None, None],
        count_true=lambda flags: flags.sum((-2, -1)),
    ).sum(-3)


def gradient(
    grads: Grads, results: Sequence[Tensor], frames: Tensor, boxes: Tensor, correction: int
) -> Tensor:
    total = frames.new_zeros(frames.shape, dtype=results[0].dtype)
    if can_skip_dispatch(boxes) and not (boxes.is_cuda and _is_capturing()):
        # Nothing is being traced, so we may read the boxes and visit their pixels alone.
        for i, (x1, y1, x2, y2) in enumerate(boxes.clamp(min=0).tolist()):
            box = ..., slice(y1, y2), slice(x1, x2)
            total[box] += _part_gradient(grads, results, (i, 1), frames[box], None, correction)
    else:
        for part, mask in _masks(boxes, frames):
            total = total + _part_gradient(grads, results, part, frames, mask, correction)
    return total.to(frames.dtype)
