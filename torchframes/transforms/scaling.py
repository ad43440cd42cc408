"""Puts results of integer frames on the scale of floats from 0 to 1."""

import torch
from torch import Tensor

from ..ops.common.stats import Stats


@torch.fx.wrap  # fx cannot branch on a dtype, so it records the whole call
def scaled(values: Tensor, frames: Tensor) -> Tensor:
    """Divide `values` by the highest value of the dtype of `frames`, if those are integers."""
    if frames.is_floating_point():
        return values
    if frames.dtype == torch.bool:
        return values.float()
    # TorchScript has no torch.iinfo.
    sign_bits = 0 if frames.dtype in (torch.uint8, torch.uint16, torch.uint32) else 1
    highest: float = 2.0 ** (8 * frames.element_size() - sign_bits) - 1
    return values.float() / highest


def scaled_stats(stats: Stats, frames: Tensor) -> Stats:
    """The statistics that the frames would have as floats from 0 to 1."""
    is_empty = stats.count == 0
    return Stats(
        scaled(stats.mean, frames),
        scaled(stats.std, frames),
        scaled(stats.min, frames).masked_fill(is_empty, float("inf")),
        scaled(stats.max, frames).masked_fill(is_empty, float("-inf")),
        stats.count,
    )
