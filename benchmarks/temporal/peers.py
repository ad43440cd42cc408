"""The accumulation ops as other libraries' users write them."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

ALPHA = 0.05
LONGEST_LOOP = 64  # frames that a peer takes one by one on the GPU


class Work(NamedTuple):
    """One call's arguments. `frames` is always a stack, and `shifts` is on the host."""

    op: str
    total: Any
    frames: Any
    mask: Any
    shifts: Sequence[Sequence[int]] | None
    size: int


Peer = Callable[[Work], Sequence[Any]]


def _windows(work: Work, time: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The part of the total that a frame lands on, and the part of the frame that does."""
    down, right = work.shifts[time] if work.shifts else (0, 0)
    height, width = work.frames.shape[-2:]

    def part(down: int, right: int) -> tuple[Any, ...]:
        rows = slice(max(0, down), height + min(0, down))
        return ..., rows, slice(max(0, right), width + min(0, right))

    return part(down, right), part(-down, -right)


def with_numpy(work: Work) -> list[Any]:
    op, size = work.op, work.size
    arrays: list[Any] = [None if tensor is None else tensor.numpy() for tensor in work[1:4]]
    total, frames, mask = arrays
    if op == "frame_stats":
        return [frames.mean(0), frames.std(0), frames.min(0), frames.max(0)]
    if op == "window_mean":
        sums = np.zeros((len(frames) + 1, *frames.shape[1:]), np.result_type(frames, np.int32))
        for time, frame in enumerate(frames):  # cumsum along the first axis is slower
            np.add(sums[time], frame, sums[time + 1])
        return [np.divide(sums[size:] - sums[:-size], size, dtype=np.float32)]
    for time, frame in enumerate(frames):
        to, of = _windows(work, time)
        if op == "running_mean_":
            total += np.float32(ALPHA) * (frame - total)
        else:
            total[to] += frame[of] if mask is None else frame[of] * mask[time][of]
    return [total]


def _with_torch(op: str, total: Tensor, frames: Tensor, mask: Any, size: int) -> list[Tensor]:
    if op == "frame_stats":
        values = frames.float()
        return [*torch.std_mean(values, 0, correction=0)[::-1], values.amin(0), values.amax(0)]
    if op == "window_mean" and size <= 8:
        return [frames.float().unfold(0, size, 1).mean(-1)]
    if op == "window_mean":
        sums = frames.cumsum(0, dtype=torch.float64 if frames.is_floating_point() else torch.int32)
        return [torch.cat([sums[size - 1 : size], sums[size:] - sums[:-size]]).float() / size]
    if op == "running_mean_":
        for frame in frames:
            total.lerp_(frame.float(), ALPHA)
        return [total]
    if len(frames) == 1:
        return [total.add_(frames[0])]
    values = frames if mask is None else frames.to(total.dtype) * mask
    return [total.add_(values.sum(0, dtype=total.dtype))]


def _shifted_with_torch(work: Work) -> list[Tensor]:
    for time, frame in enumerate(work.frames):
        to, of = _windows(work, time)
        work.total[to] += frame[of] if frame.dtype == torch.uint8 else frame[of].int()
    return [work.total]


def _torch(example: Work, compiled: bool) -> Peer | None:
    if example.op == "running_mean_" and len(example.frames) > LONGEST_LOOP:
        return None
    if example.shifts:  # a compiled loop would be compiled again for other shifts
        return None if compiled else _shifted_with_torch
    function = _with_torch
    if compiled:
        torch.compiler.reset()
        function = torch.compile(_with_torch, dynamic=False)
    return lambda work: function(work.op, work.total, work.frames, work.mask, work.size)


def _opencv(example: Work) -> Peer | None:
    """It has float totals only, so it keeps a float32 one beside each of ours."""
    import cv2

    cv2.setNumThreads(1)
    totals: dict[int, Any] = collections.defaultdict(lambda: np.zeros(example.total.shape, "f4"))

    def run(work: Work) -> list[Any]:
        total = totals[work.total.data_ptr()]
        for time, frame in enumerate(work.frames.numpy()):
            to, of = _windows(work, time)
            mask = None if work.mask is None else work.mask[time].numpy().view("u1")
            if work.op == "running_mean_":
                cv2.accumulateWeighted(frame, total, ALPHA)
            else:
                cv2.accumulate(frame[of], total[to], mask)
        return [total]

    in_place = example.total is not None and example.total.is_contiguous()
    return run if in_place and example.frames.dtype in (torch.uint8, torch.uint16) else None


PEERS: dict[str, dict[str, Callable[[Work], Peer | None]]] = {
    "cuda": {
        "torch.compile": lambda example: _torch(example, compiled=True),
        "eager torch": lambda example: _torch(example, compiled=False),
    },
    "cpu": {"OpenCV": _opencv, "NumPy": lambda _: with_numpy},
}
