"""The stacks of pages in a TIFF file, as far as they are whole.

tifffile's own grouping of plain, ImageJ and shaped files looks at only some pages, takes
quadratic time, and forgets the axes of a file that stops early. So those go by their pages.
"""

import contextlib
import itertools
import math
import operator
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from .datasets import Entry
from .muting import muted
from .tiff_header import IMAGEJ_COUNTS, ome_images, shaped_metadata

# The flavours that are left to tifffile's series.
ARRANGED = "ome lsm mmstack ndtiff fluoview stk sis nih svs scn qpi ndpi bif avs eer philips"
ASIDES = ("thumbnail", "label", "macro")  # the pictures that come with a slide
DAMAGE = r"TiffTag (?!270)(\d+) .*invalid value offset|incorrect Strip.*|missing data offset"
UNREADABLE = ValueError, IndexError, TypeError, ZeroDivisionError, struct.error
CIRCLE = "damaged: a page leads back to an earlier one"
MOST_PLANNED = 2**22


class Place(NamedTuple):
    file: int  # in `TiffSurvey.files`
    number: int  # the page's
    directory: int  # the offset of its IFD
    pixels: int  # their offset if they are stored plainly, or else 0
    sample: int = -1  # if only this plane of the page is meant


class TiffStack(NamedTuple):
    outer: tuple[int, ...]  # the shape across pages, as it was planned
    inner: tuple[int, ...]
    labels: str
    page: Any  # one that stands for all
    places: list[Place | None]  # which may end early
    name: str = ""
    kind: str = "plain"  # as tifffile names a series

    @property
    def is_aside(self) -> bool:
        is_named_so = self.name.lower() in ASIDES and self.kind not in ("shaped", "ome")
        return bool(self.page.is_reduced or self.page.is_mask or is_named_so)

    def entry(self, number: int) -> Entry:
        content = f"{self.outer + self.inner} {self.page.dtype}"
        return Entry(number, content, (self.name,) if self.name else (), not self.is_aside)


@contextlib.contextmanager
def raising_damage() -> Iterator[list[Any]]:
    """tifffile logs a lost tag, and goes on without it."""
    with muted("tifffile") as records:
        yield records
    for message in (record.getMessage() for record in records):
        if found := re.search(DAMAGE, message):
            raise ValueError(f"truncated: tag {found[1]} is cut" if found[1] else found[0])


def _link(page: Any) -> int:
    """The offset that a page declares for the next one: 0 after the last, and -1 if it is cut."""
    form, file = page.parent.tiff, page.parent.filehandle
    file.seek(page.offset)
    file.seek(struct.unpack(form.tagnoformat, file.read(form.tagnosize))[0] * form.tagsize, 1)
    data = file.read(form.offsetsize)
    return int(struct.unpack(form.offsetformat, data)[0]) if len(data) == form.offsetsize else -1


def find_break(tiff: Any) -> str:
    """Why the list of pages does not come to its proper end, or nothing if it does."""
    with muted("tifffile"), contextlib.suppress(*UNREADABLE):
        seen = set()
        with contextlib.suppress(IndexError):  # tifffile would follow most circles for ever
            for number in itertools.count(0, 256):
                if (offset := tiff.pages.get(number).offset) in seen:
                    return CIRCLE
                seen.add(offset)
        if _link(last := tiff.pages.get(-1)) == 0 and last.tags:
            return ""
    return "truncated: its list of pages breaks off"


def _likeness(page: Any) -> tuple[Any, ...]:
    return page.dtype, page.is_reduced, page.is_mask, page.tags.valueof(274, 1), page.shape


