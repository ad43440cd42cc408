"""`torchframes tiles`: one statistic of each tile of each frame."""

import collections
import contextlib
import functools
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Generator, Iterable, Iterator

import numpy as np
from torch import Tensor

from ..io.errors import FileError
from ..io.reader import Array
from ..io.writers.plots import check_plotting, write_tile_plot
from ..io.writers.tiles import Block, CsvWriter, NpyWriter
from ..ops.tiles.tile_ops import tile_means, tile_stats
from ..ops.tiles.tiling import DEFAULT_GRID
from ..workflows.frame_file import FrameFile
from . import inputs, text, tile_reports, values
from .digest import Digest
from .job import Job, output_extension, running
from .job import add_flags as add_job_flags
from .messages import print_report
from .ranks import Parcel

SUMMARY = "measure each tile of a grid in every frame"
USAGE = "FILE [--grid ROWSxCOLS | --tile ROWSxCOLS] [--stat STAT] [-o OUT]"
EXAMPLES = """\
  torchframes tiles clip.mp4 -o tiles.png
  torchframes tiles clip.mp4 --grid 9x16 --stat std -o tiles.csv
  torchframes tiles 'scan/*.tif' --tile 64x128 -o tiles.npy
  ffmpeg -v error -i /dev/video0 -s 640x480 -f rawvideo -pix_fmt gray - |
      torchframes tiles - --width 640 --height 480 --pixel-format gray8 -o live.csv"""

STATS: dict[str, Callable[..., Tensor]] = {
    "mean": tile_means,
    "std": lambda *arguments, **options: tile_stats(*arguments, **options).std,
    "min": lambda *arguments, **options: tile_stats(*arguments, **options).min,
    "max": lambda *arguments, **options: tile_stats(*arguments, **options).max,
}
WRITERS: dict[str, type[NpyWriter | CsvWriter]] = {".npy": NpyWriter, ".csv": CsvWriter}
PLOT = ".png"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=inputs.FILE_HELP)
    add = functools.partial(
        parser.add_mutually_exclusive_group().add_argument, type=values.pair, metavar="ROWSxCOLS"
    )
    add("--grid", help=f"the number of tiles, rows first (default: {text.size(DEFAULT_GRID)})")
    add("--tile", help="or the size of a tile in pixels, rows first")
    parser.add_argument(
        "--stat", type=str.lower, choices=list(STATS), default="mean", help="default: mean"
    )
    add_job_flags(parser, ".npy of (frames, rows, cols), .csv of one line a tile, or a .png plot")
    inputs.add_flags(parser)


def _edges(frames: FrameFile, flags: Namespace) -> tuple[Array, Array]:
    """Where the rows and the columns of tiles meet."""
    height, width = frames.shape[-2:]
    if flags.tile is not None:
        tall, wide = flags.tile
        return np.r_[0:height:tall, height], np.r_[0:width:wide, width]
    rows, cols = flags.grid or DEFAULT_GRID
    if rows > height or cols > width:
        raise FileError(
            frames.name,
            f"{'the' if flags.grid else 'the default'} grid of {rows}x{cols} is finer than its "
            f"frames of {height} rows and {width} columns; pass --grid "
            f"{min(rows, height)}x{min(cols, width)} or less",
        )
    return np.arange(rows + 1) * height // rows, np.arange(cols + 1) * width // cols


class Still:
    """Keeps the frame to draw: the middle one, or else the first, since a length may be wrong."""

    def __init__(self, frames: FrameFile) -> None:
        start, step = frames._numbers.start, frames._numbers.step
        self._wanted = start, start + (frames._estimate or 0) // 2 * step
        self.kept: list[Parcel] = []

    def offer(self, numbers: range, chunk: Tensor, tiles: Tensor) -> None:
        for number in self._wanted:
            if number in numbers:
                at = numbers.index(number)
                copies = (each[at : at + 1].cpu().numpy().copy() for each in (chunk, tiles))
                self.kept = [(np.array([number]), *copies)]


def _measured(
    job: Job, part: FrameFile, flags: Namespace, still: Still | None
) -> Generator[Parcel, None, None]:
    """The times and tiles of this rank's frames. A time that the file does not store is NaN."""
    times: collections.deque[float] = collections.deque()

    def results(chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        numbers = part._numbers
        for chunk in chunks:
            tiles = STATS[flags.stat](chunk, flags.grid, flags.tile, narrow=True)
            if still is not None:
                still.offer(numbers[: len(chunk)], chunk, tiles)
            numbers = numbers[len(chunk) :]
            del chunk  # so that the next takes its memory
            yield tiles

    chunks = job.chunks(part, by_frame=True, on_time=times.append)
    with job.progress([part]) as bar, contextlib.closing(chunks):
        for tiles in job.downloaded(results(chunks)):
            stored = np.full(len(tiles), np.nan)
            if len(times) >= len(tiles):
                stored[:] = [times.popleft() for _ in range(len(tiles))]
            yield stored, tiles
            bar.update(len(tiles))


def _blocks(frames: FrameFile, parcels: Iterable[Parcel]) -> Iterator[Block]:
    left = frames._numbers
    for times, tiles in parcels:
        numbers, left = left[: len(tiles)], left[len(tiles) :]
        if frames.rate and np.isnan(times).all():
            times = np.arange(numbers.start, numbers.stop, numbers.step) / frames.rate
        yield Block(numbers, times, tiles)


def run(flags: Namespace) -> None:
    extension = output_extension(flags.output, [*WRITERS, PLOT])
    if extension == PLOT:
        check_plotting(flags.output)
    frames = inputs.open_for_ops(flags.file, flags)
    edges, still = _edges(frames, flags), Still(frames) if extension == PLOT else None
    with running(flags, [frames]) as job:
        output, digest, count = job.output, Digest(edges), 0
        writer = WRITERS[extension](output) if output and extension in WRITERS else None
        with contextlib.closing(_measured(job, job.ranks.share(frames), flags, still)) as parcels:
            for block in _blocks(frames, job.ranks.in_order(parcels, 2)):
                (writer or digest).add(block)
                count += len(block.numbers)
        stills = list(job.ranks.in_order(still.kept, 3)) if still else []
        if job.ranks.rank > 0:
            return
        if count == 0:
            raise inputs.no_frames(frames, flags)
        if output is None:
            print_report(tile_reports.summary(frames, flags.stat, digest))
        elif writer is not None:
            writer.finish()
        else:
            plot = tile_reports.plot(frames, flags.stat, digest, edges, stills[-1])
            write_tile_plot(output, plot)
