"""A video's frames, their count and their times, read whole, in slices and by number."""

import shutil
import struct
import sys
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
import torch
import videos
from videos import KINDS, overwrite, plain_decode, read_all, reader_of, remux, scenes, write

import torchframes
from torchframes.io.errors import FileError
from torchframes.io.video import track
from torchframes.io.video.decoding import Decoding
from torchframes.io.video.packets import Packets
from torchframes.io.video.reader import VideoReader

SLICES = [(0, 1, 1), (3, 9, 2), (33, None, 1), (36, 37, 1), (47, 55, 3), (58, 99, 1), (99, None, 1)]
PICKS = [
    [],
    [0, 59],
    [1, 11, 12, 35, 36, 58, 99],
    [13, 14, 15, 16, 38, 39, 40, 41],
    range(2, 99, 25),
]


def assert_consistent(path, expected=None):
    """Counts, times and slices all agree with a plain decode."""
    expected = plain_decode(path) if expected is None else expected
    reader = reader_of(path)
    times = [frame.time for frame in reader.read(0, None, 1)]
    assert (reader.count, reader.find_count(), reader.find_times()) == (None, len(expected), times)
    for ends in [(0, None, 1), (5, 5, 1), *SLICES]:
        frames = [(frame.pixels.tobytes(), frame.time) for frame in reader.read(*ends)]
        wanted = [frame.tobytes() for frame in expected[slice(*ends)]]
        assert frames == list(zip(wanted, times[slice(*ends)], strict=True)), ends
    for numbers in PICKS:
        frames = [(frame.pixels.tobytes(), frame.time) for frame in reader.read_at(numbers)]
        assert frames == [(expected[n].tobytes(), times[n]) for n in numbers if n < len(times)]
    return times


@pytest.fixture
def passes(monkeypatch):
    """The number of the frame that each pass of the decoder starts at."""
    starts, decode = [], VideoReader._stretch

    def noting(self, stream, wanted, start, **named):
        starts.append(start[0] if start else 0)
        return decode(self, stream, wanted, start, **named)

    monkeypatch.setattr(VideoReader, "_stretch", noting)
    return starts


@pytest.mark.parametrize("name", [name for name in KINDS if name != "bare.mjpeg"])
def test_whole_files(tmp_path, name, capfd):
    path = videos.write_kind(tmp_path, name)
    capfd.readouterr()
    times = assert_consistent(path)
    np.testing.assert_allclose(np.diff(times), [0.04] * 59, atol=1e-6)
    assert reader_of(path).rate == 25
    assert (reader_of(path).count_hint or 0) <= 101
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "name", ["last.mp4", "open.mp4", "hevc.mp4", "sound.mkv", "vp9.webm", "mjpeg.avi", "plain.y4m"]
)
def test_a_far_start_seeks_and_a_count_does_not_decode(tmp_path, name, passes):
    frames = torchframes.open_frames(videos.write_kind(tmp_path, name))
    assert len(frames) == len(frames.timestamps) == 60
    assert len(list(frames[50:])) == 10
    assert passes in ([48], [50])


@pytest.fixture
def fed(monkeypatch):
    """The time of each packet that is taken for decoding, and each container that it came from."""
    times, containers, decode = [], set(), Decoding.__iter__

    class Noting(Packets):
        def __iter__(self):
            for packet in super().__iter__():
                times.append(packet.pts)
                containers.add(self.stream.container)
                yield packet

    def noting(decoding):
        decoding.packets.__class__ = Noting
        return decode(decoding)

    monkeypatch.setattr(Decoding, "__iter__", noting)
    monkeypatch.setattr(track, "_thread_count", lambda: 3)
    return times, containers


