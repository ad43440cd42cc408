"""Throughput of the tile ops, of their peers and of a plain read, on the same frames."""

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import torchframes

from ..common import ceilings, timing
from ..common.report import CHART_FAMILY, OURS
from .peers import PEERS, Grid, Peer, edges

TITLE = CHART_FAMILY
POOL_BYTES = 2**30  # far more than any cache
CPU_CALL_BYTES = 2**23


class Case(NamedTuple):
    name: str
    stored: tuple[int, ...]  # the shape of one frame in memory
    grid: Grid = (32, 32)
    dtype: torch.dtype = torch.uint8
    view: Callable[[Tensor], Tensor] = lambda frames: frames
    stats: bool = False
    read_per_pixel: int = 1  # elements, where unused ones lie between pixels


CAMERA, HD, SMALL = (2048, 4096), (1080, 1920), (120, 240)
CASES = [
    Case("4096×2048", CAMERA),
    Case("1080p", HD),
    Case("240×120, grid 8", SMALL, (8, 8)),
    Case("4096×2048, grid 1", CAMERA, (1, 1)),
    Case("4096×2048, 8×8 tiles", CAMERA, (256, 512)),
    Case("4096×2048 uint16", CAMERA, dtype=torch.uint16),
    Case("4096×2048 float16", CAMERA, dtype=torch.float16),
    Case("4096×2048 float32", CAMERA, dtype=torch.float32),
    Case("1080p channels-last RGB", (*HD, 3), view=lambda x: x.permute(0, 3, 1, 2)),
    Case("1080p YUYV luma", (*HD, 2), view=lambda x: x[..., 0], read_per_pixel=2),
    Case("1080p, pitch 2048", (1080, 2048), view=lambda x: x[..., :1920]),
    Case("4096×2048 transposed", CAMERA[::-1], view=lambda x: x.mT),
    Case("tile_stats, 4096×2048", CAMERA, stats=True),
    Case("tile_stats, 4096×2048 uint16", CAMERA, dtype=torch.uint16, stats=True),
    Case("1919×1079, cropped at (1, 1)", HD, view=lambda x: x[:, 1:, 1:]),
    Case("1919×1079, odd pitch", (1079, 1919)),
    Case("240×120", SMALL),
]


def make_pool(case: Case, device: str, pool_bytes: int) -> Tensor:
    """Noise on a slope, so that a wrong tile gives a wrong mean."""
    generator = torch.Generator(device).manual_seed(0)
    count = max(1, pool_bytes // (math.prod(case.stored) * case.dtype.itemsize))
    shape = count, *case.stored
    pool = torch.randint(100, shape, generator=generator, dtype=torch.uint8, device=device)
    for dim, rise in (0, 30), (1, 50), (2, 70):
        slope = torch.linspace(0, rise, shape[dim], device=device).to(torch.uint8)
        pool += slope.view(-1, *[1] * (len(shape) - 1 - dim))
    return pool.to(case.dtype)


def _expected(frame: Tensor, grid: Grid) -> list[np.ndarray]:
    values = frame.cpu().double().numpy()
    rows, cols = edges(values.shape[-2], grid[0]), edges(values.shape[-1], grid[1])
    area = np.outer(np.diff(rows), np.diff(cols))

    def fold(function: np.ufunc, values: np.ndarray) -> np.ndarray:
        return function.reduceat(function.reduceat(values, cols[:-1], -1), rows[:-1], -2)

    mean = fold(np.add, values) / area
    std = np.sqrt(fold(np.add, values**2) / area - mean**2)
    return [mean, std, fold(np.minimum, values), fold(np.maximum, values)]


def check(name: str, results: Sequence[Any], expected: Sequence[np.ndarray]) -> None:
    """Compare the last frame's results with NumPy's. Peers may round."""
    tolerance = 1e-4 if name == OURS else 2.5 if name == "OpenCV" else 0.1
    for result, wanted in zip(results, expected, strict=False):
        found = np.array(result[-1].tolist())
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance, err_msg=name)


def _contenders(case: Case, example: Tensor, peers: bool) -> dict[str, Peer]:
    def ours(frames: Tensor) -> list[Any]:
        if case.stats:
            return list(torchframes.tile_stats(frames, case.grid))
        return [torchframes.tile_means(frames, case.grid)]

    builders = PEERS[example.device.type] if peers else {}
    built = {name: build(example, case.grid, case.stats) for name, build in builders.items()}
    return {OURS: ours, **{name: peer for name, peer in built.items() if peer is not None}}


def measure_case(
    case: Case, device: str, peers: bool, readers: dict[str, ceilings.Reader]
) -> dict[str, Any]:
    pool = make_pool(case, device, POOL_BYTES)
    # The GPU takes the whole pool in a call. The CPU takes the next few frames of it.
    per_call = len(pool) if device == "cuda" else max(1, CPU_CALL_BYTES // pool[0].nbytes)
    chunks = [chunk for chunk in pool.split(per_call) if len(chunk) == per_call]
    example = case.view(chunks[0])
    contenders = _contenders(case, example, peers)
    expected = _expected(example[-1], case.grid)
    for name, contender in contenders.items():
        check(name, contender(example), expected)

    flat = pool.view(torch.uint8).flatten()
    size, views = chunks[0].nbytes // 64 * 64, [case.view(chunk) for chunk in chunks]
    runs = [flat[i * chunks[0].nbytes // 64 * 64 :][:size] for i in range(len(chunks))]
    turn = itertools.cycle(range(len(chunks)))  # shared, so that none reads what another just did

    def on_next(function: Callable[[Tensor], object], inputs: list[Tensor]) -> timing.Work:
        return lambda: function(inputs[next(turn)])

    work = {name: on_next(contender, views) for name, contender in contenders.items()}
    work |= {name: on_next(reader, runs) for name, reader in readers.items()}
    seconds = timing.race(work, timing.gpu_clock if device == "cuda" else timing.host_clock)
    written = sum(result.nbytes for result in contenders[OURS](example))
    return {
        "name": case.name,
        "bytes": example.nbytes * case.read_per_pixel + written,
        "ceiling_bytes_per_second": round(size / min(seconds.pop(name)[1] for name in readers)),
        "seconds": seconds,
    }


def measure(device: str, peers: bool) -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    readers, results = ceilings.readers(device), []
    for case in CASES:
        print(f"{device}: {case.name}", file=sys.stderr)
        results.append(measure_case(case, device, peers, readers))
    return results
