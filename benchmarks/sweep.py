"""Looks for cliffs: every op on many kinds of input, beside eager torch and the memory ceiling.

`python -m benchmarks.sweep PATTERN` prints the cases whose names match, and stores nothing.
"""

import functools
import math
import re
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, float32
from torch.nn.functional import adaptive_avg_pool2d, pad

import torchframes
from torchframes.io.video.track import usable_cores

from .common import ceilings, report, timing
from .common.report import OURS
from .sweep_cases import BATCH_BYTES, CASES, LAYOUTS, SORTING_OPS, Case

TITLE = "sweep"
EAGER = "eager torch"
EAGER_CPU_BYTES = 2**24  # of a large batch, since all of it would take seconds a case
CLOSE = 1.5  # times our time
COMPILER_BYTES = 2**32  # of GPU memory, for each process that compiles
ALPHA, WINDOW = 0.05, 4
Call = Callable[[], Tensor | Sequence[Tensor]]


@functools.cache
def _noise(device: str) -> Tensor:
    generator = torch.Generator(device).manual_seed(0)
    size = max(case.length * math.prod(LAYOUTS[case.layout].stored) for case in CASES)
    return torch.randint(100, (size,), generator=generator, dtype=torch.uint8, device=device)


def _inputs(case: Case, device: str) -> tuple[Tensor, Tensor | None]:
    layout = LAYOUTS[case.layout]
    noise = _noise(device)[: case.length * math.prod(layout.stored)].view(-1, *layout.stored)
    masks: dict[str | None, Callable[[], Tensor | None]] = {
        None: lambda: None,
        "each": lambda: layout.view(noise) > 9,
        "still": lambda: torch.rand(layout.view(noise).shape[-2:], device=device) > 0.1,
    }
    return layout.view(noise.to(case.dtype, copy=True)), masks[case.mask]()


def _plain_stats(values: Tensor, mask: Tensor | None, dims: tuple[int, ...]) -> Sequence[Tensor]:
    values = values if values.is_floating_point() else values.float()
    if mask is None:
        return *torch.std_mean(values, dims, correction=0), values.amin(dims), values.amax(dims)
    kept = torch.where(mask, values, torch.nan)
    mean = kept.nanmean(dims, keepdim=True)
    low, high = torch.where(mask, values, torch.inf), torch.where(mask, values, -torch.inf)
    return mean, (kept - mean).square().nanmean(dims).sqrt(), low.amin(dims), high.amax(dims)


