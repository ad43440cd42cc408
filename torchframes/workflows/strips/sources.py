"""Joins sources into one stack of frames that can be read again for each strip."""

import contextlib
import functools
import math
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ...core.host_memory import release_pages
from ...core.interop import is_viewable, to_tensor
from ...ops.common import checks, stacks
from ...streaming.device_transfer import open_transfer
from ...streaming.slicing import as_iterable
from ...streaming.sources import FrameSpec, Reading, check_of, is_array, open_source, refuse_image
from ..frame_file import FrameFile

# Consecutive frames in a tensor or an array. Converting an array may copy it, so slice it first.
FrameBlock = Any
BLOCK_BYTES = 2**24  # How much of a file is mapped at once, and the size of a block that is kept


def _open(source: Any, reading: Reading | None) -> Any:
    """A source's frames, opened anew for each pass since thousands of files cannot stay mapped."""
    refuse_image(source)
    source = source._lend(reading) if isinstance(source, FrameFile) else source
    if not is_array(source):
        return as_iterable(source)
    return source if isinstance(source, np.ndarray) else to_tensor(source)


def _length(frames: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(frames)
    return None


def _is_repeatable(source: Any) -> bool:
    if isinstance(source, FrameFile):
        return not source.is_pipe
    return not isinstance(source, Iterator)


def _check_gradient(requires_grad: bool) -> None:
    checks.refuse_gradient(requires_grad, "strips have", ", or use frame_median or clipped_mean")


def _spec(block: FrameBlock) -> FrameSpec:
    corner = to_tensor(block[(slice(1),) * block.ndim + (...,)])
    stacks.check_stack_shape(block.shape, corner.dtype)
    _check_gradient(corner.requires_grad)
    return FrameSpec(tuple(block.shape[1:]), corner.dtype, corner.device)


class JoinedSources:
    """The frames of some sources, one after another.

    Attributes:
        spec: The frames' shape, dtype and device, or None if there are no frames.
        order: The stack's dimensions, time first and then from the outermost in memory.
        length: The number of frames, or None. Only a hint, unless `is_counted`.
        is_sliceable: Whether a part of each frame can be read without the rest.
    """

    def __init__(self, sources: Sequence[Any], reading: Reading | None = None) -> None:
        self._open = functools.partial(_open, reading=reading)
        self.sources, self.is_repeatable = sources, all(map(_is_repeatable, sources))
        lengths, self.is_sliceable = [], True
        for frames in map(self._open, sources):
            lengths.append(_length(frames))
            self.is_sliceable &= is_array(frames)
        self.length = None if None in lengths else sum(filter(None, lengths))
        self.is_counted = self.is_sliceable or all(type(s) in (list, tuple) for s in sources)
        self.spec: FrameSpec | None = None
        self.order: list[int] = []
        # Start the first pass now, because `spec` comes from the first frame.
        self._begun: Generator[FrameBlock, None, None] | None = self._read()
        self._first = next(self._begun, None)

    def _check(self, block: FrameBlock, number: int) -> None:
        if self.spec is None:
            self.spec = _spec(block)
            strides = block.stride() if isinstance(block, Tensor) else block.strides
            self.order = [0, *sorted(range(1, block.ndim), key=lambda dim: -abs(strides[dim]))]
        else:
            self.spec.check(_spec(block), f"frame {number}")

    def _read(self) -> Generator[FrameBlock, None, None]:
        count = 0
        for frames in map(self._open, self.sources):
            if not is_array(frames):
                opened: Any = open_source(frames)
                _check_gradient(opened.requires_grad)
                for frame in opened.take(math.inf, threading.Event()):
                    if opened.position == 0:  # `opened` checks its later frames against this one
                        self._check(frame[None], count)
                    yield frame[None]
                count += opened.position
            elif frames.ndim == 0 or len(frames):
                self._check(frames, count)
                yield frames
                count += len(frames)

    def blocks(self, most: int) -> Generator[FrameBlock, None, None]:
        """One pass, in blocks of up to `most` frames. A block's buffer may be reused."""
        begun, self._begun = self._begun, None
        with contextlib.closing(begun or self._read()) as wholes:
            whole, self._first = self._first if begun else next(wholes, None), None
            while whole is not None:
                is_mapped, step = isinstance(whole, np.memmap), most
                if is_mapped:  # the system maps more than the pages that are read
                    step = min(most, max(1, BLOCK_BYTES // max(1, abs(whole.strides[0]))))
                for start in range(0, len(whole), step):
                    check_of(whole)()
                    yield whole[start : start + step]
                    if is_mapped:
                        release_pages(whole[start : start + step])
                check_of(whole)()
                whole = next(wholes, None)

    def in_place(self) -> Tensor | None:
        """All the frames as one tensor, if that needs no copy."""
        source = self.sources[0]
        if len(self.sources) > 1 or not is_array(source) or isinstance(source, np.memmap):
            return None
        return to_tensor(source) if is_viewable(source) else None


def keep(
    stack: JoinedSources, blocks: Iterable[FrameBlock], most: int
) -> tuple[JoinedSources | None, int]:
    """Copy one pass over `stack` to the host. Gives the copy and the number of frames.

    With more than `most` frames the copy is None. Counting then stops for a source that cannot be
    read again, since it may never end.
    """
    spec: Any = stack.spec
    host, size = open_transfer("cpu"), max(1, BLOCK_BYTES // max(1, spec.nbytes))
    kept: list[Tensor] = []
    count = 0
    for block in blocks:
        for frame in block:
            if count < most:
                if count % size == 0:
                    shape = min(size, most - count), *spec.shape
                    kept.append(host.empty(shape, spec.dtype, stack.order))
                kept[-1][count % size] = to_tensor(frame)
            elif stack.is_repeatable:
                kept.clear()
            else:
                return None, count + 1
            count += 1
    if count > most:
        return None, count
    return JoinedSources([*kept[:-1], kept[-1][: (count - 1) % size + 1]]), count
