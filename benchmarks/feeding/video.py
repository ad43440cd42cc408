"""An H.264 1080p file to a model's input, beside PyNvVideoCodec, PyAV and torchcodec."""

import contextlib
import functools
import importlib
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from torch import Tensor

import torchframes

from ..common import timing
from ..common.report import OURS
from ..files import encode
from .resizing import HEIGHT, MEAN, SIDE, STD, WIDTH

ENCODED, REPEATS, ROUNDS = 500, 42, 2  # two groups of pictures, as x264 makes them by default
CLIP = range(260, 276)
Row = dict[str, Any]


def repeat(source: Path, path: Path, times: int) -> Path:
    """A long video from a short one, with no encoding."""
    with av.open(str(path), "w") as new:
        for turn in range(times):
            with av.open(str(source)) as old:
                played = old.streams.video[0]
                stream = new.streams[0] if turn else new.add_stream_from_template(played)
                for packet in (packet for packet in old.demux(played) if packet.size):
                    packet.pts, packet.dts = (
                        t + turn * played.duration for t in (packet.pts, packet.dts)
                    )
                    packet.stream = stream
                    new.mux(packet)
    return path


def _preprocessed(path: Path, dtype: torch.dtype, decoder: str = "auto") -> torchframes.FrameFile:
    return torchframes.open_frames(path, decoder=decoder).preprocess(
        SIDE, mean=MEAN, std=STD, dtype=dtype
    )


def to_batches(path: Path, decoder: str = "auto") -> Tensor:
    """Gives the last frame."""
    for batch in torchframes.chunks(_preprocessed(path, torch.float16, decoder), chunk_frames=64):
        last = batch[-1]
    return last.cpu()


def to_tile_means(path: Path, decoder: str = "auto") -> Tensor:
    frames: Any = torchframes.open_frames(path, decoder=decoder)
    return torchframes.chunked_tile_means(frames)[-1]


def _nvidia_decode(nvc: Any, path: Path) -> int:
    demuxer = nvc.CreateDemuxer(filename=str(path))
    decoder = nvc.CreateDecoder(gpuid=0, codec=demuxer.GetNvCodecId(), usedevicememory=True)
    return sum(len(decoder.Decode(packet)) for packet in demuxer)


def nvidia_peer(short: Path, decoders: int) -> timing.Work:
    """It only decodes, and each decoder gets a file of its own with its share of the frames."""
    share = repeat(short, short.with_name("share.mp4"), REPEATS // decoders)
    decode = functools.partial(_nvidia_decode, importlib.import_module("PyNvVideoCodec"))

    def run() -> None:
        with ThreadPoolExecutor(decoders) as pool:
            assert (
                sum(pool.map(decode, [share] * decoders))
                == REPEATS // decoders * decoders * ENCODED
            )

    return run


def _gpu_rows(short: Path, peers: bool) -> list[Row]:
    path, rows = repeat(short, short.with_name("long.mp4"), REPEATS), []
    others: dict[str, list[float]] = {}
    if peers:
        note = torchframes.open_frames(path).choose_decoder("cuda")[1]
        with contextlib.suppress(ImportError):
            peer = nvidia_peer(short, next(int(word) for word in note.split() if word.isdigit()))
            others = timing.race({"PyNvVideoCodec, decoding only": peer}, timing.host_clock, ROUNDS)
    for name, job in {"to 224×224": to_batches, "to tile means": to_tile_means}.items():
        print(f"cuda: H.264 {name}", file=sys.stderr)
        np.testing.assert_allclose(job(short, "gpu"), job(short, "cpu"), rtol=0, atol=0.01)
        start, used = time.perf_counter(), time.process_time()
        seconds = timing.race({OURS: functools.partial(job, path)}, timing.host_clock, ROUNDS)
        cores = (time.process_time() - used) / (time.perf_counter() - start)
        title = f"{ENCODED * REPEATS:,} frames of H.264 1080p {name}"
        rows.append({"name": title, "seconds": seconds | others, "cores": round(cores, 1)})
    return rows


def _normalised(frames: Tensor) -> Tensor:
    mean, std = (torch.tensor(numbers)[:, None, None] for numbers in (MEAN, STD))
    return (frames / 255 - mean) / std


def _pyav_clip(path: Path) -> Tensor:
    with av.open(str(path)) as container:
        stream, frames = container.streams.video[0], []
        stream.codec_context.thread_count, scaler = 1, av.video.reformatter.VideoReformatter()
        first = round(CLIP[0] / stream.average_rate / stream.time_base)
        container.seek(first, stream=stream)
        for frame in container.decode(stream):
            if frame.pts >= first:
                frames.append(scaler.reformat(frame, SIDE, SIDE, "rgb24", threads=1).to_ndarray())
            if len(frames) == len(CLIP):
                break
    return _normalised(torch.from_numpy(np.stack(frames)).movedim(3, 1))


def _torchcodec_clip(path: Path) -> Tensor:
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    decoder = VideoDecoder(path, seek_mode="approximate", transforms=[Resize((SIDE, SIDE))])
    return _normalised(decoder.get_frames_at(list(CLIP)).data)


def _clip_row(path: Path, peers: bool) -> Row:
    work = {OURS: lambda: _preprocessed(path, torch.float32)[list(CLIP)].read()}
    if peers:
        work["PyAV, scaled"] = functools.partial(_pyav_clip, path)
        with contextlib.suppress(ImportError, RuntimeError):  # it needs FFmpeg's own libraries
            _torchcodec_clip(path)
            work["torchcodec"] = functools.partial(_torchcodec_clip, path)
    for clip in work.values():
        # FFmpeg's scaler halves the chroma, so only the luma must agree.
        differences = (clip() - _pyav_clip(path)).movedim(1, 3) * torch.tensor(STD)
        assert (differences @ torch.tensor([0.299, 0.587, 0.114])).abs().mean() < 0.01
    return timing.timed_row("A clip of 16 frames of H.264 1080p, in a worker", work, "cpu")


def _in_a_worker(path: Path, peers: bool) -> Row:
    """A DataLoader's worker decodes on one thread, and so do the peers."""
    paths: Any = [path]
    work: Any = functools.partial(_clip_row, peers=peers)
    loader = torch.utils.data.DataLoader(paths, batch_size=None, num_workers=1, collate_fn=work)
    row: Row = next(iter(loader))
    return row


def measure(device: str, peers: bool) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        encode(short := Path(folder, "short.mp4"), ENCODED, HEIGHT, WIDTH)
        return _gpu_rows(short, peers) if device == "cuda" else [_in_a_worker(short, peers)]
