import gzip
import pickle
import threading
import warnings

import numpy as np
import pytest
from astropy.io import fits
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
from torchframes.io.muting import muted


@pytest.fixture
def path(tmp_path):
    return tmp_path / "night é.FITS"


def write(path, *extensions, primary=None):
    fits.HDUList([fits.PrimaryHDU(primary), *extensions]).writeto(path)


def table():
    return fits.BinTableHDU.from_columns([fits.Column("time", "D", array=np.arange(5.0))])


def set_card(path, key, value):
    offset = path.read_bytes().rindex(f"{key:8}=".encode())
    overwrite(path, offset, f"{key:8}= {value:>20}".ljust(80).encode())


def zipped(path):
    other = path.with_name(path.name + ".gz")
    other.write_bytes(gzip.compress(path.read_bytes(), 1))
    return other


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"])
def test_dtypes(path, dtype):
    data = noise(dtype=dtype)
    write(path, primary=data)
    check_reads(path, data, is_mapped=dtype not in ("i1", "u2", "u4", "u8"))
    check_reads(zipped(path), data, is_mapped=False)


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "f4"])
@pytest.mark.parametrize("cards", [{"BSCALE": 0.3, "BZERO": 7.5}, {"BZERO": 100}])
def test_scaling(path, dtype, cards):
    unit = fits.PrimaryHDU(noise(dtype=dtype))
    unit.header.update(cards)
    unit.writeto(path)
    check_reads(path, fits.getdata(path, memmap=False), is_mapped=False)


@pytest.mark.parametrize("zero", [0, 32768])
def test_blank(path, zero):
    data = noise(dtype="i2")
    data[2, 3] = -5
    unit = fits.PrimaryHDU(data)
    unit.header.update(BLANK=-5, BZERO=zero)
    unit.writeto(path)
    check_reads(path, np.where(data == -5, np.nan, data.astype("f4") + zero))


@pytest.mark.parametrize("tile", [None, (3, 8, 16)])
@pytest.mark.parametrize(
    ("method", "dtype"),
    [
        ("HCOMPRESS_1", "i2"),
        ("PLIO_1", "u1"),
        ("RICE_1", "u2"),
        ("RICE_1", "f4"),
        ("GZIP_1", "i4"),
        ("GZIP_2", "u1"),
        ("RICE_1", "i2"),
    ],
)
def test_tile_compression(path, method, dtype, tile):
    data = noise(dtype=dtype)
    tile = (1, 18, 20) if method == "HCOMPRESS_1" else tile  # which takes only flat tiles
    write(path, fits.CompImageHDU(data, compression_type=method, tile_shape=tile, dither_seed=1))
    expected = fits.getdata(path) if dtype == "f4" else data
    assert check_reads(path, expected, is_mapped=False)._reader.details["compression"] == method


def test_extensions(path):
    data = noise()
    write(path, table(), fits.ImageHDU(np.arange(4)), fits.ImageHDU(data))
    check_reads(path, data)
    check_refuses(path, r"one of its images \(3: ", dataset=1)


def test_several_images(path):
    data = noise()
    others = [fits.ImageHDU(data + n, name="SCI", ver=n) for n in (1, 2)]
    write(path, *others, fits.CompImageHDU(data[0], name="DQ"), primary=data)
    check_refuses(path, r"0: PRIMARY \(7, 18, 20\) uint16.*3: DQ \(18, 20\) uint16.*dataset=0")
    check_refuses(path, "1: SCI.*2: SCI", dataset="sci")
    check_reads(path, data, dataset=0)
    check_reads(path, data + 1, dataset=1)
    check_reads(path, data + 2, dataset="SCI,2")
    check_reads(path, data[:1], dataset="dq")


def test_no_image(path):
    write(path, table())
    check_refuses(path, "holds no image")


@pytest.mark.parametrize("kind", [fits.ImageHDU, fits.CompImageHDU])
def test_axes(path, kind):
    data = noise((1, 5, 2, 6, 3))
    write(path, kind(data))
    check_refuses(path, "axis=1")
    for each in path, zipped(path):
        check_reads(each, data[0], axis=1)
        check_reads(each, data[0, :, 1], select={2: 1})
    check_reads(path, data[0].swapaxes(0, 1), axis=2)


