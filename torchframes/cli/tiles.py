"""`torchframes tiles`: one statistic of each tile of each frame."""

import contextlib
import functools
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from .. import FrameFile, imap_chunks, tile_means, tile_stats
from ..io import FileError, FrameWriter
from . import inputs, text, values
from .messages import print_report
from .running import add_run_flags, output_extension, running
from .text import Array
from .tile_csv import TileCsvWriter
from .tile_plot import ShownFrame, check_plotting, draw_png
from .tile_summary import TileSummary, report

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
DEFAULT_GRID = 32, 32
ARRAY, TABLE, PLOT = ".npy", ".csv", ".png"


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
    add_run_flags(parser, ".npy of (frames, rows, cols), .csv of one line a tile, or a .png plot")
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


class PlottedFrame:
    """Keeps the frame to draw: the middle one, or the first if the file is shorter than it said."""

    def __init__(self, frames: FrameFile) -> None:
        self._frames, self._wanted = frames, (0, (frames.estimated_length or 0) // 2)
        self._pixels: dict[int, Array] = {}
        self._chunk_start = self._tiles_start = 0

    def offer_pixels(self, chunk: Tensor) -> None:
        start, self._chunk_start = self._chunk_start, self._chunk_start + len(chunk)
        for index in self._wanted:
            if start <= index < self._chunk_start:
                self._pixels = {index: chunk[index - start].cpu().numpy().copy()}

    def offer_tiles(self, numbers: Sequence[int], tiles: Array) -> None:
        start, self._tiles_start = self._tiles_start, self._tiles_start + len(numbers)
        for index in self._wanted:
            if start <= index < self._tiles_start:
                self._chosen = index, numbers[index - start], tiles[index - start].copy()

    def result(self) -> ShownFrame:
        index, number, tiles = self._chosen
        if index not in self._pixels:  # another rank measured it
            self._pixels[index] = self._frames[index].numpy()
        return ShownFrame(number, self._pixels[index], tiles)


def run(flags: Namespace) -> None:
    extension = output_extension(flags.output, (ARRAY, TABLE, PLOT))
    if extension == PLOT:
        check_plotting(flags.output)
    frames = inputs.open_for_work(flags.file, flags)
    with running(flags, [frames]) as (rank, output, options):
        plotted = PlottedFrame(frames) if output and extension == PLOT else None
        array = FrameWriter(output) if output and extension == ARRAY else None
        table = TileCsvWriter(output) if output and extension == TABLE else None

        def measure(chunk: Tensor) -> Tensor:
            if plotted is not None:
                plotted.offer_pixels(chunk)
            return STATS[flags.stat](chunk, flags.grid, flags.tile, narrow=True)

        results = imap_chunks(measure, frames, copy=False, **options)
        measured, count = TileSummary(_edges(frames, flags)), 0
        with contextlib.closing(results):
            for numbers, times, tiles in results:
                count += len(numbers)
                if array is not None:
                    array.add(tiles)
                else:
                    (table or measured).add(numbers, times.numpy(), tiles.numpy())
                if plotted is not None:
                    plotted.offer_tiles(numbers, tiles.numpy())
        if rank > 0:
            return
        if count == 0:
            raise inputs.no_frames(frames, flags)
        if output is None:
            print_report(report(frames, flags.stat, measured))
        elif array is not None:
            array.finish()
        elif plotted is not None:
            output.write(draw_png(frames.name, flags.stat, measured, plotted.result()))
