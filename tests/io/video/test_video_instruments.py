"""SER and Phantom files, and what a video says of itself."""

import struct

import numpy as np
import pytest
import videos
from videos import frame_of, read_all, scenes, write

from torchframes import open_frames
from torchframes.io import FileError

NEW_YEAR_2020 = 637134336000000000  # in tenths of a microsecond from the year 1


def planet(depth, count=4):
    """A smooth disc with noise."""
    y, x = np.mgrid[-1:1:24j, -1:1:32j]
    disc = np.exp(-2 * (x * x + y * y)) * 2 ** (depth - 1) / 8
    return (disc + np.random.default_rng(0).integers(0, 20, (count, 24, 32))).astype("u2")


def write_ser(path, frames, depth, color=0, flag=0, seconds=None):
    fields = struct.pack(
        "<7I", 0, color, flag, frames.shape[2], frames.shape[1], depth, len(frames)
    )
    notes = b"Ann".ljust(40) + b"ASI462".ljust(40, b"\0") + bytes(56)
    ticks = [] if seconds is None else [NEW_YEAR_2020 + round(time * 1e7) for time in seconds]
    trailer = np.array(ticks, "<u8").tobytes()
    path.write_bytes(b"LUCAM-RECORDER" + fields + notes + frames.tobytes() + trailer)
    return path


def test_a_ser_file_has_its_own_times(tmp_path):
    seconds = [0, 0.004, 0.011, 0.015]
    frames = open_frames(write_ser(tmp_path / "a.ser", planet(12), 12, seconds=seconds))
    assert frames.rate == pytest.approx(200)
    assert frames.timestamps.tolist() == [frame.time for frame in frames._read()] == seconds
    told = {"observer": "Ann", "instrument": "ASI462", "creation_time": "2020-01-01T00:00:00Z"}
    assert (frames.header, frames.bit_depth, frames.bayer) == (told, 12, None)


def test_no_rate_is_made_up(tmp_path):
    untimed = {"x265-params": "log-level=none:pools=none:vui-timing-info=0"}
    for path in (
        write_ser(tmp_path / "a.ser", planet(12), 12),
        write(tmp_path / "a.mjpeg", scenes(4), "mjpeg"),
        write(tmp_path / "a.hevc", scenes(4), "libx265", untimed),
    ):
        frames = open_frames(path)
        assert (frames.rate, frames.timestamps, len(frames)) == (None, None, 4)
        assert [frame.time for frame in frames._read()] == [None] * 4
        assert "duration" not in frames.details


@pytest.mark.parametrize("flag", [0, 1])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("depth", "shift"), [(12, 0), (12, 4), (16, 0)])
def test_the_byte_order_of_ser_whatever_its_flag(tmp_path, depth, shift, order, flag):
    values = planet(depth) * 2 << shift
    path = write_ser(tmp_path / "a.ser", values.astype(f"{order}u2"), depth, flag=flag)
    np.testing.assert_array_equal(read_all(path), values)
    assert open_frames(path).bit_depth == depth + shift


@pytest.mark.parametrize(("color", "bayer"), [(8, "rggb"), (9, "grbg"), (10, "gbrg"), (11, "bggr")])
def test_a_ser_mosaic(tmp_path, color, bayer):
    levels = np.reshape([{"r": 3000, "g": 2000, "b": 1000}[c] for c in bayer], (2, 2))
    mosaic = np.tile(levels.astype("<u2"), (2, 4, 4))
    path = write_ser(tmp_path / "a.ser", mosaic, 12, color, flag=1)
    np.testing.assert_array_equal(read_all(path), mosaic)
    assert (open_frames(path).bayer, open_frames(path, color="rgb").bayer) == (bayer, None)
    np.testing.assert_allclose(read_all(path, color="rgb")[0, :, 4, 4], [3000, 2000, 1000], atol=2)


@pytest.mark.parametrize("more", [0, 100])
def test_a_cut_ser_file(tmp_path, more):
    path = write_ser(tmp_path / "a.ser", values := planet(12), 12, seconds=range(4))
    path.write_bytes(path.read_bytes()[: 178 + values[:3].nbytes + more])
    np.testing.assert_array_equal(read_all(path, stop=3), values[:3])
    with pytest.raises(FileError, match="truncated"):
        read_all(path)


