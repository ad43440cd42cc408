"""A radix sort of integers, one byte at a time from the lowest."""

from typing import Any, NamedTuple

from numba.core.types import int64

from .compiler import inline
from .pointers import fill_bytes, read, read_int, write
from .vectors import Number

COUNTER_BYTES = 8 * 256  # for each byte of a key


class SortOrder(NamedTuple):
    """What items are sorted by."""

    keys: int  # 0 for their own value, or else the address of an int64 array that they index
    key_bytes: int
    signed: bool


@inline
def _key(order: SortOrder, item: int) -> Any:
    return read(order.keys, item, int64) if order.keys else item


@inline
def radix_sort(
    dtype: Number, items: int, count: int, order: SortOrder, spare: int, counters: int
) -> int:
    """Sort `count` items, and return where they end up: at `items` or at `spare`.

    `counters` is the address of `COUNTER_BYTES * order.key_bytes` of scratch.
    """
    # Count the digits of all bytes in one pass, so that the CPU can overlap the increments.
    fill_bytes(counters, 0, COUNTER_BYTES * order.key_bytes)
    for i in range(count):
        key = _key(order, read_int(items, i, dtype))
        for byte in range(order.key_bytes):
            at = 256 * byte + (key >> 8 * byte & 255)
            write(counters, at, int64, read(counters, at, int64) + 1)
    for byte in range(order.key_bytes):
        places, shift = counters + byte * COUNTER_BYTES, 8 * byte
        if read(places, _key(order, read_int(items, 0, dtype)) >> shift & 255, int64) == count:
            continue  # all keys have the same digit
        start, sign = 0, 128 if order.signed and byte == order.key_bytes - 1 else 0
        for digit in range(256):
            size = read(places, digit ^ sign, int64)
            write(places, digit ^ sign, int64, start)
            start += size
        for i in range(count):
            item = read_int(items, i, dtype)
            digit = _key(order, item) >> shift & 255
            place = read(places, digit, int64)
            write(spare, place, dtype, item)
            write(places, digit, int64, place + 1)
        items, spare = spare, items
    return items
