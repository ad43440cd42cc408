"""Throughput of the accumulation ops, of their peers and of a plain pass over as many bytes."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, float32, int16, uint16

import torchframes

from ..common import ceilings, timing
from ..common.report import OURS
from .peers import ALPHA, PEERS, Peer, Work, with_numpy

TITLE = "accumulation"
CEILING_BYTES = 10**9  # streams a power of two apart would share a CPU's cache sets
REACH = 16  # of the shifts, in pixels
CHECKED = 32  # rows and columns at the top left


class Case(NamedTuple):
    name: str
    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.uint8
    total: torch.dtype = torch.int32
    single: bool = False  # whether each frame has a call and a total of its own
    turned: tuple[str, ...] = ()  # which of "total" and "frames" are stored by columns
    masked: bool = False
    shifted: bool = False
    size: int = 0


LARGE, SMALL, HD = (4800, 6400), (120, 240), (1080, 1920)
_one = functools.partial(Case, op="accumulate_", shape=(16, *LARGE), single=True)
_one_int16 = functools.partial(_one, dtype=int16, total=int16)
_stack = functools.partial(Case, op="accumulate_", shape=(32, *LARGE))
_blend = functools.partial(_stack, op="running_mean_", total=float32)


def _windows(name: str, shape: tuple[int, ...], dtype: torch.dtype, *sizes: int) -> list[Case]:
    return [Case(f"window of {n}, {name}", "window_mean", shape, dtype, size=n) for n in sizes]


STACKS = [
    _stack("int32 += 32 uint8"),
    _stack("int32 += 32 uint16", dtype=uint16),
    _stack("int32 += 32 uint8, shifts", shifted=True),
    _stack("int32 += 32 uint16, shifts", dtype=uint16, shifted=True),
    _stack("int32 += 32 uint8, masks", masked=True),
    _stack("int32 += 32 uint16, masks", dtype=uint16, masked=True),
    _blend("running mean of 32 uint8"),
]
CASES = {
    "cuda": [
        _one_int16("int16 += int16"),
        _one_int16("int16 += int16, both by columns", turned=("total", "frames")),
        _one_int16("int16 += int16, frame by columns", turned=("frames",)),
        _one_int16("int16 += int16, total by columns", turned=("total",)),
        *STACKS,
        _stack("int32 += 32 uint8 by columns", turned=("frames",)),
        _stack("int32 += 36,000 uint8 of 240×120", shape=(36_000, *SMALL)),
        _blend("running mean of 36,000 uint8 of 240×120", shape=(36_000, *SMALL)),
        Case("stats of 36,000 uint8 of 240×120", "frame_stats", (36_000, *SMALL)),
        Case("stats of 64 uint16 of 4096×2048", "frame_stats", (64, 2048, 4096), uint16),
        Case("stats of 32 float32 of 4096×2048", "frame_stats", (32, 2048, 4096), float32),
        *_windows("36,000 uint8 of 240×120", (36_000, *SMALL), torch.uint8, 4, 64, 256),
        *_windows("512 uint8 of 1080p", (512, *HD), torch.uint8, 4, 64),
        *_windows("18,000 float32 of 240×120", (18_000, *SMALL), float32, 4, 64, 256),
    ],
    "cpu": [
        _one("float32 += uint8", shape=(4, *LARGE), total=float32),
        _one("int32 += uint8", shape=(4, *LARGE)),
        _one("int32 += uint16", shape=(4, *LARGE), dtype=uint16),
        _one("int32 += uint8, total by columns", shape=(1, *LARGE), turned=("total",)),
        *STACKS,
        Case("stats of 3,600 uint8 of 240×120", "frame_stats", (3600, *SMALL)),
        Case("stats of 64 uint16 of 1080p", "frame_stats", (64, *HD), uint16),
        Case("stats of 64 float32 of 1080p", "frame_stats", (64, *HD), float32),
        *_windows("3,600 uint8 of 240×120", (3600, *SMALL), torch.uint8, 4, 64, 256),
        *_windows("3,600 float32 of 240×120", (3600, *SMALL), float32, 4, 64, 256),
    ],
}


def _make_calls(case: Case, device: str) -> list[Work]:
    generator = torch.Generator(device).manual_seed(0)

    def stored(tensor: Tensor, name: str) -> Tensor:
        return tensor.mT.contiguous().mT if name in case.turned else tensor

    def noise(high: int) -> Tensor:
        return torch.randint(
            high, case.shape, generator=generator, dtype=torch.uint8, device=device
        )

    def make_total() -> Tensor | None:
        if not case.op.endswith("_"):
            return None
        return stored(torch.zeros(case.shape[1:], dtype=case.total, device=device), "total")

    frames = stored(noise(256).to(case.dtype), "frames")
    mask = noise(10) > 0 if case.masked else None
    moves = np.random.default_rng(0).integers(-REACH, REACH + 1, (len(frames), 2))
    shifts = moves.tolist() if case.shifted else None
    stacks = frames.split(1) if case.single else [frames]
    return [Work(case.op, make_total(), stack, mask, shifts, case.size) for stack in stacks]


def _ours(example: Work) -> Peer:
    shifts = torch.tensor(example.shifts, device=example.frames.device) if example.shifts else None

    def run(work: Work) -> Sequence[Tensor]:
        if work.op == "accumulate_":
            return [torchframes.accumulate_(work.total, work.frames, work.mask, shifts)]
        if work.op == "running_mean_":
            return [torchframes.running_mean_(work.total, work.frames, ALPHA)]
        if work.op == "window_mean":
            return [torchframes.window_mean(work.frames, work.size)]
        return torchframes.frame_stats(work.frames)

    return run


def _corner(values: Any, size: int) -> Tensor:
    return torch.as_tensor(values[..., :size, :size]).cpu().double()


def _expected(work: Work) -> list[Any]:
    """A corner of NumPy's result, in float64."""
    total, frames, mask = (None if x is None else _corner(x, CHECKED + REACH) for x in work[1:4])
    return with_numpy(work._replace(total=total, frames=frames, mask=mask))


