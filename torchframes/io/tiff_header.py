"""What a TIFF file says of its pixels, in its tags and in ImageJ's or OME's metadata."""

import contextlib
import json
import math
import re
from typing import Any
from xml.etree import ElementTree

import numpy as np

SECONDS = {"s": 1, "sec": 1, "ms": 1e-3, "msec": 1e-3, "µs": 1e-6, "us": 1e-6, "min": 60, "h": 3600}
CFA = 32803  # the PhotometricInterpretation of a mosaic
UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "µm"}  # by ResolutionUnit


def shaped_metadata(page: Any) -> dict[str, Any]:
    """What tifffile wrote of the array that begins with this page."""
    if (text := page.shaped_description or "").startswith("{"):
        return dict(json.loads(text))
    return {"shape": list(map(int, re.findall(r"\d+", text)))} if text else {}


def imagej_axes(page: Any) -> tuple[tuple[int, ...], str]:
    """The shape and the letters of the stack that ImageJ's description plans."""
    said, inner = page.parent.imagej_metadata, page.axes
    sizes = {"T": said.get("frames", 1), "Z": said.get("slices", 1), "C": said.get("channels", 1)}
    images = said.get("images", 1)
    has_every_channel = inner[0] == "S" or images == sizes["T"] * sizes["Z"]
    if has_every_channel and sizes["C"] == page.samplesperpixel > 1:
        sizes["C"], inner, images = 1, re.sub("^S", "C", inner), 1
    order = str(said.get("order")).upper()[::-1]  # it names the fastest axis first
    if sorted(order) != sorted("TZC"):
        order = "TZC"
    outer = {axis: sizes[axis] for axis in order if sizes[axis] > 1}
    if not outer and images > 1:
        outer = {"I": images}
    return (*outer.values(), *page.shape), "".join(outer) + inner


def find_ome(tiff: Any, name: str) -> list[dict[str, str]]:
    """The attributes of each element of that name in the OME metadata."""
    if name in (xml := tiff.ome_metadata or ""):
        with contextlib.suppress(ElementTree.ParseError):  # tifffile reports it
            return [each.attrib for each in ElementTree.fromstring(xml).iterfind(".//{*}" + name)]
    return []


def _positive(value: Any, scale: float = 1) -> float | None:
    with contextlib.suppress(TypeError, ValueError):
        return number if 0 < (number := float(value) * scale) < math.inf else None
    return None


def read_header(tiff: Any, page: Any, image: int) -> dict[str, Any]:
    """`image` is the number of the series."""
    said = tiff.imagej_metadata or shaped_metadata(page)
    unit = str(said.get("unit") or UNITS.get(page.resolutionunit, "pixel"))
    unit = re.sub(r"\\u([0-9A-F]{4})", lambda code: chr(int(code[1], 16)), unit)  # ImageJ's escape
    size: list[float | None] = []
    if unit != "pixel" and "XResolution" in page.tags and all(page.resolution):
        size = [_positive(1 / per_unit) for per_unit in page.resolution[::-1]]
    interval, seconds = said.get("finterval"), said.get("tunit", "s")
    spacing, bits = said.get("spacing"), None
    if images := find_ome(tiff, "Pixels"):
        ome = images[min(image, len(images) - 1)]
        interval, seconds = ome.get("TimeIncrement"), ome.get("TimeIncrementUnit", "s")
        bits = _positive(ome.get("SignificantBits"))
        if "PhysicalSizeX" in ome:
            unit = ome.get("PhysicalSizeXUnit", "µm")
            *size, spacing = (
                _positive(ome.get(key)) if ome.get(f"{key}Unit", "µm") == unit else None
                for key in ("PhysicalSizeY", "PhysicalSizeX", "PhysicalSizeZ")
            )
    if white := page.tags.valueof("WhiteLevel"):
        bits = int(np.max(white)).bit_length()
    has_size = len(size) == 2 and all(size)
    return {
        "pixel_size": tuple(size) if has_size else None,
        "unit": unit if has_size else None,
        "slice_spacing": _positive(spacing),
        "frame_interval": _positive(interval, SECONDS.get(seconds, 0)),
        "playback_rate": _positive(said.get("fps")),
        "significant_bits": bits and int(bits),
    }


def find_bayer(page: Any) -> str | None:
    pattern = page.tags.valueof(33422, ())  # CFAPattern
    if page.photometric != CFA or sorted(pattern) != [0, 1, 1, 2]:
        return None
    corner = page.tags.valueof("ActiveArea", (0, 0))[:2]  # where the pattern starts
    colours = np.roll(np.reshape([*pattern], (2, 2)), corner, (0, 1))
    return "".join("rgb"[colour] for colour in colours.flat)
