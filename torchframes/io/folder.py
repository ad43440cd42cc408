"""Several files as one recording: a list, or a folder or a glob in natural order."""

import bisect
import collections
import contextlib
import copy
import errno
import functools
import glob
import os
import re
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import natsort
import numpy as np
import torch

from .errors import FileError, blaming
from .opening import format_by_name, open_reader
from .reader import Frame, Reader

MOST_DECODERS = 8
FROM_FIRST = (
    *("shape", "dtype", "pixel_format", "color_range", "planes", "packing", "is_color"),
    *("may_be_channels_last", "header", "bit_depth", "bayer", "is_bottom_up"),
)
Load = Callable[[], Iterable[Frame]]


def _find(path: Path, format: str | None) -> tuple[list[Path], int]:
    """The files of a folder or a glob, and how many others it has."""
    # The folders that exist are taken as they are spelled, brackets and all.
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    pattern = str(path.relative_to(root))
    found = os.listdir(root) if root == path else glob.glob(pattern, root_dir=root, recursive=True)
    if not found and root != path:
        raise FileNotFoundError(errno.ENOENT, "No file matches", str(path))
    names = natsort.natsorted(sorted(found), alg=natsort.ns.PATH | natsort.ns.IGNORECASE)
    kinds = {file: format_by_name(file) for file in map(root.joinpath, names)}
    files = [f for f in kinds if f.name[0] != "." and (kinds[f] == "zarr" or not f.is_dir())]
    # A video or a dump among images is seldom a part of them.
    stacks = [] if format else [f for f in files if kinds[f] not in (None, "video", "raw")]
    chosen = stacks or [f for f in files if kinds[f] == (format or "video")]
    chosen = chosen or (files if root != path else [])
    if not chosen:
        what = f"{format} files" if format else "images or videos, such as .png, .tif or .mp4 files"
        raise FileError(str(path), f"it has no {what}; a glob picks files of any name")
    return chosen, len(found) - len(chosen)


def _decodable(reader: Reader, count: int) -> list[int]:
    """The numbers of the frames that are not damaged. The others are reported."""
    good: list[int] = []
    causes: dict[int, str] = {}
    is_alone = False  # a reader may decode ahead, so only a frame that fails alone is damaged
    while (number := len(good) + len(causes)) < count:
        numbers = range(number, number + 1 if is_alone else count)
        try:
            with blaming(reader.name, reader.kind):
                for done, _ in enumerate(reader.read_at(numbers)):
                    good.append(number + done)
            is_alone = False
        except FileError as error:
            if good[-1:] == [numbers[-1]]:  # a checksum of them all, which any may have spoilt
                raise
            if is_alone:
                causes[number] = error.args[1]
            is_alone = True
    if not good:
        raise reader.error(causes[0])
    for first, after in zip([0, *(n + 1 for n in good)], [*good, count], strict=True):
        if first < after:
            which = f"frame {first}" if after == first + 1 else f"frames {first} to {after - 1}"
            reader.leave_out(f"{which}: {causes[first]}")
    return good


def _decoded_ahead(
    loads: Iterator[tuple[Load, bool]], threads: int
) -> Generator[Frame, None, None]:
    def decode(load: Load) -> list[Frame]:
        return [Frame(np.array(frame.pixels)) for frame in load()]

    waiting: collections.deque[Load] = collections.deque()
    with ThreadPoolExecutor(threads, "torchframes-reader") as pool:
        while True:
            try:
                load, is_one_image = next(loads)
            except StopIteration:
                break
            except (FileError, OSError):  # the frames before a bad file still come
                yield from (frame for each in waiting for frame in each())
                raise
            with contextlib.suppress(RuntimeError):  # no work starts once the main thread has ended
                load = pool.submit(decode, load).result if is_one_image else load
            waiting.append(load)
            if len(waiting) > threads:
                yield from waiting.popleft()()
        yield from (frame for each in waiting for frame in each())


