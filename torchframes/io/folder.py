"""A folder or a glob of images, one frame to a file, in natural order."""

import collections
import errno
import glob
import re
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .errors import FileError, blaming
from .opening import format_by_name, open_reader
from .reader import Array, Frame, Reader

FORMATS = ("image", "tiff", "fits", "mrc", "hdf5", "npy")
MOST_DECODERS = 8


def natural_key(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", str(path).casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], str(path)


def _matches(pattern: Path) -> list[Path]:
    """The folders that exist are taken as they are spelled, brackets and all."""
    root = next(folder for folder in pattern.parents if folder.is_dir())
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    return [root / name for name in found]


def _is_image(path: Path) -> bool:
    return not path.name.startswith(".") and format_by_name(path) in FORMATS and not path.is_dir()


class FolderReader(Reader):
    format, kind = "folder", "a folder of images"
    keeps_header = False  # each file is opened as it is read

    def __init__(self, path: Path, max_frame_bytes: int, **options: Any) -> None:
        super().__init__(path, max_frame_bytes)
        self._options = options
        is_folder = path.is_dir()
        found = list(path.iterdir()) if is_folder else _matches(path)
        if not found and not is_folder:
            raise FileNotFoundError(errno.ENOENT, "No file matches", str(path))
        images = list(filter(_is_image, found))
        if not images:
            raise self.error(
                "it has no images, such as .png, .jpg, .tif, .fits or .npy files; "
                "name videos and raw files one by one"
            )
        chosen = sorted(images, key=natural_key)
        self.paths, self.count = [file.absolute() for file in chosen], len(chosen)
        self.details = {"first": chosen[0].name, "last": chosen[-1].name}
        if len(found) > len(chosen):
            self.details["files passed over"] = str(len(found) - len(chosen))
        first = self._open(self.paths[0])
        self.pixel_format, self.is_color = first.pixel_format, first.is_color
        self.may_be_channels_last = first.may_be_channels_last
        self.describe(first.shape, first.dtype)

    def _misfit(self, path: Path, cause: str) -> FileError:
        """The example matches the middle file, which is likely to be of the commonest kind."""
        middle = self.paths[len(self.paths) // 2]
        start = re.split(r"[\d. ]", middle.name)[0]
        digit = "[0-9]" if middle.name[len(start) :][:1].isdigit() else ""
        example = middle.with_name(f"{glob.escape(start)}{digit}*{middle.suffix}")
        return FileError(str(path), f"{cause}; to leave a file out, use a glob like '{example}'")

    def _open(self, path: Path) -> Reader:
        try:
            reader = open_reader(path, None, self.max_frame_bytes, **self._options)
        except FileError as error:
            raise self._misfit(path, error.args[1]) from error
        if reader.count != 1:
            raise self._misfit(
                path, f"it holds {reader.count} frames, but a folder's files must hold one"
            )
        return reader

    def _load(self, path: Path) -> Array:
        reader = self._open(path)
        if (reader.shape, reader.dtype) != (self.shape, self.dtype):
            raise self._misfit(
                path,
                f"it is {reader.dtype} of the shape {reader.shape}, but {self.paths[0].name} is "
                f"{self.dtype} of the shape {self.shape}",
            )
        with blaming(reader.name, reader.kind):
            (pixels,) = (np.array(frame.pixels) for frame in reader.read(0, 1, 1))
        return pixels

    def read_at(self, numbers: Sequence[int]) -> Generator[Frame, None, None]:
        paths = [self.paths[number] for number in numbers]
        threads = min(MOST_DECODERS, torch.get_num_threads())
        # Pillow decodes without the GIL. The other libraries mostly hold it.
        if threads == 1 or any(format_by_name(path) != "image" for path in paths):
            yield from (Frame(self._load(path)) for path in paths)
            return
        loading: collections.deque[Future[Array]] = collections.deque()
        with ThreadPoolExecutor(threads, "torchframes-reader") as pool:
            for path in paths:
                loading.append(pool.submit(self._load, path))
                if len(loading) > threads:
                    yield Frame(loading.popleft().result())
            while loading:
                yield Frame(loading.popleft().result())


READER = FolderReader
