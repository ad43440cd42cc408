"""The stacks of pages in a TIFF file, as far as they are whole.

tifffile's series of plain, ImageJ and shaped files look at only some pages, take quadratic time,
and lose the axes of a file that stops early. So those files go by tifffile's pages instead.
"""

import contextlib
import itertools
import math
import operator
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .muting import muted
from .tiff_header import find_ome, imagej_axes, shaped_metadata

# The flavours that are left to tifffile's series.
ARRANGED = "ome lsm mmstack ndtiff fluoview stk sis nih svs scn qpi ndpi bif avs eer philips"
ASIDES = ("thumbnail", "label", "macro")  # the pictures that come with a slide
DAMAGE = r"TiffTag (?!270)(\d+) .*invalid value offset|incorrect Strip.*|missing data offset"
CIRCLE = "truncated or damaged: a page leads back to an earlier one"
MOST_PLANNED = 2**22


class Place(NamedTuple):
    file: int  # in `TiffSurvey.files`
    number: int  # the page's
    directory: int  # the offset of its IFD
    pixels: int  # their offset if they are stored plainly, or else 0
    sample: int = -1  # if only this plane of the page is meant


class TiffStack(NamedTuple):
    outer: tuple[int, ...]  # the shape across pages, as it was planned
    inner: tuple[int, ...]  # a page's shape
    labels: str
    page: Any  # one that stands for all
    places: list[Place | None]  # which may end early
    name: str = ""
    kind: str = "plain"  # as tifffile names a series

    @property
    def is_aside(self) -> bool:
        is_named_so = self.name.lower() in ASIDES and self.kind not in ("shaped", "ome")
        return bool(self.page.is_reduced or self.page.is_mask or is_named_so)


@contextlib.contextmanager
def raising_damage() -> Iterator[list[Any]]:
    """tifffile logs a lost tag, and goes on without it."""
    with muted("tifffile") as records:
        yield records
    for message in (record.getMessage() for record in records):
        if found := re.search(DAMAGE, message):
            raise ValueError(f"truncated: tag {found[1]} is cut" if found[1] else found[0])


def _next_offset(page: Any) -> int | None:
    """Where a page says that the next is, which tifffile does not tell. It is 0 for the last."""
    form, file = page.parent.tiff, page.parent.filehandle
    file.seek(page.offset)
    (tag_count,) = struct.unpack(form.tagnoformat, file.read(form.tagnosize))
    file.seek(tag_count * form.tagsize, 1)
    data = file.read(form.offsetsize)
    return struct.unpack(form.offsetformat, data)[0] if len(data) == form.offsetsize else None


def find_break(tiff: Any) -> str:
    """Why the list of pages does not come to its proper end, or nothing if it does."""
    with muted("tifffile"), contextlib.suppress(Exception):
        seen = set()
        # The last bytes before a cut can pass for a link, and tifffile would circle for ever.
        with contextlib.suppress(IndexError):
            for number in itertools.count(0, 256):
                if (offset := tiff.pages.get(number).offset) in seen:
                    return CIRCLE
                seen.add(offset)
        if (last := tiff.pages.get(-1)).tags and _next_offset(last) == 0:
            return ""
    return "truncated: its list of pages breaks off"


def _likeness(page: Any) -> tuple[Any, ...]:
    """What the pages of a stack share, besides their shape."""
    return page.dtype, page.is_reduced, page.is_mask, page.tags.valueof(274, 1)  # Orientation


