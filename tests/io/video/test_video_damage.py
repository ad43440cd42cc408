import struct

import av
import numpy as np
import pytest
import videos
from videos import overwrite, packet_places, read_all, reader_of, remux, scenes, write, write_kind

import torchframes
from torchframes.io.errors import FileError
from torchframes.io.video import track

CHECKED = [
    *("last.mp4", "first.mp4", "fragments.mp4", "hevc.mp4", "h264.mov", "h264.mkv", "sound.mkv"),
    *("vp8.webm", "sound.webm", "live.webm", "mjpeg.avi", "h264.avi", "plain.y4m"),
]


def assert_refused(path, match="damaged|truncated", **options):
    with pytest.raises(FileError, match=match) as caught:
        read_all(path, **options)
    assert str(caught.value).startswith(f"{path}: ")
    assert "\n" not in str(caught.value)


def frames_before_the_error(path):
    given = []
    with pytest.raises(FileError, match=r"damaged|truncated"):
        given.extend(frame.numpy().tobytes() for frame in torchframes.open_frames(path))
    return given


@pytest.mark.parametrize("name", [*CHECKED, "live.avi", "h264.ts", "h264.flv"])
def test_truncation(tmp_path, name, capfd):
    path = write_kind(tmp_path, name)
    data, places = path.read_bytes(), packet_places(path)
    whole = videos.plain_decode(path)
    cuts = [9, 101, len(data) // 3 | 1, places[30][0] + 9, places[-1][0] + 5, len(data) - 1]
    if name not in ("live.webm", "plain.y4m", "live.avi", "h264.ts", "h264.flv"):
        cuts += [sum(places[20]), sum(places[-2])]  # between frames, which only a length shows
    if name == "live.avi":
        cuts[-1] -= 1  # the last byte may be padding
    capfd.readouterr()
    for cut in cuts:
        path.write_bytes(data[:cut])
        given = frames_before_the_error(path)
        assert given == [frame.tobytes() for frame in whole[: len(given)]]
        if name not in ("last.mp4", "hevc.mp4", "h264.mov"):  # whose tables come last
            assert len(given) >= sum(sum(place) <= cut for place in places) - 5
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ["hevc.mp4", "h264.mkv", "sound.webm", "mjpeg.avi", "plain.y4m"])
def test_corrupt_bytes_among_the_frames_give_no_fewer(tmp_path, name, capfd):
    path = write_kind(tmp_path, name)
    data, random = path.read_bytes(), np.random.default_rng(1)
    places = packet_places(path)
    capfd.readouterr()
    for trial in range(24):
        length = (4, 40, 400)[trial % 3]
        path.write_bytes(data)
        garbage = random.bytes(length) if trial % 2 else bytes(length)
        overwrite(path, random.integers(places[0][0], sum(places[-1]) - length), garbage)
        try:
            count = len(read_all(path))
        except FileError:
            continue
        assert count == 60, trial
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("number", [0, 1, 30, 57, 58, 59])
@pytest.mark.parametrize("name", ["last.mp4", "hevc.mp4", "mpeg4.mp4", "mjpeg.avi", "h264.avi"])
def test_a_ruined_frame_is_reported_through_the_threads(tmp_path, name, number):
    path = write_kind(tmp_path, name)
    position, size = packet_places(path)[number]
    overwrite(path, position, b"\x55" * size)
    assert_refused(path)


