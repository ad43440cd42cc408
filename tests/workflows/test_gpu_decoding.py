"""The GPU's decoders give what the CPU gives. Without a GPU, software decoders stand in."""

import contextlib
import signal
import threading

import av
import numpy as np
import pytest
import torch
import videos

import torchframes
from torchframes import open_frames
from torchframes.cli.main import main
from torchframes.io import FileError
from torchframes.io.video import nvdec
from torchframes.workflows import file_reading, gpu_decoding

COUNT, HEIGHT, WIDTH = 75, 144, 192
SLICES = {"x264-params": "bframes=2:slices=4:scenecut=0"}
AV1 = {"preset": "12", "svtav1-params": "keyint=12:lp=1"}
KINDS = {
    **{name: videos.KINDS[name] for name in ("last.mp4", "open.mp4", "fragments.mp4", "hevc.mp4")},
    **{name: videos.KINDS[name] for name in ("sound.mkv", "vp9.webm", "h264.ts", "h264.m2ts")},
    "slices.mp4": dict(options=SLICES),
    "turned.mp4": dict(prepare=lambda stream: stream.set_display_rotation(90)),
    "edited.mp4": dict(options=videos.B_FRAMES, pts=range(-5, COUNT - 5)),
    "av1.mp4": dict(codec="libsvtav1", options=AV1),
    "h264-10.mp4": dict(),
    "hevc-10.mkv": videos.KINDS["hevc.mp4"],
    "hevc-turned-10.mp4": dict(
        prepare=lambda stream: stream.set_display_rotation(180), **videos.KINDS["hevc.mp4"]
    ),
    "av1-10.mkv": dict(codec="libsvtav1", options=AV1),
}


def write(folder, name, count=COUNT, **options):
    frames = videos.colorful(count, HEIGHT, WIDTH, "yuv420p10le" if "-10" in name else "yuv420p")
    return videos.write(folder / name, frames, **KINDS.get(name, options))


def as_nvdec_gives(frame):
    luma, u, v = videos.planes_of(frame)
    shift = 8 * luma.itemsize - frame.format.components[0].bits
    return torch.from_numpy(luma << shift), torch.from_numpy(np.stack([u, v], -1) << shift)


@pytest.fixture
def gpu(device, monkeypatch):
    """The device that the GPU's decoders, or their stand-ins, serve."""
    monkeypatch.setattr(nvdec, "SHORTEST_STRETCH", 10)
    monkeypatch.setattr(gpu_decoding, "BLOCK_FRAMES", 5)
    if device == "cpu":
        software = {"av1": "libdav1d"}
        monkeypatch.setattr(file_reading, "DECODED_FOR", "cpu")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(nvdec, "count_decoders", lambda *_: 3)
        monkeypatch.setattr(nvdec, "_in_context", contextlib.nullcontext)
        monkeypatch.setattr(nvdec, "_as_tensors", as_nvdec_gives)
        monkeypatch.setattr(
            nvdec,
            "_open_decoder",
            lambda _, name, __: av.CodecContext.create(software.get(name, name), "r"),
        )
    return device


def on_gpu(path, gpu, **options):
    file = open_frames(path, decoder="gpu", **options)
    try:
        assert file.choose_decoder(gpu)[0] == "gpu"
    except FileError as error:
        if "does not decode" not in str(error):
            raise
        pytest.skip(str(error))
    return file


def on_cpu(path, **options):
    return open_frames(path, decoder="cpu", **options)


def reader_threads():
    return [thread for thread in threading.enumerate() if thread.name == "torchframes-reader"]


@pytest.mark.parametrize("name", KINDS)
def test_frames_and_times_equal_the_cpus(tmp_path, gpu, name):
    path = write(tmp_path, name)
    file, wanted = on_gpu(path, gpu), on_cpu(path)
    for pick in slice(None), slice(23, 61), slice(5, None, 30), [60, 11, 12, 35, 11]:
        results = list(torchframes.imap_chunks(torch.clone, file[pick], device=gpu))
        assert torch.equal(torch.cat([frames for *_, frames in results]), wanted[pick].read())
        assert torch.equal(torch.cat([times for _, times, _ in results]), wanted[pick].timestamps)
    # At this size the op passes the chroma on unmixed, so a wrong sample would show.
    ours, theirs = (f.preprocess(f.shape, filter="area").read(gpu) for f in (file, wanted))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def test_it_serves_every_streamed_call(tmp_path, gpu, monkeypatch):
    path = write(tmp_path, "open.mp4")
    file, frames = on_gpu(path.read_bytes(), gpu), torch.from_numpy(videos.plain_decode(path))
    monkeypatch.setattr(type(file), "_lend_from_cpu", None)
    overlapping = list(torchframes.chunks(file, chunk_frames=32, overlap=2, device=gpu))
    assert torch.equal(overlapping[1].cpu(), frames[30:62])
    means = torchframes.chunked_tile_means(file, 1, device=torch.device(gpu))
    torch.testing.assert_close(means.flatten(), frames.float().mean((1, 2)))
    total = torchframes.chunked_accumulate_(torch.zeros(HEIGHT, WIDTH, device=gpu), file)
    assert torch.equal(total.cpu(), frames.float().sum(0))
    assert torch.equal(
        torchframes.FrameAccumulator("max", gpu).extend(file).max().cpu(), frames.amax(0)
    )
    assert torch.equal(
        torchframes.stack(file, "median", device=gpu).image, frames.median(0).values.float()
    )


