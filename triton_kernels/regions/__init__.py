"""The GPU kernels of statistics of labelled regions and of boxes."""

from .boxes import plan_box_stats
from .label_plan import plan_region_stats

__all__ = ["plan_box_stats", "plan_region_stats"]
