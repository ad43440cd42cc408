import numpy as np
import preprocess_oracle
import torch
from oracle import widened

from .. import layouts, precision, values
from ..cases import Op
from ..precision import Expected

KINDS = [values.noise, values.noise, values.outliers, values.labels, values.patches]
YUV_DTYPES = [torch.uint8, torch.uint16, torch.float16, torch.float32]
SUBSAMPLINGS = [None, None, None, (2, 2), (2, 2), (1, 2), (1, 1)]


def _shape(draw):
    if draw.is_big:
        return draw.big_shape(
            draw.trait("length", [500, 1100] if draw.scale == "large" else [1, 9])
        )
    sides = draw.integer(1, 160), draw.size("width", draw.trait("width", [2, 16, 16, 64]), 300)
    return draw.integer(1, 3), *draw.channels()[-1:], *draw.pick([sides, sides, sides[::-1]])


def _box(draw, sides, steps):
    """It follows the samples of any chroma, as the oracle needs."""
    (y1, y2), (x1, x2) = (
        (step * np.sort(draw.rng.choice(side // step + 1, 2, replace=False))).tolist()
        for side, step in zip(sides, steps, strict=True)
    )
    return x1, y1, x2, y2


def _yuv(draw, shape, steps):
    sides = [-(-side // step) for side, step in zip(shape[-2:], steps, strict=True)]
    luma = draw.frames((shape[0], sides[0] * steps[0], sides[1] * steps[1]), KINDS)
    planes = shape[0], 2, *sides
    layout = draw.trait("chroma layout", ["channels-last", "channels-last", *layouts.DENSE])
    chroma = layouts.lay(
        "chroma", planes, draw.dtype, layout, draw, lambda: values.noise(planes, draw.dtype, draw)
    )
    matrix, color_range = draw.pick(["bt601", "bt709", "bt2020"]), draw.pick(["limited", "full"])
    return dict(frames=luma, chroma=chroma, matrix=matrix, color_range=color_range)


def draw_preprocess(draw):
    shape, steps = _shape(draw), draw.trait("subsampling", SUBSAMPLINGS)
    if steps and draw.dtype in YUV_DTYPES and draw.scale != "large":
        planes, channels = _yuv(draw, shape, steps), 3
    else:
        planes, steps = dict(frames=draw.frames(shape, KINDS)), (1, 1)
        channels = shape[1] if len(shape) == 4 else 1
    boxes = [_box(draw, planes["frames"].shape[-2:], steps) for _ in range(shape[0])]
    flips = torch.from_numpy(draw.rng.random(shape[0]) < 0.5)
    each = draw.trait("each frame", [False, False, True])
    return dict(
        **planes,
        size=(draw.integer(1, 100), draw.integer(1, 100)),
        crop=torch.tensor(boxes) if each else draw.pick([None, boxes[0]]),
        flip=flips if each else bool(flips[0]),
        fit=draw.pick(["stretch", "crop", "pad"]),
        filter=draw.trait("filter", ["bilinear", "bicubic", "area"]),
        mean=draw.rng.random(draw.pick([1, channels])).tolist(),
        std=draw.rng.uniform(0.2, 1, draw.pick([1, channels])).tolist(),
        dtype=draw.trait("result", [torch.float32] * 3 + [torch.float16, torch.bfloat16]),
        fill=draw.rng.random(),
        narrow=True,
    )


def expect_preprocess(frames, dtype, narrow, **options):
    wanted, chroma = preprocess_oracle.preprocess(frames, **options).numpy(), options.get("chroma")
    error = preprocess_oracle.QUARTER_LEVEL if frames.dtype in (torch.uint8, torch.uint16) else 3e-5
    if frames.is_floating_point():
        error *= max(1, *(np.abs(widened(x)).max() for x in (frames, chroma) if x is not None))
    if frames.dim() == 3 and chroma is None:
        wanted = wanted[:, 0]
    error = error / min(options["std"]) + precision.rounding(wanted, dtype)
    return [Expected("result", wanted, dtype, error)]


def expect_ends(**arguments):
    """The first frame and the last, whole: a result depends on where its frame's edges lie."""
    for i in sorted({0, len(arguments["frames"]) - 1}):
        one = {k: v[i : i + 1] if torch.is_tensor(v) else v for k, v in arguments.items()}
        (expected,) = expect_preprocess(**one)
        yield (..., slice(i, i + 1), *[slice(0, None)] * (expected.value.ndim - 1)), [expected]


def send(arguments, device, draw):
    return arguments, ("crop", "flip") if draw.trait("on host", [False, True]) else ()


OPS = [Op("preprocess", draw_preprocess, expect_preprocess, expect_parts=expect_ends, send=send)]
