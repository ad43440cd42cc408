"""Compiles an exported program into an AOTInductor package that holds our GPU kernels."""

import contextlib
import functools
import threading
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from ..core.dynamic import Packaging, packaging
from ..core.layout import TensorSpec
from ..core.torch_private import tree_leaves
from ..ops.common import registry

_compiling = threading.Lock()  # compiling replaces functions of torch and Triton for a while


def calls(program: ExportedProgram, name: str) -> bool:
    """Whether an op has this in its name, also in a branch or an autocast or `no_grad` block."""
    graphs = [part.graph for part in program.graph_module.modules() if hasattr(part, "graph")]
    nodes = [node for graph in graphs for node in graph.nodes if node.op == "call_function"]
    return any(name in str(node.target) for node in nodes)


def has_kernels(op: Any, frames: Tensor) -> bool:
    """Whether a package can hold the op's kernels. The chunked ops need threads on the host."""
    return frames.is_cuda and "chunked" not in op.name()


def _aligned(argument: Any) -> Any:
    """Plans depend on where a tensor starts, and Inductor may move one to a 16-byte boundary."""
    if isinstance(argument, Tensor) and TensorSpec.of(argument).address:
        return argument.clone()
    return argument


def _trace_kernels(op: Any, arguments: tuple[Any, ...]) -> Any:
    shape = arguments[0].shape
    if any(isinstance(size, torch.SymInt) for size in shape[1:][-2:]):
        raise ValueError(
            f"{op.name()} has frames of the shape {tuple(shape)}, but a package needs a fixed "
            "height and width; make only the batch size dynamic"
        )
    aligned = [_aligned(argument) for argument in arguments]
    device = arguments[0].device.type
    # Autocast would halve the precision of the steps that an op takes in plain torch.
    is_cast = torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False) if is_cast else contextlib.nullcontext():
        results = registry.implementations[op](*aligned)
    for i in registry.written[op]:
        if aligned[i] is not arguments[i]:
            arguments[i].copy_(aligned[i])
    return arguments[0] if op.name().endswith("_") else results


class _TracingKernels(TorchFunctionMode):
    """Has each of our ops on a GPU add its launches to the graph, in place of itself."""

    def __init__(self, package: Packaging) -> None:
        super().__init__()
        self._package = package

    def __torch_function__(self, op: Any, _: Any, arguments: Any = (), kwargs: Any = None) -> Any:
        if op not in registry.implementations or not has_kernels(op, arguments[0]):
            return op(*arguments, **(kwargs or {}))
        token = packaging.set(self._package)
        try:
            return _trace_kernels(op, arguments)
        finally:
            packaging.reset(token)


def export_with_kernels(
    module: torch.nn.Module, inputs: tuple[Any, ...], dynamic_shapes: Any
) -> tuple[ExportedProgram, Packaging]:
    """The first export gives each op its arguments as the dispatcher would.

    The second traces the launches, and checks what the ops assume of dynamic sizes.
    """
    export = functools.partial(torch.export.export, args=inputs, dynamic_shapes=dynamic_shapes)
    program, package, outer = export(module), Packaging(), torch.nn.Module()
    if calls(program, "vmap"):
        program = program.run_decompositions({})  # which applies each op's rule for vmap
    outer.program = program.module()  # which asserts what the first export assumed

    @functools.wraps(module.forward)  # `dynamic_shapes` refers to that signature
    def forward(*inputs: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
        package.sizes = [n for x in tensors for n in x.shape if isinstance(n, torch.SymInt)]
        with _TracingKernels(package):
            return outer.get_submodule("program")(*inputs)

    outer.forward = forward
    return export(outer), package


def compile_program(program: ExportedProgram, package: Packaging, path: str) -> None:
    from ..core import inductor_private
    from .package_inputs import conditions, size_checks

    checks = functools.partial(size_checks, conditions(program, package.largest))
    # Inductor's own check would refuse a batch of 1.
    options: dict[str, Any] = {"aot_inductor.check_lowerbound": False}
    with _compiling, inductor_private.checking_inputs(checks), contextlib.ExitStack() as stack:
        if calls(program, "triton"):
            stack.enter_context(registry.gpu_kernels("packaging").compiling_embedded_kernels())
            options["compile_threads"] = 1
        inductor_private.compile_and_package(program, path, options)