@pytest.mark.parametrize("kind", [fits.ImageHDU, fits.CompImageHDU])
@pytest.mark.parametrize("third", [None, "RGB", "Time"])
def test_three_planes_are_colors_or_frames(path, kind, third):
    data = noise((3, 18, 20))
    write(path, kind(data, fits.Header({"CTYPE3": third} if third else {})))
    if third is None:
        check_refuses(path, "layout=CHW.*layout=HW")
    else:
        check_reads(path, data[None] if third == "RGB" else data)
    check_reads(path, data[None], layout="CHW")
    check_reads(path, data, layout="HW")
    check_reads(path, data, axis=0)
    check_reads(path, data[1:2], select={0: 1})


def test_rate_and_malformed_cards(path, capfd):
    data = noise()
    header = fits.Header({"CTYPE3": "TIME", "CDELT3": 0.25, "OBJECT": "Sun"})
    fits.writeto(path, data, header)
    set_card(path, "OBJECT", "no quotes")
    overwrite(path, path.read_bytes().index(b"OBJECT") + 60, b"\xe9")
    assert check_reads(path, data).rate == 4
    assert capfd.readouterr().err == ""


def test_padding_may_be_absent_or_followed_by_filler(path):
    data = noise()
    write(path, primary=data)
    whole = path.read_bytes()
    for content in whole[: 2880 + data.nbytes], whole + bytes(3000), whole + b"\n":
        path.write_bytes(content)
        check_reads(path, data)


@pytest.mark.parametrize("is_gzipped", [False, True])
@pytest.mark.parametrize("kind", [fits.ImageHDU, fits.CompImageHDU])
def test_truncation(path, kind, is_gzipped, capfd, caplog):
    write(path, kind(noise()), table())
    check_truncations(zipped(path) if is_gzipped else path, noise(), capfd, caplog)


def test_a_damaged_second_image_does_not_leave_the_first_as_the_only_one(path):
    write(path, fits.ImageHDU(noise()), primary=noise())
    whole = path.read_bytes()
    for length in range(2881, len(whole), 499):
        path.write_bytes(whole[:length])
        check_refuses(path, "truncated", dataset=0)
        check_refuses(path, "truncated|several")


@pytest.mark.parametrize(
    ("kind", "key", "value", "match"),
    [
        (fits.ImageHDU, "NAXIS3", 10**6, "truncated"),
        (fits.ImageHDU, "NAXIS1", -4, "negative size"),
        (fits.ImageHDU, "NAXIS", 10**9, "NAXIS = 1000000000"),
        (fits.CompImageHDU, "PCOUNT", 10**11, "damaged|truncated"),
        (fits.ImageHDU, "BITPIX", 12, "BITPIX is 12"),
        (fits.ImageHDU, "BZERO", "'x'", "BZERO"),
        (fits.CompImageHDU, "ZNAXIS3", 10**9, "tiles"),
        (fits.CompImageHDU, "ZNAXIS1", 10**9, "max_frame_bytes"),
    ],
)
def test_bad_headers(path, kind, key, value, match):
    write(path, kind(noise()))
    set_card(path, key, value)
    check_refuses(path, match)


def test_corrupt_tile(path):
    write(path, fits.CompImageHDU(noise(), compression_type="GZIP_1"))
    overwrite(path, 9000, bytes(200))
    check_refuses(path, "damaged")


def test_a_name_like_a_url_is_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.fits", fits.CompImageHDU(noise()))
    (tmp_path / "a.fits").rename("file:b.fits")
    assert len(list(torchframes.open_frames("file:b.fits"))) == 7


def test_other_threads_still_warn():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        before = list(warnings.filters)
        with muted("astropy"):
            warnings.warn("ours", stacklevel=1)
            thread = threading.Thread(target=warnings.warn, args=["theirs"])
            thread.start()
            thread.join()
        assert warnings.filters == before
    assert [str(warning.message) for warning in caught] == ["theirs"]


def test_sample(shared_data):
    path = shared_data("iris_sji_1400.fits")
    check_reads(path, fits.getdata(path, 0, memmap=False), is_mapped=True)
    check_reads(path, fits.getdata(path, 1, memmap=False)[None], dataset=1)


