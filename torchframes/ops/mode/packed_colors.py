"""Packs each pixel's colour into one integer, so that the mode filter votes on whole colours."""

import torch
from torch import Tensor

from ...core.layout import value_range
from .mode_filter import label_bits


class PackedColors:
    """Converts between `(..., channels, H, W)` frames and `(..., H, W)` integers.

    The integers sort by the first channel, then the second, and so on. The `bitshift` lowest bits
    of every channel come last, so that one larger shift of the integer drops them all.
    """

    def __init__(self, channels: int, dtype: torch.dtype, bitshift: int) -> None:
        self._channels, self._dtype = channels, dtype
        bits = min(label_bits(dtype), 64 // channels)
        if bitshift >= bits:
            raise ValueError(
                f"bitshift must be from 0 to {bits - 1} for these colours, got {bitshift}"
            )
        self._is_too_wide = bits < label_bits(dtype)
        self._lowest = 0 if self._is_too_wide else int(value_range(dtype)[0])
        self._highest = self._lowest + 2**bits - 1
        self._packed = torch.int32 if channels * bits <= 32 else torch.int64
        self.bitshift = channels * bitshift
        # The integer's bit fields, highest first, each as (channel, first bit in the channel,
        # length).
        self._fields = [(channel, bitshift, bits - bitshift) for channel in range(channels)]
        self._fields += [(channel, 0, bitshift) for channel in range(channels) if bitshift]
        # Flipping the sign bit makes signed integers sort as unsigned ones would.
        self._sign_bit = torch.iinfo(self._packed).min

    def pack(self, frames: Tensor) -> Tensor:
        packed = frames.new_zeros(frames.select(-3, 0).shape, dtype=self._packed)
        for channel, first, length in self._fields:
            values = frames.select(-3, channel).to(self._packed) - self._lowest
            if self._is_too_wide and ((values < 0) | (values > self._highest)).any():
                raise ValueError(
                    f"to vote as whole colours, {self._channels} channels must hold values from 0 "
                    f"to {self._highest:,}; filter one channel at a time"
                )
            packed <<= length
            packed |= (values >> first) & (2**length - 1)
        return packed ^ self._sign_bit

    def pack_gray(self, value: int | None) -> int | None:
        """The colour with `value` in every channel, or None if no pixel can have it."""
        if value is None or not self._lowest <= value <= self._highest:
            return None
        return int(self.pack(torch.full((self._channels, 1, 1), value, device="cpu")))

    def unpack(self, packed: Tensor) -> Tensor:
        packed = packed ^ self._sign_bit
        planes = [torch.full_like(packed, self._lowest) for _ in range(self._channels)]
        for channel, first, length in reversed(self._fields):
            planes[channel] += (packed & (2**length - 1)) << first
            packed >>= length
        return torch.stack(planes, -3).to(self._dtype)
