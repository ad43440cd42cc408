"""The kinds of file that are streamed: how each is written, and how its library reads it whole."""

import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import dask.array
import h5py
import mrcfile
import numpy as np
import tifffile
import zarr
from astropy.io import fits
from PIL import Image

import torchframes

from .files import encode

HEIGHT, WIDTH = 512, 1024
PLAIN_FRAMES, COMPRESSED_FRAMES, VIDEO_FRAMES = 240, 80, 240
CHUNK = 4, 256, 256
PAGES = 8  # in each TIFF of a folder


class Case(NamedTuple):
    name: str
    group: str
    suffix: str
    frames: int
    write: Callable[[Path, int], object]
    library: str
    read: Callable[[Path], Any]
    source: Callable[[Path], Any] = torchframes.open_frames


def _frames(count: int) -> Any:
    """A 12-bit ramp under four bits of noise, which compresses to about half."""
    noise = np.random.default_rng(0).integers(16, size=(count, HEIGHT, WIDTH), dtype=np.uint16)
    noise += np.linspace(0, 4000, WIDTH).astype(np.uint16)
    return noise


def _write_tiff(path: Path, count: int, **options: Any) -> None:
    tifffile.imwrite(path, _frames(count), photometric="minisblack", **options)


def _write_fits(path: Path, count: int, unit: Any = fits.PrimaryHDU) -> None:
    unit(_frames(count)).writeto(path)


def _read_fits(path: Path) -> Any:
    return fits.getdata(path, memmap=False)


def _write_mrc(path: Path, count: int) -> None:
    mrcfile.write(path, _frames(count))


def _read_mrc(path: Path) -> Any:
    """Not `mrcfile.read`, which also makes a copy."""
    with mrcfile.open(path) as file:
        return file.data


def _write_hdf5(path: Path, count: int, **options: Any) -> None:
    with h5py.File(path, "w") as file:
        file.create_dataset("frames", data=_frames(count), **options)


def _h5py_array(path: Path) -> Any:
    return h5py.File(path)["frames"]


def _read_hdf5(path: Path) -> Any:
    return _h5py_array(path)[:]


def _write_zarr(path: Path, count: int) -> None:
    zarr.array(_frames(count), chunks=CHUNK, store=str(path))


def _zarr_array(path: Path) -> Any:
    return zarr.open_array(str(path), mode="r")


def _read_zarr(path: Path) -> Any:
    return _zarr_array(path)[:]


def _dask_array(path: Path) -> Any:
    return dask.array.from_zarr(_zarr_array(path))


def _read_dask(path: Path) -> Any:
    return _dask_array(path).compute()


def _write_npy(path: Path, count: int) -> None:
    np.save(path, _frames(count))


def _write_tiffs(path: Path, count: int) -> None:
    path.mkdir()
    for i, pages in enumerate(_frames(count).reshape(-1, PAGES, HEIGHT, WIDTH)):
        tifffile.imwrite(path / f"{i:04}.tif", pages, photometric="minisblack")


def _read_tiffs(path: Path) -> Any:
    return tifffile.imread(sorted(path.iterdir())).reshape(-1, HEIGHT, WIDTH)


def _write_pngs(path: Path, count: int) -> None:
    path.mkdir()
    for i, frame in enumerate(_frames(count)):
        Image.fromarray(frame).save(path / f"{i:04}.png", compress_level=1)


def _read_pngs(path: Path) -> Any:
    return [np.asarray(Image.open(name)) for name in sorted(path.iterdir())]


def _write_ser(path: Path, count: int) -> None:
    """Mono, 16 bits and no times."""
    header = b"LUCAM-RECORDER" + struct.pack("<7i", 0, 0, 0, WIDTH, HEIGHT, 16, count)
    path.write_bytes(header.ljust(178, b"\0") + _frames(count).tobytes())


def _write_h264(path: Path, count: int) -> None:
    encode(path, count, HEIGHT, WIDTH)


def _read_video(path: Path, dtype: str) -> Any:
    """Only the luma is copied, and only once."""
    with av.open(str(path)) as container:
        video = container.streams.video[0]
        video.thread_type = "AUTO"
        frames = np.empty((video.frames, HEIGHT, WIDTH), dtype)
        for out, frame in zip(frames, container.decode(video), strict=True):
            out[:] = np.frombuffer(frame.planes[0], dtype).reshape(HEIGHT, -1)[:, :WIDTH]
    return frames


_deflated_tiff = partial(_write_tiff, compression="zlib", compressionargs={"level": 1})
_rice_fits = partial(_write_fits, unit=fits.CompImageHDU)
_gzip_hdf5 = partial(_write_hdf5, chunks=CHUNK, compression="gzip", compression_opts=1)
_read_ser, _read_h264 = partial(_read_video, dtype="u2"), partial(_read_video, dtype="u1")
_CHUNKED_HDF5 = ".h5", COMPRESSED_FRAMES, _gzip_hdf5
_ZARR = ".zarr", COMPRESSED_FRAMES, _write_zarr

CASES = [
    Case("TIFF", "plain", ".tif", PLAIN_FRAMES, _write_tiff, "tifffile", tifffile.imread),
    Case("FITS with BZERO", "plain", ".fits", PLAIN_FRAMES, _write_fits, "astropy", _read_fits),
    Case("MRC", "plain", ".mrc", PLAIN_FRAMES, _write_mrc, "mrcfile", _read_mrc),
    Case("Contiguous HDF5", "plain", ".h5", PLAIN_FRAMES, _write_hdf5, "h5py", _read_hdf5),
    Case(".npy", "plain", ".npy", PLAIN_FRAMES, _write_npy, "NumPy", np.load),
    Case("SER", "plain", ".ser", PLAIN_FRAMES, _write_ser, "PyAV", _read_ser),
    Case(
        "Deflated TIFF",
        "compressed",
        ".tif",
        COMPRESSED_FRAMES,
        _deflated_tiff,
        "tifffile",
        tifffile.imread,
    ),
    Case(
        "Tile-compressed FITS",
        "compressed",
        ".fits",
        COMPRESSED_FRAMES,
        _rice_fits,
        "astropy",
        _read_fits,
    ),
    Case("Chunked HDF5 with gzip", "compressed", *_CHUNKED_HDF5, "h5py", _read_hdf5),
    Case("Zarr", "compressed", *_ZARR, "zarr", _read_zarr),
    Case("H.264", "compressed", ".mp4", VIDEO_FRAMES, _write_h264, "PyAV", _read_h264),
    Case(
        "A folder of multi-page TIFFs",
        "folders",
        "",
        PLAIN_FRAMES,
        _write_tiffs,
        "tifffile",
        _read_tiffs,
    ),
    Case("A folder of PNGs", "folders", "", COMPRESSED_FRAMES, _write_pngs, "Pillow", _read_pngs),
    Case("A Zarr array", "arrays", *_ZARR, "zarr", _read_zarr, _zarr_array),
    Case("An h5py array", "arrays", *_CHUNKED_HDF5, "h5py", _read_hdf5, _h5py_array),
    Case("A Dask array", "arrays", *_ZARR, "Dask", _read_dask, _dask_array),
]
