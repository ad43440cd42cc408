"""Hands a launch to Inductor through `torch.library.wrap_triton`.

Inductor cannot take our kernels as they are. It copies a kernel's source, but not the modules and
named tuples that it uses. It drops a budget of registers. And where a kernel has inline PTX, it
assumes that every tensor is written, and so copies the frames. So Inductor traces a stub, which has
the same parameters and shows which tensors are written. When it compiles the stub, it gets the
binary of the real kernel.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl
from torch import SymInt, Tensor
from triton.compiler import ASTSource

from torchframes.core.layout import TensorSpec

from ..common.launch import Launch, define_function

WRITTEN = ("out", "scratch", "partials", "edges")  # how the names of written tensors begin
# Inductor gives a parameter 32 bits if the example's value fits them. With this added, none does.
INTEGER_OFFSET = 2**40
# A stub must never run. This is no instruction, so compiling one by mistake fails.
NOT_AN_INSTRUCTION = "torchframes_stub $0;"


class EmbeddedKernel(NamedTuple):
    stub: Any
    kernel: Any  # takes the tensors and the dynamic integers, and holds all other arguments
    options: dict[str, Any]
    aligned: tuple[bool, ...]  # whether the plan has each tensor start at a 16-byte boundary


_kernels: dict[str, EmbeddedKernel] = {}

# Inductor would compute a tensor anew for each launch that reads it. This op has it stored once.
_library = torch.library.Library("torchframes_packaging", "DEF")
_library.define("realize(Tensor tensor, SymInt[] strides) -> Tensor")
_library.impl("realize", lambda tensor, strides: tensor, "CompositeExplicitAutograd")
_realize = torch.ops.torchframes_packaging.realize.default
torch.library.register_fake(
    _realize, lambda tensor, strides: tensor.new_empty_strided(tensor.shape, strides), lib=_library
)


@triton.jit
def _opaque(value: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Hides a value from Triton, which would choose other layouts if it knew a stride."""
    if ARCH == 0:
        return value
    elif value.dtype.primitive_bitwidth == 64:
        return tl.inline_asm_elementwise("mov.b64 $0, $1;", "=l,l", [value], value.dtype, True, 1)
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], value.dtype, True, 1)


def integer_type(launch: Launch, name: str) -> Any:
    return launch.function.fn.__annotations__[name]


def _embed(
    launch: Launch, tensors: dict[str, Tensor], integers: dict[str, Any], dynamic: list[str]
) -> EmbeddedKernel:
    constants = {name: launch.arguments[name] for name in launch.arguments if name not in integers}
    arguments = []
    for name in launch.function.arg_names:
        if name not in integers:
            arguments.append(name if name in tensors or name in constants else "None")
            continue
        dtype = f"tl.{integer_type(launch, name).name}"
        value = f"({name} - {INTEGER_OFFSET}).to({dtype})"
        if name not in dynamic:
            value = f"tl.full((), {int(integers[name])}, {dtype})"
        arguments.append(f"_opaque({value}, ARCH)")
    body = f"    body({', '.join(arguments)})\n"
    aligned = tuple(TensorSpec.of(tensor).address == 0 for tensor in tensors.values())

    # Inductor's caches see only the stub, so its name must change with anything in the kernel.
    code = getattr(launch.function, "cache_key", "")  # which the interpreter's functions lack
    digest = hashlib.sha256(repr((code, body, constants, launch.options, aligned)).encode())
    name = f"{launch.function.fn.__name__}_{digest.hexdigest()[:12]}"
    if name not in _kernels:
        header = f"def {name}({', '.join([*tensors, *dynamic])}):\n"
        scope = {"body": launch.function, "_opaque": _opaque}
        for key, constant in constants.items():  # the interpreter cannot see into a constexpr
            scope[key] = constant if triton.knobs.runtime.interpret else tl.constexpr(constant)
        kernel = define_function(name, header + body, __name__, scope)
        spoiled = f'tl.inline_asm_elementwise("{NOT_AN_INSTRUCTION}", "=r", [], tl.int32, True, 1)'
        lines = [
            f"    tl.store({key}, tl.load({key}) + {spoiled})\n"
            if key.startswith(WRITTEN)
            else f"    tl.load({key})\n"
            for key in tensors
        ]
        stub = define_function(name, header + "".join(lines), f"{__name__}.stubs", {})
        _kernels[name] = EmbeddedKernel(
            triton.jit(stub), triton.jit(kernel), launch.options, aligned
        )
    return _kernels[name]


def trace_launches(launches: Sequence[tuple[Launch, Any, Sequence[Any], dict[str, Any]]]) -> None:
    """Add an op's launches to the graph that is being traced.

    Each comes with its number of programs, its tensors and its integers, which may be dynamic.
    """
    stored: dict[Tensor, Tensor] = {}  # a tensor's hash is its identity
    for launch, programs, tensors, integers in launches:
        named = zip(launch.function.arg_names, tensors, strict=False)
        given = {name: tensor for name, tensor in named if tensor is not None}
        for name, tensor in given.items():
            if tensor not in stored:
                is_written = name.startswith(WRITTEN)
                stored[tensor] = tensor if is_written else _realize(tensor, tensor.stride())
        dynamic = [
            name
            for name, value in integers.items()
            if isinstance(value, SymInt) and value.node.expr.free_symbols
        ]
        torch.library.wrap_triton(_embed(launch, given, integers, dynamic).stub)[(programs,)](
            *(stored[tensor] for tensor in given.values()),
            *(integers[name] + INTEGER_OFFSET for name in dynamic),
        )


@contextlib.contextmanager
def compiling_embedded_kernels() -> Iterator[None]:
    """Have `triton.compile` give each stub's real kernel. Inductor must compile in this process."""
    from torchframes.core.inductor_private import storing_results_of

    original = triton.compile

    def compile(source: Any, target: Any = None, options: Any = None, **others: Any) -> Any:
        name = getattr(source, "name", "")
        embedded = next((found for key, found in _kernels.items() if name.startswith(key)), None)
        if embedded is None:
            return original(source, target, options, **others)
        aligned = tuple(bool(source.attrs.get((i,))) for i in range(len(embedded.aligned)))
        if aligned != embedded.aligned:
            raise RuntimeError(
                f"Inductor has moved a tensor of {name} to another alignment than was planned; "
                "pass the op a tensor that is not also part of a torch.cat or torch.stack"
            )
        # Kernels read bools as bytes.
        signature = {
            key: "*u8" if kind in ("*i1", "*u1") else kind for key, kind in source.signature.items()
        }
        return original(ASTSource(embedded.kernel, signature), target, embedded.options)

    with mock.patch.object(triton, "compile", compile), storing_results_of(_realize):
        yield
