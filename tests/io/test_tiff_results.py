"""What a TIFF result keeps of its input."""

import numpy as np
import pytest
import tifffile
from stack_files import (
    assert_same,
    check_reads,
    noise,
)
from test_tiff import write

from torchframes import open_frames
from torchframes.io import FrameWriter, OutputFile


@pytest.fixture
def path(tmp_path):
    return tmp_path / "stack é.TIF"


CALIBRATED = {
    "imagej": dict(
        imagej=True,
        resolution=(4, 2),
        metadata={"axes": "TZCYX", "unit": "\\u00B5m", "spacing": 3, "finterval": 0.1},
    ),
    "ome": dict(
        ome=True,
        metadata={"axes": "TZCYX", "TimeIncrement": 100, "TimeIncrementUnit": "ms"}
        | {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 3},
    ),
}


def rewritten(file, frames, **options):
    path = file._reader.path.with_name("result.tif")
    with OutputFile(path, overwrite=True) as output:
        writer = FrameWriter(output, file, **options)
        for frame in frames:
            writer.add(frame[None])
        writer.finish()
    return tifffile.TiffFile(path)


@pytest.mark.parametrize("flavour", CALIBRATED)
def test_a_result_keeps_the_pixel_size_and_axes(path, flavour):
    data = write(path, noise((5, 3, 2, 8, 9)), **CALIBRATED[flavour])
    file = open_frames(path, axis="T")
    header = dict(pixel_size=(0.5, 0.25), unit="µm", slice_spacing=3, frame_interval=0.1)
    assert (file.header, file.bit_depth) == ({"axes": "TZCYX", **header}, 16)
    for frames, axes in (data, "TZCYX"), (data[:1] / 7, "ZCYX"):
        with rewritten(file, frames, is_image=len(frames) == 1) as tiff:
            assert_same(tiff.asarray(), frames.squeeze())
            assert (tiff.series[0].axes, tiff.pages[0].resolution) == (axes, (4, 2))
            assert (tiff.imagej_metadata["unit"], tiff.imagej_metadata["spacing"]) == (
                r"\u00B5m",
                3,
            )
    with rewritten(file, data) as tiff:
        assert open_frames(tiff.filehandle.path, axis="T").header == file.header
    with rewritten(file, data[[0, 1, 3, 4]]) as tiff:
        assert "finterval" not in tiff.imagej_metadata
    with rewritten(file, data[::2, ..., ::2, ::2]) as tiff:
        assert not {"unit", "finterval"} & set(tiff.imagej_metadata)
    with rewritten(open_frames(path, axis="C"), np.moveaxis(data, 2, 0)) as tiff:
        assert_same(tiff.asarray(), np.moveaxis(data, 2, 0))
        assert tiff.series[0].axes == "CTZYX"
        assert tiff.pages[0].get_resolution("micrometer") == pytest.approx((4, 2))


def test_a_colour_result_keeps_its_resolution(path):
    data = np.moveaxis(write(path, noise((5, 8, 9, 3), "u1"), resolution=(254, 254)), -1, 1)
    with rewritten(open_frames(path), data) as tiff:
        assert tiff.pages[0].get_resolution("inch") == pytest.approx((254, 254))
    assert check_reads(path.with_name("result.tif"), data).is_color


def test_a_result_with_an_ome_name(tmp_path):
    with OutputFile(tmp_path / "a.ome.tif") as output:
        writer = FrameWriter(output)
        writer.add(noise())
        writer.finish()
    assert_same(tifffile.imread(tmp_path / "a.ome.tif"), noise())
