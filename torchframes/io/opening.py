"""Picks the reader for a path."""

import errno
import glob
import importlib
import inspect
import os
import re
import stat
from pathlib import Path
from typing import Any

from .errors import FileError, blaming
from .pipe import name_of
from .reader import Reader

# Each format has a module of its name, with a class `READER`. Other extensions are tried as video.
EXTENSIONS = {
    "raw": (".raw", ".yuv", ".bin", ".gray", ".nv12", ".yuyv"),
    "npy": (".npy",),
    "tiff": (".tif", ".tiff", ".btf", ".tf8", ".lsm", ".stk"),
    "fits": (".fits", ".fit", ".fts", ".fz", ".fits.gz", ".fit.gz", ".fts.gz"),
    "mrc": (".mrc", ".mrcs", ".map", ".st", ".ali", ".rec", ".mrc.gz", ".map.gz"),
    "hdf5": (".h5", ".hdf5", ".hdf", ".he5", ".nxs"),
    "image": (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".pgm", ".ppm", ".pbm", ".pnm", ".gif"),
    "video": (),
}
SIGNATURES = {
    "npy": (b"\x93NUMPY",),
    "tiff": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "fits": (b"SIMPLE  =",),
    "hdf5": (b"\x89HDF\r\n\x1a\n",),
    "image": (b"\x89PNG", b"\xff\xd8\xff"),
}


def format_by_name(path: Path) -> str | None:
    name = path.name.lower()
    return next((found for found, ends in EXTENSIONS.items() if name.endswith(ends)), None)


def _format_by_content(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(16)
    is_movie = path.suffix.lower() in (".mjpg", ".mjpeg")  # which start as an image does
    found = (name for name, starts in SIGNATURES.items() if head.startswith(starts))
    return "video" if is_movie else next(found, "video")


def _find_format(path: Path, asked: str | None, has_shape: bool) -> str:
    if re.match(r"\w\w+:/", str(path)) and not path.exists():
        raise FileNotFoundError(errno.ENOENT, "No such file, and URLs are not opened", str(path))
    if not path.exists() and glob.escape(str(path)) != str(path):
        return "folder"
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        return "folder"
    if not stat.S_ISREG(status.st_mode):
        return "pipe"
    if status.st_size == 0:
        raise FileError(str(path), "the file is empty")
    return asked or ("raw" if has_shape else format_by_name(path) or _format_by_content(path))


def reader_class(format: str) -> Any:
    return importlib.import_module(f".{format}", __package__).READER


def open_reader(path: Any, format: str | None, max_frame_bytes: int, **options: Any) -> Reader:
    if (isinstance(path, str) and path == "-") or hasattr(path, "readinto"):
        name, found = name_of(path), "pipe"
    elif isinstance(path, (str, bytes, os.PathLike)):
        if not os.fspath(path):
            raise FileNotFoundError(errno.ENOENT, "The path is empty", "")
        path = Path(os.fsdecode(path))
        name, found = str(path), _find_format(path, format, "shape" in options)
    else:
        raise TypeError(f"path must be a path or a binary file, got {type(path).__name__}")
    if found == "pipe" and format not in (None, "raw"):
        raise FileError(name, f"only raw frames are read from a pipe, but format is {format}")
    if found == "folder" and format is not None:
        raise FileError(name, "format does not apply to a folder, whose files go by extension")

    reader = reader_class(found)
    parameters = inspect.signature(reader).parameters.values()
    known = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    if found != "folder" and "palette" not in known:  # any file takes it, as a folder may mix types
        options.pop("palette", None)
    unknown = [option for option in options if option not in known]
    if unknown and found != "folder":
        raise FileError(
            name,
            f"{unknown[0]} does not apply to the format {reader.format}, which takes "
            + (", ".join(known) or "no options"),
        )
    with blaming(name, reader.kind):
        opened: Reader = reader(path, max_frame_bytes, **options)
        opened.stamp_files()
    return opened
