"""The CPU kernels of sums, statistics and window means over time. Start at `groups.py`."""

from .plan import plan_add, plan_moments, plan_stats, plan_window_mean

__all__ = ["plan_add", "plan_moments", "plan_stats", "plan_window_mean"]
