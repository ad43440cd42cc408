"""A new reduction goes through tiles with no change to the code that reads them."""

import backends
import numpy as np
import oracle
import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from torchframes.core.layout import TensorSpec, Tiling, ceil_div  # noqa: E402
from torchframes.triton_kernels.common.launch import Launch, kernel  # noqa: E402
from torchframes.triton_kernels.common.moments import fold_lanes  # noqa: E402
from torchframes.triton_kernels.tiles import config, planning, subtiles  # noqa: E402
from torchframes.triton_kernels.tiles.subtiles import TileGeometry, reduce_subtiles  # noqa: E402


@triton.jit
def start(like, dtype: tl.constexpr, context, CONFIG: tl.constexpr):
    return tl.zeros(like.shape, tl.int32), context[1]


@triton.jit
def add(state, values, uses, live, CONFIG: tl.constexpr, ARCH: tl.constexpr):
    count, threshold = state
    for i in tl.static_range(len(values)):
        if CONFIG.packed:
            for shift in tl.static_range(0, 32, 8):
                is_bright = (values[i] >> shift & 255) > threshold
                count += (is_bright & (uses[i] >> shift & 1 != 0) & live).to(tl.int32)
        else:
            count += ((values[i] > threshold) & uses[i] & live).to(tl.int32)
    return count, threshold


@triton.jit
def finish(state, chosen, CONFIG: tl.constexpr):
    counts = tl.where(chosen, state[0], 0)
    counts = counts[:, None] if CONFIG.gathers else counts
    return fold_lanes(counts, tl.sum, CONFIG.lanes * CONFIG.row_lanes, CONFIG.interleave)


@triton.jit
def write(count, context, offset, pixels, live, CONFIG: tl.constexpr):
    tl.store(context[0] + offset, count, live)


@kernel
def count_bright(
    frames: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    geometry: TileGeometry,
    threshold: tl.int32,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
):
    context = out, threshold
    reduce_subtiles(frames, mask, geometry, context, start, add, finish, write, CONFIG, ARCH)


@pytest.mark.parametrize("name", ["triton"])
@pytest.mark.parametrize(
    ("dtype", "channels", "masked", "gathers"),
    [
        (torch.uint8, 3, False, False),
        (torch.uint8, 3, True, True),
        (torch.int16, 1, True, False),
        (torch.int16, 3, True, True),
    ],
    ids=str,
)
def test_counting_bright_pixels(name, dtype, channels, masked, gathers, monkeypatch):
    device = backends.use_triton(monkeypatch, crowded=True)
    stored = oracle.random_frames((16, 48, channels), dtype)
    use = oracle.random_frames((16, 48), torch.bool, 1) | (not masked)
    frames = stored.to(device).movedim(-1, 0)
    mask = use.to(device).expand(frames.shape) if masked else None
    out = torch.full((channels, 2, 3), -1, dtype=torch.int32, device=device)

    specs = [None if tensor is None else TensorSpec.of(tensor) for tensor in (frames, mask, out)]
    problem, split = planning.plan_reading(*specs, (Tiling(2, 16), Tiling(3, 48)), stats=False)
    chosen = config.complete_config(problem, split)
    geometry = subtiles.describe_geometry(problem, split, subtiles.five_dims(problem))
    assert (chosen.gathers, chosen.splits) == (gathers, False)
    arguments = dict(geometry=geometry, threshold=100, CONFIG=chosen, ARCH=problem.device.arch)
    programs = ceil_div(geometry.subtiles, chosen.subtiles)
    Launch(count_bright, programs, arguments, config.count_warps(chosen)).run((frames, mask, out))

    bright = (stored.numpy() > 100) & use.numpy()[..., None]
    expected = bright.reshape(2, 8, 3, 16, channels).sum((1, 3))
    np.testing.assert_array_equal(out.cpu().movedim(0, -1), expected)
