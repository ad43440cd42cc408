"""`torchframes stack`: one statistic of each pixel, over all the frames of some files."""

import functools
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import FrameFile, StackResult, stack
from ..io import FrameWriter
from . import inputs, text, values
from .history import with_history
from .messages import print_report
from .preview import preview, viewable
from .running import IMAGE_EXTENSIONS, add_ignore_flag, add_run_flags, output_extension, running
from .text import Array

SUMMARY = "combine all frames into one image"
USAGE = "FILE... [--stat STAT] [--align] [--ignore VALUE] [-o OUT]"
EXAMPLES = """\
  torchframes stack night.mp4 --stat max --color rgb -o trails.png
  torchframes stack darks/*.fits --stat mean -o dark.fits
  torchframes stack street.mp4 --stat median --color rgb -o background.png
  torchframes stack lights/*.fits --stat clipped-mean --align --ignore -200 -o deep.fits
  torchframes stack dump.raw --width 6400 --height 4800 --dtype int16 --stat sum -o sum.npy
  torchrun --nproc-per-node 4 -m torchframes stack movie.tif --stat std -o noise.tif"""

STATS = ("mean", "sum", "std", "min", "max", "median", "clipped-mean")
CLIPPING_FLAGS = ("sigma", "iterations", "deviation")
PREVIEW, ARRAY = ".png", ".npy"


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help=inputs.FILE_HELP)
    add("--stat", type=str.lower, choices=STATS, default="mean", help="default: mean")
    add("--align", action="store_true", help="move each frame onto the first, by whole pixels")
    add_ignore_flag(parser)
    add_run_flags(parser, ".npy, .tif, .fits, .mrc or .h5 at full precision, or a .png preview")

    add = parser.add_argument_group("--stat clipped-mean").add_argument
    add(
        "--sigma",
        type=values.positive_number,
        metavar="S",
        help="drop values more than S deviations from the median (default: 3)",
    )
    add(
        "--iterations",
        type=values.whole_number(1),
        metavar="N",
        help="the most rounds of that (default: 5)",
    )
    add(
        "--deviation",
        type=str.lower,
        choices=["mad", "std"],
        help="astropy's mad_std, or its standard deviation, which suits skewed noise (default: "
        "mad, but the step between values where that is 0, so that quantised data survive)",
    )
    inputs.add_flags(parser)


def _clipping_options(flags: Namespace) -> dict[str, Any]:
    given = {name: value for name in CLIPPING_FLAGS if (value := getattr(flags, name)) is not None}
    if given and flags.stat != "clipped-mean":
        raise ValueError(
            f"--{next(iter(given))} does not apply to --stat {flags.stat}; pass --stat clipped-mean"
        )
    return given


def _empty_pixels(flags: Namespace, result: StackResult) -> Array | None:
    """Where --ignore left no frame. None for a median or clipped mean, which is NaN there."""
    return None if flags.ignore is None or result.count is None else result.count.numpy() == 0


def _summary(files: Sequence[FrameFile], flags: Namespace, result: StackResult) -> str:
    image, is_empty = result.image.numpy(), _empty_pixels(flags, result)
    farthest = 0 if result.shifts is None else int(result.shifts.abs().max())
    used = image if is_empty is None else image[~is_empty]
    finite = used[np.isfinite(used)].astype(np.float64)
    moves = f"to the first frame, by up to {text.counted(farthest, 'pixel')}"
    rows = {
        "input": files[0].name if len(files) == 1 else text.counted(len(files), "file"),
        "frames": f"{result.frame_count:,} of {text.shape_and_dtype(files[0])}",
        "aligned": moves if flags.align else None,
        "result": f"the {flags.stat.replace('-', ' ')} of each pixel, in {image.dtype}",
        "average": text.number(finite.mean()) if finite.size else None,
        "median": text.number(np.median(finite)) if finite.size else None,
    }
    return text.table(rows | text.extremes(image, is_empty))


def run(flags: Namespace) -> None:
    clipping = _clipping_options(flags)
    extension = output_extension(flags.output, IMAGE_EXTENSIONS)
    files = inputs.open_each(flags.files, flags)
    is_color = all(file.is_color for file in files)
    with running(flags, files) as (rank, output, options):
        like = None if extension == PREVIEW else files[0]
        new_writer = functools.partial(FrameWriter, like=like, is_image=True, is_color=is_color)
        if output:
            new_writer(output)  # so that a format that cannot serve fails before the work
        result = stack(
            files, flags.stat, align=flags.align, ignore=flags.ignore, **clipping, **options
        )
        if rank > 0:
            return
        if output is None:
            print_report(_summary(files, flags, result))
            return
        image = result.image.numpy()
        if extension == PREVIEW:
            is_empty = _empty_pixels(flags, result)
            image = preview(image if is_empty is None else np.where(is_empty, np.nan, image))
        elif flags.stat == "sum" and extension != ARRAY:
            image = viewable(image, is_color)
        header = with_history(result.header, flags, {"NCOMBINE": result.frame_count})
        writer = new_writer(output, header=header)
        writer.add(image[None])
        writer.finish()
