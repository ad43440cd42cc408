"""Histograms, Bayer zones, differences, sharpness, regions and boxes beside their peers."""

from .throughput import TITLE, measure

__all__ = ["TITLE", "measure"]
