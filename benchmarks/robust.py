"""Medians and clipped means, beside torch on a GPU and NumPy and astropy on a CPU."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, float32, uint8, uint16

import torchframes
from torchframes.core.layout import MAD_TO_STD

from .common import timing
from .common.report import OURS

TITLE = "robust stacking"
SIGMA, ITERATIONS = 3.0, 5
OUTLIERS = 0.03
CHECKED = 256  # pixels


class Case(NamedTuple):
    op: str
    shape: tuple[int, int, int]
    dtype: torch.dtype

    @property
    def name(self) -> str:
        (count, height, width), kind = self.shape, str(self.dtype).removeprefix("torch.")
        return f"{self.op} of {count:,} {kind} of {width}×{height}"


def _cases(short: tuple[int, int, int], long: tuple[int, int, int]) -> list[Case]:
    return [
        *(
            Case("median", shape, dtype)
            for shape in (short, long)
            for dtype in (uint8, uint16, float32)
        ),
        Case("clipped mean", short, uint16),
        Case("clipped mean", short, float32),
        Case("clipped mean", long, uint16),
    ]


CASES = {
    "cuda": _cases((25, 2048, 4096), (500, 512, 1024)),
    "cpu": _cases((25, 512, 1024), (500, 120, 240)),
}


def _noise(case: Case, device: str) -> Tensor:
    options: Any = {"generator": torch.Generator(device).manual_seed(0), "device": device}
    values = torch.randn(case.shape, **options) * 10 + 100
    values += 100 * (torch.rand(case.shape, **options) < OUTLIERS)
    return (values.clamp(0, 255) * (1 if case.dtype == uint8 else 16)).to(case.dtype)


def _signed(frames: Tensor) -> Tensor:
    """Torch cannot order uint16. These values fit int16, so it gets them with no conversion."""
    return frames.view(torch.int16) if frames.dtype == uint16 else frames


def _time_last(frames: Tensor) -> Tensor:
    return _signed(frames).permute(1, 2, 0).contiguous()


def _nan_median(values: Tensor) -> Tensor:
    """Along the last dimension. `nanmedian` would give the lower of the middle two."""
    ordered, count = values.sort(-1).values, (values == values).sum(-1, keepdim=True)
    return (ordered.gather(-1, (count - 1) // 2) + ordered.gather(-1, count // 2)) / 2


def _clip_with_torch(frames: Tensor) -> Tensor:
    kept = values = _time_last(frames).float()
    for _ in range(ITERATIONS):
        centre = _nan_median(kept)
        reach = SIGMA * MAD_TO_STD * _nan_median((kept - centre).abs())
        inside = (values - centre).abs() <= reach
        kept = torch.where(inside, kept, torch.nan)
    return torch.where(inside, values, torch.nan).nanmean(-1)


def _clip_with_astropy(frames: Tensor) -> Any:
    from astropy.stats import sigma_clip

    options = {"maxiters": ITERATIONS, "stdfunc": "mad_std", "axis": 0}
    return sigma_clip(frames.numpy(), SIGMA, **options).mean(0)


PEERS: dict[tuple[str, str], dict[str, Callable[[Tensor], Any]]] = {
    ("cuda", "median"): {
        "torch.median": lambda frames: _signed(frames).median(0),
        "median, time last": lambda frames: _time_last(frames).median(-1),
        "sort, time last": lambda frames: _time_last(frames).sort(-1),
    },
    ("cuda", "clipped mean"): {"sort, time last": _clip_with_torch},
    ("cpu", "median"): {
        "torch.median": lambda frames: _signed(frames).median(0),
        "NumPy": lambda frames: np.median(frames.numpy(), 0),
    },
    ("cpu", "clipped mean"): {"astropy": _clip_with_astropy},
}


def measure_case(case: Case, device: str, peers: bool) -> dict[str, Any]:
    frames = _noise(case, device)
    corner = frames[:, -1:, -CHECKED:].cpu().double()
    ours: Callable[[Tensor], Tensor] = torchframes.frame_median
    expected = np.median(corner.numpy(), 0)
    if case.op != "median":
        ours, expected = torchframes.clipped_mean, _clip_with_torch(corner).numpy()
    np.testing.assert_allclose(ours(frames)[-1:, -CHECKED:].cpu(), expected, rtol=1e-6)
    contenders = {OURS: ours, **(PEERS[device, case.op] if peers else {})}
    calls = {name: functools.partial(function, frames) for name, function in contenders.items()}
    return timing.timed_row(case.name, calls, device)


def measure(device: str, peers: bool) -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    return [measure_case(case, device, peers) for case in CASES[device]]
