"""NVIDIA's NPP, which comes with the CUDA toolkit. It is let off the scaling and normalising."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_void_p
from typing import Any

import torch
from torch import Tensor

SUPERSAMPLING = 8  # the only one of its filters that does not alias


def _structure(*types: Any) -> Any:
    fields = [(f"field{i}", kind) for i, kind in enumerate(types)]
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


Size, Rect = _structure(c_int, c_int), _structure(*[c_int] * 4)
StreamContext = _structure(c_void_p, *[c_int] * 4, ctypes.c_size_t, *[c_int] * 4)


def _call(library: str, name: str, *arguments: Any) -> Callable[[], None]:
    function = getattr(ctypes.CDLL(f"/usr/local/cuda/lib64/lib{library}.so"), name)
    gpu = torch.cuda.get_device_properties(0)
    limits = gpu.multi_processor_count, gpu.max_threads_per_multi_processor, 1024
    context = StreamContext(None, 0, *limits, gpu.shared_memory_per_block, gpu.major, gpu.minor)

    def call() -> None:
        if status := function(*arguments, context):
            raise RuntimeError(f"{name} gave the status {status}")

    return call


def resizer(rgb: Tensor, side: int) -> Callable[[], Tensor]:
    """For contiguous `(N, H, W, 3)` frames."""
    count, height, width, _ = rgb.shape
    out = rgb.new_empty(count, side, side, 3)
    pairs = zip(rgb, out, strict=True)
    table = torch.tensor(
        [[a.data_ptr(), 3 * width, b.data_ptr(), 3 * side] for a, b in pairs]
    ).cuda()
    regions = (
        Size(width, height),
        Rect(0, 0, width, height),
        Size(side, side),
        Rect(0, 0, side, side),
    )
    resize = _call(
        "nppig",
        "nppiResizeBatch_8u_C3R_Ctx",
        *regions,
        SUPERSAMPLING,
        c_void_p(table.data_ptr()),
        count,
    )

    def run(_keep: object = (rgb, table)) -> Tensor:
        resize()
        return out

    return run


def nv12_resizer(luma: Tensor, chroma: Tensor, side: int) -> Callable[[], Tensor]:
    """For contiguous `(N, H, W)` and `(N, H / 2, W / 2, 2)`, which convert as one tall frame."""
    count, height, width = luma.shape
    rgb = luma.new_empty(count, height, width, 3)
    planes = (c_void_p * 2)(luma.data_ptr(), chroma.data_ptr())
    target = c_void_p(rgb.data_ptr()), 3 * width, Size(width, count * height)
    convert = _call("nppicc", "nppiNV12ToRGB_709CSC_8u_P2C3R_Ctx", planes, width, *target)
    resize = resizer(rgb, side)

    def run() -> Tensor:
        convert()
        return resize()

    return run
