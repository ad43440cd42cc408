"""Brings the cards of an input up to date for a result."""

import re
from typing import Any

from ..fits_cards import card
from ..muting import muted

# Cards about how the input was stored, values that have changed, and distortions in other HDUs.
STALE = re.compile(
    r"SIMPLE|XTENSION|BITPIX|NAXIS\d*|EXTEND|[PG]COUNT|GROUPS|EXT(NAME|VER|LEVEL)|INHERIT|NEXTEND|"
    r"BSCALE|BZERO|Z?BLANK|CHECKSUM|DATASUM|DATA(MIN|MAX|MEAN|MEDN|RMS)|DATE|END|"
    r"C[PQ](DIS|ERR)\d|D[PQ]\d.*|D2IM.*"
)
# The groups are the axes that a card of the WCS is about.
WCS = re.compile(
    r"(?:C(?:TYPE|UNIT|RVAL|RPIX|DELT|ROTA|NAME|RDER|SYER)|LTV)(\d)[A-Z]?|"
    r"(?:PC|CD|LTM)(\d)_(\d)[A-Z]?|P[CD]00(\d)00(\d)|P[VS](\d)_\d+[A-Z]?"
)
MOSAIC = ("BAYERPAT", "XBAYROFF", "YBAYROFF", "COLORTYP")
GEOMETRY = re.compile(
    r"[AB]P?_(ORDER|DMAX|\d+_\d+)|(DATA|TRIM|BIAS|CCD|DET)SEC|[XY](PIXSZ|BINNING)|"
    + "|".join(MOSAIC)
)


def _is_writable(each: Any) -> bool:
    """It mends the card if astropy can."""
    try:
        each.verify("silentfix+exception")
        return bool(each.image.isascii() and each.image.isprintable())
    except Exception:  # astropy raises several types
        return False


def cards_for(header: Any, shape: tuple[int, ...]) -> Any:
    """The cards that hold for an array of this shape, apart from those of its structure.

    An axis keeps its WCS if it has the length that the header states, as do all before it.
    """
    differs = [card(header, f"NAXIS{n}") != size for n, size in enumerate(shape[::-1], 1)]
    kept = differs.index(True) if any(differs) and "NAXIS1" in header else len(shape)
    if kept < 2:  # The WCS of columns is of no use without that of rows.
        kept = 0

    def holds(key: str) -> bool:
        if found := WCS.fullmatch(key):
            return max(int(axis) for axis in found.groups() if axis) <= kept
        if key.startswith("WCSAXES"):
            return card(header, key) in range(kept + 1)
        return not STALE.fullmatch(key) and (kept > 0 or not GEOMETRY.fullmatch(key))

    with muted("astropy"):
        cards = header.copy().cards
        return type(header)([each for each in cards if _is_writable(each) and holds(each.keyword)])
