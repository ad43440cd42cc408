"""Launches a compiled kernel through the CUDA driver, with its arguments packed once.

Triton's launcher converts every argument on every call, which takes longer than our kernels do on
one frame.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

# In these releases a kernel takes its run-time arguments in order, then two scratch pointers.
KNOWN_RELEASES = ("3.6", "3.7", "3.8", "3.9")
SCRATCH_POINTERS = 2
PROGRAMMATIC_STREAM_SERIALIZATION = 6  # a CUlaunchAttributeID


class _Attribute(ctypes.Structure):
    """CUlaunchAttribute."""

    _fields_ = (("id", ctypes.c_int), ("value", ctypes.c_int64 * 8))


class _Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


@functools.cache
def _launch_function() -> Callable[..., int] | None:
    try:
        return ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx
    except (OSError, AttributeError):
        return None


def can_launch(compiled: Any) -> bool:
    """Whether `PackedLaunch` knows how to call this `CompiledKernel`."""
    return (
        ".".join(triton.__version__.split(".")[:2]) in KNOWN_RELEASES
        and not torch.version.hip
        and hasattr(torch._C, "_cuda_getDevice")
        and hasattr(torch._C, "_cuda_getCurrentRawStream")
        and not compiled.metadata.global_scratch_size
        and not compiled.metadata.profile_scratch_size
        and _launch_function() is not None
    )


class PackedLaunch(threading.local):
    """One kernel's launch. Each thread that uses it gets argument memory of its own."""

    def __init__(
        self,
        compiled: Any,
        device: int,
        programs: int,
        pointers: int,
        integers: Sequence[int],
        overlaps: bool,
    ) -> None:
        """With `overlaps`, the kernel may start early and must call `await_earlier_kernels`."""
        values = [0] * pointers + list(integers) + [0] * SCRATCH_POINTERS
        # The host is little-endian, so a 32-bit parameter reads its value from a 64-bit slot.
        slots = (ctypes.c_uint64 * len(values))(*values)
        first = ctypes.addressof(slots)
        parameters = (ctypes.c_void_p * len(values))(*range(first, first + 8 * len(values), 8))
        config = _Config(
            grid=(programs, 1, 1),
            block=(32 * compiled.metadata.num_warps, 1, 1),
            shared_bytes=compiled.metadata.shared,
            attributes=ctypes.pointer(_Attribute(PROGRAMMATIC_STREAM_SERIALIZATION, (1,))),
            attribute_count=overlaps,
        )
        arguments = ctypes.byref(config), ctypes.c_void_p(compiled.function), parameters, None
        self._compiled = compiled  # keeps the module loaded
        self._state: tuple[Any, ...] = device, slots, config, _launch_function(), arguments

    def run(self, tensors: Sequence[torch.Tensor | None], leading: Sequence[int] = ()) -> bool:
        """Launch on the current stream, or do nothing and return False. A None is skipped."""
        device, slots, config, launch, arguments = self._state
        if torch._C._cuda_getDevice() != device:
            return False
        slot = 0
        for tensor in tensors:
            if tensor is not None:
                slots[slot] = tensor.data_ptr()
                slot += 1
        if leading:
            slots[slot : slot + len(leading)] = leading
        config.stream = torch._C._cuda_getCurrentRawStream(device)
        return not launch(*arguments)
