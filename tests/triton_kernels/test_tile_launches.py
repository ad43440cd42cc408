"""What the GPU back end compiles, launches and allocates."""

import math
import random
from types import SimpleNamespace

import backends
import oracle
import pytest
import torch
from processes import run_python

import torchframes

pytest.importorskip("triton")

import launches
import test_accumulation_launches
from test_robust_launches import compiled, filtering, stacking

from torchframes.triton_kernels.common import driver, launch
from torchframes.triton_kernels.tiles import planning
from torchframes.triton_kernels.tiles import stats_plan as tiles


def empty(*shape, dtype=torch.uint8):
    return torch.empty(shape, dtype=dtype)


def compile_every_branch(target):
    """Runs in a process of its own, where kernels are not interpreted."""
    mask = empty(1080, 1920, dtype=torch.bool)
    jobs = [
        (empty(16, 2048, 4096), {}),
        (empty(2048, 4096), {"grid": (1, 1), "with_stats": True}),
        (empty(16, 1079, 1919, dtype=torch.bool), {}),
        (empty(16, 1080, 1920, 3).permute(0, 3, 1, 2), {}),
        (empty(1080, 1920), {"mask": mask, "with_stats": True}),
        (empty(1079, 1919, dtype=torch.uint16), {"with_stats": True}),
        (empty(1080, 1920, dtype=torch.bfloat16), {"mask": mask}),
        (empty(1080, 1920, dtype=torch.float64), {"grid": (1, 1), "with_stats": True}),
        (empty(64, 20000, dtype=torch.int32), {"grid": (64, 1)}),
        (empty(1080, 1920, 3).permute(2, 0, 1), {"mask": mask, "with_stats": True}),
        (empty(1080, 1920, 2)[..., 1], {"mask": mask.mT.contiguous().mT}),
        (empty(1080, 1920, 8).permute(2, 0, 1), {"mask": mask, "with_stats": True}),
        (empty(1080, 1920, 40, dtype=torch.float16).permute(2, 0, 1), {"with_stats": True}),
    ]
    arch = 0 if target == "gfx942" else int(target)
    for number, (frames, arguments) in enumerate(jobs):
        for call, tensors in launches.planned(frames, arch, **arguments):
            ptx = launches.compile_and_check(target, call, tensors)
            if arch and number == 0:
                assert "ld.global.v4" in ptx


@pytest.mark.parametrize("target", launches.TARGETS)
@pytest.mark.slow
def test_compiles_ahead_of_time(target):
    run_python(f"import test_tile_launches as t; t.compile_every_branch({target!r})")


def compile_a_few():
    """One of each way to read, since the interpreter accepts code that the compiler does not."""
    mask = empty(1080, 1920, dtype=torch.bool)
    for frames, arguments in (
        (empty(2048, 4096), {"grid": (1, 1), "with_stats": True}),
        (empty(1080, 1920, dtype=torch.bfloat16), {"mask": mask}),
        (empty(1080, 1920, dtype=torch.float32), {"with_stats": True}),
    ):
        for found in launches.planned(frames, **arguments):
            launches.compile_and_check("90", *found)
    test_accumulation_launches.compile_every_job("90", count=3)
    for job in filtering(torch.uint8, 1), stacking(torch.uint8, 5, 3.0, 5, None):
        compiled("90", job)


def test_a_few_kernels_of_each_family_compile():
    run_python("import test_tile_launches as t; t.compile_a_few()")


def compile_wide_loops():
    """Pieces that lie within a warp have nothing to share."""
    floats, words = empty(500, 224, 224, 3, dtype=torch.float32), empty(40, 768, 2048).short()
    jobs = [(floats.permute(0, 3, 1, 2), False), (words[..., ::2], True)]
    for frames, with_stats in jobs:
        (found,) = launches.planned(frames, with_stats=with_stats, grid=(16, 16))
        assert found[0].arguments["CONFIG"].vector == 4
        assert launches.compile_for("90", *found).metadata.shared == 0


@pytest.mark.slow
def test_wide_loops_keep_their_pointers_in_registers():
    run_python("import test_tile_launches as t; t.compile_wide_loops()")


def compile_every_dtype(with_stats):
    """The interpreter accepts a variable that changes its type in a loop; the compiler does not."""
    for dtype in oracle.DTYPES:
        frames = empty(600, 64, dtype=dtype)
        for arguments in {"grid": (1, 1)}, {"mask": empty(64, dtype=torch.bool)}:
            for found in launches.planned(frames, with_stats=with_stats, **arguments):
                assert launches.compile_for("90", *found).asm["cubin"]


@pytest.mark.parametrize("with_stats", [False, True])
@pytest.mark.slow
def test_every_dtype_compiles_ahead_of_time(with_stats):
    run_python(f"import test_tile_launches as t; t.compile_every_dtype({with_stats})")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32], ids=str)
