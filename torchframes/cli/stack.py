"""`torchframes stack`: one statistic of each pixel, over all the frames of some files."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

import numpy as np

from ..io.errors import FileError
from ..io.writers.images import IMAGE_FORMATS, viewable
from ..workflows.frame_file import FrameFile
from . import inputs, stacking, text, values
from .job import add_flags as add_job_flags
from .job import output_extension, running
from .messages import print_report
from .stacking import Stacked

SUMMARY = "combine all frames into one image"
USAGE = "FILE... [--stat STAT] [--align] [--ignore VALUE] [-o OUT]"
EXAMPLES = """\
  torchframes stack night.mp4 --stat max --color rgb -o trails.png
  torchframes stack darks/*.fits --stat mean -o dark.fits
  torchframes stack street.mp4 --stat median --color rgb -o background.png
  torchframes stack lights/*.fits --stat clipped-mean --align --ignore -200 -o deep.fits
  torchframes stack dump.raw --width 6400 --height 4800 --dtype int16 --stat sum -o sum.npy
  torchrun --nproc-per-node 4 -m torchframes stack movie.tif --stat std -o noise.tif"""

# Each gives None for no frames.
STATS = {
    **dict.fromkeys(("mean", "sum", "std", "min", "max"), stacking.accumulated),
    **dict.fromkeys(("median", "clipped-mean"), stacking.in_strips),
}
PREVIEW, ARRAY = ".png", ".npy"


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help=inputs.FILE_HELP)
    add("--stat", type=str.lower, choices=list(STATS), default="mean", help="default: mean")
    add("--align", action="store_true", help="move each frame onto the first, by whole pixels")
    add(
        "--ignore",
        type=values.pixel_value,
        metavar="VALUE",
        help="leave out pixels of this value, such as 0, -200 or nan",
    )
    add_job_flags(parser, ".npy, .tif or .fits at full precision, or a scaled .png preview")

    add = parser.add_argument_group("--stat clipped-mean").add_argument
    add(
        "--sigma",
        type=values.positive_number,
        metavar="S",
        help=f"drop values more than S deviations from the median (default: {stacking.SIGMA:g})",
    )
    add(
        "--iterations",
        type=values.whole_number(1),
        metavar="N",
        help=f"the most rounds of that (default: {stacking.ITERATIONS})",
    )
    add(
        "--deviation",
        type=str.lower,
        choices=["mad", "std"],
        help="astropy's mad_std, or its standard deviation, which suits skewed noise (default: "
        "mad, but the step between values where that is 0, so that quantised data survive)",
    )
    inputs.add_flags(parser)


def _check_flags(flags: Namespace) -> None:
    for name in "sigma", "iterations", "deviation":
        if getattr(flags, name) is not None and flags.stat != "clipped-mean":
            raise ValueError(
                f"--{name} does not apply to --stat {flags.stat}; pass --stat clipped-mean"
            )


def _check_alike(files: Sequence[FrameFile]) -> None:
    for frames in files:
        if (frames.shape, frames.dtype) != (files[0].shape, files[0].dtype):
            raise FileError(
                frames.name,
                f"its frames are {text.frame_kind(frames)}, but those of {files[0].name} are "
                f"{text.frame_kind(files[0])}; a stack needs one size and type",
            )


def _summary(files: Sequence[FrameFile], flags: Namespace, result: Stacked) -> str:
    image, is_empty = result.image, result.is_empty
    used = image if is_empty is None else image[~is_empty]
    finite = used[np.isfinite(used)].astype(np.float64)
    moves = f"to the first frame, by up to {text.counted(result.farthest, 'pixel')}"
    rows = {
        "input": files[0].name if len(files) == 1 else text.counted(len(files), "file"),
        "frames": f"{result.frames:,} of {text.frame_kind(files[0])}",
        "aligned": moves if flags.align else None,
        "result": f"the {flags.stat.replace('-', ' ')} of each pixel, in {image.dtype}",
        "average": text.number(finite.mean()) if finite.size else None,
        "median": text.number(np.median(finite)) if finite.size else None,
    }
    return text.table(rows | text.extremes(image, is_empty))


def run(flags: Namespace) -> None:
    _check_flags(flags)
    extension = output_extension(flags.output, IMAGE_FORMATS)
    if extension is not None:
        IMAGE_FORMATS[extension].check(flags.output)
    files = [inputs.open_for_ops(name, flags) for name in flags.files]
    _check_alike(files)
    work = STATS[flags.stat]
    with running(flags, files, work is stacking.in_strips and not flags.align) as job:
        result = work(job, files, flags)
        if job.ranks.rank > 0:
            return
        if result is None:
            raise inputs.no_frames(files[0], flags)
        if job.output is None or extension is None:
            print_report(_summary(files, flags, result))
            return
        image, is_color = result.image, all(frames._reader.is_color for frames in files)
        if extension == PREVIEW and result.is_empty is not None:
            image = np.where(result.is_empty, np.nan, image)
        if flags.stat == "sum" and extension not in (PREVIEW, ARRAY):
            image = viewable(image, is_color)
        IMAGE_FORMATS[extension].write(job.output, image, is_color)
