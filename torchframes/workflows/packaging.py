"""Compiles an exported program into an AOTInductor package that holds our GPU kernels."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from ..core.dynamic import Packaging, packaging
from ..core.layout import TensorSpec
from ..ops.common import registry

_compiling = threading.Lock()  # compiling replaces functions of torch and Triton for a while


def has_kernels(frames: Tensor) -> bool:
    return frames.is_cuda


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
    results = registry.implementations[op](*aligned)
    for parameter, argument, copy in zip(op._schema.arguments, arguments, aligned, strict=False):
        if parameter.alias_info is not None:
            if copy is not argument:
                argument.copy_(copy)
            results = argument if op._schema.returns else None
    return results


class _TracingKernels(TorchFunctionMode):
    """Has each of our ops on a GPU add its launches to the graph, in place of itself."""

    def __init__(self, package: Packaging) -> None:
        super().__init__()
        self._package = package

    def __torch_function__(
        self, op: Any, types: Any, arguments: Any = (), kwargs: Any = None
    ) -> Any:
        if op not in registry.implementations or not has_kernels(arguments[0]):
            return op(*arguments, **(kwargs or {}))
        token = packaging.set(self._package)
        try:
            return _trace_kernels(op, arguments)
        finally:
            packaging.reset(token)


class _WithSignature(torch.nn.Module):
    """An exported program with its module's signature, to which `dynamic_shapes` refers."""

    def __init__(self, program: ExportedProgram, module: torch.nn.Module) -> None:
        super().__init__()
        self.program = program.module(check_guards=False)
        self.forward = functools.wraps(module.forward)(lambda *inputs: self.program(*inputs))


def export_with_kernels(
    module: torch.nn.Module, inputs: tuple[Any, ...], dynamic_shapes: Any
) -> tuple[ExportedProgram, Packaging]:
    """The first export gives each op its arguments as the dispatcher would.

    The second traces the launches, and checks what the ops assume of dynamic sizes.
    """
    export = functools.partial(torch.export.export, args=inputs, dynamic_shapes=dynamic_shapes)
    package, exported = Packaging(), _WithSignature(export(module), module)
    with _TracingKernels(package):
        return export(exported), package


def _input_checks(graph: Any, package: Packaging) -> Iterator[str]:
    """C++ that runs Inductor's checks of the inputs, and then checks their dynamic sizes."""
    from torch._inductor.codegen.cpp_utils import cexpr

    def refuse(condition: str, message: str) -> str:
        return f'if ({condition}) throw std::runtime_error("{message}");'

    dynamic = []
    for i, tensor in enumerate(graph.graph_inputs.values()):
        yield f"check_input_{i}(inputs);"
        for kind, numbers in ("size", tensor.get_size()), ("stride", tensor.get_stride()):
            dynamic += [
                (
                    number,
                    f"ConstantHandle(inputs[{i}]).{kind}s()[{dim}]",
                    f"input {i}: {kind} {dim}",
                )
                for dim, number in enumerate(numbers)
                if getattr(number, "free_symbols", None)
            ]
    known = set()
    for number, actual, name in sorted(dynamic, key=lambda entry: not entry[0].is_Symbol):
        if number.is_Symbol and number not in known:
            known.add(number)
            bounds = graph.sizevars.shape_env.var_to_range[number]
            least = 1 if bounds.lower <= 2 else bounds.lower  # torch traces as if no size were 1
            most = min(bounds.upper, package.largest.get(number, 2**62))
            yield f"int64_t {number} = {actual};"
            yield refuse(
                f"{number} < {least} || {number} > {most}", f"{name} must be {least} to {most}"
            )
        elif number.free_symbols <= known:
            yield refuse(f"{actual} != {cexpr(number)}", f"{name} does not match the other sizes")


@contextlib.contextmanager
def _always_checking_inputs(package: Packaging) -> Iterator[None]:
    """Have the package refuse an input of another dtype, size or strides, and not misread it.

    Inductor checks only if an environment variable is set, and never compares two inputs.
    """
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
    from torch._inductor.virtualized import V

    original = CppWrapperCpu.generate_input_output_runtime_checks

    def write_checks(wrapper: Any) -> None:
        original(wrapper)
        wrapper.prefix.writeline("static void check_inputs(AtenTensorHandle* inputs) {")
        wrapper.prefix.writelines([*_input_checks(V.graph, package), "}"])
        wrapper.prefix.writeline("#define __check_inputs_outputs(inputs, _) check_inputs(inputs)")

    with mock.patch.object(CppWrapperCpu, "generate_input_output_runtime_checks", write_checks):
        yield


def compile_program(program: ExportedProgram, package: Packaging, path: str) -> None:
    from torch._inductor import aoti_compile_and_package

    with _compiling, _always_checking_inputs(package), contextlib.ExitStack() as stack:
        options: dict[str, Any] = {"aot_inductor.check_lowerbound": False}  # we check that
        if any("triton" in str(node.target) for node in program.graph.nodes):
            stack.enter_context(registry.gpu_kernels("packaging").compiling_embedded_kernels())
            options["compile_threads"] = 1
        aoti_compile_and_package(program, package_path=path, inductor_configs=options)
