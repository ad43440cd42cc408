"""What the Triton back end would launch on a given GPU, found and compiled without one."""

from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from torchframes.ops import stats, tiling
from torchframes.triton_kernels import launch, tile_plan


def planned(frames, arch=90, with_stats=False, mask=None, **pair):
    """The `Launch` objects of one call, each with its tensors. The frames are never read."""
    tilings, shape = tiling.resolve(frames.shape, frames.dtype, pair.get("grid"), pair.get("tile"))
    outs = stats.empty_stats(frames, shape)[: 5 if with_stats else 1]
    found = []
    with (
        mock.patch.object(launch.Launch, "__call__", lambda *call: found.append(call)),
        mock.patch.object(tile_plan, "describe_device", return_value=launch.Device(arch, 132)),
        mock.patch.object(tile_plan, "_plan", tile_plan._plan.__wrapped__),
    ):
        mask = None if mask is None else mask.expand(frames.shape)
        tile_plan.reduce_tiles(frames, mask, tilings, outs, 0)
    return [(call, [launch._bools_as_bytes(t) for t in tensors]) for call, *tensors in found]


def specialisation(call, tensors):
    """Everything that Triton compiles a kernel anew for."""
    constants = tuple(item for item in call.arguments.items() if item[0].isupper())
    dtypes = tuple(None if tensor is None else tensor.dtype for tensor in tensors)
    return call.function.__name__, dtypes, constants, tuple(call.options.items())


def compile_for(target, call, tensors):
    signature, constants = {}, {}
    arguments = dict(zip(call.function.arg_names, tensors, strict=False), **call.arguments)
    for parameter in call.function.params:
        value = arguments[parameter.name]
        if value is None or parameter.is_constexpr:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        else:
            is_tensor = isinstance(value, torch.Tensor)
            signature[parameter.name] = mangle_type(value) if is_tensor else parameter.annotation
    gpu = GPUTarget("hip", target, 64) if target == "gfx942" else GPUTarget("cuda", int(target), 32)
    return triton.compile(ASTSource(call.function, signature, constants), gpu, call.options)
