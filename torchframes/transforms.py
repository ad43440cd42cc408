"""The ops as modules, for models and for torchvision's `Compose`."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .core import annotations, samples
from .core.interop import is_pil_image
from .cpu_kernels import workers
from .ops.common import checks
from .ops.common.stats import Stats
from .ops.mode import mode_filter
from .ops.mode.packed_colors import PackedColors
from .ops.preprocess import arguments, function
from .ops.temporal import pixel_stats
from .ops.tiles import tile_ops, tiling
from .ops.tiles.tiling import Pair

__all__ = ["FrameStats", "ModeFilter", "Preprocess", "TileMeans", "TileStats", "WindowMean"]


@torch.fx.wrap  # fx cannot branch on a dtype, so it records the whole call
def _scaled(values: Tensor, frames: Tensor) -> Tensor:
    """Divide `values` by the highest value of the dtype of `frames`, if those are integers."""
    if frames.is_floating_point():
        return values
    if frames.dtype == torch.bool:
        return values.float()
    # TorchScript has no torch.iinfo.
    sign_bits = 0 if frames.dtype in (torch.uint8, torch.uint16, torch.uint32) else 1
    highest: float = 2.0 ** (8 * frames.element_size() - sign_bits) - 1
    return values.float() / highest


def _scaled_stats(stats: Stats, frames: Tensor) -> Stats:
    """The statistics that the frames would have as floats from 0 to 1."""
    is_empty = stats.count == 0
    return Stats(
        _scaled(stats.mean, frames),
        _scaled(stats.std, frames),
        _scaled(stats.min, frames).masked_fill(is_empty, float("inf")),
        _scaled(stats.max, frames).masked_fill(is_empty, float("-inf")),
        stats.count,
    )


def _holds_integers(value: Tensor) -> bool:
    tensor = samples.as_tensor(value)
    return not tensor.is_floating_point() and tensor.dtype != torch.bool


class _Transform(nn.Module):
    """The base of all transforms.

    `forward` takes one tensor and can be scripted. An eager call also takes images and whole
    samples, which `_map` takes apart.
    """

    _family = ""  # of the kernels that it runs

    def __init__(self) -> None:
        super().__init__()
        workers.preload_for(self, self._family)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        workers.preload_for(self, self._family)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to` and `cuda` end here. A module that moves to a GPU needs no CPU kernels."""
        if not fn(torch.empty(0, device="cpu")).is_cpu:
            workers.forget(self)
        return super()._apply(fn, recurse)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if not inputs and "frames" in named:
            inputs = (named.pop("frames"),)
        if named or (len(inputs) == 1 and type(inputs[0]) in (Tensor, Proxy)):
            return super().__call__(*inputs, **named)
        return self._map(inputs[0] if len(inputs) == 1 else inputs)

    def _map(self, sample: Any) -> Any:
        raise NotImplementedError

    def _run(self, frames: Tensor, **settings: Any) -> Any:
        """Call `forward` and its hooks. `settings` replace attributes for this call only."""
        module = self
        if settings:
            module = copy.copy(self)  # other threads may be calling this module
            vars(module).update(settings)
        return nn.Module.__call__(module, frames)


