"""The GPU kernels of the median and the clipped mean."""

from .kernel import plan_clipped_mean, plan_median

__all__ = ["plan_clipped_mean", "plan_median"]
