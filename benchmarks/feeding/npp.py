"""Resizing with NVIDIA's NPP, which is let off the scaling and normalising."""

import functools
from collections.abc import Callable
from ctypes import c_void_p

import torch
from torch import Tensor

from ..common.npp import Rect, Size, load

SUPERSAMPLING = 8  # the only one of its filters that does not alias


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
    resize = functools.partial(
        load("nppig", "nppiResizeBatch_8u_C3R_Ctx"),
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
    convert = load("nppicc", "nppiNV12ToRGB_709CSC_8u_P2C3R_Ctx")
    resize = resizer(rgb, side)

    def run() -> Tensor:
        convert(planes, width, *target)
        return resize()

    return run
