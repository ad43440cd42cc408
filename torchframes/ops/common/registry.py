"""Registers an op with torch's dispatcher, autograd, vmap, compiler and exporter.

The dispatcher leaves out trailing arguments that equal their defaults. So an op's kernel must
repeat the schema's defaults. The other functions that `define` takes always get every argument.
"""

import ast
import functools
import importlib
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ... import cpu_kernels
from ...core.dynamic import packaging
from ...core.torch_private import (
    KERNEL_KEYS,
    after_autograd,
    below_autograd,
    ends_in_kernel,
    hide_from_compiler,
    is_exporting,
    may_be_in_torch_func,
    may_be_recording,
    unpack_dual,
)
from .batching import batch_first

Function = Callable[..., Any]

_library = torch.library.Library("torchframes", "DEF")
# Kernels take any strides, so the compiler need not copy an input into the layout it traced.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)

references: dict[Any, Function] = {}
implementations: dict[Any, Function] = {}  # what each op runs on CPU and CUDA tensors
written: dict[Any, list[int]] = {}  # the positions of the arguments that each op writes to


@functools.cache
def gpu_kernels(name: str) -> ModuleType:
    """Import a module of `triton_kernels`. Triton is not imported until this is first called."""
    try:
        load = functools.partial(importlib.import_module, f"torchframes.triton_kernels.{name}")
        return cpu_kernels.uninterrupted(load)
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        fix = "run `pip install triton`, or" if sys.platform == "linux" else "it is for Linux, so"
        message = f'CUDA tensors need Triton: {fix} pass CPU tensors or device="cpu"'
        raise ModuleNotFoundError(message, name="triton") from error


def kernels(name: str, frames: Tensor) -> ModuleType:
    """An op family's kernels for the frames' device."""
    if packaging.get():
        planners: ModuleType = gpu_kernels("packaging").TracedPlanners(gpu_kernels(name))
        return planners
    return gpu_kernels(name) if frames.is_cuda else cpu_kernels.load(name)


def _parameters(schema: str) -> list[str]:
    return re.split(r",(?![^\[]*\])", schema.split("->")[0])  # split at commas outside brackets


def _written_arguments(schema: str) -> list[int]:
    """The positions of the arguments that the op writes to, which are marked as `Tensor(a!)`."""
    return [i for i, parameter in enumerate(_parameters(schema)) if "!" in parameter]


def _defaults(schema: str) -> list[Any]:
    """Each argument's default, or None if it has none."""
    texts = (parameter.partition("=")[2].strip(" )") for parameter in _parameters(schema))
    return [ast.literal_eval(text or "None") for text in texts]


def argument_names(schema: str) -> list[str]:
    return [parameter.partition("=")[0].split()[-1].strip(")") for parameter in _parameters(schema)]


def _with_defaults(function: Function, defaults: list[Any]) -> Function:
    def call(*args: Any, **keywords: Any) -> Any:
        return function(*args, *([] if keywords else defaults[len(args) :]), **keywords)

    return call


def _vmap_rule(batched: Function, schema: str) -> Function:
    """Wrap `batched` so that it gets every argument, and a mapped dimension or None for each."""
    defaults = _defaults(schema)

    def rule(info: Any, dims: Any, *args: Any) -> Any:
        missing = defaults[len(args) :]
        return batched(info, (*dims, *[None] * len(missing)), *args, *missing)

    return rule


def _has_traced_offset(target: Tensor) -> bool:
    """Whether a view's offset is symbolic. Inductor would then make an op write at offset 0."""
    return isinstance(target.storage_offset(), torch.SymInt)


def _has_tangent(tensor: Tensor) -> bool:
    # Compiled code enters forward mode without telling `forward_ad`, so we ask the tensor.
    can_have_one = tensor.is_floating_point() and tensor.layout is torch.strided
    return can_have_one and unpack_dual(tensor, 0)[1] is not None


def _needs_derivative(args: tuple[Any, ...]) -> bool:
    for arg in args:
        if isinstance(arg, Tensor) and (
            (arg.requires_grad and torch.is_grad_enabled()) or _has_tangent(arg)
        ):
            return True
    return False


