"""The processes that share a command: one, or those that torchrun started."""

import contextlib
import datetime
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from .. import distributed
from ..io.reader import Array
from ..streaming.device_transfer import open_transfer
from ..workflows.accumulator.frame_accumulator import FrameAccumulator
from .messages import naming

Source = TypeVar("Source")
Parcel = tuple[Array, ...]
# A rank may wait long for a slower one. It is torchrun that ends the job when one dies.
PATIENCE = datetime.timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1
    backend: str | None = None

    @classmethod
    def find(cls, asked_device: str | None) -> "Ranks":
        if not {"WORLD_SIZE", "RANK", "LOCAL_RANK"} <= os.environ.keys():
            return cls(open_transfer(asked_device).device)
        count, rank, local = (int(os.environ[n]) for n in ("WORLD_SIZE", "RANK", "LOCAL_RANK"))
        gpus = torch.cuda.device_count() if asked_device in (None, "cuda") else 0
        # Named outright, since opening the default GPU would leave a context there.
        device = open_transfer(local % gpus if gpus else asked_device).device
        # Machines cannot see each other's GPUs, and all must choose alike.
        is_one_machine = int(os.environ.get("LOCAL_WORLD_SIZE", count)) == count
        has_own_gpu = device.type == "cuda" and is_one_machine and count <= max(1, gpus)
        return cls(
            device, rank, count, "nccl" if has_own_gpu and dist.is_nccl_available() else "gloo"
        )

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self.backend is None:
            yield
            return
        device_id = self.device if self.backend == "nccl" else None
        dist.init_process_group(self.backend, timeout=PATIENCE, device_id=device_id)
        yield
        dist.destroy_process_group()  # not after a failure, when it could wait for a dead rank

    def share(self, source: Source) -> Source:
        part: Source = source if self.count == 1 else distributed.shard(source)
        return part

    def merge(self, accumulator: FrameAccumulator) -> FrameAccumulator:
        return accumulator if self.backend is None else distributed.merge(accumulator)

    def in_order(self, parcels: Iterable[Parcel], size: int) -> Iterator[Parcel]:
        """On rank 0, every rank's parcels of `size` arrays. The others must run it too.

        They keep theirs on disk until their turn, so that no memory grows with the input.
        """
        if self.backend is None:
            yield from parcels
            return
        with tempfile.TemporaryFile(buffering=0) as spool:
            waiting = 0
            for parcel in parcels:
                if self.rank == 0:
                    yield parcel
                    continue
                waiting += 1
                with naming(f"{tempfile.gettempdir()} (TMPDIR)"):
                    for array in parcel:
                        np.save(spool, array)
            spool.seek(0)
            counts: Any = distributed.gather(torch.tensor([waiting]))
            for sender, count in enumerate(counts.tolist()):
                for _ in range(count):
                    parts: list[Any] = []
                    for _ in range(size):
                        own = torch.from_numpy(np.load(spool)) if sender == self.rank else None
                        parts.append(distributed.gather(own, dst=0))
                    if self.rank == 0:
                        yield tuple(part.numpy() for part in parts)
