"""Helpers for vmap rules, which turn the mapped dimension into a leading batch dimension."""

from collections.abc import Sequence

from torch import Tensor

from .checks import check_mask_shape

Dims = Sequence[int | None]  # the mapped dimension of each argument, or None if it is not mapped


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """Move the mapped dimension to the front. A tensor that is not mapped is expanded."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def batch_mask(mask: Tensor, dim: int | None, frames: Tensor, name: str = "mask") -> Tensor:
    """Reshape a mask to broadcast to `batch_first` frames as it did to one sample's frames."""
    mask = mask[None] if dim is None else mask.movedim(dim, 0)
    check_mask_shape(mask.shape[1:], frames.shape[1:], name)
    return mask[(slice(None), *[None] * (frames.dim() - mask.dim()))]
