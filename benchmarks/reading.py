"""Streaming each kind of file, beside its library's own whole read, and the memory that it takes.

`python -m benchmarks.reading PATTERN` prints the cases whose names match.
"""

import argparse
import functools
import multiprocessing
import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

import torchframes
from torchframes.io.video.track import usable_cores

from .common import report, timing
from .reading_cases import CASES, Case

TITLE = "reading"
DEVICES = ("cpu",)
ROUNDS = 3
# A chunk of the default size would hold all of the shorter file, and grow with the longer one.
MEMORY_CHUNK_FRAMES = 2


def stream(case: Case, path: Path, chunk_frames: int | None = None) -> None:
    for _ in torchframes.chunks(case.source(path), device="cpu", chunk_frames=chunk_frames):
        pass


def _check(case: Case, path: Path) -> None:
    whole, count = case.read(path), 0
    for chunk in torchframes.chunks(case.source(path), device="cpu"):
        for frame in chunk.numpy():
            np.testing.assert_array_equal(frame, whole[count])
            count += 1
    np.testing.assert_equal((count, len(whole)), (case.frames, case.frames))


def _peak_bytes() -> int:
    """Not `ru_maxrss`, which a new process inherits."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def _peak_of_streaming(case: Case, path: Path) -> int:
    before = _peak_bytes()
    stream(case, path, MEMORY_CHUNK_FRAMES)
    return _peak_bytes() - before


def peak_memory(case: Case, path: Path) -> int:
    """The bytes that streaming adds to a new process, which starts with the libraries imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([Case.__module__])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_peak_of_streaming, case, path).result()


def measure_case(case: Case, peers: bool = True) -> report.Results:
    print(case.name, file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        short, long = (Path(folder, name + case.suffix) for name in ("short", "long"))
        case.write(short, case.frames // 10)
        case.write(long, case.frames)
        os.sync()  # or the system would write them out while they are timed
        _check(case, long)
        contenders: dict[str, timing.Work] = {report.OURS: functools.partial(stream, case, long)}
        if peers:
            contenders[case.library] = functools.partial(case.read, long)
        seconds = timing.race(contenders, timing.host_clock, ROUNDS)
        row: report.Results = {"name": case.name, "group": case.group, "seconds": seconds}
        if sys.platform == "linux":
            row["peak_bytes"] = [peak_memory(case, path) for path in (short, long)]
    return row


def measure(device: str, peers: bool, pattern: str = "") -> list[report.Results]:
    torch.set_num_threads(usable_cores())
    return [measure_case(case, peers) for case in CASES if re.search(pattern, case.name)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reading", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression")
    for found in measure("cpu", True, parser.parse_args().pattern):
        print(" | ".join(report.cells(found)))
