"""The GPU kernels of tile statistics."""

from .stats_plan import plan_tile_stats

__all__ = ["plan_tile_stats"]