@pytest.mark.parametrize("name", ["last.mp4", "open.mp4", "hevc.mp4", "sound.mkv", "vp9.webm"])
def test_each_stretch_is_decoded_once_from_one_container(tmp_path, name, passes, fed):
    path = videos.write_kind(tmp_path, name, 150)
    reader, expected, (times, containers) = reader_of(path), plain_decode(path), fed
    assert reader.find_count() == 150  # as `file[indices]` does
    times.clear(), containers.clear()
    numbers = [1, 3, 50, 52, 59, 61, 122, 123]  # the decoder has begun 60 when 59 comes out
    np.testing.assert_array_equal([f.pixels for f in reader.read_at(numbers)], expected[numbers])
    assert (passes, len(containers)) == ([0, 48, 120], 1)
    assert len(times) == len(set(times)) <= (4 + 14 + 4) + 3 * 7  # threads and reordering run ahead


class Clips(torch.utils.data.Dataset):
    def __init__(self, data):
        self.frames = torchframes.open_frames(data)

    def __getitem__(self, start):
        return track._thread_count(), torch.stack(list(self.frames[start : start + 9]))


def test_a_data_loader_worker_decodes_on_one_thread(tmp_path):
    path = videos.write_kind(tmp_path, "last.mp4")
    loader = torch.utils.data.DataLoader(
        Clips(path.read_bytes()), None, sampler=[40], num_workers=1
    )
    ((threads, clip),) = loader
    assert threads == 1 < track._thread_count()
    np.testing.assert_array_equal(clip, plain_decode(path)[40:49])


def test_frames_as_pyav_gives_them(tmp_path):
    path = videos.write_kind(tmp_path, "last.mp4")
    with av.open(str(path)) as container:
        plain = [(frame.to_ndarray().tobytes(), frame.time) for frame in container.decode()]
    reader = reader_of(path)
    decoded = reader.decoded(range(40, sys.maxsize, 3))
    assert [(frame.to_ndarray().tobytes(), time) for frame, time in decoded] == plain[40::3]
    converted = reader.read_at([2, 50], lambda frame: frame.to_ndarray().tobytes())
    assert list(converted) == [plain[2], plain[50]]


def test_false_keyframes_fall_back_to_the_start(tmp_path, passes):
    options = {"x264-params": "intra-refresh=1:bframes=0:ref=1"}
    path = write(tmp_path / "a.mkv", scenes(60), options=options)
    np.testing.assert_array_equal(read_all(path, start=50), plain_decode(path)[50:])
    assert passes[-1] == 0 < passes[0]
    picked = [frame.pixels for frame in reader_of(path).read_at([1, 40, 58])]
    np.testing.assert_array_equal(picked, plain_decode(path)[[1, 40, 58]])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_variable_rate(tmp_path, name):
    pts = np.cumsum(np.random.default_rng(0).choice([1, 1, 2, 7], 60))
    pts -= pts[0]
    path = write(tmp_path / name, scenes(60), options={"bf": "0"}, pts=pts.tolist())
    np.testing.assert_allclose(assert_consistent(path), pts / 25)


@pytest.mark.parametrize(
    "edits", [[(-1, 10), (0, 60)], [(-1, 5), (7, 45)], [(2, 20), (30, 25)], [(30, 25), (0, 40)]]
)
def test_edit_lists(tmp_path, edits):
    luma = scenes(60)
    path = write(tmp_path / "a.mp4", luma, options={"qp": "0"}, pts=range(10, 70))
    data = path.read_bytes()
    scale = struct.unpack_from(">I", data, data.index(b"mvhd") + 16)[0] // 25
    rows = [struct.pack(">Iii", n * scale, max(-1, first * 512), 65536) for first, n in edits]
    overwrite(path, data.index(b"elst") + 12, b"".join(rows))
    overwrite(path, data.index(b"tkhd") + 24, struct.pack(">I", scale * sum(n for _, n in edits)))
    assert_consistent(path, np.concatenate([luma[i : i + n] for i, n in edits if i >= 0]))


