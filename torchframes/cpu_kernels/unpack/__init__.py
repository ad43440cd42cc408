"""The CPU kernel that unpacks 10- and 12-bit pixels."""

from .kernel import plan_unpack

__all__ = ["plan_unpack"]