class FolderReader(Reader):
    """Opens only the first file when it is made, and counts each other when it is first reached."""

    format, kind = "folder", "a recording"
    keeps_header = False  # each file is opened as it is read
    _is_shown = False  # see `as_shown`

    def __init__(
        self,
        given: Path | list[Path] | Reader,
        max_frame_bytes: int,
        format: str | None,
        skips_damage: bool,
        options: dict[str, Any],
    ) -> None:
        """A reader is given so that its damaged frames are left out."""
        if isinstance(given, Path):
            files, others = _find(given, format or ("raw" if "shape" in options else None))
            name = str(given)
        elif isinstance(given, list):
            files, others, name = given, 0, f"{given[0]} and {len(given) - 1} more"
        else:
            files, others, name, self.format = [given.path], 0, given.name, given.format
        super().__init__(Path(name), max_frame_bytes)
        self.name, self.skips_damage, self._is_found = name, skips_damage, isinstance(given, Path)
        self._files, self._format, self._options = [f.absolute() for f in files], format, options
        self._given: list[Sequence[int]] = []  # for each counted file, its frames that are given
        self._starts = [0]  # the number of each counted file's first frame, and then of the next
        self._covered: set[int] = set()  # the files whose frames an earlier one gives
        self._last = (0, given) if isinstance(given, Reader) else None
        opened = filter(None, map(self._open_unless_damaged, range(len(files))))
        if (first := next(opened, None)) is None:
            raise self.error(f"all its files are damaged, such as {self.damage[0]}")
        self._describe_as(first)
        self.paths = list(dict.fromkeys([*self._files, *first.paths]))
        if hint := first.count or first.count_hint:
            self.count_hint = hint * max(1, len(files) // len(first.paths))
        self.details = {"files": str(len(files)), "first": files[0].name, "last": files[-1].name}
        if others:
            self.details["files passed over"] = str(others)
        if first is given:
            self.details, self.rate, self._stamps = first.details, first.rate, first._stamps
            self._report(first)
        elif first.format == "raw":
            self.rate = first.rate
        if len(files) == 1 and not skips_damage:
            self.count = first.count

    def _describe_as(self, first: Reader) -> None:
        self.first = first
        vars(self).update({name: getattr(first, name) for name in FROM_FIRST})

    def _misfit(self, path: Path, cause: str) -> FileError:
        """The example matches the middle file, which is likely to be of the commonest kind."""
        if not self._is_found or len(self._files) == 1:
            return FileError(str(path), cause)
        middle = self._files[len(self._files) // 2]
        start = re.split(r"[\d. ]", middle.name)[0]
        digit = "[0-9]" if middle.name[len(start) :][:1].isdigit() else ""
        example = middle.with_name(f"{glob.escape(start)}{digit}*{middle.suffix}")
        return FileError(str(path), f"{cause}; to leave a file out, use a glob like '{example}'")

    def _open(self, index: int) -> Reader:
        if (last := self._last) is not None and last[0] == index:
            with contextlib.suppress(FileError):
                last[1].check_unchanged()
                return last[1]
        path, limit = self._files[index], self.max_frame_bytes
        reader = open_reader(path, self._format, limit, self.skips_damage, self._options)
        if not reader.is_repeatable:
            raise reader.error("a pipe cannot be one of several files")
        self._last = index, reader
        return reader

    def _open_unless_damaged(self, index: int, counts: bool = False) -> Reader | None:
        path = self._files[index]
        try:
            reader = self._open(index)
            if counts:
                self._count(index, reader)
        except FileError as error:
            if not (self.skips_damage and error.is_damage) or self.format != "folder":
                raise self._misfit(path, error.args[1]) from error
            self.leave_out(f"{path.name if self._is_found else path}: {error.args[1]}")
            return None
        return reader

    def _report(self, reader: Reader) -> None:
        name = reader.path.name if self._is_found else reader.name
        for what in reader.damage:
            self.leave_out(f"part of {name}, {what}" if self.format == "folder" else what)

    @functools.cached_property
    def _index_of(self) -> dict[Path, int]:
        return {path.resolve(): index for index, path in enumerate(self._files)}

    def _count(self, index: int, reader: Reader) -> None:
        for path in {path.resolve() for path in reader.paths if path != reader.path}:
            other = self._index_of.get(path, index)
            if other < index and self._given[other] and path != reader.path.resolve():
                raise reader.error(f"it also gives the frames of {path.name}, which came before")
            self._covered |= {other} - {index}
        if self.is_bottom_up is None:
            self.is_bottom_up = reader.is_bottom_up
        with blaming(reader.name, reader.kind):
            count = reader.count or reader.find_count() or 0
            given = _decodable(reader, count) if reader.may_lose_frames() else range(count)
        if "cut" in reader.details:
            self.details.setdefault("cut", f"{reader.path.name} {reader.details['cut']}")
        self._report(reader)
        self._record(index, given)

    def _record(self, index: int, given: Sequence[int]) -> None:
        """Another thread may be recording the same."""
        self._given[index : index + 1] = [given]
        self._starts[index + 1 : index + 2] = [self._starts[index] + len(given)]

    def count_up_to(self, stop: int) -> int:
        while (index := len(self._starts) - 1) < len(self._files) and self._starts[index] < stop:
            if index in self._covered or not self._open_unless_damaged(index, counts=True):
                self._record(index, ())
        return self._starts[index]

    def find_count(self) -> int:
        return self.count_up_to(sys.maxsize)

    def _check_fit(self, reader: Reader, is_flipped: bool, as_planes: bool) -> None:
        first, bayer = self.first.path.name, reader.bayer
        if bayer and is_flipped and self.shape[-2] % 2 == 0:
            bayer = bayer[2:] + bayer[:2]
        if (reader.shape, reader.dtype) != (self.shape, self.dtype):
            cause = (
                f"it is {reader.dtype} of the shape {reader.shape}, but {first} is "
                f"{self.dtype} of the shape {self.shape}"
            )
        elif bayer and self.bayer and bayer != self.bayer:
            cause = f"its mosaic is {bayer} in the row order of {first}, whose own is {self.bayer}"
        elif as_planes and _encoding(reader) != _encoding(self):
            cause = f"its colours are not encoded as those of {first} are; preprocess it apart"
        else:
            return
        raise self._misfit(reader.path, cause)

    def _read_file(
        self, reader: Reader, numbers: Sequence[int], as_planes: bool
    ) -> Generator[Frame, None, None]:
        reader = reader.as_shown()[0] if self._is_shown else reader
        is_flipped = {reader.is_bottom_up, self.is_bottom_up} == {True, False}
        self._check_fit(reader, is_flipped, as_planes)
        read, done = reader.read_planes if as_planes else reader.read_at, 0
        if whole := reader.before_cut(numbers):
            with blaming(reader.name, reader.kind), contextlib.closing(read(whole)) as frames:
                for pixels, _ in frames:
                    yield Frame(pixels[..., ::-1, :] if is_flipped else pixels)
                    done += 1
        reader.check_uncut(numbers)
        reader.check_unchanged()
        if done < len(numbers):
            raise reader.error(f"damaged: it ends before its frame {numbers[done]}")

    def _loads(self, numbers: Sequence[int], as_planes: bool) -> Iterator[tuple[Load, bool]]:
        """What reads each file's frames, and whether that is one image."""
        at = 0
        while at < len(numbers) and numbers[at] < self.count_up_to(numbers[at] + 1):
            index = bisect.bisect_right(self._starts, numbers[at]) - 1
            start, given, reader = self._starts[index], self._given[index], self._open(index)
            if not self.skips_damage and reader.count not in (None, len(given)):
                raise reader.error("it has changed since it was counted; open the files again")
            end = bisect.bisect_left(numbers, start + len(given), at)
            own = [given[number - start] for number in numbers[at:end]]
            load = functools.partial(self._read_file, reader, own, as_planes)
            yield load, reader.format == "image" and len(own) == 1
            at = end

    def read_at(
        self, numbers: Sequence[int], as_planes: bool = False
    ) -> Generator[Frame, None, None]:
        loads, threads = (
            self._loads(numbers, as_planes),
            min(MOST_DECODERS, torch.get_num_threads()),
        )
        # Pillow decodes without the GIL. The other libraries mostly hold it.
        if threads > 1 and len(numbers) > 1 and self.first.format == "image":
            yield from _decoded_ahead(loads, threads)
        for load, _ in loads:
            yield from load()

    def read_planes(self, numbers: Sequence[int]) -> Generator[Frame, None, None]:
        return self.read_at(numbers, as_planes=True)

    def as_shown(self) -> tuple[Reader, dict[str, Any]]:
        shown, (first, tags) = copy.copy(self), self.first.as_shown()
        shown._describe_as(first)
        shown._is_shown = True
        return shown, tags


def _encoding(reader: Reader) -> object:
    return reader.planes and (reader.pixel_format, reader.planes.length, reader.planes.tags)


READER = FolderReader
