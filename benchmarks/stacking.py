"""The steps of stacking beside their peers, and then the whole job."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, float32, uint16
from torch.nn import functional

import torchframes

from . import stacking_job
from .common import ceilings, timing
from .common.report import OURS
from .stacking_job import DITHER, Row, Shape

TITLE = "stacking"
FILTERS = "bilinear", "bicubic", "lanczos"
Q, BIN = 0.1, 8
CHECKED = 64  # rows and columns

ESTIMATED = {"cuda": (32, 2048, 2048), "cpu": (4, 2048, 2048)}
SHIFTED = {"cuda": (32, 2048, 4096), "cpu": (2, 2048, 4096)}
BINNED = {"cuda": (64, 2048, 4096), "cpu": (64, 1024, 2048)}
RANKED = {"cuda": [(25, 2048, 4096), (500, 512, 1024)], "cpu": [(25, 512, 1024), (500, 120, 240)]}

Contenders = dict[str, timing.Work]


def _describe(frames: Tensor) -> str:
    count, height, width = frames.shape
    return f"{count} {str(frames.dtype).removeprefix('torch.')} of {width}×{height}"


def _check(calls: Contenders, wanted: Any, atol: float, part: Callable[[Any], Any]) -> None:
    for name, call in calls.items():
        found = torch.as_tensor(part(call())).cpu()
        np.testing.assert_allclose(found, wanted, rtol=0, atol=atol, err_msg=name)


def _ceiling_row(
    name: str, calls: Contenders, moved: int, passes: Mapping[str, ceilings.Reader], device: str
) -> Row:
    print(f"{device}: {name}", file=sys.stderr)
    data = torch.ones(moved // 64 * 64, dtype=torch.uint8, device=device)
    calls = calls | {way: functools.partial(passes[way], data) for way in passes}
    clock = timing.gpu_clock if device == "cuda" else timing.host_clock
    seconds = timing.race(calls, clock, timing.SLOW_ROUNDS)
    rate = round(len(data) / min(seconds.pop(way)[1] for way in passes))
    return {"name": name, "bytes": moved, "ceiling_bytes_per_second": rate, "seconds": seconds}


def _correlate(frames: Tensor, reference: Tensor) -> Tensor:
    """The flat index of each frame's peak."""
    product = torch.fft.rfft2(reference) * torch.fft.rfft2(frames).conj()
    peaks: Tensor = torch.fft.irfft2(product, reference.shape).flatten(1).argmax(1)
    return peaks


def measure_estimate(shape: Shape, subpixel: bool, device: str, peers: bool) -> Row:
    torch.manual_seed(0)  # On small frames, unlucky noise makes scikit-image fail the check.
    shifts = stacking_job.dithers(shape[0] + 1)
    shifts = shifts if subpixel else shifts.round()
    skies = (stacking_job.SKY + stacking_job.stars(shape[1:], shift) for shift in shifts)
    everything = torch.stack([stacking_job.expose(sky) for sky in skies]).to(device)
    reference, frames, floats = everything[0], everything[1:], everything.float()

    calls: Contenders = {
        OURS: lambda: torchframes.estimate_shifts(frames, reference, subpixel=subpixel)
    }
    if peers and device == "cpu":
        from skimage.registration import phase_cross_correlation

        factor = stacking_job.UPSAMPLING if subpixel else 1
        match = functools.partial(stacking_job.skimage_matcher, floats[0].numpy(), factor)
        first, *others = floats.numpy()
        calls["scikit-image"] = lambda: np.array(
            [phase_cross_correlation(first, each, upsample_factor=factor)[0] for each in others]
        )
        calls["scikit-image, on spectra"] = lambda: np.array([*map(match(), others)])
    _check(calls, shifts[1:], 0.1, lambda found: found)
    if peers and device == "cuda":
        calls["the bare FFTs"] = functools.partial(_correlate, floats[1:], floats[0])
    kind = "sub-pixel" if subpixel else "whole"
    return timing.timed_row(f"{kind} shifts of {_describe(frames)}", calls, device)


def _waves(size: tuple[int, int], shifts: Tensor) -> Tensor:
    """Frames that the shifts land on each other, so smooth that every filter gives the same."""
    y, x = (torch.arange(n, device=shifts.device) + shifts[:, i, None] for i, n in enumerate(size))
    return 2000 + 1000 * (y / 11).sin()[:, :, None] * (x / 9).cos()[:, None]


