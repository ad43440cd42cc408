"""What the tests of TIFF, FITS, MRC and HDF5 files share."""

import mmap
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import torchframes
from torchframes.io.errors import FileError

LONG = (256, 512, 512)  # 128 MiB of 16-bit pixels


def noise(shape=(7, 18, 20), dtype="uint16"):
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        native = dtype.newbyteorder("=")
        return random.integers(limits.min, limits.max, shape, native, endpoint=True).astype(dtype)
    values = random.normal(size=shape)
    return values > 0 if dtype.kind == "b" else values.astype(dtype)


def read(path, **options):
    return np.stack([frame.numpy() for frame in torchframes.open_frames(path, **options)])


def assert_same(actual, expected):
    expected = np.asarray(expected, expected.dtype.newbyteorder("="))
    np.testing.assert_array_equal(actual, expected, strict=True)


def is_held(path):
    if not Path("/proc/self/fd").exists():
        return False
    return any(link.resolve() == path.resolve() for link in Path("/proc/self/fd").iterdir())


def check_reads(path, expected, is_mapped=None, **options):
    """Whole, sliced, streamed and pickled, with no file left open."""
    file = torchframes.open_frames(path, **options)
    assert (len(file), file.shape) == (len(expected), expected.shape[1:])
    assert not is_held(path)
    assert_same(read(path, **options), expected)
    if len(expected) > 3:
        for start, stop, step in (1, None, 2), (2, -1, 1), (-1, None, None), (0, 99, 3):
            picked = read(path, start=start, stop=stop, step=step, **options)
            assert_same(picked, expected[start:stop:step])
        numbers = sorted({0, 2, 3, len(expected) - 1})
        picked = [np.array(f.pixels, file._reader.dtype) for f in file._reader.read_at(numbers)]
        assert_same(np.stack(picked), expected[numbers])
    assert_same(pickle.loads(pickle.dumps(file))[-1].numpy(), expected[-1])
    frames = iter(file)
    next(frames)
    frames.close()
    assert not is_held(path)
    if file.dtype in (torch.uint8, torch.uint16, torch.float32):  # others would compile kernels
        whole = torch.from_numpy(np.array(expected, expected.dtype.newbyteorder("="), order="C"))
        torch.testing.assert_close(
            torchframes.chunked_tile_means(file, 1, device="cpu", narrow=True),
            torchframes.tile_means(whole, 1, narrow=True),
            equal_nan=True,
        )
    if is_mapped is not None:
        mapped = file._reader.mapped()
        assert (mapped is not None) == is_mapped
        assert not is_mapped or (mapped._mmap is not None and not mapped.flags.writeable)
    return file


def check_refuses(path, match, **options):
    with pytest.raises(FileError, match=match) as caught:
        read(path, **options)
    assert str(caught.value).startswith(str(path))
    assert "\n" not in str(caught.value)


def check_truncations(path, expected, capfd, caplog, cuts=40, **options):
    """A cut file is refused quietly, unless all its pixels are still there."""
    whole, cut = path.read_bytes(), path.with_name("cut " + path.name)
    spread = np.linspace(1, len(whole) - 1, cuts).astype(int)
    for length in {*spread, 4, 9, *(len(whole) - short for short in (2, 4, 5, 17))}:
        cut.write_bytes(whole[:length])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                frames = read(cut, **options)
            except FileError:
                frames = None
        assert not caught
        if frames is not None:
            assert_same(frames, expected)
    assert not is_held(cut)
    assert not caplog.records
    assert capfd.readouterr().err == ""


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def check_memory(path, most=2**25):
    """Of a file of the shape `LONG`."""
    status = Path("/proc/self/statm")
    if not status.exists():
        pytest.skip("needs /proc")

    def resident():
        return int(status.read_text().split()[1]) * mmap.PAGESIZE

    before = resident()
    sizes = [resident() for _ in torchframes.open_frames(path)]
    path.unlink()
    assert len(sizes) == LONG[0]
    assert max(sizes) - before < most
