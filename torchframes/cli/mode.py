"""`torchframes mode`: the commonest value around each pixel of each frame."""

import contextlib
from argparse import ArgumentParser, Namespace
from collections.abc import Generator, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..io.errors import FileError
from ..io.writers.frames import FRAME_FORMATS
from ..ops.mode.mode_filter import MAX_RADIUS, label_bits, mode_filter
from ..ops.mode.packed_colors import PackedColors
from ..workflows.fill_values import comparable
from ..workflows.frame_file import FrameFile
from . import inputs, text, values
from .job import Job, output_extension, running
from .job import add_flags as add_job_flags
from .messages import print_report
from .ranks import Parcel

SUMMARY = "replace each pixel by the commonest value around it"
USAGE = "FILE --radius R [-o OUT]"
EXAMPLES = """\
  torchframes mode labels.png --radius 2 -o smooth.png
  torchframes mode masks.tif --radius 5 --ignore 255 -o smooth.tif
  torchframes mode clip.mp4 --radius 3 --bitshift 4 -o poster.npy"""

COMPARED_PIXELS = 2**22  # at a time, since counting them may take 8 bytes each


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help=inputs.FILE_HELP)
    add(
        "--radius",
        type=values.whole_number(0, MAX_RADIUS),
        required=True,
        metavar="R",
        help=f"the window is 2R+1 pixels wide; up to {MAX_RADIUS}",
    )
    add(
        "--bitshift",
        type=values.whole_number(0, 63),
        default=0,
        metavar="N",
        help="drop the N lowest bits before the vote (default: 0)",
    )
    add(
        "--min-count",
        type=values.whole_number(1),
        default=1,
        metavar="N",
        help="a pixel stays unless the winner has N votes (default: 1; Pillow uses 3)",
    )
    add(
        "--ignore",
        type=values.whole_number(-(2**63), 2**63 - 1),
        metavar="VALUE",
        help="pixels of this value, in every channel of a colour, do not vote, and stay",
    )
    add_job_flags(parser, ".npy, .tif, .fits or, for one frame, .png, with the exact values")
    inputs.add_flags(parser)


def _check(frames: FrameFile, flags: Namespace) -> None:
    kind = str(frames.dtype).removeprefix("torch.")
    if frames.dtype.is_floating_point:
        raise FileError(
            frames.name,
            f"its frames are {kind}, but the mode filter counts equal values and needs integers; "
            "round them and save them as integers first",
        )
    bits = label_bits(frames.dtype)
    if flags.bitshift >= bits:
        raise FileError(
            frames.name,
            f"--bitshift must be from 0 to {bits - 1} for its {kind} frames, got {flags.bitshift}",
        )


def _changes(before: Tensor, after: Tensor) -> Tensor:
    """The pixels that differ, and all the frames."""
    step = max(1, COMPARED_PIXELS // before[0].numel())
    pairs = zip(*(comparable(frames).split(step) for frames in (before, after)), strict=True)
    changed = torch.stack([torch.count_nonzero(old != new) for old, new in pairs]).sum()
    return torch.stack([changed, torch.full_like(changed, len(before))])


def _filtered(job: Job, part: FrameFile, flags: Namespace) -> Generator[Parcel, None, None]:
    """This rank's filtered stacks, or for a summary only their `_changes`."""
    colors, bitshift, ignore = None, flags.bitshift, flags.ignore
    if part._reader.is_color:
        colors = PackedColors(part.shape[-3], part.dtype, bitshift)
        bitshift, ignore = colors.bitshift, colors.pack_gray(ignore)

    def filtered(chunk: Tensor) -> Tensor:
        labels = colors.pack(chunk) if colors else chunk
        modes = mode_filter(labels, flags.radius, bitshift, flags.min_count, ignore, narrow=True)
        if flags.output is None:
            return _changes(labels, modes)
        return colors.unpack(modes) if colors else modes

    def results(chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        for chunk in chunks:
            made = [filtered(chunk)]
            bar.update(len(chunk))
            del chunk  # so that the next takes its memory
            yield made.pop()

    chunks = job.chunks(part, by_frame=True)
    with job.progress([part]) as bar, contextlib.closing(chunks):
        for result in job.downloaded(results(chunks)):
            yield (result,)


def _summary(frames: FrameFile, flags: Namespace, changed: int, count: int) -> str:
    side, pixels = 2 * flags.radius + 1, count * int(np.prod(frames.shape))
    pixels //= frames.shape[-3] if frames._reader.is_color else 1
    rows = {
        "input": frames.name,
        "frames": f"{count:,} of {text.frame_kind(frames)}",
        "window": f"{side}x{side} pixels",
        "changed": f"{changed:,} of {text.counted(pixels, 'pixel')} ({changed / pixels:.2%})",
    }
    return f"{text.table(rows)}\n\nPass -o OUT to save the filtered frames."


def run(flags: Namespace) -> None:
    extension = output_extension(flags.output, FRAME_FORMATS)
    frames = inputs.open_for_ops(flags.file, flags, "colors" if flags.color == "rgb" else "indices")
    _check(frames, flags)
    if extension is not None:
        count = frames._estimate if frames._reader.count else None
        FRAME_FORMATS[extension].check(flags.output, frames.shape, count)
    with running(flags, [frames]) as job:
        output, changed, count = job.output, 0, 0
        writer = FRAME_FORMATS[extension](output, frames._reader) if output and extension else None
        with contextlib.closing(_filtered(job, job.ranks.share(frames), flags)) as parcels:
            for (result,) in job.ranks.in_order(parcels, 1):
                if writer is None:
                    changed, count = changed + int(result[0]), count + int(result[1])
                else:
                    writer.add(result)
                    count += len(result)
        if job.ranks.rank > 0:
            return
        if count == 0:
            raise inputs.no_frames(frames, flags)
        if writer is None:
            print_report(_summary(frames, flags, changed, count))
        else:
            writer.finish()