@pytest.mark.parametrize("is_tiled", [False, True])
def test_memory(path, is_tiled):
    data = np.broadcast_to(noise(LONG[1:]), LONG)
    write(
        path, fits.CompImageHDU(data, tile_shape=(1, 512, 512)) if is_tiled else fits.ImageHDU(data)
    )
    check_memory(path)


@pytest.mark.parametrize("extends", [False, True])
@pytest.mark.parametrize(
    "tail",
    [b"note\n" * 1000, b"x" * 2880, noise((2880,), "u2").tobytes()],
    ids=["text", "block", "binary"],
)
def test_other_bytes_may_follow_the_data(path, tail, extends):
    unit = fits.PrimaryHDU(np.full((16, 16), 7, "i2"))
    if not extends:
        del unit.header["EXTEND"]
    unit.writeto(path)
    path.write_bytes(path.read_bytes() + tail)
    check_reads(path, unit.data[None])


@pytest.mark.parametrize("kind", [fits.ImageHDU, fits.CompImageHDU])
@pytest.mark.parametrize("dtype", ["i2", "u2"])
def test_a_cut_cube_gives_the_frames_before_the_cut(path, kind, dtype):
    data = noise((7, 50, 100), dtype)
    write(path, kind(data))
    path.write_bytes(path.read_bytes()[:-26000])
    file = torchframes.open_frames(path)
    assert len(file) == 7
    assert_same(file[:4].read().numpy(), data[:4])
    with pytest.raises(FileError, match="truncated"):
        file[4]
    with pytest.warns(UserWarning, match="from 4 on"):
        assert_same(torchframes.open_frames(path, on_damage="skip").read().numpy(), data[:4])


def test_a_cut_gzipped_file_names_the_cause(path):
    write(path, primary=noise())
    other = zipped(path)
    other.write_bytes(other.read_bytes()[:-999])
    check_refuses(other, "ended before")


def test_blank_in_compressed_tiles(path):
    data = noise(dtype="i2")
    data[2, 3] = -5
    write(path, fits.CompImageHDU(data, fits.Header({"BLANK": -5})))
    expected = np.where(data == -5, np.nan, data.astype("f4"))
    check_reads(path, expected)
    path.write_bytes(path.read_bytes().replace(b"BLANK   =", b"ZBLANK  ="))
    check_reads(path, expected)


@pytest.mark.parametrize("height", [4, 5])
@pytest.mark.parametrize("order", [None, "TOP-DOWN", "BOTTOM-UP"])
@pytest.mark.parametrize(("x", "y"), [(0, 0), (1, 0), (0, 1), (3, 1)])
def test_the_mosaic_is_that_of_the_rows_as_given(path, height, order, x, y):
    colors = np.tile([[ord("r"), ord("g")], [ord("g"), ord("b")]], (5, 5)).astype("u1")
    picture = colors[y : y + height, x : x + 4]
    cards = {"BAYERPAT": "RGGB", "XBAYROFF": x, "YBAYROFF": y, "ROWORDER": order}
    fits.writeto(path, picture[::-1] if order == "BOTTOM-UP" else picture, fits.Header(cards))
    file = torchframes.open_frames(path)
    assert (file.bayer, file.bit_depth) == (file[0][:2, :2].numpy().tobytes().decode(), 8)


@pytest.mark.parametrize("kind", [fits.ImageHDU, fits.CompImageHDU])
@pytest.mark.parametrize("inherit", [None, False])
def test_an_extension_inherits_the_primary_cards(path, kind, inherit):
    primary = fits.PrimaryHDU(header=fits.Header({"OBJECT": "M31", "FILTER": "L", "BZERO": 9}))
    own = {"FILTER": "Ha"} | ({} if inherit is None else {"INHERIT": inherit})
    fits.HDUList([primary, kind(noise(dtype="i2"), fits.Header(own))]).writeto(path)
    header = pickle.loads(pickle.dumps(check_reads(path, noise(dtype="i2")))).header
    assert (header["FILTER"], header["NAXIS3"]) == ("Ha", 7)
    assert header.get("OBJECT") == ("M31" if inherit is None else None)
