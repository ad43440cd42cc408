import h5py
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
    read,
)

from torchframes.io import pieces

STORAGES = {
    "contiguous": {},
    "chunked": dict(chunks=(1, 18, 20)),
    "gzip": dict(chunks=(3, 8, 8), compression="gzip", shuffle=True, fletcher32=True),
    "lzf": dict(chunks=(7, 4, 20), compression="lzf"),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scan é.H5"


def write(path, data, name="entry/data/frames", **options):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=data, **options)
    return data


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("dtype", ["?", "u1", ">u2", "i8", "f2", ">f4", "c8"])
def test_storage(path, dtype, storage):
    data = write(path, noise(dtype=dtype), **STORAGES[storage])
    check_reads(path, data, is_mapped=storage == "contiguous")


@pytest.mark.parametrize("storage", STORAGES)
def test_truncation(path, storage, capfd, caplog):
    check_truncations(path, write(path, noise(), **STORAGES[storage]), capfd, caplog)


def test_user_block(path):
    h5py.File(path, "w", userblock_size=512).close()
    check_reads(path, write(path, noise()), is_mapped=True)


def test_numbers_of_an_odd_width_are_converted(path):
    data, twelve_bits = noise() >> 4, h5py.h5t.STD_U16LE.copy()
    twelve_bits.set_precision(12)
    twelve_bits.set_offset(4)
    with h5py.File(path, "w") as file:
        space = h5py.h5s.create_simple(data.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"frames", twelve_bits, space))[...] = data
    check_reads(path, data, is_mapped=False)


@pytest.mark.parametrize("chunks", [None, (2, 2, 4, 4, 3)])
def test_axes(path, chunks):
    data = write(path, noise((5, 4, 6, 8, 3)), chunks=chunks)
    check_refuses(path, "layout=HWC")
    planar = np.moveaxis(data, -1, -3)
    check_reads(path, planar.swapaxes(0, 1), layout="HWC", axis=1)
    check_reads(path, planar[2], layout="HWC", select={0: 2})
    check_reads(path, data[None, 1, 2, ..., 0], select={0: 1, 1: 2, 4: 0})


def test_choosing(path):
    data = write(path, noise())
    with h5py.File(path, "a") as file:
        file["times"], file["words"], file["thumbnail"] = np.arange(7), [[b"a"]], data[0]
        file["table"] = np.zeros((2, 2), "i4,f4")
        file["alias"], file["entry/up"] = h5py.SoftLink("/entry/data/frames"), file["/"]
        file["nowhere"], file["circle"] = h5py.SoftLink("/no"), h5py.SoftLink("/circle")
    check_reads(path, data)
    write(path, data[0], "12")
    check_refuses(path, r"/12: \(18, 20\) uint16; /alias: \(7, 18, 20\) uint16\).*dataset=")
    check_reads(path, data[:1], dataset=12)
    for name in "alias", "/entry/data/frames", "entry/data":
        check_reads(path, data, dataset=name)
    for name in "times", "absent", "absent/too", "nowhere", "circle", "":
        check_refuses(path, "dataset must be one of its images", dataset=name)


def test_no_image(path):
    write(path, np.arange(3))
    check_refuses(path, "holds no image")


@pytest.mark.parametrize(
    ("frames", "step", "depths"), [(99, 1, [8, 8, 4]), (3, 2, [3, 1, 3, 1, 2])]
)
def test_deep_chunks_are_fetched_once_a_buffer(path, monkeypatch, frames, step, depths):
    data = write(path, noise((20, 6, 6)), chunks=(8, 3, 3), compression="gzip")
    monkeypatch.setattr(pieces, "BATCH_BYTES", 0)
    monkeypatch.setattr(pieces, "BUFFER_BYTES", frames * data[0].nbytes)
    fetched, fetch = [], h5py.Dataset.__getitem__

    def counting(self, index):
        fetched.append(fetch(self, index))
        return fetched[-1]

    monkeypatch.setattr(h5py.Dataset, "__getitem__", counting)
    assert_same(read(path, step=step), data[::step])
    assert [len(block) for block in fetched] == depths


@pytest.mark.parametrize("storage", ["contiguous", "gzip"])
def test_external_link(path, storage):
    other = path.with_name("other.h5")
    data = write(other, noise(), **STORAGES[storage])
    with h5py.File(path, "w") as file:
        file["linked"] = h5py.ExternalLink(other.name, "/entry/data/frames")
    assert check_reads(path, data)._reader.paths == [path, other]
    with h5py.File(path, "a") as file:
        file["own"], file["group"] = data + 1, h5py.ExternalLink(other.name, "/entry")
    check_reads(path, data, dataset="group")
    with h5py.File(path, "a") as file:
        del file["own"], file["group"]
    other.unlink()
    check_refuses(path, "other.h5, which is missing")


