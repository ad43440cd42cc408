"""What the commands that compute have in common: ranks, an output, and frames on a device."""

import collections
import contextlib
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..io.errors import FileError
from ..io.reader import Array
from ..io.writers.output import Output, creating
from ..streaming.chunks import frames_of, stream_chunks, tune_for_kernels
from ..streaming.device_transfer import open_transfer
from ..streaming.sizing import Sizing
from ..streaming.sources import open_source
from ..streaming.staging import AT_ONCE, Download
from ..workflows.frame_file import FrameFile
from . import values
from .messages import naming
from .ranks import Ranks
from .signals import LiveEnd

LIVE_CHUNK_BYTES, LIVE_CHUNK_FRAMES = 2**22, 16
STANDARD_INPUT = 0


def add_flags(parser: ArgumentParser, output_help: str) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="OUT", help=f"{output_help} (default: print a summary)")
    add("--overwrite", action="store_true", help="replace OUT if it exists, unless it is an input")
    add("--device", type=str.lower, help="cpu, cuda or cuda:N (default: cuda where there is one)")
    add(
        "--memory-limit",
        type=values.byte_count,
        metavar="SIZE",
        help="of the device's memory for frames, such as 512M or 2GiB",
    )


def output_extension(name: str | None, known: Collection[str]) -> str | None:
    if name is None:
        return None
    extension = next((end for end in known if name.lower().endswith(end)), None)
    if extension is None:
        raise FileError(name or "''", f"the output must end in one of {', '.join(known)}")
    return extension


class Job:
    """`output` is None without -o, and on every rank but the first."""

    def __init__(
        self, ranks: Ranks, output: Output | None, memory_limit: int | None, live_end: LiveEnd
    ) -> None:
        self.ranks, self.output, self.memory_limit = ranks, output, memory_limit
        self.live_end = live_end

    def progress(self, parts: Sequence[FrameFile]) -> Any:
        """A bar of this rank's frames, on a terminal."""
        estimates = [part._estimate for part in parts]
        return tqdm(
            total=None if None in estimates else sum(filter(None, estimates)),
            unit="frame",
            leave=False,
            disable=self.ranks.rank > 0 or sys.stderr is None or not sys.stderr.isatty(),
        )

    def chunks(
        self, frames: FrameFile, by_frame: bool, on_time: Callable[[float], None] | None = None
    ) -> Generator[Tensor, None, None]:
        """As `torchframes.chunks`, but only to be read, and only until the next."""
        is_live, chunk_frames = not frames._reader.is_repeatable, None
        source = self.live_end.frames(frames) if is_live else frames._lend(on_time)
        if is_live:
            room = min(LIVE_CHUNK_BYTES, (self.memory_limit or sys.maxsize) // 2)
            chunk_frames = max(1, min(LIVE_CHUNK_FRAMES, room // frames._frame_bytes))
        sizing, transfer = (
            Sizing(chunk_frames, 0, self.memory_limit),
            open_transfer(self.ranks.device),
        )
        opened = open_source(source)
        if is_live:
            sizing.ahead = False
        else:
            tune_for_kernels(sizing, opened, transfer, by_frame)
        yield from frames_of(stream_chunks(opened, transfer, sizing))

    def downloaded(self, results: Iterable[Tensor]) -> Iterator[Array]:
        """Each is waited for only once the next is queued, so that a GPU always has work."""
        transfer = open_transfer(self.ranks.device)
        if not transfer.stages:
            yield from map(Tensor.numpy, results)
            return
        waiting: collections.deque[tuple[Tensor, Download]] = collections.deque()

        def oldest() -> Array:
            waiting[0][1].finish()
            return waiting.popleft()[0].numpy()

        try:
            for result in results:
                copy = torch.empty(result.shape, dtype=result.dtype, device="cpu")
                waiting.append((copy, Download(transfer.current(), copy, result.contiguous())))
                waiting[-1][1].queue(AT_ONCE)
                if len(waiting) > 1:
                    yield oldest()
            while waiting:
                yield oldest()
        finally:
            for _, download in waiting:
                download.abandon()


def _check_input(frames: FrameFile, ranks: Ranks, memory_limit: int | None) -> None:
    if ranks.count > 1 and not frames._reader.is_repeatable:
        raise FileError(frames.name, "a pipe cannot be shared by ranks; run one process")
    if memory_limit is not None and memory_limit < (needed := 2 * frames._frame_bytes):
        raise FileError(
            frames.name,
            f"--memory-limit is {memory_limit:,} bytes, but must hold two frames: {needed:,}",
        )


@contextlib.contextmanager
def running(flags: Namespace, files: Sequence[FrameFile], in_strips: bool = False) -> Iterator[Job]:
    """Checks all that it can before any work. The output appears when the block ends well.

    If a pipe ended badly, the cause is raised after that, so print any summary inside the block.
    Work that is all `in_strips` needs no room for whole frames.
    """
    ranks = Ranks.find(flags.device)
    for frames in files:
        _check_input(frames, ranks, None if in_strips else flags.memory_limit)
    # Standard input may be a file that the shell opened.
    inputs: list[Path | int] = [STANDARD_INPUT, *(p for f in files for p in f._reader.paths)]
    is_live, live_end = not all(frames._reader.is_repeatable for frames in files), LiveEnd()
    with naming(files[0].name), contextlib.ExitStack() as stack:
        if is_live:
            stack.enter_context(live_end.listening())
        output = None
        if flags.output is not None and ranks.rank == 0:
            output = stack.enter_context(creating(flags.output, inputs, flags.overwrite, is_live))
        stack.enter_context(ranks.joined())
        yield Job(ranks, output, flags.memory_limit, live_end)
    live_end.check()
