"""The stored form of an accumulator. docs/accumulation.md describes it."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...ops.common import checks
from .running_sums import MAX_FRAMES, RunningSums, field_dtypes

VERSION = 1
STATISTICS = ("sum", "mean", "std", "min", "max")
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in checks.FRAME_DTYPES}


def as_track(track: str | Iterable[str]) -> tuple[str, ...]:
    names = list(track) if isinstance(track, Iterable) and not isinstance(track, str) else [track]
    # The count is always kept.
    known = all(isinstance(name, str) and name in (*STATISTICS, "count") for name in names)
    chosen = tuple(name for name in STATISTICS if known and name in names)
    if not chosen:
        raise ValueError(f"track must be one or more of {STATISTICS}, got {track!r}")
    return chosen


def save(track: tuple[str, ...], running_sums: RunningSums | None) -> dict[str, Any]:
    state: dict[str, Any] = {"version": VERSION, "track": list(track), "frames": 0}
    if running_sums is not None:
        name = str(running_sums.dtype).removeprefix("torch.")
        state |= {"frames": running_sums.frames, "dtype": name, "uniform": running_sums.uniform}
        state |= running_sums.carried().copy(torch.device("cpu")).fields
        if "total" in state and state["total"].dtype == torch.int32:
            state["total"] = state["total"].long()
        if "pivot" in state:  # rounding can leave a sum of squares just below 0
            state["squares"].clamp_(min=0)
    return state


def _damaged(cause: str) -> ValueError:
    return ValueError(f"the state is damaged: {cause}")


def _entry(state: Mapping[str, Any], name: str, kind: type) -> Any:
    value = state.get(name)
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        found = type(value).__name__ if name in state else "nothing"
        raise _damaged(f"{name!r} must be of the type {kind.__name__}, got {found}")
    return value


def _field(state: Mapping[str, Any], name: str) -> Tensor:
    sums: Tensor = _entry(state, name, Tensor).detach()
    is_dense = sums.layout == torch.strided and not sums.is_nested and not sums.is_meta
    # A few stored bytes can be expanded to any shape, which loading would then allocate.
    if not is_dense or sums.nbytes > sums.untyped_storage().nbytes():
        raise _damaged(
            f"{name!r} must store a value for each pixel, but is sparse, nested, meta or expanded"
        )
    return sums


def _check_keys(state: Mapping[str, Any], *more: str) -> None:
    """Refuse unknown entries: ignoring a `pivot` or `count` would misread the other fields."""
    known = ["version", "track", "frames", *more]
    if unknown := [key for key in state if key not in known]:
        raise _damaged(f"it has the entries {unknown}, but only {known} belong to it")


def _check_version(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), got {type(state).__name__}")
    version = state.get("version")
    if type(version) is not int or version != VERSION:
        raise ValueError(
            f"the state has the format version {version!r}, but this release reads version "
            f"{VERSION}; pass a FrameAccumulator's state_dict(), or upgrade torchframes"
        )


def load(
    state: Mapping[str, Any], device: torch.device
) -> tuple[tuple[str, ...], RunningSums | None]:
    _check_version(state)
    track, frames = as_track(_entry(state, "track", list)), _entry(state, "frames", int)
    if not 0 <= frames <= MAX_FRAMES:
        raise _damaged(f"it counts {frames} frames, but must count from 0 to {MAX_FRAMES:,}")
    if frames == 0 and "dtype" not in state:
        _check_keys(state)
        return track, None
    dtype, uniform = _DTYPES.get(_entry(state, "dtype", str)), _entry(state, "uniform", bool)
    if dtype is None or frames == 0:
        raise _damaged(
            f"it holds {frames} frames of {state['dtype']!r}, but must hold 1 or more of "
            f"{', '.join(_DTYPES)}"
        )

    dtypes = field_dtypes(dtype, track, frames) | ({} if uniform else {"count": torch.int64})
    fields = {name: _field(state, name) for name in dtypes}
    _check_keys(state, "dtype", "uniform", *fields)
    first = next(iter(fields.values()))
    is_frame = first.dim() >= 2 and 0 not in first.shape[-2:]
    for name, sums in fields.items():
        wanted = torch.int64 if name == "total" and dtypes[name] == torch.int32 else dtypes[name]
        if sums.dtype != wanted or sums.shape != first.shape or not is_frame:
            raise _damaged(
                f"{name!r} is {sums.dtype} of the shape {tuple(sums.shape)}, but must be {wanted} "
                f"of a frame's shape, {tuple(first.shape) if is_frame else '(..., H, W)'}"
            )
    layout = torch.empty_like(first, device="meta")
    running_sums = RunningSums(dtype, track, layout, device, frames, uniform, fields)
    return track, running_sums.copy(device)
