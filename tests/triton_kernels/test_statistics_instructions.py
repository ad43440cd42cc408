"""The ops over tiles, regions and time run few enough instructions for an RTX 3060's memory."""

from unittest import mock

import pytest
import torch
from processes import run_python
from torch import bfloat16, float16, float32, int8, int16, uint8, uint16
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

import instructions
import launches

import torchframes
from torchframes.ops.common import plan_cache, registry
from torchframes.triton_kernels.common.launch import Device

DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in (uint8, int8, uint16, int16, float16, bfloat16, float32)
}
FRAME = 1080, 1920
BOX = 256


def like_frame(dtype):
    return torch.empty(FRAME, dtype=dtype)


def boxes():
    return torch.tensor([[0, 0, BOX, BOX]] * (FRAME[0] * FRAME[1] // BOX**2))


def interleaved(frames):
    return frames.new_empty((*frames.shape, 3)).permute(0, 3, 1, 2)


# The arguments of each op, for a stack. After the name of the op comes that of a variant.
CALLS = {
    "tile_means": lambda x: (x, 8),
    "tile_means rgb": lambda x: (interleaved(x), 8),
    "tile_stats": lambda x: (x, 8),
    "tile_stats masked": lambda x: (x, 8, None, like_frame(torch.bool)),
    "tile_stats rgb": lambda x: (interleaved(x), 8),
    "tile_histograms": lambda x: (x, 8, None, None, 64, (0, 128)),
    "tile_differences": lambda x: (x, torch.empty_like(x), 8),
    "tile_differences threshold": lambda x: (x, torch.empty_like(x), 8, None, None, 2.5),
    "tile_sharpness": lambda x: (x, 8),
    "region_means": lambda x: (x, like_frame(torch.int32), 64),
    "region_stats": lambda x: (x, like_frame(torch.int32), 64),
    "box_stats": lambda x: (x, boxes()),
    "accumulate_": lambda x: (like_frame(float32), x),
    "accumulate_ float64": lambda x: (like_frame(torch.float64), x),
    "running_mean_": lambda x: (like_frame(float32), x, 0.1),
    "frame_stats": lambda x: (x,),
    "frame_stats short": lambda x: (x[:16],),
    "window_mean": lambda x: (x, 8),
    "window_mean long": lambda x: (x[:1].expand(900, -1, -1)[:, :64].contiguous(), 300),
}
# The most float64 instructions, and the most of all, for each byte where memory is not the bound.
EXCEPTIONS = {
    # An exact Laplacian and its moments take about 70 instructions, however small the pixel is.
    ("tile_sharpness", "float16"): (instructions.MOST_FLOAT64, 39),
    ("tile_sharpness", "bfloat16"): (instructions.MOST_FLOAT64, 39),
    # These are at the limit, so another compiler may put them on either side of it.
    ("tile_sharpness", "float32"): (instructions.MOST_FLOAT64, 20),
    ("tile_stats masked", "float16"): (instructions.MOST_FLOAT64, 20),
    ("tile_stats masked", "bfloat16"): (instructions.MOST_FLOAT64, 20),
    # Three channels leave each only 16 values for a run.
    ("tile_stats rgb", "float16"): (0.3, instructions.MOST_INSTRUCTIONS),
    ("tile_stats rgb", "bfloat16"): (0.3, instructions.MOST_INSTRUCTIONS),
    # Signed bytes and their flags are gathered one by one.
    ("tile_stats masked", "int8"): (instructions.MOST_FLOAT64, 26),
    # Only a float64 addition for each value gives these sums all their bits.
    ("accumulate_ float64", "bfloat16"): (0.5, instructions.MOST_INSTRUCTIONS),
}


def plan(name, arguments, arch):
    """An op's launches on a GPU of an RTX 3060's size, and its results."""
    op, results = getattr(torchframes, name), []
    with (
        mock.patch.object(registry, "kernels", lambda name, _: registry.gpu_kernels(name)),
        mock.patch.object(plan_cache, "calls", {}),
        mock.patch.object(launches.launch, "Device", return_value=Device(arch, 28, 3 * 2**20)),
    ):
        return launches.recorded(lambda: results.append(op(*arguments)), arch), results


def record(name, dtype, arch):
    """A call's launches, its frames, and the bytes that it must read or write."""
    arguments = CALLS[name](torch.empty((32, *FRAME), dtype=dtype))
    found, results = plan(name.split()[0], arguments, arch)
    tensors = [each for each in tree_leaves((arguments, results)) if torch.is_tensor(each)]
    frames = [each for each in arguments if torch.is_tensor(each) and each.dim() > 2]
    if name.startswith("region") and dtype.is_floating_point:  # these take two passes
        tensors += frames
    return found, frames, sum(each.nbytes for each in tensors)


def count_launch(call, tensors, frames, arch):
    """The loop that loads most goes over the frames. All other code counts once for each thread."""
    profile, threads = instructions.profile(call, tensors, arch), instructions.threads(call)
    if call.function.__name__ in ("merge_subtiles", "finish_regions", "prepare"):
        return profile.whole * threads
    main = max(profile.loops, key=lambda loop: (loop.loaded, loop.stored))
    steps = sum(each.nbytes for each in frames) / main.loaded
    if "geometry_group_size" in call.arguments:  # these loops load borders and edges too
        steps = call.arguments["geometry_steps"] * threads
    elif call.function.__name__ == "add_regions":  # and this one a region's extremes
        config = call.arguments["CONFIG"]
        steps = frames[0].numel() / (config.vector.value * config.height.value)
    elif main.stored:  # a window's frames may be loaded twice
        steps = frames[0].numel() * float32.itemsize / main.stored
    elif getattr(call.arguments["CONFIG"], "masked", False):
        steps *= 1 + 1 / frames[0].itemsize
    return profile.whole * threads + main * (steps - threads)


def count_per_byte(name, dtype, arch=86):
    found, frames, size = record(name, DTYPES[dtype], arch)
    first, *others = (count_launch(*launch, frames, arch) for launch in found)
    return sum(others, first).per_byte(size)


def check_bounds(name, *dtypes):
    """Runs in a process of its own, where kernels are not interpreted."""
    for dtype in dtypes:
        usual = instructions.MOST_FLOAT64, instructions.MOST_INSTRUCTIONS
        most_float64, most = EXCEPTIONS.get((name, dtype), usual)
        count = count_per_byte(name, dtype)
        assert count.float64 <= most_float64, (dtype, count)
        assert 0.5 < count.instructions <= most, (dtype, count)


def run_here(call):
    run_python(f"import test_statistics_instructions as t; t.{call}")


def test_statistics_of_bytes_over_time_are_bound_by_memory():
    run_here("check_bounds('frame_stats short', 'uint8')")


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_bound_by_memory(name):
    run_here(f"check_bounds({name!r}, *t.DTYPES)")


@pytest.mark.slow
def test_a_data_centre_gpu_keeps_float64():
    run_here("check_float64_is_kept()")


def check_float64_is_kept():
    for name in "tile_stats", "frame_stats":
        assert count_per_byte(name, "float32", 90).float64 > 1


def compile_every_layout(target):
    frames, mask = torch.empty((9, 64, 96), dtype=float16), torch.empty((9, 64, 96), dtype=bool)
    odd, labels = torch.empty((9, 63, 95))[:, 1:], torch.empty((64, 96), dtype=int16)
    jobs = [
        ("tile_means", odd[..., ::5], 2),
        ("tile_stats", frames.bfloat16(), 1, None, mask, 0, False, (1, 9)),
        ("tile_differences", frames.to(uint8), frames[0].float(), 2, None, mask),
        ("tile_differences", odd, odd, 2, None, None, 0.1),
        ("tile_sharpness", odd, 2),
        ("tile_sharpness", frames, 2, None, mask, False, "rggb"),
        ("region_stats", frames, labels, 9),
        ("box_stats", odd, boxes()),
        ("accumulate_", frames[0].double().mT, frames.mT, None, torch.zeros(9, 2).long()),
        ("frame_stats", frames, mask),
        ("frame_stats", frames[:2, 1:, 1:], mask[0, 1:, 1:]),
        ("frame_stats", frames.permute(2, 0, 1)),
        ("frame_stats", frames.to(int16).mT),
        ("window_mean", torch.empty((999, 8, 8), dtype=uint16), 300),
    ]
    for name, *arguments in jobs:
        for found in plan(name, arguments, int(target))[0]:
            launches.compile_and_check(target, *found)


@pytest.mark.parametrize("target", ["75", "86", "89", "110", "120"])
@pytest.mark.slow
def test_compiles_ahead_of_time(target):
    run_here(f"compile_every_layout({target!r})")
