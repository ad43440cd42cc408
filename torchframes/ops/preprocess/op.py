"""The op `torch.ops.torchframes.preprocess`, and the way from its arguments to a kernel."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...core.dynamic import packaging
from ...core.layout import TensorSpec, optional_placement, placement
from ...core.preprocessing import MAX_CHANNELS
from ..common import plan_cache, registry
from ..common.batching import Dims, batch_first
from . import arguments
from .arguments import Arguments, for_each_frame
from .reference import reference

Compute = Callable[[Arguments], Tensor]


def _as_one_batch(spec: TensorSpec, batch_dims: int) -> TensorSpec | None:
    """The same memory as `(N, C, H, W)`, or None if the batch's dimensions do not act as one."""
    dims = list(zip(spec.shape, spec.strides, strict=True))
    count, stride = 1, 0
    for size, step in reversed(dims[:batch_dims]):
        if size > 1 and count > 1 and step != count * stride:
            return None
        count, stride = count * size, stride if count > 1 else step
    shape, strides = zip((count, stride), *[(1, 0), *dims[batch_dims:]][-3:], strict=True)
    return replace(spec, shape=shape, strides=strides)


def _by_first_dimension(given: Arguments) -> Tensor:
    def part(values: Tensor | None, entry_dims: int, i: int) -> Tensor | None:
        return values if values is None or values.dim() == entry_dims else values[i % len(values)]

    return torch.stack([
        compute(*given._replace(
            frames=frames,
            crop=part(given.crop, 1, i),
            flip=part(given.flip, 0, i),
            chroma=part(given.chroma, 3, i),
        ))
        for i, frames in enumerate(given.frames)
    ])  # fmt: skip


def _by_channel_groups(given: Arguments) -> Tensor:
    def part(numbers: Any, first: int) -> Any:
        return numbers if numbers is None or len(numbers) == 1 else numbers[first:][:MAX_CHANNELS]

    return torch.cat([
        compute(*given._replace(
            frames=given.frames[..., first : first + MAX_CHANNELS, :, :],
            mean=part(given.mean, first),
            std=part(given.std, first),
        ))
        for first in range(0, given.channels, MAX_CHANNELS)
    ], -3)  # fmt: skip


def _listed(values: Tensor, batch: torch.Size, entry: tuple[int, ...], frames: Tensor) -> Tensor:
    """Boxes or flips as a contiguous list, on the frames' device."""
    if values.device != frames.device:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph needs tensors of boxes and flips to be on the GPU")
        # Pinned memory would be read later, when the caller may have changed it.
        values = values.clone().to(frames.device, non_blocking=True)
    if values.shape != (*batch, *entry):
        values = for_each_frame(values, batch, entry)
    return values.contiguous()


def _plan(given: Arguments) -> Compute:
    arguments.check(given)
    frames, dims, shape = given.frames, given.batch_dims, given.result_shape
    if torch.float64 in (frames.dtype, given.result_dtype) or not frames.numel():
        return lambda given: reference(*given)
    if given.channels > MAX_CHANNELS:
        return _by_channel_groups
    planes = _as_one_batch(TensorSpec.of(frames), dims)
    chroma = None if given.chroma is None else _as_one_batch(TensorSpec.of(given.chroma), dims)
    if planes is None or (chroma is None) != (given.chroma is None):
        return _by_first_dimension

    batch, (height, width) = frames.shape[:dims], frames.shape[-2:]
    channels = planes.shape[1] if chroma is None else 3
    out = planes.new_empty((math.prod(batch), channels, *given.size), given.result_dtype)
    allocate = plan_cache.allocator(shape, out.dtype, out.device)
    run = registry.kernels("preprocess", frames).plan_preprocess(
        out, planes, chroma, arguments.settings(given)
    )

    def launch(given: Arguments) -> Tensor:
        boxes, flips, box = given.crop, given.flip, given.box
        if box is not None:
            arguments.check_box(box, height, width)
        if boxes is not None:
            if boxes.is_cpu and not packaging.get():
                arguments.check_boxes(boxes, height, width)
            boxes = _listed(boxes.long(), batch, (4,), given.frames)
        if flips is not None:
            flips = _listed(flips, batch, (), given.frames)
        result, box = allocate(), box or (0, 0, width, height)
        run(result, given.frames, given.chroma, boxes, flips, box, given.mirror)
        return result

    return launch


def compute(*args: Any) -> Tensor:
    given = Arguments(*args)
    key = (
        "preprocess",
        placement(given.frames),
        *map(optional_placement, (given.crop, given.flip, given.chroma)),
        *(
            None if numbers is None else tuple(numbers)
            for numbers in (given.size, given.mean, given.std)
        ),
        (given.fit, given.filter, given.dtype, given.bit_depth, given.matrix, given.color_range),
        (given.fill, given.narrow, given.box is None, given.mirror),
    )
    call: Compute = plan_cache.calls.get(key) or plan_cache.remember(key, _plan(given))
    return call(given)


def _fake(*args: Any) -> Tensor:
    given = Arguments(*args)
    arguments.check(given)
    if given.box is not None:
        arguments.check_box(given.box, *given.frames.shape[-2:])
    return given.frames.new_empty(given.result_shape, dtype=given.result_dtype)


def _batched(info: Any, dims: Dims, *args: Any) -> tuple[Tensor, int]:
    given, mapped = Arguments(*args), dict(zip(Arguments._fields, dims, strict=True))
    tensors = {
        name: batch_first(tensor, mapped[name], info.batch_size)
        for name, tensor in given._asdict().items()
        if isinstance(tensor, Tensor)
    }
    # One sample is checked, since its new first dimension could be taken for channels.
    samples = {
        name: tensor.new_empty(()).expand(tensor.shape[1:]) for name, tensor in tensors.items()
    }
    arguments.check(given._replace(**samples))  # type: ignore[arg-type]
    return torch.ops.torchframes.preprocess(*given._replace(**tensors, narrow=True)), 0  # type: ignore[arg-type]


registry.define(
    "preprocess(Tensor frames, SymInt[2] size, Tensor? crop=None, Tensor? flip=None,"
    " str fit='stretch', str filter='bilinear', float[]? mean=None, float[]? std=None,"
    " ScalarType? dtype=None, int? bit_depth=None, Tensor? chroma=None, str? matrix=None,"
    " str? color_range=None, float fill=0.0, bool narrow=False, SymInt[]? box=None,"
    " bool mirror=False) -> Tensor",
    compiled=compute,
    reference=reference,
    fake=_fake,
    batched=_batched,
    backward=registry.through_reference,
)