@pytest.mark.parametrize("with_stats", [False, True])
@pytest.mark.parametrize(
    "pair", [{}, {"grid": (1, 1)}, {"grid": (8, 8)}, {"tile": (8, 8)}], ids=str
)
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.each_value(dtype=[torch.uint8])
def test_200_sizes_need_few_kernels(dtype, with_stats, pair, channels):
    rng, kernels = random.Random(0), set()
    for _ in range(200):
        frames = empty(channels, rng.randint(32, 2200), rng.randint(32, 4200), dtype=dtype)
        for found in launches.planned(frames, with_stats=with_stats, **pair):
            kernels.add(launches.specialisation(*found))
    assert len(kernels) <= 20


@pytest.mark.cuda
@pytest.mark.slow
def test_200_sizes_cause_few_compiles(tmp_path):
    code = """
import random, torch, torchframes
rng = random.Random(0)
for i in range(200):
    shape = rng.randint(32, 2200), rng.randint(32, 4200)
    frame = torch.full(shape, i, dtype=torch.uint8, device="cuda")
    assert (torchframes.tile_means(frame) == i).all()
"""
    run_python(code, TRITON_CACHE_DIR=str(tmp_path))
    assert 1 <= len(list(tmp_path.rglob("*.cubin"))) <= 20


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float64], ids=str)
@pytest.mark.parametrize("with_stats", [False, True])
@pytest.mark.each_value
def test_scratch_is_under_one_percent(dtype, with_stats):
    for shape in (2048, 4096), (8, 2047, 4097), (3, 1_000_001), (1_000_001, 3), (300, 8192, 77):
        frames = empty(*shape, dtype=dtype)
        height, width = shape[-2:]
        for grid in (1, 1), (3, 3), (height, 1), (height // 3, 1), (1, width), (1, width // 3):
            _, tensors = launches.planned(frames, with_stats=with_stats, grid=grid)[0]
            assert tensors[2] is None or tensors[2].nbytes < frames.nbytes / 100, (shape, grid)


@pytest.mark.cuda
@pytest.mark.parametrize("grid", [1, 32])
def test_views_are_not_copied(grid):
    base = torch.ones(8, 2048, 4096, dtype=torch.uint8, device="cuda")
    for frames in base[:, 1:, 1:], base.mT, base[..., ::2]:
        torch.cuda.reset_peak_memory_stats()
        stats = torchframes.tile_stats(frames, grid, mask=base[0, 0, :1].view(torch.bool))
        assert stats.mean.eq(1).all()
        assert (
            torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < frames.nbytes / 100
        )


@pytest.mark.parametrize("name", ["triton", "triton-crowded"])
def test_a_batch_too_large_for_one_launch(name, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_INDEX", 10)
    backend = backends.Backend(name, backends.use_triton(monkeypatch, name != "triton"))
    frames = oracle.random_frames((5, 8, 32))
    oracle.check(backend, frames, grid=2, mask=frames > 50)


@pytest.mark.cuda
@pytest.mark.parametrize("unknown", ["release", "torch", "gpu"])
def test_the_public_launch_serves_what_is_unknown(monkeypatch, unknown):
    backend = backends.Backend("triton", backends.use_triton(monkeypatch, crowded=True))
    if unknown == "release":
        monkeypatch.setattr(driver, "KNOWN_RELEASES", ())
    elif unknown == "torch":  # Triton needs the real names
        bare = SimpleNamespace(version=torch.version, _C=None)
        monkeypatch.setattr(driver, "torch", bare)
    else:
        monkeypatch.setattr(planning, "describe_device", lambda _: launch.Device(0, 1, 0))
    monkeypatch.delattr(driver, "PackedLaunch")
    oracle.check(backend, oracle.random_frames((2, 300, 61)), grid=(1, 2))


@pytest.mark.cuda
def test_later_launches_skip_triton(monkeypatch):
    frames = torch.ones(2, 64, 64, device="cuda")
    torchframes.tile_means(frames[0])
    if ".".join(launches.triton.__version__.split(".")[:2]) not in driver.KNOWN_RELEASES:
        pytest.skip("this Triton is not in KNOWN_RELEASES, so its own launcher serves")
    monkeypatch.delattr(launch.Launch, "_launch_through_triton")
    assert torchframes.tile_means(frames[1].mul_(3)).unique().item() == 3


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "grid"),
    [((3000, 120, 240), 32), ((3000, 120, 240), 8), ((40, 1079, 1919), 32), ((9, 2048, 4096), 1)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16], ids=str)
@pytest.mark.each_value
def test_full_batches_give_the_cpu_bits(shape, grid, dtype):
    frames = oracle.random_frames(math.prod(shape), dtype).view(shape)
    expected = torchframes.tile_stats(frames, grid)
    oracle.assert_means(expected.mean[-1], oracle.tile_stats(frames[-1], grid)[0], frames)
    assert torch.equal(torchframes.tile_means(frames.cuda(), grid).cpu(), expected.mean)
    stats = torchframes.tile_stats(frames.cuda(), grid)
    for name in "mean", "min", "max", "count":
        assert torch.equal(getattr(stats, name).cpu(), getattr(expected, name))
    torch.testing.assert_close(stats.std.cpu(), expected.std, rtol=2e-7, atol=0)
