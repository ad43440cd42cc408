"""The mode filter as a transform."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import samples
from ..core.interop import is_pil_image
from ..ops.common import checks
from ..ops.mode import mode_filter
from ..ops.mode.packed_colors import PackedColors
from .base import Transform


class ModeFilter(Transform):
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
