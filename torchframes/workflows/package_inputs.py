"""Has a compiled package refuse an input of another dtype, size or strides, and not misread it.

Inductor checks only if an environment variable is set, and never compares two inputs or checks
what tracing assumed of their sizes.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from ..core.inductor_private import as_cpp


class _CheckingIndices(torch.fx.Interpreter):
    """Checks the index of each `select`, which the fake tensors of torch 2.11 do not."""

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        """A branch or a `no_grad` block is a graph of its own, which is checked too."""
        found = super().get_attr(target, args, kwargs)
        return _CheckingIndices(found).run if isinstance(found, torch.fx.GraphModule) else found

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.aten.select.int and isinstance(args[2], int):
            length = args[0].shape[args[1]]
            if isinstance(length, int) and not -length <= args[2] < length:
                raise IndexError(args[2])
        return super().call_function(target, args, kwargs)


def _runs_with_size_1(program: ExportedProgram, examples: list[Any], symbol: Any) -> bool:
    """Torch traces as if no dynamic size were 1, so it lets a program read a second frame."""

    def number(size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        node: Any = size.node
        return int(node.expr.xreplace(node.shape_env.backed_var_to_val | {symbol: 1}))

    def stand_in(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        shape, strides = [*map(number, x.shape)], [*map(number, x.stride())]
        return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)

    fake_mode = next(x.fake_mode for x in examples if hasattr(x, "fake_mode"))
    try:
        with fake_mode, torch.no_grad():
            _CheckingIndices(program.graph_module).run(*map(stand_in, examples))
    except (IndexError, RuntimeError, AssertionError):
        return False
    return True


def conditions(program: ExportedProgram, largest: dict[Any, int]) -> list[Any]:
    """What export and the kernels' plans have assumed of the dynamic sizes, in SymPy."""
    examples = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    sizes: list[Any] = [
        n for x in examples for n in getattr(x, "shape", ()) if isinstance(n, torch.SymInt)
    ]
    if not sizes:
        return []
    environment = sizes[0].node.shape_env
    symbols = {symbol for size in sizes for symbol in size.node.expr.free_symbols}
    found = [environment.replace(symbol) <= most for symbol, most in largest.items()]
    for symbol in symbols:
        bounds = environment.var_to_range[symbol]
        takes_1 = bounds.lower <= 2 and _runs_with_size_1(program, examples, symbol)
        least = 1 if takes_1 else max(2, bounds.lower)
        found += [sympy.Ge(symbol, least, evaluate=False), symbol <= min(bounds.upper, 2**40)]
    for guard in environment.guards:
        condition = environment.replace(guard.expr)
        if condition.free_symbols and condition.free_symbols <= symbols:
            # Other guards often say only that a size is not 1, which has been tried above.
            exempt = [] if condition.is_Equality else condition.free_symbols
            found.append(sympy.Or(condition, *(sympy.Eq(symbol, 1) for symbol in exempt)))
    return [condition for condition in dict.fromkeys(found) if condition.free_symbols]


def _refuse_unless(condition: str, expected: object) -> str:
    return f'if (!({condition})) throw std::runtime_error("expected {expected}");'


def size_checks(conditions: list[Any], inputs: list[Any]) -> Iterator[str]:
    """C++ that checks the dynamic sizes and strides of a package's inputs."""
    names: dict[Any, Any] = {}  # each symbol in terms of the first size that gives it
    for kind, (i, tensor) in itertools.product(("size", "stride"), enumerate(inputs)):
        for dim, number in enumerate(getattr(tensor, f"get_{kind}")()):
            actual = f"ConstantHandle(inputs[{i}]).{kind}s()[{dim}]"
            name, symbols = sympy.Symbol(f"inputs[{i}].{kind}({dim})"), sympy.S(number).free_symbols
            for symbol in symbols - names.keys():  # export allows only sizes of the form a * n + b
                start, step = number.subs(symbol, 0), number.coeff(symbol)
                names[symbol] = (name - start) / step
                yield f"int64_t {symbol} = ({actual} - ({start})) / {step};"
            if symbols:
                expected = f"{name} == {number.xreplace(names)}"
                yield _refuse_unless(f"{actual} == {as_cpp(number)}", expected)
    spelled = {str(symbol): str(name) for symbol, name in names.items()}
    for condition in conditions:
        readable = re.sub(r"\bs\d+\b", lambda name: spelled[name[0]], str(condition))
        yield _refuse_unless(as_cpp(condition), readable)
