"""The CPU kernels that reduce each tile of a frame. Start reading at `reduction.py`."""

from .moments import plan_tile_stats

__all__ = ["plan_tile_stats"]
