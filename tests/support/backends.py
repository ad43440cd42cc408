"""Runs the ops on each implementation, from CPU tensors, keeping their strides and offsets."""

import inspect
from dataclasses import replace

import numpy as np
import pytest
import shared_counters
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import torchframes
from torchframes import cpu_kernels
from torchframes.core.layout import TensorSpec
from torchframes.ops.common import plan_cache, registry

# "triton" plans for an idle GPU and "triton-crowded" for a full one, whatever the input's size.
# Without a GPU both run in Triton's interpreter.
NAMES = ["cpu", "reference", "triton", "triton-crowded"]
# The same two with the kernels of a GPU whose float64 is slow, on whatever runs the tests.
GEFORCE = ["triton-geforce", "triton-geforce-crowded"]


def storage_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def from_tensors(planner):
    """The same planner, taking tensors in place of their specs."""
    return lambda *arguments: planner(*tree_map_only(torch.Tensor, TensorSpec.of, arguments))


def move(tensor, device):
    """The same view of a copy of the whole storage."""
    if tensor is None or device == "cpu":
        return tensor
    storage = storage_bytes(tensor).to(device)
    moved = torch.empty(0, dtype=tensor.dtype, device=device)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return moved.set_(storage.untyped_storage(), *place)


def _take(results):
    """The bytes of results, whose memory is spoiled so that reusing it unwritten would show."""
    flat = [result.view(-1).view(torch.uint8) for result in tree_leaves(results)]
    taken = [data.cpu().numpy().tobytes() for data in flat]
    for data in flat:
        data.fill_(0x55)
    return taken


