"""`prefetch`: a loader's batches, uploaded while the one before is in use."""

import contextlib
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .ahead import run_ahead
from .containers import map_tensors
from .device_transfer import DeviceLike, DeviceTransfer, open_transfer
from .memory.pool import Event
from .sizing import DEPTH
from .staging import upload


def _upload_batch(batch: Any, transfer: DeviceTransfer) -> tuple[Any, list[Tensor], Event]:
    stream, loaders_stream, moved = transfer.upload, transfer.current(), []

    def move(tensor: Tensor) -> Tensor:
        plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
        if transfer.has(tensor):
            # Copy after the loader's work on the tensor, and before it reuses the tensor.
            with loaders_stream.entered():
                moved.append(tensor.clone())
        elif plain and tensor.is_cpu:
            moved.append(torch.empty_like(tensor, device=transfer.device))
            upload(transfer, stream, moved[-1], tensor.detach())
        else:
            moved.append(tensor.to(transfer.device))
        return moved[-1]

    with stream.entered():
        batch = map_tensors(move, batch)
    return batch, moved, stream.record_event()


def _uploads(
    batches: Iterator[Any], transfer: DeviceTransfer
) -> Generator[tuple[Any, list[Tensor]], None, None]:
    for batch in batches:
        on_device, moved, ready = _upload_batch(batch, transfer)
        # Wait for the upload, since the loader may reuse a pinned batch, and for the loader's own
        # GPU work. The consumer then has nothing to wait for.
        ready.synchronize()
        transfer.current().record_event().synchronize()
        yield on_device, moved


class _PrefetchedLoader:
    def __init__(self, loader: Iterable[Any], transfer: DeviceTransfer) -> None:
        self._loader, self._transfer = loader, transfer

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        # `iter` runs in the caller's thread, since it starts workers and draws seeds.
        transfer, batches = self._transfer, iter(self._loader)
        if not transfer.stages:
            for batch in batches:
                yield map_tensors(lambda tensor: tensor.to(transfer.device, copy=True), batch)
            return
        uploads = run_ahead(_uploads(batches, transfer), transfer, DEPTH, threading.Event())
        with contextlib.closing(uploads):
            for batch, moved in uploads:
                for tensor in moved:
                    transfer.current().hold(tensor)
                yield batch


def prefetch(loader: Iterable[Any], device: DeviceLike = None) -> Iterable[Any]:
    """A loader's batches with their tensors already on a device, nested as they were.

    The tensors are always copies, so the loader may reuse its own and the caller may write to them.
    On a GPU a thread takes up to two batches ahead, so a loader without workers runs in it.

    Args:
        loader: A DataLoader, or any iterable of tensors in tuples, lists, mappings or dataclasses.
        device: The default is CUDA where there is one, and otherwise the CPU.

    Returns:
        An iterable that has the loader's length, and can be iterated as often as the loader.

    Example:
        >>> import torch, torchframes
        >>> loader = torch.utils.data.DataLoader(torch.zeros(10, 4, 6), batch_size=4)
        >>> [len(batch) for batch in torchframes.prefetch(loader)]
        [4, 4, 2]
    """
    if not isinstance(loader, Iterable):
        raise TypeError(
            f"loader must be a DataLoader or another iterable, got {type(loader).__name__}"
        )
    return _PrefetchedLoader(loader, open_transfer(device))