def test_external_raw_file(path, monkeypatch):
    data, raw = noise(), path.with_name("pixels.raw")
    raw.write_bytes(b"head" + data.tobytes())
    with h5py.File(path, "w") as file:
        file.create_dataset(
            "a", data.shape, data.dtype, external=[(raw.name, 4, h5py.h5f.UNLIMITED)]
        )
    assert check_reads(path, data)._reader.paths == [path, raw]
    raw.write_bytes(data.tobytes())
    check_refuses(path, "truncated: its source pixels.raw")
    raw.unlink()
    check_refuses(path, "pixels.raw, which is missing")


@pytest.mark.parametrize("part", [..., slice(0, 4)])
def test_virtual(path, part):
    data, layout = noise((8, 6, 6)), h5py.VirtualLayout((8, 6, 6), "u2")
    sources = [path.with_name(f"part {n}.h5") for n in range(2)]
    for n, source in enumerate(sources):
        write(source, data[4 * n : 4 * n + 4], "a", chunks=(2, 6, 6))
        layout[4 * n : 4 * n + 4] = h5py.VirtualSource(source.name, "a", (4, 6, 6))[part]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("whole", layout)
    assert check_reads(path, data, is_mapped=False)._reader.paths == [path, *sources]
    sources[1].write_bytes(sources[1].read_bytes()[:-9])
    check_refuses(path, "part 1.h5.*truncated")
    sources[1].unlink()
    check_refuses(path, "part 1.h5, which is missing")
    write(sources[1], data, "b")
    check_refuses(path, "needs a in part 1.h5")
    write(sources[1], data[:3], "a")
    check_refuses(path, "needs more of a")


@pytest.mark.parametrize("name", ["part 0.h5", "part %b.h5"])
def test_virtual_of_unlimited_length(path, name):
    data, endless = write(path.with_name("part 0.h5"), noise(), "a"), h5py.h5s.UNLIMITED
    whole, part = (h5py.h5s.create_simple(data.shape, (endless, 18, 20)) for _ in range(2))
    whole.select_hyperslab((0, 0, 0), (endless, 1, 1), (7, 1, 1), data.shape)
    part.select_hyperslab((0, 0, 0), (1 if "%" in name else endless, 1, 1), (7, 1, 1), data.shape)
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_virtual(whole, name.encode(), b"a", part)
    with h5py.File(path, "w") as file:
        h5py.h5d.create(file.id, b"whole", h5py.h5t.STD_U16LE, whole, creation)
    check_reads(path, data)


def test_virtual_within_one_file(path):
    data, layout = write(path, noise(), "a"), h5py.VirtualLayout((7, 18, 20), "u2")
    layout[...] = h5py.VirtualSource(".", "a", data.shape)
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("whole", layout)
    check_reads(path, data, dataset="whole")


def test_missing_filter(path):
    with h5py.File(path, "w") as file:
        options = dict(chunks=(1, 4, 5), compression=400, allow_unknown_filter=True)
        file.create_dataset("a", (1, 4, 5), "u1", **options).id.write_direct_chunk((0, 0, 0), b"?")
    check_refuses(path, "filter 400.*hdf5plugin")


@pytest.mark.parametrize("chunks", [None, (1, 8, 8)])
def test_never_written(path, chunks):
    write(path, None, shape=(10**9, 8, 8), dtype="u1", chunks=chunks)
    check_refuses(path, "never written")
    check_refuses(path, "max_frame_bytes", max_frame_bytes=63)


def test_unwritten_chunks_have_the_fill_value(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("a", (7, 18, 20), "u2", chunks=(1, 18, 20), fillvalue=9)[:5] = noise()[
            :5
        ]
        expected = file["a"][...]
    assert check_reads(path, expected)._reader.details["unwritten"] == "2 of 7 chunks, as 9"


def test_corrupt_chunk(path):
    write(path, noise(), "a", **STORAGES["gzip"])
    with h5py.File(path) as file:
        offset = file["a"].id.get_chunk_info(12).byte_offset
    overwrite(path, offset + 20, b"wrong")
    check_refuses(path, "damaged")


@pytest.mark.parametrize("chunks", [None, (4, 256, 256)])
def test_memory(path, chunks):
    write(path, np.zeros(LONG, "u2"), chunks=chunks)
    check_memory(path)
