"""`region_means` and `region_stats`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.layout import TensorSpec, placement
from ...core.torch_private import can_skip_dispatch
from ..common import checks, plan_cache, registry, stats
from ..common.batching import Dims, batch_first, batch_mask
from ..common.stats import Stats
from .labels import RegionIndex, check_count, check_labels, count_regions
from .results import Compute, with_new_results


def _check(
    frames: Tensor, labels: Tensor, count: int, correction: int, narrow: bool
) -> tuple[int, ...]:
    """Check the arguments, and return the results' shape."""
    checks.check_strided("frames", frames)
    checks.check_frames(frames.shape, frames.dtype)
    checks.check_channels_first(frames.shape, narrow)
    check_labels(labels, frames)
    check_count(count)
    checks.check_correction(correction)
    return *frames.shape[:-2], count


def _plan(
    frames: Tensor, labels: Tensor, count: int, correction: int | None, narrow: bool
) -> Compute:
    def plan() -> plan_cache.Run:
        specs = TensorSpec.of(frames), TensorSpec.of(labels.expand(frames.shape))
        kernels = registry.kernels("regions", frames)
        run: plan_cache.Run = kernels.plan_region_stats(*specs, count, correction)
        return run

    shape = _check(frames, labels, count, correction or 0, narrow)
    dtypes = stats.stats_dtypes(frames.dtype)[: 1 if correction is None else None]
    return with_new_results(shape, dtypes, frames.device, plan)


def _compute(
    frames: Tensor, labels: Tensor, count: int, correction: int | None = 0, narrow: bool = False
) -> tuple[Tensor, ...]:
    """Compute only the means if `correction` is None, and otherwise every field of `Stats`."""
    key = "regions", placement(frames), placement(labels), count, correction, narrow
    compute: Compute = plan_cache.calls.get(key) or plan_cache.remember(
        key, _plan(frames, labels, count, correction, narrow)
    )
    return compute(frames, labels)


def _batch_arguments(
    size: int, dims: Dims, frames: Tensor, labels: Tensor, narrow: bool
) -> tuple[Tensor, Tensor]:
    """For vmap: check one sample's shapes, then move the mapped dimension to the front."""
    frames = batch_first(frames, dims[0], size)
    checks.check_frames(frames.shape[1:], frames.dtype)
    checks.check_channels_first(frames.shape[1:], narrow)
    return frames, batch_mask(labels, dims[1], frames, "labels")


# region_means


def _means(frames: Tensor, labels: Tensor, count: int, narrow: bool = False) -> Tensor:
    return _compute(frames, labels, count, None, narrow)[0]


def _reference_means(frames: Tensor, labels: Tensor, count: int, narrow: bool) -> Tensor:
    _check(frames, labels, count, 0, narrow)
    return RegionIndex(labels, frames.shape, count).mean(frames).contiguous()


def _fake_means(frames: Tensor, labels: Tensor, count: int, narrow: bool) -> Tensor:
    shape = _check(frames, labels, count, 0, narrow)
    return frames.new_empty(shape, dtype=stats.mean_dtype(frames.dtype))


def _batched_means(
    info: Any, dims: Dims, frames: Tensor, labels: Tensor, count: int, narrow: bool
) -> tuple[Tensor, int]:
    frames, labels = _batch_arguments(info.batch_size, dims, frames, labels, narrow)
    return torch.ops.torchframes.region_means(frames, labels, count, True), 0


def _means_backward(
    grads: Sequence[Tensor],
    results: Sequence[Tensor],
    frames: Tensor,
    labels: Tensor,
    count: int,
    narrow: bool,
) -> Tensor:
    # Regions that frames share are counted once.
    shared = RegionIndex(labels, (*labels.shape[:-2], *frames.shape[-2:]), count)
    shares = (grads[0] / shared.sum(shared.use).clamp(min=1)).to(frames.dtype)
    return RegionIndex(labels, frames.shape, count).spread(shares)


registry.define(
    "region_means(Tensor frames, Tensor labels, SymInt count, bool narrow=False) -> Tensor",
    compiled=_means,
    reference=_reference_means,
    fake=_fake_means,
    batched=_batched_means,
    backward=_means_backward,
    linear=True,
)


# region_stats


def _reference_stats(
    frames: Tensor, labels: Tensor, count: int, correction: int, narrow: bool
) -> tuple[Tensor, ...]:
    _check(frames, labels, count, correction, narrow)
    return RegionIndex(labels, frames.shape, count).stats(frames, correction)


def _fake_stats(
    frames: Tensor, labels: Tensor, count: int, correction: int, narrow: bool
) -> tuple[Tensor, ...]:
    return stats.empty_stats(frames, _check(frames, labels, count, correction, narrow))


