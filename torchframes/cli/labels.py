"""Reads and checks the label image of `regions`."""

import re
from typing import NamedTuple

import numpy as np

from .. import FrameFile, open_frames
from ..io import FileError
from . import text
from .messages import naming
from .text import Array

SAVE = "save the labels as one grey or palette PNG, TIFF or .npy image"


class Regions(NamedTuple):
    """The regions in the order of their labels, which may have gaps."""

    file: FrameFile
    labels: list[int]
    areas: Array  # in pixels
    indices: Array  # for each pixel its region's index in that order, or -1 in the background


def _open(name: str, frames: FrameFile) -> FrameFile:
    try:
        file = open_frames(name, palette="indices")
    except FileError as error:  # Its advice would name flags, but they apply only to the frames.
        cause = re.split(r"; |, so pass", error.args[1])[0]
        raise FileError(error.args[0], f"it cannot be read as labels: {cause}; {SAVE}") from error
    size, held = frames.shape[-2:], (len(file), *file.shape)
    if file.is_color:
        raise FileError(
            file.name, f"it is a colour picture, but each pixel of labels is one number; {SAVE}"
        )
    if name.lower().endswith((".jpg", ".jpeg")):
        raise FileError(file.name, f"JPEG changes values, which invents labels; {SAVE}")
    if held[-2:] != size or max(held[:-2]) > 1:
        raise FileError(
            file.name,
            f"it holds {text.counted(held[0], 'image')} of {text.size(file.shape)}, but the labels "
            f"must be one image of {text.size(size)}, the rows and columns of {frames.name}",
        )
    return file


def read_regions(name: str, frames: FrameFile) -> Regions:
    with naming(name):
        file = _open(name, frames)
        image = file[0].numpy().reshape(frames.shape[-2:])
    found, indices, areas = np.unique(image, return_inverse=True, return_counts=True)
    broken = found if found.dtype.kind == "c" else found[:0]
    if found.dtype.kind == "f":
        broken = found[~np.isfinite(found) | (found != np.rint(found))]
    if len(broken):
        raise FileError(
            file.name,
            f"labels must be whole numbers, but it holds {broken[0]!s}; round or "
            "threshold it, with 0 for the background",
        )
    first = np.count_nonzero(found <= 0)
    if first == len(found):
        raise FileError(file.name, "it has no regions: labels start at 1, and 0 is the background")
    indices = np.maximum(indices - first, -1).astype(np.int32).reshape(image.shape)
    return Regions(file, [int(label) for label in found[first:]], areas[first:], indices)
