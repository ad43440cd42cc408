"""What the GPU back end compiles for the mode filter, medians, quantiles and the clipped mean."""

import oracle
import pytest
import torch
from backends import from_tensors
from processes import run_python

pytest.importorskip("triton")

import launches

from torchframes.ops.common import stats
from torchframes.triton_kernels.mode import kernel as mode_filter
from torchframes.triton_kernels.robust import kernel as robust


def empty(shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def filtering(dtype, radius, *rules, step=1):
    frames = empty((1080, 1920), dtype)[:, ::step]
    plan = from_tensors(mode_filter.plan_mode_filter)
    return lambda: plan(frames, radius, *(rules or (0, 1, None)))(frames, frames)


def stacking(dtype, count, *clipping, masked=False):
    frames = empty((count, 480, 640), dtype)
    out = empty(frames.shape[1:], stats.mean_dtype(dtype))
    mask = empty(frames.shape, torch.bool) if masked else None
    plan = from_tensors(robust.plan_clipped_mean) if clipping else from_tensors(robust.plan_median)
    return lambda: plan(frames, mask, *clipping)(out, frames, mask)


def ranking(dtype, count, q=0.3, masked=False):
    frames = empty((count, 480, 640), dtype)
    out = empty(frames.shape[1:], stats.mean_dtype(dtype))
    mask = empty(frames.shape, torch.bool) if masked else None
    return lambda: from_tensors(robust.plan_quantile)(frames, mask, q)(out, frames, mask)


def compiled(target, job):
    (found,) = launches.recorded(job, 0 if target == "gfx942" else int(target))
    launches.compile_and_check(target, *found)
    return launches.compile_for(target, *found)


def compile_every_way(target):
    """Runs in a process of its own, where kernels are not interpreted."""
    jobs = [
        filtering(torch.int64, 1, 1, 3, 0),
        *(filtering(dtype, 32) for dtype in (torch.uint8, torch.int32, torch.int64)),
        filtering(torch.uint32, 16, 0, 3, 0),
        filtering(torch.bool, 4, 0, 3, 0),
        stacking(torch.bfloat16, 7, 3.0, 5, None, masked=True),
        stacking(torch.uint32, 1100),
        ranking(torch.float16, 7, masked=True),
        ranking(torch.uint8, 7),
        ranking(torch.float64, 100),
        ranking(torch.uint16, 1100, masked=True),
        stacking(torch.int16, 100, 3.0, 5, None),
        stacking(torch.float32, 7, 3.0, 5, "std"),
        stacking(torch.uint8, 1100, 3.0, 5, "std"),
    ]
    for job in jobs:
        compiled(target, job)


@pytest.mark.parametrize("target", launches.TARGETS)
@pytest.mark.slow
def test_compiles_ahead_of_time(target):
    run_python(f"import test_robust_launches as t; t.compile_every_way({target!r})")


def compile_every_dtype(target):
    for dtype in oracle.DTYPES:
        jobs = [stacking(dtype, 5, 3.0, 5, None), stacking(dtype, 70, 3.0, 5, None)]
        jobs += [stacking(dtype, count, 3.0, 5, "std") for count in (5, 70)]
        jobs += [ranking(dtype, 5), ranking(dtype, 70)]
        jobs += [] if dtype.is_floating_point else [filtering(dtype, r, 0, 2, 1) for r in (1, 4)]
        assert all(compiled(target, job).asm["cubin"] for job in jobs)


@pytest.mark.parametrize("target", ["75", "90"])
@pytest.mark.slow
def test_every_dtype_compiles_ahead_of_time(target):
    run_python(f"import test_robust_launches as t; t.compile_every_dtype({target!r})")


def check_sorting_stays_in_threads():
    stacks = stacking(torch.uint8, 25, masked=True), ranking(torch.uint8, 25, masked=True)
    for job in filtering(torch.uint8, 1, step=2), *stacks:
        assert compiled("90", job).metadata.shared == 0


@pytest.mark.slow
def test_sorted_values_never_pass_between_threads():
    run_python("import test_robust_launches as t; t.check_sorting_stays_in_threads()")


@pytest.mark.parametrize("job", [filtering, stacking])
def test_many_settings_need_few_kernels(job):
    numbers = range(33) if job is filtering else range(33, 3000, 7)
    found = [launches.recorded(job(torch.uint8, number))[0] for number in numbers]
    assert len({launches.specialisation(*launch) for launch in found}) <= 12


@pytest.mark.parametrize("count", [25, 100])
def test_one_kernel_serves_every_quantile(count):
    found = [launches.recorded(ranking(torch.uint8, count, q / 16))[0] for q in range(17)]
    assert len({launches.specialisation(*launch) for launch in found}) == 1
