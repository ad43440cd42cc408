"""`FrameRing`."""

from concurrent.futures import ThreadPoolExecutor

import late_devices
import numpy as np
import pytest
import torch
from late_devices import linger, tagged

from torchframes import FrameRing
from torchframes.core import host_memory


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("size", [1, 4])
def test_a_ring_gives_the_last_frames_in_recycled_memory(late, size, pinned):
    ring, frames, storages, means = FrameRing(size, device=late), tagged(11), set(), []
    buffer = late_devices.pinned_copy(frames[0]) if pinned else frames[0].clone()
    for count, frame in enumerate(frames, 1):
        ring.push(buffer.copy_(frame))
        buffer.fill_(-1)
        assert len(ring) == min(count, size)
        storages.add(ring.window(copy=False).untyped_storage().data_ptr())
        means.append(linger(ring.window(copy=False)).clone())
    assert all(torch.equal(seen.cpu(), frames[:n][-size:]) for n, seen in enumerate(means, 1))
    assert len(storages) == 1


def test_a_window_is_the_callers_to_keep_and_to_change(late):
    ring, frames, windows = FrameRing(4, device=late), tagged(11), []
    for frame in frames:
        ring.push(frame)
        ring.window().fill_(-1)
        windows.append(linger(ring.window()))
    assert all(torch.equal(seen.cpu(), frames[:n][-4:]) for n, seen in enumerate(windows, 1))


def test_a_window_stays_whole_and_in_order_while_another_thread_pushes(late):
    ring, frames = FrameRing(4, device=late), tagged(100)
    for frame in frames[:4]:
        ring.push(frame)

    def push_the_rest():
        with torch.cuda.stream(torch.cuda.Stream() if late == "cuda" else None):
            for frame in frames[4:]:
                ring.push(frame)

    with ThreadPoolExecutor(1) as camera:
        windows, pushing = [ring.window()], camera.submit(push_the_rest)
        while not pushing.done() and len(windows) < 300:
            windows.append(linger(ring.window()))
        pushing.result()
    assert torch.equal(windows[0].cpu(), frames[:4])
    for window in windows:
        oldest = int(window[0, 0, 0])
        assert torch.equal(window.cpu(), frames[oldest : oldest + 4])


def test_a_ring_far_larger_than_memory_is_refused(late):
    ring = FrameRing(10**9, device=late)
    place = "the GPU cuda:0" if late == "cuda" else "the host"
    with pytest.raises(
        MemoryError, match=f"FrameRing.* needs 8,192,000,000,000 bytes.*{place} has"
    ):
        ring.push(tagged(1)[0])
    assert len(ring) == 0


def test_a_ring_that_linux_would_grant_is_held_to_the_containers_limit(monkeypatch):
    monkeypatch.setattr(host_memory, "_container_limits", lambda: [2**20])
    monkeypatch.setattr(host_memory, "ALWAYS_FITS", 0)
    FrameRing(128, device="cpu").push(tagged(1)[0])
    with pytest.raises(MemoryError, match=r"needs 1,056,768 bytes.*has 1,048,576"):
        FrameRing(129, device="cpu").push(tagged(1)[0])


@pytest.mark.cuda
def test_a_ring_orders_streams():
    ring, side = FrameRing(2), torch.cuda.Stream()
    for frame in tagged(2):
        ring.push(frame)
    with torch.cuda.stream(side):
        window = ring.window(copy=False)
    copy = ring.window(copy=True)
    with torch.cuda.stream(side):
        kept = linger(window, 0.2).clone()
    ring.push(tagged(9)[8])
    side.synchronize()
    assert kept[:, 0, 0].tolist() == copy[:, 0, 0].tolist() == [0, 1]


@pytest.mark.cuda
def test_a_window_follows_a_push_on_another_stream():
    ring, side, frames = FrameRing(1), torch.cuda.Stream(), tagged(3).cuda()
    ring.push(frames[1])
    with torch.cuda.stream(side):
        ring.window(copy=True)
    torch.cuda.synchronize()
    ring.push(linger(frames[2], 0.2))
    with torch.cuda.stream(side):
        assert ring.window(copy=True).cpu().unique().item() == 2


def test_what_a_ring_refuses(late):
    ring = FrameRing(2, device=late)
    with pytest.raises(ValueError, match="no frames yet"):
        ring.window()
    ring.push(np.ones((2, 3), "u1"))
    with pytest.raises(ValueError, match=r"frame 1 has the shape \(3, 2\)"):
        ring.push(np.ones((3, 2), "u1"))
    assert ring.window().shape == (1, 2, 3)
    with pytest.raises(ValueError, match="size must be 1 or more"):
        FrameRing(0)
