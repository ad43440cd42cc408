"""The function `preprocess`, which turns Python's many spellings into the op's arguments."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy

from ...core.torch_private import can_skip_dispatch
from ..common import checks
from ..tiles.tiling import as_pair
from . import op

Size = int | tuple[int, int] | list[int]
Crop = Tensor | tuple[int, int, int, int] | list[int] | None
Flip = Tensor | bool | None
Numbers = float | tuple[float, float, float] | list[float] | None


def as_size(size: Size) -> list[int]:
    sizes = as_pair("size", size)
    if sizes is None:
        raise TypeError("size must be one integer or (rows, columns), got None")
    return sizes


def check_dtype(dtype: object) -> None:
    if not isinstance(dtype, (torch.dtype, Proxy)):
        raise TypeError(f"dtype must be a torch dtype, such as torch.float16; got {dtype!r}")


def _python_numbers(name: str, value: Any) -> list[float]:
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(
            f"{name} needs a gradient, but preprocess takes it as plain numbers; pass "
            f"{name}.detach(), or leave it out and normalise the result yourself"
        )
    items = value.reshape(-1).tolist() if isinstance(value, (Tensor, np.ndarray)) else value
    items = items if isinstance(items, (tuple, list)) else [items]
    return [checks.as_real(name, item, "a number, or one for each channel") for item in items]


def as_numbers(name: str, value: Numbers) -> list[float] | None:
    """Convert a mean or a deviation to the list that the op takes. It can be scripted."""
    if value is None:
        return None
    if not torch.jit.is_scripting():
        return _python_numbers(name, value)
    if isinstance(value, float):
        return [value]
    if isinstance(value, list):
        return value
    return [value[0], value[1], value[2]]


def _python_crop(crop: Any) -> tuple[Any, Any]:
    if isinstance(crop, (Tensor, Proxy)):
        return crop, None
    if not isinstance(crop, (tuple, list, np.ndarray)):
        raise TypeError(f"crop must be a box (x1, y1, x2, y2) or a tensor of boxes, got {crop!r}")
    if len(crop) and isinstance(crop[0], (tuple, list, np.ndarray)):
        return torch.as_tensor(np.array(crop)), None
    return None, [checks.as_integer("each side of crop", side) for side in crop]


def split_crop(crop: Crop) -> tuple[Tensor | None, list[int] | None]:
    """The op's `crop` and `box`, of which at most one is set."""
    if crop is None:
        return None, None
    if not torch.jit.is_scripting():
        return _python_crop(crop)
    if isinstance(crop, Tensor):
        return crop, None
    if isinstance(crop, list):
        return None, crop
    return None, [crop[0], crop[1], crop[2], crop[3]]


def _python_flip(flip: Any) -> tuple[Any, Any]:
    if isinstance(flip, (Tensor, Proxy)):
        return flip, False
    if isinstance(flip, (bool, np.bool_)):
        return None, bool(flip)
    if not isinstance(flip, (tuple, list, np.ndarray)):
        raise TypeError(f"flip must be True, False or a tensor of bools, got {flip!r}")
    return torch.as_tensor(np.array(flip)), False


def split_flip(flip: Flip) -> tuple[Tensor | None, bool]:
    """The op's `flip` and `mirror`."""
    if flip is None:
        return None, False
    if not torch.jit.is_scripting():
        return _python_flip(flip)
    if isinstance(flip, bool):
        return None, flip
    return flip, False


def preprocess(
    frames: Tensor,
    size: Size,
    crop: Crop = None,
    flip: Flip = None,
    fit: str = "stretch",
    filter: str = "bilinear",
    mean: Numbers = None,
    std: Numbers = None,
    dtype: torch.dtype = torch.float32,
    bit_depth: int | None = None,
    chroma: Tensor | None = None,
    matrix: str | None = None,
    color_range: str | None = None,
    fill: float = 0.0,
    narrow: bool = False,
) -> Tensor:
    """Crop, resize, mirror, convert and normalise frames for a model, in one pass.

    Integers are scaled to the range 0 to 1, and floats are left as they are. Then each channel
    becomes `(x - mean) / std`.

    Args:
        frames: `(..., H, W)` with any strides, and any channels third from last. With `chroma`,
            the luma.
        size: That of the result, as (rows, columns). One integer means a square.
        crop: A box `(x1, y1, x2, y2)` with the ends excluded, which is resized as if it had been
            cut out first. Or a tensor of boxes, whose other dimensions are the first ones of the
            frames: `(N, 4)` gives each of N images, or of N clips, its own. Boxes on the GPU are
            clamped to the frame, and others must lie within it.
        flip: Whether to mirror left and right: a bool, or a tensor of bools laid out as the boxes.
        fit: "stretch" fills the size. "crop" keeps the aspect and takes the centre, as
            torchvision's `Resize` and `CenterCrop` do. "pad" keeps the aspect and adds bars.
        filter: "bilinear" or "bicubic", as in `F.interpolate(antialias=True)`, or "area", which
            weighs each pixel by the share that is covered.
        mean, std: One number, or one for each channel. For integer frames they are on the scale
            of 0 to 1, so `mean=127.5` is refused.
        dtype: float16, bfloat16, float32 or float64.
        bit_depth: Integers are divided by `2**bit_depth - 1`. The default is the dtype's highest
            value. With 1, they keep their scale.
        chroma: The U and V planes, `(..., 2, h, w)`, of any subsampling. The result is then RGB.
        matrix: "bt601", "bt709" or "bt2020". `chroma` needs it.
        color_range: "limited" or "full". `chroma` needs it.
        fill: The value of the bars before they are normalised: 0 is black, and 1 white.
        narrow: True if the frames really are at most 4 pixels wide, and not channels-last.

    Returns:
        A contiguous tensor `(..., rows, columns)`, or with `chroma` `(..., 3, rows, columns)`.

    Example:
        >>> frames = torch.full((8, 3, 1080, 1920), 255, dtype=torch.uint8)
        >>> batch = torchframes.preprocess(frames, 224, fit="crop", mean=0.5, std=0.25)
        >>> batch.shape, round(batch.mean().item(), 3)
        (torch.Size([8, 3, 224, 224]), 2.0)
    """
    sizes, means, stds = as_size(size), as_numbers("mean", mean), as_numbers("std", std)
    (boxes, box), (flips, mirror) = split_crop(crop), split_flip(flip)
    if not torch.jit.is_scripting():
        checks.check_tensors(frames=frames, chroma=chroma)
        checks.check_flag("narrow", narrow)
        check_dtype(dtype)
        bit_depth = None if bit_depth is None else checks.as_integer("bit_depth", bit_depth)
        fill = checks.as_real("fill", fill)
    # fmt: off
    args = (frames, sizes, boxes, flips, fit, filter, means, stds, dtype, bit_depth, chroma, matrix,
            color_range, fill, narrow, box, mirror)
    # fmt: on
    if not torch.jit.is_scripting():  # noqa: SIM102, since TorchScript would compile both sides
        if can_skip_dispatch(*args):
            return op.compute(*args)
    result: Tensor = torch.ops.torchframes.preprocess(*args)
    return result
