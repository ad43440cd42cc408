"""Exported programs that run without torchframes."""

from collections.abc import Callable
from typing import Any

from .ops.common.registry import references

__all__ = ["decompositions"]


def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table for `ExportedProgram.run_decompositions` that turns our ops into plain torch.

    The result converts to ONNX, or to an AOTInductor package, that needs nothing of this library.
    It is slower than the kernels and holds 64-bit copies of the frames.
    """
    return dict(references)
