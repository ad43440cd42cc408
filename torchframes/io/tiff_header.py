"""What a TIFF file says of its pixels, in its tags and in ImageJ's or OME's metadata."""

import contextlib
import html
import json
import math
import re
from typing import Any

import numpy as np

SECONDS = {"s": 1, "sec": 1, "ms": 1e-3, "msec": 1e-3, "µs": 1e-6, "us": 1e-6, "min": 60, "h": 3600}
IMAGEJ_COUNTS = {"T": "frames", "Z": "slices", "C": "channels"}
CFA = 32803  # the PhotometricInterpretation of a mosaic
UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "µm"}  # by ResolutionUnit


def shaped_metadata(page: Any) -> dict[str, Any]:
    """What tifffile wrote of the array that begins with this page."""
    if (text := page.shaped_description or "").startswith("{"):
        return dict(json.loads(text))
    return {"shape": list(map(int, re.findall(r"\d+", text)))} if text else {}


def ome_images(tiff: Any) -> list[dict[str, str]]:
    """The attributes of each Pixels element."""
    tags = re.findall(r"<(?:\w+:)?Pixels\s[^>]*", tiff.ome_metadata or "")
    return [dict(re.findall(r"(\w+)\s*=\s*[\"']([^\"']*)", html.unescape(tag))) for tag in tags]


def _positive(value: Any, scale: float = 1) -> float | None:
    with contextlib.suppress(TypeError, ValueError):
        return number if 0 < (number := float(value) * scale) < math.inf else None
    return None


def read_header(tiff: Any, page: Any, image: int) -> dict[str, Any]:
    """`image` is the number of the series."""
    said = tiff.imagej_metadata or shaped_metadata(page)
    unit = str(said.get("unit") or UNITS.get(page.resolutionunit, "pixel"))
    unit = re.sub(r"\\u([0-9A-F]{4})", lambda code: chr(int(code[1], 16)), unit)  # ImageJ's escape
    is_stated = unit != "pixel" and "XResolution" in page.tags
    size = [_positive(per_unit and 1 / per_unit) for per_unit in page.resolution[::-1] if is_stated]
    interval, seconds = said.get("finterval"), said.get("tunit", "s")
    spacing, bits = said.get("spacing"), None
    if images := ome_images(tiff):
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
    pattern = page.tags.valueof(33422, ())
    if page.photometric != CFA or sorted(pattern) != [0, 1, 1, 2]:
        return None
    corner = page.tags.valueof("ActiveArea", (0, 0))[:2]  # where the pattern starts
    return "".join("rgb"[n] for n in np.roll(np.reshape([*pattern], (2, 2)), corner, (0, 1)).flat)
