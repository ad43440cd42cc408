import gzip
import struct

import mrcfile
import numpy as np
import pytest
from stack_files import (
    LONG,
    assert_same,
    check_memory,
    check_reads,
    check_refuses,
    check_truncations,
    noise,
    overwrite,
)

import torchframes
from torchframes.io import FileError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tilt série.MRC"


def write(path, data, extended=0, **options):
    with mrcfile.new(path, data, **options) as file:
        if extended:
            file.set_extended_header(np.ones(extended, "u1").view("V1"))
    return data


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("dtype", ["i1", "i2", "u2", "f2", "f4", "c8"])
def test_modes(path, dtype, order):
    check_reads(path, write(path, noise(dtype=order + dtype)), is_mapped=True)
    assert_same(noise(dtype=dtype), mrcfile.read(path))


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_extended_header_and_truncation(path, compression, capfd, caplog):
    data = write(path, noise(), extended=131, compression=compression)
    check_reads(path, data, is_mapped=not compression)
    check_truncations(path, data, capfd, caplog)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_stack_of_volumes(path, compression):
    data = write(path, noise((5, 3, 8, 4)), compression=compression)
    check_refuses(path, "axis=0")
    check_reads(path, data, axis=0)
    check_reads(path, data.swapaxes(0, 1), axis=1)
    check_reads(path, data[2], select={0: 2})


def test_single_image(path):
    check_reads(path, write(path, noise((8, 9)))[None])


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "i1"])
@pytest.mark.parametrize(
    ("offset", "data"),
    [(208, bytes(8)), (212, b"\x11\x11"), (212, b"DD"), (28, bytes(24)), (1024 + 5040, b"end")],
    ids=["no stamps", "big stamp", "little stamp", "no cell", "padding"],
)
def test_harmless_faults(path, offset, data, dtype):
    expected = write(path, noise(dtype=dtype))
    overwrite(path, offset, data)
    check_reads(path, expected)


def test_unsigned_bytes_from_imod(path):
    data = write(path, noise(dtype="i1"))
    overwrite(path, 152, struct.pack("<ii", 1146047817, 0))
    check_reads(path, data.view("u1"))
    overwrite(path, 156, struct.pack("<i", 1))
    check_reads(path, data)


@pytest.mark.parametrize(
    ("offset", "value", "match"),
    [
        (8, 2**24, "truncated"),
        (0, -1, "damaged"),
        (12, 101, "mode is 101"),
        (92, 2**31 - 1, "truncated"),
        (92, -4, "damaged"),
    ],
)
def test_bad_headers(path, offset, value, match):
    write(path, noise())
    overwrite(path, offset, struct.pack("<i", value))
    check_refuses(path, match)


def test_a_count_that_was_not_updated(path):
    data = write(path, noise())
    overwrite(path, 8, struct.pack("<i", 1))
    check_reads(path, data)


def test_frame_limit(path):
    write(path, noise())
    check_refuses(path, "max_frame_bytes", max_frame_bytes=719)


def test_corrupt_gzip(path):
    write(path, noise(), compression="gzip")
    overwrite(path, 3000, b"wrong")
    check_refuses(path, "damaged", stop=1)


@pytest.mark.parametrize("is_gzipped", [False, True])
def test_memory(path, is_gzipped):
    mrcfile.new_mmap(path, LONG, mrc_mode=6).close()
    if is_gzipped:
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    check_memory(path)


def test_a_cut_stack_gives_the_frames_before_the_cut(path):
    data = write(path, noise())
    path.write_bytes(path.read_bytes()[:-1500])
    file = torchframes.open_frames(path)
    assert len(file) == 7
    assert_same(file[:4].read().numpy(), data[:4])
    with pytest.raises(FileError, match="truncated"):
        file[4]
    with pytest.warns(UserWarning, match="from 4 on"):
        assert_same(torchframes.open_frames(path, on_damage="skip").read().numpy(), data[:4])
    check_refuses(path, "truncated", axis=1, stop=1)


def test_the_voxel_size_follows_the_axes(path):
    mrcfile.write(path, noise(), voxel_size=(1.5, 2, 4))
    assert torchframes.open_frames(path).header == {"voxel_size": (1.5, 2, 4)}
    assert torchframes.open_frames(path, axis=1).header == {"voxel_size": (1.5, 4, 2)}
