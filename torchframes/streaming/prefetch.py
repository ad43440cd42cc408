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
    stream, loaders_lane, moved = transfer.upload, transfer.current(), []

    def move(tensor: Tensor) -> Tensor:
        plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
        if transfer.has(tensor):
            with loaders_lane.entered():  # after the loader's work, and before it reuses the tensor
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
        # The loader may reuse a pinned batch, and the consumer then has nothing to wait for.
        ready.synchronize()
        transfer.current().record_event().synchronize()  # nor for what the loader queued itself
        yield on_device, moved


class _Prefetched:
    def __init__(self, loader: Iterable[Any], transfer: DeviceTransfer) -> None:
        self._loader, self._transfer = loader, transfer

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        transfer, batches = (
            self._transfer,
            iter(self._loader),
        )  # here, where workers and seeds are set up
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
    A thread takes up to two batches ahead from the loader. The result has the loader's length and
    can be iterated as often. The default device is CUDA where there is one, and otherwise the CPU.
    """
    if not isinstance(loader, Iterable):
        raise TypeError(
            f"loader must be a DataLoader or another iterable, got {type(loader).__name__}"
        )
    return _Prefetched(loader, open_transfer(device))