def _batched_stats(
    info: Any, dims: Dims, frames: Tensor, labels: Tensor, count: int, correction: int, narrow: bool
) -> tuple[tuple[Tensor, ...], int]:
    frames, labels = _batch_arguments(info.batch_size, dims, frames, labels, narrow)
    return torch.ops.torchframes.region_stats(frames, labels, count, correction, True), 0


def _stats_backward(
    grads: Sequence[Tensor | None],
    results: Sequence[Tensor],
    frames: Tensor,
    labels: Tensor,
    count: int,
    correction: int,
    narrow: bool,
) -> Tensor:
    index = RegionIndex(labels, frames.shape, count)
    return stats.stats_gradient(
        grads, results, frames, index.use, correction, index.spread, index.sum
    )


registry.define(
    "region_stats(Tensor frames, Tensor labels, SymInt count, int correction=0, bool narrow=False)"
    " -> (Tensor mean, Tensor std, Tensor min, Tensor max, Tensor count)",
    compiled=_compute,
    reference=_reference_stats,
    fake=_fake_stats,
    batched=_batched_stats,
    backward=_stats_backward,
)


def region_means(
    frames: Tensor, labels: Tensor, count: int | None = None, narrow: bool = False
) -> Tensor:
    """Return the mean of each labelled region of `(..., H, W)` frames, as `(..., count)`.

    Entry k is for the pixels with label k, so a background of 0 is entry 0.

    Args:
        frames: Bools, integers of up to 32 bits, int64 or floats, with any strides.
        labels: Integers or bools that broadcast to the frames, on the same device. Pixels whose
            label is negative, or `count` or more, are left out.
        count: The number of regions. The default is the highest label plus one. Finding that
            waits for the GPU, so pass it in a loop or in a compiled model.
        narrow: True if the frames really are at most 4 pixels wide, and not channels-last.

    Returns:
        Float32 means, or float64 for float64 frames. 8- and 16-bit integers are summed exactly. A
        region with no pixel gives NaN.

    Example:
        >>> frames = torch.tensor([[[1, 10, 20]], [[2, 30, 50]]], dtype=torch.uint8)
        >>> torchframes.region_means(frames, labels=torch.tensor([[0, 1, 1]]))
        tensor([[ 1., 15.],
                [ 2., 40.]])
    """
    if not torch.jit.is_scripting():
        checks.check_tensors(frames=frames, labels=labels)
        checks.check_flag("narrow", narrow)
    regions = count_regions(labels, frames) if count is None else count
    if not torch.jit.is_scripting():
        regions = checks.as_integer("count", regions)
        if can_skip_dispatch(frames, labels, regions, narrow):
            return _means(frames, labels, regions, narrow)
    means: Tensor = torch.ops.torchframes.region_means(frames, labels, regions, narrow)
    return means


def region_stats(
    frames: Tensor,
    labels: Tensor,
    count: int | None = None,
    correction: int = 0,
    narrow: bool = False,
) -> Stats:
    """Return the mean, deviation, minimum, maximum and count of each labelled region.

    Args:
        frames: `(..., H, W)`, as for `region_means`.
        labels: Integers or bools that broadcast to the frames, on the same device. Pixels whose
            label is negative, or `count` or more, are left out.
        count: The number of regions. The default is the highest label plus one. Finding that
            waits for the GPU, so pass it in a loop or in a compiled model.
        correction: The variance divides by a region's number of pixels less this. 0 gives NumPy's
            and OpenCV's deviation, and 1 torch's.
        narrow: True if the frames really are at most 4 pixels wide, and not channels-last.

    Returns:
        `Stats` whose fields have the shape `(..., count)`. Entry k is for label k.

    Example:
        >>> frame = torch.tensor([[7, 10, 20, 99]], dtype=torch.uint8)
        >>> stats = torchframes.region_stats(frame, labels=torch.tensor([[0, 1, 1, -1]]))
        >>> stats.std.tolist(), stats.max.tolist(), stats.count.tolist()
        ([0.0, 5.0], [7, 20], [1, 2])
    """
    if not torch.jit.is_scripting():
        checks.check_tensors(frames=frames, labels=labels)
        correction = checks.as_integer("correction", correction)
        checks.check_flag("narrow", narrow)
    regions = count_regions(labels, frames) if count is None else count
    if not torch.jit.is_scripting():
        regions = checks.as_integer("count", regions)
        if can_skip_dispatch(frames, labels, regions, correction, narrow):
            return Stats(*_compute(frames, labels, regions, correction, narrow))
    results = torch.ops.torchframes.region_stats(frames, labels, regions, correction, narrow)
    return Stats(results[0], results[1], results[2], results[3], results[4])
