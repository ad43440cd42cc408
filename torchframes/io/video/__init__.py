"""Video files, decoded by PyAV."""

from .reader import READER

__all__ = ["READER"]
