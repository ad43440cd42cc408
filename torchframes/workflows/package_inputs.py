"""Has a compiled package refuse an input of another dtype, size or strides, and not misread it.

Inductor checks only if an environment variable is set, and never compares two inputs.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.virtualized import V


def _refuse(condition: str, message: str) -> str:
    return f'if ({condition}) throw std::runtime_error("{message}");'


def _checks(graph: Any, largest: dict[Any, int]) -> Iterator[str]:
    """C++ that runs Inductor's checks of the inputs, and then checks their dynamic sizes."""
    inputs = list(graph.graph_inputs.values())
    yield from (f"check_input_{i}(inputs);" for i in range(len(inputs)))
    dynamic = [
        (number, f"ConstantHandle(inputs[{i}]).{kind}s()[{dim}]", f"{kind} {dim} of input {i}")
        for kind in ("size", "stride")
        for i, tensor in enumerate(inputs)
        for dim, number in enumerate(getattr(tensor, f"get_{kind}")())
        if getattr(number, "free_symbols", None)
    ]
    known: set[Any] = set()
    for number, actual, name in dynamic:
        for symbol in number.free_symbols - known:  # export allows only sizes of the form a * n + b
            known.add(symbol)
            bounds = graph.sizevars.shape_env.var_to_range[symbol]
            first = 1 if bounds.lower <= 2 else bounds.lower  # torch traces as if no size were 1
            last = min(bounds.upper, largest.get(symbol, 2**40))
            least, most, start = (number.subs(symbol, n) for n in (first, last, 0))
            outside = f"{actual} < {least} || {actual} > {most}"
            yield _refuse(outside, f"{name} must be from {least} to {most}")
            yield f"int64_t {symbol} = ({actual} - ({start})) / {number.coeff(symbol)};"
        yield _refuse(f"{actual} != {cexpr(number)}", f"{name} does not match the other sizes")


@contextlib.contextmanager
def always_checking_inputs(largest: dict[Any, int]) -> Iterator[None]:
    """`largest` has the upper bounds that the kernels put on dynamic sizes."""
    original = CppWrapperCpu.generate_input_output_runtime_checks

    def write_checks(wrapper: Any) -> None:
        original(wrapper)
        wrapper.prefix.writeline("static void check_inputs(AtenTensorHandle* inputs) {")
        wrapper.prefix.writelines([*_checks(V.graph, largest), "}"])
        wrapper.prefix.writeline("#define __check_inputs_outputs(inputs, _) check_inputs(inputs)")

    with mock.patch.object(CppWrapperCpu, "generate_input_output_runtime_checks", write_checks):
        yield
