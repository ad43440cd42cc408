"""The CPU kernels that reduce each tile of a frame. Start reading at `reduction.py`."""

from .differences import plan_tile_differences
from .histograms import plan_tile_histograms
from .moments import plan_tile_stats
from .sharpness import plan_tile_sharpness

__all__ = [
    "plan_tile_differences",
    "plan_tile_histograms",
    "plan_tile_sharpness",
    "plan_tile_stats",
]
