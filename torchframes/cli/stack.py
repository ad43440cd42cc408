"""`torchframes stack`: one statistic of each pixel, over all the frames of some files."""

import contextlib
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from ..accumulator.frame_accumulator import FrameAccumulator
from ..io.errors import FileError
from ..io.frame_file import FrameFile
from ..io.reader import Array
from ..io.writing_images import IMAGE_FORMATS
from . import inputs, text
from .job import Job, output_extension, running
from .job import add_flags as add_job_flags
from .messages import naming

SUMMARY = "combine all frames into one image"
USAGE = "FILE... [--stat STAT] [-o OUT]"
EXAMPLES = """\
  torchframes stack night.mp4 --stat max --color rgb -o trails.png
  torchframes stack darks/*.fits --stat mean -o dark.fits
  torchframes stack dump.raw --width 6400 --height 4800 --dtype int16 --stat sum -o sum.npy
  torchrun --nproc-per-node 4 -m torchframes stack movie.tif --stat std -o noise.tif"""


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help=inputs.FILE_HELP)
    parser.add_argument(
        "--stat", type=str.lower, choices=list(STATS), default="mean", help="default: mean"
    )
    add_job_flags(parser, ".npy, .tif or .fits at full precision, or a scaled .png preview")
    inputs.add_flags(parser)


def _own_parts(job: Job, files: Sequence[FrameFile]) -> Sequence[FrameFile]:
    """Many short files, such as single images, are shared out whole."""
    if all((frames._estimate or len(files)) < len(files) for frames in files):
        return job.ranks.share(files)
    return [job.ranks.share(frames) for frames in files]


def _accumulated(job: Job, files: Sequence[FrameFile], stat: str) -> tuple[Tensor | None, int]:
    accumulator, parts = FrameAccumulator(stat, job.ranks.device), _own_parts(job, files)
    with job.progress(parts) as bar:
        for part in parts:
            with naming(part.name), contextlib.closing(job.chunks(part, by_frame=False)) as stacks:
                for stack in stacks:
                    accumulator.extend(stack)
                    bar.update(len(stack))
                    del stack  # so that the next takes its memory
    accumulator = job.ranks.merge(accumulator)
    count = int(accumulator.count)
    return getattr(accumulator, stat)() if count else None, count


# Each gives the image, or None for no frames, and the number of frames.
STATS: dict[str, Callable[[Job, Sequence[FrameFile], str], tuple[Tensor | None, int]]] = (
    dict.fromkeys(("mean", "sum", "std", "min", "max"), _accumulated)
)


def _check_alike(files: Sequence[FrameFile]) -> None:
    for frames in files:
        if (frames.shape, frames.dtype) != (files[0].shape, files[0].dtype):
            raise FileError(
                frames.name,
                f"its frames are {text.frame_kind(frames)}, but those of {files[0].name} are "
                f"{text.frame_kind(files[0])}; a stack needs one size and type",
            )


def _summary(files: Sequence[FrameFile], count: int, stat: str, image: Array) -> str:
    finite = image[np.isfinite(image)].astype(np.float64)
    rows = {
        "input": files[0].name if len(files) == 1 else text.counted(len(files), "file"),
        "frames": f"{count:,} of {text.frame_kind(files[0])}",
        "result": f"the {stat} of each pixel, in {image.dtype}",
        "average": text.number(finite.mean()) if finite.size else None,
        "median": text.number(np.median(finite)) if finite.size else None,
    }
    return text.table(rows | text.extremes(image))


def run(flags: Namespace) -> str | None:
    extension = output_extension(flags.output, IMAGE_FORMATS)
    if extension is not None:
        IMAGE_FORMATS[extension].check(flags.output)
    files = [inputs.open_for_ops(name, flags) for name in flags.files]
    _check_alike(files)
    with running(flags, files) as job:
        result, count = STATS[flags.stat](job, files, flags.stat)
        if job.ranks.rank > 0:
            return None
        if result is None:
            raise inputs.no_frames(files[0], flags)
        image = result.cpu().numpy()
        if job.output is None or extension is None:
            return _summary(files, count, flags.stat, image)
        IMAGE_FORMATS[extension].write(job.output, image)
    return None
