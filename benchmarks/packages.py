"""Each op in a package from `compile_package`, beside the same call in Python.

`python -m benchmarks.packages PATTERN` prints the cases whose names match.
"""

import argparse
import functools
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torchframes as tf

from .common import report, timing

TITLE = "packages, on 1080p"
DEVICES = ("cuda",)
HEIGHT, WIDTH = 1080, 1920
EXAMPLE, BATCHES = 48, (1, 48, 200)
EAGER = "an eager call"


def _labels() -> Tensor:
    return (torch.arange(HEIGHT)[:, None] // 108 * 10 + torch.arange(WIDTH) // 192).int()


def _boxes() -> Tensor:
    corners = torch.arange(100)[:, None] * torch.tensor([16, 8])
    return torch.cat([corners, corners + 200], 1)


def _shifted(frames: Tensor) -> Tensor:
    return tf.shift_frames(frames, frames[:, 0, :2] / 64)


class Case(NamedTuple):
    function: Callable[..., Any]
    other: Callable[[], Tensor] | None = None  # makes a second input, which has no batch
    channels: tuple[int, ...] = ()


CASES = {
    "tile_means": Case(tf.tile_means),
    "tile_stats": Case(functools.partial(tf.tile_stats, grid=8)),
    "tile_histograms": Case(functools.partial(tf.tile_histograms, grid=8)),
    "tile_differences": Case(tf.tile_differences, lambda: torch.ones(HEIGHT, WIDTH).byte()),
    "tile_sharpness": Case(functools.partial(tf.tile_sharpness, grid=8)),
    "region_means": Case(functools.partial(tf.region_means, count=100), _labels),
    "box_stats": Case(tf.box_stats, _boxes),
    "unpack": Case(functools.partial(tf.unpack, packing="mipi10")),
    "preprocess": Case(functools.partial(tf.preprocess, size=224), channels=(3,)),
    "mode_filter": Case(tf.mode_filter),
    "accumulate_": Case(
        lambda frames, total: tf.accumulate_(total, frames),
        lambda: torch.zeros(HEIGHT, WIDTH, dtype=torch.int64),
    ),
    "frame_stats": Case(tf.frame_stats),
    "frame_median": Case(tf.frame_median),
    "shift_frames": Case(_shifted),
    "estimate_shifts": Case(lambda frames: tf.estimate_shifts(frames, frames[0])),
}


class Calling(torch.nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.function = case.function

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        results = self.function(*inputs)
        return list(results) if isinstance(results, tuple) else [results]


def _inputs(case: Case, count: int) -> list[Tensor]:
    """One scene with noise, so that the frames have shifts to be found."""
    shape = count, *case.channels, HEIGHT, WIDTH
    noise = functools.partial(torch.randint, 128, dtype=torch.uint8, device="cuda")
    return [noise(shape) + noise(shape[1:]), *([case.other().cuda()] if case.other else [])]


def _compile(name: str, folder: str) -> str:
    inputs = _inputs(CASES[name], EXAMPLE)
    dynamic = [[{0: torch.export.Dim("batch")}, None][: len(inputs)]]
    path = Path(folder, f"{name}.pt2")
    return tf.export.compile_package(Calling(CASES[name]), (inputs,), path, dynamic)


def _rows(name: str, path: str) -> list[report.Results]:
    loader: Any = torch._C._aoti.AOTIModelPackageLoader(path, "model", False, 2, -1)
    rows, eager = [], Calling(CASES[name]).forward
    for count in BATCHES:
        inputs = _inputs(CASES[name], count)
        results = [call([x.clone() for x in inputs]) for call in (loader.run, eager)]
        torch.testing.assert_close(*results, equal_nan=True)
        calls = {report.OURS: loader.run, EAGER: eager}
        timed = {key: functools.partial(call, inputs) for key, call in calls.items()}
        row = timing.timed_row(f"{name}, batch {count}", timed, "cuda")
        rows.append(row | {"group": f"batch {count}"})
    return rows


def measure(device: str, peers: bool, pattern: str = "") -> list[report.Results]:
    """Packages compile side by side, since each takes a minute or more."""
    names = [name for name in CASES if re.search(pattern, name)]
    # A process takes about 3 GiB of the GPU's memory and of the host's.
    room = torch.cuda.mem_get_info()[0] // 2**32
    with tempfile.TemporaryDirectory() as folder:
        with timing.new_processes(max(1, min(room, os.cpu_count() or 1))) as pool:
            paths = list(pool.map(functools.partial(_compile, folder=folder), names))
        return [row for pair in zip(names, paths, strict=True) for row in _rows(*pair)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.packages", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression")
    for found in measure("cuda", True, parser.parse_args().pattern):
        print(" | ".join(report.cells(found)))