@pytest.mark.parametrize("muxer", [{}, {"movflags": "negative_cts_offsets"}])
@pytest.mark.parametrize("skipped", [1, 7, 30, 55])
def test_a_start_trimmed_without_coding_again(tmp_path, skipped, muxer):
    pts = range(-skipped, 60 - skipped)
    path = write(tmp_path / "a.mp4", scenes(60), options=videos.B_FRAMES, pts=pts, muxer=muxer)
    assert len(assert_consistent(path)) < 60


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts"])
@pytest.mark.parametrize("source", ["h264.m2ts", "hevc.mp4"])
def test_a_start_at_an_open_group(tmp_path, source, name):
    def from_second_keyframe(packets):
        return packets[[n for n, packet in enumerate(packets) if packet.is_keyframe][1] :]

    source = videos.write_kind(tmp_path, source)
    path = remux(source, tmp_path / name, from_second_keyframe)
    assert_consistent(path, plain_decode(source)[12:])


def test_a_broadcast_joined_late(tmp_path):
    source = videos.write_kind(tmp_path, "h264.ts")
    path = remux(source, tmp_path / "late.ts", lambda packets: packets[5:])
    assert_consistent(path, plain_decode(source)[12:])


def test_a_clock_that_starts_again(tmp_path):
    # 16 one-packet frames bring MPEG-TS's continuity counter round to where it began.
    part = write(tmp_path / "part.ts", np.full((16, 16, 16), 50, "u1"), "mpeg2video").read_bytes()
    (tmp_path / "a.ts").write_bytes(part * 3)
    times = assert_consistent(tmp_path / "a.ts")
    assert times == times[:16] * 3


def test_hidden_frames_are_not_counted(tmp_path):
    def hide_the_last(packets):
        data = bytearray(packets[-1])
        data[0] &= ~0x10
        packets[-1].update(bytes(data))
        return packets

    source = write(tmp_path / "source.webm", scenes(13), "libvpx", videos.FAST_VPX)
    path = remux(source, tmp_path / "a.webm", hide_the_last)
    assert_consistent(path, plain_decode(source)[:12])


def test_frames_that_were_never_coded_are_not_counted(tmp_path):
    def leave_uncoded(packets):
        # An MPEG-4 P-frame's start code, type and time, and then vop_coded = 0.
        uncoded = av.Packet(b"\0\0\1\xb6\x55\xcf")
        uncoded.pts = uncoded.dts = packets[11].dts
        uncoded.time_base = packets[11].time_base
        return [*packets[:11], uncoded, *packets[12:]]

    source = videos.write_kind(tmp_path, "mpeg4.avi")
    path = remux(source, tmp_path / "a.avi", leave_uncoded)
    assert_consistent(path, np.delete(plain_decode(source), 11, 0))


def test_interlaced_video_is_counted_by_decoding(tmp_path, passes):
    path = write(tmp_path / "a.mp4", scenes(60), options={"x264-params": "interlaced=1"})
    assert (reader_of(path).find_count(), passes) == (60, [0])
    assert_consistent(path)


def test_av1(tmp_path):
    if "libsvtav1" not in av.codecs_available:
        pytest.skip("needs an AV1 encoder")
    assert_consistent(write(tmp_path / "a.mkv", scenes(60, 64), "libsvtav1", {"preset": "12"}))


def test_what_a_camera_appends_is_passed_over(tmp_path):
    path = videos.write_kind(tmp_path, "first.mp4")
    path.write_bytes(path.read_bytes() + b"maker's own notes")
    assert len(read_all(path)) == 60


def test_a_wrong_count_in_the_header_is_only_a_hint(tmp_path):
    path = videos.write_kind(tmp_path, "mjpeg.avi")
    overwrite(path, path.read_bytes().index(b"strh") + 40, struct.pack("<I", 75))
    assert (reader_of(path).count_hint, len(assert_consistent(path))) == (75, 60)


