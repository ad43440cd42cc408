"""What one call on one 4096×2048 uint8 frame costs, and what the import does."""

import functools
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import torchframes

from .common import timing
from .common.report import OURS
from .tiles.throughput import CASES, POOL_BYTES, make_pool

TITLE = "one 4096×2048 frame"
NATIVE = "`torch.neg` of 32×32 values, for scale"
Quartiles = dict[str, list[float]]
IMPORT = "import torch, time; t = time.time(); import torchframes; print(time.time() - t)"


def _per_frame(seconds: Quartiles, frames: int) -> Quartiles:
    return {name: [float(f"{s / frames:.4g}") for s in times] for name, times in seconds.items()}


def _on_each(function: Callable[[Tensor], object], frames: tuple[Tensor, ...]) -> None:
    for frame in frames:
        function(frame)


def _graph(frames: tuple[Tensor, ...], grid: int) -> timing.Work:
    means = functools.partial(torchframes.tile_means, grid=grid)
    means(frames[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _on_each(means, frames)
    return graph.replay


def _gpu(frames: tuple[Tensor, ...]) -> Quartiles:
    graphs = {f"In a CUDA graph, grid {grid}": _graph(frames, grid) for grid in (32, 1)}

    def eager(function: Callable[[Tensor], object]) -> None:
        _on_each(function, frames)
        torch.cuda.synchronize()

    small = torch.zeros(32, 32, device="cuda")
    calls: dict[str, Callable[[Tensor], object]] = {
        "Eager `torch.ops.torchframes.tile_means`": lambda x: torch.ops.torchframes.tile_means(x),
        "Eager `torchframes.tile_means`": lambda x: torchframes.tile_means(x),
        NATIVE: lambda _: torch.neg(small),
    }
    loops = {name: functools.partial(eager, call) for name, call in calls.items()}
    seconds = timing.race(graphs, timing.gpu_clock) | timing.race(loops, timing.host_clock)
    return _per_frame(seconds, len(frames))


def _cpu(frames: tuple[Tensor, ...]) -> Quartiles:
    def with_threads(count: int) -> None:
        torch.set_num_threads(count)
        _on_each(torchframes.tile_means, frames)

    counts = sorted({1, min(8, os.cpu_count() or 1)})
    loops = {f"`torch.set_num_threads({n})`": functools.partial(with_threads, n) for n in counts}
    imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(7)]
    seconds = _per_frame(timing.race(loops, timing.host_clock), len(frames))
    return seconds | _per_frame({"`import torchframes`": statistics.quantiles(imports)}, 1)


def measure(device: str, peers: bool) -> list[dict[str, Any]]:
    frames = make_pool(CASES[0], device, POOL_BYTES).unbind()
    seconds = _gpu(frames) if device == "cuda" else _cpu(frames)
    native = {NATIVE: seconds.pop(NATIVE, None)}
    return [
        {"name": name, "seconds": {OURS: times, **(native if "Eager" in name else {})}}
        for name, times in seconds.items()
    ]