def _stack(page: Any, shape: Any, labels: str, name: str = "", kind: str = "plain") -> TiffStack:
    """Splits an array's axes into those across pages and a page's own. It has no places yet."""
    shape, split = tuple(map(int, shape)), len(shape) - page.ndim
    if len(labels) != len(shape):
        labels = page.axes.rjust(len(shape), "Q")
    if shape[split:] == page.shape:
        return TiffStack(shape[:split], page.shape, labels, page, [], name, kind)
    for split in reversed(range(len(shape))):  # there may be axes of size one among a page's
        if math.prod(shape[split:]) == page.size:
            labels = labels[:split].replace("Y", "Q") + page.axes
            return TiffStack(shape[:split], page.shape, labels, page, [], name, kind)
    return _stack(page, (math.prod(shape) // page.size or 1, *page.shape), "", name, kind)


def _planned(page: Any) -> TiffStack:
    """The array that begins with this page, by its description."""
    if (said := shaped_metadata(page)) and math.prod(said["shape"]) % page.size == 0:
        return _stack(page, said["shape"], said.get("axes", ""), said.get("name", ""), "shaped")
    if page.index == 0 and page.is_imagej:
        return _stack(page, *imagej_axes(page), kind="imagej")
    return _stack(page, page.shape, page.axes)


def _as_planes(array: TiffStack) -> TiffStack:
    """tifffile writes a batch of three or four grey frames as one colour page."""
    if (array.kind, array.labels) != ("shaped", "SYX") or (place := array.places[0]) is None:
        return array
    count = array.inner[0]
    step = array.page.nbytes // count if place.pixels else 0
    planes = (place._replace(pixels=place.pixels + n * step, sample=n) for n in range(count))
    return array._replace(outer=(count,), inner=array.inner[1:], labels="QYX", places=[*planes])


def _joined(arrays: list[TiffStack]) -> list[TiffStack]:
    """Like pages form one stack, unless they have a name or axes that keep them apart."""
    groups: dict[object, list[TiffStack]] = {}
    for number, array in enumerate(arrays):
        is_batch = len(array.outer) == 1 and (array.labels[0] in "QIT" or array.kind == "imagej")
        joins = not array.name and (is_batch or not array.outer)
        key = (_likeness(array.page), array.inner) if joins else number
        groups.setdefault(key, []).append(array)
    stacks = []
    for first, *others in groups.values():
        places = [place for array in (first, *others) for place in array.places]
        labels = first.labels if first.outer else "I" + first.labels
        joined = first._replace(outer=(len(places),), labels=labels, places=places)
        stacks.append(joined if others else first)
    return stacks


class TiffSurvey:
    """Finds `stacks`. `fault` says why they may end early, and `files` has all that they are in."""

    def __init__(self, tiff: Any, joins_batches: bool) -> None:
        self._tiff, self.files, self.fault = tiff, {tiff.filehandle.path: 0}, find_break(tiff)
        self.stacks = self._from_series() or self._from_even_pages()
        if self.stacks:
            return
        arrays: list[TiffStack] = []
        with self._noting_faults():
            self._add_arrays(arrays)
        shapes = {array.inner for array in arrays if not array.is_aside}
        mixes_colour_and_grey = len(shapes) > 1 and len({shape[-2:] for shape in shapes}) == 1
        splits = joins_batches and mixes_colour_and_grey
        self.stacks = _joined([_as_planes(array) if splits else array for array in arrays])
        is_clear = joins_batches and sum(not stack.is_aside for stack in self.stacks) == 1
        are_series = all(array.kind == "shaped" for array in arrays)
        if not is_clear and are_series and any(array.outer for array in arrays):
            self.stacks = arrays  # so that `dataset` counts as tifffile's series do

    @contextlib.contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # tifffile raises many kinds for a broken page
            cause = str(error) if str(error).startswith("truncated") else f"damaged: {error}"
            self.fault = self.fault or cause

    def _locate(self, page: Any) -> Place:
        """Where the pixels of a `TiffPage` or a `TiffFrame` are. They must all be in the file."""
        key, file = page.keyframe, page.parent.filehandle
        offsets, counts = page.dataoffsets, page.databytecounts
        whose = f"page {page.index}" + ("" if page.parent is self._tiff else f" of {file.name}")
        if key.dtype is None or not key.size:
            raise ValueError(f"{whose} has no pixels of a type that can be read")
        # tifffile would fill a missing strip with zeros, or read on past a short one.
        if key.is_final:
            is_short, end = sum(counts) < key.nbytes, offsets[0] + key.nbytes
        else:
            is_short = min(len(offsets), len(counts)) < math.prod(key.chunked)
            end = max(map(operator.add, offsets, counts))
        if is_short or 0 in offsets or 0 in counts:
            raise ValueError(f"{whose} lacks pixels for its shape {key.shape}")
        if end > (size := file.size):
            raise ValueError(f"truncated: {whose} needs {end:,} bytes, but the file has {size:,}")
        number = self.files.setdefault(file.path, len(self.files))
        return Place(number, page.index, page.offset or 0, offsets[0] if key.is_final else 0)

    def _is_block(self, page: Any, count: int) -> bool:
        """Whether the pixels of `count` pages lie together, with any other IFDs after them."""
        start = page.dataoffsets[0]
        if count < 2 or not page.is_final or page.offset > start:
            return False
        if shaped_metadata(page).get("truncated"):
            return True
        if following := _next_offset(page):
            return bool(following >= start + count * page.nbytes)
        # ImageJ gives a stack of over 4 GiB one IFD.
        return bool(self._tiff.filehandle.size > start + page.nbytes)

    def _locate_block(self, page: Any, count: int) -> list[Place]:
        first, size = self._locate(page), page.parent.filehandle.size
        if (end := first.pixels + count * page.nbytes) > size:
            self.fault = f"truncated: its metadata needs {end:,} bytes, but the file has {size:,}"
        whole = min(count, (size - first.pixels) // page.nbytes)
        return [first._replace(pixels=first.pixels + n * page.nbytes) for n in range(whole)]

    def _add_arrays(self, arrays: list[TiffStack]) -> None:
        """Adds one for each description or lone page, until the end or the first fault."""
        tiff, number, seen = self._tiff, 0, set()
        models: dict[object, Any] = {}  # so that only one page of a kind stays in memory
        while self.fault or number < len(tiff.pages):  # a broken list may have no length
            with raising_damage():
                page = tiff.pages.get(number)
            if page.offset in seen:
                raise ValueError(CIRCLE)
            seen.add(page.offset)
            number += 1
            places = [self._locate(page)]
            model = models.setdefault((_likeness(page), page.shape), page)
            is_due = arrays and len(arrays[-1].places) < math.prod(arrays[-1].outer)
            if is_due and arrays[-1].page is model and not page.is_shaped:
                arrays[-1].places.extend(places)
                continue
            array = _planned(page)
            if self._is_block(page, count := math.prod(array.outer)):
                places = self._locate_block(page, count)
                number += 0 if shaped_metadata(page).get("truncated") else count - 1
            arrays.append(array._replace(page=model, places=[*places]))
            if page.is_reduced:  # a DNG keeps its raw image below a thumbnail
                with raising_damage():
                    below = [sub for sub in page.pages or () if not sub.is_reduced]
                arrays += [_planned(sub)._replace(places=[self._locate(sub)]) for sub in below]

    def _from_even_pages(self) -> list[TiffStack]:
        """Plain pages at even distances have one size, so most of their tags need no parsing."""
        tiff = self._tiff
        with contextlib.suppress(Exception):  # such as a page of another width
            if self.fault or tiff.is_shaped or tiff.is_imagej or not tiff.is_uniform:
                return []
            page, tiff.pages.useframes = tiff.pages.first, True
            if page.is_final:
                places: list[Any] = [self._locate(tiff.pages[n]) for n in range(len(tiff.pages))]
                if len(set(np.diff([place.pixels for place in places]))) == 1:
                    return [TiffStack((len(places),), page.shape, "I" + page.axes, page, places)]
        return []

    def _from_series(self) -> list[TiffStack]:
        """Nothing unless the file is of a flavour whose metadata tifffile arranges."""
        tiff = self._tiff
        if not tiff.pages or self.fault == CIRCLE or tiff.is_shaped or find_ome(tiff, "BinaryOnly"):
            return []
        if not any(getattr(tiff, f"is_{name}", False) for name in ["scanimage", *ARRANGED.split()]):
            return []
        # tifffile makes a list of all the planes that are counted.
        counts = [int(data.get("PlaneCount", 0)) for data in find_ome(tiff, "TiffData")]
        for image in find_ome(tiff, "Pixels"):
            counts.append(math.prod(int(image.get(f"Size{axis}", 1)) for axis in "ZCT"))
        if max(counts, default=0) > max(tiff.filehandle.size, MOST_PLANNED):
            raise ValueError(f"its metadata counts {max(counts):,} planes")
        if any(series.kind in ("generic", "uniform", "imagej") for series in tiff.series):
            return []
        stacks = [self._of_series(series) for series in tiff.series]
        # OME makes an image, with a made-up name, of each page that is written by itself.
        are_lone = all(not s.outer and re.fullmatch(r"(Image\d+)?", s.name) for s in stacks)
        if are_lone and len(stacks) > 1:
            joined = _joined([stack._replace(name="") for stack in stacks])
            return joined if len(joined) == 1 else stacks
        return stacks

    def _of_series(self, series: Any) -> TiffStack:
        stack = _stack(series.keyframe, series.shape, series.axes, series.name, series.kind)
        with self._noting_faults():
            if series.is_truncated:
                stack.places.extend(self._locate_block(stack.page, math.prod(stack.outer)))
            else:
                stack.places.extend(None if page is None else self._locate(page) for page in series)
        if len(stack.places) > math.prod(stack.outer) > 1:  # ScanImage's count rounds down
            rest = stack.outer[1:]
            return stack._replace(outer=(math.ceil(len(stack.places) / math.prod(rest)), *rest))
        return stack
