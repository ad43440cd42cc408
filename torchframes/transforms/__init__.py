"""The ops as modules, for models and for torchvision's `Compose`."""

from .mode import ModeFilter
from .preprocess import Preprocess
from .regions import RegionMeans
from .temporal import FrameStats, WindowMean
from .tiles import TileHistograms, TileMeans, TileSharpness, TileStats
from .unpack import Unpack

__all__ = [
    "FrameStats",
    "ModeFilter",
    "Preprocess",
    "RegionMeans",
    "TileHistograms",
    "TileMeans",
    "TileSharpness",
    "TileStats",
    "Unpack",
    "WindowMean",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # the name that pickles and scripted models store
