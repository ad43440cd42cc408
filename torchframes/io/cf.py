"""Packed and missing values, as the CF conventions of netCDF state them in attributes."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from .reader import Array


class CfScaling:
    def __init__(self, attributes: Mapping[str, Any], stored: np.dtype[Any]) -> None:
        is_unsigned = stored.kind == "i" and attributes.get("_Unsigned") in ("true", b"true")
        self._raw = np.dtype(f"u{stored.itemsize}") if is_unsigned else stored
        marks = [attributes.get(name) for name in ("_FillValue", "missing_value")]
        if isinstance(marks[0], str) and marks[0].endswith("="):  # as xarray writes it in Zarr 3
            marks[0] = np.frombuffer(base64.b64decode(marks[0]), "<f8")
        values = [value for mark in marks if mark is not None for value in np.ravel(mark)]
        self._missing = [np.array(value).astype(stored) for value in values if value == value]
        scale, offset = (attributes.get(name) for name in ("scale_factor", "add_offset"))
        self._scale, self._offset = 1 if scale is None else scale, 0 if offset is None else offset
        stated = [np.asarray(number).dtype for number in (scale, offset) if number is not None]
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
