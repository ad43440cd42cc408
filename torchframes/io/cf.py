"""Packed and missing values, as the CF conventions of netCDF state them in attributes."""

import base64
import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from .reader import Array


def _numbers(attribute: Any) -> Array:
    """Empty unless it holds numbers, since other files use the same names for other things."""
    values = np.ravel(attribute)
    if values.dtype.kind in "SU":
        with contextlib.suppress(ValueError):
            values = values.astype("f8")
    return values if values.dtype.kind in "iuf" else np.empty(0)


class CfScaling:
    def __init__(self, attributes: Mapping[str, Any], stored: np.dtype[Any]) -> None:
        is_unsigned = stored.kind == "i" and attributes.get("_Unsigned") in ("true", b"true")
        self._raw = np.dtype(f"u{stored.itemsize}") if is_unsigned else stored
        fill = attributes.get("_FillValue")
        if isinstance(fill, str) and fill.endswith("="):  # as xarray writes it in Zarr 3
            fill = np.frombuffer(base64.b64decode(fill), "<f8")
        marks = [*_numbers(fill), *_numbers(attributes.get("missing_value"))]
        self._missing = [mark for mark in marks if not np.isnan(mark)]
        if is_unsigned or stored.kind == "f":  # the marks may be stated in a wider type
            self._missing = [mark.astype(stored) for mark in self._missing]
        scale, offset = (_numbers(attributes.get(name)) for name in ("scale_factor", "add_offset"))
        self._scale = scale[0] if scale.size == 1 else 1
        self._offset = offset[0] if offset.size == 1 else 0
        stated = [number.dtype for number in (scale, offset) if number.size == 1]
        self._is_float = bool(stated or self._missing)
        self.dtype = np.result_type(self._raw, "f4", *stated) if self._is_float else self._raw
        self.is_plain = not (self._is_float or is_unsigned)

    def apply(self, stored: Array) -> Array:
        values = stored.astype(self._raw, copy=False).astype(self.dtype, copy=self._is_float)
        if self._scale != 1:
            values *= self._scale
        if self._offset:
            values += self._offset
        for mark in self._missing:
            values[stored == mark] = np.nan
        return values