@pytest.mark.parametrize("number", [1, 50, 59])
@pytest.mark.parametrize("name", ["last.mp4", "hevc.mp4"])
def test_a_ruined_frame_is_reported_on_one_thread(tmp_path, monkeypatch, name, number):
    monkeypatch.setattr(track, "_thread_count", lambda: 1)
    path = write_kind(tmp_path, name)
    position, size = packet_places(path)[number]
    overwrite(path, position, b"\x55" * size)
    assert_refused(path, start=number // 40 * 40)


def test_an_error_at_the_end_where_frames_cannot_be_counted(tmp_path):
    path = write(tmp_path / "a.mp4", scenes(60), options={"x264-params": "interlaced=1"})
    position, size = packet_places(path)[-1]
    overwrite(path, position, b"\x55" * size)
    assert_refused(path)


@pytest.mark.parametrize("ends", [{}, {"stop": 45}, {"start": 40}])
def test_a_frame_that_the_decoder_skips_is_missed_in_any_range(tmp_path, ends):
    path = write_kind(tmp_path, "last.mp4")
    overwrite(path, packet_places(path)[39][0] + 4, b"\x0c")  # marks the slice as filler
    assert_refused(path, **ends)


@pytest.mark.parametrize("numbers", [[3, 55], [2, 40], [40, 58], [2, 40, 58]])
def test_a_frame_that_the_decoder_skips_is_missed_in_any_stretch(tmp_path, numbers):
    path = write_kind(tmp_path, "last.mp4")
    overwrite(path, packet_places(path)[39 if 40 in numbers else 3][0] + 4, b"\x0c")
    with pytest.raises(FileError, match="damaged"):
        list(reader_of(path).read_at(numbers))


def test_concealed_damage_is_reported(tmp_path):
    def halve_one(packets):
        data = bytes(packets[5])
        packets[5].update(data[: len(data) // 2] + bytes(len(data) - len(data) // 2))
        return packets

    noise = np.random.default_rng(0).integers(0, 256, (20, 48, 64), "u1")
    assert_refused(remux(write(tmp_path / "a.mp4", noise), tmp_path / "b.mp4", halve_one))


@pytest.mark.parametrize("ends", [{}, {"stop": 40}, {"start": 50}])
@pytest.mark.parametrize(
    ("name", "offset", "garbage"),
    [
        ("vp8.webm", 0, b"\x85"),  # the track's number
        ("vp8.webm", -2, b"\0\0"),
        ("live.webm", -2, b"\0\0"),
        ("h264.mkv", -2, b"\0\0"),
        ("mjpeg.avi", -8, bytes(8)),
        ("plain.y4m", -6, b"frame"),
    ],
)
def test_a_frame_that_the_demuxer_skips_is_missed_in_any_range(
    tmp_path, name, offset, garbage, ends
):
    path = write_kind(tmp_path, name)
    overwrite(path, packet_places(path)[23][0] + offset, garbage)
    assert_refused(path, **ends)


def test_data_that_run_to_the_end_and_are_cut_between_frames(tmp_path):
    path = write_kind(tmp_path, "first.mp4")
    overwrite(path, path.read_bytes().index(b"mdat") - 4, bytes(4))
    assert len(read_all(path)) == 60
    path.write_bytes(path.read_bytes()[: packet_places(path)[48][0]])
    assert_refused(path)


def test_a_lost_first_frame(tmp_path):
    source = write_kind(tmp_path, "mpeg4.avi")
    assert_refused(remux(source, tmp_path / "a.avi", lambda packets: packets[1:]))


@pytest.mark.parametrize("on_damage", ["raise", "skip"])
@pytest.mark.parametrize("name", ["h264.avi", "reordered.avi"])
def test_an_avi_whose_first_chunk_cannot_be_found(tmp_path, name, on_damage):
    path = write_kind(tmp_path, name)
    overwrite(path, packet_places(path)[0][0] - 8, bytes(8))
    assert_refused(path, "first frame is missing", stop=3, on_damage=on_damage)


def joined(tmp_path, *parts):
    data = [write(tmp_path / "part.h264", part).read_bytes() for part in parts]
    (tmp_path / "a.h264").write_bytes(b"".join(data))
    return tmp_path / "a.h264"


def test_a_size_or_format_that_changes(tmp_path):
    path = joined(tmp_path, scenes(5), scenes(5, 32, 32))
    assert_refused(path, "change from 64x48 yuv420p to 32x32 yuv420p at frame 5")
    assert len(read_all(path, stop=5)) == 5
    path = joined(tmp_path, scenes(5), [videos.frame_of("yuv444p", 48, 64)])
    assert_refused(path, "to 64x48 yuv444p at frame 5", step=4)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.h264"])
def test_the_size_limit(tmp_path, name):
    path = write(tmp_path / name, scenes(2, 500, 700))
    assert len(read_all(path, max_frame_bytes=350_000)) == 2
    assert_refused(path, r"\(500, 700\) takes 350,000 bytes", max_frame_bytes=349_999)
    assert_refused(path, "past max_frame_bytes=1,000", max_frame_bytes=1000)
    assert_refused(path, "takes 1,050,000 bytes", max_frame_bytes=350_000, color="rgb")


def test_the_size_limit_holds_in_mid_stream(tmp_path):
    path = joined(tmp_path, scenes(40), np.zeros((2, 720, 1280), "u1"))
    assert_refused(path, "max_frame_bytes=10,000", max_frame_bytes=10_000)


def test_a_header_that_claims_a_huge_frame(tmp_path):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W16000 H16000 F25:1 C420\nFRAME\n" + bytes(99))
    assert_refused(tmp_path / "a.y4m")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:2.4,\nh264.ts\n#EXT-X-ENDLIST\n"),
        ("list.mp4", "ffconcat version 1.0\nfile h264.ts\n"),
        ("notes.txt", "Some notes on the recording.\n" * 200),
        ("notes.mp4", "Some notes on the recording.\n" * 200),
        ("notes.h264", "Some notes on the recording.\n" * 200),
    ],
    ids=lambda value: value[:10],
)
def test_text_and_playlists_are_not_videos(tmp_path, name, text):
    write_kind(tmp_path, "h264.ts", 5)
    (tmp_path / name).write_text(text)
    assert_refused(tmp_path / name, "damaged, or (not a video|empty)|format is not read")


def test_sound_alone(tmp_path):
    with av.open(str(tmp_path / "a.wav"), "w") as container:
        videos.add_silence(container, container.add_stream("pcm_s16le", 48000, layout="mono"), 0.1)
    assert_refused(tmp_path / "a.wav", "no video stream, only audio")


def test_an_unknown_codec(tmp_path):
    path = write_kind(tmp_path, "mjpeg.avi", 2)
    data = path.read_bytes()
    position, size = packet_places(path)[0]
    path.write_bytes(data.replace(b"MJPG", b"QQQQ"))
    overwrite(path, position, struct.pack("B", 7) * size)
    assert_refused(path, "no decoder")


def test_a_file_that_is_gone_by_the_time_it_is_read(tmp_path):
    reader = reader_of(write(tmp_path / "a.mp4", scenes(1)))
    reader.path.unlink()
    with pytest.raises(FileNotFoundError) as caught:
        next(reader.read(0, None, 1))
    assert caught.value.filename == reader.name
