import array
import ctypes
import gc
import mmap
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from arrays import (
    COLOUR,
    FLAT,
    GRAY,
    UNVIEWABLE,
    VIEWABLE,
    assert_same,
    encode,
    is_view,
    noise,
    read_only,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from torchframes import open_frames
from torchframes.core.frames import as_frames

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning")

NUMPY_DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]


class TestTensors:
    def test_plain_tensor_is_returned_as_it_is(self):
        frames = torch.zeros(2, 3)
        assert as_frames(frames) is frames
        assert as_frames(frames, layout="HW", dtype=np.float32) is frames

    def test_subclass_becomes_plain_and_keeps_its_history(self):
        tv_tensors = pytest.importorskip("torchvision.tv_tensors")
        leaf = torch.ones(3, 4, 5, requires_grad=True)
        image = tv_tensors.Image(leaf * 2)
        frames = as_frames(image)
        assert type(frames) is torch.Tensor
        assert frames.data_ptr() == image.data_ptr()
        frames.sum().backward()
        assert leaf.grad.eq(2).all()

    def test_gradient_reaches_pixels_but_not_padding(self):
        flat = torch.nn.Parameter(torch.ones(12))
        as_frames(flat, shape=(2, 2), pitch=12, dtype=torch.float32).sum().backward()
        assert flat.grad.tolist() == [1, 1, 0] * 4

    def test_device_is_kept(self):
        flat = torch.empty(48, dtype=torch.uint8, device="meta")
        frames = as_frames(flat, shape=(2, 4), dtype=">u2")
        assert (frames.device.type, frames.shape) == ("meta", (3, 2, 4))

    def test_compiles_and_exports(self):
        class Luma(torch.nn.Module):
            def forward(self, flat, colour):
                luma = as_frames(flat, shape=(4, 6), pitch=8, pixel_format="nv12")
                return luma + as_frames(colour, layout="HWC")

        inputs = torch.from_numpy(noise(48)), torch.from_numpy(noise((4, 6, 3)))
        expected = inputs[0].view(6, 8)[:4, :6] + inputs[1].permute(2, 0, 1)
        assert torch.compile(Luma(), fullgraph=True, backend="eager")(*inputs).equal(expected)
        assert torch.export.export(Luma(), inputs).module()(*inputs).equal(expected)

    @pytest.mark.parametrize("shape", [(4, 5, 3), (2, 4, 5, 3), (2, 2, 4, 5, 1)])
    def test_channels_move_forward(self, shape):
        source = noise(shape)
        frames = as_frames(source, layout="HWC")
        assert_same(frames, np.moveaxis(source, -1, -3))
        assert is_view(frames, source)
        assert_same(as_frames(source, layout="CHW"), source)


class TestNumpy:
    @pytest.mark.parametrize("dtype", [*NUMPY_DTYPES, np.longlong, np.ulonglong])
    def test_every_dtype_is_viewed(self, dtype):
        source = noise((3, 4), dtype)
        assert_same(as_frames(source), source)
        assert is_view(as_frames(source), source)

    @pytest.mark.parametrize("arrange", VIEWABLE.values(), ids=VIEWABLE)
    def test_views(self, arrange):
        source = arrange(noise((3, 5, 7), "u2"))
        assert_same(as_frames(source), source)
        assert is_view(as_frames(source), source)

    @pytest.mark.parametrize("dtype", ["u2", "f4", "c8"])
    @pytest.mark.parametrize("arrange", UNVIEWABLE.values(), ids=UNVIEWABLE)
    def test_flipped_big_endian_and_misaligned_arrays_are_copied(self, arrange, dtype):
        source = arrange(noise((3, 5, 7), dtype))
        frames = as_frames(source)
        assert_same(frames, source)
        assert not is_view(frames, source)

    def test_empty_batch(self):
        source = noise((0, 4, 5), "u2")[..., ::-1]
        assert_same(as_frames(source), source)

    def test_bfloat16(self):
        ml_dtypes = pytest.importorskip("ml_dtypes")
        frames = as_frames(np.array([[1.5, -2.0]], ml_dtypes.bfloat16)[:, ::-1])
        assert (frames.dtype, frames.tolist()) == (torch.bfloat16, [[-2.0, 1.5]])

    def test_read_only_memmap(self, tmp_path):
        source = noise((3, 4, 5), "u2")
        source.tofile(tmp_path / "stack.raw")
        mapped = np.memmap(tmp_path / "stack.raw", mode="r")
        frames = as_frames(mapped, shape=(4, 5), dtype=np.uint16)
        assert is_view(frames, mapped)
        assert not mapped.flags.writeable
        del mapped
        gc.collect()
        assert_same(frames, source)

    def test_array_interface(self):
        source = noise((4, 5))
        wrapper = SimpleNamespace(__array_interface__=source.__array_interface__)
        assert is_view(as_frames(wrapper), source)

    def test_owner_lives_exactly_as_long_as_the_view(self):
        source = read_only(noise((4, 5)))
        owner, frames = weakref.ref(source), as_frames(source)
        del source
        assert owner() is not None
        del frames
        assert owner() is None

    def test_fresh_process_gives_no_warning_and_loads_no_pillow(self):
        # Torch warns about read-only memory only once in a process.
        program = (
            "import sys, warnings, torch; from torchframes.core.frames import as_frames;"
            "warnings.simplefilter('error'); as_frames(bytes(6), shape=(2, 3));"
            "assert 'PIL' not in sys.modules"
        )
        subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])


