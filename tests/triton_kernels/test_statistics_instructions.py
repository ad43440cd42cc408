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
}


def record(name, dtype, arch):
    """An op's launches, the bytes of its frames, and all the bytes that it must read or write."""
    arguments = CALLS[name](torch.empty((32, *FRAME), dtype=dtype))
    op, results = getattr(torchframes, name.split()[0]), []
    with (
        mock.patch.object(registry, "kernels", lambda name, _: registry.gpu_kernels(name)),
        mock.patch.object(plan_cache, "calls", {}),
        mock.patch.object(launches.launch, "Device", lambda *_: Device(arch, 28, 3 * 2**20)),
    ):
        found = launches.recorded(lambda: results.append(op(*arguments)), arch)
    tensors = [each for each in tree_leaves((arguments, results)) if torch.is_tensor(each)]
    frames = [each for each in arguments if torch.is_tensor(each) and each.dim() > 2]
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
    elif main.stored:
        steps = frames[0].numel() * float32.itemsize / main.stored
    elif call.arguments["CONFIG"].__dict__.get("masked"):
        steps *= 1 + 1 / frames[0].itemsize
    if call.function.__name__ == "reduce_over_time":
        steps = max(steps, threads)
    return profile.whole * threads + main * (steps - threads)


def count_per_byte(name, dtype, arch=86):
    found, frames, size = record(name, DTYPES[dtype], arch)
    first, *others = (count_launch(*launch, frames, arch) for launch in found)
    return sum(others, first).per_byte(size)
