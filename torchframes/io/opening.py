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
from .memory import MemoryFile, Source, can_seek, is_data, read_whole
from .pipe import name_of
from .reader import Reader

# Each format has a module of its name, with a class `READER`. Other extensions are tried as video.
EXTENSIONS = {
    "raw": (".raw", ".yuv", ".bin", ".gray", ".nv12", ".yuyv"),
    "npy": (".npy",),
    "tiff": (".tif", ".tiff", ".btf", ".tf8", ".lsm", ".stk", ".dng"),
    "fits": (".fits", ".fit", ".fts", ".fz", ".fits.gz", ".fit.gz", ".fts.gz"),
    "mrc": (".mrc", ".mrcs", ".map", ".st", ".ali", ".rec", ".mrc.gz", ".map.gz"),
    "hdf5": (".h5", ".hdf5", ".hdf", ".he5", ".nxs", ".nc", ".nc4"),
    "zarr": (".zarr",),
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
ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")


def is_zarr(folder: Path) -> bool:
    return folder.suffix.lower() == ".zarr" or any((folder / name).exists() for name in ZARR_MARKS)


def format_by_name(path: Path) -> str | None:
    name = path.name.lower()
    return next((found for found, ends in EXTENSIONS.items() if name.endswith(ends)), None)


def _format_by_content(source: Source) -> str:
    with source.open("rb") as file:
        head = file.read(16)
    is_movie = source.name.lower().endswith((".mjpg", ".mjpeg"))  # which start as an image does
    found = (name for name, starts in SIGNATURES.items() if head.startswith(starts))
    return "video" if is_movie else next(found, "video")


def _find_format(path: Path, asked: str | None, has_shape: bool) -> str:
    if re.match(r"\w\w+:/", str(path)) and not path.exists():
        raise FileNotFoundError(errno.ENOENT, "No such file, and URLs are not opened", str(path))
    if not path.exists() and glob.escape(str(path)) != str(path):
        return "folder"
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        return "zarr" if asked == "zarr" or is_zarr(path) else "folder"
    if not stat.S_ISREG(status.st_mode):
        return "pipe"
    if status.st_size == 0:
        raise FileError(str(path), "the file is empty")
    return asked or ("raw" if has_shape else format_by_name(path) or _format_by_content(path))


def _load_video(given: Any, asked: str | None, has_shape: bool) -> MemoryFile:
    """From bytes, or from a file object that is not meant as raw frames."""
    is_file = hasattr(given, "readinto")
    name = name_of(given) if is_file else "the data"
    with blaming(name, "a video"):
        if is_file and not can_seek(given):
            raise FileError(
                name, "it cannot seek; for raw frames pass their shape, and for a video its bytes"
            )
        file = MemoryFile(name, read_whole(given) if is_file else bytes(given))
    if not file.data:
        raise FileError(name, "the file is empty")
    is_gif = file.data.startswith(b"GIF8")  # which FFmpeg would read, but as other frames
    found = asked or ("raw" if has_shape else "image" if is_gif else _format_by_content(file))
    if found != "video":
        advice = "wrap it in io.BytesIO" if found == "raw" else "pass a path"
        raise FileError(
            name, f"only video is read from memory, but its format is {found}; {advice}"
        )
    return file


def reader_class(format: str) -> Any:
    return importlib.import_module(f".{format}", __package__).READER


def open_reader(
    path: Any, format: str | None, max_frame_bytes: int, skips_damage: bool = False, **options: Any
) -> Reader:
    is_file, has_shape = hasattr(path, "readinto"), "shape" in options
    if is_data(path) or (is_file and not has_shape and format != "raw"):
        path = _load_video(path, format, has_shape)
        name, found = path.name, "video"
    elif is_file or (isinstance(path, str) and path == "-"):
        name, found = name_of(path), "pipe"
    elif isinstance(path, (str, bytes, os.PathLike)):
        if not os.fspath(path):
            raise FileNotFoundError(errno.ENOENT, "The path is empty", "")
        path = Path(os.fsdecode(path))
        name, found = str(path), _find_format(path, format, has_shape)
    else:
        raise TypeError(f"path must be a path, bytes or a binary file, got {type(path).__name__}")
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
        opened.settle_damage(skips_damage)
    return opened
