"""What a cut or damaged video still gives."""

import av
import numpy as np
import pytest
import torch
import videos
from videos import overwrite, packet_places, plain_decode, read_all, scenes, write, write_kind

from torchframes import distributed, open_frames
from torchframes.io import FileError
from torchframes.io.video import track

pytestmark = pytest.mark.filterwarnings("ignore:.*left out")


def kept_numbers(path, whole):
    """Which of the whole file's frames are given. Any other frame fails it."""
    numbers = {frame.tobytes(): number for number, frame in enumerate(whole)}
    return [numbers[frame.tobytes()] for frame in read_all(path, on_damage="skip")]


@pytest.fixture(scope="module")
def broadcast(tmp_path_factory):
    """Seven of its transport packets are lost, in the group of the frames 24 to 35."""
    path = write_kind(tmp_path_factory.mktemp("skipping"), "h264.ts", 120)
    whole, times, data = plain_decode(path), open_frames(path).timestamps, path.read_bytes()
    at = packet_places(path)[30][0]
    path.write_bytes(data[:at] + data[at + 7 * 188 :])
    return path, whole, times


def test_lost_packets_cost_the_rest_of_their_group(broadcast):
    path, whole, times = broadcast
    with pytest.raises(FileError, match="data are missing"):
        read_all(path)
    kept = kept_numbers(path, whole)
    assert kept == sorted(kept)
    assert {*range(25), *range(36, 120)} <= set(kept) <= {*range(30), *range(36, 120)}
    frames = open_frames(path, on_damage="skip")
    with pytest.warns(UserWarning, match="left out the frames between"):
        assert len(frames) == len(kept)
    (told,) = frames.damage
    assert f"{times[kept[kept.index(36) - 1]]:.3f} s and {times[36]:.3f} s" in told


def test_all_ways_of_reading_agree(broadcast):
    path, whole, times = broadcast
    kept, frames = kept_numbers(path, whole), open_frames(path, on_damage="skip")
    assert torch.equal(frames.timestamps, times[kept])
    for pick in slice(20, 70, 3), slice(-40, None), [90, 3, 26, 26]:
        np.testing.assert_array_equal(frames[pick].read(), whole[kept][pick])
        assert torch.equal(frames[pick].timestamps, times[kept][pick])
    np.testing.assert_array_equal(distributed.shard(frames).read(), whole[kept])
    ready = frames.preprocess((8, 8)).read()
    assert len(ready) == len(kept)
    assert torch.equal(ready[:20], open_frames(path, stop=20).preprocess((8, 8)).read())
    assert torch.equal(ready[60:], frames[60:].preprocess((8, 8)).read())
    assert len(frames.damage) == 1


@pytest.mark.parametrize("number", [1, 12, 57])
@pytest.mark.parametrize("name", ["first.mp4", "open.mp4", "hevc.mp4", "h264.avi"])
def test_a_ruined_frame_and_those_that_depend_on_it(tmp_path, name, number):
    path = write_kind(tmp_path, name)
    whole, times = plain_decode(path), open_frames(path).timestamps
    position, size = packet_places(path)[number]
    overwrite(path, position, b"\x55" * size)
    kept = kept_numbers(path, whole)
    assert 45 <= len(kept) < 60
    frames = open_frames(path, on_damage="skip")
    assert torch.equal(frames.timestamps, times[kept])
    assert len(frames.damage) == 1


def test_a_ruined_first_frame(tmp_path):
    path = write_kind(tmp_path, "first.mp4")
    whole, (position, size) = plain_decode(path), packet_places(path)[0]
    overwrite(path, position, b"\x55" * size)
    assert kept_numbers(path, whole) == [*range(12, 60)]


@pytest.mark.parametrize(("name", "offset"), [("vp8.webm", -2), ("mpeg4.avi", -8)])
def test_what_the_demuxer_passes_over(tmp_path, name, offset):
    path = write_kind(tmp_path, name)
    whole, times = plain_decode(path), open_frames(path).timestamps
    overwrite(path, packet_places(path)[16][0] + offset, bytes(-offset))
    kept = kept_numbers(path, whole)
    assert kept[:16] == [*range(16)]
    assert kept[16] % 12 == 0
    assert kept[16:] == [*range(kept[16], 60)]
    assert torch.equal(open_frames(path, on_damage="skip").timestamps, times[kept])


@pytest.mark.parametrize("name", ["first.mp4", "fragments.mp4", "h264.mkv", "h264.avi", "h264.ts"])
def test_a_cut_file_is_read_up_to_the_cut(tmp_path, name):
    path = write_kind(tmp_path, name)
    whole, times = plain_decode(path), open_frames(path).timestamps
    path.write_bytes(path.read_bytes()[: packet_places(path)[42][0] + 9])
    first = open_frames(path, stop=10)
    np.testing.assert_array_equal(list(first), whole[:10])
    assert torch.equal(first.timestamps, times[:10])
    np.testing.assert_array_equal(open_frames(path)[[35, 2]].read(), whole[[35, 2]])
    with pytest.raises(FileError, match="truncated"):
        open_frames(path)[-1]
    frames = open_frames(path, on_damage="skip")
    assert 37 <= len(frames) <= 42
    np.testing.assert_array_equal(frames.read(), whole[: len(frames)])
    assert "and the end: truncated" in frames.damage[0]


@pytest.mark.parametrize("name", ["open.mp4", "sound.webm", "reordered.avi", "mpeg2.mpg"])
def test_a_whole_file_loses_nothing(tmp_path, name):
    path = write_kind(tmp_path, name)
    frames = open_frames(path, on_damage="skip")
    np.testing.assert_array_equal(frames.read(), plain_decode(path))
    assert torch.equal(frames.timestamps, open_frames(path).timestamps)
    assert frames.damage == ()


def test_no_frame_that_is_predicted_from_a_concealed_one_is_given(tmp_path):
    path = write(tmp_path / "a.mp4", scenes(36, 96, 128), options=videos.B_FRAMES)
    whole, (position, size) = plain_decode(path), packet_places(path)[13]
    overwrite(path, position + size // 3, np.random.default_rng(0).bytes(size // 2))
    with av.open(str(path)) as container:
        container.streams[0].codec_context.thread_count = 1
        assert [n for n, frame in enumerate(container.decode()) if frame.is_corrupt] == [16]
    assert kept_numbers(path, whole) == [*range(13), *range(24, 36)]
    np.testing.assert_array_equal(read_all(path, stop=13), whole[:13])
    with pytest.raises(FileError, match="damaged near frame 13"):
        read_all(path, stop=14)


def test_what_only_the_strict_decoder_refuses_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(track.Track, "has_open_groups", property(lambda _: False, lambda *_: None))
    path = write_kind(tmp_path, "open.mp4")
    np.testing.assert_array_equal(read_all(path, start=38), plain_decode(path)[38:])
