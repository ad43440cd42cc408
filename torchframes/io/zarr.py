"""Zarr arrays and OME-Zarr images in a local folder."""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .axes import Axes, Axis, Selection
from .cf import CfScaling
from .datasets import Dataset, Entry, choose_path
from .errors import require
from .opening import ZARR_MARKS
from .pieces import Index, check_piece, frames_from_chunks
from .reader import Array, Frame, Reader

BATCH_BYTES = 2**24  # zarr decodes the chunks of one read on several threads


def _multiscales(group: Any) -> list[dict[str, Any]]:
    return list(group.attrs.get("ome", group.attrs).get("multiscales", []))


def _entries(root: Any, folder: Path, path: str) -> Iterator[Entry]:
    """An image counts once, at full resolution, and without the labels that lie inside it."""
    node = root
    if path := path.strip("/"):
        node = root.get(path) if hasattr(root, "groups") else None
    if hasattr(node, "groups"):
        levels = [image["datasets"][0]["path"] for image in _multiscales(node)]
        # zarr's own listing would warn of each file that is not a part of the group.
        names = sorted(each.name for each in (folder / path).iterdir() if each.is_dir())
        for name in levels or names:
            yield from _entries(root, folder, f"{path}/{name}")
    elif node is not None and node.ndim > 1 and node.dtype.kind in "biufc":
        yield Entry(path or "/", f"{node.shape} {node.dtype.name}")


def _ome_image(zarr: Any, folder: Path) -> dict[str, Any]:
    """The metadata of the OME image that has this level, if there is one."""
    for parent in folder.parents[:2]:
        with contextlib.suppress(OSError, ValueError):  # it is not a group
            for image in _multiscales(zarr.open_group(parent, mode="r")):
                if any(parent / level["path"] == folder for level in image["datasets"]):
                    return {"axes": list("tczyx")} | image  # the first versions had no others
    return {}


def _blosc_key(stated: dict[str, Any]) -> str:
    """The pattern of the chunks' file names if each is one Blosc buffer, and otherwise ""."""
    codec = stated["codecs"][-1] if "codecs" in stated else stated["compressor"] or {}
    keys = stated.get("chunk_key_encoding", {})
    start = ["c"] if keys.get("name") == "default" else []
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
        if not any((self.path / name).exists() for name in ZARR_MARKS):
            raise self.error("it is not a Zarr array or group, as it has no zarr.json or .zarray")
        root = zarr.open(self.path, mode="r")
        inner = choose_path(self, functools.partial(_entries, root, self.path), dataset)
        self.details["dataset"] = inner
        self._folder = self.path / inner.strip("/")
        self.paths = [p for name in ("zarr.json", ".zarray") if (p := self._folder / name).exists()]
        stated = [json.loads(file.read_bytes()) for file in self.paths]
        if re.search(r'"(id|name)": "(numcodecs\.)?pickle"', json.dumps(stated)):
            raise self.error("its chunks are pickles, which could run any code and are not read")
        data, image = zarr.open_array(self._folder, mode="r"), _ome_image(zarr, self._folder)
        self.header = attributes = dict(data.attrs) | image
        names = attributes.get("_ARRAY_DIMENSIONS") or stated[0].get("dimension_names") or ()
        if image:
            names = [axis if isinstance(axis, str) else axis["name"] for axis in image["axes"]]
        elif names and stated[0]["zarr_format"] == 2:  # where xarray keeps this attribute
            attributes = {"_FillValue": data.fill_value} | attributes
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
