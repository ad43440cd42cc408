"""The planes of every pixel format, under each of its names, against FFmpeg and OpenCV."""

import numpy as np
import pytest
import torch
from arrays import assert_same, is_view, noise

from torchframes import as_frames, open_frames
from torchframes.core.pixel_formats import PIXEL_FORMATS

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning")

# Our names for each format of FFmpeg's, and the planar format that it is packed from.
FFMPEG = {
    "nv12": ("NV12", "yuv420p"),
    "nv21": ("NV21", "yuv420p"),
    "yuv420p": ("I420 yuv420p yuvj420p YUV420 YU12 IYUV YV12 YVU420", "yuv420p"),
    "yuyv422": ("YUYV YUY2 yuyv422", "yuv422p"),
    "yvyu422": ("YVYU yvyu422", "yuv422p"),
    "uyvy422": ("UYVY uyvy422 VYUY", "yuv422p"),
    "p016le": ("P010 p010le P012 p012le P016 p016le", "yuv420p16le"),
    "gray": ("gray8 gray GREY grey8 Y8 Y800 Mono8", "gray"),
    "gray16le": ("gray16 gray16le grey16 Y16 Mono16", "gray16le"),
}
NAMES = {name: packed for packed, (names, _) in FFMPEG.items() for name in names.split()}
# FFmpeg has no such formats, so it packs their twins with U and V exchanged.
EXCHANGED = ("YV12", "YVU420", "VYUY")
V_FIRST = (*EXCHANGED, "NV21", "YVYU", "yvyu422")


def packed_by_ffmpeg(name, height, width):
    """The bytes of three frames, and the luma and any chroma that they were packed from."""
    av = pytest.importorskip("av")
    packed = NAMES[name]
    planar = FFMPEG[packed][1]
    dtype = np.dtype("<u2" if "16" in planar else "u1")
    encoder = av.CodecContext.create("rawvideo", "w")
    encoder.width, encoder.height, encoder.pix_fmt = width, height, packed
    content, luma, chroma = b"", [], []
    for values in noise((3, 3, height, width), dtype):
        frame = av.VideoFrame(width, height, planar)
        planes = []
        for plane, source in zip(frame.planes, values, strict=False):
            planes.append(source[: plane.height, : plane.width])
            rows = np.frombuffer(plane, dtype).reshape(plane.height, -1)
            rows[:, : plane.width] = planes[-1]
        content += bytes(encoder.encode(frame.reformat(format=packed))[0])
        luma.append(planes[0])
        chroma.append(planes[:0:-1] if name in EXCHANGED else planes[1:])
    return content, np.array(luma), np.array(chroma)


def test_every_name_is_tested():
    assert {name.lower() for name in NAMES} == set(PIXEL_FORMATS)


@pytest.mark.parametrize("name", NAMES)
def test_planes_are_those_that_ffmpeg_packed(name, tmp_path):
    # FFmpeg leaves the last column of chroma unwritten when it packs P016 of an odd width.
    odd_widths = [] if NAMES[name] == "p016le" else [(5, 7), (1, 1)]
    for shape in (4, 6), (5, 6), *odd_widths:
        content, luma, chroma = packed_by_ffmpeg(name, *shape)
        options = {"shape": shape, "pixel_format": name}
        assert_same(as_frames(content, **options), luma)
        if chroma.size:
            frames = as_frames(content, **options, plane="uv")
            assert_same(frames, chroma)
            assert is_view(frames, np.frombuffer(content, np.uint8)) == (name not in V_FIRST)
    (tmp_path / "dump.raw").write_bytes(content)
    file = open_frames(tmp_path / "dump.raw", **options)
    assert_same(torch.stack(list(file)), luma)
    assert file.pixel_format == name.lower()


@pytest.mark.parametrize("height", [6, 8])  # with 6, V starts in the middle of a row of I420
@pytest.mark.parametrize("name", ["NV12", "NV21", "I420", "YV12", "P016", "YUYV", "YVYU", "VYUY"])
def test_chroma_of_shaped_arrays(name, height):
    content, luma, chroma = packed_by_ffmpeg(name, height, 10)
    shape = (height, 10, 2) if "422" in NAMES[name] else (height * 3 // 2, 10, 1)
    batch = np.frombuffer(content, luma.dtype).reshape(3, *shape)
    for index in 0, slice(None), slice(0), None, slice(None, None, 2):
        for array in batch, batch.squeeze():
            frames = as_frames(array[index], pixel_format=name, plane="UV")
            assert_same(frames, chroma[index])
            assert not frames.numel() or is_view(frames, batch) == (name not in V_FIRST)


@pytest.mark.parametrize("name", ["NV12", "NV21", "I420", "YV12", "YUY2", "YVYU", "UYVY"])
def test_planes_give_the_colours_of_opencv(name):
    cv2 = pytest.importorskip("cv2")
    image = noise((6, 16, 2) if "422" in NAMES[name] else (9, 16))[:, :10]
    expected = cv2.cvtColor(image, getattr(cv2, f"COLOR_YUV2RGB_{name}"))
    y = (as_frames(image, pixel_format=name).numpy() - 16.0).clip(0) * 1.164
    chroma = as_frames(image, pixel_format=name, plane="uv").numpy() - 128.0
    u, v = chroma.repeat(6 // chroma.shape[1], 1).repeat(2, 2)
    rgb = np.dstack([y + 1.596 * v, y - 0.391 * u - 0.813 * v, y + 2.018 * u])
    np.testing.assert_allclose(rgb.clip(0, 255), expected, atol=1)


@pytest.mark.parametrize("name", ["NV12", "I420", "P016", "UYVY"])
def test_chroma_of_padded_rows_is_a_view(name):
    content, luma, chroma = packed_by_ffmpeg(name, 5, 16)
    pitch = 16 if name in ("NV12", "I420") else 32
    for data in np.frombuffer(content, np.uint8), np.frombuffer(content, luma.dtype):
        frames = as_frames(data, shape=(5, 7), pitch=pitch, pixel_format=name, plane="uv")
        assert_same(frames, chroma[..., :4])
        assert is_view(frames, data)


@pytest.mark.parametrize("name", ["nv12", "yv12", "uyvy"])
@pytest.mark.slow
def test_chroma_compiles_and_exports(name):
    class Chroma(torch.nn.Module):
        def forward(self, flat, shaped):
            cut = as_frames(flat, shape=(4, 6), pixel_format=name, plane="uv")
            return cut + as_frames(shaped, pixel_format=name, plane="uv")

    shaped = torch.from_numpy(noise((2, 4, 6, 2) if name == "uyvy" else (2, 6, 6)))
    inputs = shaped.flatten().clone(), shaped
    expected = Chroma()(*inputs)
    assert torch.compile(Chroma(), fullgraph=True, backend="eager")(*inputs).equal(expected)
    assert torch.export.export(Chroma(), inputs).module()(*inputs).equal(expected)


@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_16_bit_chroma_of_an_odd_width(dtype):
    content = np.arange(7, dtype=dtype).tobytes()  # Y Y Y, then U V U V
    frames = as_frames(content, shape=(1, 3), dtype=dtype, pixel_format="p010", plane="uv")
    assert frames.tolist() == [[[[3, 5]], [[4, 6]]]]
