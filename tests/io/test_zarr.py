import json

import numcodecs
import numpy as np
import pytest
import zarr
from stack_files import assert_same, check_reads, check_refuses, noise, read

import torchframes
from torchframes.io import FileError, OutputFile

FORMATS = [2, 3] if hasattr(zarr, "create_array") else [2]
AXES = [{"name": "t"}, {"name": "c"}, *({"name": name, "unit": "micrometer"} for name in "yx")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scan é.zarr"


@pytest.fixture(params=FORMATS)
def version(request):
    return {"zarr_format": request.param} if len(FORMATS) > 1 else {}


def write(path, data, version, name=None, chunks=(3, 8, 8), **options):
    options |= dict(shape=data.shape, dtype=data.dtype, chunks=chunks, **version)
    array = zarr.open_array(path, mode="a", path=name or "", **options)
    array[...] = data
    return array


def write_image(path, data, version, name=""):
    levels = []
    for n in range(2):
        write(path, data[..., :: n + 1, :: n + 1], version, f"{name}/{n}", (2, 1, 8, 8))
        scale = {"type": "scale", "scale": [1, 1, 0.25 * (n + 1), 0.5 * (n + 1)]}
        levels.append({"path": str(n), "coordinateTransformations": [scale]})
    whole = [{"type": "scale", "scale": [3, 1, 1, 1]}]
    image = {"multiscales": [dict(axes=AXES, datasets=levels, coordinateTransformations=whole)]}
    group = zarr.open_group(path, mode="a", path=name, **version)
    group.attrs.update({"ome": image} if version.get("zarr_format") == 3 else image)


@pytest.mark.each_value
@pytest.mark.parametrize("dtype", ["?", ">u2", "f4"])
def test_array(path, version, dtype):
    write(path, data := noise(dtype=dtype), version, chunks=(3, 18, 10)).attrs["unit"] = "K"
    file = check_reads(path, data)
    assert (file.format, file.header) == ("zarr", {"unit": "K"})
    assert_same(read(path.rename(path.with_name("plain")), axis=1), data.swapaxes(0, 1))


@pytest.mark.skipif(3 not in FORMATS, reason="needs zarr 3")
def test_shards_and_dimension_names(path):
    data, names = noise(), ("y", "x", "time")
    zarr.create_array(path, data=data, chunks=(4, 9, 5), shards=(8, 18, 10), dimension_names=names)
    assert_same(read(path), np.moveaxis(data, 2, 0))
    assert_same(read(path, axis="y"), data)
    shard = path / "c/0/0/1"
    shard.write_bytes(shard.read_bytes()[:-9])
    check_refuses(path, "damaged")


def test_choosing(path, version):
    write(path, np.arange(7), version, "times", (7,))
    check_refuses(path, "holds no image")
    write(path, data := noise((4, 6, 8)), version, "run/a")
    (path / "notes.txt").write_text("not a part of it")
    assert_same(read(path), data)
    write(path, data + 1, version, "b")
    check_refuses(path, r"b: \(4, 6, 8\) uint16; run/a: .*dataset=b")
    for name in "run", "/run/a":
        assert_same(read(path, dataset=name), data)
    for name in "absent", "times":
        check_refuses(path, "dataset must be one of its images.*run/a", dataset=name)


def test_ome(path, version):
    write_image(path, data := noise((3, 2, 6, 8)), version)
    write_image(path, data // 2, version, "labels/cells")
    check_refuses(path, "T: 3, C: 2, Y: 6, X: 8.*axis=T")
    assert_same(read(path, axis="t"), data)
    assert_same(read(path, select={"c": 1}, dataset="labels/cells"), data[:, 1] // 2)
    for level, options in (path, {"dataset": 1}), (path / "1", {}):
        file = torchframes.open_frames(level, select={"c": 0}, **options)
        assert_same(file.read().numpy(), data[:, 0, ::2, ::2])
        assert file.header["axes"] == AXES
        assert file.header["datasets"][1]["coordinateTransformations"][0]["scale"][2:] == [0.5, 1]


def test_missing_chunks_are_the_fill_value(path, version):
    data = noise((9, 8, 8))
    data[3:] = 0
    write(path, data[:3], version, fill_value=0).resize(data.shape)
    if version.get("zarr_format") == 3:  # whose fill value does not mean that a pixel is missing
        zarr.open_array(path).attrs["_ARRAY_DIMENSIONS"] = list("tyx")
    assert_same(read(path), data)


def test_packed_as_xarray_writes_it(path, version):
    stored = np.array([100, 300, -9], "f4").repeat(30).reshape(3, 5, 6)
    array = write(path, stored, version, fill_value=-9)
    is_third = version.get("zarr_format") == 3
    mark = {"_FillValue": "AAAAAAAAIsA="} if is_third else {"_ARRAY_DIMENSIONS": list("tyx")}
    array.attrs.update({"scale_factor": 0.5, "add_offset": 200, **mark})
    assert_same(read(path), np.array([250, 350, np.nan]).repeat(30).reshape(3, 5, 6))


def test_damage_and_pickles_are_refused(path):
    path.mkdir()
    check_refuses(path, "not a Zarr")
    write(path, data := noise((6, 8, 8)), {"zarr_format": 2} if 3 in FORMATS else {})
    (path / "1.0.0").write_bytes((path / "1.0.0").read_bytes()[:-9])
    check_refuses(path, "damaged|truncated")
    assert_same(read(path, stop=3), data[:3])
    opened, stated = torchframes.open_frames(path), json.loads((path / ".zarray").read_text())
    (path / ".zarray").write_text(json.dumps(stated | {"compressor": {"id": "pickle"}}))
    check_refuses(path, "pickles")
    with pytest.raises(FileError, match="has changed"):
        opened.read()


@pytest.mark.parametrize("separator", "./")
def test_a_cut_blosc_chunk_is_refused_before_it_is_decoded(path, version, separator):
    options = dict(compressor=numcodecs.Blosc(), dimension_separator=separator)
    if is_third := version.get("zarr_format") == 3:
        codecs = [zarr.codecs.BytesCodec(), zarr.codecs.BloscCodec()]
        options = dict(codecs=codecs, chunk_key_encoding=("default", separator))
    write(path, data := noise((6, 8, 16)), version, **options)
    assert_same(read(path), data)
    chunk = path / separator.join("c" * is_third + "101")
    for length in -9, 5, 0:
        chunk.write_bytes(chunk.read_bytes()[:length])
        check_refuses(path, "truncated: its chunk")
    assert_same(read(path, stop=3), data[:3])


def test_an_output_never_replaces_a_part_of_it(path, version):
    write(path, data := noise((2, 6, 8)), version, "a")
    file, link = torchframes.open_frames(path), path.with_name("link.npy")
    for part in filter(lambda part: part.is_file(), path.rglob("*")):
        link.symlink_to(part)
        with pytest.raises(FileError, match="is an input"):
            OutputFile(link, overwrite=True, inputs=[file]).__enter__()
        link.unlink()
    assert_same(read(path), data)
