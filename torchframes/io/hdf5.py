"""HDF5 files, and formats built on them such as NeXus."""

import math
import os
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

from .axes import Axes, Axis, Selection
from .datasets import Dataset, Entry, choose, listing
from .errors import require
from .flat import FlatArray
from .hdf5_sources import check_sources, load_filters, raw_folder
from .pieces import frames_from_chunks
from .reader import Array, Frame, Reader


def _has_frames(h5py: Any, item: Any) -> bool:
    return isinstance(item, h5py.Dataset) and item.ndim > 1 and item.dtype.kind in "biufc"


def _entries(h5py: Any, root: Any, root_path: str = "") -> Iterator[Entry]:
    """Each array once, however many links lead to it. `visit` would not follow external ones."""
    seen, groups = {root.id}, deque([(root_path.rstrip("/"), root)])
    while groups:
        prefix, group = groups.popleft()
        for name in group:
            path, link = f"{prefix}/{name}", group.get(name, getlink=True)
            item = group[name] if isinstance(link, h5py.HardLink) else _follow(group, name)
            if item is None and isinstance(link, h5py.ExternalLink):
                yield Entry(path, f"a broken link to {link.filename}")
            if item is None or item.id in seen:
                continue
            if isinstance(item, h5py.Group):
                seen.add(item.id)
                groups.append((path, item))
            elif _has_frames(h5py, item):
                seen.add(item.id)
                is_aside = name.lower() in ("thumbnail", "preview", "palette") or not item.size
                yield Entry(path, f"{item.shape} {item.dtype.name}", (), not is_aside)


def _follow(group: Any, name: str) -> Any:
    try:
        return group.get(name)
    except RuntimeError:  # links that lead in a circle
        return None


class Hdf5Reader(Reader):
    format, kind = "hdf5", "an HDF5 file"

    def __init__(
        self,
        path: Path,
        max_frame_bytes: int,
        *,
        dataset: Dataset = None,
        axis: Axis | None = None,
        select: Selection = None,
        layout: str | None = None,
    ) -> None:
        super().__init__(path, max_frame_bytes)
        h5py = require("h5py", self.name)
        with h5py.File(self.path, "r") as file:
            self._inner = self._choose(h5py, file, dataset)
            data = file[self._inner]
            self._axes = Axes(self.name, data.shape, "", axis, select, layout)
            self.describe_axes(self._axes, data.dtype)
            self._chunk = check_sources(self, data)
            self._raw_folder = raw_folder(data) if data.external else None
            self._stored = self._flat(h5py, data)
            self._take_notes(data)

    def _choose(self, h5py: Any, file: Any, dataset: Dataset) -> str:
        path = "/" if dataset is None else str(dataset)
        item = _follow(file, path)
        if isinstance(item, h5py.Group):
            entries = list(_entries(h5py, item, path))
            path = str(entries[choose(self, entries, None)].key)
            item = _follow(file, path)
        if _has_frames(h5py, item):
            return path
        link = file.get(path, getlink=True) if item is None else None
        if isinstance(link, h5py.ExternalLink):
            raise self.error(
                f"{path} is a link to {link.path} in {link.filename}, which is missing or damaged"
            )
        known = listing(list(_entries(h5py, file))) or "it has none"
        raise self.error(f"dataset must be one of its images ({known}), got {dataset!r}")

    def _flat(self, h5py: Any, data: Any) -> FlatArray | None:
        offset = None if data.external or data.is_virtual or data.chunks else data.id.get_offset()
        if offset is None:
            return None
        holder, stored_type = Path(data.file.filename).absolute(), data.id.get_type()
        self.check_holds(offset + data.size * stored_type.get_size(), holder.stat().st_size)
        # HDF5 has numbers of any width, which it converts as it reads them.
        is_plain = stored_type == h5py.h5t.py_create(data.dtype, logical=True)
        return FlatArray(holder, offset, data.shape, data.dtype) if is_plain else None

    def _take_notes(self, data: Any) -> None:
        self.details["dataset"] = self._inner
        if data.compression:
            self.details["compression"] = str(data.compression)
        if data.chunks:
            self.details["chunks"] = str(data.chunks)
            sizes = zip(data.shape, data.chunks, strict=True)
            count = math.prod(-(-size // step) for size, step in sizes)
            if (unwritten := count - data.id.get_num_chunks()) > 0:
                self.details["unwritten"] = f"{unwritten} of {count} chunks, as {data.fillvalue}"

    def mapped(self) -> Array | None:
        return None if self._stored is None else self._stored.mapped(self._axes)

    def _open_data(self, h5py: Any, file: Any) -> Any:
        if self._raw_folder is None:
            return file[self._inner]
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        access.set_efile_prefix(os.fsencode(self._raw_folder))
        return h5py.Dataset(h5py.h5d.open(file.id, self._inner.encode(), access))

    def read_at(self, numbers: Sequence[int]) -> Generator[Frame, None, None]:
        if self._stored is not None:
            yield from self._stored.read(self._axes, numbers)
            return
        h5py = require("h5py", self.name)
        with h5py.File(self.path, "r") as file:
            data = self._open_data(h5py, file)
            load_filters(self, data)  # this may be another process than the one that opened it
            yield from frames_from_chunks(
                self._axes, numbers, self._chunk, self.dtype.itemsize, data.__getitem__
            )


READER = Hdf5Reader
