"""What the transforms and the chunked calls take from the tile ops."""

from .means import compute_means, fake_means, means_backward, reference_means
from .statistics import tile_stats
from .tiling import Sizes

__all__ = [
    "Sizes",
    "compute_means",
    "fake_means",
    "means_backward",
    "reference_means",
    "tile_stats",
]
