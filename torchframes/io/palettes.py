"""Whether a palette image or video is read as its colours or as its indices."""

import numpy as np

from .reader import Array, Reader

PALETTES = ("colors", "indices")


def is_gray(entries: Array) -> bool:
    """`entries` has a row of three components for each index."""
    return bool((entries == entries[:, :1]).all())


def needs_lookup(reader: Reader, entries: Array, palette: str | None) -> bool:
    """Whether to replace indices by colours. Where index i shows the grey i, the two are equal."""
    if palette == "indices" or (entries == np.arange(len(entries))[:, None]).all():
        return False
    if palette is None:
        raise reader.error(
            'its pixels are indices into a palette; pass palette="colors" for the picture, or '
            'palette="indices" for labels'
        )
    return True
