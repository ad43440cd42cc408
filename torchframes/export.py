"""Helps to export programs that run without torchframes."""

import importlib.metadata
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.torch_version import TorchVersion

from .core.torch_private import tree_leaves
from .ops.common.registry import references
from .ops.preprocess import exported
from .workflows import packaging

__all__ = ["compile_package", "decompositions"]


def _converts_resize_rightly() -> bool:
    """Onnxscript before 0.7.1 gives Resize other weights than torch's, and does not say so."""
    try:
        return bool(TorchVersion(importlib.metadata.version("onnxscript")) >= "0.7.1")
    except importlib.metadata.PackageNotFoundError:
        return True


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Return the table that replaces our ops by their references in plain torch.

    Pass it to `ExportedProgram.run_decompositions`. The result needs nothing of this library, and
    converts to ONNX or TorchScript. It is slower than the kernels, which `compile_package` keeps.
    Even tiles of `tile_means` become plain sums, and `preprocess` becomes ONNX's Resize where that
    gives the same result. Everything else holds 64-bit copies of the frames.

    Example:
        >>> model = torchframes.transforms.TileMeans(grid=2)
        >>> program = torch.export.export(model, (torch.ones(4, 4),))
        >>> program = program.run_decompositions(torchframes.export.decompositions())
        >>> "torchframes" in str(program.graph)
        False
    """
    table = dict(references)
    if _converts_resize_rightly():
        table[torch.ops.torchframes.preprocess.default] = exported.preprocess
    return table


def compile_package(
    module: torch.nn.Module,
    example_inputs: tuple[Any, ...],
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
) -> str:
    """Compile a module into an AOTInductor package that runs without Python or torchframes.

    Ops on CUDA tensors become our GPU kernels, for the kind of GPU that holds the example. Ops on
    CPU tensors become their `decompositions`. The package refuses an input whose dtype, strides or
    fixed sizes differ from the example's. Compiling needs a C++ compiler, and for a GPU the CUDA
    toolkit.

    Args:
        module: Any module that `torch.export.export` can take.
        example_inputs: A tuple with the tensors of one call. A dynamic size must be 2 or more.
        path: The file to write, which ends in `.pt2`. An existing one is replaced at the end.
        dynamic_shapes: As for `torch.export.export`. Each op's tensors may have one dynamic size,
            such as the batch's or the number of frames, but not the height or width.

    Returns:
        The path, for `torch._inductor.aoti_load_package` or libtorch's `AOTIModelPackageLoader`.

    Example:
        >>> model = torchframes.transforms.TileMeans(grid=8)
        >>> frames = torch.zeros(4, 1080, 1920, dtype=torch.uint8, device="cuda")  # doctest: +SKIP
        >>> batch = [{0: torch.export.Dim("batch")}]
        >>> torchframes.export.compile_package(model, (frames,), "m.pt2", batch)  # doctest: +SKIP
        'm.pt2'
    """
    target = Path(os.path.realpath(path))
    if Path(path).suffix != ".pt2":
        raise ValueError(f"a package's name must end in .pt2, got {os.fspath(path)!r}")
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"cannot write {os.fspath(path)}: there is no folder {target.parent}"
        )
    for value in tree_leaves(example_inputs):
        if not isinstance(value, torch.Tensor | None):
            raise TypeError(
                f"a package takes only tensors, and would freeze {value!r}; keep it in the module"
            )
    program, package = packaging.export_with_kernels(module, example_inputs, dynamic_shapes)
    if packaging.calls(program, "torchframes."):
        program = program.run_decompositions(decompositions())
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".torchframes-") as folder:
        written = Path(folder, Path(path).name)
        packaging.compile_program(program, package, str(written))
        written.replace(target)
    return os.fspath(path)