class TestPil:
    @pytest.fixture
    def pil(self):
        return pytest.importorskip("PIL.Image")

    @pytest.mark.parametrize(
        ("mode", "dtype"),
        [("L", "u1"), ("I;16", "<u2"), ("I;16B", ">u2"), ("I", "i4"), ("F", "f4")],
    )
    def test_one_band(self, pil, mode, dtype):
        source = noise((4, 5), dtype)
        image = pil.frombytes(mode, (5, 4), source.tobytes())
        assert_same(as_frames(image), source)
        assert_same(as_frames(image, layout="HWC"), source[None])

    @pytest.mark.parametrize("layout", [None, "HWC"])
    @pytest.mark.parametrize("mode", ["LA", "RGB", "RGBA", "CMYK", "YCbCr"])
    def test_bands_come_first(self, pil, mode, layout):
        image = pil.frombytes(mode, (5, 4), noise(20 * pil.getmodebands(mode)).tobytes())
        assert_same(as_frames(image, layout=layout), np.stack(image.split()))

    def test_bilevel_pixels_are_valid_bools(self, pil):
        frames = as_frames(pil.frombytes("1", (3, 1), bytes([0b10100000])))
        assert frames.dtype == torch.bool
        assert frames.view(torch.uint8).tolist() == [[1, 0, 1]]

    @pytest.mark.parametrize("mode", ["P", "PA"])
    def test_palette_is_refused_with_both_readings(self, pil, mode):
        with pytest.raises(ValueError, match=r'convert\("RGB"\).*np.asarray'):
            as_frames(pil.new(mode, (5, 4)))

    @pytest.mark.parametrize(
        ("name", "value"), [("shape", (4, 5)), ("layout", "CHW"), ("pixel_format", "gray8")]
    )
    def test_options_that_do_not_apply(self, pil, name, value):
        with pytest.raises(ValueError, match=f"{name}=.* does not apply to a PIL image"):
            as_frames(pil.new("RGB", (5, 4)), **{name: value})


def anonymous_map(content):
    memory = mmap.mmap(-1, len(content))
    memory.write(content)
    return memory


BUFFERS = {
    "bytes": bytes,
    "bytearray": bytearray,
    "memoryview": memoryview,
    "mmap": anonymous_map,
    "c_ubyte": lambda content: (ctypes.c_ubyte * len(content)).from_buffer_copy(content),
    "c_byte": lambda content: (ctypes.c_byte * len(content)).from_buffer_copy(content),
    "c_char": lambda content: ctypes.create_string_buffer(content, len(content)),
}


