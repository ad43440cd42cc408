"""The ops in NVIDIA's NPP, which takes one rectangle of one frame a call."""

import ctypes
import functools
import itertools
from ctypes import c_void_p

import torch
from torch import Tensor

from ..common.npp import Size, load

LIBRARY = "nppist"


def _suffix(frames: Tensor) -> str:
    return f"{8 * frames.itemsize}u_C1R_Ctx"


def _pitch(frames: Tensor) -> int:
    return frames.stride(-2) * frames.itemsize


def _addresses(stack: Tensor) -> list[int]:
    first, step = stack.data_ptr(), stack.stride(0) * stack.itemsize
    return [first + i * step for i in range(len(stack))]


@functools.cache
def _scratch(query: str, width: int, height: int, *levels: int) -> Tensor:
    size = ctypes.c_size_t()
    load(LIBRARY, query)(Size(width, height), *levels, ctypes.byref(size))
    return torch.zeros(size.value, dtype=torch.uint8, device="cuda")


def tile_histograms(frames: Tensor, grid: int, bins: int, range: tuple[int, int]) -> Tensor:
    height, width = (side // grid for side in frames.shape[1:])
    query = f"nppiHistogramEvenGetBufferSize_{_suffix(frames)}"
    scratch = c_void_p(_scratch(query, width, height, bins + 1).data_ptr())
    count = load(LIBRARY, f"nppiHistogramEven_{_suffix(frames)}")
    out = frames.new_empty(len(frames), grid, grid, bins, dtype=torch.int32)
    tiles = frames[0].view(grid, height, grid, width)
    offsets = [tile - frames.data_ptr() for band in tiles for tile in _addresses(band[0])]
    sources = itertools.product(_addresses(frames), offsets)
    pitch, size, levels = _pitch(frames), Size(width, height), (bins + 1, *range)
    for source, target in zip(sources, _addresses(out.view(-1, bins)), strict=True):
        count(c_void_p(sum(source)), pitch, size, c_void_p(target), *levels, scratch)
    return out


def frame_differences(frames: Tensor, reference: Tensor, grid: int) -> Tensor:
    """It is let off the tiles, which would each take a call."""
    height, width = frames.shape[1:]
    query = f"nppiNormDiffL1GetBufferHostSize_{_suffix(frames)}"
    scratch = c_void_p(_scratch(query, width, height).data_ptr())
    norm = load(LIBRARY, f"nppiNormDiff_L1_{_suffix(frames)}")
    out = frames.new_empty(len(frames), dtype=torch.float64)
    pitch, size = _pitch(frames), Size(width, height)
    for a, b, total in zip(
        *map(_addresses, (frames, reference.expand_as(frames), out)), strict=True
    ):
        norm(c_void_p(a), pitch, c_void_p(b), pitch, size, c_void_p(total), scratch)
    return out / (height * width)


def box_stats(frame: Tensor, boxes: list[list[int]]) -> tuple[Tensor, ...]:
    """For uint8. The scratch for the whole frame serves every box."""
    query = "nppiMeanStdDevGetBufferHostSize_8u_C1R_Ctx"
    scratch = c_void_p(_scratch(query, *frame.shape[::-1]).data_ptr())
    describe = load(LIBRARY, "nppiMean_StdDev_8u_C1R_Ctx")
    out = frame.new_empty(2, len(boxes), dtype=torch.float64)
    first, pitch = frame.data_ptr(), _pitch(frame)
    for (x1, y1, x2, y2), mean, std in zip(boxes, *map(_addresses, out), strict=True):
        source = c_void_p(first + y1 * pitch + x1)
        describe(source, pitch, Size(x2 - x1, y2 - y1), scratch, c_void_p(mean), c_void_p(std))
    return tuple(out)