class _AveragingTransform(_Transform):
    """A transform that averages, so its results are floats whatever the dtype of the frames."""

    scale: bool | None

    def __init__(self, scale: bool | None) -> None:
        super().__init__()
        if scale is not None:
            checks.check_flag("scale", scale)
        self.scale = scale

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of version 0.1 have no `scale`. That version always kept the frames' scale.
        super().__setstate__({"scale": False} | state)

    def _map(self, sample: Any) -> Any:
        return samples.map_frames(self._transform, sample, self._follow)

    def _transform(self, value: Any) -> Any:
        self._check(value)
        return self._run(samples.as_tensor(value))

    def _follow(self, value: Any, frames: list[Any]) -> Any:
        """Update a value of the sample that is not frames, such as a mask or boxes."""
        return value

    def _check(self, value: Any) -> None:
        name, kind = type(self).__name__, type(value).__name__
        is_mask = samples.is_tv_tensor(value, "Mask")
        if samples.is_annotation(value) and (not is_mask or _holds_integers(value)):
            raise TypeError(
                f"{name} got a {kind} without its image; pass both in one call, or pass "
                "data.as_subclass(torch.Tensor) to average its values"
            )
        is_marked = samples.is_tv_tensor(value, "Image", "Video")
        if self.scale is None and is_marked and _holds_integers(value):
            raise ValueError(
                f"{name} turns this {value.dtype} {kind} into floats, which torchvision expects "
                "to lie from 0 to 1; make it with scale=True for that range, or with scale=False "
                "to keep the frames' scale"
            )

    def _scale_repr(self) -> str:
        return "" if self.scale is None else f", scale={self.scale}"


