"""Finds the frames in a data set's sample, by the rules of torchvision's v2 transforms."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import _pytree

from ._interop import is_pil_image
from .frames import as_frames


def _is_instance(value: object, module: str, *names: str) -> bool:
    """Without importing the module: until it is imported, nothing is an instance."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name) for name in names))


def _is_marked_as_image(value: object) -> bool:
    return is_pil_image(value) or _is_instance(value, "torchvision.tv_tensors", "Image", "Video")


def _is_bare_array(value: object) -> bool:
    is_array = isinstance(value, (Tensor, np.ndarray))
    return is_array and not _is_instance(value, "torchvision.tv_tensors", "TVTensor")


def _as_tensor(value: Any) -> Tensor:
    if is_pil_image(value):
        return as_frames(value, layout="HWC")  # (C, H, W) for grey images too, as in torchvision
    return value if isinstance(value, Tensor) else as_frames(value)


def map_frames(function: Callable[[Tensor], Any], sample: Any) -> Any:
    """Apply `function` to every image and video in a sample, or else to its first bare array.

    Labels, boxes and masks pass through. A sample that is a single value is always the frames.
    """
    leaves, structure = _pytree.tree_flatten(sample)
    if structure.is_leaf():
        return function(_as_tensor(sample))
    chosen = [i for i, leaf in enumerate(leaves) if _is_marked_as_image(leaf)]
    chosen = chosen or [i for i, leaf in enumerate(leaves) if _is_bare_array(leaf)][:1]
    if not chosen:
        kinds = ", ".join(sorted({type(leaf).__name__ for leaf in leaves})) or "nothing"
        raise TypeError(f"a sample needs a tensor, an array or a PIL image, but holds {kinds}")
    for i in chosen:
        leaves[i] = function(_as_tensor(leaves[i]))
    return _pytree.tree_unflatten(leaves, structure)
