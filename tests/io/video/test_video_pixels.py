import av
import cv2
import numpy as np
import pytest
from PIL import Image
from videos import frame_of, read_all, reader_of, scenes, write

from torchframes.io.video.pixels import color_range, pixel_reader

HEIGHT, WIDTH = 6, 20


def noise(dtype, bits, *channels):
    shape = HEIGHT, WIDTH, *channels
    return np.random.default_rng(bits).integers(0, 2**bits, shape).astype(dtype)


def pixels(frame, color="luma"):
    return pixel_reader(av, frame, color)(frame)


def made(format, *planes):
    if format not in av.video.format.names:
        pytest.skip(f"this FFmpeg has no {format}")
    return frame_of(format, HEIGHT, WIDTH, *planes)


def weighed(rgb):
    return (rgb.astype(np.int64) @ [19595, 38470, 7471] + 32768) >> 16


@pytest.mark.parametrize(
    ("format", "dtype", "bits", "shift", "samples", "place"),
    [
        *[(f, "u1", 8, 0, 1, 0) for f in ("yuv420p", "yuva444p", "nv12", "nv21", "gray", "pal8")],
        ("bayer_rggb8", "u1", 8, 0, 1, 0),
        ("bayer_grbg16be", ">u2", 16, 0, 1, 0),
        ("gray16le", "<u2", 16, 0, 1, 0),
        ("gray16be", ">u2", 16, 0, 1, 0),
        ("gray32le", "<u4", 32, 0, 1, 0),
        ("grayf32be", ">f4", 20, 0, 1, 0),
        ("grayf16le", "<f2", 10, 0, 1, 0),
        ("yuv422p10be", ">u2", 10, 0, 1, 0),
        ("nv20le", "<u2", 10, 0, 1, 0),
        ("p010le", "<u2", 10, 6, 1, 0),
        ("p212be", ">u2", 12, 4, 1, 0),
        ("p016le", "<u2", 16, 0, 1, 0),
        ("yuv444p10msble", "<u2", 10, 6, 1, 0),
        ("yuyv422", "u1", 8, 0, 2, 0),
        ("uyvy422", "u1", 8, 0, 2, 1),
        ("y210le", "<u2", 10, 6, 2, 0),
        ("ya8", "u1", 8, 0, 2, 0),
        ("ya16be", ">u2", 16, 0, 2, 0),
        ("vyu444", "u1", 8, 0, 3, 1),
        ("xyz12le", "<u2", 12, 4, 3, 1),
        ("ayuv64le", "<u2", 16, 0, 4, 1),
        ("xv36le", "<u2", 12, 4, 4, 1),
        ("vuya", "u1", 8, 0, 4, 2),
    ],
)
def test_luma_is_as_stored(format, dtype, bits, shift, samples, place):
    values = noise(dtype, bits, samples)
    frame = made(format, (values * 2**shift).astype(dtype))
    found = pixels(frame)
    np.testing.assert_array_equal(found, values[..., place])
    assert found.dtype.name == values.dtype.name
    if shift == 0 and samples <= 2:
        assert np.shares_memory(found, np.frombuffer(frame.planes[0], "u1"))


@pytest.mark.parametrize(
    "format", ["yvyu422", "ayuv", "uyva", "vuyx", "xv30le", "v30xle", "xv48le", "y212le", "p410le"]
)
@pytest.mark.parametrize("levels", [1, 2])
def test_luma_is_where_swscale_puts_it(format, levels):
    bits = made(format).format.components[0].bits
    luma = noise("u1" if bits == 8 else "<u2", bits)
    planar = made("yuv444p" if bits == 8 else f"yuv444p{bits}le", luma)
    packed = planar.reformat(format=format)
    packed.colorspace, packed.color_range = 1, levels
    np.testing.assert_array_equal(pixels(packed), luma)


