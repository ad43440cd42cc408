"""The GPU kernel of `preprocess`."""

from .plan import plan_preprocess

__all__ = ["plan_preprocess"]
