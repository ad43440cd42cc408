"""Large copies, which threads share, and the memory that they pass through."""

from concurrent.futures import ThreadPoolExecutor

import late_devices
import numpy as np
import pytest
import torch
from oracle import random_frames
from processes import run_python

import torchframes
from torchframes import map_chunks
from torchframes.streaming import copiers, device_transfer
from torchframes.streaming.memory import pool


@pytest.fixture(autouse=True)
def several_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)


@pytest.mark.parametrize("nbytes", [0, 1, 2**16 + 1, 2**19, 3 * 2**20 + 5])
def test_a_copy_moves_its_bytes_and_no_others(nbytes):
    source, target = random_frames((nbytes + 9,)), torch.zeros(nbytes + 9, dtype=torch.uint8)
    copy = copiers.HostCopy()
    copy.start(target, 3, source, 5, nbytes)
    copy.wait()
    np.testing.assert_array_equal(target, np.pad(source.numpy()[5 : 5 + nbytes], (3, 6)))


@pytest.mark.parametrize("others", [0, copiers.MOST_SHARED])
@pytest.mark.parametrize("nbytes", [0, 5, copiers.QUICK_BYTES + 5, copiers.PARALLEL_BYTES + 5])
def test_a_whole_copy_alone_and_beside_other_callers(nbytes, others, monkeypatch):
    monkeypatch.setattr(copiers, "_callers", set(range(others)))
    source, target = random_frames((nbytes + 9,)), torch.zeros(nbytes + 9, dtype=torch.uint8)
    copiers.copy_whole(target, source, nbytes)
    np.testing.assert_array_equal(target, np.pad(source.numpy()[:nbytes], (0, 9)))
    assert len(copiers._callers) == others


def test_many_callers_and_dropped_copies():
    def work(tag):
        target = torch.zeros(2**20 + tag, dtype=torch.uint8)
        for value in range(tag, tag + 40):
            copiers.HostCopy().start(target, 0, torch.full_like(target, value), 0, len(target))
            if (target.numpy() != value).any():
                return False
        return True

    assert all(ThreadPoolExecutor(8).map(work, range(8)))


def test_a_forked_child_gets_threads_of_its_own():
    code = """
import os, threading, torch
from torchframes.streaming.copiers import HostCopy
torch.get_num_threads = lambda: 2
source, target = torch.frombuffer(bytearray(b"ab" * 2**24), dtype=torch.uint8).chunk(2)
parents = HostCopy()
parents.start(target, 0, source, 0, 2**24)
if os.fork():
    print(os.waitstatus_to_exitcode(os.wait()[1]))
else:
    del parents
    copy = HostCopy()
    copy.start(target, 0, source, 1, 2**23)
    copy.wait()
    assert threading.active_count() > 1
    assert target[2**23 - 2].item() == ord("b")
"""
    assert run_python(code) == "0\n"


@pytest.mark.parametrize("kind", ["dense", "cropped", "list", "small frames"])
def test_large_frames_go_up_and_come_back(late, kind, monkeypatch):
    monkeypatch.setattr(pool, "LARGEST_BUFFER", 2**21)
    frames = random_frames((9, 999, 1001), torch.int16)
    frames = {"cropped": frames[:, 1:, 1:], "small frames": frames[:, :400]}.get(kind, frames)
    source = frames if kind in ("dense", "cropped") else list(frames)
    assert torch.equal(map_chunks(torch.neg, source, chunk_frames=5, device=late), -frames)


def test_a_pinned_out_is_right_although_results_are_freed_early(late):
    source = late_devices.pinned_copy(late_devices.tagged(90)).to(late)
    out = torchframes.pinned_empty(source.shape, source.dtype)
    map_chunks(torch.neg, source, chunk_frames=3, device=late, out=out)
    assert torch.equal(out.clone(), -late_devices.tagged(90))


def test_autograd_notices_that_out_has_changed(late):
    out = torch.ones(4)
    product = (torch.ones(4, requires_grad=True) * out).sum()
    map_chunks(torch.neg, torch.ones(4), device=late, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        product.backward()


def test_an_accumulator_takes_a_pinned_frame_before_it_changes(late):
    frame, accumulator = (
        late_devices.pinned_copy(late_devices.tagged(1)[0]),
        torchframes.FrameAccumulator(device=late),
    )
    for value in range(20):
        accumulator.add(frame.fill_(value))
    assert accumulator.sum().cpu().unique().item() == 190


def test_chunks_halve_when_they_and_their_overlap_do_not_fit(late, monkeypatch):
    kind = type(device_transfer.open_transfer(late))
    empty = kind.empty

    def scarce(self, shape, *others):
        if shape[0] > 9:
            raise torch.OutOfMemoryError("no room")
        return empty(self, shape, *others)

    monkeypatch.setattr(kind, "empty", scarce)
    frames = late_devices.tagged(50)
    found = map_chunks(lambda x: x[1:] - x[:-1], iter(frames), overlap=1, device=late)
    assert torch.equal(found, frames.diff(dim=0))
    with pytest.raises(torch.OutOfMemoryError, match="lower overlap"):
        map_chunks(torch.neg, iter(frames), overlap=10, device=late)
