"""The work of `torchframes stack`, and how ranks share it."""

import contextlib
import math
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .. import distributed
from ..io.reader import Array
from ..ops.alignment.shifts import Reference
from ..ops.robust import averages
from ..streaming.device_transfer import open_transfer
from ..streaming.staging import bring
from ..workflows import fill_values
from ..workflows.accumulator.frame_accumulator import FrameAccumulator
from ..workflows.frame_file import FrameFile
from ..workflows.strips import reduction
from ..workflows.strips.landing import Landing
from ..workflows.strips.sources import Stack
from .job import Job
from .messages import naming

SIGMA, ITERATIONS = 3.0, 5


class Stacked(NamedTuple):
    image: Array
    frames: int
    is_empty: Array | None  # where no frame counted, unless the image itself shows that
    farthest: int  # pixels that --align moved a frame along an axis


class Placing:
    """Finds the masks of --ignore and the shifts of --align, which go to the first frame of all."""

    def __init__(self, job: Job, files: Sequence[FrameFile], flags: Namespace) -> None:
        self.fill = fill_values.as_fill(flags.ignore, files[0].dtype)
        self._transfer, self._aligns = open_transfer(job.ranks.device), flags.align
        self._farthest = torch.zeros((), dtype=torch.int64, device=job.ranks.device)
        self._reference: Reference | None = None
        if flags.align and job.ranks.count > 1:  # one process meets that frame first anyway
            self._find_reference(files)

    def _find_reference(self, files: Sequence[FrameFile]) -> None:
        for frames in files:
            for frame in frames[:1]:
                self._reference = self._as_reference(bring(self._transfer, frame))
                return

    def _as_reference(self, frame: Tensor) -> Reference:
        own = frame.clone()  # since its chunk's memory is used again
        return Reference(own, self.mask(own), narrow=True)

    def mask(self, frames: Tensor) -> Tensor | None:
        return None if self.fill is None else fill_values.differs(frames, self.fill)

    def shifts(self, frames: Tensor, mask: Tensor | None) -> Tensor | None:
        if not self._aligns:
            return None
        if self._reference is None:
            self._reference = self._as_reference(frames[0])
        shifts = self._reference.shifts(frames, mask)
        self._farthest = self._farthest.maximum(shifts.abs().max())
        return shifts

    def farthest(self) -> int:
        """Of all ranks, which must all ask."""
        return int(_from_all(self._farthest[None]).max())


def _from_all(own: Tensor) -> Tensor:
    return cast(Tensor, distributed.gather(own))


def _own_parts(job: Job, files: Sequence[FrameFile]) -> list[Sequence[FrameFile]]:
    """This rank's share of each run of frames. Many short files, such as images, are one run."""
    if all((frames._estimate or len(files)) < len(files) for frames in files):
        return [job.ranks.share(files)]
    return [[job.ranks.share(frames)] for frames in files]


def _visit(job: Job, parts: Iterable[FrameFile], bar: Any, work: Callable[[Tensor], Any]) -> int:
    """Gives the number of frames."""
    count = 0
    for part in parts:
        with naming(part.name), contextlib.closing(job.chunks(part, by_frame=False)) as stacks:
            for stack in stacks:
                work(stack)
                count += len(stack)
                bar.update(len(stack))
                del stack  # so that the next takes its memory
    return count


def accumulated(job: Job, files: Sequence[FrameFile], flags: Namespace) -> Stacked | None:
    """Each rank takes some of the frames."""
    own, placing = FrameAccumulator(flags.stat, job.ranks.device), Placing(job, files, flags)

    def add(stack: Tensor) -> None:
        mask = placing.mask(stack)
        own.extend(stack, mask, placing.shifts(stack, mask), narrow=True)

    parts = [part for run in _own_parts(job, files) for part in run]
    with job.progress(parts) as bar:
        count = int(_from_all(torch.tensor([_visit(job, parts, bar, add)])).sum())
    merged, farthest = job.ranks.merge(own), placing.farthest()
    if count == 0:
        return None
    image = getattr(merged, flags.stat)().cpu().numpy()
    if placing.fill is None:  # the first frame covers every pixel
        return Stacked(image, count, None, farthest)
    is_empty = (merged.count == 0).cpu().numpy()
    if flags.stat in ("min", "max"):
        image[is_empty] = math.nan if image.dtype.kind == "f" else placing.fill
    return Stacked(image, count, is_empty, farthest)


def _shared_shifts(job: Job, files: Sequence[FrameFile], placing: Placing) -> Tensor:
    runs, found = _own_parts(job, files), [torch.empty((0, 2), dtype=torch.int64)]

    def estimate(stack: Tensor) -> None:
        shifts: Any = placing.shifts(stack, placing.mask(stack))
        found.append(shifts.cpu())

    shares = []
    with job.progress([part for run in runs for part in run]) as bar:
        for run in runs:
            _visit(job, run, bar, estimate)
            shares.append(torch.cat(found))
            del found[1:]
    return torch.cat([_from_all(share) for share in shares])


def _kept_shifts(job: Job, stack: Stack, placing: Placing) -> Tensor:
    transfer = open_transfer(job.ranks.device)
    blocks = (bring(transfer, block) for block in stack.sources)
    found: list[Any] = [placing.shifts(block, placing.mask(block)) for block in blocks]
    return torch.cat(found)


def in_strips(job: Job, files: Sequence[FrameFile], flags: Namespace) -> Stacked | None:
    """Each rank takes some of the rows, of all the frames."""
    ranks, placing, shifts = job.ranks, Placing(job, files, flags), None
    is_live = not all(frames._reader.is_repeatable for frames in files)
    if flags.align and not is_live:
        shifts = _shared_shifts(job, files, placing)
    stack = Stack([f if f._reader.is_repeatable else job.live_end.frames(f) for f in files])
    if stack.spec is None:
        return None
    clipping = flags.sigma or SIGMA, flags.iterations or ITERATIONS, flags.deviation
    reduce = averages.frame_median if flags.stat == "median" else reduction.clipping(*clipping)
    # Rounded up, so that the first rank has a row, and so counts the frames.
    height = files[0].shape[-2]
    rows = slice(*(-(-height * at // ranks.count) for at in (ranks.rank, ranks.rank + 1)))
    with job.progress(files) as bar:

        def show(frames: int, total: int | None) -> None:
            bar.total = total
            bar.update(frames)

        work = reduction.Strips(
            stack, open_transfer(ranks.device), job.memory_limit, show, ranks.count
        )
        if is_live:
            stored = sum(len(frames) for frames in files if frames._reader.is_repeatable)
            job.live_end.most_frames = work._most_kept - stored
        if flags.align and is_live:
            work.survey()
            shifts = _kept_shifts(job, work.stack, placing)
        landing = Landing(stack.spec, None, shifts, flags.ignore, narrow=True)
        own = work.reduce(reduce, landing, rows)
    image = _from_all(own.movedim(-2, 0)).movedim(0, -2).contiguous().numpy()
    return Stacked(image, work.stack.length or 0, None, placing.farthest())
