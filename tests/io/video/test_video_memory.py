"""A video that is given as bytes or as a file object."""

import io
import os
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from videos import KINDS, packet_places, plain_decode, read_all, scenes, write, write_kind

from torchframes import open_frames
from torchframes.io import FileError


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_kind(tmp_path_factory.mktemp("memory"), "last.mp4")


@pytest.mark.parametrize("name", KINDS)
def test_bytes_are_read_as_the_file_is(tmp_path, name):
    path = write_kind(tmp_path, name)
    on_disk, expected = open_frames(path), plain_decode(path)
    frames = open_frames(path.read_bytes(), format="video" if name == "bare.mjpeg" else None)
    assert (len(frames), frames.rate, frames.name) == (60, on_disk.rate, "the data")
    assert frames.estimated_length == on_disk.estimated_length
    torch.testing.assert_close(frames.timestamps, on_disk.timestamps, rtol=0, atol=0)
    path.unlink()
    np.testing.assert_array_equal(list(frames), expected)
    np.testing.assert_array_equal(list(frames[40::7]), expected[40::7])


def tar_of(path, mode="r"):
    with tarfile.open(fileobj=(stored := io.BytesIO()), mode="w") as archive:
        archive.add(path, "a.mp4")
    archive = tarfile.open(fileobj=io.BytesIO(stored.getvalue()), mode=mode)  # noqa: SIM115
    return archive.extractfile(archive.next())


def zip_of(path):
    with zipfile.ZipFile(stored := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(path, "a.mp4")
    return zipfile.ZipFile(stored).open("a.mp4")


@pytest.mark.parametrize(
    "opened", [lambda p: io.BytesIO(p.read_bytes()), lambda p: p.open("rb"), tar_of, zip_of]
)
def test_file_objects(path, opened):
    with opened(path) as file:
        file.seek(5)
        frames = open_frames(file)
        assert file.tell() == 5
    expected = plain_decode(path)
    pairs = list(zip(frames, pickle.loads(pickle.dumps(frames))[30:], strict=False))
    np.testing.assert_array_equal(pairs, np.stack([expected[:30], expected[30:]], 1))
    np.testing.assert_array_equal(list(zip(frames, frames, strict=True))[59], expected[[59, 59]])


@pytest.mark.parametrize("view", [lambda data: data, memoryview])
def test_a_buffer_may_be_reused(path, view):
    data = bytearray(path.read_bytes())
    frames = open_frames(view(data))
    data[:] = bytes(len(data))
    np.testing.assert_array_equal(list(frames), plain_decode(path))


def test_data_with_no_nul_and_a_path_with_a_line_break(tmp_path):
    path = write(tmp_path / "a\n.y4m", luma := scenes(2, 16, 16), "rawvideo")
    assert b"\0" not in path.read_bytes()
    np.testing.assert_array_equal(read_all(path.read_bytes()), luma)
    np.testing.assert_array_equal(read_all(os.fsencode(path)), luma)
    with pytest.raises(FileNotFoundError):
        open_frames(os.fsencode(tmp_path / "missing.mp4"))


@pytest.mark.parametrize(
    "name",
    ["last.mp4", "fragments.mp4", "h264.mkv", "live.webm", "h264.avi", "plain.y4m", "h264.ts"],
)
def test_truncated_data_give_the_error_of_the_file(tmp_path, name, capfd):
    def cause(source):
        with pytest.raises(FileError) as caught:
            read_all(source)
        return caught.value.args[1]

    path = write_kind(tmp_path, name, 20)
    data = path.read_bytes()
    for cut in 101, packet_places(path)[10][0] + 9, len(data) - 1:
        path.write_bytes(data[:cut])
        assert cause(data[:cut]) == cause(path)


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile last.mp4\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:2,\nlast.mp4\n",
    ],
)
def test_a_playlist_opens_nothing(path, monkeypatch, text):
    monkeypatch.chdir(path.parent)
    with pytest.raises(FileError, match="the data: damaged, or not a video"):
        open_frames(text.encode())


@pytest.mark.parametrize("wrap", [bytes, io.BytesIO])
@pytest.mark.parametrize(
    ("kind", "format"), [("PNG", "image"), ("JPEG", "image"), ("GIF", "image"), ("TIFF", "tiff")]
)
def test_other_formats_are_refused(kind, format, wrap):
    Image.fromarray(scenes(1)[0]).save(stored := io.BytesIO(), kind)
    with pytest.raises(FileError, match=f"only video .* its format is {format}; pass a path"):
        open_frames(wrap(stored.getvalue()))


def test_what_is_not_a_whole_video_in_memory(path):
    assert open_frames(io.BytesIO(bytes(48)), shape=(6, 8)).is_pipe
    with pytest.raises(FileError, match=r"raw; wrap it in io\.BytesIO"):
        open_frames(bytes(48), shape=(6, 8))
    with pytest.raises(FileError, match="empty"):
        open_frames(io.BytesIO())
    with pytest.raises(FileError, match=r"cannot seek.* for a video its bytes"):
        open_frames(tar_of(path, "r|"))
