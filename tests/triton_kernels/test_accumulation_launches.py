"""What the GPU back end compiles, launches and allocates for the accumulation ops."""

import random
import re

import oracle
import pytest
import stack_oracle
import torch
from backends import from_tensors
from oracle import random_frames
from processes import run_python

import torchframes

pytest.importorskip("triton")

import launches

from torchframes.ops.common import stats
from torchframes.triton_kernels.temporal import plan as accumulation

BIG, SMALL = (32, 4800, 6400), (36_000, 120, 240)


def empty(shape, dtype=torch.uint8):
    return torch.empty(shape, dtype=dtype, device="meta")


def adding(frames, total=torch.int32, mask=None, shifted=False, blend=False):
    total = empty(frames.shape[1:], total) if isinstance(total, torch.dtype) else total
    shifts = empty((len(frames), 2), torch.int64) if shifted else None
    mask = None if mask is None else empty(mask, torch.bool).expand(frames.shape)
    plan = from_tensors(accumulation.plan_add)
    options = shifted, blend, not total.is_floating_point()
    return lambda: plan(total, frames, mask, *options)(total, frames, mask, shifts, 0.5)


def describing(frames, mask=None):
    outs = stats.empty_stats(frames, frames.shape[1:])
    mask = None if mask is None else empty(mask, torch.bool).expand(frames.shape)
    return lambda: from_tensors(accumulation.plan_stats)(outs, frames, mask, 0)(outs, frames, mask)


def windowing(frames, size):
    out = empty((len(frames) - size + 1, *frames.shape[1:]), stats.mean_dtype(frames.dtype))
    return lambda: from_tensors(accumulation.plan_window_mean)(out, frames, size)(out, frames)


def tracking(frames):
    state = [empty(frames.shape[1:], torch.int64), *[empty(frames.shape[1:], torch.float64)] * 3]
    state += [None, empty(frames.shape[1:], frames.dtype)]
    return lambda: from_tensors(accumulation.plan_moments)(state, frames, None, False)(
        state, frames, None, None
    )


def compile_every_job(target, count=None):
    """Runs in a process of its own, where kernels are not interpreted."""
    jobs = [
        adding(empty((1, 4800, 6400), torch.int16), torch.int16),
        adding(empty(BIG, torch.uint16), mask=BIG[1:], shifted=True),
        adding(empty(SMALL), torch.float32, mask=(SMALL[0], 1, 1), blend=True),
        adding(empty(BIG[::-1], torch.bfloat16).permute(2, 1, 0), torch.float64),
        describing(empty(SMALL), mask=SMALL[1:]),
        tracking(empty((1, 1080, 1920, 3), torch.float32).permute(0, 3, 1, 2)),
        windowing(empty(BIG, torch.bool).mT, 4),
        windowing(empty(SMALL, torch.float64), 100),
        windowing(empty(SMALL, torch.int32), 1000),
    ]
    arch = 0 if target == "gfx942" else int(target)
    for number, job in enumerate(jobs[:count]):
        for found in launches.recorded(job, arch):
            ptx = launches.compile_and_check(target, *found)
            if arch and number == 0:
                assert "ld.global.v4" in ptx
                assert "__assertfail" in ptx


@pytest.mark.parametrize("target", launches.TARGETS)
@pytest.mark.slow
def test_compiles_ahead_of_time(target):
    run_python(f"import test_accumulation_launches as t; t.compile_every_job({target!r})")


def compile_every_dtype():
    """The interpreter accepts a variable that changes its type in a loop; the compiler does not."""
    for dtype in oracle.DTYPES:
        frames = empty((300, 8, 16), dtype)
        jobs = [adding(frames[:9], torch.float32), describing(frames), windowing(frames, 3)]
        for job in jobs if dtype.is_floating_point else [*jobs, adding(frames, torch.int64)]:
            for found in launches.recorded(job):
                assert launches.compile_for("90", *found).asm["cubin"]


@pytest.mark.slow
def test_every_dtype_compiles_ahead_of_time():
    run_python("import test_accumulation_launches as t; t.compile_every_dtype()")


def check_order_of_threads():
    total = empty((639, 479), torch.int16).T
    ((call, tensors),) = launches.recorded(adding(empty((1, 479, 639, 2))[..., 0], total))
    compiled = launches.compile_for("90", call, tensors).asm
    layouts = re.findall(r"tt\.(?:load|store) .*>, (#blocked\d*)>", compiled["ttgir"])
    assert len(layouts) == 3
    for layout in layouts:
        assert re.search(rf"{layout} = .*threadsPerWarp = \[1, 32\]", compiled["ttgir"])
    assert "global.v" not in compiled["ptx"]


@pytest.mark.slow
def test_a_warp_follows_each_tensor_even_without_a_unit_stride():
    run_python("import test_accumulation_launches as t; t.check_order_of_threads()")


@pytest.mark.parametrize("job", [adding, describing, lambda frames: windowing(frames, 4)])
def test_200_sizes_need_few_kernels(job):
    rng, kernels = random.Random(0), set()
    for _ in range(200):
        frames = empty((rng.randint(4, 600), rng.randint(32, 2200), rng.randint(32, 4200)))
        kernels |= {launches.specialisation(*found) for found in launches.recorded(job(frames))}
    assert len(kernels) <= 10


