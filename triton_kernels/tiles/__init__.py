"""The GPU kernels of tile statistics."""

from .plan import find_plan, reduce_tiles

__all__ = ["find_plan", "reduce_tiles"]
