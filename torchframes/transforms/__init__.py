"""The ops as modules, for models and for torchvision's `Compose`."""

from .mode import ModeFilter
from .preprocess import Preprocess
from .temporal import FrameStats, WindowMean
from .tiles import TileMeans, TileStats

__all__ = ["FrameStats", "ModeFilter", "Preprocess", "TileMeans", "TileStats", "WindowMean"]

for _name in __all__:
    globals()[_name].__module__ = __name__  # the name that pickles and scripted models store