def write_cine(path, frames, depth, compression=0):
    count, height, width = frames.shape
    setup = bytearray(8000)
    struct.pack_into("<2sH", setup, 140, b"ST", len(setup))
    struct.pack_into("<I", setup, 768, 1000)  # frames a second
    struct.pack_into("<I", setup, 896, depth)
    table = 84 + len(setup)
    head = struct.pack("<2s3H3i4I8x", b"CI", 44, 0, 1, 0, count, 0, count, 44, 84, table)
    bitmap = struct.pack("<3I2H2I16x", 40, width, height, 1, 16, compression, frames[0].nbytes)
    images = [struct.pack("<2I", 8, frame.nbytes) + frame[::-1].tobytes() for frame in frames]
    places = table + 8 * count + len(images[0]) * np.arange(count, dtype="<u8")
    path.write_bytes(head + bitmap + setup + places.tobytes() + b"".join(images))
    return path


@pytest.mark.parametrize("depth", [10, 12, 16])
def test_a_cine_file_keeps_its_values(tmp_path, depth):
    frames = open_frames(write_cine(tmp_path / "a.cine", planet(depth), depth))
    np.testing.assert_array_equal(frames.read(), planet(depth))
    assert (frames.bit_depth, frames.rate) == (depth, 1000)


def test_a_packed_cine_file_is_refused(tmp_path):
    with pytest.raises(FileError, match="save it unpacked"):
        open_frames(write_cine(tmp_path / "a.cine", planet(10), 10, compression=256))


def test_the_tags_of_the_container_and_the_stream(tmp_path):
    def tag(stream):
        stream.container.metadata["title"], stream.metadata["language"] = "Run 7", "fra"

    frames = open_frames(write(tmp_path / "a.mp4", scenes(1), prepare=tag))
    assert (frames.header["title"], frames.header["language"]) == ("Run 7", "fra")
    assert (frames.bit_depth, frames.bayer) == (8, None)


def test_each_frame_of_a_splice_has_its_own_matrix(tmp_path):
    planes = [np.full((n, n), value, "u1") for n, value in [(16, 120), (8, 90), (8, 170)]]
    yuv = [frame_of("yuv420p", 16, 16, *planes)] * 2
    parts = [
        write(tmp_path / f"{matrix}.h264", yuv, options={"colorspace": matrix, "qp": "1"})
        for matrix in ("smpte170m", "bt709")
    ]
    (path := tmp_path / "a.h264").write_bytes(b"".join(part.read_bytes() for part in parts))
    apart = np.concatenate([read_all(part, color="rgb") for part in parts])
    assert np.abs(apart[0].astype(int) - apart[2]).max() > 6
    np.testing.assert_array_equal(read_all(path, color="rgb"), apart)
    ready = open_frames(path).preprocess((16, 16)).read()
    np.testing.assert_allclose(ready * 255, apart, atol=3)


def test_ycgco_is_not_taken_for_another_matrix(tmp_path):
    path = write(tmp_path / "a.mkv", scenes(2), options={"colorspace": "ycgco"})
    np.testing.assert_array_equal(read_all(path), videos.plain_decode(path))
    with pytest.raises(FileError, match="YCgCo"):
        open_frames(path, color="rgb")
    with pytest.raises(FileError, match="YCgCo"):
        open_frames(path).preprocess((8, 8)).read()


@pytest.mark.parametrize("bits", [10, 12])
def test_deep_white_is_the_highest_value(tmp_path, bits):
    luma = np.repeat(np.array([[16, 235]], "<u2") << bits - 8, 8, 1).repeat(4, 0)
    grey = np.full_like(luma, 1 << bits - 1)
    path = write(
        tmp_path / "a.mkv", [frame_of(f"yuv444p{bits}le", 4, 16, luma, grey, grey)], "ffv1"
    )
    assert read_all(path, color="rgb")[0, :, 0, ::15].tolist() == [[0, 2**bits - 1]] * 3
