"""Calls into NVIDIA's NPP, which comes with the CUDA toolkit. Without it they raise `OSError`."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_int, c_void_p
from typing import Any

import torch


def _structure(*types: Any) -> Any:
    fields = [(f"field{i}", kind) for i, kind in enumerate(types)]
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


Size, Rect = _structure(c_int, c_int), _structure(*[c_int] * 4)
StreamContext = _structure(c_void_p, *[c_int] * 4, ctypes.c_size_t, *[c_int] * 4)


@functools.cache
def load(library: str, name: str) -> Callable[..., None]:
    """The function, on the default stream. It takes all its arguments but the stream's context."""
    function = getattr(ctypes.CDLL(f"/usr/local/cuda/lib64/lib{library}.so"), name)
    gpu = torch.cuda.get_device_properties(0)
    limits = gpu.multi_processor_count, gpu.max_threads_per_multi_processor, 1024
    context = StreamContext(None, 0, *limits, gpu.shared_memory_per_block, gpu.major, gpu.minor)

    def call(*arguments: Any) -> None:
        if status := function(*arguments, context):
            raise RuntimeError(f"{name} gave the status {status}")

    return call
