"""The work that is timed, and its inputs. Nothing here depends on a peer.

Inputs of three dimensions are stacks of frames. Those of two are shared by all the frames.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import skimage
import torch
from torch import Tensor, float32, int16, uint8, uint16

import torchframes
from torchframes.core.packings import PACKINGS

Inputs = tuple[Tensor, ...]
Shape = tuple[int, int, int]

CAMERA, MOVIE, HD = (2048, 4096), (512, 512), (1080, 1920)
REGIONS, CELL_RADIUS, BOXES = 500, 5, 100


def _depth(dtype: torch.dtype) -> int:
    return 8 if dtype == uint8 else 12


def signed(frames: Tensor) -> Tensor:
    """Torch has few ops for uint16. Values of 12 bits fit int16, and need no conversion."""
    return frames.view(int16) if frames.dtype == uint16 else frames


def noise(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    options: Any = {"generator": torch.Generator(device).manual_seed(0), "device": device}
    words = torch.randint(2**32, (math.prod(shape) * dtype.itemsize // 4,), **options).int()
    if dtype != uint8:
        words &= 0x0FFF0FFF
    return (words.view(dtype).view(shape),)


def photograph(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """A pan over copies of scikit-image's `camera`. For 12 bits, the lowest four are noise."""
    count, height, width = shape
    canvas = np.pad(skimage.data.camera(), [(0, count + height), (0, count + width)], "symmetric")
    if dtype != uint8:
        canvas = 16 * canvas.astype("int16") + np.random.default_rng(0).integers(
            16, size=canvas.shape, dtype="int16"
        )
    pitch = canvas.shape[1]
    frames = torch.from_numpy(canvas).to(device).as_strided(shape, (pitch + 1, pitch, 1))
    return (frames.contiguous().to(dtype),)


def flat(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    return (torch.full(shape, 100, dtype=dtype, device=device),)


def two_stacks(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    return photograph((2 * shape[0], *shape[1:]), dtype, device)[0].chunk(2)


def one_reference(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    (frames,) = photograph((shape[0] + 1, *shape[1:]), dtype, device)
    return frames[1:], frames[0]


def frame_before(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    (frames,) = photograph((shape[0] + 1, *shape[1:]), dtype, device)
    return frames[1:], frames[:-1]


def _nearest_centres(height: int, width: int, device: str) -> tuple[Tensor, Tensor]:
    """Each pixel's squared distance from the nearest of some random centres, and its number."""
    centres = torch.randperm(height * width, generator=torch.Generator().manual_seed(0))
    centres = centres[:REGIONS].int().to(device)
    down = (torch.arange(height, device=device).int()[:, None] - centres // width).square()
    across = (torch.arange(width, device=device).int()[:, None] - centres % width).square()
    squares, numbers = zip(*((row + across).min(-1) for row in down), strict=True)
    return torch.stack(squares), torch.stack(numbers).int()


def voronoi(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    return *photograph(shape, dtype, device), _nearest_centres(*shape[1:], device)[1]


def cells(shape: Shape, dtype: torch.dtype, device: str) -> Inputs:
    """Small discs on a background, which is label 0."""
    squares, numbers = _nearest_centres(*shape[1:], device)
    return *photograph(shape, dtype, device), numbers * (squares <= CELL_RADIUS**2)


def random_boxes(sets: int, device: str) -> Tensor:
    """`(sets, BOXES, 4)`, with sides of 16 to 255 pixels, inside a 1080p frame."""
    random = np.random.default_rng(0)
    sides = random.integers(16, 256, (sets, BOXES, 2))
    corners = random.integers(HD[::-1] - sides)
    return torch.from_numpy(np.concatenate([corners, corners + sides], -1)).to(device)


def fields(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


class Case(NamedTuple):
    name: str
    op: str
    make: Callable[[Shape, torch.dtype, str], Inputs]
    dtype: torch.dtype
    options: Mapping[str, Any]
    size: tuple[int, int] = CAMERA
    group: str | None = None  # of cases, of which the docs show only the worst
    compiled: bool = False  # whether torch.compile is a peer. Each graph takes seconds to compile

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.size) * self.dtype.itemsize

    def inputs(self, device: str, frames: int | None = None) -> Inputs:
        """By default 2,000 frames of a movie, and otherwise 1 GiB: far more than any cache."""
        frames = frames or (2000 if self.size == MOVIE else 2**30 // self.frame_bytes)
        return self.make((frames, *self.size), self.dtype, device)

    def run(self, *inputs: Tensor) -> Any:
        return getattr(torchframes, self.op)(*inputs, **self.options)

    def bytes_moved(self, inputs: Inputs) -> int:
        """The results, and each byte of the inputs once, even where two of them overlap."""
        read = end = 0
        for start, size in sorted((tensor.data_ptr(), tensor.nbytes) for tensor in inputs):
            read += max(0, start + size - max(start, end))
            end = max(end, start + size)
        return read + sum(int(result.nbytes) for result in fields(self.run(*inputs)))


def _kind(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _histograms(dtype: torch.dtype, bins: int) -> list[Case]:
    group = f"histograms, {_kind(dtype)}, {bins:,} bins"
    options = {"bins": bins, "range": (0, 2 ** _depth(dtype))}
    case = functools.partial(Case, op="tile_histograms", dtype=dtype, group=group)
    return [
        case(f"{group}, grid {grid}, {make.__name__}", make=make, options={"grid": grid, **options})
        for grid, make in itertools.product((1, 8), (noise, photograph, flat))
    ]


def _zones(dtype: torch.dtype) -> list[Case]:
    level, grid = 2 ** (_depth(dtype) - 8), {"grid": 32}
    works: list[tuple[str, str, Any, dict[str, Any]]] = [
        ("Bayer means", "tile_means", photograph, {**grid, "bayer": "rggb"}),
        ("valid means", "tile_means", photograph, {**grid, "valid": (16 * level, 235 * level)}),
        ("differences of two stacks", "tile_differences", two_stacks, grid),
        ("differences from one reference", "tile_differences", one_reference, grid),
        ("differences from the frame before", "tile_differences", frame_before, grid),
        ("sharpness", "tile_sharpness", photograph, {"grid": 8}),
    ]
    return [
        Case(f"{name}, {_kind(dtype)}", op, make, dtype, options, compiled=dtype == uint8)
        for name, op, make, options in works
    ]


def _unpacking(packing: str) -> Case:
    size = CAMERA[0], CAMERA[1] * PACKINGS[packing].bit_depth // 8
    case = Case(f"unpack {packing}", "unpack", noise, uint8, {"packing": packing}, size)
    return case._replace(compiled=packing == "mipi10")


def _regions(stat: str, what: str, make: Any, dtype: torch.dtype) -> Case:
    name = f"{stat} of {REGIONS} {what}, {_kind(dtype)}"
    return Case(name, f"region_{stat}", make, dtype, {"count": REGIONS}, MOVIE)


CASES = [
    *_histograms(uint8, 256),
    *_histograms(uint16, 256),
    *_histograms(uint16, 4096),
    *_zones(uint8),
    *_zones(uint16),
    *map(_unpacking, PACKINGS),
    _regions("means", "regions", voronoi, int16),
    _regions("means", "small cells", cells, int16),
    _regions("means", "regions", voronoi, float32),
    _regions("stats", "regions", voronoi, int16),
]