def test_luma_in_groups_of_four():
    stored = np.tile(np.array([0, 1, 2, 0, 3, 4], "u1"), (HEIGHT, WIDTH // 4))
    assert pixels(made("uyyvyy411", stored)).tolist() == [[1, 2, 3, 4] * 5] * HEIGHT


@pytest.mark.parametrize(("format", "white"), [("monob", 1), ("monow", 0)])
def test_one_bit_gives_one_for_white(format, white):
    bits = noise("u1", 1)
    frame = made(format, np.packbits(bits, axis=1))
    np.testing.assert_array_equal(pixels(frame), bits == white)
    np.testing.assert_array_equal(pixels(frame, "rgb")[1], (bits == white) * 255)


@pytest.mark.parametrize(
    ("format", "dtype", "bits", "order"),
    [
        ("rgb24", "u1", 8, [0, 1, 2]),
        ("bgr24", "u1", 8, [2, 1, 0]),
        ("argb", "u1", 8, [0, 0, 1, 2]),
        ("0bgr", "u1", 8, [0, 2, 1, 0]),
        ("bgr0", "u1", 8, [2, 1, 0, 1]),
        ("rgb48be", ">u2", 16, [0, 1, 2]),
        ("bgra64le", "<u2", 16, [2, 1, 0, 1]),
        ("rgb96le", "<u4", 32, [0, 1, 2]),
        ("gbrp", "u1", 8, None),
        ("gbrap", "u1", 8, None),
        ("gbrp10le", "<u2", 10, None),
        ("gbrp16be", ">u2", 16, None),
    ],
)
def test_rgb_coded(format, dtype, bits, order):
    rgb = noise(dtype, bits, 3)
    rgb[0, 0] = 2**bits - 1
    frame = made(format, *([rgb[..., order]] if order else [rgb[..., c] for c in (1, 2, 0)]))
    np.testing.assert_array_equal(pixels(frame, "rgb"), rgb.transpose(2, 0, 1))
    np.testing.assert_array_equal(pixels(frame), weighed(rgb))
    assert pixels(frame).dtype.name == rgb.dtype.name
    assert color_range(frame, "luma") == "full"
    if bits == 8:
        np.testing.assert_array_equal(pixels(frame), Image.fromarray(rgb).convert("L"))


def test_rgb_in_floats_and_in_fields():
    rgb = noise("<u4", 10, 3)
    floats = made("gbrpf32le", *(rgb[..., c].astype("<f4") for c in (1, 2, 0)))
    np.testing.assert_allclose(pixels(floats), rgb @ [0.299, 0.587, 0.114], atol=0.02)
    words = rgb[..., 0] << 20 | rgb[..., 1] << 10 | rgb[..., 2]
    np.testing.assert_array_equal(pixels(made("x2rgb10le", words)), weighed(rgb))
    red = made("rgb565le", np.full((HEIGHT, WIDTH), 0xF800, "<u2"))
    assert pixels(red, "rgb")[:, 0, 0].tolist() == [255, 0, 0]
    assert (pixels(red) == 76).all()


def test_a_palette_gives_indices_or_its_colors():
    indices, palette = noise("u1", 8), np.random.default_rng(0).integers(0, 256, (256, 4), "u1")
    frame = av.VideoFrame.from_ndarray((indices, palette), "pal8")  # which takes ARGB
    np.testing.assert_array_equal(pixels(frame, "rgb"), palette[indices, 1:].transpose(2, 0, 1))
    assert (color_range(frame, "luma"), color_range(frame, "rgb")) == (None, "full")


@pytest.mark.parametrize(("format", "dtype"), [("bayer_rggb8", "u1"), ("bayer_rggb16le", "<u2")])
def test_bayer_to_rgb(format, dtype):
    mosaic = np.tile(np.array([[200, 100], [100, 50]], dtype), (HEIGHT // 2, WIDTH // 2))
    scale = 257 if dtype == "<u2" else 1
    found = pixels(made(format, mosaic * scale), "rgb")[:, 2, 4] / scale
    np.testing.assert_allclose(found, [200, 100, 50], atol=2)


def test_gray_to_rgb_honours_its_range():
    frame = made("gray10le", np.tile(np.array([0, 64, 503, 940, 1000], "<u2"), (HEIGHT, 4)))
    assert pixels(frame, "rgb")[:, 0, :5].tolist() == [[0, 64, 503, 940, 1000]] * 3
    frame.color_range = 1
    assert pixels(frame, "rgb")[:, 0, :5].tolist() == [[0, 0, 513, 1023, 1023]] * 3


@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize(
    ("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (2, 0.299, 0.114), (9, 0.2627, 0.0593)]
)
def test_rgb_honours_matrix_and_range(tmp_path, bits, is_full, matrix, red, blue):
    color, top, unit = np.array([0.8, 0.3, 0.1]), 2**bits - 1, 2 ** (bits - 8)
    y = color @ [red, 1 - red - blue, blue]
    chroma = np.array([(color[2] - y) / (1 - blue), (color[0] - y) / (1 - red)]) / 2
    luma = y * top if is_full else (16 + 219 * y) * unit
    values = luma, *(128 * unit + chroma * (top if is_full else 224 * unit))
    dtype, format = ("u1", "yuv444p") if bits == 8 else ("<u2", "yuv444p10le")
    frame = made(format, *(np.full((HEIGHT, WIDTH), round(v), dtype) for v in values))
    tags = {"colorspace": str(matrix), "color_range": "pc" if is_full else "tv"}
    path = write(tmp_path / "a.mkv", [frame], "ffv1", tags)
    assert reader_of(path).color_range == ("full" if is_full else "limited")
    assert reader_of(path, color="rgb").color_range == "full"
    found = read_all(path, color="rgb")
    assert (found.shape, found.dtype) == ((1, 3, HEIGHT, WIDTH), np.dtype(dtype))
    np.testing.assert_allclose(found[0, :, 3, 3], color * top, atol=1.5 * unit)


@pytest.mark.parametrize(
    ("name", "codec", "format", "dtype", "bits"),
    [
        ("a.mkv", "ffv1", "yuv420p10le", "<u2", 10),
        ("a.mkv", "ffv1", "gray16le", "<u2", 16),
        ("a.mov", "png", "gray16be", ">u2", 16),
        ("a.avi", "rawvideo", "nv12", "u1", 8),
        ("a.y4m", "rawvideo", "gray", "u1", 8),
    ],
)
def test_lossless_files(tmp_path, name, codec, format, dtype, bits):
    luma = noise(dtype, bits, 3).transpose(2, 0, 1)
    path = write(tmp_path / name, [made(format, plane) for plane in luma], codec)
    found = read_all(path)
    np.testing.assert_array_equal(found, luma)
    assert found.dtype == np.dtype(dtype).newbyteorder("=")
    assert reader_of(path).pixel_format == format


def test_rows_stored_bottom_up(tmp_path):
    rgb = noise("u1", 8, 3)
    path = write(tmp_path / "a.avi", [made("bgr24", rgb[..., ::-1])], "rawvideo")
    # A positive height in the bitmap header means that the last row comes first.
    data = bytearray(path.read_bytes())
    at = data.index(b"strf") + 16
    data[at : at + 4] = HEIGHT.to_bytes(4, "little")
    path.write_bytes(data)
    with av.open(str(path)) as container:
        assert next(container.decode()).planes[0].line_size < 0
    np.testing.assert_array_equal(read_all(path, color="rgb")[0], rgb[::-1].transpose(2, 0, 1))


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_display_matrix(tmp_path, turns, is_mirrored):
    luma = scenes(2)
    path = write(tmp_path / "a.mp4", luma, options={"qp": "0"})
    # Clockwise, for row vectors (x, y) with y pointing down.
    matrix = np.linalg.matrix_power(np.array([[0, 1], [-1, 0]]), turns)
    matrix = matrix @ np.diag([-1 if is_mirrored else 1, 1]) * 65536
    data = bytearray(path.read_bytes())
    at = data.index(b"tkhd") + 44
    data[at : at + 20] = np.array([*matrix[0], 0, *matrix[1]], ">i4").tobytes()
    path.write_bytes(data)
    turned = np.rot90(luma, -turns, (1, 2))
    np.testing.assert_array_equal(read_all(path), turned[..., ::-1] if is_mirrored else turned)
    assert read_all(path, color="rgb").shape == (2, 3, *turned.shape[1:])
    told = reader_of(path).details.get("rotation", "0 degrees clockwise")
    assert told == f"{90 * turns} degrees clockwise" + ", then mirrored" * is_mirrored
    if not is_mirrored:
        shown = cv2.VideoCapture(str(path)).read()[1][..., 1]
        assert np.corrcoef(shown.ravel(), turned[0].ravel())[0, 1] > 0.99
