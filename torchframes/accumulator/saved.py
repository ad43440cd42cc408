"""The stored form of an accumulator. docs/accumulation.md describes it."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..ops import checks
from .tally import MAX_FRAMES, Tally, field_dtypes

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


def save(track: tuple[str, ...], tally: Tally | None) -> dict[str, Any]:
    state: dict[str, Any] = {"version": VERSION, "track": list(track), "frames": 0}
    if tally is not None:
        name = str(tally.dtype).removeprefix("torch.")
        state |= {"frames": tally.frames, "dtype": name, "uniform": tally.uniform}
        state |= tally.carried().copy(torch.device("cpu")).fields
        if "total" in state and state["total"].dtype == torch.int32:
            state["total"] = state["total"].long()
    return state


def _entry(state: Mapping[str, Any], name: str, kind: type) -> Any:
    if not isinstance(state.get(name), kind):
        found = type(state[name]).__name__ if name in state else "nothing"
        raise ValueError(
            f"the state is damaged: {name!r} must be of the type {kind.__name__}, got {found}"
        )
    return state[name]


def _check_version(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), got {type(state).__name__}")
    version = state.get("version")
    if type(version) is not int or version != VERSION:
        raise ValueError(
            f"the state has the format version {version!r}, but this release reads version "
            f"{VERSION}; pass a FrameAccumulator's state_dict(), or upgrade torchframes"
        )


def load(state: Mapping[str, Any], device: torch.device) -> tuple[tuple[str, ...], Tally | None]:
    _check_version(state)
    track, frames = as_track(_entry(state, "track", list)), _entry(state, "frames", int)
    if not 0 <= frames <= MAX_FRAMES:
        raise ValueError(f"the state is damaged: it counts {frames} frames")
    if frames == 0 and not any(isinstance(value, Tensor) for value in state.values()):
        return track, None
    dtype, uniform = _DTYPES.get(_entry(state, "dtype", str)), _entry(state, "uniform", bool)
    if dtype is None or frames == 0:
        raise ValueError(f"the state is damaged: it holds {frames} frames of {state['dtype']!r}")

    dtypes = field_dtypes(dtype, track, frames) | ({} if uniform else {"count": torch.int64})
    fields = {name: _entry(state, name, Tensor).detach() for name in dtypes}
    first = next(iter(fields.values()))
    for name, sums in fields.items():
        wanted = torch.int64 if name == "total" and dtypes[name] == torch.int32 else dtypes[name]
        if sums.dtype != wanted or sums.shape != first.shape or sums.dim() < 2:
            raise ValueError(
                f"the state is damaged: {name!r} is {sums.dtype} of the shape {tuple(sums.shape)}, "
                f"but must be {wanted} of a frame's shape"
            )
    layout = torch.empty_like(first, device="meta")
    return track, Tally(dtype, track, layout, device, frames, uniform, fields).copy(device)
