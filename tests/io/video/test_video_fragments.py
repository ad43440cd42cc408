import re

import numpy as np
import pytest
import videos
from videos import overwrite, read_all, scenes, write

import torchframes
from torchframes.io.errors import FileError

COUNT = 36  # in three fragments
LAYOUTS = {
    "plain": "frag_keyframe+empty_moov+default_base_moof",
    "first in the header": "frag_keyframe+default_base_moof",
    "one index": "frag_keyframe+empty_moov+default_base_moof+global_sidx",
    "an index each": "frag_keyframe+dash+delay_moov",
    "a frame each": "frag_every_frame+empty_moov+default_base_moof",
    "a track each": "frag_keyframe+empty_moov+default_base_moof+separate_moof",
}


def fragmented(folder, layout="plain", **more):
    frames, muxer = scenes(COUNT, 16, 16), {"movflags": LAYOUTS[layout]}
    return write(folder / "a.mp4", frames, options=videos.B_FRAMES, muxer=muxer, **more)


def starts(path, kind):
    return [match.start() - 4 for match in re.finditer(kind, path.read_bytes())]


def assert_refused(path):
    with pytest.raises(FileError, match="truncated"):
        read_all(path)


def assert_whole(path):
    assert len(torchframes.open_frames(path)) == COUNT
    np.testing.assert_array_equal(read_all(path), videos.plain_decode(path))


@pytest.mark.parametrize("audio_seconds", [0, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_whole_files(tmp_path, layout, audio_seconds):
    path = fragmented(tmp_path, layout, audio_seconds=audio_seconds)
    assert_whole(path)
    np.testing.assert_array_equal(read_all(path, start=33, stop=35), read_all(path)[33:35])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cut_in_the_header_of_a_fragment(tmp_path, layout):
    path = fragmented(tmp_path, layout)
    data, last = path.read_bytes(), starts(path, b"moof")[-1]
    for cut in [8, 30]:
        path.write_bytes(data[: last + cut])
        assert_refused(path)


@pytest.mark.parametrize(
    "opening", [b"\0\0\0\x10stypmsdh\0\0\0\0", b"\0\0\0\x2csidx\0\0"], ids=["styp", "sidx"]
)
def test_a_cut_in_what_opens_a_segment(tmp_path, opening):
    path = fragmented(tmp_path)
    path.write_bytes(path.read_bytes()[: starts(path, b"moof")[-1]] + opening)
    assert_refused(path)


def test_a_pause_or_a_skipped_number_alone_is_no_loss(tmp_path):
    path = fragmented(tmp_path)
    data = path.read_bytes()
    overwrite(path, starts(path, b"mfhd")[-1] + 12, (9).to_bytes(4, "big"))
    assert_whole(path)
    path.write_bytes(data)
    overwrite(path, starts(path, b"tfdt")[-1] + 12, (2**20).to_bytes(8, "big"))
    assert_whole(path)


def test_a_frame_with_the_time_of_the_one_before_is_left_out_as_in_ffmpeg(tmp_path):
    path = fragmented(tmp_path, "a frame each")
    before, last = (start + 12 for start in starts(path, b"tfdt")[-2:])
    overwrite(path, last, path.read_bytes()[before : before + 8])
    expected = videos.plain_decode(path)
    assert len(torchframes.open_frames(path)) == len(expected) == COUNT - 1
    np.testing.assert_array_equal(read_all(path), expected)


@pytest.mark.parametrize("tail", [b"\n", bytes(16)])
def test_bytes_after_the_closing_box(tmp_path, tail):
    path = fragmented(tmp_path)
    path.write_bytes(path.read_bytes() + tail)
    assert_whole(path)
