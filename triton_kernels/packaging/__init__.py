"""Puts the kernels into an AOTInductor package, for `torchframes.export.compile_package`."""

from .embedding import compiling_embedded_kernels
from .planners import TracedPlanners

__all__ = ["TracedPlanners", "compiling_embedded_kernels"]