class _UseReferences(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        return registry.references.get(op, op)(*arguments, **(keywords or {}))


class Backend:
    def __init__(self, name, device):
        self.name = name
        self.device = device

    def _moved(self, arguments):
        return [move(a, self.device) if isinstance(a, torch.Tensor) else a for a in arguments]

    def _run(self, name, *arguments, **keywords):
        arguments = self._moved(arguments)
        if self.name == "reference":
            with _UseReferences():
                return getattr(torchframes, name)(*arguments, **keywords)
        if self.device == "cuda":  # the first launch of a plan takes another path
            first = _take(getattr(torchframes, name)(*arguments, **keywords))
        results = getattr(torchframes, name)(*arguments, **keywords)
        if self.device == "cuda":
            assert _take(tree_map(torch.clone, results)) == first
        return tree_map(torch.Tensor.cpu, results)

    def _run_in_place(self, name, target, *arguments):
        """Changes `target`, and whatever else in its storage the op changes."""
        if self.name == "reference":
            op = getattr(torch.ops.torchframes, f"_{name}copy").default
            return target.copy_(registry.references[op](target, *arguments))
        copies = [move(target, self.device) for _ in range(2 if self.device == "cuda" else 1)]
        for copy in copies:
            assert getattr(torchframes, name)(copy, *self._moved(arguments)) is copy
        assert torch.equal(storage_bytes(copies[0]), storage_bytes(copies[-1]))
        storage_bytes(target).copy_(storage_bytes(copies[0]))
        return target

    def means(self, *arguments, **keywords):
        return self.tile_means(*arguments, **keywords)

    def stats(self, *arguments, **keywords):
        return self.tile_stats(*arguments, **keywords)

    def __getattr__(self, name):
        """Any op, with the arguments of its public function. Frames may be narrow."""
        signature = inspect.signature(getattr(torchframes, name))

        def call(*arguments, **keywords):
            if "narrow" in signature.parameters:
                keywords.setdefault("narrow", True)
            bound = signature.bind(*arguments, **keywords)
            bound.apply_defaults()
            results = (self._run_in_place if name.endswith("_") else self._run)(name, *bound.args)
            is_stats = signature.return_annotation is torchframes.Stats
            return torchframes.Stats(*results) if is_stats else results

        return call

    def accumulator(self, **options):
        if self.name == "reference":
            pytest.skip("an accumulator has no reference")
        return torchframes.FrameAccumulator(device=self.device, **options)

    @property
    def interpreted(self):
        return self.name.startswith("triton") and self.device == "cpu"

    def skip_if_slow(self):
        if self.name != "cpu" and self.device == "cpu":
            pytest.skip("too large for the interpreter and the reference")


def _hurry_interpreter(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.interpreter import interpreter_builder as builder

    def call(function, *args, original=InterpretedFunction.__call__, **kwargs):
        """Calls among our functions need not patch the language again."""
        ours = function.fn.__module__.startswith("torchframes")
        return (function.rewrite() if ours else original.__get__(function))(*args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "__call__", call)
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


def _shrink_tile_kernels(monkeypatch):
    """The interpreter's time goes by operations and not by lanes, so unroll less in wider programs.

    `test_tile_configs.py` runs the configurations that ship.
    """
    from torchframes.triton_kernels.regions import label_plan
    from torchframes.triton_kernels.tiles import config, gather_tuning, unit_tiles, vector_tuning

    count = config.count_subtiles
    monkeypatch.setattr(vector_tuning, "_choose_loop", lambda *_: (2, None))
    monkeypatch.setattr(gather_tuning, "_budget", lambda *_: (8, None))
    monkeypatch.setattr(unit_tiles, "COLUMN_HEIGHTS", (2,))
    monkeypatch.setattr(label_plan, "THREADS", 512)
    monkeypatch.setattr(label_plan, "UNIT_PIXELS", 4)
    monkeypatch.setattr(config, "count_subtiles", lambda chosen: 16 * count(chosen))


def _check_interpreted_assertions(monkeypatch):
    """The interpreter skips them, and could not take a block of conditions."""
    from triton.runtime.interpreter import interpreter_builder as builder

    def create_assert(condition, message):
        assert condition.data.all(), message

    monkeypatch.setattr(builder, "options", replace(builder.options, debug=True))
    monkeypatch.setattr(builder, "create_assert", create_assert)


def _fuse_interpreted_fma(monkeypatch):
    """The interpreter rounds the product, and `window_mean` relies on a GPU's not doing so."""
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    def fma(x, y, z):
        with np.errstate(all="ignore"):
            exact = x.data.astype(np.longdouble) * y.data + z.data
        return TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    monkeypatch.setattr(interpreter_builder, "create_fma", fma)


def _keep_interpreted_comparisons_boolean(monkeypatch):
    """The interpreter broadcasts them in their operands' type, which 3.9 refuses as a mask."""
    import triton.language as tl
    from triton.runtime.interpreter import interpreter_builder

    def binary_op(*arguments, original=interpreter_builder.binary_op):
        result = original(*arguments)
        if result.data.dtype == np.bool_:
            result.dtype = tl.int1
        return result

    monkeypatch.setattr(interpreter_builder, "binary_op", binary_op)


def gpu_kernels(name, load=cpu_kernels.load):
    """Stands in for `cpu_kernels.load`, which serves streaming too."""
    is_family = "." not in name
    return registry.gpu_kernels(name) if is_family else load(name)


def _pretend_slow_float64(monkeypatch, device):
    """A GPU compiles the source for sm_86 to its own code. The interpreter cannot run its PTX."""
    import launches

    from torchframes.triton_kernels.common import float64

    if device == "cpu":
        monkeypatch.setattr(float64.has_slow_float64, "fn", lambda arch: True)
        return
    for planner in launches.PLANNERS:
        found = planner.describe_device(torch.device(device))
        pretended = found._replace(arch=75 if found.arch == 75 else 86)
        monkeypatch.setattr(planner, "describe_device", lambda device, own=pretended: own)


def use_triton(monkeypatch, crowded, as_shipped=False, geforce=False):
    """Send the ops to the Triton kernels. Gives the device for their tensors."""
    triton = pytest.importorskip("triton")
    from torchframes.triton_kernels.regions import label_plan
    from torchframes.triton_kernels.temporal import plan as accumulation
    from torchframes.triton_kernels.temporal import tuning
    from torchframes.triton_kernels.tiles import config, differences, histograms, sharpness
    from torchframes.triton_kernels.tiles import planning as tiles

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        if triton.__version__.startswith("3.6"):
            pytest.skip("the interpreter of Triton 3.6 cannot run loops with run-time bounds")
        monkeypatch.setattr(cpu_kernels, "load", gpu_kernels)
        _fuse_interpreted_fma(monkeypatch)
        _keep_interpreted_comparisons_boolean(monkeypatch)
        _hurry_interpreter(monkeypatch)
        _check_interpreted_assertions(monkeypatch)
        shared_counters.emulate(monkeypatch)
        if not as_shipped:
            _shrink_tile_kernels(monkeypatch)
    real = tiles.describe_device(torch.device(device))
    pretended = real._replace(processors=1 if crowded else 2**30)
    for planner in tiles, differences, histograms, sharpness, label_plan:
        monkeypatch.setattr(planner, "describe_device", lambda device: pretended)
    monkeypatch.setattr(config, "SATURATING_THREADS", 1)
    # An idle GPU cuts time into parts, even for these short stacks; a full one never does.
    pretended_for_stacks = real._replace(
        processors=0 if crowded else 4, cache_bytes=0 if crowded else 2**30
    )
    monkeypatch.setattr(accumulation, "describe_device", lambda device: pretended_for_stacks)
    monkeypatch.setattr(tuning, "SHORTEST_PART", 4)
    if geforce:
        _pretend_slow_float64(monkeypatch, device)
    # A cache of their own keeps these plans from other tests.
    monkeypatch.setattr(plan_cache, "calls", {})
    return device


def activate(name, monkeypatch):
    device = "cpu"
    if name.startswith("triton"):
        device = use_triton(monkeypatch, name.endswith("crowded"), geforce=name in GEFORCE)
    # This mode has `torch.empty` give NaN or the largest integer, so unwritten results show.
    if device == "cpu":
        monkeypatch.setattr(plan_cache, "quick_empty", {})
        monkeypatch.setattr(plan_cache, "calls", {})
    torch._C._set_deterministic_algorithms(True)
    yield Backend(name, device)
    torch._C._set_deterministic_algorithms(False)
