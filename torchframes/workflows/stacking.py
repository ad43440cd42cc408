"""`stack`: all the frames of some files combined into one image, in bounded memory.

A mean, sum, std, min or max goes through a `FrameAccumulator`, and ranks split the frames. A median
or clipped mean needs all of a pixel's values at once, so it goes through strips, and ranks split
the rows.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.arguments import at_least
from ..core.eager import never_compiled
from ..io.errors import FileError
from ..io.folder import needs_flip
from ..io.writers.cards import MOSAIC, cards_for
from ..ops.alignment.shifts import Reference
from ..ops.common import checks
from ..ops.robust import averages
from ..streaming.device_transfer import DeviceLike, DeviceTransfer, open_transfer
from ..streaming.sources import Reading
from ..streaming.staging import to_device
from . import fill_values
from .accumulator.frame_accumulator import FrameAccumulator
from .accumulator.saved import STATISTICS
from .collectives import WorkGroup, check_shareable
from .file_chunks import check_memory_limit, frame_bar
from .file_reading import read_chunks
from .frame_file import FrameFile
from .live_frames import LiveFrames
from .strips.buffer import FramePlacement
from .strips.reduction import ReduceFunction, StripReducer, clipping
from .strips.sources import JoinedSources

ROBUST_STATISTICS = ("median", "clipped-mean")
# FITS cards about a single exposure or an earlier stack, and those that a sum also makes wrong.
OF_ONE_FRAME = ("DATE-END", "DATE-AVG", "MJD-END", "MJD-AVG", "STACKCNT", "LIVETIME")
OF_ONE_EXPOSURE = ("EXPTIME", "EXPOSURE", "XPOSURE", "SATURATE")
SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@dataclass(eq=False)
class StackResult:
    """What `stack` returns. Its tensors are on the host, and later releases may add attributes.

    Attributes:
        image: The statistic of each pixel, in the shape of one frame.
        count: How many frames counted at each pixel, in int64. None for a median or clipped mean.
        shifts: With `align`, the `(T, 2)` pixels that each frame moved down and right. Else None.
        frame_count: The number of frames that were read.
        header: The first file's `header`, for `FrameWriter`. One from FITS has only the cards that
            still hold, with NCOMBINE and a line of HISTORY.
    """

    image: Tensor
    count: Tensor | None
    shifts: Tensor | None
    frame_count: int
    header: Any = None


class _FrameAligner:
    """Estimates the shifts that move frames onto the first one it sees, and records them."""

    def __init__(self, mask_of: Callable[[Tensor], Tensor | None]) -> None:
        self._mask_of = mask_of
        self._reference: Reference | None = None
        # Python numbers, since small tensors kept between the chunks would fragment the heap.
        self._recorded: list[list[int]] = []

    def set_reference(self, frame: Tensor) -> Reference:
        own = frame.clone()  # the chunk's memory will be reused
        self._reference = Reference(own, self._mask_of(own), narrow=True)
        return self._reference

    def estimate(self, frames: Tensor, mask: Tensor | None) -> Tensor:
        shifts = (self._reference or self.set_reference(frames[0])).shifts(frames, mask)
        self._recorded += shifts.tolist()
        return shifts

    def take_recorded(self) -> Tensor:
        """The shifts estimated since the last call, on the host."""
        recorded, self._recorded = self._recorded, []
        return torch.tensor(recorded, dtype=torch.int64, device="cpu").view(-1, 2)


@dataclass
class _Stacker:
    """The checked arguments of one call of `stack`, and its passes over the files."""

    files: Sequence[FrameFile]
    ignore: float | None
    align: bool
    transfer: DeviceTransfer
    memory_limit: int | None
    ranks: WorkGroup
    progress: bool

    def __post_init__(self) -> None:
        self.fill = fill_values.as_fill(self.ignore, self.files[0].dtype)
        self.reading = Reading(self.transfer, self.memory_limit)

    def _mask(self, frames: Tensor) -> Tensor | None:
        return None if self.fill is None else fill_values.differs(frames, self.fill)

    def _aligner(self) -> _FrameAligner:
        aligner = _FrameAligner(self._mask)
        if self.ranks.size > 1:  # every rank must align to the first frame of all, not its own
            first = next((frame for file in self.files for frame in file[:1]), None)
            if first is not None:
                aligner.set_reference(to_device(self.transfer, first))
        return aligner

    def _own_shares(self) -> list[Sequence[FrameFile]]:
        """This rank's part of each file, or its part of the list if there are many short files."""
        files = self.files
        if all((file.estimated_length or len(files)) < len(files) for file in files):
            return [self.ranks.shard(files)]
        return [[self.ranks.shard(file)] for file in files]

    def _read_once(self, accumulator: FrameAccumulator | None) -> tuple[int, Tensor | None]:
        """Align and accumulate this rank's frames. Gives the count and the shifts of all ranks."""
        aligner = self._aligner() if self.align else None
        shares, count, recorded = self._own_shares(), 0, []

        def process(chunk: Tensor) -> int:
            mask = self._mask(chunk)
            shifts = None if aligner is None else aligner.estimate(chunk, mask)
            if accumulator is not None:
                accumulator.extend(chunk, mask, shifts, narrow=True)
            bar.update(len(chunk))
            return len(chunk)

        with frame_bar([file for share in shares for file in share], self.progress) as bar:
            for share in shares:
                for file in share:
                    chunks = read_chunks(file, self.reading, by_frame=False)
                    with contextlib.closing(chunks):
                        count += sum(map(process, chunks))
                if aligner is not None:
                    recorded.append(aligner.take_recorded())
        total = int(self.ranks.gather(torch.tensor([count], device="cpu")).sum())
        return total, torch.cat([*map(self.ranks.gather, recorded)]) if self.align else None

    def accumulate(self, stat: str) -> StackResult:
        own = FrameAccumulator(stat, self.transfer.device)
        frame_count, shifts = self._read_once(own)
        if frame_count == 0:
            raise self.files[0]._no_frames_error()
        merged = self.ranks.merge(own)
        image, count = getattr(merged, stat)().cpu(), merged.count.cpu()
        if self.fill is not None and stat in ("min", "max"):
            # Through NumPy, because torch cannot assign by a mask in every unsigned dtype.
            image.numpy()[count.numpy() == 0] = math.nan if image.is_floating_point() else self.fill
        return StackResult(image, count.expand(image.shape), shifts, frame_count)

    def _limit_pipes(self, most_frames: int) -> None:
        """Make live pipes end when all the frames together would no longer fit in memory."""
        room = most_frames - sum(len(file) for file in self.files if not file.is_pipe)
        pipes = [file._origin for file in self.files if isinstance(file._origin, LiveFrames)]
        for pipe in pipes:
            pipe._has_room = lambda: sum(each.frames_read for each in pipes) < room

    def _align_kept(self, frames: JoinedSources) -> Tensor:
        aligner = self._aligner()
        for block in frames.sources:
            chunk = to_device(self.transfer, block)
            aligner.estimate(chunk, self._mask(chunk))
        return aligner.take_recorded()

    def reduce_in_strips(self, reduce: ReduceFunction) -> StackResult:
        ranks, has_pipe = self.ranks, any(file.is_pipe for file in self.files)
        shifts = self._read_once(None)[1] if self.align and not has_pipe else None
        frames = JoinedSources(self.files, self.reading)
        if frames.spec is None:
            raise self.files[0]._no_frames_error()
        # Rounded up, so that rank 0 always has a row, and so always counts the frames.
        height = frames.spec.shape[-2]
        rows = slice(*(-(-height * at // ranks.size) for at in (ranks.rank, ranks.rank + 1)))
        with frame_bar(self.files, self.progress) as bar:

            def show(count: int, total: int | None) -> None:
                bar.total = total
                bar.update(count)

            reducer = StripReducer(frames, self.transfer, self.memory_limit, show, ranks.size)
            if has_pipe:
                self._limit_pipes(reducer.most_kept)
            if has_pipe and self.align:  # a pipe is read once, so align the copy in memory
                reducer.count_and_keep()
                shifts = self._align_kept(reducer.frames)
            placement = FramePlacement(frames.spec, None, shifts, self.ignore, narrow=True)
            own = reducer.reduce(reduce, placement, rows)
        image = ranks.gather(own.movedim(-2, 0)).movedim(0, -2).contiguous()
        counts = ranks.gather(torch.tensor([reducer.frames.length or 0], device="cpu"))
        return StackResult(image, None, shifts, int(counts[0]))


def _describe(file: FrameFile) -> str:
    return f"{'x'.join(map(str, file.shape))} {str(file.dtype).removeprefix('torch.')}"


def _as_files(source: Any) -> Sequence[FrameFile]:
    files = list(source) if isinstance(source, (list, tuple)) else [source]
    if not files or not all(isinstance(file, FrameFile) for file in files):
        raise TypeError(
            "source must be a result of open_frames, or a list of one or more; for other frames "
            "use FrameAccumulator, chunked_frame_median or chunked_clipped_mean"
        )
    for file in files:
        file._check_layout()
        if (file.shape, file.dtype) != (files[0].shape, files[0].dtype):
            raise FileError(
                file.name,
                f"its frames are {_describe(file)}, but those of {files[0].name} are "
                f"{_describe(files[0])}; a stack needs one size and type",
            )
    checks.check_frames(files[0].shape, files[0].dtype)
    return files


def _flip_rows(frames: Tensor) -> Tensor:
    """Not every device flips unsigned integers."""
    return frames.view(SIGNED.get(frames.dtype, frames.dtype)).flip(-2).view(frames.dtype)


def _in_one_row_order(files: Sequence[FrameFile]) -> Sequence[FrameFile]:
    """Flips the files whose stated row order differs from the first, and compares mosaics."""
    readers = [file._reader for file in files if not file._is_mapped]
    wanted = next((each.is_bottom_up for each in readers if each.is_bottom_up is not None), None)
    turned = []
    for file in files:
        is_flipped = not file._is_mapped and needs_flip(file._reader, readers[0], wanted)
        turned.append(file.map(_flip_rows) if is_flipped else file)
    return turned


def _header_of(result: StackResult, header: Any, stat: str) -> Any:
    if not hasattr(header, "cards"):  # it is not from FITS
        return header
    shape = tuple(result.image.shape)
    header = cards_for(header, shape)
    mixes_colors = result.shifts is not None and bool((result.shifts % 2).any())
    for key in OF_ONE_FRAME + OF_ONE_EXPOSURE * (stat == "sum") + MOSAIC * mixes_colors:
        header.remove(key, ignore_missing=True, remove_all=True)
    # By these a writer can tell whether the image was cropped or resized afterwards.
    header.insert(0, ("NAXIS", len(shape)))
    for axis, size in enumerate(shape[::-1], 1):
        header.insert(axis, (f"NAXIS{axis}", size))
    header["NCOMBINE"] = result.frame_count, "number of frames combined"
    aligned = "" if result.shifts is None else "aligned "
    header.add_history(f"torchframes: the {stat} of {result.frame_count} {aligned}frames")
    return header


@never_compiled
def stack(
    source: FrameFile | Sequence[FrameFile],
    stat: str = "mean",
    *,
    align: bool = False,
    ignore: float | None = None,
    sigma: float = 3.0,
    iterations: int = 5,
    deviation: str | None = None,
    device: DeviceLike = None,
    memory_limit: int | None = None,
    progress: bool = False,
    group: Any = None,
) -> StackResult:
    """Combine all the frames of some files into one image, as `torchframes stack` does.

    Args:
        source: A result of `open_frames`, or a list of them with one frame shape and dtype.
            A FITS file whose ROWORDER differs from the first is flipped.
        stat: "mean", "sum", "std", "min" or "max", with the dtypes of a `FrameAccumulator`. Or
            "median" or "clipped-mean", as `chunked_frame_median` and `chunked_clipped_mean` give.
        align: Move each frame onto the first by whole pixels, as `estimate_shifts` finds. A
            pixel's statistic is over the frames that cover it.
        ignore: Leave out pixels of this value, which may be NaN. Where nothing is left the image
            is NaN, but a sum is 0, and the min and max of integers keep the ignored value.
        sigma, iterations, deviation: For "clipped-mean", as in `clipped_mean`.
        device: Where the work runs. The default is CUDA where there is one, and otherwise the CPU.
        memory_limit: Bytes of the device for frames. It must hold two frames, except for a median
            or clipped mean without `align`.
        progress: Whether to show a progress bar.
        group: A process group, such as `torch.distributed.group.WORLD`, whose ranks share the
            work. All make the same call and get the result. By default this process does it all.

    Raises:
        io.FileError: A file cannot be read, its frames differ from the first file's, or there are
            no frames.

    Example:
        >>> import io, torchframes
        >>> file = torchframes.open_frames(io.BytesIO(bytes([1, 2, 3, 4, 200, 6])), shape=(1, 2))
        >>> torchframes.stack(file, "median").image
        tensor([[3., 4.]])
    """
    checks.check_choice("stat", stat, (*STATISTICS, *ROBUST_STATISTICS))
    checks.check_flag("align", align)
    files, ranks = _in_one_row_order(_as_files(source)), WorkGroup(group)
    limit = None if memory_limit is None else at_least(1, "memory_limit", memory_limit)
    for file in files:
        check_shareable(file, ranks.size)
    if align or stat in STATISTICS:
        check_memory_limit(files[0], limit)
    is_shown = progress and ranks.rank == 0
    stacker = _Stacker(files, ignore, align, open_transfer(device), limit, ranks, is_shown)
    if stat in STATISTICS:
        result = stacker.accumulate(stat)
    elif stat == "median":
        result = stacker.reduce_in_strips(averages.frame_median)
    else:
        result = stacker.reduce_in_strips(clipping(sigma, iterations, deviation))
    result.header = _header_of(result, files[0].header, stat)
    return result
