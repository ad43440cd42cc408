"""`chunks`: every kind of source, slow and busy consumers, and a source that fails."""

import itertools
import time

import late_devices
import numpy as np
import pytest
import torch
from late_devices import linger, tagged
from oracle import random_frames
from processes import run_python

import torchframes
from torchframes import chunks
from torchframes.streaming import device_transfer, sizing, sources
from torchframes.streaming.chunks import stream_chunks
from torchframes.streaming.memory import pool

FRAMES = random_frames((23, 12, 40), torch.int16)


class Uncounted(list):
    def __len__(self):
        raise TypeError


def memmap(path):
    np.save(path / "frames.npy", FRAMES.numpy())
    return np.load(path / "frames.npy", mmap_mode="r")


def one_buffer(buffer):
    for frame in FRAMES:
        yield buffer.copy_(frame)


class Miscounted(list):
    def __len__(self):
        return 3


SOURCES = {
    "tensor": lambda _: FRAMES,
    "pinned": lambda _: late_devices.pinned_copy(FRAMES),
    "pinned and pitched": lambda _: torchframes.pinned_empty(
        FRAMES.shape, torch.int16, row_alignment=128
    ).copy_(FRAMES),
    "by columns": lambda _: FRAMES.mT.contiguous().mT,
    "Fortran order": lambda _: np.asfortranarray(FRAMES.numpy()),
    "big-endian": lambda _: FRAMES.numpy().astype(">i2"),
    "memmap": memmap,
    "list": lambda _: list(FRAMES.numpy()),
    "arrays with gaps": lambda _: list(FRAMES.repeat(1, 1, 2).numpy()[..., :40]),
    "flipped arrays": lambda _: list(FRAMES.flip(1).numpy()[:, ::-1]),
    "arrays and tensors": lambda _: [f if i % 3 == 1 else f.numpy() for i, f in enumerate(FRAMES)],
    "wrong length": lambda _: Miscounted(FRAMES),
    "no length": lambda _: Uncounted(FRAMES),
    "reused buffer": lambda _: one_buffer(torch.empty_like(FRAMES[0])),
    "reused pinned buffer": lambda _: one_buffer(late_devices.pinned_copy(FRAMES[0])),
}


@pytest.mark.parametrize("small_buffers", [False, True])
@pytest.mark.parametrize("name", SOURCES)
def test_every_kind_of_source(late, name, small_buffers, tmp_path, monkeypatch):
    if small_buffers:
        monkeypatch.setattr(pool, "LARGEST_BUFFER", 4096)
        monkeypatch.setattr(sources, "SMALL_FRAME", 0)
    held = list(chunks(SOURCES[name](tmp_path), chunk_frames=7, overlap=2, device=late))
    assert all(chunk.device.type == late for chunk in held)
    assert all(torch.equal(a[-2:], b[:2]) for a, b in itertools.pairwise(held))
    assert torch.equal(torch.cat([held[0], *(chunk[2:] for chunk in held[1:])]).cpu(), FRAMES)
    assert [len(chunk) for chunk in held] == [7, 7, 7, 7, 3]


@pytest.mark.parametrize(("count", "lengths"), [(0, []), (2, [2]), (5, [5]), (6, [5, 4])])
@pytest.mark.parametrize("kind", [lambda x: x, iter], ids=["array", "iterator"])
def test_short_sources(late, kind, count, lengths):
    found = chunks(kind(FRAMES[:count]), chunk_frames=5, overlap=3, device=late)
    assert [len(chunk) for chunk in found] == lengths


def test_our_own_consumers_slice_data_on_the_device(device):
    frames, target = FRAMES.to(device), device_transfer.open_transfer(device)
    found = stream_chunks(sources.open_source(frames), target, sizing.ChunkSizing(9, 0, None))
    assert [chunk.data_ptr() for _, chunk in found] == [frames[i].data_ptr() for i in (0, 9, 18)]


def test_a_busy_consumer_gets_every_frame_right(late):
    frames = tagged(1000)
    seen = [
        linger(chunk, 0.01)[:, -1, -1].clone()
        for chunk in chunks(frames, chunk_frames=25, device=late)
    ]
    assert torch.cat(seen).tolist() == list(range(1000))


def test_an_eager_consumer_gets_every_frame_right(late):
    seen = [chunk.clone() for chunk in chunks(tagged(200), chunk_frames=5, device=late)]
    assert torch.equal(torch.cat(seen).cpu(), tagged(200))


@pytest.mark.parametrize("kind", ["chunks", "prefetch"])
def test_a_chunk_that_is_dropped_late_is_not_overwritten_early(late, kind):
    frames, seen, before = tagged(60), [], None
    with torch.cuda.stream(torch.cuda.Stream() if late == "cuda" else None):
        batches = torchframes.prefetch(frames.split(5), late)
        for chunk in chunks(frames, chunk_frames=5, device=late) if kind == "chunks" else batches:
            seen += [] if before is None else [linger(before, 0.05).clone()]
            before = chunk
        assert torch.equal(torch.cat(seen).cpu(), frames[:-5])


def test_a_pinned_source_may_change_after_an_early_break(late):
    source = late_devices.pinned_copy(tagged(40))
    arrivals = chunks(source, chunk_frames=4, device=late)
    first = next(arrivals)
    arrivals.close()
    source.fill_(-1)
    assert torch.equal(first.cpu(), tagged(4))


def test_a_slow_consumer_holds_the_reader_back(late):
    numbers = itertools.count()
    for index, chunk in enumerate(
        chunks((np.full((2, 2), i) for i in numbers), chunk_frames=5, device=late)
    ):
        time.sleep(0.05)
        assert chunk[0, 0, 0] == 5 * index
        if index == 3:
            break
    late_devices.assert_all_returned()
    assert 20 < next(numbers) <= 26


def test_python_may_exit_while_a_source_is_being_read(device):
    code = """
import itertools, sys, torch, torchframes
frames = (torch.rand(999, 999).sin() for _ in itertools.count())
stream = torchframes.chunks(frames, chunk_frames=50, device=sys.argv[1])
print(len(next(stream)))
"""
    assert run_python(code, device) == "50\n"


def failing_source(error):
    yield from FRAMES[:12]
    raise error


@pytest.mark.parametrize("error", [OSError("gone"), KeyboardInterrupt()], ids=type)
def test_a_failing_source(late, error):
    seen = []
    with pytest.raises(type(error)) as raised:
        seen.extend(chunks(failing_source(error), chunk_frames=5, device=late))
    assert raised.value is error
    assert "at frame 12" in error.__notes__[-1]
    assert torch.equal(torch.cat(seen).cpu(), FRAMES[:12])


def test_one_image_is_not_cut_into_rows():
    image = pytest.importorskip("PIL.Image").new("RGB", (8, 6))
    with pytest.raises(TypeError, match="one image"):
        chunks(image)
