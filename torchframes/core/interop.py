"""Converts other libraries' arrays to tensors, without a copy wherever torch allows that."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from .addresses import byte_range
from .torch_private import as_tensor_in_place

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    )
}

_DLPACK_HOST_DEVICES = (1, 3)  # kDLCPU and kDLCUDAHost
_LEGACY_DEFAULT_STREAMS = (0, 1)  # the CUDA array interface says 1, but some producers write 0
# Torch has no read-only tensors, so we set this attribute on the storage, which all views share.
_READ_ONLY = "_torchframes_read_only"


class Encoding(NamedTuple):
    """How the bytes of one pixel are read."""

    dtype: torch.dtype
    swapped: bool = False  # whether the byte order is the opposite of this machine's

    @classmethod
    def from_numpy(cls, dtype: np.dtype[Any]) -> "Encoding":
        known = DTYPES.get(dtype.name)
        if known is None:
            raise TypeError(
                f"dtype {dtype} cannot be a tensor's; the dtypes that can are {', '.join(DTYPES)}. "
                "Convert with .astype(), or pick one field of a structured array."
            )
        return cls(known, not dtype.isnative)

    def __str__(self) -> str:
        return ("byte-swapped " if self.swapped else "") + str(self.dtype).removeprefix("torch.")


class _Exporter:
    """Describes memory to NumPy or torch. They keep this object alive, and with it the owner."""

    def __init__(self, owner: object, protocol: str, interface: Mapping[str, object]) -> None:
        self.owner = owner
        setattr(self, protocol, {"version": 3, **interface})


def has_type(value: object, package: str, *names: str) -> bool:
    """`isinstance` for classes of an optional package, which it does not import.

    Torch 2.11's compiler fails on `sys.modules` if a lazy module is there, so this goes by names.
    That compiler cannot list the bases of a built-in type either, so callers rule those out first.
    """
    for kind in type(value).__mro__:
        if kind.__name__ in names and kind.__module__.startswith(package):
            return True
    return False


def is_pil_image(data: object) -> bool:
    return hasattr(data, "getbands") and has_type(data, "PIL.", "Image")


def to_tensor(data: Any) -> Tensor:
    """`data` as a plain tensor with the same dimensions and values."""
    if isinstance(data, Tensor):
        return _from_tensor(data)
    if isinstance(data, np.ndarray):
        return _from_numpy(data)
    if is_pil_image(data):
        return _from_pil(data)
    # The CUDA array interface goes first, because flipped arrays cannot reach torch through
    # DLPack. But it has no code for bfloat16, which it exports as void ("V").
    interface = getattr(data, "__cuda_array_interface__", None)
    has_dlpack = hasattr(data, "__dlpack__")
    if interface is not None and not (has_dlpack and "V" in interface["typestr"]):
        return _from_cuda_array(data, interface)
    if has_dlpack:
        return _from_dlpack(data)
    if hasattr(data, "__array_interface__"):
        return _from_numpy(np.asarray(data))
    return _from_buffer(data)


def is_viewable(data: object) -> bool:
    """Whether `to_tensor` gives a view of this array, as opposed to a copy."""
    if not isinstance(data, np.ndarray) or data.size == 0:
        return True
    corner = data[(slice(2),) * data.ndim + (...,)]
    return bool(_from_numpy(corner).data_ptr() == data.ctypes.data)


def is_read_only(tensor: Tensor) -> bool:
    """Whether the tensor views memory that was read-only when `to_tensor` got it."""
    return hasattr(tensor.untyped_storage(), _READ_ONLY)


def check_writable(name: str, tensor: Tensor) -> None:
    """Raise ValueError if the tensor views read-only memory. It must be real, not fake."""
    if is_read_only(tensor):
        raise ValueError(
            f"{name} is written to, but it is a view of read-only memory, such as bytes, a "
            'read-only array or a memmap with mode="r". Pass a copy, such as tensor.clone(), or '
            'use writable memory, such as a bytearray or a memmap with mode="r+".'
        )


def decode(pixel_bytes: Tensor, encoding: Encoding) -> Tensor:
    """Read pixels from a uint8 tensor whose last dimension holds the bytes of one pixel."""
    dtype, swapped = encoding
    size = dtype.itemsize
    if dtype == torch.bool:
        return pixel_bytes.squeeze(-1) != 0  # torch takes a bool's byte to be 0 or 1
    *outer_strides, byte_stride = pixel_bytes.stride()
    offsets = (pixel_bytes.data_ptr(), int(pixel_bytes.storage_offset()), *outer_strides)
    aligned = all(offset % size == 0 for offset in offsets) and (size == 1 or byte_stride == 1)
    if aligned and not swapped:
        return pixel_bytes.view(dtype).squeeze(-1)
    native = pixel_bytes.new_empty(pixel_bytes.shape)
    word_size = size // 2 if dtype.is_complex else size  # complex numbers are swapped in halves
    if not swapped:
        native.copy_(pixel_bytes)
    elif native.is_cpu and byte_stride == 1:  # NumPy swaps several times faster than the loop
        word = np.dtype(f"u{word_size}")
        np.copyto(native.numpy().view(word), pixel_bytes.numpy().view(word.newbyteorder()))
    else:
        for byte in range(size):
            native[..., byte] = pixel_bytes[..., byte ^ (word_size - 1)]
    return native.view(dtype).squeeze(-1)


def _from_tensor(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(
            f"data is a {'nested' if tensor.is_nested else tensor.layout} tensor, but frames must "
            "be dense. Use .to_dense(), or .unbind() a nested tensor."
        )
    kind = type(tensor)
    # Subclasses that dispatch, such as fake and distributed tensors, have no memory of their own.
    if kind is Tensor or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return tensor
    return tensor.as_subclass(Tensor)


def _from_numpy(array: npt.NDArray[Any]) -> Tensor:
    if hasattr(array, "mask"):  # NumPy's masked arrays, and astropy's
        raise TypeError(
            "data is a masked array, and a tensor would lose its mask. Pass np.asarray(data), and "
            "give the op mask=as_frames(~np.ma.getmaskarray(data)), in which true means 'use'."
        )
    dtype, swapped = Encoding.from_numpy(array.dtype)
    size = array.itemsize
    address, read_only = array.__array_interface__["data"]
    strides = _normalized_strides(array.shape, array.strides, size)
    if swapped or address % size or any(stride < 0 or stride % size for stride in strides):
        array = np.array(array, dtype=array.dtype.newbyteorder("="))
        address, strides, read_only = array.ctypes.data, array.strides, False
    interface = {
        "data": (address, False),  # torch warns about read-only arrays
        "shape": array.shape,
        "strides": strides,
        "typestr": "u2" if dtype == torch.bfloat16 else array.dtype.str,
    }
    tensor = torch.from_numpy(np.asarray(_Exporter(array, "__array_interface__", interface)))
    return _mark_read_only(tensor if tensor.dtype == dtype else tensor.view(dtype), read_only)


def _mark_read_only(tensor: Tensor, read_only: bool) -> Tensor:
    if read_only:
        setattr(tensor.untyped_storage(), _READ_ONLY, True)
    return tensor


def _normalized_strides(shape: Sequence[int], strides: Sequence[int], size: int) -> tuple[int, ...]:
    """Replace negative or misaligned strides of length-1 dimensions, which would force a copy."""
    return tuple(
        size if length <= 1 and (stride < 0 or stride % size) else stride
        for length, stride in zip(shape, strides, strict=True)
    )


def _from_pil(image: Any) -> Tensor:
    if image.mode in ("P", "PA"):
        raise ValueError(
            f"data is a palette image (mode {image.mode!r}), whose pixels may stand for colours or "
            'for labels. Pass image.convert("RGB") for the colours, or np.asarray(image) for the '
            "labels."
        )
    pixels = np.array(image)
    if image.mode == "1":
        pixels = pixels.view(np.uint8) != 0  # Pillow stores true as 255, and torch needs 1
    return _from_numpy(pixels)


def _from_buffer(data: Any) -> Tensor:
    try:
        buffer = memoryview(data)
    except TypeError:
        raise TypeError(
            "data must be a tensor, a NumPy array, a PIL image, a DLPack or CUDA array, or a "
            f"buffer such as bytes, but is a {type(data).__name__}. {_conversion_advice(data)}"
        ) from None
    array = np.asarray(buffer)
    return _from_numpy(array.view(np.uint8) if array.dtype == "S1" else array)  # C's char


def _conversion_advice(data: object) -> str:
    if isinstance(data, str) or hasattr(data, "__fspath__") or hasattr(data, "read"):
        return "Read a file with open_frames(path)."
    if isinstance(data, list | tuple):
        return "Join the frames with np.stack() or torch.stack()."
    if type(data).__name__ == "PyCapsule":
        return "Pass the array that the capsule came from, or torch.from_dlpack(capsule)."
    if data is None:
        return "Check that the frame was read: OpenCV gives None when it fails."
    return "Convert it first, for example with np.asarray()."


def _from_dlpack(data: Any) -> Tensor:
    # Negative strides make some versions of torch.from_dlpack abort the process.
    if data.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES:
        try:
            array = np.from_dlpack(data)
        except (BufferError, RuntimeError):
            pass  # a dtype that NumPy lacks, such as bfloat16
        else:
            return _from_numpy(array)
    strides = getattr(data, "strides", None)
    if isinstance(strides, tuple | list) and any(stride < 0 for stride in strides):
        raise ValueError(
            f"data has strides {tuple(strides)}, but torch takes no negative strides through "
            "DLPack. Pass a contiguous copy."
        )
    return from_dlpack(data)


def _from_cuda_array(owner: object, interface: Mapping[str, Any]) -> Tensor:
    """Torch's own reader refuses read-only and flipped arrays and misreads big-endian ones."""
    if interface.get("mask") is not None:
        raise TypeError(
            "data is a CUDA array with a mask, which a tensor would lose. Pass the array without "
            "it here, and give the mask to the op as mask=."
        )
    encoding = Encoding.from_numpy(np.dtype(interface["typestr"]))
    size = encoding.dtype.itemsize
    shape = tuple(interface["shape"])
    if 0 in shape:
        return torch.empty(shape, dtype=encoding.dtype, device="cuda")
    packed = [size * math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    strides = _normalized_strides(shape, interface.get("strides") or packed, size)
    address, read_only = interface["data"]
    span = byte_range(address, shape, strides, size)
    memory = cuda_bytes(owner, span.start, len(span), read_only)

    producer = _producer_stream(interface.get("stream"), memory.device)
    if producer is not None:
        torch.cuda.current_stream(memory.device).wait_stream(producer)
    pixel_bytes = memory.as_strided((*shape, size), (*map(abs, strides), 1))
    flipped = [dim for dim, stride in enumerate(strides) if stride < 0]
    if flipped:
        pixel_bytes = pixel_bytes.flip(flipped)
    if encoding.dtype == torch.bool:
        tensor = pixel_bytes.view(torch.bool).squeeze(-1)
    else:
        tensor = decode(pixel_bytes, encoding)
    if producer is not None and tensor.data_ptr() != span.start:
        # The copy does not keep the owner alive, so make the owner's stream wait for it before the
        # memory can be reused.
        producer.wait_stream(torch.cuda.current_stream(memory.device))
    return tensor


def host_bytes(owner: object, address: int, nbytes: int, read_only: bool = False) -> Tensor:
    """A uint8 tensor on host memory at `address`, which keeps `owner` alive."""
    interface = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1"}
    array = np.asarray(_Exporter(owner, "__array_interface__", interface))
    return _mark_read_only(torch.from_numpy(array), read_only)


def cuda_bytes(owner: object, address: int, nbytes: int, read_only: bool = False) -> Tensor:
    """A uint8 tensor on CUDA memory at `address`, which keeps `owner` alive."""
    interface = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1"}
    exporter = _Exporter(owner, "__cuda_array_interface__", interface)
    return _mark_read_only(as_tensor_in_place(exporter), read_only)


def _producer_stream(handle: int | None, device: torch.device) -> torch.cuda.Stream | None:
    """The stream on which a CUDA array is being written, or None if it needs no waiting for."""
    if handle is None:
        return None
    if handle in _LEGACY_DEFAULT_STREAMS:
        stream = torch.cuda.default_stream(device)
    else:
        stream = torch.cuda.ExternalStream(handle, device)
    return None if stream.cuda_stream == torch.cuda.current_stream(device).cuda_stream else stream
