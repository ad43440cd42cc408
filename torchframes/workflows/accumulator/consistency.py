"""Whether any frames could have given the sums of a stored state."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...core.layout import sums_exactly, value_range
from .running_sums import CARRY_BITS, Tally

BLOCK_PIXELS = 2**16  # at a time, so that the checks need little memory
ROUNDING = 2.0**-44  # allowed for each float64 step: 512 times what it can lose

Fields = dict[str, Tensor]
Rules = Iterator[tuple[str, Tensor]]  # what must hold, and the pixels at which it does not


def _extreme_rules(tally: Tally, sums: Fields, count: Tensor) -> Rules:
    lowest, highest = value_range(tally.dtype)
    for name, start in ("low", highest), ("high", lowest):
        if name in sums:
            yield (
                f"{name!r} must be {start} where no frame counted",
                (count == 0) & (sums[name] != start),
            )
    if "low" in sums and "high" in sums:
        low, high = sums["low"], sums["high"]
        yield "'low' must not be above 'high'", (count > 0) & (low > high)
        yield "'low' and 'high' must be NaN together", low.isnan() != high.isnan()
        yield "'low' must equal 'high' where one frame counted", (count == 1) & (low < high)


def _exact_rules(tally: Tally, sums: Fields, count: Tensor) -> Rules:
    lowest, highest = value_range(tally.dtype)
    total, low, high = sums["total"], sums.get("low", lowest), sums.get("high", highest)
    # An extreme that is kept was reached at least once.
    least = (count - 1) * low + sums.get("high", low)
    most = (count - 1) * high + sums.get("low", high)
    is_outside = (count > 0) & ((total < least) | (total > most))
    yield "'total' must fit the count and the range of the values", is_outside
    if "squares" not in sums:
        return
    squares, total = sums["squares"].double(), total.double()
    if "carries" in sums:
        yield f"'squares' must be below 2**{CARRY_BITS} beside 'carries'", squares >= 2**CARRY_BITS
        squares += sums["carries"].double() * 2**CARRY_BITS
    count = count.double()
    slack = count * (ROUNDING * (highest - lowest) ** 2)
    # Equal values have the least squares, and values at the two extremes have the most.
    is_low = squares < total * total / count - slack
    is_high = squares > (low + high) * total - count * low * high + slack
    yield "'squares' must fit 'total' and the range of the values", is_low | is_high


def _rounded_rules(tally: Tally, sums: Fields, count: Tensor) -> Rules:
    """Float64 frames can overflow their sums, and a NaN or an infinity spoils any."""
    total = sums["total"]
    if "pivot" in sums:
        yield "'pivot' must be finite", ~sums["pivot"].isfinite()
    low, high = (
        torch.as_tensor(sums.get(name, end), dtype=torch.float64, device="cpu")
        for name, end in zip(("low", "high"), value_range(tally.dtype), strict=True)
    )
    yield "'total' must be NaN where a value was", (low.isnan() | high.isnan()) & ~total.isnan()
    size = low.abs().maximum(high.abs())
    if tally.dtype != torch.float64:
        for name in sorted(sums.keys() & {"total", "squares"}):
            yield (
                f"{name!r} must be finite where the values were",
                size.isfinite() & ~sums[name].isfinite(),
            )
    mean = total / count + sums.get("pivot", 0)
    slack = size * (count.double() * ROUNDING) + torch.finfo(torch.float32).tiny  # if flushed to 0
    is_outside = mean.isfinite() & ((mean < low - slack) | (mean > high + slack))
    yield "'total' must fit the count and the range of the values", is_outside


def _rules(tally: Tally, sums: Fields) -> Rules:
    count = sums.get("count", torch.tensor(tally.frames, device="cpu"))
    if "count" in sums:
        fewest = tally.frames if tally.uniform else 0
        is_outside = (count < fewest) | (count > tally.frames)
        yield f"'count' must be from {fewest} to {tally.frames}", is_outside
    for name in sorted(sums.keys() & {"total", "squares", "carries"}):
        yield f"{name!r} must be 0 where no frame counted", (count == 0) & (sums[name] != 0)
        if name != "total":
            yield f"{name!r} must not be negative", sums[name] < 0
    yield from _extreme_rules(tally, sums, count)
    if "total" in sums:
        yield from (_exact_rules if sums_exactly(tally.dtype) else _rounded_rules)(
            tally, sums, count
        )


def _comparable(sums: Tensor) -> Tensor:
    return sums.to("cpu", torch.float64 if sums.is_floating_point() else torch.int64)


def find_contradiction(tally: Tally) -> str | None:
    """The first rule that a pixel breaks, with its place and its values."""
    *outer, height, width = tally.layout.shape
    rows = max(1, BLOCK_PIXELS // max(1, math.prod(outer) * width))
    for top in range(0, height if tally.layout.numel() else 0, rows):
        block = {n: _comparable(sums[..., top : top + rows, :]) for n, sums in tally.fields.items()}
        for rule, is_broken in _rules(tally, block):
            if is_broken.any():
                at = is_broken.nonzero()[0].tolist()
                values = ", ".join(f"{n} {sums[tuple(at)].item()}" for n, sums in block.items())
                at[-2] += top
                return f"{rule}, but after {tally.frames} frames the pixel {tuple(at)} has {values}"
    return None
