"""What the sweep tries: sizes, layouts, grids, dtypes and masks that no other benchmark names."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, bfloat16, float16, float32, float64, int8, int16, int32, int64, uint16

BATCH_BYTES = 2**28


class Layout(NamedTuple):
    stored: tuple[int, ...]  # one frame's shape in memory
    view: Callable[[Tensor], Tensor] = lambda frames: frames
    fetched: float = 1  # elements that memory delivers for each pixel, as they lie between pixels


def _channels_first(frames: Tensor) -> Tensor:
    return frames.permute(0, 3, 1, 2)


def _time_last(frames: Tensor) -> Tensor:
    return frames.view(*frames.shape[1:], -1).permute(2, 0, 1)


LAYOUTS = {
    "720p": Layout((720, 1280)),
    "640×480": Layout((480, 640)),
    "64×64": Layout((64, 64)),
    "1001×999": Layout((999, 1001)),
    "720p crop": Layout((720, 1280), lambda x: x[:, 11:-10, 13:-10]),
    "720p transposed": Layout((1280, 720), lambda x: x.mT),
    "224×224 planar RGB": Layout((3, 224, 224)),
    "224×224 RGB": Layout((224, 224, 3), _channels_first),
    "720p RGB": Layout((720, 1280, 3), _channels_first),
    "720p RGBA": Layout((720, 1280, 4), _channels_first),
    "720p, RGB of RGBA": Layout((720, 1280, 4), lambda x: _channels_first(x[..., :3]), 4 / 3),
    "720p, green of RGB": Layout((720, 1280, 3), lambda x: x[..., 1], 3),
    "one Bayer plane": Layout((1536, 2048), lambda x: x[:, 0::2, 1::2], 2),
    "four Bayer planes": Layout((768, 2, 1024, 2), lambda x: x.permute(0, 2, 4, 1, 3)),
    "256×256, 8 bands": Layout((256, 256, 8), _channels_first),
    "720p, time last": Layout((720, 1280), _time_last),
}
COMMON = ("720p", "224×224 planar RGB", "224×224 RGB", "one Bayer plane")
# A "still" mask is one frame of bools. One for "each" frame lies as `frames > 0` does.
MASKS = ("still", "each")
OTHER_DTYPES = (torch.bool, int8, int16, int32, int64, float16, bfloat16, float64)
TILE_OPS = ("tile_means", "tile_stats")
STACK_OPS = ("accumulate_", "running_mean_", "frame_stats", "window_mean")
SORTING_OPS = ("frame_median", "clipped_mean", "mode_filter")  # bound by arithmetic: no ceiling
SORTED_FRAMES = 16


class Case(NamedTuple):
    op: str
    layout: str
    dtype: torch.dtype = torch.uint8
    mask: str | None = None
    grid: tuple[int, int] = (16, 16)
    frames: int | None = None  # otherwise enough for BATCH_BYTES

    @property
    def length(self) -> int:
        frame_bytes = math.prod(LAYOUTS[self.layout].stored) * self.dtype.itemsize
        return self.frames or math.ceil(BATCH_BYTES / frame_bytes)

    @property
    def name(self) -> str:
        parts = [self.op, self.layout, str(self.dtype).removeprefix("torch.")]
        parts += ["grid {}×{}".format(*self.grid)] * (self.op in TILE_OPS)
        parts += [f"{self.mask} mask"] * bool(self.mask)
        return ", ".join(parts + [f"batch of {self.frames}"] * bool(self.frames))


def _cases() -> Iterator[Case]:
    product, usual = itertools.product, (torch.uint8, uint16, float32)
    for op in *TILE_OPS, *STACK_OPS:
        if op != "running_mean_":  # it reads as `accumulate_` does
            yield from (Case(op, *choice) for choice in product(LAYOUTS, usual))
        yield from (Case(op, "720p", dtype) for dtype in OTHER_DTYPES)
        if op != "window_mean":
            yield from (Case(op, *choice) for choice in product(COMMON, usual, (None, *MASKS)))
        for layout, dtype, count in product(("224×224 RGB", "720p"), usual[::2], (1, 8, 64)):
            if op != "window_mean" or count > 1:
                yield Case(op, layout, dtype, frames=count)
    grids = {
        "720p": [(1, 1), (3, 3), (90, 160), (180, 320), (360, 640), (720, 1), (1, 1280)],
        "224×224 RGB": [(1, 1), (7, 7), (14, 14), (32, 32), (56, 56)],
        "224×224 planar RGB": [(1, 1), (7, 7), (14, 14), (32, 32), (56, 56)],
    }
    for op, layout, dtype in product(TILE_OPS, grids, usual[::2]):
        yield from (Case(op, layout, dtype, grid=grid) for grid in grids[layout])
    for op, layout, count in product(SORTING_OPS, COMMON, (3, SORTED_FRAMES)):
        yield Case(op, layout, frames=count)


CASES = list(dict.fromkeys(_cases()))
