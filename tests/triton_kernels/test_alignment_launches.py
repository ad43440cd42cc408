"""What the GPU back end compiles for `shift_frames` and `estimate_shifts`."""

import oracle
import pytest
import torch
from backends import from_tensors
from processes import run_python

pytest.importorskip("triton")

import launches

from torchframes.ops.common import stats
from torchframes.triton_kernels import alignment


def stack(dtype, shape=(5, 480, 640)):
    return torch.empty(shape, dtype=dtype, device="meta")


def shifting(frames, taps, fill=torch.nan, arch=90):
    out = stack(stats.mean_dtype(frames.dtype), frames.shape)
    shifts = stack(torch.float64, (len(frames), 2))
    plan = from_tensors(alignment.plan_shift)
    found = launches.recorded(lambda: plan(frames, taps, fill)(out, frames, shifts), arch)
    assert found
    return found


def matching(dtype, arch):
    planes, pairs = stack(dtype, (5, 2, 480, 640)), stack(torch.float32, (5, 2, 480, 321, 2))
    steps = {
        "despike": (planes,) * 3,
        "laplacian": (*[planes] * 4, pairs),
        "blocks": (pairs,) * 6,
        "whiten": (pairs,) * 7,
    }

    def run():
        for name, tensors in steps.items():
            from_tensors(getattr(alignment, f"plan_{name}"))(tensors[1])(*tensors)

    return launches.recorded(run, arch)


def compile_every_way(target):
    """Runs in a process of its own, where kernels are not interpreted."""
    colour = stack(torch.uint8, (5, 480, 640, 3)).movedim(-1, 1)
    jobs = [(stack(torch.uint16), 4), (colour, 2), (stack(torch.float64).mT, 8)]
    if target == "90":
        jobs += [(stack(dtype), 4) for dtype in oracle.DTYPES]
    arch = 0 if target == "gfx942" else int(target)
    found = [launch for job in jobs for launch in shifting(*job, arch=arch)]
    for launch in found + matching(torch.float32, arch) + matching(torch.float64, arch):
        launches.compile_and_check(target, *launch)


@pytest.mark.parametrize("target", launches.TARGETS)
@pytest.mark.slow
def test_compiles_ahead_of_time(target):
    run_python(f"import test_alignment_launches as t; t.compile_every_way({target!r})")


def test_many_sizes_need_few_kernels():
    shapes = [(count, side, side + 3) for count in (1, 2, 50) for side in range(100, 4000, 97)]
    found = [launch for shape in shapes for launch in shifting(stack(torch.uint16, shape), 4)]
    assert len({launches.specialisation(*launch) for launch in found}) <= 12
