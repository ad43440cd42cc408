"""What the Triton back end would launch on a given GPU, found and compiled without one."""

import contextlib
import importlib
import pkgutil
import re
import subprocess
import tempfile
from unittest import mock

import pytest
import torch
import triton
from backends import from_tensors
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

import torchframes
from torchframes import triton_kernels
from torchframes.ops.common import plan_cache, registry, stats
from torchframes.ops.tiles import tiling
from torchframes.triton_kernels.common import driver, launch
from torchframes.triton_kernels.tiles import stats_plan as tiles

MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(triton_kernels.__path__, f"{triton_kernels.__name__}.")
]
PLANNERS = [module for module in MODULES if hasattr(module, "describe_device")]
RTX_3060 = launch.Device(86, 28, 3 * 2**20)
_TOO_OLD = pytest.mark.skipif(triton.__version__.startswith("3.6"), reason="its ptxas lacks sm_110")
THOR = pytest.param("110", marks=_TOO_OLD)
TARGETS = ["75", "80", "86", "87", "89", "90", "100", THOR, "120", "gfx942"]
# What a program may have. All other targets are held to the limit of sm_86, sm_89 and sm_120.
SHARED_BYTES, USUAL_SHARED_BYTES = {"75": 64 * 1024, "gfx942": 64 * 1024}, 99 * 1024


def recorded(call, arch=90):
    """The `Launch` objects of `call()`, each with its tensors. No tensor is read.

    The GPU is an RTX 3060 for sm_86, and otherwise has the size of an H100.
    """
    found = []
    device = RTX_3060 if arch == RTX_3060.arch else launch.Device(arch, 132, 50 * 2**20)
    with (
        mock.patch.object(launch.Launch, "run", lambda *run: found.append(run[:2])),
        contextlib.ExitStack() as stack,
    ):
        for planner in PLANNERS:
            stack.enter_context(mock.patch.object(planner, "describe_device", return_value=device))
        call()
    return [(call, [launch._bools_as_bytes(t) for t in tensors]) for call, tensors in found]


def of_op(name, *arguments, arch=90, **options):
    """What a public function launches on a GPU, given tensors on the CPU."""

    def call():
        with (
            mock.patch.object(registry, "kernels", lambda name, _: registry.gpu_kernels(name)),
            mock.patch.object(plan_cache, "calls", {}),
        ):
            getattr(torchframes, name)(*arguments, **options)

    return recorded(call, arch)


def planned(frames, arch=90, with_stats=False, mask=None, **pair):
    """What a tile op launches."""
    tilings, shape = tiling.resolve(frames.shape, frames.dtype, pair.get("grid"), pair.get("tile"))
    outs = stats.empty_stats(frames, shape)[: 5 if with_stats else 1]
    mask = None if mask is None else mask.expand(frames.shape)
    return recorded(
        lambda: from_tensors(tiles.plan_tile_stats)(frames, mask, tilings, outs, 0)(
            frames, mask, outs
        ),
        arch,
    )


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


def dump(compiled, option):
    """The output of `cuobjdump`."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, option, file.name
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def resource(compiled, name):
    """Such as "REG", "STACK", or "SHARED" for the shared memory that inline PTX declares."""
    return int(re.search(rf"{name}:(\d+)", dump(compiled, "-res-usage"))[1])


def compile_and_check(target, call, tensors):
    """Gives the PTX, or nothing for AMD."""
    compiled = compile_for(target, call, tensors)
    shared = compiled.metadata.shared + (0 if target == "gfx942" else resource(compiled, "SHARED"))
    assert shared <= SHARED_BYTES.get(target, USUAL_SHARED_BYTES), (compiled.name, shared)
    if target == "gfx942":
        assert compiled.asm["hsaco"]
        return ""
    assert compiled.asm["cubin"]
    # `PackedLaunch` relies on this list of parameters.
    ptx = compiled.asm["ptx"]
    integers = [name for name in call.arguments if name.islower()]
    expected = sum(t is not None for t in tensors) + len(integers) + driver.SCRATCH_POINTERS
    assert len(re.findall(rf"\.param .*{compiled.name}_param_\d+", ptx)) == expected
    if int(target) >= 90:
        assert ptx.index("griddepcontrol.wait") < re.search(r"(ld|st)\.global", ptx).start()
    return ptx
