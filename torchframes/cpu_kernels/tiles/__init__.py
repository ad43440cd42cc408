"""The CPU kernels of tile statistics."""

from .kernel import find_plan, reduce_tiles

__all__ = ["find_plan", "reduce_tiles"]
