"""`as_frames` on DLPack objects and CUDA arrays."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from arrays import GRAY, UNVIEWABLE, VIEWABLE, assert_same, encode, is_view, noise, read_only

from torchframes.core import interop
from torchframes.core.frames import as_frames

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning")


class DLPackOnly:
    def __init__(self, source):
        self.source = source

    def __dlpack__(self, **options):
        return self.source.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()


class CudaArray:
    def __init__(self, source, interface, **changes):
        self.source = source
        self.__cuda_array_interface__ = {**interface, **changes}


class TestDLPack:
    def test_view(self):
        source = noise((4, 6), "u2")[:, 1::2]
        assert_same(as_frames(DLPackOnly(source)), source)
        assert is_view(as_frames(DLPackOnly(source)), source)

    def test_flipped(self):
        source = noise((4, 6), "u2")[::-1]
        assert_same(as_frames(DLPackOnly(source)), source)

    def test_bfloat16_even_beside_a_cuda_array_interface(self):
        source = torch.ones(2, 3, dtype=torch.bfloat16)
        wrapper = DLPackOnly(source)
        wrapper.__cuda_array_interface__ = {"typestr": "<V2"}
        frames = as_frames(wrapper)
        assert (frames.dtype, frames.data_ptr()) == (torch.bfloat16, source.data_ptr())

    def test_flipped_on_a_device_is_refused(self):
        wrapper = DLPackOnly(SimpleNamespace(__dlpack_device__=lambda: (2, 0)))
        wrapper.strides = (-4, 1)
        with pytest.raises(ValueError, match=r"\(-4, 1\).*contiguous copy"):
            as_frames(wrapper)


class TestCudaArrayInterfaceOnHostMemory:
    """Everything but CUDA itself: host memory and recorded waits stand in for it."""

    @pytest.fixture(autouse=True)
    def host_memory(self, monkeypatch):
        def as_tensor(exporter):
            interface = exporter.__cuda_array_interface__
            assert interface["data"][1] is False
            return torch.from_numpy(
                np.asarray(interop._Exporter(exporter, "__array_interface__", interface))
            )

        monkeypatch.setattr(torch, "as_tensor", as_tensor)

    @pytest.mark.parametrize("dtype", ["?", "u1", "u2", "f4", "c8"])
    @pytest.mark.parametrize("name", [*VIEWABLE, *UNVIEWABLE])
    def test_any_strides_and_byte_order(self, name, dtype):
        source = {**VIEWABLE, **UNVIEWABLE}[name](noise((3, 5, 7), dtype))
        frames = as_frames(CudaArray(source, source.__array_interface__))
        assert_same(frames, source)
        assert is_view(frames, source) == is_view(as_frames(source), source)

    def test_a_read_only_array_stays_read_only(self):
        source = read_only(noise((4, 5), "u2"))
        for array, expected in (source, True), (source[::-1], False), (source.copy(), False):
            frames = as_frames(CudaArray(array, array.__array_interface__))
            assert interop.is_read_only(frames) == expected

    def test_owner_lives_exactly_as_long_as_the_view(self):
        source = noise((4, 5))
        wrapper = CudaArray(source, source.__array_interface__)
        owner, frames = weakref.ref(wrapper), as_frames(wrapper)
        del wrapper
        assert owner() is not None
        del frames
        assert owner() is None

    def test_mask_is_refused(self):
        with pytest.raises(TypeError, match="mask="):
            as_frames(CudaArray(GRAY, GRAY.__array_interface__, mask=GRAY))

    @pytest.mark.parametrize(
        ("current", "producer", "step", "expected_waits"),
        [
            (0, None, 1, []),
            (0, 1, 1, []),
            (64, 64, -1, []),
            (64, 1, 1, [(64, 0)]),
            (0, 2, 1, [(0, 2)]),
            (0, 64, 1, [(0, 64)]),
            (0, 64, -1, [(0, 64), (64, 0)]),
        ],
    )
    def test_streams(self, monkeypatch, current, producer, step, expected_waits):
        waits = []

        def stream(handle, device=None):
            return SimpleNamespace(
                cuda_stream=handle,
                wait_stream=lambda other: waits.append((handle, other.cuda_stream)),
            )

        monkeypatch.setattr(torch.cuda, "ExternalStream", stream)
        monkeypatch.setattr(torch.cuda, "default_stream", lambda device: stream(0))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream(current))
        as_frames(CudaArray(GRAY, GRAY[::step].__array_interface__, stream=producer))
        assert waits == expected_waits


def uploaded(source):
    """A CUDA array with the offset, strides, byte order and read-only flag of a NumPy view."""
    base = source
    while base.base is not None:
        base = base.base
    memory = torch.frombuffer(bytearray(base.tobytes()), dtype=torch.uint8).cuda()
    address, is_read_only = source.__array_interface__["data"]
    data = (memory.data_ptr() + address - base.ctypes.data, is_read_only)
    return CudaArray(memory, source.__array_interface__, data=data)


@pytest.mark.cuda
class TestCuda:
    @pytest.mark.parametrize("name", [*VIEWABLE, *UNVIEWABLE])
    def test_any_strides_and_byte_order(self, name):
        source = {**VIEWABLE, **UNVIEWABLE}[name](noise((3, 5, 7), "u2"))
        wrapper = uploaded(source)
        frames = as_frames(wrapper)
        assert frames.is_cuda
        assert_same(frames, source)
        shared = frames.data_ptr() == wrapper.__cuda_array_interface__["data"][0]
        assert shared == (name in VIEWABLE)

    def test_a_read_only_array_stays_read_only(self):
        assert interop.is_read_only(as_frames(uploaded(read_only(noise((4, 5))))))
        assert not interop.is_read_only(as_frames(uploaded(noise((4, 5)))))

    def test_default_device_causes_no_copy(self):
        wrapper = uploaded(GRAY)
        with torch.device("cpu"):
            assert as_frames(wrapper).data_ptr() == wrapper.source.data_ptr()

    def test_owner_stays_alive(self):
        wrapper = uploaded(GRAY)
        owner, frames = weakref.ref(wrapper), as_frames(wrapper)
        del wrapper
        gc.collect()
        assert owner() is not None
        assert_same(frames, GRAY)

    @pytest.mark.parametrize("legacy", [False, True])
    def test_waits_for_the_producer(self, legacy):
        memory = torch.empty(4, 5, device="cuda").fill_(0)  # loads the kernel, which would wait
        producer = torch.cuda.default_stream() if legacy else torch.cuda.Stream()
        consumer = torch.cuda.Stream()
        handle = 1 if legacy else producer.cuda_stream
        wrapper = CudaArray(memory, memory.__cuda_array_interface__, version=3, stream=handle)
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            torch.cuda._sleep(200_000_000)
            memory.fill_(7)
        with torch.cuda.stream(consumer):
            assert as_frames(wrapper).cpu().eq(7).all()

    def test_per_thread_stream(self):
        wrapper = uploaded(GRAY)
        wrapper.__cuda_array_interface__["stream"] = 2
        assert_same(as_frames(wrapper), GRAY)

    def test_cupy(self):
        cupy = pytest.importorskip("cupy")
        source = noise((4, 6, 3), "u2")
        on_device = cupy.asarray(source)
        for wrapper in (on_device, DLPackOnly(on_device)):
            frames = as_frames(wrapper, layout="HWC")
            assert frames.data_ptr() == on_device.data.ptr
            assert_same(frames, source.transpose(2, 0, 1))
        assert_same(as_frames(on_device[::-1, :, ::-1]), source[::-1, :, ::-1])
        assert as_frames(on_device[:0]).is_cuda
        assert_same(as_frames(on_device[:0]), source[:0])

    @pytest.mark.parametrize("dtype", ["<u2", ">u2"])
    def test_flat_bytes(self, dtype):
        luma = noise((2, 5, 7), dtype)
        flat = torch.frombuffer(bytearray(encode(luma, "p010", 32)), dtype=torch.uint8).cuda()
        frames = as_frames(flat, shape=(5, 7), pitch=32, pixel_format="p010", dtype=dtype)
        assert frames.is_cuda
        assert_same(frames, luma)