@pytest.mark.cuda
def test_chunks_are_ready_for_another_stream(tmp_path):
    path, stream = write(tmp_path, "last.mp4", 400), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        sums = []
        for chunk in torchframes.chunks(on_gpu(path, "cuda"), chunk_frames=7):
            torch.cuda._sleep(10**6)
            sums.append(chunk.sum((1, 2)))
        np.testing.assert_array_equal(torch.cat(sums).cpu(), videos.plain_decode(path).sum((1, 2)))


def test_damage_is_skipped_only_on_the_cpu(tmp_path, gpu):
    path = write(tmp_path, "last.mp4")
    assert torchframes.open_frames(path, on_damage="skip").choose_decoder(gpu)[0] == "cpu"
    with pytest.raises(FileError, match=r'only the CPU .* on_damage="skip"'):
        torchframes.open_frames(path, on_damage="skip", decoder="gpu").read(gpu)


@pytest.mark.parametrize("damage", ["cut", "lost packets", "bad header", "zeros"])
def test_damage_raises_the_same_error(tmp_path, gpu, damage):
    path = write(
        tmp_path,
        "h264.ts" if damage == "lost packets" else "first.mp4",
        **videos.KINDS["first.mp4"],
    )
    position, size = videos.packet_places(path)[48]
    if damage == "bad header":
        videos.overwrite(path, position, b"\xff" * 12)
    elif damage == "zeros":
        videos.overwrite(path, position + size // 2, bytes(512))
    else:
        data = path.read_bytes()
        path.write_bytes(
            data[: position + 188] + (b"" if damage == "cut" else data[position + 2 * 188 :])
        )
        assert size > 3 * 188
    messages = []
    for decoder in "cpu", "gpu":
        with pytest.raises(FileError, match=r"damaged|truncated") as raised:
            open_frames(path, decoder=decoder).read(gpu)
        messages.append(str(raised.value))
    assert messages[0] == messages[1]


@pytest.fixture
def eager_gpu(gpu, monkeypatch):
    """Makes "auto" choose the GPU even for these small videos."""
    monkeypatch.setattr(gpu_decoding, "CORE_RATE", 1)
    return gpu


def test_the_cpu_goes_on_where_the_gpu_fails(tmp_path, eager_gpu, monkeypatch):
    def frames(self, stretch, stop, original=nvdec.GpuDecoder.frames):
        if 40 in stretch.numbers:
            raise nvdec.CannotDecodeError("it has run out of memory")
        return original(self, stretch, stop)

    monkeypatch.setattr(nvdec.GpuDecoder, "frames", frames)
    path = write(tmp_path, "last.mp4")
    assert open_frames(path).choose_decoder(eager_gpu)[0] == "gpu"
    np.testing.assert_array_equal(
        open_frames(path).read(eager_gpu).cpu(), videos.plain_decode(path)
    )
    with pytest.raises(FileError, match="the GPU cannot decode it: it has run out of memory"):
        on_gpu(path, eager_gpu).read(eager_gpu)


@pytest.mark.parametrize("change", [{"colorspace": "bt709"}, {"color_range": "pc"}])
@pytest.mark.parametrize("start", [0, 30])
def test_the_cpu_converts_what_follows_a_splice(tmp_path, eager_gpu, change, start):
    frames, tags = videos.colorful(24, HEIGHT, WIDTH, "yuv420p10le"), {"colorspace": "smpte170m"}
    parts = [
        videos.write(
            tmp_path / f"{n}.ts", frames, "libx265", videos.X265 | options, pts=range(n, n + 24)
        )
        for n, options in [(10, tags), (34, tags | change)]
    ]
    with av.open(str(parts[1])) as second:
        rest = [packet for packet in second.demux() if packet.size]
        path = videos.remux(parts[0], tmp_path / "spliced.ts", lambda first: first + rest)
    file, wanted = open_frames(path, start=start), on_cpu(path, start=start)
    assert file.preprocess(32).choose_decoder(eager_gpu)[0] == "gpu"
    ours, theirs = (f.preprocess(32).read(eager_gpu) for f in (file, wanted))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    assert torch.equal(on_gpu(path, eager_gpu).read(eager_gpu).cpu(), on_cpu(path).read())
    with pytest.raises(FileError, match="has another colour matrix or range"):
        on_gpu(path, eager_gpu, start=start).preprocess(32).read(eager_gpu)


def test_colours_that_only_the_container_states_are_no_splice(tmp_path, gpu):
    path, untagged = tmp_path / "tagged.mp4", write(tmp_path, "untagged.mp4", 24)
    with av.open(str(untagged)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        stream.codec_context.colorspace = stream.codec_context.color_primaries = 1
        stream.codec_context.color_trc = 1
        for packet in filter(lambda packet: packet.size, old.demux()):
            packet.stream = stream
            new.mux(packet)
    assert videos.reader_of(path).stated_tags[0] == 1
    ours, theirs = (f.preprocess(32).read(gpu) for f in (on_gpu(path, gpu), on_cpu(path)))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def test_a_crop_at_the_left_and_top_is_never_lost(tmp_path, eager_gpu):
    path = write(tmp_path, "cropped.mp4", 20, options={"x264-params": "crop-rect=6,4,2,2"})
    assert torch.equal(open_frames(path).read(eager_gpu).cpu(), on_cpu(path).read())
    assert open_frames(path).shape == (HEIGHT - 6, WIDTH - 8)


@pytest.mark.parametrize(
    ("name", "written", "opened", "reason"),
    [
        ("clip.avi", {"codec": "mpeg4"}, {}, "its codec is mpeg4"),
        ("bare.h264", {}, {}, "do not tell each frame's number"),
        ("clip.mp4", {}, {"color": "rgb"}, "only the CPU converts"),
    ],
)
def test_auto_falls_back_and_gpu_says_why(tmp_path, eager_gpu, name, written, opened, reason):
    path = write(tmp_path, name, 5, **written)
    file = open_frames(path, **opened)
    assert file.choose_decoder(eager_gpu)[0] == "cpu"
    assert torch.equal(file.read(eager_gpu).cpu(), torch.stack(list(file)))
    with pytest.raises(FileError, match=reason):
        open_frames(path, decoder="gpu", **opened).read(eager_gpu)


def test_short_videos_stay_on_the_cpu(tmp_path, gpu):
    assert open_frames(write(tmp_path, "last.mp4", 5)).choose_decoder(gpu) == (
        "cpu",
        "the CPU is faster for so few or such small frames",
    )


def test_info_shows_the_decoder(tmp_path, capsys):
    main(["info", str(write(tmp_path, "last.mp4", 5)), "--decoder", "cpu"])
    assert "cpu (it was asked for)" in capsys.readouterr().out


def test_bad_decoders(tmp_path, monkeypatch):
    path = write(tmp_path, "last.mp4", 2)
    with pytest.raises(ValueError, match="decoder must be"):
        open_frames(path, decoder="cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(FileError, match="no CUDA GPU"):
        open_frames(path, decoder="gpu")


def test_decoders_stay_a_bounded_way_ahead(tmp_path, gpu, monkeypatch):
    def counted(frame, original=nvdec._as_tensors):
        decoded.append(frame.pts)
        return original(frame)

    decoded, file = [], on_gpu(write(tmp_path, "last.mp4", 600), gpu)
    monkeypatch.setattr(nvdec, "_as_tensors", counted)
    with contextlib.closing(torchframes.chunks(file, chunk_frames=1, device=gpu)) as chunks:
        next(chunks)
        threading.Event().wait(1)
        assert 5 < len(decoded) <= 36 * len(reader_threads()) < 600


@pytest.mark.parametrize("how", ["Ctrl-C", "break"])
def test_all_threads_end(tmp_path, gpu, how):
    def interrupted(chunk):
        assert reader_threads()
        signal.raise_signal(signal.SIGINT)

    file = on_gpu(write(tmp_path, "last.mp4", 400), gpu).preprocess(8)
    if how == "break":
        for _ in torchframes.chunks(file, chunk_frames=4, device=gpu):
            break
    else:
        with pytest.raises(KeyboardInterrupt) as held:  # noqa: F841  # its traceback holds the source
            torchframes.map_chunks(interrupted, file, chunk_frames=4, device=gpu)
    assert not reader_threads()
