"""The file handles, threads and memory that reading a video takes, and gives back."""

import gc
import os
import pickle
import threading
import time
import tracemalloc

import pytest
import torch
import videos
from processes import run_python
from videos import reader_of, scenes, write

import torchframes
from torchframes.io.video.decoding import Decoding


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_no_handle_is_held_and_it_pickles(tmp_path):
    path = videos.write_kind(tmp_path, "h264.mkv")

    def handles():
        return sum(os.path.realpath(e) == str(path) for e in os.scandir("/proc/self/fd"))

    gc.disable()
    try:
        frames = torchframes.open_frames(path)
        assert (len(frames), handles()) == (60, 0)
        for start in (0, 50):
            reading = iter(frames[start:])
            first = next(reading)
            assert handles() <= 1  # it may have read to the end already
            reading.close()
            assert handles() == 0
    finally:
        gc.enable()
    assert torch.equal(pickle.loads(pickle.dumps(frames))[50], first)


def test_a_thread_reads_a_bounded_way_ahead_and_ends_with_the_loop(tmp_path):
    path = write(tmp_path / "a.mp4", scenes(400, 16, 16), options=videos.B_FRAMES)

    def in_use():
        handles = sum(os.path.realpath(e) == str(path) for e in os.scandir("/proc/self/fd"))
        return handles, sum("feeder" in thread.name for thread in threading.enumerate())

    reading = iter(torchframes.open_frames(path))
    next(reading)
    time.sleep(0.2)
    assert in_use() == (1, 1)
    reading.close()
    assert in_use() == (0, 0)


def test_leaving_a_loop_does_not_wait_for_the_next_step(tmp_path, monkeypatch):
    path = write(tmp_path / "a.mp4", scenes(400, 16, 16), options={**videos.B_FRAMES, "g": "400"})
    frames, decoded, decode = torchframes.open_frames(path), [], Decoding.__iter__

    def slowly(decoding):
        for frame in decode(decoding):
            decoded.append(time.sleep(0.01))
            yield frame

    monkeypatch.setattr(Decoding, "__iter__", slowly)
    next(reading := iter(frames[::300]))
    while len(decoded) < 3:
        time.sleep(0.01)
    reading.close()
    assert len(decoded) < 300


def test_a_loop_that_goes_on_after_a_fork_is_refused(tmp_path):
    code = """
import os, signal, sys, torchframes
frames = torchframes.open_frames(sys.argv[1])
next(reading := iter(frames))
if os.fork() == 0:
    signal.alarm(60)
    try:
        list(reading)
    except ValueError as error:
        print(error, len(list(frames)), flush=True)
    os._exit(0)
os.wait()
"""
    output = run_python(code, write(tmp_path / "a.mp4", scenes(400, 16, 16)))
    assert "after a fork; start a new one" in output
    assert output.endswith(" 400\n")


@pytest.mark.slow
def test_a_loop_may_be_left_open_or_begun_as_python_exits(tmp_path):
    path = write(tmp_path / "a.mp4", scenes(400, 16, 16), options=videos.B_FRAMES)
    code = """
import atexit, sys, torchframes
frames = torchframes.open_frames(sys.argv[1])
next(left_open := iter(frames)), next(resumed := iter(frames))
atexit.register(lambda: print(sum(1 for _ in resumed), sum(1 for _ in frames)))
"""
    assert run_python(code, path).split() == ["399", "400"]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_memory_does_not_grow_with_length(tmp_path, name):
    def peak(count):
        path = write(tmp_path / name, scenes(count, 16, 16), options=videos.B_FRAMES)
        reader = reader_of(path)
        tracemalloc.start()
        try:
            assert sum(1 for _ in reader.read(0, None, 1)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1500) < peak(150) + 2**15
