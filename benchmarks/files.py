"""Tile means of files, beside decoding alone and beside the same frames in memory."""

import functools
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import torch

import torchframes
from torchframes.io.video.track import usable_cores

from .common import timing
from .common.report import OURS

TITLE = "files"
ROUNDS, PEER_ROUNDS = 7, 2
VIDEOS = {"1080p": (900, 1080, 1920), "426×240": (4500, 240, 426)}
STACK = 256, 2048, 4096
GRID = 32

Row = dict[str, Any]


def _row(name: str, nbytes: int, ours: timing.Work, ceiling: timing.Work) -> Row:
    print(name, file=sys.stderr)
    seconds = timing.race({OURS: ours, "ceiling": ceiling}, timing.host_clock, ROUNDS)
    rate = round(nbytes / seconds.pop("ceiling")[1])
    return {"name": name, "bytes": nbytes, "ceiling_bytes_per_second": rate, "seconds": seconds}


def _means(device: str, path: Path, **options: Any) -> torch.Tensor:
    frames: Any = torchframes.open_frames(path, **options)
    return torchframes.chunked_tile_means(frames, GRID, device=torch.device(device))


def _check_last(means: torch.Tensor, count: int, frame: Any) -> None:
    corner = frame[: len(frame) // GRID, : frame.shape[1] // GRID].mean()
    np.testing.assert_allclose((len(means), means[-1, 0, 0].item()), (count, corner), rtol=1e-6)


def encode(path: Path, count: int, height: int, width: int) -> None:
    """A camera that pans over a texture, in H.264."""
    coarse = np.random.default_rng(0).integers(256, size=(height // 4, width // 4, 3), dtype="u1")
    scene = cv2.resize(coarse, (2 * width, 2 * height), interpolation=cv2.INTER_CUBIC)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, options={"preset": "veryfast"})
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.thread_type = height, width, "AUTO"
        for i in range(count):
            top, left = abs(i % (2 * height) - height), abs(3 * i % (2 * width) - width)
            seen = cv2.cvtColor(
                scene[top : top + height, left : left + width], cv2.COLOR_RGB2YUV_I420
            )
            container.mux(stream.encode(av.VideoFrame.from_ndarray(seen, "yuv420p")))
        container.mux(stream.encode(None))


def _decode(path: Path) -> Any:
    with av.open(str(path)) as container:
        container.streams.video[0].thread_type = "AUTO"
        for frame in container.decode(video=0):
            last = frame
    return last


def _opencv_loop(path: Path) -> list[Any]:
    capture, means = cv2.VideoCapture(str(path)), []
    while (found := capture.read())[0]:
        means.append(cv2.resize(found[1], (GRID, GRID), interpolation=cv2.INTER_AREA))
    return means


def _video_row(name: str, path: Path, device: str, peers: bool) -> Row:
    count, height, width = VIDEOS[name]
    encode(path, count, height, width)
    _check_last(_means(device, path), count, _decode(path).to_ndarray()[:height])
    ours = functools.partial(_means, device, path)
    row = _row(f"H.264, {name}", count * height * width, ours, lambda: _decode(path))
    if peers:
        peer = {"OpenCV loop": functools.partial(_opencv_loop, path)}
        row["seconds"] |= timing.race(peer, timing.host_clock, PEER_ROUNDS)
    return row


def _stack_rows(folder: Path, device: str) -> list[Row]:
    stack = np.empty(STACK, np.uint8)
    torch.from_numpy(stack).view(torch.int64).random_()
    np.save(path := folder / "stack.npy", stack)
    as_raw = {"shape": STACK[1:], "offset": path.stat().st_size - stack.nbytes}
    os.sync()  # or the system would write it out while it is timed
    frames: Any = stack
    in_memory = functools.partial(
        torchframes.chunked_tile_means, frames, GRID, device=torch.device(device)
    )
    rows = []
    for name, options in {"Raw": as_raw, ".npy": {}}.items():
        ours = functools.partial(_means, device, path, **options)
        _check_last(ours(), len(stack), stack[-1])
        rows.append(_row(f"{name}, 4096×2048", stack.nbytes, ours, in_memory))
    return rows


def measure(device: str, peers: bool) -> list[Row]:
    torch.set_num_threads(usable_cores())
    with tempfile.TemporaryDirectory() as folder:
        videos = [_video_row(name, Path(folder, "clip.mp4"), device, peers) for name in VIDEOS]
        return [*videos, *_stack_rows(Path(folder), device)]