class TestFlatData:
    @pytest.mark.parametrize("dtype", ["u1", "u2"])
    @pytest.mark.parametrize("wrap", BUFFERS.values(), ids=BUFFERS)
    def test_buffers_are_viewed(self, wrap, dtype):
        source = noise((3, 4, 5), dtype)
        buffer = wrap(source.tobytes())
        frames = as_frames(buffer, shape=(4, 5), dtype=dtype)
        assert_same(frames, source)
        assert is_view(frames, np.frombuffer(buffer, np.uint8))

    def test_bytes_are_unsigned_and_one_frame_keeps_its_time_dimension(self):
        assert as_frames(bytes([200] * 2), shape=(1, 2)).tolist() == [[[200, 200]]]

    def test_typed_buffers_keep_their_type(self):
        expected = np.array([[1, 40000]], np.uint16)
        assert_same(as_frames(array.array("H", [1, 40000]), shape=(1, 2)), expected[None])
        assert_same(as_frames((ctypes.c_uint16 * 2 * 1)((1, 40000))), expected)

    def test_viewed_buffer_cannot_be_unmapped(self):
        memory = anonymous_map(bytes(6))
        frames = as_frames(memory, shape=(2, 3))
        with pytest.raises(BufferError):
            memory.close()
        del frames
        memory.close()

    def test_row_padding_is_not_counted(self):
        rows = np.zeros((32, 128), np.uint8)
        rows[:, :32] = 16
        frames = as_frames(rows.tobytes(), shape=(32, 32), pitch=128)
        assert frames.shape == (1, 32, 32)
        assert frames.float().mean() == 16

    @settings(max_examples=300, deadline=None)
    @given(
        dtype=st.sampled_from([order + name for order in "<>" for name in NUMPY_DTYPES[1:]]),
        sizes=st.tuples(st.integers(0, 3), *[st.integers(1, 4)] * 3),
        layout=st.sampled_from([None, "HWC", "CHW"]),
        padding=st.sampled_from([0, 1, 2, 3, 16]),
        header=st.sampled_from([0, 1, 2, 16]),
        wrap=st.sampled_from([np.asarray, torch.from_numpy]),
    )
    def test_any_geometry(self, dtype, sizes, layout, padding, header, wrap):
        count, channels, height, width = sizes
        shape = tuple({"C": channels, "H": height, "W": width}[name] for name in layout or "HW")
        source = noise((count, *shape), dtype)
        row_bytes = width * source.itemsize * (channels if layout == "HWC" else 1)
        rows = source.reshape(-1).view(np.uint8).reshape(-1, row_bytes)
        padded = np.pad(rows, ((0, 0), (0, padding)), constant_values=255)
        memory = np.concatenate([np.zeros(header, np.uint8), padded.reshape(-1)])
        frames = as_frames(
            wrap(memory)[header:],
            shape=shape,
            dtype=dtype,
            layout=layout,
            pitch=row_bytes + padding,
        )
        assert_same(frames, np.moveaxis(source, -1, 1) if layout == "HWC" else source)
        if count and source.dtype.isnative and header % 16 == padding % 16 == 0:
            assert is_view(frames, memory)

    def test_strided_flat_data(self):
        source = noise(48)[::2]
        assert is_view(as_frames(source, shape=(2, 3)), source)
        assert_same(as_frames(source, shape=(2, 3)), source.reshape(4, 2, 3))

    @pytest.mark.parametrize("dtype", ["<u2", ">u2", ">f8", ">c8"])
    def test_strided_flat_bytes(self, dtype):
        source = noise((2, 2, 3), dtype)
        every_other = np.repeat(source.view(np.uint8), 2)[::2]
        assert_same(as_frames(every_other, shape=(2, 3), dtype=dtype), source)

    def test_pitch_that_splits_the_items_of_typed_data(self):
        memory = np.array([1, 2, 0, 3, 4, 0], np.uint8).view("<u2")
        assert as_frames(memory, shape=(2, 1), pitch=3).tolist() == [[[0x0201], [0x0403]]]

    @pytest.mark.parametrize("dtype", [None, ">u2", torch.uint16])
    def test_big_endian_array_is_swapped_once(self, dtype):
        source = noise(12, ">u2")
        assert_same(as_frames(source, shape=(2, 3), dtype=dtype), source.reshape(2, 2, 3))

    def test_dtypes_that_need_care(self):
        assert as_frames(b"\xc0\x3f", shape=(1, 1), dtype=torch.bfloat16).item() == 1.5
        mask = as_frames(b"\x00\xff", shape=(1, 2), dtype=torch.bool)
        assert mask.view(torch.uint8).tolist() == [[[0, 1]]]