def _redispatch(op: Any, keyset: Any, args: tuple[Any, ...]) -> Any:
    with below_autograd():
        return op.redispatch(after_autograd(keyset), *args)


class _OpWithGradient(torch.autograd.Function):
    """Records an op in the autograd graph. Only its leading arguments have gradients."""

    @staticmethod
    def forward(
        ctx: Any, op: Any, keyset: Any, backward: Function, linear: bool, *args: Any
    ) -> Any:
        results = _redispatch(op, keyset, args)
        ctx.backward_function = backward
        ctx.others = {i: arg for i, arg in enumerate(args) if not isinstance(arg, Tensor)}
        ctx.arg_count = len(args)
        tensors = [arg if isinstance(arg, Tensor) else None for arg in args]
        if linear:  # save only the shape, so that the frames may be changed or freed
            tensors[0] = args[0].new_empty(()).expand(args[0].shape)
        ctx.save_for_backward(*tensors, *(results if isinstance(results, tuple) else ()))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        saved, count = ctx.saved_tensors, ctx.arg_count
        args = [ctx.others.get(i, saved[i]) for i in range(count)]
        found = None
        if any(grad is not None for grad in grads):
            found = ctx.backward_function(grads, saved[count:], *args)
        gradients = found if isinstance(found, tuple) else (found,)
        return None, None, None, None, *gradients, *[None] * (count - len(gradients))


def through_reference() -> None:
    """As an op's `backward`, this has autograd differentiate the op's reference."""


