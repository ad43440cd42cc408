"""HDF5 files, and formats built on them such as NeXus and netCDF-4."""

import contextlib
import importlib
import math
import os
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .axes import Axes, Axis, Selection
from .cf import CfScaling
from .datasets import Dataset, Entry, choose, listing
from .errors import blaming, require
from .flat import FlatArray
from .pieces import check_piece, frames_from_chunks
from .reader import Array, Frame, Reader


def _load_h5py(name: str) -> Any:
    with contextlib.suppress(ImportError):
        importlib.import_module("hdf5plugin")  # which registers its filters
    return require("h5py", name)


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


def _attributes(item: Any) -> Iterator[tuple[str, Any]]:
    """Those that are numbers or text. References to objects would not outlive the file."""
    for name in item.attrs:
        with contextlib.suppress(OSError, TypeError, ValueError):  # a type that h5py cannot read
            value = np.array(np.asarray(item.attrs[name]).tolist()).squeeze()
            if value.dtype.kind in "biufcSU":
                yield name, (value.astype(str) if value.dtype.kind == "S" else value).tolist()


def _chunk_counts(data: Any) -> list[int]:
    return [-(-size // step) for size, step in zip(data.shape, data.chunks, strict=True)]


def _is_written(data: Any) -> bool:
    if data.chunks:
        return bool(data.id.get_num_chunks() >= math.prod(_chunk_counts(data)))
    return bool(data.is_virtual or data.id.get_storage_size())


def _supplies(h5py: Any, source: Any, part: Any) -> bool:
    """HDF5 itself notices a short source that is taken whole, and an endless part always fits."""
    is_bounded = part.get_select_type() == h5py.h5s.SEL_HYPERSLABS and not (
        part.is_regular_hyperslab() and h5py.h5s.UNLIMITED in sum(part.get_regular_hyperslab(), ())
    )
    is_short = is_bounded and np.greater_equal(part.get_select_bounds()[1], source.shape).any()
    return _is_written(source) and not is_short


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
        h5py = _load_h5py(self.name)
        with h5py.File(self.path, "r") as file:
            self.details["dataset"] = self._inner = self._choose(h5py, file, dataset)
            data = file[self._inner]
            self.header = dict([*_attributes(file), *_attributes(data)])
            names = self.header.get("DIMENSION_LABELS", ())
            names = names if len(names) == data.ndim else ()
            self._axes = Axes(self.name, data.shape, "", axis, select, layout, names=names)
            self._scaling = CfScaling(data.attrs, data.dtype)
            self.describe_axes(self._axes, self._scaling.dtype)
            self._chunk, self._raw_folder = data.chunks or (1,) * data.ndim, Path()
            self._check_sources(h5py, data)
            self._stored = self._flat(h5py, data)
            notes = {"compression": data.compression, "chunks": data.chunks}
            self.details |= {name: str(note) for name, note in notes.items() if note}
            if not _is_written(data):
                self._count_written(data)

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

    def _check_sources(self, h5py: Any, data: Any) -> None:
        """HDF5 gives zeros, and no error, for pixels that another file fails to supply."""
        holder = Path(data.file.filename).absolute()
        self.paths += [holder] * (holder not in self.paths)
        check_piece(self, data.chunks or (), data.dtype.itemsize)
        left = data.nbytes
        for name, offset, size in data.external or ():
            self._raw_folder = holder.parent if (holder.parent / name).exists() else Path.cwd()
            if left > 0:
                self.paths.append(path := self._find(name, [self._raw_folder / name]))
                self.check_holds(
                    offset + min(size, left), path.stat().st_size, f"its source {name}"
                )
            left -= size
        creation = data.id.get_create_plist()
        if not creation.all_filters_avail():
            raise self.error("it needs an HDF5 filter that is missing; try: pip install hdf5plugin")
        prefix = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(holder.parent))
        folders = [*map(Path, filter(None, prefix.split(os.pathsep))), holder.parent]
        folders += [Path(), holder.resolve().parent]  # in the order in which HDF5 looks
        for n in range(creation.get_virtual_count() if data.is_virtual else 0):
            # %b stands for numbered sources, and the whole ends at the first that is missing.
            names = creation.get_virtual_filename(n), creation.get_virtual_dsetname(n)
            name, inner = (each.replace("%b", "0").replace("%%", "%") for each in names)
            tail = Path(name).name if Path(name).is_absolute() else name
            places = [Path(folder, each) for each in (name, tail) for folder in folders]
            path = holder if name == "." else self._find(name, places)
            with blaming(f"{self.name}: its source {name}", self.kind), h5py.File(path) as file:
                source, part = file.get(inner), creation.get_virtual_srcspace(n)
                if not (isinstance(source, h5py.Dataset) and _supplies(h5py, source, part)):
                    raise self.error(f"it needs {inner} in {name}, which is missing or incomplete")
                self._check_sources(h5py, source)
                if source.chunks and source.ndim == len(self._chunk):
                    self._chunk = tuple(map(max, self._chunk, source.chunks))

    def _find(self, name: str, places: list[Path]) -> Path:
        for place in filter(Path.is_file, places):
            return place.absolute()
        raise self.error(f"it takes its pixels from the file {name}, which is missing")

    def _count_written(self, data: Any) -> None:
        """Chunks that were never written would read as the fill value, which is mostly zero."""
        if not data.id.get_storage_size():
            raise self.error(f"{data.name} has the shape {data.shape}, but was never written")
        if (time := self._axes.time) is None:
            return
        index, depth, stored = self._axes.index(0), data.chunks[time], list[Any]()
        fixed = {d: at for d, at in enumerate(index) if isinstance(at, int) and d != time}
        data.id.chunk_iter(lambda chunk: stored.append(chunk.chunk_offset))
        found = Counter(
            corner[time]
            for corner in stored
            if all(0 <= at - corner[d] < data.chunks[d] for d, at in fixed.items())
        )
        needed = math.prod(n for d, n in enumerate(_chunk_counts(data)) if d not in (time, *fixed))
        starts = range(0, self._axes.count, depth)
        end, gap = (next((n for n in starts if found[n] < k), None) for k in (needed, 1))
        if end and max(found) <= end:  # The recording stopped, perhaps inside its last chunks.
            fill, self.count = self._scaling.apply(np.full(1, data.fillvalue)), end
            last = range(end - depth + 1, end)
            for number, (pixels, _) in zip(last, self.read_at(last), strict=True):
                is_blank = (np.isnan(pixels) if np.isnan(fill) else pixels == fill).all()
                self.count = min(self.count, number) if is_blank else end
            self.details["unwritten"] = f"frames {self.count} to {self._axes.count - 1}"
        elif gap is not None and data.fillvalue == 0:
            advice = "if it is meant to be zeros, stream the h5py data set itself"
            self.mark_cut(gap, f"frame {gap} was never written; {advice}")

    def _flat(self, h5py: Any, data: Any) -> FlatArray | None:
        offset = None if data.external or data.is_virtual or data.chunks else data.id.get_offset()
        if offset is None or not self._scaling.is_plain:
            return None
        holder, stored_type = Path(data.file.filename).absolute(), data.id.get_type()
        self.check_holds(offset + data.size * stored_type.get_size(), holder.stat().st_size)
        # HDF5 has numbers of any width, which it converts as it reads them.
        is_plain = stored_type == h5py.h5t.py_create(data.dtype, logical=True)
        return FlatArray(holder, offset, data.shape, data.dtype) if is_plain else None

    def mapped(self) -> Array | None:
        return None if self._stored is None else self._stored.mapped(self._axes)

    def read_at(self, numbers: Sequence[int]) -> Generator[Frame, None, None]:
        if self._stored is not None:
            yield from self._stored.read(self._axes, numbers)
            return
        h5py = _load_h5py(self.name)  # this may be another process than the one that opened it
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        access.set_efile_prefix(os.fsencode(self._raw_folder))
        with h5py.File(self.path, "r") as file:
            data = h5py.Dataset(h5py.h5d.open(file.id, self._inner.encode(), access), readonly=True)
            size = self.dtype.itemsize
            yield from frames_from_chunks(
                self._axes, numbers, self._chunk, size, lambda at: self._scaling.apply(data[at])
            )


READER = Hdf5Reader
