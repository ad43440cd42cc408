"""Checks labels, and groups pixels by them in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Proxy

from ...core.layout import value_range
from ...core.torch_private import is_exporting
from ..common import checks, stats
from ..common.checks import known
from ..tiles.statistics import tile_stats

MAX_COUNT = 2**30


def check_labels(labels: Tensor, frames: Tensor) -> None:
    if labels.is_floating_point() or labels.dtype not in checks.FRAME_DTYPES:
        raise TypeError(
            f"labels must be bools or integers such as int32, got {labels.dtype}; "
            "pass labels.long()"
        )
    checks.check_strided("labels", labels)
    checks.check_device("labels", labels, frames)
    checks.check_mask_shape(labels.shape, frames.shape, "labels")


def check_count(count: int) -> None:
    if known(count < 0) or known(count > MAX_COUNT):
        raise ValueError(
            f"count must be from 0 to {MAX_COUNT:,}, got {count}; it is the highest label plus "
            "one, so number the regions from 0 without large gaps"
        )


def _highest_label(labels: Tensor, frames: Tensor) -> int:
    if isinstance(labels, Proxy) or is_exporting():
        raise ValueError(
            "a traced or exported program needs count, since the result's shape cannot depend on "
            "the labels' values; pass the highest label plus one"
        )
    check_labels(labels, frames)
    if labels.numel() == 0:
        return -1
    if labels.dtype in (torch.uint16, torch.uint32):  # torch has no maximum for these
        signed = labels.view(torch.int16 if labels.dtype == torch.uint16 else torch.int32)
        if signed.amin() < 0:
            return int(tile_stats(torch.atleast_2d(labels), 1, narrow=True).max.long().amax())
        labels = signed
    return int(labels.any() if labels.dtype == torch.bool else labels.amax())


def count_regions(labels: Tensor, frames: Tensor) -> int:
    """The highest label plus one, or 0 if all are negative. It can be scripted."""
    if not torch.jit.is_scripting():
        return max(_highest_label(labels, frames) + 1, 0)
    return max(int(labels.long().amax()) + 1, 0) if labels.numel() > 0 else 0


class RegionIndex:
    """The region of each pixel. Pixels in none go to one more region, which results leave out."""

    def __init__(self, labels: Tensor, shape: Sequence[int], count: int) -> None:
        labels = stats.widen(labels).expand(*labels.shape[:-2], *shape[-2:])
        self.use = (labels >= 0) & (labels < count)
        self._index = torch.where(self.use, labels, count).flatten(-2).expand(*shape[:-2], -1)
        self._shape, self._count = shape, count

    def _filled(self, like: Tensor, value: float) -> Tensor:
        return like.new_full((*self._shape[:-2], self._count + 1), value)

    def sum(self, pixels: Tensor) -> Tensor:
        pixels = stats.widen(pixels).expand(self._shape).flatten(-2)
        return self._filled(pixels, 0).scatter_add(-1, self._index, pixels)[..., :-1]

    def extreme(self, pixels: Tensor, which: str, if_empty: float) -> Tensor:
        results = self._filled(pixels, if_empty)
        return results.scatter_reduce(-1, self._index, pixels.flatten(-2), which)[..., :-1]

    def spread(self, values: Tensor) -> Tensor:
        """Give every pixel the value of its region, or 0 if it has none."""
        padded = torch.cat([values, values.new_zeros((*values.shape[:-1], 1))], -1)
        return padded.gather(-1, self._index).reshape(self._shape)

    def mean(self, frames: Tensor) -> Tensor:
        mean = self.sum(stats.widen_to_float(frames)) / self.sum(self.use)
        return mean.to(stats.mean_dtype(frames.dtype))

    def stats(self, frames: Tensor, correction: int) -> tuple[Tensor, ...]:
        values, reals = stats.widen(frames), stats.widen_to_float(frames)
        lowest, highest = value_range(frames.dtype)
        count = self.sum(self.use)
        low, high = self.extreme(values, "amin", highest), self.extreme(values, "amax", lowest)
        if frames.is_floating_point():  # ONNX leaves the minimum of NaN undefined
            spoiled = self.sum(values.isnan()) > 0
            low, high = torch.where(spoiled, torch.nan, low), torch.where(spoiled, torch.nan, high)

        # Subtracting the minimum first makes a flat region exactly 0, and keeps the sums small.
        shifted = torch.where(self.use, reals - self.spread(low.detach().to(reals.dtype)), 0)
        deviations = shifted - self.spread(self.sum(shifted) / count.clamp(min=1))
        variance = self.sum(deviations * deviations) / (count - correction).clamp(min=0)
        flat = variance == 0  # the square root has no gradient at 0
        std = torch.where(flat, 0, torch.where(flat, 1, variance).sqrt())
        results = self.sum(reals) / count, std, low, high, count
        dtypes = stats.stats_dtypes(frames.dtype)
        return tuple(x.to(dtype).contiguous() for x, dtype in zip(results, dtypes, strict=True))