JOBS = {
    "sum": adding,
    "blend": lambda frames: adding(frames, torch.float32, blend=True),
    "stats": describing,
    "windows": lambda frames: windowing(frames.to(torch.float32), 600),
}


@pytest.mark.parametrize("name", JOBS)
def test_small_frames_fill_the_gpu_with_scratch_that_does_not_grow(name):
    def launched(count):
        call, tensors = launches.recorded(JOBS[name](empty((count, 120, 240))))[0]
        assert call.programs >= 8 * 132
        scratch = tensors[3:4] if name in ("stats", "windows") else tensors[4:6]
        return sum(tensor.nbytes for tensor in scratch if tensor is not None)

    assert 0 < launched(36_000) <= launched(20_000_000) == launched(200_000_000) < 10**8


@pytest.mark.parametrize(
    ("frames", "size", "expected"),
    [
        (empty((500, 720, 1280)), 4, 8),
        (empty((500, 120, 240), torch.float32), 7, 14),
        (empty((500, 120, 240)), 17, None),
        (empty((500, 120, 240), torch.float64), 4, None),
        (empty((500, 2048, 4096)), 4, None),
        (empty((500, 120, 480))[..., ::2], 4, None),
        (empty((500, 4, 4)), 4, None),
    ],
    ids=["bytes", "floats", "long", "float64", "past the cache", "gaps", "idle threads"],
)
def test_windows_have_short_parts_only_where_reading_again_is_cheap(frames, size, expected):
    ((call, _),) = launches.recorded(windowing(frames, size))
    found = call.arguments["sizes_part_length"]
    assert found == expected if expected else found >= 128


@pytest.mark.cuda
def test_views_are_not_copied():
    base = torch.ones(32, 2048, 4096, dtype=torch.uint8, device="cuda")
    for frames in base[:, 1:, 1:], base.mT, base[..., ::2]:
        total = torch.zeros(frames.shape[1:], dtype=torch.int32, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        torchframes.accumulate_(total, frames, base[0, 0, :1].view(torch.bool))
        kept = torchframes.frame_stats(frames), torchframes.window_mean(frames, 32)
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
        assert [x.unique().item() for x in (total, kept[0].mean, kept[1])] == [32, 1, 1]
        del kept


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(9000, 120, 240), (40, 1079, 1919), (33, 1024, 2048)], ids=str)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16], ids=str)
@pytest.mark.each_value
def test_full_stacks_give_the_cpu_bits(shape, dtype):
    frames = torch.randint(2 ** (8 * dtype.itemsize), shape, device="cuda", dtype=torch.int32)
    frames, shifts = frames.to(dtype), stack_oracle.random_shifts(shape[0], 30)

    def compute(frames):
        mask = frames.view(torch.uint8)[..., :: dtype.itemsize] > 50
        zeros = torch.zeros(3, *shape[1:], dtype=torch.int32, device=frames.device)
        mean, std, *rest = torchframes.frame_stats(frames)
        return std, mean, *rest, *[
            torchframes.accumulate_(zeros[0].mT.contiguous().mT, frames),
            torchframes.accumulate_(zeros[1], frames, shifts=shifts),
            torchframes.accumulate_(zeros[2].float(), frames, mask),
            torchframes.window_mean(frames, 4)[::7],
            torchframes.window_mean(frames, 30)[::7],
        ]  # fmt: skip

    (std, *results), (cpu_std, *cpu_results) = compute(frames), compute(frames.cpu())
    torch.testing.assert_close(std.cpu(), cpu_std, rtol=2e-7, atol=0)
    for result, expected in zip(results, cpu_results, strict=True):
        assert torch.equal(result.cpu(), expected)
    corner = frames[:, -2:, -9:].cpu()
    oracle.assert_means(results[0][-2:, -9:].cpu(), stack_oracle.frame_stats(corner)[0], corner)


@pytest.mark.cuda
def test_a_running_mean_of_floats_gives_the_cpu_bits():
    frames, average = random_frames((40, 256, 512), torch.float32), torch.zeros(256, 512)
    on_gpu = torchframes.running_mean_(average.cuda(), frames.cuda(), 0.1)
    assert torch.equal(on_gpu.cpu(), torchframes.running_mean_(average, frames, 0.1))


@pytest.mark.each_value(device=["cuda"])
def test_more_than_2_to_the_31_elements(device):
    frames = torch.zeros(257, 2048, 4096, dtype=torch.uint8, device=device)
    frames[-1] = 7
    total = torch.zeros(2048, 4096, dtype=torch.int32, device=device)
    assert torchframes.accumulate_(total, frames).unique().item() == 7
    assert torchframes.frame_stats(frames).max.unique().item() == 7
    assert torchframes.window_mean(frames, 256)[:, -1, -1].tolist() == [0, 7 / 256]
    # As one frame.
    last = torchframes.accumulate_(torch.zeros_like(frames), frames)[-2:]
    assert (last[0].max(), last[1].min()) == (0, 7)