def _stack(page: Any, shape: Any, labels: str, name: str = "", kind: str = "plain") -> TiffStack:
    shape, d = tuple(map(int, shape)), len(shape) - page.ndim
    labels = labels if len(labels) == len(shape) else page.axes.rjust(len(shape), "Q")
    if shape[d:] != page.shape:  # such as a last axis of one
        fits = (d for d in range(len(shape)) if math.prod(shape[d:]) == page.size)
        if (d := max(fits, default=-1)) < 0:
            return _stack(page, (math.prod(shape) // page.size or 1, *page.shape), "", name, kind)
        labels = labels[:d].replace("Y", "Q") + page.axes
    return TiffStack(shape[:d], page.shape, labels, page, [], name, kind)


def _planned(page: Any, imagej: dict[str, Any] | None) -> TiffStack:
    """The array that begins with this page, by its description."""
    if (said := shaped_metadata(page)) and math.prod(said["shape"]) % page.size == 0:
        return _stack(page, said["shape"], said.get("axes", ""), said.get("name", ""), "shaped")
    if not imagej:
        return _stack(page, page.shape, page.axes)
    sizes = {axis: imagej.get(key, 1) for axis, key in IMAGEJ_COUNTS.items()}
    images, inner = imagej.get("images", 1), page.axes
    has_all = inner[0] == "S" or images == sizes["T"] * sizes["Z"]
    if has_all and sizes["C"] == page.samplesperpixel > 1:  # a page's samples are the channels
        sizes["C"], inner, images = 1, re.sub("^S", "C", inner), 1
    order = str(imagej.get("order")).upper()[::-1]
    axes = {a: sizes[a] for a in (order if sorted(order) == [*"CTZ"] else "TZC") if sizes[a] > 1}
    axes = axes or ({"I": images} if images > 1 else {})
    return _stack(page, (*axes.values(), *page.shape), "".join(axes) + inner, kind="imagej")


def _as_planes(run: TiffStack) -> TiffStack:
    if (run.kind, run.labels) != ("shaped", "SYX") or (place := run.places[0]) is None:
        return run
    count, step = run.inner[0], run.page.nbytes // run.inner[0] * bool(place.pixels)
    planes = (place._replace(pixels=place.pixels + n * step, sample=n) for n in range(count))
    return run._replace(outer=(count,), inner=run.inner[1:], labels="QYX", places=[*planes])


def _joined(runs: list[TiffStack]) -> list[TiffStack]:
    """Like pages form one stack, unless they have a name or axes that keep them apart."""
    groups: dict[object, list[TiffStack]] = {}
    for number, run in enumerate(runs):
        is_batch = len(run.outer) == 1 and (run.labels[0] in "QIT" or run.kind == "imagej")
        joins = not run.name and (is_batch or not run.outer)
        key = (_likeness(run.page)[:-1], run.inner) if joins else number
        groups.setdefault(key, []).append(run)
    stacks = []
    for first, *others in groups.values():
        places = [place for run in (first, *others) for place in run.places]
        labels = first.labels if first.outer else "I" + first.labels
        joined = first._replace(outer=(len(places),), labels=labels, places=places)
        stacks.append(joined if others else first)
    return stacks


class TiffSurvey:
    """Finds `stacks`. `fault` says why they may end early, and `files` has all that they are in."""

    def __init__(self, tiff: Any, joins_batches: bool) -> None:
        self._tiff, self.files, self.fault = tiff, {tiff.filehandle.path: 0}, find_break(tiff)
        self.stacks = self._series() if tiff.pages and self.fault != CIRCLE else []
        if self.stacks:
            return
        runs: list[TiffStack] = []
        with self._noting_faults():
            runs.extend(self._runs())
        runs = [run for run in runs if run.places]
        shapes = {run.inner for run in runs if not run.is_aside}
        # tifffile writes a batch of three or four grey frames as one colour page.
        is_mixed = joins_batches and len(shapes) > 1 == len({shape[-2:] for shape in shapes})
        self.stacks = _joined(list(map(_as_planes, runs)) if is_mixed else runs)
        is_clear = joins_batches and sum(not stack.is_aside for stack in self.stacks) == 1
        if not is_clear and {run.kind for run in runs} == {"shaped"} and any(r.outer for r in runs):
            self.stacks = runs  # so that `dataset` counts as tifffile's series do

    @contextlib.contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except UNREADABLE as error:
            self.fault = self.fault or re.sub("^(?!truncated)", "damaged: ", str(error))

    def _locate(self, page: Any) -> Place:
        """Of a `TiffPage` or a `TiffFrame`."""
        key, file = page.keyframe, page.parent.filehandle
        offsets, counts = page.dataoffsets, page.databytecounts
        whose = f"page {page.index}" + f" of {file.name}" * (page.parent is not self._tiff)
        if key.dtype is None or not key.size:
            raise ValueError(f"{whose} has no pixels of a type that can be read")
        is_packed = key.compression != 1 or key.is_subsampled or type(key.bitspersample) is tuple
        least = 1 if is_packed else key.size * key.bitspersample // 8
        lacks_pieces = min(len(offsets), len(counts)) < (key.is_final or math.prod(key.chunked))
        if lacks_pieces or 0 in (*offsets, *counts) or sum(counts) < least:
            raise ValueError(f"{whose} lacks pixels for its shape {key.shape}")
        end = offsets[0] + key.nbytes if key.is_final else max(map(operator.add, offsets, counts))
        if end > (size := file.size):
            raise ValueError(f"truncated: {whose} needs {end:,} bytes, but the file has {size:,}")
        number = self.files.setdefault(file.path, len(self.files))
        return Place(number, page.index, page.offset or 0, offsets[0] * key.is_final)

    def _block(self, page: Any, count: int) -> list[Place]:
        """For pixels that follow those of `page` without a gap, and may have no IFDs."""
        first, size = self._locate(page), page.parent.filehandle.size
        if (end := first.pixels + count * page.nbytes) > size:
            self.fault = f"truncated: its metadata needs {end:,} bytes, but the file has {size:,}"
        offsets = range(first.pixels, min(end, size - page.nbytes + 1), page.nbytes)
        return [Place(*first[:3], offset) for offset in offsets]

    def _is_block(self, page: Any, count: int) -> bool:
        if count < 2 or not page.is_final or shaped_metadata(page).get("truncated"):
            return bool(count > 1 and page.is_final)
        start, link = page.dataoffsets[0], _link(page)
        others = (page.parent.filehandle.size, *(tag.valueoffset for tag in page.tags))
        if not link:  # ImageJ gives a stack of over 4 GiB one IFD
            return start + page.nbytes not in others and page.offset < start
        end, last = start + count * page.nbytes, page.index + count - 1
        if link < end or page.offset > start:
            return False
        if self.fault or last >= len(self._tiff.pages):
            return bool(self.fault)
        return bool(self._tiff.pages.get(last).dataoffsets[0] == end - page.nbytes)

    def _runs(self) -> Iterator[TiffStack]:
        """A stack for each description or lone page. Its places are filled after it is given."""
        tiff, number, seen, run = self._tiff, 0, set(), None
        firsts: dict[object, Any] = {}  # so that only one page of a kind stays in memory
        while self.fault or number < len(tiff.pages):
            with raising_damage():
                page = tiff.pages.get(number)
            if page.offset in seen:
                raise ValueError(CIRCLE)
            seen.add(page.offset)
            place, first = self._locate(page), firsts.setdefault(_likeness(page), page)
            is_due = run is not None and len(run.places) < math.prod(run.outer)
            if run is None or not is_due or run.page is not first or page.is_shaped:
                run = _planned(page, None if number else tiff.imagej_metadata)._replace(page=first)
                yield run
            if not run.places and self._is_block(page, count := math.prod(run.outer)):
                run.places.extend(self._block(page, count))
                number += 1 if shaped_metadata(page).get("truncated") else count
                continue
            run.places.append(place)
            number += 1
            for offset in page.subifds or () if page.is_reduced else ():  # as in a DNG
                tiff.filehandle.seek(offset)
                with raising_damage():
                    sub = type(page)(tiff, page.index)
                if not sub.is_reduced:
                    yield _planned(sub, None)._replace(places=[self._locate(sub)])

    def _series(self) -> list[TiffStack]:
        tiff, xml = self._tiff, self._tiff.ome_metadata or ""
        flags = (getattr(tiff, f"is_{flavour}", False) for flavour in ARRANGED.split())
        if not (tiff.is_scanimage or any(flags)) or tiff.is_shaped or "BinaryOnly " in xml:
            return []
        sizes = ([int(tag.get(f"Size{axis}", 1)) for axis in "ZCT"] for tag in ome_images(tiff))
        counts = re.findall(r"(?:PlaneCount|NumPlanes)\s*=\s*[\"'](\d+)", xml)
        planned = max([sum(map(math.prod, sizes)), *map(int, counts)])
        if planned > max(tiff.filehandle.size, MOST_PLANNED):  # tifffile would list them all
            raise ValueError(f"its metadata counts {planned:,} planes")
        stacks = []
        for series in tiff.series:
            if series.kind in ("generic", "uniform", "imagej"):
                return []
            stack = _stack(series.keyframe, series.shape, series.axes, series.name, series.kind)
            with self._noting_faults():
                if series.is_truncated:
                    stack.places.extend(self._block(stack.page, math.prod(stack.outer)))
                else:
                    stack.places.extend(None if p is None else self._locate(p) for p in series)
            if len(stack.places) > math.prod(stack.outer) > 1:  # ScanImage's count rounds down
                rest = stack.outer[1:]
                stack = stack._replace(outer=(-(-len(stack.places) // math.prod(rest)), *rest))
            stacks.append(stack)
        # OME makes an image, with a made-up name, of each page that is written by itself.
        are_lone = all(not s.outer and re.fullmatch(r"(Image\d+)?", s.name) for s in stacks)
        if are_lone and len(stacks) > 1:
            joined = _joined([stack._replace(name="") for stack in stacks])
            return joined if len(joined) == 1 else stacks
        return stacks
