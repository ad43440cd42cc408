"""Checks each contender's result, and then times them beside the memory ceiling."""

import functools
import importlib.util
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

import torchframes

from ..common import ceilings, npp, timing
from ..common.report import OURS
from . import array_peers, cases, npp_peers, opencv_peers, torch_peers
from .cases import Case, Inputs

TITLE = "measuring frames"
GPU_ROUNDS, CPU_ROUNDS = 3, 5
GPU_PEER_BYTES = 2**26  # of frames. Peers but torch.compile get this few, and their time is scaled
CPU_POOL_BYTES, CPU_CALL_BYTES = 2**29, 2**23
BOX_SETS = 64
COMPILED, WHOLE_FRAMES = "torch.compile", "NPP, whole frames"

Contender = Callable[..., Any]
Row = dict[str, Any]


def _has_npp() -> bool:
    try:
        npp.load(npp_peers.LIBRARY, "nppiMean_StdDev_8u_C1R_Ctx")
    except OSError:
        return False
    return True


def peers_of(op: str, device: str) -> dict[str, Contender]:
    modules: dict[str, object] = {"eager torch": torch_peers}
    if device == "cpu":
        modules |= {"NumPy": array_peers, "OpenCV": opencv_peers}
    else:
        if importlib.util.find_spec("cupy") and op != "region_stats":  # it lacks `minimum.reduceat`
            modules["CuPy"] = array_peers
        if _has_npp():
            modules["NPP"] = npp_peers
    found = {name: getattr(module, op) for name, module in modules.items() if hasattr(module, op)}
    if op == "region_means":
        sparse = ("SciPy", array_peers) if device == "cpu" else ("torch", torch_peers)
        found[f"{sparse[0]}, sparse product"] = sparse[1].sparse_region_means
    if op == "tile_differences" and "NPP" in modules:
        found[WHOLE_FRAMES] = npp_peers.frame_differences
    return found


def _on_host(values: Any) -> Any:
    values = values.cpu().numpy() if isinstance(values, Tensor) else values
    return (values if isinstance(values, np.ndarray) else values.get()).astype(float)


def _check(name: str, found: Any, wanted: Any, atol: float = 0) -> None:
    """Peers may add in float32, and may leave out the last fields of `Stats`."""
    for field, expected in zip(cases.fields(found), cases.fields(wanted), strict=False):
        rtol = 1e-5 if name == OURS else 1e-3
        np.testing.assert_allclose(_on_host(field), _on_host(expected), rtol, atol, err_msg=name)


def _last_frame(result: Any) -> tuple[Any, ...]:
    return tuple(field[-1] for field in cases.fields(result))


def _part(inputs: Inputs, start: int, count: int) -> Inputs:
    return tuple(t[start : start + count] if t.dim() == 3 else t for t in inputs)


def _check_ours(case: Case, inputs: Inputs) -> None:
    last = [tensor.cpu() for tensor in _part(inputs, len(inputs[0]) - 1, 1)]
    wanted = getattr(array_peers, case.op)(*last, **case.options)
    _check(OURS, _last_frame(case.run(*inputs)), _last_frame(wanted))


def check_peer(name: str, peer: Contender, case: Case, inputs: Inputs) -> None:
    wanted = _last_frame(case.run(*inputs))
    if name == WHOLE_FRAMES:
        wanted = (wanted[0].mean(),)
    rounds = name == "OpenCV" and "bayer" in case.options
    _check(name, _last_frame(peer(*inputs, **case.options)), wanted, 0.51 if rounds else 0)


def _call_next(function: Contender, inputs: Sequence[Any], turn: Any, **options: Any) -> Any:
    return function(*inputs[next(turn) % len(inputs)], **options)


def measure_case(case: Case, device: str, peers: bool, readers: dict[str, ceilings.Reader]) -> Row:
    """The GPU takes the whole pool in a call. The CPU takes the next few frames of it."""
    on_gpu = device == "cuda"
    pool = case.inputs(device, None if on_gpu else CPU_POOL_BYTES // case.frame_bytes)
    count = len(pool[0]) if on_gpu else max(1, CPU_CALL_BYTES // case.frame_bytes)
    chunks = [_part(pool, start, count) for start in range(0, len(pool[0]) - count + 1, count)]
    _check_ours(case, chunks[0])
    turn = itertools.count()  # shared, so that none reads what another just did
    work = {OURS: functools.partial(_call_next, case.run, chunks, turn)}

    others, scales = peers_of(case.op, device) if peers else {}, {}
    if peers and case.compiled:
        others[COMPILED] = torch.compile(others["eager torch"], dynamic=False, fullgraph=True)
    for name, peer in others.items():
        parts = chunks
        if on_gpu and name != COMPILED:
            parts = [_part(pool, 0, GPU_PEER_BYTES // case.frame_bytes)]
        check_peer(name, peer, case, parts[0])
        work[name] = functools.partial(_call_next, peer, parts, turn, **case.options)
        scales[name] = count / len(parts[0][0])

    moved = case.bytes_moved(chunks[0])
    passes = ceilings.COPIERS if case.op == "unpack" else readers
    size = moved // 64 * 64
    runs = [(torch.ones(size, dtype=torch.uint8, device=device),) for _ in chunks]
    work |= {name: functools.partial(_call_next, way, runs, turn) for name, way in passes.items()}
    clock, rounds = (timing.gpu_clock, GPU_ROUNDS) if on_gpu else (timing.host_clock, CPU_ROUNDS)
    seconds = timing.race(work, clock, rounds)
    for name, scale in scales.items():
        seconds[name] = [float(f"{time * scale:.4g}") for time in seconds[name]]
    return {
        "name": case.name,
        **({"group": case.group} if case.group else {}),
        "bytes": moved,
        "ceiling_bytes_per_second": round(size / min(seconds.pop(name)[1] for name in passes)),
        "seconds": seconds,
    }


def measure_boxes(device: str, peers: bool) -> Row:
    """Each call has other boxes. Ours are on the device, and the peers get them as lists."""
    frame = cases.photograph((1, *cases.HD), torch.uint8, device)[0][0]
    boxes = cases.random_boxes(BOX_SETS, device)
    tensors, lists = [(frame, b) for b in boxes], [(frame, b) for b in boxes.tolist()]
    ours = torchframes.box_stats(*tensors[0])
    _check(OURS, ours, array_peers.box_stats(frame.cpu(), lists[0][1]))
    work = {OURS: functools.partial(_call_next, torchframes.box_stats, tensors, itertools.count())}
    for name, peer in (peers_of("box_stats", device) if peers else {}).items():
        _check(name, peer(*lists[0]), ours)
        work[name] = functools.partial(_call_next, peer, lists, itertools.count())
    return timing.timed_row(f"{cases.BOXES} boxes on one 1080p frame", work, device)


def measure(device: str, peers: bool) -> list[Row]:
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    readers, rows = ceilings.readers(device), []
    for case in cases.CASES:
        print(f"{device}: {case.name}", file=sys.stderr)
        rows.append(measure_case(case, device, peers, readers))
    return [*rows, measure_boxes(device, peers)]
