"""The CPU kernels of the mode filter."""

from .kernel import plan_mode_filter

__all__ = ["plan_mode_filter"]
