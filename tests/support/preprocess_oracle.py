"""`preprocess` one frame at a time, from `F.interpolate` in float64 and torchvision's geometry."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torchvision.transforms.v2 import functional as tv

QUARTER_LEVEL = 0.25 / 255
RED_AND_BLUE = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}


def _resize(planes, size, filter):
    if size[1] == 1 < size[0]:  # torch 2.14 repeats the first row of a result of one column
        return _resize(planes.mT, size[::-1], filter).mT
    if filter != "area":
        return F.interpolate(planes[None], size, mode=filter, antialias=True)[0]
    for dim, count in zip((1, 2), size, strict=True):
        # The integral of the pixels rises in straight lines, and its slope is their mean.
        length, values = planes.shape[dim], np.moveaxis(planes.numpy(), dim, -1)
        integral = np.cumsum(np.pad(values, [(0, 0), (0, 0), (1, 0)]), -1)
        edges = np.linspace(0, length, count + 1)
        at_edges = np.apply_along_axis(partial(np.interp, edges, range(length + 1)), -1, integral)
        planes = torch.from_numpy(np.diff(at_edges) * count / length).movedim(-1, dim)
    return planes


def _fitted_size(height, width, size, fit):
    rows, cols = size
    if fit == "stretch":
        return size
    if (width * rows > height * cols) == (fit == "crop"):
        natural = rows * width / height
        return rows, int(natural) if fit == "crop" else max(1, int(natural + 0.5))
    natural = cols * height / width
    return int(natural) if fit == "crop" else max(1, int(natural + 0.5)), cols


def _to_rgb(luma, chroma, matrix, color_range, highest, level):
    """Solves the standards' equations from RGB to YUV."""
    red, blue = RED_AND_BLUE[matrix]
    y = np.array([red, 1 - red - blue, blue])
    forward = np.stack([y, ([0, 0, 1] - y) / (2 - 2 * blue), ([1, 0, 0] - y) / (2 - 2 * red)])
    if color_range == "limited":
        yuv = torch.cat([(luma / level - 16) / 219, (chroma / level - 128) / 224])
    else:
        yuv = torch.cat([luma, chroma - 128 * level]) / highest
    return torch.einsum("ck,khw->chw", torch.from_numpy(np.linalg.inv(forward)), yuv).clamp(0, 1)


def preprocess_frame(
    frame, size, crop=None, flip=False, fit="stretch", filter="bilinear", mean=0.0, std=1.0,
    bit_depth=None, chroma=None, matrix=None, color_range=None, fill=0.0,
):  # fmt: skip
    """`frame` is `(C, H, W)`, or `(H, W)` luma. With chroma, `crop` must follow its samples."""
    size = (size, size) if isinstance(size, int) else tuple(size)
    dtype, (height, width) = frame.dtype, frame.shape[-2:]
    x1, y1, x2, y2 = crop or (0, 0, width, height)
    fitted = _fitted_size(y2 - y1, x2 - x1, size, fit)
    highest = 1 if dtype.is_floating_point or dtype is torch.bool else torch.iinfo(dtype).max
    highest = highest if bit_depth is None else 2**bit_depth - 1
    planes = frame.reshape(-1, height, width).double()
    values = _resize(planes[:, y1:y2, x1:x2], fitted, filter)
    if chroma is not None:
        down, across = height // chroma.shape[1], width // chroma.shape[2]
        chroma = chroma.double()[:, y1 // down : y2 // down, x1 // across : x2 // across]
        level = 1 / 255 if dtype.is_floating_point else (highest + 1) / 256
        values = _to_rgb(
            values, _resize(chroma, fitted, filter), matrix, color_range, highest, level
        )
    else:
        if filter == "bicubic" and not dtype.is_floating_point:
            values = values.clamp(0 if dtype is torch.bool else torch.iinfo(dtype).min, highest)
        values = values / highest
    if fit == "crop":
        values = tv.center_crop(values, size)
    elif fit == "pad":
        rows, cols = size[0] - fitted[0], size[1] - fitted[1]
        values = F.pad(
            values, (cols // 2, cols - cols // 2, rows // 2, rows - rows // 2), value=fill
        )
    mean, std = (
        torch.tensor(numbers, dtype=torch.float64).reshape(-1, 1, 1) for numbers in (mean, std)
    )
    return ((values.flip(-1) if flip else values) - mean) / std


def preprocess(frames, size, crop=None, flip=False, chroma=None, **options):
    """For `(N, C, H, W)` frames or `(N, H, W)` luma. `crop` and `flip` may be tensors of N."""

    def own(value, i):
        return value[i].tolist() if isinstance(value, torch.Tensor) else value

    planes = [None] * len(frames) if chroma is None else chroma
    return torch.stack([
        preprocess_frame(frame, size, own(crop, i), own(flip, i), chroma=planes[i], **options)
        for i, frame in enumerate(frames)
    ])  # fmt: skip


def assert_close(result, expected, source_dtype, std=1.0):
    """A GPU weighs uint8 and uint16 in float16. Other dtypes are close to float32's precision."""
    in_halves = {torch.uint8: QUARTER_LEVEL, torch.uint16: QUARTER_LEVEL / 2}
    error = in_halves.get(source_dtype) or 3e-5 * max(1, expected.abs().max().item())
    rounding = torch.finfo(result.dtype).eps
    torch.testing.assert_close(
        result.cpu().double(), expected, rtol=rounding, atol=error / np.min(std)
    )
