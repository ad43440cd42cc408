"""Checks that what an HDF5 data set is made from is there. HDF5 gives zeros for what is not."""

import contextlib
import importlib
import os
from pathlib import Path
from typing import Any

from .errors import blaming, require
from .pieces import check_piece
from .reader import Reader

MOST_NESTED = 16


def load_filters(reader: Reader, data: Any) -> None:
    h5z = require("h5py", reader.name).h5z
    creation = data.id.get_create_plist()
    for code, _, _, name in map(creation.get_filter, range(creation.get_nfilters())):
        if not h5z.filter_avail(code):
            with contextlib.suppress(ImportError):
                importlib.import_module("hdf5plugin")  # which registers its filters
        if not h5z.filter_avail(code):
            raise reader.error(
                f"{data.name} needs the HDF5 filter {code} {name.decode(errors='replace')[:40]} "
                "that is not installed; the common ones come with: pip install hdf5plugin"
            )


def _find(reader: Reader, data: Any, name: str, places: list[Path]) -> Path:
    found = next((place.absolute() for place in places if place.is_file()), None)
    if found is None:
        raise reader.error(f"{data.name} takes its pixels from the file {name}, which is missing")
    if found not in reader.paths:
        reader.paths.append(found)
    return found


def _check_raw_files(reader: Reader, data: Any, folder: Path) -> None:
    left = data.size * data.id.get_type().get_size()
    for name, offset, size in data.external:
        if (taken := min(size, left)) > 0:
            path = _find(reader, data, name, [folder / name])
            reader.check_holds(offset + taken, path.stat().st_size, f"its source {name}")
            left -= taken


def raw_folder(data: Any) -> Path:
    """Where external raw files are: beside the HDF5 file, or else in the working folder."""
    beside, first = Path(data.file.filename).absolute().parent, data.external[0][0]
    return beside if (beside / first).exists() else Path.cwd()


def _virtual_places(holder: Path, name: str) -> list[Path]:
    """Where HDF5 looks for a source, in its order."""
    if name == ".":
        return [holder]
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(holder.parent))
    folders = [Path(prefix) for prefix in prefixes.split(os.pathsep) if prefix]
    folders += [holder.parent, Path(), holder.resolve().parent]
    if Path(name).is_absolute():
        return [Path(name), *(folder / Path(name).name for folder in folders)]
    return [folder / name for folder in folders]


def _covers(h5s: Any, source: Any, wanted: Any, filled: Any) -> bool:
    """Whether a source has the part `wanted`, which becomes the part `filled` of the whole."""
    if wanted.get_select_type() == h5s.SEL_ALL:
        return bool(source.size >= filled.get_select_npoints())
    if wanted.is_regular_hyperslab() and h5s.UNLIMITED in sum(wanted.get_regular_hyperslab(), ()):
        return True  # the whole is as long as its sources
    last = wanted.get_select_bounds()[1]
    return all(at < size for at, size in zip(last, source.shape, strict=False))


def _check_virtual(reader: Reader, data: Any, nesting: int) -> tuple[int, ...]:
    if nesting > MOST_NESTED:
        raise reader.error(f"damaged: the virtual data set {data.name} is its own source")
    h5py = require("h5py", reader.name)
    chunk: tuple[int, ...] = (1,) * data.ndim
    creation = data.id.get_create_plist()
    for n in range(creation.get_virtual_count()):
        names = creation.get_virtual_filename(n), creation.get_virtual_dsetname(n)
        is_pattern = any("%b" in name.replace("%%", "") for name in names)
        name, inner = (name.replace("%%", "%") for name in names)
        if is_pattern:  # the whole ends at the first source that is missing
            name, inner = name.replace("%b", "0"), inner.replace("%b", "0")
        path = _find(reader, data, name, _virtual_places(Path(data.file.filename), name))
        with (
            blaming(f"{reader.name}: its source {name}", reader.kind),
            h5py.File(path, "r") as file,
        ):
            source = file.get(inner)
            if not isinstance(source, h5py.Dataset):
                raise reader.error(f"{data.name} needs {inner} in {name}, which is missing")
            parts = creation.get_virtual_srcspace(n), creation.get_virtual_vspace(n)
            if not is_pattern and not _covers(h5py.h5s, source, *parts):
                raise reader.error(f"{data.name} needs more of {inner} than {name} holds")
            found = check_sources(reader, source, nesting + 1)
            chunk = tuple(map(max, chunk, found)) if len(found) == len(chunk) else chunk
    return chunk


def check_sources(reader: Reader, data: Any, nesting: int = 0) -> tuple[int, ...]:
    """Adds the files to `reader.paths`, and gives the shape that is decoded at once."""
    holder = data.file.filename
    _find(reader, data, holder, [Path(holder)])
    load_filters(reader, data)
    if data.is_virtual:
        return _check_virtual(reader, data, nesting)
    if data.external:
        _check_raw_files(reader, data, Path.cwd() if nesting else raw_folder(data))
    elif data.size and not data.id.get_storage_size():
        raise reader.error(f"{data.name} has the shape {data.shape}, but was never written")
    if data.chunks:
        check_piece(reader, data.chunks, data.dtype.itemsize)
    return tuple(data.chunks or (1,) * data.ndim)
