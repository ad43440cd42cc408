"""The CPU kernels of tile statistics."""

from .kernel import plan_tile_stats

__all__ = ["plan_tile_stats"]
