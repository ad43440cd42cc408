"""Zarr arrays and OME-Zarr images in a local folder."""

import contextlib
import functools
import json
import re
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

from .axes import Axes, Axis, Selection
from .cf import CfScaling
from .datasets import Dataset, Entry, choose, listing
from .errors import require
from .pieces import check_piece, frames_from_chunks
from .reader import Frame, Reader

BATCH_BYTES = 2**24  # zarr decodes the chunks of one read on several threads


def _multiscales(group: Any) -> list[dict[str, Any]]:
    return list(group.attrs.get("ome", group.attrs).get("multiscales", []))


def _entries(root: Path, node: Any) -> Iterator[Entry]:
    """An image counts once, at full resolution, and without the labels that lie inside it."""
    if hasattr(node, "groups"):
        levels = [image["datasets"][0]["path"] for image in _multiscales(node)]
        # zarr's own listing would warn of each file that is not a part of the group.
        names = sorted(each.name for each in (root / node.path).iterdir() if each.is_dir())
        for name in levels or names:
            yield from _entries(root, node[name] if levels else node.get(name))
    elif node is not None and node.ndim > 1 and node.dtype.kind in "biufc":
        yield Entry(node.path or "/", f"{node.shape} {node.dtype.name}")


def _geometry(zarr: Any, folder: Path) -> dict[str, Any]:
    """What the OME image that has this level says of its axes."""
    for parent in folder.parents[:2]:
        images = []
        with contextlib.suppress(OSError, ValueError):  # it is not a group
            images = _multiscales(zarr.open_group(parent, mode="r"))
        for image, level in ((image, level) for image in images for level in image["datasets"]):
            if parent / level["path"] == folder:
                axes = [
                    {"name": a} if isinstance(a, str) else a for a in image.get("axes", "tczyx")
                ]
                sizes: dict[str, float] = {}
                for part in level, image:
                    for step in part.get("coordinateTransformations", []):
                        for axis, scale in zip(axes, step.get("scale", []), strict=False):
                            sizes[axis["name"]] = sizes.get(axis["name"], 1) * scale
                units = {axis["name"]: axis["unit"] for axis in axes if "unit" in axis}
                return {"axes": [a["name"] for a in axes], "pixel_size": sizes, "units": units}
    return {}


class ZarrReader(Reader):
    format, kind = "zarr", "a Zarr array or group"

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
        zarr = require("zarr", self.name)
        if not any((self.path / name).exists() for name in ("zarr.json", ".zarray", ".zgroup")):
            raise self.error("it is not a Zarr array or group, as it has no zarr.json or .zarray")
        node = root = zarr.open(self.path, mode="r")
        if asked := str("" if dataset is None else dataset).strip("/"):
            node = None if hasattr(root, "shape") else root.get(asked)
        if not (entries := list(_entries(self.path, node))) and asked:
            known = listing(list(_entries(self.path, root))) or "it has none"
            raise self.error(f"dataset must be one of its images ({known}), got {dataset!r}")
        self.details["dataset"] = inner = str(entries[choose(self, entries, None)].key)
        self._folder = self.path / inner.strip("/")
        self.paths = [p for name in ("zarr.json", ".zarray") if (p := self._folder / name).exists()]
        stated = [json.loads(file.read_bytes()) for file in self.paths]
        if re.search(r'"(id|name)": "(numcodecs\.)?pickle"', json.dumps(stated)):
            raise self.error("its chunks are pickles, which could run any code and are not read")
        data, geometry = zarr.open_array(self._folder, mode="r"), _geometry(zarr, self._folder)
        self.header = attributes = dict(data.attrs) | geometry
        names = attributes.get("_ARRAY_DIMENSIONS")
        if names and not geometry:  # xarray keeps this attribute as the array's own fill value
            attributes = {"_FillValue": data.fill_value} | attributes
        names = geometry.get("axes") or names or stated[0].get("dimension_names") or ()
        names = [name or "" for name in names] if len(names) == data.ndim else ()
        self._axes = Axes(self.name, data.shape, "", axis, select, layout, names=names)
        self._scaling = CfScaling(attributes, data.dtype)
        self.describe_axes(self._axes, self._scaling.dtype)
        check_piece(self, data.chunks, data.dtype.itemsize)
        self.details["chunks"] = str(data.chunks)

    def stamp_files(self) -> None:
        super().stamp_files()
        del self.paths  # The chunks may be millions, so they are listed only to guard an output.

    @functools.cached_property
    def paths(self) -> list[Path]:  # type: ignore[override]
        return list(self.path.rglob("*"))

    def read_at(self, numbers: Sequence[int]) -> Generator[Frame, None, None]:
        data = require("zarr", self.name).open_array(self._folder, mode="r")
        fetch, size = self._scaling.of(data), self.dtype.itemsize
        yield from frames_from_chunks(self._axes, numbers, data.chunks, size, fetch, BATCH_BYTES)


READER = ZarrReader
