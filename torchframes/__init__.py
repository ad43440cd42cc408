"""Exact statistics of camera and video frames, as PyTorch ops that run at the speed of memory.

Importing the package registers `torch.ops.torchframes`. The public interface is what `__all__`
lists here and in the modules that it names; everything else may change.
"""

from . import distributed, export, transforms
from .accumulator.frame_accumulator import FrameAccumulator
from .frames import as_frames
from .io.frame_file import FrameFile
from .io.opening import open_frames
from .memory.pinned import device_view, pin, pinned_bytes, pinned_empty, set_pinned_limit
from .ops.accumulation import accumulate_, running_mean_
from .ops.accumulation_stats import frame_stats, window_mean
from .ops.alignment import estimate_shifts
from .ops.chunked import chunked_accumulate_, chunked_tile_means
from .ops.mode_filter import mode_filter
from .ops.robust import clipped_mean, frame_median
from .ops.stats import Stats
from .ops.strips import chunked_clipped_mean, chunked_frame_median
from .ops.tiles import tile_means, tile_stats
from .streaming.chunks import chunks
from .streaming.mapping import map_chunks
from .streaming.pipeline import Pipeline
from .streaming.prefetch import prefetch
from .streaming.ring import FrameRing

__version__ = "0.1.0"

__all__ = [
    "FrameAccumulator",
    "FrameFile",
    "FrameRing",
    "Pipeline",
    "Stats",
    "accumulate_",
    "as_frames",
    "chunked_accumulate_",
    "chunked_clipped_mean",
    "chunked_frame_median",
    "chunked_tile_means",
    "chunks",
    "clipped_mean",
    "device_view",
    "distributed",
    "estimate_shifts",
    "export",
    "frame_median",
    "frame_stats",
    "map_chunks",
    "mode_filter",
    "open_frames",
    "pin",
    "pinned_bytes",
    "pinned_empty",
    "prefetch",
    "running_mean_",
    "set_pinned_limit",
    "tile_means",
    "tile_stats",
    "transforms",
    "window_mean",
]
