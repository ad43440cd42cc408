"""`imap_chunks`: a function on each chunk of a file, whose results are yielded as they come."""

import collections
import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.arguments import at_least
from ..streaming.device_transfer import DeviceLike, DeviceTransfer, open_transfer
from ..streaming.sources import Reading
from .collectives import WorkGroup
from .file_reading import read_chunks
from .frame_file import FrameFile


def frame_bar(files: Sequence[FrameFile], is_shown: bool) -> Any:
    """A tqdm bar for the frames of these files, which disappears when it is closed."""
    from tqdm import tqdm

    lengths = [file.estimated_length for file in files]
    total = None if None in lengths else sum(filter(None, lengths))
    return tqdm(total=total, unit="frame", leave=False, disable=not is_shown)


def check_memory_limit(file: FrameFile, memory_limit: int | None) -> None:
    """Streaming needs room for the frame in use and the next."""
    if memory_limit is not None and memory_limit < (needed := 2 * file._spec.nbytes):
        raise file._reader.error(
            f"memory_limit is {memory_limit:,} bytes, but must hold two frames: {needed:,}"
        )


def _timed_results(
    fn: Callable[[Tensor], Tensor],
    file: FrameFile,
    transfer: DeviceTransfer,
    memory_limit: int | None,
    copy: bool,
    progress: bool,
) -> Generator[tuple[Tensor, Tensor], None, None]:
    """For each chunk, the times that the file stores, or else NaN, and `fn`'s result."""
    stored: collections.deque[float] = collections.deque()
    reading = Reading(transfer, memory_limit, on_time=stored.append)
    chunks = read_chunks(file, reading, by_frame=True, copy=copy)
    with frame_bar([file], progress) as bar, contextlib.closing(chunks):
        for chunk in chunks:
            result, times = fn(chunk), np.full(len(chunk), np.nan)
            if not isinstance(result, Tensor):
                raise TypeError(f"fn must return a tensor, got {type(result).__name__}")
            if result.device != transfer.device:
                raise ValueError(
                    f"fn must return a tensor on {transfer.device}, got {result.device}"
                )
            result = result.detach().cpu()
            del chunk  # so that the next takes its memory
            if len(stored) >= len(times):
                times[:] = [stored.popleft() for _ in range(len(times))]
            yield torch.from_numpy(times), result
            bar.update(len(times))


def imap_chunks(
    fn: Callable[[Tensor], Tensor],
    file: FrameFile,
    *,
    device: DeviceLike = None,
    memory_limit: int | None = None,
    copy: bool = True,
    progress: bool = False,
    group: Any = None,
) -> Generator[tuple[Sequence[int], Tensor, Tensor], None, None]:
    """Call `fn` on each chunk of a file, and yield each result as soon as it is on the host.

    `map_chunks` joins all the results. This keeps none, so it suits a live pipe, and results that
    go straight to a file. Close the generator if you leave it early.

    Args:
        fn: Takes a `(T, ..., H, W)` chunk, and returns one tensor on the chunk's device.
        file: A result of `open_frames`. If its last axis could be channels, it needs a `layout`.
        device: Where `fn` runs. The default is CUDA where there is one, and otherwise the CPU.
        memory_limit: Bytes of the device for chunks. It must hold two frames.
        copy: False is faster on the CPU, where a chunk may then be the file's own memory. `fn`
            must then neither write to its chunk, nor keep or return a view of it.
        progress: Whether to show a progress bar.
        group: A process group, such as `torch.distributed.group.WORLD`, whose ranks each take a
            range of the frames. All must run the loop, and only rank 0 gets results. The others
            keep theirs in a temporary file until their turn. By default this process does it all.

    Yields:
        `(numbers, times, result)` for each chunk, in order. `numbers` are the frames' numbers in
        the file: a range, or for `file[indices]` a tuple. `times` is their float64 seconds, or NaN
        if the file has no times.

    Example:
        >>> import io, torchframes
        >>> file = torchframes.open_frames(io.BytesIO(bytes(3 * 48)), shape=(6, 8), rate=10)
        >>> for numbers, times, peaks in torchframes.imap_chunks(lambda c: c.amax((1, 2)), file):
        ...     print(list(numbers), times.tolist(), peaks.tolist())
        [0, 1, 2] [0.0, 0.1, 0.2] [0, 0, 0]
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}; the file comes second")
    if not isinstance(file, FrameFile):
        raise TypeError(f"file must be a result of open_frames, got {type(file).__name__}")
    limit = None if memory_limit is None else at_least(1, "memory_limit", memory_limit)
    file._check_layout()
    check_memory_limit(file, limit)
    transfer, ranks = open_transfer(device), WorkGroup(group)

    def numbered() -> Generator[tuple[Sequence[int], Tensor, Tensor], None, None]:
        left, is_shown = file._numbers, progress and ranks.rank == 0
        own = _timed_results(fn, ranks.shard(file), transfer, limit, copy, is_shown)
        with contextlib.closing(own):
            for times, result in ranks.in_order(own):
                numbers, left = left[: len(times)], left[len(times) :]
                if file.rate and np.isnan(times.numpy()).all():
                    times = torch.from_numpy(np.array(numbers) / file.rate)
                yield numbers, times, result

    return numbered()
