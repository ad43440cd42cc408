"""Chunked arrays as sources, and mapped files that change while they are read."""

import os

import numpy as np
import pytest
import torch

import torchframes
from torchframes.io import FileError
from torchframes.streaming import slicing
from torchframes.workflows.strips.sources import JoinedSources

FRAMES = np.random.default_rng(0).integers(0, 256, (23, 12, 40), np.uint8)


class Counting:
    shape, dtype = FRAMES.shape, FRAMES.dtype

    def __init__(self, chunks):
        self.chunks, self.reads = chunks, []

    def __getitem__(self, part):
        self.reads.append(part.stop - part.start)
        return FRAMES[part]


@pytest.fixture(params=["zarr", "h5py", "dask.array"])
def array(request, tmp_path, monkeypatch):
    monkeypatch.setattr(slicing, "SLICE_BYTES", 1)
    monkeypatch.setattr(slicing, "CACHED_SLICE_BYTES", 1)
    library, chunks = pytest.importorskip(request.param), (8, 12, 20)
    if request.param == "h5py":
        with library.File(tmp_path / "a.h5", "w") as file:
            yield file.create_dataset("a", data=FRAMES, chunks=chunks)
    else:
        make = library.array if request.param == "zarr" else library.from_array
        yield make(FRAMES, chunks=chunks)


@pytest.mark.each_value
def test_a_chunked_array_is_a_source(array, late):
    found = torchframes.map_chunks(torch.clone, array, chunk_frames=5, device=late)
    np.testing.assert_array_equal(found, FRAMES)


def test_it_is_read_once_by_the_accumulator_and_the_strips(device):
    array = Counting((8, 12, 20))
    total = torchframes.FrameAccumulator("sum", device).extend(array).sum()
    np.testing.assert_array_equal(total.cpu(), FRAMES.sum(0))
    median = torchframes.chunked_frame_median(array, device=device)
    np.testing.assert_array_equal(median, np.median(FRAMES, 0))
    assert array.reads == [23, 23]
    median = torchframes.chunked_frame_median(array, device=device, memory_limit=8000)
    np.testing.assert_array_equal(median, np.median(FRAMES, 0))
    assert set(array.reads) == {23}


@pytest.mark.parametrize(
    ("chunks", "least", "most", "reads"),
    [
        ((8, 6, 6), 1, 99, [8, 8, 7]),
        ((4, 6, 6), 5, 99, [8, 8, 7]),
        ((16, 6, 6), 1, 10, [10, 6, 7]),
        (((1, 2, 0, 15, 5), (12,), (40,)), 2, 99, [3, 15, 5]),
        (None, 10, 99, [10, 10, 3]),
    ],
)
def test_slices_follow_the_chunks(monkeypatch, chunks, least, most, reads):
    monkeypatch.setattr(slicing, "SLICE_BYTES", least * FRAMES[0].nbytes)
    monkeypatch.setattr(slicing, "MOST_SLICE_BYTES", most * FRAMES[0].nbytes)
    found = list(torchframes.chunks(array := Counting(chunks), chunk_frames=3, device="cpu"))
    np.testing.assert_array_equal(torch.cat(found), FRAMES)
    assert array.reads == reads


@pytest.mark.parametrize(("shape", "message"), [((), "scalar"), ((np.nan, 2), "chunk_sizes")])
def test_an_array_needs_a_length(shape, message):
    array = Counting(None)
    array.shape = shape
    with pytest.raises(ValueError, match=message):
        torchframes.chunks(array, device="cpu")


def rewrite(path):
    with path.open("r+b") as file:
        file.seek(-FRAMES.nbytes, os.SEEK_END)
        file.write(bytes(FRAMES.nbytes))
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))  # the clock may not have ticked


def opened(path):
    if path.suffix == ".npy":
        np.save(path, FRAMES)
        return torchframes.open_frames(path)
    FRAMES.tofile(path)
    return torchframes.open_frames(path, shape=FRAMES.shape[1:])


@pytest.mark.parametrize("name", ["a.npy", "a.raw"])
def test_a_rewritten_file_is_refused_at_the_next_chunk(tmp_path, late, name):
    arriving = torchframes.chunks(opened(tmp_path / name), chunk_frames=2, device=late)
    found = [next(arriving)]
    rewrite(tmp_path / name)
    with pytest.raises(FileError, match="has changed"):
        found.extend(arriving)
    assert len(found) <= 3  # those that were read ahead


@pytest.mark.parametrize("how", ["loop", "views", "strips"])
def test_no_way_of_reading_mixes_old_and_new_frames(tmp_path, how):
    file = opened(path := tmp_path / "a.npy")
    if how == "strips":
        frames = JoinedSources([file]).blocks(2)
    elif how == "views":
        frames = torchframes.imap_chunks(torch.clone, file, device="cpu", copy=False)
    else:
        frames = iter(file)
    next(frames)
    rewrite(path)
    with pytest.raises(FileError, match="has changed"):
        next(frames)


def test_a_raw_file_may_grow(tmp_path):
    arriving = torchframes.chunks(opened(tmp_path / "a.raw"), chunk_frames=2, device="cpu")
    first = next(arriving)
    with (tmp_path / "a.raw").open("ab") as file:
        file.write(FRAMES.tobytes())
    np.testing.assert_array_equal(torch.cat([first, *arriving]), FRAMES)