class TestPixelFormats:
    @pytest.mark.parametrize("pitch", [None, 32])
    @pytest.mark.parametrize("shape", [(4, 6), (5, 7), (1, 1)])
    @pytest.mark.parametrize("name", ["nv12", "i420", "yuyv", "uyvy", "p010", "gray8", "gray16"])
    def test_luma_of_flat_data_is_a_view(self, name, shape, pitch):
        luma = noise((3, *shape), "<u2" if name in ("p010", "gray16") else "u1")
        content = encode(luma, name, pitch)
        frames = as_frames(content, shape=shape, pitch=pitch, pixel_format=name)
        assert_same(frames, luma)
        assert is_view(frames, np.frombuffer(content, np.uint8))

    @pytest.mark.parametrize(
        ("name", "shape"),
        [("nv12", (12, 10)), ("i420", (12, 10)), ("yuyv", (8, 10, 2)), ("uyvy", (8, 10, 2))],
    )
    def test_luma_matches_opencv(self, name, shape):
        cv2 = pytest.importorskip("cv2")
        batch = noise((3, *shape))
        code = getattr(cv2, f"COLOR_YUV2GRAY_{name.upper()}")
        expected = np.stack([cv2.cvtColor(frame, code) for frame in batch])
        assert_same(as_frames(batch[0], pixel_format=name), expected[0])
        assert_same(as_frames(batch, pixel_format=name), expected)
        assert_same(as_frames(batch.reshape(1, -1), shape=(8, 10), pixel_format=name), expected)
        assert is_view(as_frames(batch, pixel_format=name), batch)

    def test_shaped_planes(self):
        source = noise((6, 8), "u2")
        assert_same(as_frames(source, pixel_format="p010"), source[:4])
        assert_same(as_frames(source[..., None], pixel_format="p010"), source[:4])
        assert_same(as_frames(source[..., None], pixel_format="gray16"), source)

    def test_big_endian_gray16(self):
        frames = as_frames(b"\x01\x02", shape=(1, 1), pixel_format="gray16", dtype=">u2")
        assert frames.item() == 0x0102

    def test_names_in_any_case(self):
        source = noise((6, 8, 2))
        assert_same(as_frames(source, pixel_format="UYVY "), source[..., 1])
        assert_same(as_frames(source, layout="hwc", dtype="UInt8"), source.transpose(2, 0, 1))

    def test_real_camera_file(self, shared_data):
        cv2 = pytest.importorskip("cv2")
        mapped = np.memmap(shared_data("CiscoVT2people_320x192_12fps.yuv"), mode="r")
        frames = as_frames(mapped, shape=(192, 320), pixel_format="i420")
        stored = mapped.reshape(9, 288, 320)
        assert_same(frames, np.stack([cv2.cvtColor(f, cv2.COLOR_YUV2GRAY_I420) for f in stored]))
        assert is_view(frames, mapped)


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (None, {}, TypeError, "NoneType.*Check that the frame was read"),
        ("video.yuv", {}, TypeError, "is a str.*open_frames"),
        ([GRAY], {}, TypeError, "is a list.*np.stack"),
        (GRAY.__dlpack__(), {}, TypeError, "torch.from_dlpack"),
        (np.ma.masked_less(GRAY, 9), {}, TypeError, "masked array.*mask="),
        (GRAY.astype(object), {}, TypeError, "dtype object.*uint8.*astype"),
        (torch.eye(2).to_sparse(), {}, TypeError, "sparse_coo.*to_dense"),
        (FLAT, {}, ValueError, r"\(48,\) is flat.*shape=\(H, W\)"),
        (GRAY, {"layout": "NHWC"}, ValueError, "'HWC', 'CHW' or 'HW', but is 'NHWC'"),
        (GRAY, {"layout": torch.strided}, TypeError, "but is torch.strided"),
        (GRAY, {"layout": "HWC"}, ValueError, r"at least 3 dimensions.*\(6, 8\)"),
        (GRAY, {"pitch": 8}, ValueError, "pitch=8 needs shape"),
        (GRAY, {"dtype": torch.float32}, ValueError, r"float32.*holds uint8.*\.to\(dtype\)"),
        (COLOUR, {"shape": (6, 6)}, ValueError, r"already has shape \(6, 6, 3\)"),
        (FLAT, {"shape": (4, 5)}, ValueError, "48 bytes.*frames of 20 bytes.* 8 bytes are left"),
        (FLAT, {"shape": (8, 8)}, ValueError, "48 bytes are left over after 0 whole frames"),
        (FLAT, {"shape": (2, 4, 6)}, ValueError, r'must be \(H, W\).*layout="HWC"'),
        (FLAT, {"shape": (6, 8), "layout": "HWC"}, ValueError, r"must be \(H, W, C\)"),
        (FLAT, {"shape": (0, 8)}, ValueError, r"positive, but is \(0, 8\)"),
        (FLAT, {"shape": (-1, 8)}, ValueError, r"positive, but is \(-1, 8\)"),
        (FLAT, {"shape": 48}, TypeError, "sequence of integers, but is 48"),
        (FLAT, {"shape": "8x6"}, TypeError, "but is '8x6'.*rows first"),
        (FLAT, {"shape": (6.0, 8)}, TypeError, "sequence of integers"),
        (FLAT, {"shape": (True, 8)}, TypeError, "sequence of integers"),
        (FLAT, {"shape": {8, 6}}, TypeError, "sequence of integers"),
        (FLAT, {"shape": (2, 4), "pitch": 8.0}, TypeError, "pitch.*but is 8.0"),
        (FLAT, {"shape": (2, 4), "pitch": 0}, ValueError, "at least the 4 bytes.*but is 0"),
        (FLAT, {"shape": (2, 4), "pitch": 6, "dtype": "u2"}, ValueError, "bytes, not pixels"),
        (FLAT, {"shape": (2, 4), "dtype": "uint12"}, TypeError, "uint16.*but is 'uint12'"),
        (FLAT, {"shape": (2, 4), "dtype": torch.qint8}, TypeError, "but is torch.qint8"),
        (noise(8, "f4"), {"shape": (2, 4), "dtype": "u1"}, ValueError, "holds float32"),
        (noise(8, "u2"), {"shape": (2, 4), "dtype": ">u2"}, ValueError, "byte-swapped uint16"),
        (GRAY, {"pixel_format": "rgb24"}, ValueError, "nv12, nv21, i420.*'rgb24'.*HWC"),
        (GRAY, {"plane": "uv"}, ValueError, "plane='uv' needs a pixel_format"),
        (GRAY, {"pixel_format": "Mono8", "plane": "uv"}, ValueError, "'mono8'.*has no chroma"),
        (GRAY, {"pixel_format": "nv12", "plane": "u"}, ValueError, "'y' or 'uv', but is 'u'"),
        (GRAY, {"pixel_format": "nv12", "plane": 1}, TypeError, "'y' or 'uv', but is 1"),
        (GRAY[:5], {"pixel_format": "nv12", "plane": "uv"}, ValueError, "even H and W"),
        (noise((4, 5, 2)), {"pixel_format": "yuyv", "plane": "uv"}, ValueError, "even W"),
        (GRAY, {"pixel_format": 12}, TypeError, "but is 12"),
        (GRAY, {"pixel_format": "p010"}, ValueError, "'p010' needs uint16.*holds uint8"),
        (GRAY, {"pixel_format": "nv12", "dtype": "u2"}, ValueError, "uint16 conflicts"),
        (GRAY, {"pixel_format": "nv12", "layout": "HWC"}, ValueError, "'HWC' conflicts"),
        (GRAY, {"pixel_format": "yuyv"}, ValueError, r"\(\.\.\., H, W, 2\).*reshape"),
        (GRAY[:5], {"pixel_format": "nv12"}, ValueError, r"H \* 3 / 2.*\(5, 8\)"),
        (GRAY[:, :7], {"pixel_format": "i420"}, ValueError, "even H and W"),
        (GRAY.reshape(1, -1), {"pixel_format": "gray8"}, ValueError, "is flat"),
        (COLOUR, {"pixel_format": "gray8"}, ValueError, "without channels.*HWC"),
        (noise((6, 6, 4)), {"pixel_format": "nv12"}, ValueError, "colour image"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else type(value).__name__,
)
def test_bad_arguments(data, options, error, message):
    with pytest.raises(error, match=message):
        as_frames(data, **options)


def test_an_opened_file_is_told_how_to_be_read(tmp_path):
    np.save(tmp_path / "stack.npy", np.zeros((3, 4, 5), np.uint8))
    with pytest.raises(TypeError, match=r"map_chunks.*data\.read\(\)"):
        as_frames(open_frames(tmp_path / "stack.npy"))