def write_with_cover(path, videos_sizes):
    with av.open(str(path), "w") as container:
        sizes = [("mjpeg", 16), *(("mpeg4", size) for size in videos_sizes)]
        streams = [container.add_stream(codec, 25, width=n, height=n) for codec, n in sizes]
        streams[0].codec_context.pix_fmt = "yuvj420p"
        streams[0].disposition = av.stream.Disposition.attached_pic.value
        sound = container.add_stream("aac", 48000, layout="mono")
        videos.add_silence(container, sound, 0.1)
        for stream in streams:
            encoder = stream.codec_context
            frame = videos.frame_of(encoder.pix_fmt, encoder.height, encoder.width)
            frame.pts, frame.time_base = 0, Fraction(1, 25)
            container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def test_streams_are_counted_without_cover_art(tmp_path):
    path = write_with_cover(tmp_path / "a.mp4", [32, 48])
    assert read_all(path).shape == (1, 32, 32)
    assert read_all(path, stream=1).shape == (1, 48, 48)
    assert reader_of(path).details["other video streams"] == "1 (mpeg4 48x48)"
    with pytest.raises(FileError, match=r"stream is 2.* 0 \(mpeg4 32x32\), 1 \(mpeg4 48x48\)$"):
        reader_of(path, stream=2)
    with pytest.raises(FileError, match="no video stream, only audio"):
        reader_of(write_with_cover(tmp_path / "b.mp4", []))


@pytest.mark.parametrize("options", [{"stream": -1}, {"stream": "a"}, {"color": "bgr"}])
def test_bad_options(tmp_path, options):
    with pytest.raises(FileError, match=rf"a\.mp4: {next(iter(options))} must be"):
        torchframes.open_frames(write(tmp_path / "a.mp4", scenes(1)), **options)


@pytest.mark.parametrize(
    "name", ["http:x.mp4", "a:b.mp4", "frame%d.mp4", "concat:a|b.mp4", "é 影 1.MP4", "-", "none"]
)
def test_any_name_is_a_file(tmp_path, monkeypatch, name):
    luma = scenes(2)
    shutil.move(write(tmp_path / "a.mp4", luma, options={"qp": "0"}), tmp_path / name)
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(read_all(name.encode()), luma)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    path = write(tmp_path / "a.mp4", scenes(1))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match="pip install av"):
        torchframes.open_frames(path)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_passes_with_no_probe_reorder_as_far_as_it_found(tmp_path, name):
    path = write(tmp_path / name, scenes(30), options=videos.B_FRAMES)
    with av.open(str(path)) as probed, reader_of(path).track.open() as stream:
        assert stream.codec_context.format is None
        assert (
            stream.codec_context.reorder_depth == probed.streams[0].codec_context.reorder_depth > 0
        )


def test_the_pancake_is_counted_and_not_taken_from_its_header(shared_data):
    frames = torchframes.open_frames(shared_data("flipping_a_pancake.mkv"))
    assert len(frames) == sum(1 for _ in frames) == 310
    assert frames[100].double().mean().item() == pytest.approx(126.26026, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "shape", "format"),
    [
        ("flipping_a_pancake.mkv", (310, 240, 426), "yuv420p"),
        ("h265_10bits.mp4", (30, 200, 200), "yuv420p10le"),
        ("nasa_13013.mp4", (325, 180, 320), "yuv420p"),
        ("video_90.mov", (3, 568, 320), "yuv420p"),
    ],
)
def test_samples_look_as_in_opencv(shared_data, name, shape, format):
    path = shared_data(name)
    frames, luma = torchframes.open_frames(path), read_all(path)
    assert (luma.shape, len(frames), frames.pixel_format) == (shape, shape[0], format)
    assert frames.color_range == "limited"
    np.testing.assert_array_equal(read_all(path, start=-3, step=2), luma[-3::2])
    shown = cv2.VideoCapture(str(path)).read()[1][..., ::-1].transpose(2, 0, 1)
    rgb = read_all(path, color="rgb", stop=1)[0]
    assert np.abs(rgb / (4 if "10" in format else 1) - shown).mean() < 4
    assert np.corrcoef(luma[0].ravel(), shown[1].ravel())[0, 1] > 0.8


def test_the_second_stream_of_a_sample(shared_data):
    path = shared_data("nasa_13013.mp4")
    np.testing.assert_array_equal(read_all(path, stream=1, start=380), plain_decode(path, 1)[380:])
