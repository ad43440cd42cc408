"""Turns pixels into *keys* for sorting: their ranks (see `common/dtypes.py`).

A pixel that does not count gets the largest key, so that it sorts last.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from numba.core import cgutils, types

from ..common.compiler import Constants, inline
from ..common.dtypes import PixelType, decode, pixel_of, rank
from ..common.pointers import load
from ..common.vectors import Emit, Emitter, Number, VectorType, full, primitive, where

VECTOR_BYTES = 64


@dataclass(frozen=True)
class SortKeyConfig(Constants):
    pixel: PixelType
    result: Number
    lanes: int  # of a vector of keys
    group: int  # lanes that are worked on together in float64
    first: int  # the smallest key
    last: int  # and the largest
    clips: bool  # whether this is for the clipped mean, which leaves out NaNs and infinities


@functools.cache
def sort_key_config(dtype: torch.dtype, clips: bool) -> SortKeyConfig:
    pixel = pixel_of(dtype)
    result = types.float64 if dtype == torch.float64 else types.float32
    lanes = VECTOR_BYTES // pixel.itemsize
    return SortKeyConfig(
        pixel, result, lanes, min(lanes, 16), pixel.bits.minval, pixel.bits.maxval, clips
    )


@inline
def read_keys(
    config: SortKeyConfig, values: int, flags: int, index: int, flag: int
) -> tuple[Any, Any, Any]:
    """A vector of keys, which of them count, and which are NaNs that make the median NaN."""
    pixel = config.pixel
    keys = rank(pixel, load(values, index, pixel.bits, config.lanes))
    used = full(1, types.uint8, config.lanes) != 0
    nans = used ^ used
    if flags:
        used = load(flags, flag, types.uint8, config.lanes) != 0
    if pixel.floating and config.clips:
        used = used & (keys > pixel.lowest) & (keys < pixel.highest)
    elif pixel.floating:
        nans = used & ((keys < pixel.lowest) | (keys > pixel.highest))
    return where(used, keys, config.last), used, nans


@inline
def value_of(config: SortKeyConfig, keys: Any) -> Any:
    return decode(config.pixel, rank(config.pixel, keys), types.float64)


@inline
def midpoint(low: Any, high: Any) -> Any:
    return where(low == high, low, (low + high) * 0.5)


@primitive
def gather(address: Any, rows: VectorType, pitch: Any, dtype: Any) -> tuple[Any, Emit]:
    """Lane i of the result is the element in column i of row `rows[i]`."""
    result = VectorType(dtype.instance_type, rows.lanes)

    def emit(e: Emitter) -> Any:
        builder, vector = e.builder, e.llvm(result)(None)
        base = builder.inttoptr(e.argument(0, types.intp), e.llvm(result.dtype).as_pointer())
        starts = builder.mul(e.values[1], e.argument(2, rows))
        for lane in map(cgutils.int32_t, range(rows.lanes)):
            place = builder.gep(builder.gep(base, [lane]), [builder.extract_element(starts, lane)])
            vector = builder.insert_element(vector, builder.load(place), lane)
        return vector

    return result, emit
