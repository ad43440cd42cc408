"""What the cards of a FITS header say about its pixels."""

from typing import Any, NamedTuple

import numpy as np

from .reader import Array

COLOR_AXIS, FRAME_AXIS = "RGB", "FRAME"  # What we write as CTYPE3, to say what the third axis is
STORED_DTYPES = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}


def card(header: Any, key: str, default: Any = None) -> Any:
    """The value of an optional card. A malformed one counts as absent."""
    from astropy.io.fits import VerifyError

    try:
        return header.get(key, default)
    except VerifyError:
        return default


def is_bottom_up(header: Any) -> bool | None:
    order = str(card(header, "ROWORDER")).strip().upper()
    return {"BOTTOM-UP": True, "TOP-DOWN": False}.get(order)


def bayer_of(header: Any, height: int) -> str | None:
    """The mosaic of the stored rows. BAYERPAT starts at the picture's top, as Siril reads it."""
    pattern = str(card(header, "BAYERPAT")).strip().lower()
    try:
        x, y = (int(float(card(header, key) or 0)) for key in ("XBAYROFF", "YBAYROFF"))
    except ValueError:
        return None
    if pattern not in ("rggb", "bggr", "grbg", "gbrg"):
        return None
    y += height - 1 if is_bottom_up(header) else 0
    return "".join(pattern[(y + i) % 2 * 2 + (x + j) % 2] for i in (0, 1) for j in (0, 1))


class Scaling(NamedTuple):
    """What turns stored values into physical ones. The dtypes are those that astropy gives."""

    stored: np.dtype[Any]
    scale: float
    zero: float
    blank: int | None

    @classmethod
    def of(cls, header: Any) -> "Scaling":
        bits, scale, zero = header["BITPIX"], header.get("BSCALE", 1), header.get("BZERO", 0)
        if bits not in STORED_DTYPES or not all(isinstance(n, (int, float)) for n in (scale, zero)):
            raise ValueError(f"BITPIX is {bits!r}, BSCALE is {scale!r} and BZERO is {zero!r}")
        blank = card(header, "BLANK", card(header, "ZBLANK"))
        has_blank = isinstance(blank, int) and bits > 0
        return cls(np.dtype(STORED_DTYPES[bits]), scale, zero, blank if has_blank else None)

    @property
    def is_identity(self) -> bool:
        return (self.scale, self.zero, self.blank) == (1, 0, None)

    @property
    def _flips_sign(self) -> bool:
        """FITS has no int8 and no wider unsigned integers, and stores them with an offset."""
        zero = -128 if self.stored.itemsize == 1 else 2 ** (8 * self.stored.itemsize - 1)
        return self.stored.kind != "f" and (self.scale, self.zero, self.blank) == (1, zero, None)

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.is_identity or self.stored.kind == "f":
            return self.stored.newbyteorder("=")
        if self._flips_sign:
            return np.dtype("i1" if self.stored.itemsize == 1 else f"u{self.stored.itemsize}")
        return np.dtype(np.float32 if self.stored.itemsize <= 2 else np.float64)

    def apply(self, stored: Array) -> Array:
        if self.is_identity:
            return stored
        values = np.array(stored, self.dtype)
        if self._flips_sign:
            values ^= self.dtype.type(int(self.zero))
            return values
        with np.errstate(all="ignore"):
            values *= self.scale
            values += self.zero
        if self.blank is not None:
            values[stored == self.blank] = np.nan
        return values