class _TileTransform(_AveragingTransform):
    _family = "tiles"
    grid: list[int] | None
    tile: list[int] | None
    scale: bool | None  # repeated, since TorchScript reads the annotations of one class only
    if TYPE_CHECKING:  # TorchScript would not move a buffer that is declared optional
        mask: Tensor | None

    def __init__(
        self,
        grid: Pair = None,
        tile: Pair = None,
        mask: Tensor | None = None,
        *,
        scale: bool | None = None,
        narrow: bool = False,
    ) -> None:
        super().__init__(scale)
        self.grid = tiling.as_pair("grid", grid)
        self.tile = tiling.as_pair("tile", tile)
        tiling.check_pairs(self.grid, self.tile)
        checks.check_tensors(mask=mask)
        self.register_buffer("mask", mask)
        checks.check_flag("narrow", narrow)
        self.narrow = narrow

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"narrow": False} | state)  # pickles of version 0.1 lack it

    def _transform(self, value: Any) -> Any:
        if is_pil_image(value) and value.width <= checks.MAX_CHANNELS:
            # a PIL image's layout is never in doubt
            return self._run(samples.as_tensor(value), narrow=True)
        return super()._transform(value)

    def _follow(self, value: Any, frames: list[Any]) -> Any:
        return samples.follow_image(value, frames, self._move)

    def _move(self, annotation: Any, size: Sequence[int]) -> Any:
        return annotations.resize(annotation, *self._edges(size))

    def _edges(self, size: Sequence[int]) -> list[list[int]]:
        tilings, _ = tiling.resolve(size, torch.uint8, self.grid, self.tile)
        return [
            [min(length, i * axis.extent // axis.tiles) for i in range(axis.tiles + 1)]
            for axis, length in zip(tilings, size, strict=True)
        ]

    def extra_repr(self) -> str:
        name = "grid" if self.tile is None else "tile"
        pair = tuple(self.tile or self.grid or tiling.DEFAULT_GRID)
        return f"{name}={pair}{self._scale_repr()}" + (", narrow=True" if self.narrow else "")


class TileMeans(_TileTransform):
    """`tile_means` as a module. A sample's masks, boxes and key points shrink with its image.

    Args:
        grid: The number of tiles, as one integer or (rows, columns). The default is 32 by 32.
        tile: The size of a tile, instead of `grid`.
        mask: Bools that broadcast to the frames. It is a buffer, so it moves with the module.
        scale: True divides the means of integer frames by their dtype's highest value, as
            torchvision's `ToDtype(scale=True)` does. False keeps the frames' scale. So does None,
            but it refuses an integer `tv_tensors.Image` or `Video`.
        narrow: True if the frames really are at most 4 pixels wide, and not channels-last.

    Example:
        >>> shrink = torchframes.transforms.TileMeans(tile=4, scale=True)
        >>> shrink(torch.full((4, 8), 255, dtype=torch.uint8))
        tensor([[1., 1.]])
    """

    def forward(self, frames: Tensor) -> Tensor:
        means: Tensor = torch.ops.torchframes.tile_means(
            frames, self.grid, self.tile, self.mask, self.narrow
        )
        return _scaled(means, frames) if self.scale is True else means


class TileStats(_TileTransform):
    """`tile_stats` as a module. It takes samples as `TileMeans` does, and returns `Stats`.

    Args:
        grid, tile, mask, narrow: As for `TileMeans`.
        correction: The variance divides by `count - correction`.
        scale: As for `TileMeans`. With True, `min` and `max` are scaled too and become floats.

    Example:
        >>> frame = torch.tensor([[0, 10, 20, 20]], dtype=torch.uint8)
        >>> torchframes.transforms.TileStats(tile=2)(frame).std
        tensor([[5., 0.]])
    """

    def __init__(
        self,
        grid: Pair = None,
        tile: Pair = None,
        mask: Tensor | None = None,
        correction: int = 0,
        *,
        scale: bool | None = None,
        narrow: bool = False,
    ) -> None:
        super().__init__(grid, tile, mask, scale=scale, narrow=narrow)
        self.correction: int = checks.as_integer("correction", correction)
        checks.check_correction(self.correction)

    def forward(self, frames: Tensor) -> Stats:
        stats = tile_ops.tile_stats(
            frames, self.grid, self.tile, self.mask, self.correction, self.narrow
        )
        return _scaled_stats(stats, frames) if self.scale is True else stats

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, correction={self.correction}"


class _TimeTransform(_AveragingTransform):
    _family = "temporal"

    def _check(self, value: Any) -> None:
        """Refuse an `Image` or `Video` that is not `(T, C, H, W)`, where time is first."""
        if samples.is_image(value) and (is_pil_image(value) or value.dim() != 4):
            got = "a PIL image" if is_pil_image(value) else f"the shape {checks.shown(value.shape)}"
            raise ValueError(
                f"{type(self).__name__} needs an Image or Video of the shape (T, C, H, W), but got "
                f"{got}; pass any other stack as a plain tensor with time first, such as "
                "clips.transpose(0, 1) for a batch, and wrap labels in tv_tensors.Mask"
            )
        super()._check(value)


class FrameStats(_TimeTransform):
    """`frame_stats` as a module. It takes `(T, ..., H, W)` frames and returns `Stats`.

    Args:
        mask, correction, scale: As for `TileStats`.

    Example:
        >>> frames = torch.tensor([[[10, 5]], [[20, 5]]], dtype=torch.uint8)
        >>> torchframes.transforms.FrameStats()(frames).mean
        tensor([[15.,  5.]])
    """

    if TYPE_CHECKING:
        mask: Tensor | None

    def __init__(
        self, mask: Tensor | None = None, correction: int = 0, *, scale: bool | None = None
    ) -> None:
        super().__init__(scale)
        checks.check_tensors(mask=mask)
        self.register_buffer("mask", mask)
        self.correction: int = checks.as_integer("correction", correction)
        checks.check_correction(self.correction)

    def forward(self, frames: Tensor) -> Stats:
        stats = pixel_stats.frame_stats(frames, self.mask, self.correction)
        return _scaled_stats(stats, frames) if self.scale is True else stats

    def extra_repr(self) -> str:
        return f"correction={self.correction}{self._scale_repr()}"


class WindowMean(_TimeTransform):
    """`window_mean` as a module. It takes `(T, ..., H, W)` frames.

    If a sample has masks or key points for each frame, a window keeps those of its middle frame.

    Args:
        size: The number of frames in a window.
        scale: As for `TileMeans`.

    Example:
        >>> frames = torch.tensor([0, 10, 20, 60], dtype=torch.uint8).view(4, 1, 1)
        >>> torchframes.transforms.WindowMean(2)(frames).flatten()
        tensor([ 5., 15., 40.])
    """

    def __init__(self, size: int, *, scale: bool | None = None) -> None:
        super().__init__(scale)
        self.size: int = checks.as_integer("size", size)
        pixel_stats.check_window_size(self.size)

    def forward(self, frames: Tensor) -> Tensor:
        means = pixel_stats.window_mean(frames, self.size)
        return _scaled(means, frames) if self.scale is True else means

    def _follow(self, value: Any, frames: list[Any]) -> Any:
        return samples.follow_windows(value, frames, self.size)

    def extra_repr(self) -> str:
        return f"size={self.size}{self._scale_repr()}"


class ModeFilter(_Transform):
    """`mode_filter` as a module. In a sample with torchvision `Mask`s, it filters only those.

    In a PIL image with several bands whole colours vote, and `ignore` means the colour that has
    this value in every band.

    Args:
        radius, bitshift, min_count, ignore, narrow: As for `mode_filter`.

    Example:
        >>> labels = torch.tensor([[1, 1, 2, 2], [1, 7, 2, 2], [1, 1, 2, 2]], dtype=torch.uint8)
        >>> torchframes.transforms.ModeFilter(radius=1)(labels)[1].tolist()
        [1, 1, 2, 2]
    """

    _family = "mode"
    ignore: int | None

    def __init__(
        self,
        radius: int = 1,
        bitshift: int = 0,
        min_count: int = 1,
        ignore: int | None = None,
        *,
        narrow: bool = False,
    ) -> None:
        super().__init__()
        settings = mode_filter.as_settings(radius, bitshift, min_count, ignore)
        self.radius, self.bitshift, self.min_count, self.ignore = settings
        mode_filter.check_settings(self.radius, self.bitshift, self.min_count)
        checks.check_flag("narrow", narrow)
        self.narrow = narrow

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"narrow": False} | state)  # pickles of version 0.1 lack it

    def forward(self, frames: Tensor) -> Tensor:
        modes: Tensor = torch.ops.torchframes.mode_filter(
            frames, self.radius, self.bitshift, self.min_count, self.ignore, self.narrow
        )
        return modes

    def _map(self, sample: Any) -> Any:
        return samples.map_labels(self._transform, sample)

    def _transform(self, value: Any) -> Any:
        if not is_pil_image(value):
            return self._run(samples.as_tensor(value))
        # A palette's indices are the labels.
        bands = samples.as_tensor(np.array(value)[None] if value.mode == "P" else value)
        if len(bands) == 1:
            return self._run(bands, narrow=True)  # a PIL image's layout is never in doubt
        colors = PackedColors(len(bands), bands.dtype, self.bitshift)
        settings = {"bitshift": colors.bitshift, "ignore": colors.pack_gray(self.ignore)}
        return colors.unpack(self._run(colors.pack(bands), **settings))

    def extra_repr(self) -> str:
        names = ["radius", "bitshift", "min_count", "ignore"] + (["narrow"] if self.narrow else [])
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class Preprocess(_Transform):
    """`preprocess` as a module. A sample's masks, boxes and key points follow its image.

    A PIL image in a palette or another colour space is converted to RGB. With a `mean` or `std` for
    three channels, so is a grey image or one with alpha.

    Args:
        size, fit, filter, mean, std, dtype, bit_depth, fill, narrow: As for `preprocess`.
        crop: One box `(x1, y1, x2, y2)` for all frames.
        flip: Whether to mirror all frames.
        matrix, color_range: With these the module takes YUV planes, as `module(luma, chroma)`, and
            not samples.

    Example:
        >>> prepare = torchframes.transforms.Preprocess(224, fit="crop", mean=0.5, std=0.25)
        >>> prepare(torch.zeros(3, 480, 640, dtype=torch.uint8)).shape
        torch.Size([3, 224, 224])
    """

    _family = "preprocess"
    crop: list[int] | None
    mean: list[float] | None
    std: list[float] | None
    bit_depth: int | None
    matrix: str | None
    color_range: str | None

    def __init__(
        self,
        size: function.Size,
        crop: tuple[int, int, int, int] | list[int] | None = None,
        flip: bool = False,
        fit: str = "stretch",
        filter: str = "bilinear",
        mean: function.Numbers = None,
        std: function.Numbers = None,
        dtype: torch.dtype = torch.float32,
        bit_depth: int | None = None,
        *,
        matrix: str | None = None,
        color_range: str | None = None,
        fill: float = 0.0,
        narrow: bool = False,
    ) -> None:
        super().__init__()
        self.size = function.as_size(size)
        (boxes, self.crop), (flips, self.flip) = (
            function.split_crop(crop),
            function.split_flip(flip),
        )
        if boxes is not None or flips is not None:
            raise TypeError(
                "Preprocess takes one crop (x1, y1, x2, y2) and one bool for all frames, got "
                f"crop={crop} and flip={flip}; torchframes.preprocess takes one for each frame"
            )
        self.fit, self.filter = fit, filter
        self.mean, self.std = function.as_numbers("mean", mean), function.as_numbers("std", std)
        function.check_dtype(dtype)
        self.dtype = dtype
        self.bit_depth = None if bit_depth is None else checks.as_integer("bit_depth", bit_depth)
        self.matrix, self.color_range = matrix, color_range
        self.fill: float = checks.as_real("fill", fill)
        checks.check_flag("narrow", narrow)
        self.narrow = narrow
        arguments.check_options(self._options())
        if self.crop is not None:
            arguments.check_box(self.crop, arguments.LONGEST_SIDE, arguments.LONGEST_SIDE)

    def _options(self) -> arguments.Arguments:
        names = "size", "fit", "filter", "mean", "std", "dtype", "matrix", "color_range", "fill"
        return arguments.Arguments(torch.empty(0), **{name: getattr(self, name) for name in names})

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if self.matrix is not None:  # two planes would be taken for an image and its label
            return nn.Module.__call__(self, *inputs, **named)
        return super().__call__(*inputs, **named)

    def forward(self, frames: Tensor, chroma: Tensor | None = None) -> Tensor:
        return function.preprocess(
            frames, self.size, self.crop, self.flip, self.fit, self.filter, self.mean, self.std,
            self.dtype, self.bit_depth, chroma, self.matrix, self.color_range, self.fill,
            self.narrow,
        )  # fmt: skip

    def _map(self, sample: Any) -> Any:
        return samples.map_frames(self._transform, sample, self._follow)

    def _transform(self, value: Any) -> Any:
        if samples.is_annotation(value):
            raise TypeError(
                f"Preprocess got a {type(value).__name__} without its image; pass both in one "
                "call, or pass data.as_subclass(torch.Tensor) to treat it as an image"
            )
        if not is_pil_image(value):
            return self._run(samples.as_tensor(value))
        if value.mode == "I" and self.bit_depth is None:
            raise ValueError(
                "a PIL image of the mode 'I' does not say which value is white; make Preprocess "
                "with its bit_depth, such as bit_depth=16"
            )
        bands = samples.picture_as_tensor(value, needs_rgb=self._options().channels == 3)
        if value.width <= checks.MAX_CHANNELS:
            return self._run(bands, narrow=True)  # a PIL image's layout is never in doubt
        return self._run(bands)

    def _follow(self, value: Any, frames: list[Any]) -> Any:
        return samples.follow_image(value, frames, self._move)

    def _move(self, annotation: Any, size: Sequence[int]) -> Any:
        return annotations.preprocess(annotation, size, self.size, self.crop, self.flip, self.fit)

    def extra_repr(self) -> str:
        _, *options = inspect.signature(Preprocess).parameters.values()
        changed = [each.name for each in options if getattr(self, each.name) != each.default]
        settings = (f", {name}={getattr(self, name)!r}" for name in changed)
        return f"size={tuple(self.size)}{''.join(settings)}"
