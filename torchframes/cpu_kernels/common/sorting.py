"""A radix sort of integers in scratch memory."""

from numba.core import types

from .compiler import inline
from .dtypes import PixelType
from .pointers import copy_bytes, fill_bytes, pointer

_DIGITS = 256
_COUNTER_BYTES = 8 * _DIGITS


def sorting_bytes(count: int, itemsize: int) -> int:
    """The scratch that `radix_sort` needs: a counter for each digit, then a copy of the keys."""
    return _COUNTER_BYTES + count * itemsize


@inline
def radix_sort(pixel: PixelType, address: int, count: int, scratch: int) -> None:
    """Sort `count` keys of the type `pixel.bits` in place, lowest byte first."""
    keys, unsorted = pointer(address, pixel.bits), pointer(scratch + _COUNTER_BYTES, pixel.bits)
    counters = pointer(scratch, types.int64)
    varying = 0  # the bits in which any two keys differ
    for i in range(count):
        varying |= types.int64(keys[i] ^ keys[0])
    for byte in range(pixel.itemsize):
        shift = 8 * byte
        if not varying >> shift & 255:
            continue
        # Flipping the sign bit puts negative keys first.
        sign = 128 if pixel.lowest < 0 and byte == pixel.itemsize - 1 else 0
        fill_bytes(scratch, 0, _COUNTER_BYTES)
        for i in range(count):
            counters[(types.int64(keys[i]) >> shift & 255) ^ sign] += 1
        start = 0
        for digit in range(_DIGITS):
            counters[digit], start = start, start + counters[digit]
        copy_bytes(scratch + _COUNTER_BYTES, address, count * pixel.itemsize)
        for i in range(count):
            key = unsorted[i]
            digit = (types.int64(key) >> shift & 255) ^ sign
            place = counters[digit]
            keys[place], counters[digit] = key, place + 1
