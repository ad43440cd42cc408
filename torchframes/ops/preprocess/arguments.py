"""The arguments of `preprocess`: their checks, and the settings that kernels make of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.layout import value_range
from ...core.preprocessing import FILTERS, FITS, MAX_CHANNELS, Colors, Preprocessing
from ..common import checks
from ..common.checks import known, shown

RESULT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
BOX_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
LONGEST_SIDE = 2**20  # kernels count a row's elements in float32
MOST_PIXELS = 2**28  # of a result's plane, so that offsets within a frame fit 32 bits
LARGEST_ON_UNIT_SCALE = 10  # of a mean, std or fill. Those for 0 to 255 are 50 or more
# The shares of red and blue in the luma.
MATRICES = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
COLOR_RANGES = ("limited", "full")


class Arguments(NamedTuple):
    """Those of the op, in the order of its schema."""

    frames: Tensor
    size: Sequence[int]
    crop: Tensor | None = None
    flip: Tensor | None = None
    fit: str = "stretch"
    filter: str = "bilinear"
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    dtype: torch.dtype | None = None
    bit_depth: int | None = None
    chroma: Tensor | None = None
    matrix: str | None = None
    color_range: str | None = None
    fill: float = 0.0
    narrow: bool = False
    box: Sequence[int] | None = None  # one for all frames, in place of `crop`
    mirror: bool = False  # likewise in place of `flip`

    @property
    def channels(self) -> int:
        """The number of channels that are normalised differently."""
        return max(len(self.mean or [0]), len(self.std or [1]))

    @property
    def batch_dims(self) -> int:
        """How many first dimensions of the frames lie before their channels, if they have any."""
        leading = self.frames.dim() - 2
        return max(0, _indexed_dims(self), leading - (self.chroma is None))

    @property
    def result_shape(self) -> tuple[int, ...]:
        return *self.frames.shape[:-2], *([] if self.chroma is None else [3]), *self.size

    @property
    def result_dtype(self) -> torch.dtype:
        return self.dtype or torch.float32


def _indexed_dims(given: Arguments) -> int:
    """How many first dimensions of the frames the boxes or flips run along."""
    by_crop = 0 if given.crop is None else given.crop.dim() - 1
    return max(by_crop, 0 if given.flip is None else given.flip.dim())


def for_each_frame(values: Tensor, batch: Sequence[int], entry: Sequence[int] = ()) -> Tensor:
    """Boxes or flips, of the shape `entry` each, expanded from the first dimensions to `batch`."""
    missing = len(batch) + len(entry) - values.dim()
    shape = *values.shape[: values.dim() - len(entry)], *[1] * missing, *entry
    return values.reshape(shape).expand(*batch, *entry)


def check_options(given: Arguments) -> None:
    """Check what does not depend on the frames."""
    if len(given.size) != 2 or any(known(n < 1) or known(n > LONGEST_SIDE) for n in given.size):
        raise ValueError(
            f"size must be one integer or (rows, columns), from 1 to {LONGEST_SIDE:,}; got "
            f"{shown(given.size)}"
        )
    if known(given.size[0] * given.size[1] > MOST_PIXELS):
        raise ValueError(f"size must have at most {MOST_PIXELS:,} pixels, got {shown(given.size)}")
    checks.check_choice("fit", given.fit, FITS)
    checks.check_choice("filter", given.filter, FILTERS)
    if given.result_dtype not in RESULT_DTYPES:
        raise TypeError(
            f"dtype must be float16, bfloat16, float32 or float64, got {given.dtype}; the results "
            "are fractions"
        )
    if not math.isfinite(given.fill):
        raise ValueError(f"fill must be finite, got {given.fill}; 0 is black and 1 white")
    for name, values in ("mean", given.mean), ("std", given.std):
        if values is None:
            continue
        if len(values) not in (1, given.channels) or not all(map(math.isfinite, values)):
            raise ValueError(
                f"{name} must be one finite number, or one for each channel; got mean={given.mean} "
                f"and std={given.std}"
            )
    if min(given.std or [1]) <= 0:
        raise ValueError(f"std must be above 0, got {given.std}")
    if given.matrix is not None:
        checks.check_choice("matrix", given.matrix, list(MATRICES))
    if given.color_range is not None:
        checks.check_choice("color_range", given.color_range, COLOR_RANGES)


def _check_depth(dtype: torch.dtype, depth: int | None) -> None:
    if depth is None:
        return
    if dtype.is_floating_point:
        raise ValueError(
            f"bit_depth={depth} applies to integers, but the frames are {dtype}, which are not "
            "scaled; leave it out, and give mean and std on the frames' own scale"
        )
    most = int(value_range(dtype)[1]).bit_length()
    if not 1 <= depth <= most:
        raise ValueError(f"bit_depth must be from 1 to {most} for {dtype} frames, got {depth}")


def _check_chroma(given: Arguments) -> None:
    frames, chroma = given.frames, given.chroma
    if chroma is None:
        if given.matrix is not None or given.color_range is not None:
            raise ValueError(
                "matrix and color_range describe YUV frames, but chroma is missing; pass "
                'chroma=as_frames(data, ..., plane="uv"), or leave them out'
            )
        return
    checks.check_strided("chroma", chroma)
    checks.check_device("chroma", chroma, frames)
    if chroma.dtype != frames.dtype:
        raise TypeError(
            f"chroma is {chroma.dtype}, but the luma in frames is {frames.dtype}; give both the "
            "same dtype and scale"
        )
    if (
        chroma.dim() != frames.dim() + 1
        or any(known(m != n) for m, n in zip(chroma.shape, (*frames.shape[:-2], 2), strict=False))
        or any(
            known(chroma.shape[i] == 0) or known(chroma.shape[i] > frames.shape[i])
            for i in (-2, -1)
        )
    ):
        raise ValueError(
            f"chroma has the shape {shown(chroma.shape)}, but for luma of the shape "
            f"{shown(frames.shape)} it must be {(*shown(frames.shape[:-2]), 2)} + (h, w), with "
            "planes that are no larger than the luma's"
        )
    if given.bit_depth is not None and given.bit_depth < 8:
        raise ValueError(f"YUV has a bit_depth of 8 or more, got {given.bit_depth}")
    if given.matrix is None or given.color_range is None:
        raise ValueError(
            "YUV needs matrix and color_range, which the pixels do not show; most HD video is "
            'matrix="bt709", color_range="limited", and JPEG is matrix="bt601", color_range="full"'
        )
    if frames.dtype.is_signed and not frames.is_floating_point() and given.bit_depth is None:
        raise ValueError(f"YUV frames of {frames.dtype} need bit_depth, which says where grey lies")


def _check_scale(given: Arguments) -> None:
    """Refuse numbers on the scale of the pixels, such as mean=127.5, where those become 0 to 1."""
    dtype = given.frames.dtype
    if dtype.is_floating_point:
        highest = None if given.chroma is None else 255
    else:
        highest = int(value_range(dtype)[1]) if given.bit_depth is None else 2**given.bit_depth - 1
    if highest in (None, 1):  # the values keep their scale
        return
    for name, values in ("mean", given.mean), ("std", given.std), ("fill", [given.fill]):
        if values is not None and max(map(abs, values)) > LARGEST_ON_UNIT_SCALE:
            raise ValueError(
                f"{name}={values[0] if len(values) == 1 else list(values)} is too large for "
                f"{dtype} frames, which are scaled to the range 0 to 1 first; divide mean, std "
                f"and fill by {highest}"
            )


def _check_per_frame(name: str, values: Tensor, shape: Sequence[int], frames: Tensor) -> None:
    checks.check_strided(name, values)
    if not values.is_cpu:
        checks.check_device(name, values, frames)
    pairs = zip(shape, frames.shape, strict=False)
    if len(shape) > frames.dim() - 2 or any(known(m != 1) and known(m != n) for m, n in pairs):
        raise ValueError(
            f"{name} has the shape {shown(values.shape)}, but needs one entry for each of the "
            f"first dimensions of the frames, whose shape is {shown(frames.shape)}"
        )


def _check_crop_and_flip(given: Arguments) -> None:
    crop, flip = given.crop, given.flip
    if (crop is not None and given.box is not None) or (flip is not None and given.mirror):
        raise ValueError("box stands in for crop, and mirror for flip; pass one of each pair")
    if crop is not None:
        if crop.dtype not in BOX_DTYPES:
            fix = "crop.round().long()" if crop.is_floating_point() else "crop.long()"
            raise TypeError(f"crop must hold integers such as int64, got {crop.dtype}; pass {fix}")
        if crop.dim() == 0 or known(crop.shape[-1] != 4):
            raise ValueError(
                f"crop must hold boxes (x1, y1, x2, y2) in its last dimension, got the shape "
                f"{shown(crop.shape)}"
            )
        _check_per_frame("crop", crop, crop.shape[:-1], given.frames)
    if flip is not None:
        if flip.dtype != torch.bool:
            raise TypeError(f"flip must hold bools, got {flip.dtype}; pass flip != 0")
        _check_per_frame("flip", flip, flip.shape, given.frames)


def _check_channels(given: Arguments) -> None:
    shape = given.frames.shape
    has_channels = given.batch_dims < len(shape) - 2
    channels = 3 if given.chroma is not None else shape[-3] if has_channels else 1
    if given.channels != 1 and known(channels != given.channels):
        raise ValueError(
            f"mean and std are for {given.channels} channels, but frames of the shape "
            f"{shown(shape)} have {int(channels)}; channels come third from last, after any "
            "dimensions that crop and flip run along"
        )


def check(given: Arguments) -> None:
    """Check everything but the values in boxes."""
    frames = given.frames
    checks.check_strided("frames", frames)
    checks.check_frames(frames.shape, frames.dtype)
    checks.check_channels_first(frames.shape, given.narrow)
    if any(known(n > LONGEST_SIDE) for n in frames.shape[-2:]):
        raise ValueError(f"H and W must be at most {LONGEST_SIDE:,}, got {shown(frames.shape)}")
    check_options(given)
    _check_depth(frames.dtype, given.bit_depth)
    _check_chroma(given)
    _check_scale(given)
    _check_crop_and_flip(given)
    _check_channels(given)


def check_box(box: Sequence[int], height: int, width: int) -> None:
    if len(box) == 4:
        x1, y1, x2, y2 = box
        faults = x1 < 0, y1 < 0, x2 <= x1, y2 <= y1, x2 > width, y2 > height
        if not any(map(known, faults)):
            return
    raise ValueError(
        f"crop must be a box (x1, y1, x2, y2) with 0 <= x1 < x2 <= {int(width)} and "
        f"0 <= y1 < y2 <= {int(height)}, got {shown(box)}"
    )


def check_boxes(boxes: Tensor, height: int, width: int) -> None:
    """For boxes on the host. Checking those on a GPU would wait for it, so kernels clamp them."""
    x1, y1, x2, y2 = (listed := boxes.numpy().reshape(-1, 4).astype("i8")).T
    is_bad = (x1 < 0) | (y1 < 0) | (x2 <= x1) | (y2 <= y1) | (x2 > width) | (y2 > height)
    if is_bad.any():
        check_box(listed[is_bad.argmax()].tolist(), height, width)


def _colors(given: Arguments) -> Colors:
    dtype = given.frames.dtype
    lowest, highest = value_range(dtype)
    if given.bit_depth is not None:
        highest = 2**given.bit_depth - 1
    if given.chroma is None:
        gain = 1.0 if dtype.is_floating_point else 1 / highest
        if given.filter == "bicubic" and not dtype.is_floating_point:
            return Colors(gain, 0.0, lowest * gain, 1.0)
        return Colors(gain, 0.0, -math.inf, math.inf)

    # The standards give their levels in 8 bits. Floats are taken as such levels over 255.
    level, highest = (1 / 255, 1.0) if dtype.is_floating_point else ((highest + 1) / 256, highest)
    is_limited = given.color_range == "limited"
    black, span, chroma_span = (
        (16 * level, 219 * level, 224 * level) if is_limited else (0, highest, highest)
    )
    red, blue = MATRICES[str(given.matrix)]
    red_v, blue_u, green = 2 * (1 - red), 2 * (1 - blue), 1 - red - blue
    return Colors(
        gain=1 / span,
        offset=-black / span,
        low=0.0,
        high=1.0,
        chroma_gain=1 / chroma_span,
        chroma_offset=-128 * level / chroma_span,
        red_v=red_v,
        green_u=-blue_u * blue / green,
        green_v=-red_v * red / green,
        blue_u=blue_u,
    )


def settings(given: Arguments) -> Preprocessing:
    count = max(MAX_CHANNELS, given.channels)
    means, stds = (
        [*values, *[values[-1]] * (count - len(values))]
        for values in (given.mean or [0.0], given.std or [1.0])
    )
    scales = tuple(1 / std for std in stds)
    shifts = tuple(-mean / std for mean, std in zip(means, stds, strict=True))
    return Preprocessing(given.fit, given.filter, _colors(given), given.fill, scales, shifts)
