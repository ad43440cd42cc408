"""The mode filter on 1080p frames, beside torch on a GPU and scikit-image and Pillow on a CPU."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import skimage
import torch
from PIL import Image, ImageFilter
from torch import Tensor

import torchframes

from .common import timing
from .common.report import OURS

TITLE = "mode filter of 1080p"
HEIGHT, WIDTH = 1080, 1920
CHECKED = 48  # rows and columns, away from the border
LARGEST_UNFOLDED = 3  # radius; at 15 a frame's windows and their indices take 18 GB


class Case(NamedTuple):
    picture: str
    radius: int
    dtype: torch.dtype = torch.uint8
    frames: int = 1

    @property
    def name(self) -> str:
        batch = f", {self.frames} frames" if self.frames > 1 else ""
        return (
            f"{self.picture}, {str(self.dtype).removeprefix('torch.')}, radius {self.radius}{batch}"
        )


CASES = {
    "cuda": [
        *(Case("noise", radius) for radius in (1, 2, 3, 4, 15, 31)),
        Case("noise", 1, frames=8),
        *(Case("noise", radius, torch.int32) for radius in (1, 2, 3, 15)),
        *(Case("mask", radius, torch.int64) for radius in (1, 3, 15, 31)),
    ],
    "cpu": [
        *(Case(picture, radius) for picture in ("noise", "mask") for radius in (1, 3, 15)),
        *(Case("mask", radius, torch.int64) for radius in (1, 3, 15)),
    ],
}


def _picture(name: str) -> Any:
    """The mask is the coins of a photograph that comes with scikit-image, tiled."""
    if name == "noise":
        return np.random.default_rng(0).integers(256, size=(HEIGHT, WIDTH))
    photo = skimage.data.coins()
    labels = skimage.measure.label(photo > skimage.filters.threshold_otsu(photo))
    return np.pad(labels, [(0, HEIGHT), (0, WIDTH)], "wrap")[:HEIGHT, :WIDTH]


def _unfolded(frames: Tensor, radius: int) -> Tensor:
    side, padded = 2 * radius + 1, torch.nn.functional.pad(frames, [radius] * 4)
    return padded.unfold(1, side, 1).unfold(2, side, 1).flatten(3).mode().values


def _scikit_image(frames: Tensor, radius: int) -> Any:
    return skimage.filters.rank.modal(frames[0].numpy(), np.ones((2 * radius + 1,) * 2, bool))


def _pillow(frames: Tensor, radius: int) -> Any:
    return Image.fromarray(frames[0].numpy()).filter(ImageFilter.ModeFilter(2 * radius + 1))


def _peers(case: Case, device: str) -> dict[str, Callable[[Tensor, int], Any]]:
    if device == "cuda":
        return {"unfold and torch.mode": _unfolded} if case.radius <= LARGEST_UNFOLDED else {}
    return {"scikit-image": _scikit_image, "Pillow": _pillow} if case.dtype == torch.uint8 else {}


def _check(frames: Tensor, radius: int) -> None:
    side, end = 2 * radius + 1, radius + CHECKED
    corner = frames[-1, : end + radius, : end + radius].cpu().numpy()
    windows = np.lib.stride_tricks.sliding_window_view(corner, (side, side)).reshape(-1, side**2)
    found = torchframes.mode_filter(frames, radius)[-1, radius:end, radius:end].cpu().flatten()
    np.testing.assert_array_equal(found, [np.bincount(window).argmax() for window in windows])


def measure_case(case: Case, device: str, peers: bool) -> dict[str, Any]:
    frames = (
        torch.from_numpy(_picture(case.picture)).to(device, case.dtype).repeat(case.frames, 1, 1)
    )
    _check(frames, case.radius)
    filters: dict[str, Any] = {
        OURS: torch.ops.torchframes.mode_filter,
        **(_peers(case, device) if peers else {}),
    }
    calls = {name: functools.partial(f, frames, case.radius) for name, f in filters.items()}
    return timing.timed_row(case.name, calls, device)


def measure(device: str, peers: bool) -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    return [measure_case(case, device, peers) for case in CASES[device]]