def _check(name: str, contender: Peer, work: Work, expected: Sequence[Any]) -> int:
    """Gives the bytes written."""
    if work.total is not None:
        work.total.zero_()
    results = contender(work)
    for result, wanted in zip(results, expected, strict=False):
        tolerance = 1e-4 if name == OURS else 0.1
        found, wanted = _corner(result, CHECKED), _corner(wanted, CHECKED)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance, err_msg=name)
    return sum(result.nbytes for result in results)


def _call_all(contender: Peer, calls: Sequence[Work]) -> None:
    for work in calls:
        contender(work)


def measure_case(
    case: Case, device: str, peers: bool, readers: dict[str, ceilings.Reader]
) -> dict[str, Any]:
    calls = _make_calls(case, device)
    built = {name: build(calls[0]) for name, build in PEERS[device].items() if peers}
    contenders = {OURS: _ours(calls[0]), **{name: peer for name, peer in built.items() if peer}}
    expected = _expected(calls[0])
    written = {n: _check(n, peer, calls[0], expected) for n, peer in contenders.items()}[OURS]
    read = sum(tensor.nbytes for tensor in calls[0][1:4] if tensor is not None)

    passes = ceilings.COPIERS if 3 * written >= read else readers
    flat = torch.ones(CEILING_BYTES, dtype=torch.uint8, device=device)
    timed: dict[str, timing.Work] = {
        **{name: functools.partial(_call_all, peer, calls) for name, peer in contenders.items()},
        **{name: functools.partial(plain, flat) for name, plain in passes.items()},
    }

    def clock(run: timing.Work) -> float:
        for work in calls:  # or the totals would overflow after some hundred rounds
            if work.total is not None:
                work.total.zero_()
        return timing.gpu_clock(run) if device == "cuda" else timing.host_clock(run)

    seconds = timing.race(timed, clock, timing.GPU_ROUNDS if device == "cuda" else None)
    fastest = min(seconds.pop(name)[1] for name in passes)
    return {
        "name": case.name,
        "bytes": (read + written) * len(calls),
        "ceiling_bytes_per_second": round(CEILING_BYTES / fastest),
        "seconds": seconds,
    }


def measure(device: str, peers: bool) -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    readers, results = ceilings.readers(device), []
    for case in CASES[device]:
        print(f"{device}: {case.name}", file=sys.stderr)
        results.append(measure_case(case, device, peers, readers))
    return results
