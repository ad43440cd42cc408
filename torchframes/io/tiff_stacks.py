"""The stacks of pages in a TIFF file: tifffile's series where it has metadata, else like pages."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .datasets import Entry
from .errors import FileError, require
from .reader import Reader
from .tiff_pages import Place, locate

# The flavours whose metadata arranges their pages.
ARRANGED = (
    *("ome", "imagej", "lsm", "mmstack", "ndtiff", "fluoview", "stk", "sis", "nih", "scanimage"),
    *("svs", "scn", "qpi", "ndpi", "bif", "avs", "eer", "philips"),
)
ASIDES = ("thumbnail", "label", "macro")  # the pictures that come with a slide
MOST_PLANES_ELSEWHERE = 2**22


class TiffStack(NamedTuple):
    shape: tuple[int, ...]
    labels: str
    page: Any  # one that stands for all
    series: Any = None
    places: Sequence[Place] = ()  # where there is no series

    def entry(self, number: int) -> Entry:
        name = self.series.name if self.series is not None else ""
        is_aside = self.page.is_reduced or self.page.is_mask
        is_aside |= name.lower() in ASIDES and self.series.kind not in ("shaped", "ome")
        content = f"{self.shape} {self.page.dtype}"
        return Entry(number, content, (name,) if name else (), not is_aside)


def _missing(reader: Reader, count: int) -> FileError:
    return reader.error(
        f"truncated or incomplete: its metadata counts {count:,} planes, but some are missing "
        "from it or from the files that it names"
    )


def _check_dtype(reader: Reader, page: Any) -> None:
    if page.dtype is None or not page.size:
        raise reader.error(f"damaged: page {page.index} has no pixels of a type that can be read")


def _described(page: Any) -> tuple[int, str]:
    """The number of pages and the name of the array that tifffile began with this one, if any."""
    description = page.shaped_description or ""
    if description.startswith("{"):
        metadata = json.loads(description)
    else:
        metadata = {"shape": map(int, re.findall(r"\d+", description))}
    pages, rest = divmod(math.prod(metadata["shape"]), page.size)
    return (0, "") if rest else (pages, metadata.get("name", ""))


def _like_pages(
    reader: Reader, tiff: Any, directories: list[int], heeds_metadata: bool
) -> list[TiffStack] | None:
    """None if a page begins a named or a larger array, and that is heeded.

    tifffile's own grouping takes quadratic time, looks at only some pages, and takes a change
    to half the size for a pyramid.
    """
    parse = require("tifffile", reader.name).TiffPage
    groups: dict[object, tuple[Any, list[Place]]] = {}
    for number, directory in enumerate(directories):
        tiff.filehandle.seek(directory)
        page = parse(tiff, number) if number else tiff.pages.first
        _check_dtype(reader, page)
        described, name = _described(page)
        if heeds_metadata and (described > 1 or name):
            return None
        if number + described > len(directories):
            raise _missing(reader, described)
        likeness = page.shape, page.axes, page.dtype, page.is_reduced, page.is_mask
        groups.setdefault(likeness, (page, []))[1].append(
            locate(reader, tiff.filehandle.path, page)
        )
    return [
        TiffStack((len(places), *page.shape), "I" + page.axes, page, None, places)
        if len(places) > 1
        else TiffStack(page.shape, page.axes, page, None, places)
        for page, places in groups.values()
    ]


def _claimed_planes(tiff: Any) -> int:
    """How many planes of one sample the metadata counts."""
    if not tiff.is_ome:
        return int((tiff.imagej_metadata or {}).get("images", 0))
    images = re.findall(r"<(?:\w+:)?Pixels\s[^>]*", tiff.ome_metadata)
    sizes = (re.findall(r"\sSize[ZCT]\s*=\s*[\"'](\d+)", image) for image in images)
    counts = re.findall(r"(?:PlaneCount|NumPlanes)\s*=\s*[\"'](\d+)", tiff.ome_metadata)
    return max([sum(math.prod(map(int, size)) for size in sizes), *map(int, counts)])


def _from_series(reader: Reader, series: Any) -> TiffStack:
    _check_dtype(reader, series.keyframe)
    shape, labels = tuple(series.shape), series.axes
    while shape[-1] == 1 and "X" in labels[:-1]:
        shape, labels = shape[:-1], labels[:-1]
    return TiffStack(shape, labels, series.keyframe, series)


def _are_lone_pages(stacks: list[TiffStack]) -> bool:
    """OME makes an image, with a made-up name, of each page that is written by itself."""
    first = stacks[0].page
    return all(
        stack.shape == first.shape
        and stack.page.dtype == first.dtype
        and re.fullmatch(r"(Image\d+)?", stack.series.name)
        for stack in stacks
    )


def _arranged(reader: Reader, tiff: Any, pages: int) -> list[TiffStack] | None:
    """None where the metadata says too little, as when pages were appended."""
    claimed, first = _claimed_planes(tiff), tiff.pages.first
    if claimed > max(tiff.filehandle.size, MOST_PLANES_ELSEWHERE):  # tifffile would list them all
        raise _missing(reader, claimed)
    stacks = [_from_series(reader, series) for series in tiff.series]
    kind = tiff.series[0].kind
    if kind == "generic" or (len(stacks) == pages > 1 and _are_lone_pages(stacks)):
        if claimed > pages * first.samplesperpixel:
            raise _missing(reader, claimed)
        return None
    if kind == "imagej":
        counted = math.prod(stacks[0].shape) // first.size
        if counted == pages == 1 and claimed > first.samplesperpixel and first.is_final:
            return [stacks[0]._replace(shape=(claimed, *first.shape), labels="I" + first.axes)]
        if claimed > max(counted, pages) * first.samplesperpixel:
            raise _missing(reader, claimed)
        if counted < pages or stacks[0].labels.startswith("I"):
            return None
    return stacks


def find_stacks(reader: Reader, tiff: Any, directories: list[int]) -> list[TiffStack]:
    if not directories:
        return []
    is_arranged = any(getattr(tiff, f"is_{flavour}", False) for flavour in ARRANGED)
    stacks = _arranged(reader, tiff, len(directories)) if is_arranged else None
    stacks = stacks or _like_pages(reader, tiff, directories, heeds_metadata=tiff.is_shaped)
    if stacks is None and tiff.series[0].kind != "shaped":
        stacks = _like_pages(reader, tiff, directories, heeds_metadata=False)
    return stacks or [_from_series(reader, series) for series in tiff.series]


def find_places(
    reader: Reader, tiff: Any, directories: list[int], stack: TiffStack
) -> Iterator[Place]:
    series, page, root = stack.series, stack.page, tiff.filehandle.path
    if series is None:
        yield from stack.places
        return
    count = math.prod(stack.shape) // page.size
    if not series.is_multifile and series.dataoffset is not None:  # there may be only one IFD
        first = locate(reader, root, page)
        end = series.dataoffset + count * page.nbytes
        reader.check_holds(end, page.parent.filehandle.size, "its metadata")
        if not first.file and any(series.dataoffset <= at < end for at in directories):
            raise _missing(reader, count)
        offsets = range(series.dataoffset, end, page.nbytes)
        yield from (first._replace(pixels=offset) for offset in offsets)
        return
    try:
        pages = [page for page in series if page is not None]
    except IndexError:
        pages = []
    if len(pages) != count:
        raise _missing(reader, count)
    yield from (locate(reader, root, page) for page in pages)
