"""`preprocess` as a transform."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..core import annotations, samples
from ..core.interop import is_pil_image
from ..ops.common import checks
from ..ops.preprocess import arguments, function
from .base import Transform


class Preprocess(Transform):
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