def _grid_sampler(frames: Tensor, shifts: Tensor, filter: str) -> timing.Work:
    count, height, width = frames.shape
    matrices = torch.eye(2, 3, device=frames.device).repeat(count, 1, 1)
    matrices[:, :, 2] = -2 * shifts.flip(1) / shifts.new_tensor([width, height])
    grid = functional.affine_grid(matrices, [count, 1, height, width], False)
    return lambda: functional.grid_sample(frames[:, None].float(), grid, filter, "zeros", False)[
        :, 0
    ]


def _warp_with_opencv(frames: Tensor, shifts: Tensor, filter: str) -> list[Any]:
    import cv2

    cv2.setNumThreads(1)
    flags = [cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_LANCZOS4][FILTERS.index(filter)]
    matrices = [np.array([[1, 0, right], [0, 1, down]]) for down, right in shifts.tolist()]
    return [
        cv2.warpAffine(np.asarray(frame, np.float32), matrix, frame.shape[::-1], flags=flags)
        for frame, matrix in zip(frames.numpy(), matrices, strict=True)
    ]


def measure_shift(shape: Shape, dtype: torch.dtype, filter: str, device: str, peers: bool) -> Row:
    shifts = stacking_job.dithers(shape[0] + 1)[1:].to(device)
    frames = _waves(shape[1:], shifts).to(dtype)
    calls: Contenders = {OURS: lambda: torchframes.shift_frames(frames, shifts, filter)}
    if peers and device == "cpu":
        calls["OpenCV"] = functools.partial(_warp_with_opencv, frames, shifts, filter)
    elif peers and filter != "lanczos":
        calls["grid_sample"] = _grid_sampler(frames, shifts, filter)
    inside = (slice(-CHECKED, -DITHER - 4),) * 2
    _check(calls, _waves(shape[1:], torch.zeros(1, 2))[0][inside], 10, lambda all: all[-1][inside])
    name, moved = f"{filter} shift of {_describe(frames)}", frames.nbytes + 4 * frames.numel()
    return _ceiling_row(name, calls, moved, ceilings.COPIERS, device)


def _noise(shape: Shape, device: str) -> Tensor:
    """Twelve bits in int16, since torch can neither order nor average uint16."""
    generator = torch.Generator(device).manual_seed(0)
    return torch.randint(4096, shape, generator=generator, dtype=torch.int16, device=device)


def measure_quantile(shape: Shape, device: str, peers: bool) -> Row:
    signed = _noise(shape, device)
    frames = signed.view(uint16)
    calls: Contenders = {OURS: lambda: torchframes.frame_quantile(frames, Q)}
    if peers and device == "cpu":
        calls["NumPy"] = lambda: np.quantile(frames.numpy(), Q, 0)
    elif peers:
        calls["torch.quantile"] = lambda: signed.float().quantile(Q, 0)
    _check(calls, np.quantile(signed[:, -1].cpu().numpy(), Q, 0), 1e-2, lambda image: image[-1])
    if peers and device == "cuda":
        calls["sort, time last"] = lambda: signed.permute(1, 2, 0).contiguous().sort(-1)
    return timing.timed_row(f"quantile of {_describe(frames)}", calls, device)


def measure_binning(shape: Shape, device: str, peers: bool) -> Row:
    bins = _noise(shape, device).unflatten(0, (-1, BIN))
    frames = bins.flatten(0, 1).view(uint16)
    calls: Contenders = {OURS: lambda: torchframes.window_mean(frames, BIN, step=BIN)}
    if peers:
        calls["eager torch"] = lambda: bins.mean(1, dtype=float32)
    if peers and device == "cpu":
        calls["NumPy"] = lambda: bins.numpy().mean(1, np.float32)
    _check(calls, bins[:, :, -1].cpu().numpy().mean(1), 1e-3, lambda means: means[:, -1])
    name, moved = f"bins of {BIN}, {_describe(frames)}", frames.nbytes + 4 * frames.numel() // BIN
    return _ceiling_row(name, calls, moved, ceilings.readers(device), device)


def measure_steps(device: str, peers: bool) -> list[Row]:
    torch.set_num_threads(1)
    batch = ESTIMATED[device]
    return [
        *(
            measure_estimate(shape, subpixel, device, peers)
            for shape in (batch, (1, *batch[1:]))
            for subpixel in (False, True)
        ),
        *(
            measure_shift(SHIFTED[device], dtype, filter, device, peers)
            for dtype in (uint16, float32)
            for filter in FILTERS
        ),
        *(measure_quantile(shape, device, peers) for shape in RANKED[device]),
        measure_binning(BINNED[device], device, peers),
    ]


def measure(device: str, peers: bool) -> list[Row]:
    return [*measure_steps(device, peers), stacking_job.measure_job(device, peers)]
