"""`color_mode_filter`: the mode filter on whole colours."""

from torch import Tensor

from ..core.arguments import at_least
from ..ops.common import checks
from ..ops.mode.mode_filter import mode_filter
from ..ops.mode.packed_colors import PackedColors


def color_mode_filter(
    frames: Tensor, radius: int, bitshift: int = 0, min_count: int = 1, ignore: int | None = None
) -> Tensor:
    """Replace each pixel by the commonest colour around it.

    `mode_filter` treats each channel on its own, and so can invent colours. Here all the channels
    of a pixel vote together. A tie goes to the lowest first channel, then the second, and so on.

    Args:
        frames: `(..., C, H, W)` integers or bools, with up to 4 channels. Three channels of 32
            or 64 bits must hold values from 0 to 2,097,151, and four from 0 to 65,535.
        radius, min_count: As for `mode_filter`.
        bitshift: Drop this many low bits of each channel before the vote.
        ignore: Pixels with this value in every channel do not vote, and stay as they are.

    Returns:
        A new tensor with the shape, dtype and device of `frames`.

    Example:
        >>> import torch, torchframes
        >>> image = torch.zeros(3, 5, 5, dtype=torch.uint8)
        >>> image[0, 2, 2] = 255  # one red pixel
        >>> int(torchframes.color_mode_filter(image, 1).max())
        0
    """
    checks.check_tensors(frames=frames)
    checks.check_frames(frames.shape, frames.dtype)
    if frames.is_floating_point():
        raise TypeError(f"frames must be integers or bools, got {frames.dtype}; round them first")
    if frames.dim() < 3 or not 1 <= frames.shape[-3] <= 4:
        raise ValueError(
            f"frames must have the shape (..., C, H, W) with 1 to 4 channels, got "
            f"{tuple(frames.shape)}; use mode_filter for other frames"
        )
    colors = PackedColors(frames.shape[-3], frames.dtype, at_least(0, "bitshift", bitshift))
    ignored = None if ignore is None else colors.pack_gray(checks.as_integer("ignore", ignore))
    labels = colors.pack(frames)
    modes = mode_filter(labels, radius, colors.bitshift, min_count, ignored, narrow=True)
    return colors.unpack(modes)
