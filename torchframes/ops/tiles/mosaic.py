"""`bayer=`: views a mosaic as four frames of half the size, and orders their results."""

import torch
from torch import Tensor

from ...core.torch_private import can_skip_dispatch
from ..common import checks


def _check(frames: Tensor, pattern: str, narrow: bool) -> None:
    if pattern not in ["rggb", "bggr", "grbg", "gbrg"]:
        raise ValueError(
            f"bayer must be 'rggb', 'bggr', 'grbg' or 'gbrg', got '{pattern}'; "
            "it names the colours of the top left 2 by 2 pixels, row by row"
        )
    if torch.jit.is_tracing():  # which cannot record a condition
        return
    if frames.dim() < 2:
        raise ValueError("frames must have the shape (..., H, W)")
    height, width = frames.shape[-2], frames.shape[-1]
    # The op sees only the halves, so it cannot check this in a scripted or compiled program.
    if not narrow and frames.dim() > 2 and width <= 4 and height > 4:
        raise ValueError(
            f"a mosaic of {height} rows and {width} columns looks channels-last; pass "
            'as_frames(data, layout="HWC"), or narrow=True if it really is that narrow'
        )
    if height % 2 != 0 or width % 2 != 0:
        raise ValueError(
            f"bayer needs an even height and width, got {height} rows and {width} columns; "
            f"crop the frames with frames[..., :{height // 2 * 2}, :{width // 2 * 2}]"
        )


@torch.fx.wrap
def colors(pixels: Tensor) -> Tensor:
    """View `(..., H, W)` as `(..., 2, 2, H / 2, W / 2)`, by row and column within the pattern."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript would compile a second condition)
        if can_skip_dispatch(pixels):  # one view is quicker than three, but fixes the strides
            (*batch, height, width), (*strides, down, right) = pixels.shape, pixels.stride()
            shape = (*batch, 2, 2, height // 2, width // 2)
            return pixels.as_strided(shape, (*strides, down, right, 2 * down, 2 * right))
    cells = torch.unflatten(torch.unflatten(pixels, -1, [-1, 2]), -3, [-1, 2])
    return cells.movedim([-3, -1], [-4, -3])


@torch.fx.wrap
def split(
    frames: Tensor, mask: Tensor | None, pattern: str, narrow: bool
) -> tuple[Tensor, Tensor | None]:
    """Check the frames and the mask as the user gave them, and return their `colors`."""
    if not torch.jit.is_scripting():
        checks.check_strided("frames", frames)
        checks.check_frames(frames.shape, frames.dtype)
        checks.check_channels_first(frames.shape, narrow)
        if mask is not None:
            checks.check_mask(mask, frames)
    _check(frames, pattern, narrow)
    return colors(frames), None if mask is None else colors(mask.expand_as(frames))


@torch.fx.wrap
def join(results: Tensor, pattern: str, trailing: int = 2) -> Tensor:
    """Merge the `(2, 2)` before the `trailing` dimensions into one of R, Gr, Gb and B."""
    rows, cols = -trailing - 2, -trailing - 1
    if pattern != "rggb":
        # Bring red to the top left.
        dims = [cols] if pattern == "grbg" else [rows] if pattern == "gbrg" else [rows, cols]
        if results.is_floating_point() or results.dtype == torch.int64:
            results = results.flip(dims)
        else:  # not every torch can flip uint16 and uint32
            results = results.long().flip(dims).to(results.dtype)
    return results.flatten(rows, cols)
