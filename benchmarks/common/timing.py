"""Clocks. Contenders take turns, so that a change in the machine's load falls on all of them."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor

import torch

Work = Callable[[], object]
Clock = Callable[[Work], float]

ROUNDS, SLOW_ROUNDS = 15, 5
GPU_ROUNDS = 7  # whose times vary far less
ROUND_SECONDS, LOOP_SECONDS = 0.02, 0.002


def new_processes(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def host_clock(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def gpu_clock(work: Work) -> float:
    """A first, untimed run keeps the GPU busy while the timed one is queued."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def gpu_loop_clock(work: Work) -> float:
    """Calls in a row, since recording two events takes longer than a short one."""
    once = gpu_clock(work)
    calls = int(LOOP_SECONDS / once)

    def loop() -> None:
        for _ in range(calls):
            work()

    return gpu_clock(loop) / calls if calls > 1 else once


def race(
    contenders: Mapping[str, Work], clock: Clock, rounds: int | None = None
) -> dict[str, list[float]]:
    """The lower quartile, median and upper quartile of each contender's seconds."""
    for work in contenders.values():
        work()
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds or (GPU_ROUNDS if clock is gpu_clock else ROUNDS)):
        for name, work in contenders.items():
            end = time.perf_counter() + ROUND_SECONDS
            samples[name].append(clock(work))
            while time.perf_counter() < end:
                samples[name].append(clock(work))
    return {
        name: [float(f"{seconds:.4g}") for seconds in statistics.quantiles(times)]
        for name, times in samples.items()
    }


def timed_row(name: str, contenders: Mapping[str, Work], device: str) -> dict[str, object]:
    """For work that is bound by arithmetic, so that it has peers but no ceiling."""
    print(f"{device}: {name}", file=sys.stderr)
    clock = gpu_loop_clock if device == "cuda" else host_clock
    return {"name": name, "seconds": race(contenders, clock, SLOW_ROUNDS)}
