"""The GPU kernel of `unpack`."""

from .kernel import plan_unpack

__all__ = ["plan_unpack"]
