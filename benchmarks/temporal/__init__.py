"""The temporal ops beside their peers."""

from .throughput import TITLE, measure

__all__ = ["TITLE", "measure"]
