"""`prefetch`: a loader's batches, uploaded while the one before is in use."""

import contextlib
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .ahead import run_ahead
from .containers import map_tensors
from .link import DeviceLike, Link, open_link
from .memory.pool import Mark
from .sizing import DEPTH
from .transfer import upload


def _upload_batch(batch: Any, link: Link) -> tuple[Any, list[Tensor], Mark]:
    lane, loaders_lane, moved = link.upload, link.current(), []

    def move(tensor: Tensor) -> Tensor:
        plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
        if link.has(tensor):
            with loaders_lane.entered():  # after the loader's work, and before it reuses the tensor
                moved.append(tensor.clone())
        elif plain and tensor.is_cpu:
            moved.append(torch.empty_like(tensor, device=link.device))
            upload(link, lane, moved[-1], tensor.detach())
        else:
            moved.append(tensor.to(link.device))
        return moved[-1]

    with lane.entered():
        batch = map_tensors(move, batch)
    return batch, moved, lane.mark()


def _uploads(batches: Iterator[Any], link: Link) -> Generator[tuple[Any, list[Tensor]], None, None]:
    for batch in batches:
        on_device, moved, ready = _upload_batch(batch, link)
        # The loader may reuse a pinned batch, and the consumer then has nothing to wait for.
        ready.synchronize()
        link.current().mark().synchronize()  # nor for what the loader queued itself
        yield on_device, moved


class _Prefetched:
    def __init__(self, loader: Iterable[Any], link: Link) -> None:
        self._loader, self._link = loader, link

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        link, batches = self._link, iter(self._loader)  # here, where workers and seeds are set up
        if not link.stages:
            for batch in batches:
                yield map_tensors(lambda tensor: tensor.to(link.device, copy=True), batch)
            return
        uploads = run_ahead(_uploads(batches, link), link, DEPTH, threading.Event())
        with contextlib.closing(uploads):
            for batch, moved in uploads:
                for tensor in moved:
                    link.current().hold(tensor)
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
    return _Prefetched(loader, open_link(device))
