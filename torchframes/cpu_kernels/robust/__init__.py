"""The CPU kernels of the median and the clipped mean."""

from .plan import plan_clipped_mean, plan_median

__all__ = ["plan_clipped_mean", "plan_median"]
