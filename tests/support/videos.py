"""Makes small videos from known arrays."""

import contextlib
import io
from fractions import Fraction

import av
import numpy as np

import torchframes
from torchframes.io.video.reader import VideoReader

RATE = 25


def scenes(count, height=48, width=64, seed=0):
    """Moving noise, so that frames differ and each is predicted from others."""
    coarse = np.random.default_rng(seed).integers(16, 236, (height // 4 + 1, width + count))
    field = coarse.repeat(4, 0).repeat(4, 1).astype(np.uint8)
    return np.stack([field[:height, i : i + width] for i in range(count)])


def rows_of(plane):
    return np.frombuffer(plane, np.uint8).reshape(plane.height, plane.line_size)


def frame_of(format, height, width, *planes):
    """A frame whose first planes hold these arrays' bytes. Padding and other planes hold 128."""
    frame = av.VideoFrame(width, height, format)
    for plane in frame.planes:
        np.frombuffer(plane, np.uint8)[:] = 128
    for plane, values in zip(frame.planes, planes, strict=False):
        stored = np.ascontiguousarray(values).view(np.uint8).reshape(len(values), -1)
        rows_of(plane)[:, : stored.shape[1]] = stored
    return frame


class Pipe(io.RawIOBase):
    """Cannot seek, so a muxer leaves sizes and durations open, as in a live recording."""

    def __init__(self, file):
        self.write = file.write

    def writable(self):
        return True


def add_silence(container, stream, seconds):
    for start in range(0, int(seconds * 48000), 960):
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 960), np.int16), "s16", "mono")
        sound.sample_rate, sound.pts = 48000, start
        container.mux(stream.encode(sound))
    container.mux(stream.encode(None))


def write(
    path,
    frames,
    codec="libx264",
    options=None,
    *,
    format=None,
    muxer=None,
    pts=None,
    audio_seconds=0,
    is_live=False,
    prepare=None,
):
    """`frames` are PyAV's, or luma arrays. `pts` are in frames at `RATE`."""
    frames = [
        frame_of("yuvj420p" if codec == "mjpeg" else "yuv420p", *f.shape, f)
        if isinstance(f, np.ndarray)
        else f
        for f in frames
    ]
    with contextlib.ExitStack() as stack:
        target = Pipe(stack.enter_context(path.open("wb"))) if is_live else f"file:{path}"
        container = stack.enter_context(av.open(target, "w", format, container_options=muxer))
        stream = container.add_stream(codec, RATE, options={"g": "12", **(options or {})})
        encoder = stream.codec_context
        encoder.width, encoder.height = frames[0].width, frames[0].height
        encoder.pix_fmt, encoder.thread_count = frames[0].format.name, 1
        if prepare:
            prepare(stream)
        if audio_seconds:
            audio = container.add_stream("libopus", 48000, layout="mono")
            add_silence(container, audio, audio_seconds)
        for number, frame in enumerate(frames):
            frame.pts, frame.time_base = number if pts is None else pts[number], Fraction(1, RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def remux(source, path, edit, format=None):
    """Copies the list of packets that `edit` makes of the source's."""
    with av.open(str(source)) as old, av.open(str(path), "w", format) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in edit([p for p in old.demux(video=0) if p.size]):
            packet.stream = stream
            new.mux(packet)
    return path


def packet_places(path):
    with av.open(str(path)) as container:
        return [(p.pos, p.size) for p in container.demux(video=0) if p.size]


def plain_decode(path, stream=0):
    """The 8-bit luma planes that PyAV gives on one thread, from start to end."""
    with av.open(str(path)) as container:
        container.streams.video[stream].codec_context.thread_count = 1
        frames = container.decode(video=stream)
        return np.stack([rows_of(f.planes[0])[:, : f.width].copy() for f in frames])


def overwrite(path, position, data):
    with path.open("r+b") as file:
        file.seek(position)
        file.write(data)


X265 = {"x265-params": "log-level=none:keyint=12:min-keyint=12:scenecut=0:pools=none"}
OPEN_GROUPS = {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}
FAST_VPX = {"cpu-used": "8", "deadline": "realtime"}
# File name: how it is written.
KINDS = {
    "last.mp4": dict(options=B_FRAMES),
    "first.mp4": dict(options=B_FRAMES, muxer={"movflags": "faststart"}),
    "fragments.mp4": dict(options=B_FRAMES, muxer={"movflags": "frag_keyframe+empty_moov"}),
    "open.mp4": dict(options=OPEN_GROUPS),
    "hevc.mp4": dict(codec="libx265", options=X265),
    "mpeg4.mp4": dict(codec="mpeg4", options={"bf": "2"}),
    "sound.mp4": dict(audio_seconds=4),
    "h264.mov": dict(options=B_FRAMES),
    "h264.mkv": dict(options=B_FRAMES),
    "sound.mkv": dict(options=OPEN_GROUPS, audio_seconds=4),
    "ffv1.mkv": dict(codec="ffv1"),
    "vp8.webm": dict(codec="libvpx", options=FAST_VPX),
    "vp9.webm": dict(codec="libvpx-vp9", options=FAST_VPX),
    "sound.webm": dict(codec="libvpx-vp9", options=FAST_VPX, audio_seconds=4),
    "live.webm": dict(codec="libvpx", options=FAST_VPX, format="webm", is_live=True),
    "mjpeg.avi": dict(codec="mjpeg"),
    "mpeg4.avi": dict(codec="mpeg4"),
    "reordered.avi": dict(codec="mpeg4", options={"bf": "2"}),
    "h264.avi": dict(options=B_FRAMES),
    "live.avi": dict(codec="mpeg4", format="avi", is_live=True),
    "plain.y4m": dict(codec="rawvideo"),
    "h264.ts": dict(options=B_FRAMES),
    "h264.m2ts": dict(options=OPEN_GROUPS),
    "mpeg2.mpg": dict(codec="mpeg2video", options={"bf": "2"}),
    "bare.h264": dict(options=B_FRAMES),
    "bare.hevc": dict(codec="libx265", options=X265),
    "bare.mjpeg": dict(codec="mjpeg"),
    "h264.flv": dict(options=B_FRAMES),
    "wmv2.wmv": dict(codec="wmv2"),
}


def write_kind(folder, name, count=60):
    return write(folder / name, scenes(count), **KINDS[name])


def read_all(path, **options):
    return np.stack([frame.numpy() for frame in torchframes.open_frames(path, **options)])


def reader_of(path, **options):
    return VideoReader(path, 2**30, **options)


def colorful(count, height=48, width=64, format="yuv420p"):
    """PyAV's frames of moving noise in every colour."""
    rgb = np.stack([scenes(count, height, width, seed) for seed in range(3)], -1)
    return [av.VideoFrame.from_ndarray(frame, "rgb24").reformat(format=format) for frame in rgb]


def planes_of(frame):
    dtype = "u1" if frame.format.components[0].bits == 8 else "u2"
    return [rows_of(plane).view(dtype)[:, : plane.width] for plane in frame.planes]


def plain_planes(path):
    """The luma `(T, H, W)` and the chroma `(T, 2, h, w)` that PyAV gives on one thread."""
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frames = [planes_of(frame) for frame in container.decode(video=0)]
    return np.stack([planes[0] for planes in frames]), np.stack([planes[1:] for planes in frames])
