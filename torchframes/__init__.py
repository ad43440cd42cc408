"""Exact statistics of camera and video frames, as PyTorch ops that run at the speed of memory.

Importing the package registers `torch.ops.torchframes`. The public interface is what `__all__`
lists here and in the modules that it names; everything else may change.
"""

from . import export, transforms
from .accumulator.frame_accumulator import FrameAccumulator
from .frames import as_frames
from .ops.accumulation import accumulate_, running_mean_
from .ops.accumulation_stats import frame_stats, window_mean
from .ops.stats import Stats
from .ops.tiles import tile_means, tile_stats

__version__ = "0.1.0"

__all__ = [
    "FrameAccumulator",
    "Stats",
    "accumulate_",
    "as_frames",
    "export",
    "frame_stats",
    "running_mean_",
    "tile_means",
    "tile_stats",
    "transforms",
    "window_mean",
]
