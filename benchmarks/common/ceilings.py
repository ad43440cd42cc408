"""The fastest plain passes that we know over a flat uint8 tensor. The best one is the ceiling."""

import functools
from collections.abc import Callable
from typing import Any

import torch

Reader = Callable[[torch.Tensor], object]


def _cpu_readers() -> dict[str, Reader]:
    import numba

    # One core fetches faster from several places at once than from one.
    def compile_reader(streams: int) -> Reader:
        @numba.njit
        def read(words: Any) -> Any:
            length = len(words) // streams
            seen = numba.uint64(0)
            for i in range(length):
                for stream in range(streams):
                    seen |= words[numba.uint64(stream * length + i)]
            return seen

        return lambda data: read(data.numpy().view("uint64"))

    return {f"{streams} streams": compile_reader(streams) for streams in (1, 4, 8)}


def _gpu_readers() -> dict[str, Reader]:
    import triton
    import triton.language as tl

    @triton.jit
    def add_words(words: tl.tensor, sums: tl.tensor, count: tl.tensor, LOADS: tl.constexpr) -> None:
        place = tl.program_id(0).to(tl.int64) * (1024 * LOADS) + tl.arange(0, 1024)
        total = tl.zeros((1024,), tl.int32)
        for i in tl.static_range(LOADS):
            total += tl.load(words + place + 1024 * i, place + 1024 * i < count, other=0)
        tl.store(sums + tl.program_id(0), tl.sum(total))

    def read(data: torch.Tensor, loads: int) -> None:
        words = data.view(torch.int32)
        sums = words.new_empty(triton.cdiv(len(words), 1024 * loads))
        add_words[(len(sums),)](words, sums, len(words), loads, num_warps=8)

    return {f"{loads} loads": functools.partial(read, loads=loads) for loads in (4, 8, 16)}


def readers(device: str) -> dict[str, Reader]:
    return _gpu_readers() if device == "cuda" else _cpu_readers()


def _copy_half(data: torch.Tensor) -> None:
    source, target = data.view(torch.int32).chunk(2)
    target.copy_(source)


def _invert_half(data: torch.Tensor) -> None:
    data.view(torch.int32).chunk(2)[0].bitwise_not_()


# These write as many bytes as they read, and move as many in all as a reader does.
COPIERS: dict[str, Reader] = {"copy": _copy_half, "in place": _invert_half}
