"""Registers an op with everything that PyTorch can ask of it.

The dispatcher drops trailing arguments that equal their defaults, so every function given here
must repeat the schema's defaults.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]

_library = torch.library.Library("torchframes", "DEF")
# Kernels take any strides, so the compiler need not copy an input into the layout it traced.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
_KERNEL_KEYS = (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)

plain_forms: dict[Any, Function] = {}


@functools.cache
def gpu_kernels(name: str) -> ModuleType:
    """A module of `triton_kernels`, which imports Triton at its first use."""
    try:
        return importlib.import_module(f"..triton_kernels.{name}", __package__)
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        message = "CUDA tensors need Triton: run `pip install triton`, or pass CPU tensors"
        raise ModuleNotFoundError(message, name="triton") from error


def is_exporting() -> bool:
    # In torch 2.11 the public function is true under torch.compile too.
    return getattr(torch.compiler, "_is_exporting_flag", True) and torch.compiler.is_exporting()


def _has_tangent(args: tuple[Any, ...]) -> bool:
    # Compiled code enters the one dual level without telling `forward_ad`, so ask each tensor.
    for arg in args:
        if isinstance(arg, Tensor) and arg.is_floating_point() and arg.layout is torch.strided:
            _, tangent = torch._unpack_dual(arg, 0)
            if tangent is not None:
                return True
    return False


def _needs_derivative(args: tuple[Any, ...]) -> bool:
    return (torch._C._any_requires_grad(*args) and torch.is_grad_enabled()) or _has_tangent(args)


def _below_autograd(op: Any, keyset: Any, args: tuple[Any, ...]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keyset & torch._C._after_autograd_keyset, *args)


class _Recorded(torch.autograd.Function):
    """An op whose first argument has a gradient."""

    @staticmethod
    def forward(
        ctx: Any, op: Any, keyset: Any, backward: Function, linear: bool, *args: Any
    ) -> Any:
        results = _below_autograd(op, keyset, args)
        ctx.backward_function = backward
        ctx.others = {i: arg for i, arg in enumerate(args) if not isinstance(arg, Tensor)}
        ctx.arg_count = len(args)
        tensors = [arg if isinstance(arg, Tensor) else None for arg in args]
        if linear:  # its backward needs no values, so the frames may be changed or freed
            tensors[0] = args[0].new_empty(()).expand(args[0].shape)
        ctx.save_for_backward(*tensors, *(results if isinstance(results, tuple) else ()))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        saved, count = ctx.saved_tensors, ctx.arg_count
        args = [ctx.others.get(i, saved[i]) for i in range(count)]
        gradient = None
        if any(grad is not None for grad in grads):
            gradient = ctx.backward_function(grads, saved[count:], *args)
        return None, None, None, None, gradient, *[None] * (count - 1)


def define(
    schema: str,
    *,
    compiled: Function,
    plain: Function,
    fake: Function,
    batched: Function,
    backward: Function | None,
    linear: bool = False,
) -> None:
    """Register `torch.ops.torchframes.NAME`.

    `compiled` serves CPU and CUDA tensors. `plain` is the same op in torch alone, for other
    devices, export, and forward-mode and `torch.func` differentiation. `batched` is the vmap rule.
    `backward(grads, results, *args)` gives the gradient of the first argument, where a gradient
    may be None and `results` is empty for an op with one result. A `linear` op's gets frames of
    the right shape only. An op that writes to an argument has no `backward`, and refuses inputs
    that need one.
    """
    name = _library.define(schema, tags=_TAGS)
    op = getattr(torch.ops.torchframes, name).default
    ends_in_kernel: dict[int, bool] = {}
    writes = op._schema.is_mutable  # otherwise only the first argument can have a derivative

    def differentiate(keyset: Any, args: tuple[Any, ...]) -> Any:
        if backward is None:
            raise RuntimeError(
                f"{op.name()} writes in place and has no gradient, but an argument needs one; "
                "use the form that returns a new tensor, or detach the arguments"
            )
        if torch._C._are_functorch_transforms_active() or _has_tangent(args):
            return plain(*args)
        return _Recorded.apply(op, keyset, backward, linear, *args)

    def autograd(keyset: Any, *args: Any) -> Any:
        if (writes or args[0].dtype.is_floating_point) and _needs_derivative(args):
            return differentiate(keyset, args)
        # A second trip through the dispatcher would cost as much as a whole native op.
        keys = keyset.raw_repr()
        if keys not in ends_in_kernel:
            below = keyset & torch._C._after_autograd_keyset
            ends_in_kernel[keys] = below.highestPriorityTypeId() in _KERNEL_KEYS
        return compiled(*args) if ends_in_kernel[keys] else _below_autograd(op, keyset, args)

    for key in _KERNEL_KEYS:
        _library.impl(name, compiled, key.name)
    _library.impl(name, plain, "CompositeExplicitAutograd")
    _library.impl(name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_vmap(op, batched, lib=_library)
    plain_forms[op] = plain
