"""The tile kernels, in exactly the configurations that a large batch gets on an H100."""

import backends
import oracle
import pytest
import torch
from torch import float16, float32, uint8, uint16

launches = pytest.importorskip("launches")

from torchframes.triton_kernels.tiles import config  # noqa: E402

GRID = 1, 2
slow = pytest.mark.slow


def channels_first(frames):
    return frames.movedim(-1, -3)


def planar(frames):
    return frames


# A frame's shape in memory, its dtype and view, whether it has a mask, and whether it needs stats.
CASES = [
    pytest.param((64, 256), uint8, planar, False, False, id="bytes"),
    pytest.param((34, 128), uint8, planar, False, True, id="stats of bytes"),
    pytest.param((33, 119), uint8, planar, False, False, id="odd pitch"),
    pytest.param((4, 16), uint8, planar, False, False, id="small tiles"),
    pytest.param((32, 128), uint16, planar, False, True, id="stats of 16 bits"),
    pytest.param((32, 128), float32, planar, False, False, id="floats"),
    pytest.param((22, 80), float32, planar, False, True, id="stats of floats"),
    pytest.param((32, 128, 3), uint8, channels_first, False, False, id="RGB"),
    pytest.param((14, 32, 3), uint8, channels_first, True, False, id="masked RGB"),
    pytest.param((16, 32, 8), uint8, channels_first, False, True, id="bands"),
    pytest.param((34, 128), uint8, planar, True, True, id="masked stats", marks=slow),
    pytest.param((64, 256), uint16, planar, False, False, id="16 bits", marks=slow),
    pytest.param((64, 256), float16, planar, True, False, id="masked halves", marks=slow),
    pytest.param((32, 128, 2), uint8, lambda x: x[..., 0], False, False, id="YUYV", marks=slow),
    pytest.param((14, 28, 3), float32, channels_first, False, True, id="float RGB", marks=slow),
    pytest.param((14, 32, 3), uint8, channels_first, True, True, id="RGB stats", marks=slow),
]


@pytest.mark.parametrize("name", ["triton"])
@pytest.mark.parametrize(("shape", "dtype", "view", "masked", "with_stats"), CASES)
def test_a_shipped_configuration(name, shape, dtype, view, masked, with_stats, monkeypatch):
    frames = view(oracle.random_frames((16, *shape), dtype))[:2]
    mask = oracle.random_frames(frames.shape[-2:], torch.bool, 1) if masked else None
    batch = view(torch.empty((2**20, *shape), dtype=dtype, device="meta"))
    (shipped, _), *_ = launches.planned(batch, with_stats=with_stats, mask=mask, grid=GRID)

    backend = backends.Backend(name, backends.use_triton(monkeypatch, True, as_shipped=True))
    monkeypatch.setattr(config, "SMALL_PIXELS", 0)
    monkeypatch.setattr(config.TileProblem, "tile_count", 2**20 * GRID[1])
    monkeypatch.setattr(config.TileProblem, "saturating_threads", 512 * 132)
    used, run = [], launches.launch.Launch.run
    monkeypatch.setattr(
        launches.launch.Launch, "run", lambda call, *rest: used.append(call) or run(call, *rest)
    )

    expected = oracle.tile_stats(frames, GRID, mask=mask)
    if with_stats:
        oracle.assert_stats(backend.stats(frames, GRID, mask=mask), expected, frames)
    else:
        oracle.assert_means(backend.means(frames, GRID, mask=mask), expected[0], frames)
    assert used[0].arguments["CONFIG"] == shipped.arguments["CONFIG"]
