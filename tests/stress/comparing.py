"""Compares the results of a case with its oracle, and those of two devices with each other."""

import numpy as np
import torch
from oracle import widened

from . import running

WINDOW = 3, 6  # results down and across
WINDOWS = 4


def _spans(size, length, draw):
    """The far end, the start, and places in between."""
    last = max(0, size - length)
    starts = last, 0, *draw.rng.integers(0, last + 1, WINDOWS - 2).tolist()
    return [(start, min(size, start + length)) for start in starts]


def _expect_window(case, spans):
    steps, halo = case.op.footprint(case.arguments)
    padded = [slice(max(0, start - halo), stop + halo) for start, stop in spans]
    read = [slice(s.start * step, s.stop * step) for s, step in zip(padded, steps, strict=True)]
    arguments, frames = dict(case.arguments), case.arguments["frames"]
    for name in "frames", "reference", "mask":
        if arguments.get(name) is not None:
            arguments[name] = arguments[name].expand(frames.shape)[(..., *read)]
    if case.target:
        arguments[case.target] = arguments[case.target][(..., *padded)]
    inner = (
        ...,
        *(slice(min(start, halo), min(start, halo) + stop - start) for start, stop in spans),
        *[slice(0, None)] * case.op.dims_after_tiles,
    )
    return [
        expected._make(part[inner] if isinstance(part, np.ndarray) else part for part in expected)
        for expected in case.op.expect(**arguments)
    ]


@np.errstate(all="ignore")
def expectations(case):
    """Indices into the results, each with what it should give. A big case has a few windows."""
    if not case.draw.is_big:
        return [(..., case.op.expect(**case.arguments))]
    if case.op.expect_parts:
        return list(case.op.expect_parts(**case.arguments))
    steps, _ = case.op.footprint(case.arguments)
    sides = zip(case.arguments["frames"].shape[-2:], steps, WINDOW, strict=True)
    spans = [_spans(-(-size // step), length, case.draw) for size, step, length in sides]
    rest = [slice(0, None)] * case.op.dims_after_tiles
    return [
        ((..., *(slice(*span) for span in pair), *rest), _expect_window(case, pair))
        for pair in zip(*spans, strict=True)
    ]


def _error(expected, on_gpu):
    return expected.gpu_error if on_gpu and expected.gpu_error is not None else expected.error


def _equal(first, second):
    """Any NaN equals any other: devices choose their own."""
    return (first == second) | ((first != first) & (second != second))


def _first_wrong(right, found, wanted, error=None):
    at = tuple(np.argwhere(~right)[0].tolist())
    allowed = "" if error is None else f" within {np.broadcast_to(error, right.shape)[at]:.3g}"
    share = f"{np.count_nonzero(~right)} of {right.size}"
    return f"at {list(at)} is {found[at]}, not {wanted[at]}{allowed} ({share})"


@np.errstate(all="ignore")
def against_oracle(result, expected, on_gpu):
    """What is wrong with a result, if anything."""
    if (result.dtype, result.shape) != (expected.dtype, expected.value.shape):
        wanted = f"{expected.dtype} {list(expected.value.shape)}"
        return f"is {result.dtype} {list(result.shape)}, not {wanted}"
    found, error = widened(running.bits(result).cpu().view(result.dtype)), _error(expected, on_gpu)
    rounded = widened(torch.from_numpy(np.array(expected.value)).to(expected.dtype))
    right = _equal(found, rounded)
    if error is not None:
        right |= (np.abs(found - expected.value) <= error) | (error == np.inf)
    wanted = rounded if error is None else expected.value
    return None if right.all() else _first_wrong(right, found, wanted, error)


@np.errstate(all="ignore")
def against_cpu(result, cpu_result, windows, is_big):
    """What is wrong with a GPU's result, if anything. `windows` are its `Expected`."""
    errors = [_error(expected, on_gpu=True) for expected in windows]
    if errors[0] is not None and not is_big:
        return None  # the oracle has bounded every element of both
    # A big case is noise, whose errors are of one size all over.
    error = None if errors[0] is None else 4 * max(error.max() for error in errors)
    for parts in running.pieces(result, cpu_result):
        parts = [part.cpu() for part in parts]
        if running.same_bits(*parts):
            continue
        found, wanted = (widened(part.view(result.dtype)) for part in parts)
        right = _equal(found, wanted)
        if error is not None:
            right |= (np.abs(found - wanted) <= error) | (error == np.inf)
        if windows[0].same_bits:
            right &= (found != 0) | (np.signbit(found) == np.signbit(wanted))
        if not right.all():
            return _first_wrong(right, found, wanted, error)
    return None


def _mismatches_with_oracle(label, results, wanted):
    for index, expected in wanted:
        where = "" if index is ... else f" from {[span.start for span in index[1:]]}"
        for result, one in zip(results, expected, strict=True):
            if problem := against_oracle(result[index], one, on_gpu=label != "cpu"):
                yield f"{label} against oracle: {one.name}{where} {problem}"


def mismatches(case, gpu=None):
    """Everything that is wrong with a case. `gpu(case)` runs it on the Triton kernels."""
    wanted = expectations(case)
    runs = {"cpu": running.run(case, "cpu")}
    yield from _mismatches_with_oracle("cpu", runs["cpu"], wanted)
    if gpu is not None:
        runs["gpu"] = gpu(case)
        yield from _mismatches_with_oracle("gpu", runs["gpu"], wanted)
        by_result = zip(*(expected for _, expected in wanted), strict=True)
        for result, cpu_result, windows in zip(runs["gpu"], runs["cpu"], by_result, strict=True):
            if problem := against_cpu(result, cpu_result, windows, case.draw.is_big):
                yield f"gpu against cpu: {windows[0].name} {problem}"
        # A plan's later launches take another path. The other scales have no memory to spare.
        is_cheap = case.seed.scale in ("small", "medium")
        if is_cheap and not all(map(running.same_bits, runs["gpu"], gpu(case))):
            yield "gpu: a second run gave other bits"
    for label, results in runs.items():
        if case.target and running.wrote_around(results[0], case.arguments[case.target]):
            yield f"{label}: bytes around {case.target} have changed"
