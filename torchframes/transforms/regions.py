"""The means of labelled regions as a transform."""

from torch import Tensor

from ..core import samples
from ..ops.common import checks
from ..ops.regions.labels import check_count, check_labels, count_regions
from ..ops.regions.region_ops import region_means
from . import scaling
from .base import AveragingTransform


class RegionMeans(AveragingTransform):
    """`region_means` as a module, with the same regions for every frame.

    The means are no picture, so they are a plain tensor also for an `Image` or `Video`. A sample's
    masks, boxes and key points are unchanged.

    Args:
        labels: Integers or bools that broadcast to the frames. They are a buffer, so they move with
            the module.
        count: The number of regions. The default is the highest label plus one. It is found once,
            here, so no call waits for the GPU.
        scale, narrow: As for `TileMeans`.

    Example:
        >>> traces = torchframes.transforms.RegionMeans(torch.tensor([[0, 1, 1]]))
        >>> traces(torch.tensor([[[1, 10, 20]], [[2, 30, 50]]], dtype=torch.uint8))
        tensor([[ 1., 15.],
                [ 2., 40.]])
    """

    _family = "regions"
    _gives_pictures = False
    labels: Tensor

    def __init__(
        self,
        labels: Tensor,
        count: int | None = None,
        *,
        scale: bool | None = None,
        narrow: bool = False,
    ) -> None:
        super().__init__(scale)
        checks.check_tensors(labels=labels)
        labels = samples.as_tensor(labels)
        check_labels(labels, frames=labels)  # all that can be checked before there are frames
        self.register_buffer("labels", labels)
        count = count_regions(labels, frames=labels) if count is None else count
        self.count: int = checks.as_integer("count", count)
        check_count(self.count)
        checks.check_flag("narrow", narrow)
        self.narrow = narrow

    def forward(self, frames: Tensor) -> Tensor:
        means = region_means(frames, self.labels, self.count, self.narrow)
        return scaling.scaled(means, frames) if self.scale is True else means

    def extra_repr(self) -> str:
        return f"count={self.count}{self._shown('scale', 'narrow')}"