def _tile_calls(case: Case, frames: Tensor, mask: Tensor | None) -> dict[str, Call]:
    """Where tiles are uneven, torch is let off the last rows and columns."""
    (rows, cols), (height, width) = case.grid, frames.shape[-2:]

    def blocks(values: Tensor) -> Tensor:
        even = values[..., : height // rows * rows, : width // cols * cols]
        return torch.unflatten(even.unflatten(-2, (rows, -1)), -1, (cols, -1))

    tiles, use = blocks(frames), None if mask is None else blocks(mask)
    calls: dict[str, Call] = {
        OURS: lambda: getattr(torchframes, case.op)(frames, case.grid, None, mask)
    }
    if case.op == "tile_stats":
        calls[EAGER] = lambda: _plain_stats(tiles, use, (-3, -1))
    elif use is not None:
        calls[EAGER] = lambda: (tiles.float() * use).sum((-3, -1)) / use.sum((-3, -1))
    else:
        calls[EAGER] = lambda: tiles.mean((-3, -1), dtype=float32)
        if frames.is_floating_point() and frames.dim() <= 4 and min(case.grid) > 1:
            calls[f"{EAGER}, pooling"] = lambda: adaptive_avg_pool2d(frames, case.grid)
    return calls


def _calls(case: Case, frames: Tensor, mask: Tensor | None) -> dict[str, Call]:
    if case.op.startswith("tile"):
        return _tile_calls(case, frames, mask)
    exact = not frames.is_floating_point() and case.op == "accumulate_"
    dtypes = (torch.int32, torch.int64) if exact else (float32, torch.float64)
    total = torch.zeros_like(frames[0], dtype=dtypes[frames.itemsize == 8])

    def used() -> Tensor:
        return frames if mask is None else frames.to(total.dtype) * mask

    def add() -> Tensor:
        return total.add_(frames[0] if len(frames) == 1 else used().sum(0, dtype=total.dtype))

    weights = ALPHA * (1 - ALPHA) ** torch.arange(len(frames), device=frames.device).flip(0)
    weights = weights.view(-1, *[1] * total.dim())

    def blend() -> Tensor:
        if len(frames) == 1:
            return total.lerp_(frames[0].to(total.dtype), ALPHA)
        return total.mul_((1 - ALPHA) ** len(frames)).add_(
            (used().to(total.dtype) * weights).sum(0)
        )

    def mode() -> Tensor:
        return pad(frames, [1] * 4).unfold(-2, 3, 1).unfold(-2, 3, 1).flatten(-2).mode().values

    # For a clipped mean torch is let off all but the first median.
    ways: dict[str, tuple[tuple[Any, ...], Call]] = {
        "accumulate_": ((total, frames, mask), add),
        "running_mean_": ((total, frames, ALPHA, mask), blend),
        "frame_stats": ((frames, mask), lambda: _plain_stats(frames, mask, (0,))),
        "window_mean": (
            (frames, WINDOW),
            lambda: frames.unfold(0, WINDOW, 1).mean(-1, dtype=float32),
        ),
        "frame_median": ((frames,), lambda: frames.median(0).values),
        "clipped_mean": ((frames,), lambda: frames.median(0).values),
        "mode_filter": ((frames,), mode),
    }
    arguments, eager = ways[case.op]
    return {OURS: functools.partial(getattr(torchframes, case.op), *arguments), EAGER: eager}


def _compile(case: Case) -> None:
    _calls(case, *_inputs(case, "cuda"))[OURS]()


def _compile_on_all_cores(cases: Sequence[Case]) -> None:
    """Fills Triton's cache. Compiling takes far longer than measuring."""
    workers = max(1, min(usable_cores(), torch.cuda.mem_get_info()[0] // COMPILER_BYTES))
    with timing.new_processes(workers) as pool:
        list(pool.map(_compile, cases, chunksize=3))


def _seconds(work: timing.Work, device: str, rounds: int) -> float:
    clock = timing.gpu_loop_clock if device == "cuda" else timing.host_clock
    return statistics.median(clock(work) for _ in range(rounds))


def _eager_seconds(case: Case, frames: Tensor, mask: Tensor | None, ours: float) -> float:
    """A share of the batch may fit the cache, so it decides no close race."""
    if frames.is_cpu and not case.frames:
        count = max(2 * WINDOW, len(frames) * EAGER_CPU_BYTES // BATCH_BYTES)
        if (estimate := _scaled_seconds(case, frames, mask, count, 1)) > CLOSE * ours:
            return estimate
    rounds = 3 if frames.is_cpu or case.frames else 1
    return _scaled_seconds(case, frames, mask, len(frames), rounds)


def _scaled_seconds(
    case: Case, frames: Tensor, mask: Tensor | None, count: int, rounds: int
) -> float:
    """Eager torch's time for all frames, from that for the first `count`."""
    calls = _calls(
        case, frames[:count], mask[:count] if case.mask == "each" and mask is not None else mask
    )
    del calls[OURS]
    fastest = min(_seconds(call, frames.device.type, rounds) for call in calls.values())
    return fastest * len(frames) / count


def _ceiling_timer(device: str) -> Callable[[bool], float]:
    """Times the ceiling in bytes a second, given whether much is written.

    It is called beside each case, since a machine's speed drifts over a whole sweep.
    """
    flat = torch.ones(BATCH_BYTES + 10**7, dtype=torch.uint8, device=device)
    readers = ceilings.readers(device)
    for read in readers.values():
        read(flat)  # compiles

    def measure(writes: bool) -> float:
        passes = (ceilings.COPIERS if writes else readers).values()
        return len(flat) / min(_seconds(functools.partial(p, flat), device, 3) for p in passes)

    return measure


def measure_case(
    case: Case, device: str, peers: bool, ceiling: Callable[[bool], float]
) -> dict[str, Any]:
    frames, mask = _inputs(case, device)
    ours = _calls(case, frames, mask)[OURS]
    results = ours()
    seconds = {OURS: _seconds(ours, device, 3)}
    traffic = {}
    if not case.frames and case.op not in SORTING_OPS:
        written = sum(r.nbytes for r in ([results] if isinstance(results, Tensor) else results))
        read = round(frames.nbytes * LAYOUTS[case.layout].fetched)
        read += (0 if mask is None else mask.nbytes) + written * case.op.endswith("_")
        rate = round(ceiling(3 * written >= read))
        traffic = {"bytes": read + written, "ceiling_bytes_per_second": rate}
    if peers:
        seconds[EAGER] = _eager_seconds(case, frames, mask, seconds[OURS])
    quartiles = {name: [float(f"{time:.4g}")] * 3 for name, time in seconds.items()}
    return {"name": case.name, "op": case.op, "seconds": quartiles, **traffic}


def measure(device: str, peers: bool, pattern: str = "") -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    cases = [case for case in CASES if re.search(pattern, case.name)]
    if device == "cuda":
        _compile_on_all_cores(cases)
    ceiling, rows = _ceiling_timer(device), []
    for case in cases:
        rows.append(measure_case(case, device, peers, ceiling))
        print(*report.cells(rows[-1]), sep=" | ", file=sys.stderr)
    _noise.cache_clear()
    return rows


if __name__ == "__main__":
    measure("cuda" if torch.cuda.is_available() else "cpu", True, *sys.argv[1:])
