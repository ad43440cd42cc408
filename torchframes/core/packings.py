"""How cameras pack pixels of 10 or 12 bits into bytes."""

from typing import NamedTuple


class BitField(NamedTuple):
    """Some bits of a pixel. Bit 0 of a group is the lowest bit of its first byte."""

    start: int  # in the group
    length: int
    shift: int  # to their place in the pixel


class Packing(NamedTuple):
    """A row is a sequence of groups, each of the fewest pixels that fill whole bytes."""

    bit_depth: int
    group_bytes: int
    pixels: tuple[tuple[BitField, ...], ...]  # of a group. No field crosses from a byte to the next


def _mipi(depth: int, count: int) -> Packing:
    """MIPI CSI-2 has a byte for each pixel's high bits, and then one for all their low bits."""
    low = depth - 8
    pixels = [
        (BitField(8 * i, 8, low), BitField(8 * count + low * i, low, 0)) for i in range(count)
    ]
    return Packing(depth, count + 1, tuple(pixels))


def _genicam(depth: int, count: int) -> Packing:
    """GenICam has one pixel after the other, with the lowest bit first."""
    pixels = []
    for start in range(0, depth * count, depth):
        low = 8 - start % 8
        pixels.append((BitField(start, low, 0), BitField(start + low, depth - low, low)))
    return Packing(depth, count + 1, tuple(pixels))


PACKINGS = {
    "mipi10": _mipi(10, 4),
    "mipi12": _mipi(12, 2),
    "mono10p": _genicam(10, 4),
    "mono12p": _genicam(12, 2),
}
