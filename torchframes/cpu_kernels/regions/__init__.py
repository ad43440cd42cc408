"""The CPU kernels for labelled regions and for boxes. Start reading at `partials.py`."""

from .boxes import plan_box_stats
from .labels import plan_region_stats

__all__ = ["plan_box_stats", "plan_region_stats"]