def define(
    schema: str,
    *,
    compiled: Function,
    reference: Function,
    fake: Function,
    batched: Function,
    backward: Function | None,
    linear: bool | Function = False,
    has_gradient: Function | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> None:
    """Register `torch.ops.torchframes.NAME`.

    Args:
        schema: The op's signature, in torch's schema language.
        compiled: Computes the op for CPU and CUDA tensors.
        reference: The same op in plain torch. It serves other devices, export, forward-mode
            autograd and `torch.func`.
        fake: Checks the arguments and returns empty results of the right shape, for tracing.
        batched: The vmap rule.
        backward: `backward(grads, results, *args)` returns the first argument's gradient, or a
            tuple with those of the leading arguments. Entries of `grads` may be None, and `results`
            is empty for an op with one result. With None here, the op refuses inputs that need a
            gradient.
        linear: Whether `backward` needs only the shape of the first argument, not its values. It
            may be a function of the op's arguments.
        has_gradient: A function of the op's arguments that says whether the result depends smoothly
            on any of them. By default it does if the first holds floats.
        tags: More tags for the op.
    """
    name = _library.define(schema, tags=_TAGS + tags)
    op = getattr(torch.ops.torchframes, name).default
    writes = _written_arguments(schema)
    defaults = _defaults(schema)
    reference, fake = _with_defaults(reference, defaults), _with_defaults(fake, defaults)

    def differentiate(keyset: Any, args: tuple[Any, ...]) -> Any:
        if backward is None:
            fake(*args)  # an op on integers raises its own error for floats here
            raise RuntimeError(
                f"{op.name()} writes in place and has no gradient, but an argument needs one; "
                "use an op that returns a new tensor, or detach the arguments"
            )
        has_tangent = any(isinstance(arg, Tensor) and _has_tangent(arg) for arg in args)
        if backward is through_reference or has_tangent or may_be_in_torch_func():
            return reference(*args)
        args = (*args, *defaults[len(args) :])
        is_linear = linear(*args) if callable(linear) else linear
        return _OpWithGradient.apply(op, keyset, backward, is_linear, *args)

    def autograd(keyset: Any, *args: Any) -> Any:
        if has_gradient is None:
            may_need_one = writes or args[0].dtype.is_floating_point
        else:
            may_need_one = has_gradient(*args, *defaults[len(args) :])
        if may_need_one and _needs_derivative(args):
            return differentiate(keyset, args)
        # Call the kernel directly: dispatching again costs as much as a whole native op.
        if ends_in_kernel(keyset):
            return compiled(*args)
        for i in writes:
            if _has_traced_offset(args[i]):
                copy = args[i].clone(memory_format=torch.contiguous_format)
                op(*args[:i], copy, *args[i + 1 :])
                args[i].copy_(copy)
                return None
        return _redispatch(op, keyset, args)

    for key in KERNEL_KEYS:
        _library.impl(name, hide_from_compiler(compiled), key.name)
    _library.impl(name, reference, "CompositeExplicitAutograd")
    _library.impl(name, hide_from_compiler(autograd), "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_vmap(op, _vmap_rule(batched, schema), lib=_library)
    references[op], implementations[op], written[op] = reference, compiled, writes


def define_in_place(
    signature: str,
    *,
    compiled: Function,
    reference: Function,
    check: Function,
    batched: Function,
    tags: tuple[torch.Tag, ...] = (),
) -> None:
    """Register an op `NAME_` that changes and returns its first argument.

    `compiled` and the vmap rule `batched` change that argument in place. `reference` returns its
    new value, and `check` only raises the op's errors.

    Two helper ops are registered too, and saved models may name all three. `torch.compile` cannot
    handle an op that returns an argument, so it traces `_NAME_into`, which returns nothing. Export
    cannot decompose an op that writes to an argument, so it traces `_NAME_copy`, which returns a
    new tensor.
    """
    name, parameters = signature.split("_(")

    def returning_nothing(function: Function) -> Function:
        def call(*args: Any) -> None:
            function(*args)

        return call

    def on_copy(target: Tensor, *args: Any) -> Tensor:
        copy = target.clone(memory_format=torch.contiguous_format)
        compiled(copy, *args)
        return copy

    def fake_copy(target: Tensor, *args: Any) -> Tensor:
        check(target, *args)
        return target.new_empty(target.shape)

    def batched_copy(info: Any, dims: Any, target: Tensor, *args: Any) -> tuple[Tensor, int]:
        copy = batch_first(target, dims[0], info.batch_size).clone()
        batched(info, (0, *dims[1:]), copy, *args)
        return copy, 0

    define(
        f"_{name}_into({parameters} -> ()",
        compiled=compiled,
        reference=returning_nothing(lambda target, *args: target.copy_(reference(target, *args))),
        fake=returning_nothing(check),
        batched=lambda *args: (batched(*args), None),
        backward=None,
        tags=tags,
    )
    define(
        f"_{name}_copy({parameters.replace('(a!)', '')} -> Tensor",
        compiled=on_copy,
        reference=lambda *args: reference(*args).contiguous(),
        fake=fake_copy,
        batched=batched_copy,
        backward=None,
        tags=tags,
    )
    into, copy = (getattr(torch.ops.torchframes, f"_{name}_{form}") for form in ("into", "copy"))

    def through_copy(*args: Any) -> Any:
        """Compute the new value and copy it back. Lazily negated views also need this."""
        return args[0].copy_(copy.default(*args))

    def in_place(keyset: Any, *args: Any) -> Any:
        if ends_in_kernel(keyset) and not (may_be_recording(keyset) and _needs_derivative(args)):
            compiled(*args)
        elif is_exporting() or _has_traced_offset(args[0]) or args[0].is_neg():
            through_copy(*args)
        else:
            into.default(*args)
        return args[0]

    def batched_in_place(info: Any, dims: Any, *args: Any) -> tuple[Tensor, int]:
        batched(info, dims, *args)
        return args[0], dims[0]

    _library.define(f"{signature} -> Tensor(a!)", tags=_TAGS)
    _library.impl(
        f"{name}_", hide_from_compiler(in_place), "CompositeImplicitAutograd", with_keyset=True
    )
    _library.impl(f"{name}_", through_copy, "Functionalize")
    rule = _vmap_rule(batched_in_place, signature)
    torch.library.register_vmap(f"torchframes::{name}_", rule, lib=_library)
    op = getattr(torch.ops.torchframes, f"{name}_").default
    implementations[op], written[op] = compiled, [0]
