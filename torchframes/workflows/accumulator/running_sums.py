"""The per-pixel sums behind a `FrameAccumulator`, and the arithmetic on them.

Only kernels change a tensor in place. Everything else makes a new `RunningSums`, so a failure
leaves the old one as it was.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...core.host_memory import check_fits
from ...core.layout import (
    TensorSpec,
    mask_spec,
    optional_placement,
    placement,
    sums_exactly,
    value_range,
)
from ...ops.common import plan_cache, stacks
from ...ops.common.stats import mean_dtype, widen
from ...ops.temporal.accumulate import add_frames

KERNEL_FIELDS = ("count", "pivot", "total", "squares", "low", "high")
MAX_FRAMES = 2**47  # Int64 holds the sum of this many 16-bit values
# After this many frames, the high bits of `squares` move to `carries`. Int64 holds the squares of
# four times as many 16-bit values, which leaves room to add and merge.
CARRY_FRAMES = 2**29
CARRY_BITS = 32
WORKING_BYTES = {"sum": 16, "mean": 20, "std": 48}  # Temporary bytes per pixel for each result


def field_dtypes(dtype: torch.dtype, track: Collection[str], frames: int) -> dict[str, torch.dtype]:
    """The fields that `track` needs for this many frames. Masks and shifts add a `count` field."""
    exact = sums_exactly(dtype)
    wide = torch.int64 if exact else torch.float64
    kept = {name: dtype for name, stat in (("low", "min"), ("high", "max")) if stat in track}
    if {"sum", "mean", "std"} & set(track):
        lowest, highest = value_range(dtype)
        narrow = exact and frames * max(-lowest, highest) < 2**31
        kept["total"] = torch.int32 if narrow else wide
    if "std" in track:
        kept["squares"] = wide
        if not exact:
            kept |= {"pivot": wide, "count": torch.int64}
        elif dtype.itemsize == 2 and frames > CARRY_FRAMES:
            kept["carries"] = wide
    return kept


def _move_pivot(sums: dict[str, Tensor], pivot: Tensor) -> dict[str, Tensor]:
    """The same sums, measured from another pivot."""
    count, total = sums["count"], sums["total"]
    moved = torch.where(count > 0, sums["pivot"] - pivot, 0)
    squares = sums["squares"] + moved * (2 * total + count * moved)
    return sums | {"pivot": pivot, "total": total + count * moved, "squares": squares}


def _nearer_pivot(first: dict[str, Tensor], second: dict[str, Tensor]) -> Tensor:
    """For each pixel, whichever of the two pivots is nearer the merged mean."""
    apart, both = second["pivot"] - first["pivot"], first["total"] + second["total"]
    nearer = (both - first["count"] * apart).abs() < (both + second["count"] * apart).abs()
    switch = (first["count"] == 0) | (nearer & (second["count"] > 0))
    return torch.where(switch, second["pivot"], first["pivot"])


@dataclass
class RunningSums:
    """`total` and `squares` sum `value - pivot` and its square, or the values if there is no pivot.

    The whole sum of squares is `squares + carries * 2**32`. All fields have the same strides.
    The pivot is a value from the data, which keeps the variance of floats from cancelling.
    """

    dtype: torch.dtype
    track: tuple[str, ...]
    layout: Tensor  # A meta tensor with the fields' shape and strides
    device: torch.device
    frames: int = 0
    uniform: bool = True  # Whether every frame has counted at every pixel
    fields: dict[str, Tensor] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.fields.values())

    def _new(self, dtype: torch.dtype) -> Tensor:
        return torch.empty_like(self.layout, dtype=dtype, device=self.device)

    def _start(self, name: str, dtype: torch.dtype) -> Tensor:
        lowest, highest = value_range(self.dtype)
        value = {"count": self.frames, "low": highest, "high": lowest}.get(name, 0)
        return self._new(dtype).fill_(value)

    def _check_fits(self, what: str, pixel_bytes: int) -> None:
        what = f"{what} of frames of the shape {tuple(self.layout.shape)}"
        check_fits(what, pixel_bytes * self.layout.numel(), self.device)

    def check_result_fits(self, name: str) -> None:
        kept = sum(sums.itemsize for sums in self)
        self._check_fits(f"the {name}", kept + WORKING_BYTES.get(name, self.dtype.itemsize))

    def copy(self, device: torch.device) -> "RunningSums":
        copy = replace(self, device=device)
        copy.fields = {
            name: copy._new(sums.dtype).copy_(sums) for name, sums in self.fields.items()
        }
        return copy

    def with_room(self, more: int, uniform: bool) -> "RunningSums":
        """The same sums, in fields that `more` frames, up to CARRY_FRAMES, cannot overflow."""
        frames, uniform = self.frames + more, self.uniform and uniform
        if frames > MAX_FRAMES:
            raise OverflowError(f"an accumulator holds up to {MAX_FRAMES:,} frames, not {frames:,}")
        dtypes = field_dtypes(self.dtype, self.track, frames)
        dtypes |= {} if uniform else {"count": torch.int64}
        if dtypes.keys() != self.fields.keys():
            self._check_fits("an accumulator", sum(dtype.itemsize for dtype in dtypes.values()))
        fields = {}
        for name, dtype in dtypes.items():
            sums = self.fields[name] if name in self.fields else self._start(name, dtype)
            fields[name] = sums if sums.itemsize >= dtype.itemsize else sums.to(dtype)
        roomy = replace(self, uniform=uniform, fields=fields)
        crosses = frames // CARRY_FRAMES > self.frames // CARRY_FRAMES
        return roomy.carried() if crosses else roomy

    def carried(self) -> "RunningSums":
        """The same sums, with the high bits of `squares` moved to `carries`, if it is kept."""
        if "carries" not in self.fields:
            return self
        squares = self.fields["squares"]
        carries = self.fields["carries"] + (squares >> CARRY_BITS)
        squares = squares & 2**CARRY_BITS - 1
        return replace(self, fields=self.fields | {"squares": squares, "carries": carries})

    def add(self, frames: Tensor, mask: Tensor | None, shifts: Tensor | None) -> None:
        """Add a checked stack on this device. Call `with_room` first."""
        state = [self.fields.get(name) for name in KERNEL_FIELDS]
        if list(self.fields) == ["total"]:
            # `with_room` has ruled out an overflow, so skip the check for one.
            add_frames(self.fields["total"], frames, overflow="wrap")
        elif frames.numel():
            run = _find_plan(state, frames, mask, shifts is not None)
            run(state, frames, mask, stacks.shifts_for_kernels(shifts, frames))
        self.frames += len(frames)

    def merged(self, other: "RunningSums") -> "RunningSums":
        """New sums of both. `other` has the same shape, dtype and device, and tracks no less."""
        mine = self.with_room(other.frames, other.uniform).carried()
        theirs = other.with_room(self.frames, self.uniform).carried()
        first, second = mine.fields, theirs.fields
        if "pivot" in second:
            pivot = _nearer_pivot(first, second) if "pivot" in first else second["pivot"] * 0
            second = _move_pivot(second, pivot)
            first = _move_pivot(first, pivot) if "pivot" in first else first
        joins: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
            "pivot": lambda pivot, _: pivot,
            "low": lambda a, b: torch.minimum(widen(a), widen(b)),
            "high": lambda a, b: torch.maximum(widen(a), widen(b)),
        }
        fields = {
            name: self._new(sums.dtype).copy_(joins.get(name, torch.add)(sums, second[name]))
            for name, sums in first.items()
        }
        return replace(mine, frames=self.frames + other.frames, fields=fields)

    def count(self) -> Tensor:
        if self.uniform:
            return torch.full((), self.frames, dtype=torch.int64, device=self.device)
        return self.fields["count"]

    def sum(self) -> Tensor:
        total = self.fields["total"]
        if "pivot" in self.fields:
            return self.fields["pivot"] * self.count() + total
        return widen(total)

    def mean(self) -> Tensor:
        mean = self.fields["total"].double() / self.count()
        return (mean + self.fields.get("pivot", 0)).to(mean_dtype(self.dtype))

    def min(self) -> Tensor:
        return self.fields["low"]

    def max(self) -> Tensor:
        return self.fields["high"]

    def _centred(self) -> tuple[Tensor, Tensor]:
        """The sum and the sum of squares, measured exactly from the integer nearest the mean."""
        total, squares, count = self.sum(), self.fields["squares"], self.count()
        nearest = (total.double() / count.clamp(min=1)).round().long()
        remainder = total - nearest * count
        moved = squares - nearest * (total + remainder)
        if "carries" not in self.fields:
            return remainder.double(), moved.double()
        # Int64 gives the result modulo 2**64, and float64 tells how often that has wrapped.
        carries = self.fields["carries"]
        wrapped = (moved + (carries << CARRY_BITS)).double()
        rough = carries.double() * 2**CARRY_BITS + squares - nearest.double() * (total + remainder)
        return remainder.double(), wrapped + ((rough - wrapped) / 2.0**64).round() * 2.0**64

    def std(self, correction: int) -> Tensor:
        exact, count = sums_exactly(self.dtype), self.count()
        total, squares = (
            self._centred() if exact else (self.fields[n] for n in ("total", "squares"))
        )
        spread = (squares - total * (total / count)).clamp(min=0)
        return (spread / (count - correction).clamp(min=0)).sqrt().to(mean_dtype(self.dtype))


def _find_plan(
    state: Sequence[Tensor | None], frames: Tensor, mask: Tensor | None, shifted: bool
) -> Callable[..., None]:
    strides = next(sums for sums in state if sums is not None).stride()
    dtypes = tuple(None if sums is None else sums.dtype for sums in state)
    key = "moments", strides, dtypes, placement(frames), optional_placement(mask), shifted
    run: Callable[..., None] = plan_cache.calls.get(key) or plan_cache.remember(
        key,
        stacks.kernels(frames).plan_moments(
            [None if sums is None else TensorSpec.of(sums) for sums in state],
            TensorSpec.of(frames),
            mask_spec(mask, frames),
            shifted,
        ),
    )
    return run
