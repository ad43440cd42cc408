"""Pinned tensors for users, and CUDA tensors on the same bytes."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.addresses import extent
from ...core.arguments import at_least
from ...core.interop import cuda_bytes, host_bytes, is_read_only, is_viewable, to_tensor
from . import driver
from .ledger import PinnedRegion, ledger, whole_pages
from .pool import new_pages, pool


class _RegionHolder:
    """Every tensor on a region keeps this alive. When it goes, the region is retired."""

    def __init__(self, region: PinnedRegion) -> None:
        self.region = region
        ledger.retire_with(self, region)


def _span(tensor: Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + extent(tensor))


def _find_holder(span: range) -> Any:
    for region in ledger.overlapping(span):
        if region.span.start <= span.start and span.stop <= region.span.stop:
            return region.holder()
    return None


def _lock(owner: object, span: range, read_only: bool = False) -> _RegionHolder:
    """Pin memory. If it does not fit, first unpin retired regions and idle staging buffers."""
    ledger.collect()
    region = ledger.lock(owner, span, read_only)
    if region is None and whole_pages(len(span)) <= ledger.limit:
        ledger.collect(wait=True)
        region = ledger.lock(owner, span, read_only)
        while region is None and pool.free_one():
            region = ledger.lock(owner, span, read_only)
    if region is None:
        raise MemoryError(
            f"pinning {len(span):,} more bytes would pass the limit of {ledger.limit:,}, with "
            f"{ledger.used:,} pinned now; drop pinned tensors, or call set_pinned_limit"
        )
    return _RegionHolder(region)


def _view(memory: Tensor, like: Tensor) -> Tensor:
    """View bytes with the dtype, shape and strides of `like`."""
    return memory.view(like.dtype).as_strided(like.shape, like.stride())


def pinned_empty(
    shape: int | Sequence[int], dtype: torch.dtype, *, row_alignment: int | None = None
) -> Tensor:
    """Allocate a pinned host tensor, which a GPU copies at full speed or reads by `device_view`.

    Without a GPU the memory is ordinary, but it still counts against the limit.

    Args:
        shape: The tensor's shape.
        dtype: Any torch dtype.
        row_alignment: Each row starts at a multiple of this many bytes, a power of two up to 4,096.

    Returns:
        An uninitialised tensor. Its memory stays pinned while it, or any view of it, lives.

    Raises:
        MemoryError: It would pass the limit of `set_pinned_limit`.

    Example:
        >>> import torch, torchframes
        >>> torchframes.pinned_empty((120, 240), torch.uint8, row_alignment=128).stride()
        (256, 1)
    """
    sizes = [at_least(0, "each size", n) for n in (shape if np.iterable(shape) else [shape])]
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch dtype, such as torch.uint8, got {dtype!r}")
    alignment = 1 if row_alignment is None else at_least(0, "row_alignment", row_alignment)
    if alignment.bit_count() != 1 or alignment > 4096:
        raise ValueError(f"row_alignment must be a power of two up to 4096 bytes, got {alignment}")
    if 0 in sizes:
        return torch.empty(sizes, dtype=dtype, device="cpu")

    *outer, width = sizes or [1]
    pitch = -(-width * dtype.itemsize // alignment) * alignment // dtype.itemsize
    # Whole pages, so that kernels may read the last elements with wide loads.
    nbytes = whole_pages(math.prod(outer) * pitch * dtype.itemsize)
    pages, span = new_pages(nbytes) if nbytes <= ledger.limit else (None, range(nbytes))
    memory = host_bytes(_lock(pages, span), span.start, nbytes).view(dtype)
    strides = torch.empty((*outer, pitch), device="meta").stride()
    return memory.as_strided(sizes, strides[: len(sizes)])


def pin(array: Any) -> Tensor:
    """Pin the memory of a host tensor or array where it lies, without copying it.

    Args:
        array: A host tensor or array. It may be strided, but not flipped or big-endian.

    Returns:
        A tensor on the same bytes. They stay pinned while it, or any view of it, lives.

    Raises:
        MemoryError: It would pass the limit of `set_pinned_limit`.
        ValueError: Only part of the memory is pinned already.

    Example:
        >>> import numpy as np, torchframes
        >>> buffer = np.zeros((120, 240), np.uint8)
        >>> torchframes.pin(buffer).data_ptr() == buffer.ctypes.data
        True
    """
    tensor = _host_tensor(array, "pin")
    span = _span(tensor)
    if not span:
        return tensor
    holder = _find_holder(span)
    while holder is None and (others := ledger.overlapping(span)):
        if driver.is_capturing() or not all(region.is_retired for region in others):
            raise ValueError(
                "part of this memory is pinned already; drop that tensor, or pin the whole first"
            )
        ledger.collect(wait=True)
        time.sleep(0)  # Another thread may be unpinning them.
    if holder is None and is_pinned(tensor):
        return tensor
    read_only = is_read_only(tensor)
    holder = holder or _lock(tensor.detach(), span, read_only)
    return _view(host_bytes(holder, span.start, len(span), read_only), tensor)


def _host_tensor(array: Any, name: str) -> Tensor:
    tensor = to_tensor(array)
    if not tensor.is_cpu:
        raise ValueError(f"{name} takes host memory, but the tensor is on {tensor.device}")
    if not is_viewable(array) or tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            f"{name} needs memory that a tensor can describe, but this is flipped, big-endian, "
            "misaligned or lazily negated; copy it into pinned_empty(shape, dtype) instead"
        )
    return tensor


def is_pinned(tensor: Tensor) -> bool:
    """Whether a host tensor is pinned by us, by torch or by another library, and will stay so."""
    span = _span(tensor)
    # Torch asks only about the start of the storage, which we may have pinned by itself.
    storage_start = span.start - int(tensor.storage_offset()) * tensor.itemsize
    if ledger.overlapping(range(storage_start, span.stop)):
        return _find_holder(span) is not None
    return driver.may_use_cuda() and tensor.is_pinned()


def device_view(pinned: Any) -> Tensor:
    """A CUDA tensor on the bytes of a pinned host tensor, which kernels read and write in place.

    Kernels run later than the calls that launch them. Wait for their stream before the host reads
    what they write, or overwrites what they read.

    Args:
        pinned: Memory from `pinned_empty` or `pin`, or a tensor that torch has pinned.

    Returns:
        A tensor on the current GPU, or without a GPU on the CPU. It keeps the memory alive and
        pinned until the GPU has finished with it.

    Raises:
        ValueError: The memory is not pinned.

    Example:
        >>> import torch, torchframes
        >>> frame = torchframes.pinned_empty((120, 240), torch.uint8).fill_(7)
        >>> torchframes.device_view(frame).max().item()
        7
    """
    tensor = _host_tensor(pinned, "device_view")
    span, on_gpu = _span(tensor), driver.may_use_cuda()
    if not span:
        return tensor.cuda() if on_gpu else tensor
    holder = _find_holder(span)
    if holder is None and not is_pinned(tensor):
        raise ValueError(
            "device_view needs pinned memory, but this is pageable; "
            "use pinned_empty(shape, dtype), or the tensor that pin(array) returns"
        )
    if holder is None:
        # Torch pinned it, and would reuse it once the last tensor has gone, even under a kernel.
        ledger.collect()
        storage = tensor.untyped_storage()
        whole = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        holder = _RegionHolder(PinnedRegion(storage, whole, 0))
    # View the whole region, since kernels use wide loads only if the storage has room for them.
    whole = holder.region.span
    whole = span if (span.start - whole.start) % tensor.itemsize else whole
    start = driver.device_address(whole.start) if on_gpu else whole.start
    memory = (cuda_bytes if on_gpu else host_bytes)(holder, start, len(whole), is_read_only(tensor))
    return _view(memory[span.start - whole.start : span.stop - whole.start], tensor)


def pinned_bytes() -> int:
    """The bytes that torchframes has pinned, in whole pages: tensors, arrays and staging buffers.

    The call first unpins memory whose tensors have gone, if the GPU has finished with it.
    """
    ledger.collect()
    return ledger.used


def set_pinned_limit(nbytes: int | None) -> None:
    """Set the most memory that torchframes may pin.

    Staging buffers above the limit are freed. Tensors that are already pinned stay so.

    Args:
        nbytes: The limit. None restores the default, which is a quarter of the machine's memory or
            of the container's limit.
    """
    ledger.set_limit(None if nbytes is None else at_least(0, "nbytes", nbytes))
    ledger.collect()
    pool.trim()
