"""`preprocess` of frames to 224×224, beside torchvision, torch.compile, NPP and OpenCV."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

import torchframes

from ..common import ceilings, timing
from ..common.report import OURS
from . import npp

SIDE, HEIGHT, WIDTH = 224, 1080, 1920
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
FRAMES = {"cuda": 128, "cpu": 1}
KINDS = ("channels-last RGB", "planar RGB", "NV12", "I420", "P010")
TAGS: dict[str, Any] = {"matrix": "bt709", "color_range": "limited"}
Row = dict[str, Any]


def _noise(device: str, *shape: int) -> Tensor:
    """Mid-range, so that no colour is clamped and the order of the steps does not matter."""
    generator = torch.Generator(device).manual_seed(0)
    return torch.randint(96, 160, shape, generator=generator, dtype=torch.uint8, device=device)


def make_planes(kind: str, count: int, device: str) -> tuple[Tensor, Tensor | None]:
    if kind == "planar RGB":
        return _noise(device, count, 3, HEIGHT, WIDTH), None
    if kind == "channels-last RGB":
        return _noise(device, count, HEIGHT, WIDTH, 3).movedim(3, 1), None
    luma, chroma = (
        _noise(device, count, HEIGHT, WIDTH),
        _noise(device, count, HEIGHT // 2, WIDTH // 2, 2),
    )
    if kind == "P010":
        luma, chroma = ((plane.int() << 8).to(torch.uint16) for plane in (luma, chroma))
    return luma, chroma.movedim(3, 1).contiguous() if kind == "I420" else chroma.movedim(3, 1)


def _result_dtype(frames: Tensor) -> torch.dtype:
    return torch.float16 if frames.is_cuda else torch.float32


def ours(frames: Tensor, chroma: Tensor | None = None, **options: Any) -> Tensor:
    options |= {"chroma": chroma, **TAGS} if chroma is not None else {}
    return torchframes.preprocess(
        frames, SIDE, mean=MEAN, std=STD, dtype=_result_dtype(frames), **options
    )


def _to_rgb(luma: Tensor, chroma: Tensor) -> Tensor:
    level = 256.0 ** (luma.itemsize - 1)
    y = (luma.float() / level - 16) / 219
    doubled = torch.nn.functional.interpolate(chroma.float(), scale_factor=2)
    u, v = ((doubled / level - 128) / 224).unbind(1)
    return torch.stack([y + 1.5748 * v, y - 0.1873 * u - 0.4681 * v, y + 1.8556 * u], 1).clamp(0, 1)


def _normalised(small: Tensor) -> Tensor:
    result: Tensor = tv.normalize(tv.to_dtype(small, torch.float32, scale=True), MEAN, STD, True)
    return result.to(_result_dtype(small))


def _torchvision(frames: Tensor, chroma: Tensor | None = None) -> Tensor:
    return _normalised(
        tv.resize(frames if chroma is None else _to_rgb(frames, chroma), [SIDE, SIDE])
    )


def _opencv(packed: Any, code: int) -> Tensor:
    return _torchvision(torch.from_numpy(cv2.cvtColor(packed, code))[None].movedim(3, 1))


def _peers(kind: str, frames: Tensor, chroma: Tensor | None) -> dict[str, timing.Work]:
    if frames.is_cpu and chroma is not None and kind != "P010":
        stored = chroma if kind == "I420" else chroma.movedim(1, 3)
        packed = torch.cat([frames[0], stored.reshape(-1, WIDTH)]).numpy()
        code = cv2.COLOR_YUV2RGB_I420 if kind == "I420" else cv2.COLOR_YUV2RGB_NV12
        return {"OpenCV and torchvision": functools.partial(_opencv, packed, code)}
    peers: dict[str, timing.Work] = {"torchvision": functools.partial(_torchvision, frames, chroma)}
    if frames.is_cuda and kind in ("channels-last RGB", "planar RGB", "NV12"):
        compiled = torch.compile(_torchvision, dynamic=False)
        peers["torch.compile"] = functools.partial(compiled, frames, chroma)
        with contextlib.suppress(OSError):  # without the CUDA toolkit
            if chroma is not None:
                peers["NPP"] = npp.nv12_resizer(frames, chroma, SIDE)
            elif kind == "channels-last RGB":
                peers["NPP"] = npp.resizer(frames.movedim(1, 3), SIDE)
    return peers


def _check(found: Tensor, wanted: Tensor) -> None:
    """Against torchvision, which rounds to whole levels and here doubles the chroma first."""
    np.testing.assert_allclose(found.float().cpu(), wanted.float().cpu(), rtol=0, atol=0.06)


def _batch_row(kind: str, device: str, peers: bool, readers: dict[str, ceilings.Reader]) -> Row:
    name = f"1080p {kind}"
    print(f"{device}: {name}", file=sys.stderr)
    frames, chroma = make_planes(kind, FRAMES[device], device)
    result = ours(frames, chroma)
    _check(result[-1:], _torchvision(frames[-1:], None if chroma is None else chroma[-1:]))
    work: dict[str, timing.Work] = {
        OURS: functools.partial(ours, frames, chroma),
        **(_peers(kind, frames, chroma) if peers else {}),
    }
    if device == "cpu":  # where arithmetic sets the time
        return timing.timed_row(name, work, device)
    read = frames.nbytes + (0 if chroma is None else chroma.nbytes)
    flat = torch.ones(read, dtype=torch.uint8, device=device)
    work |= {way: functools.partial(reader, flat) for way, reader in readers.items()}
    seconds = timing.race(work, timing.gpu_clock)
    ceiling = round(read / min(seconds.pop(way)[1] for way in readers))
    return {
        "name": name,
        "bytes": read + result.nbytes,
        "ceiling_bytes_per_second": ceiling,
        "seconds": seconds,
    }


def random_crops(count: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Images of 500×375, with boxes that `RandomResizedCrop` draws, and flips."""
    torch.manual_seed(0)
    images, crop = _noise(device, count, 3, 375, 500), v2.RandomResizedCrop(SIDE)
    drawn = [crop.make_params([image]) for image in images]
    boxes = [[d["left"], d["top"], d["left"] + d["width"], d["top"] + d["height"]] for d in drawn]
    return images, torch.tensor(boxes), torch.rand(count) < 0.5


def _crop_row(device: str, peers: bool) -> Row:
    images, boxes, flips = random_crops(256 if device == "cuda" else 16, device)
    listed = list(zip(images, boxes.tolist(), flips.tolist(), strict=True))

    def loop() -> Tensor:
        crops = []
        for image, (x1, y1, x2, y2), flip in listed:
            small = tv.resized_crop(image, y1, x1, y2 - y1, x2 - x1, [SIDE, SIDE])
            crops.append(tv.horizontal_flip(small) if flip else small)
        return _normalised(torch.stack(crops))

    work: dict[str, Callable[[], Tensor]] = {OURS: lambda: ours(images, crop=boxes, flip=flips)}
    _check(work[OURS](), loop())
    name = f"{len(images)} images of 500×375, a random crop and flip each"
    return timing.timed_row(name, work | ({"torchvision loop": loop} if peers else {}), device)


def measure(device: str, peers: bool) -> list[Row]:
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    readers = ceilings.readers(device) if device == "cuda" else {}
    return [*(_batch_row(kind, device, peers, readers) for kind in KINDS), _crop_row(device, peers)]
