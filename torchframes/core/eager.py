"""Keeps `torch.compile` from tracing code that uses threads, files or Python state."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from .torch_private import COMPILER_MODULE, disable_compiler

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, without importing the compiler for those who do not use it."""
    disabled: Callable[Arguments, Result] = disable_compiler(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # The compiler must not get as far as `sys.modules`, for the reason that `has_type` gives.
        may_compile = torch.compiler.is_compiling() or COMPILER_MODULE in sys.modules
        return (disabled if may_compile else function)(*args, **kwargs)

    return call
