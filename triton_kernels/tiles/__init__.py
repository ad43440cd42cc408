"""The GPU kernels of tile statistics."""

from .differences import plan_tile_differences
from .histograms import plan_tile_histograms
from .sharpness import plan_tile_sharpness
from .stats_plan import plan_tile_stats

__all__ = [
    "plan_tile_differences",
    "plan_tile_histograms",
    "plan_tile_sharpness",
    "plan_tile_stats",
]
