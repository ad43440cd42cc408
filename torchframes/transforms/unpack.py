"""`unpack` as a transform."""

from torch import Tensor

from ..core.packings import PACKINGS
from ..ops.common import checks
from ..ops.unpack.unpack import unpack
from .base import FrameTransform


class Unpack(FrameTransform):
    """`unpack` as a module. A sample's masks, boxes and key points are unchanged.

    They must therefore be in pixels of the unpacked frames. The result is uint16 from 0 to 1023 or
    to 4095, so give a `Preprocess` that follows its `bit_depth`.

    Args:
        packing: As for `unpack`.

    Example:
        >>> row = torch.tensor([255, 1, 0x2F], dtype=torch.uint8)
        >>> torchframes.transforms.Unpack("mipi12")(row).tolist()
        [4095, 18]
    """

    _family = "unpack"

    def __init__(self, packing: str) -> None:
        super().__init__()
        checks.check_choice("packing", packing, list(PACKINGS))
        self.packing = packing

    def forward(self, frames: Tensor) -> Tensor:
        return unpack(frames, self.packing)

    def extra_repr(self) -> str:
        return f"packing={self.packing!r}"
