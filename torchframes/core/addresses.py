"""Which addresses an array covers, and whether two arrays overlap."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

# NumPy's exact test of overlap can be very slow. After this many steps we assume an overlap.
OVERLAP_SEARCH_LIMIT: Any = 10_000


def byte_range(address: int, shape: Sequence[int], strides: Sequence[int], size: int) -> range:
    """The addresses from an array's lowest byte to its highest. `strides` and `size` are bytes."""
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    lowest = address + sum(reach for reach in reaches if reach < 0)
    return range(lowest, lowest if 0 in shape else lowest + sum(map(abs, reaches)) + size)


def extent(tensor: Tensor) -> int:
    """The bytes from the start of the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return len(byte_range(0, tensor.shape, strides, tensor.itemsize))


def _addresses(tensor: Tensor | np.ndarray) -> np.ndarray:
    """A NumPy array with the tensor's addresses. It may point to a GPU, so never read it."""
    if isinstance(tensor, np.ndarray):
        return tensor
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def shares_memory(first: Tensor | np.ndarray, second: Tensor) -> bool:
    try:
        return np.shares_memory(_addresses(first), _addresses(second), OVERLAP_SEARCH_LIMIT)
    except np.exceptions.TooHardError:
        return True
