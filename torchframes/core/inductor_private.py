"""The private names of Inductor that `compile_package` uses. Importing them takes seconds."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import torch._inductor
from torch._inductor import ir, lowering
from torch._inductor.codegen import cpp_utils
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.virtualized import V

as_cpp: Callable[[Any], str] = cpp_utils.cexpr  # a SymPy expression


def compile_and_package(program: Any, path: str, options: dict[str, Any]) -> None:
    torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=options)


def storing_results_of(op: Any) -> contextlib.AbstractContextManager[Any]:
    """Have `op(tensor, strides)` give that tensor in memory, copied only where it must be."""
    return mock.patch.dict(lowering.lowerings, {op: ir.ExternKernel.require_exact_strides})


def checking_inputs(
    checks: Callable[[list[Any]], Iterable[str]],
) -> contextlib.AbstractContextManager[Any]:
    """Have every call run Inductor's checks of its `inputs`, and the C++ that `checks` writes."""
    original = CppWrapperCpu.generate_input_output_runtime_checks

    def write(wrapper: Any) -> None:
        original(wrapper)
        inputs = list(V.graph.graph_inputs.values())
        wrapper.prefix.writelines([
            "static void check_inputs(AtenTensorHandle* inputs) {",
            *(f"check_input_{i}(inputs);" for i in range(len(inputs))),
            *checks(inputs),
            "}",
            "#define __check_inputs_outputs(inputs, _) check_inputs(inputs)",
        ])  # fmt: skip

    return mock.patch.object(CppWrapperCpu, "generate_input_output_runtime_checks", write)
