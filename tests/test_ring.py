"""`FrameRing`."""

import links
import numpy as np
import pytest
import torch
from links import linger, tagged

from torchframes import FrameRing


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("size", [1, 4])
def test_a_ring_gives_the_last_frames_in_recycled_memory(late, size, pinned):
    ring, frames, storages, means = FrameRing(size, device=late), tagged(11), set(), []
    buffer = links.pinned_copy(frames[0]) if pinned else frames[0].clone()
    for count, frame in enumerate(frames, 1):
        ring.push(buffer.copy_(frame))
        buffer.fill_(-1)
        assert len(ring) == min(count, size)
        storages.add(ring.window().untyped_storage().data_ptr())
        means.append(linger(ring.window()).clone())
    assert all(torch.equal(seen.cpu(), frames[:n][-size:]) for n, seen in enumerate(means, 1))
    assert len(storages) == 1


@pytest.mark.cuda
def test_a_ring_orders_streams():
    ring, side = FrameRing(2), torch.cuda.Stream()
    for frame in tagged(2):
        ring.push(frame)
    with torch.cuda.stream(side):
        window = ring.window()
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
