"""The ops as modules, for models and for torchvision's `Compose`."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ._samples import map_frames, map_labels
from .ops import accumulation_stats, checks, mode_filter, tiles, tiling
from .ops.stats import Stats
from .ops.tiling import Pair

__all__ = ["FrameStats", "ModeFilter", "TileMeans", "TileStats", "WindowMean"]


class _Transform(nn.Module):
    """`forward` takes a tensor and is scriptable. An eager call also takes images and samples."""

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        call = super().__call__
        if named or (len(inputs) == 1 and type(inputs[0]) in (Tensor, Proxy)):
            return call(*inputs, **named)
        return self._map(call, inputs[0] if len(inputs) == 1 else inputs)

    def _map(self, call: Any, sample: Any) -> Any:
        return map_frames(call, sample)


class _TileTransform(_Transform):
    grid: list[int] | None
    tile: list[int] | None
    if TYPE_CHECKING:  # TorchScript would not move a buffer that is declared optional
        mask: Tensor | None

    def __init__(self, grid: Pair = None, tile: Pair = None, mask: Tensor | None = None) -> None:
        super().__init__()
        self.grid = tiling.as_pair("grid", grid)
        self.tile = tiling.as_pair("tile", tile)
        tiling.check_pairs(self.grid, self.tile)
        checks.check_tensors(mask=mask)
        self.register_buffer("mask", mask)

    def extra_repr(self) -> str:
        if self.tile is not None:
            return f"tile={tuple(self.tile)}"
        return f"grid={tuple(self.grid or tiling.DEFAULT_GRID)}"


class TileMeans(_TileTransform):
    """`torchframes.tile_means`. The mask is a buffer, so it moves with the module."""

    def forward(self, frames: Tensor) -> Tensor:
        means: Tensor = torch.ops.torchframes.tile_means(frames, self.grid, self.tile, self.mask)
        return means


class TileStats(_TileTransform):
    """`torchframes.tile_stats`. The mask is a buffer, so it moves with the module."""

    def __init__(
        self, grid: Pair = None, tile: Pair = None, mask: Tensor | None = None, correction: int = 0
    ) -> None:
        super().__init__(grid, tile, mask)
        self.correction: int = checks.as_integer("correction", correction)
        checks.check_correction(self.correction)

    def forward(self, frames: Tensor) -> Stats:
        return tiles.tile_stats(frames, self.grid, self.tile, self.mask, self.correction)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, correction={self.correction}"


class FrameStats(_Transform):
    """`torchframes.frame_stats`. The mask is a buffer, so it moves with the module."""

    if TYPE_CHECKING:
        mask: Tensor | None

    def __init__(self, mask: Tensor | None = None, correction: int = 0) -> None:
        super().__init__()
        checks.check_tensors(mask=mask)
        self.register_buffer("mask", mask)
        self.correction: int = checks.as_integer("correction", correction)
        checks.check_correction(self.correction)

    def forward(self, frames: Tensor) -> Stats:
        return accumulation_stats.frame_stats(frames, self.mask, self.correction)

    def extra_repr(self) -> str:
        return f"correction={self.correction}"


class WindowMean(_Transform):
    """`torchframes.window_mean`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size: int = checks.as_integer("size", size)
        accumulation_stats.check_window_size(self.size)

    def forward(self, frames: Tensor) -> Tensor:
        return accumulation_stats.window_mean(frames, self.size)

    def extra_repr(self) -> str:
        return f"size={self.size}"


class ModeFilter(_Transform):
    """`torchframes.mode_filter`. In a sample with torchvision `Mask`s, it filters only those."""

    ignore: int | None

    def __init__(
        self, radius: int = 1, bitshift: int = 0, min_count: int = 1, ignore: int | None = None
    ) -> None:
        super().__init__()
        settings = mode_filter.as_settings(radius, bitshift, min_count, ignore)
        self.radius, self.bitshift, self.min_count, self.ignore = settings
        mode_filter.check_settings(self.radius, self.bitshift, self.min_count)

    def forward(self, frames: Tensor) -> Tensor:
        modes: Tensor = torch.ops.torchframes.mode_filter(
            frames, self.radius, self.bitshift, self.min_count, self.ignore
        )
        return modes

    def _map(self, call: Any, sample: Any) -> Any:
        return map_labels(call, sample)

    def extra_repr(self) -> str:
        names = "radius", "bitshift", "min_count", "ignore"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
