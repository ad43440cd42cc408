"""Which files of a folder or a glob make a recording, and in which order."""

import errno
import glob
import os
from pathlib import Path

from .errors import FileError
from .opening import format_by_name


def find_files(path: Path, format: str | None) -> tuple[list[Path], int]:
    """The files in natural order, and how many others are passed over."""
    # The folders that exist are taken as they are spelled, brackets and all.
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    pattern, is_glob = str(path.relative_to(root)), root != path
    found = glob.glob(pattern, root_dir=root, recursive=True) if is_glob else os.listdir(root)
    if is_glob and not found:
        raise FileNotFoundError(errno.ENOENT, "No file matches", str(path))
    import natsort  # here, since it would add a tenth to the time of importing the library

    names = natsort.natsorted(sorted(found), alg=natsort.ns.PATH | natsort.ns.IGNORECASE)
    kinds = {file: format_by_name(file) for file in map(root.joinpath, names)}
    files = [f for f in kinds if f.name[0] != "." and (kinds[f] == "zarr" or not f.is_dir())]
    # A video or a dump among images is seldom a part of them.
    stacks = [] if format else [f for f in files if kinds[f] not in (None, "video", "raw")]
    chosen = stacks or [f for f in files if kinds[f] == (format or "video")]
    if is_glob and not chosen:
        chosen = files
    if not chosen:
        what = f"{format} files" if format else "images or videos, such as .png, .tif or .mp4 files"
        raise FileError(str(path), f"it has no {what}; a glob picks files of any name")
    return chosen, len(found) - len(chosen)
