"""What vmap rules share: the mapped dimension becomes a leading batch dimension."""

from torch import Tensor

from .checks import check_mask_shape


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def batch_mask(mask: Tensor, dim: int | None, frames: Tensor) -> Tensor:
    """A mask that broadcasts to `batch_first` frames as each sample's did to its own."""
    mask = mask[None] if dim is None else mask.movedim(dim, 0)
    check_mask_shape(mask.shape[1:], frames.shape[1:])
    return mask[(slice(None), *[None] * (frames.dim() - mask.dim()))]
