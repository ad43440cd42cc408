"""Helps to export programs that run without torchframes."""

from collections.abc import Callable
from typing import Any

from .ops.common.registry import references

__all__ = ["decompositions"]


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Return the table that replaces our ops by their references in plain torch.

    Pass it to `ExportedProgram.run_decompositions`. The result converts to ONNX, or to an
    AOTInductor package, that needs nothing of this library. It is slower than the kernels and holds
    64-bit copies of the frames.

    Example:
        >>> model = torchframes.transforms.TileMeans(grid=2)
        >>> program = torch.export.export(model, (torch.ones(4, 4),))
        >>> program = program.run_decompositions(torchframes.export.decompositions())
        >>> "torchframes" in str(program.graph)
        False
    """
    return dict(references)
