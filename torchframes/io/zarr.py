"""Zarr arrays and OME-Zarr images in a local folder."""

import contextlib
import functools
import itertools
import json
import math
import os
import re
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .axes import Axes, Axis, Selection
from .cf import CfScaling
from .datasets import Dataset, Entry, choose, listing
from .errors import require
from .pieces import Index, check_piece, frames_from_chunks
from .reader import Array, Frame, Reader

BATCH_BYTES = 2**24  # zarr decodes the chunks of one read on several threads
TRANSFORMS = "coordinateTransformations"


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
        for image in images:
            level = next((at for at in image["datasets"] if parent / at["path"] == folder), None)
            if level is None:
                continue
            axes = [{"name": a} if isinstance(a, str) else a for a in image.get("axes", "tczyx")]
            steps = [step for at in (level, image) for step in at.get(TRANSFORMS, [])]
            scales = zip(*(step["scale"] for step in steps if "scale" in step), strict=True)
            names = [axis["name"] for axis in axes]
            sizes = dict(zip(names, map(math.prod, scales), strict=False))
            units = {axis["name"]: axis["unit"] for axis in axes if "unit" in axis}
            return {"axes": names, "pixel_size": sizes, "units": units}
    return {}


def _blosc_key(stated: dict[str, Any]) -> str:
    """The pattern of the chunks' file names if each is one Blosc buffer, and otherwise ""."""
    codec = stated["codecs"][-1] if "codecs" in stated else stated["compressor"] or {}
    keys = stated.get("chunk_key_encoding", {})
    start = ["c"] * (keys.get("name") == "default")
    separator = keys.get("configuration", {}).get("separator", stated.get("dimension_separator"))
    pattern = (separator or ("/" if start else ".")).join(start + ["{}"] * len(stated["shape"]))
    return pattern if "blosc" in codec.get("id", codec.get("name", "")) else ""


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
        self.details["chunks"], self._blosc_key = str(data.chunks), _blosc_key(stated[0])

    def stamp_files(self) -> None:
        super().stamp_files()
        del self.paths  # The chunks may be millions, so they are listed only to guard an output.

    @functools.cached_property
    def paths(self) -> list[Path]:  # type: ignore[override]
        return list(self.path.rglob("*"))

    def _check_blosc(self, data: Any, index: Index) -> None:
        """Blosc trusts the length that a chunk states, and reads past the end of a cut one."""
        picked = zip(data.shape, data.chunks, index, strict=True)
        numbers = (np.unique(np.array(range(size)[at]) // step) for size, step, at in picked)
        for place in itertools.product(*numbers):
            key = self._blosc_key.format(*place)
            with contextlib.suppress(FileNotFoundError), open(self._folder / key, "rb", 0) as file:
                nbytes = max(16, int.from_bytes(file.read(16)[12:], "little"))
                self.check_holds(nbytes, file.seek(0, os.SEEK_END), f"its chunk {key}")

    def read_at(self, numbers: Sequence[int]) -> Generator[Frame, None, None]:
        data = require("zarr", self.name).open_array(self._folder, mode="r")

        def fetch(index: Index) -> Array:
            if self._blosc_key:
                self._check_blosc(data, index)
            return self._scaling.apply(data[index])

        size = self.dtype.itemsize
        yield from frames_from_chunks(self._axes, numbers, data.chunks, size, fetch, BATCH_BYTES)


READER = ZarrReader
