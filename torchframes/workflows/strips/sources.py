"""Sources as one stack that can be read again for each strip."""

import contextlib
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
from ...streaming.sources import FrameSpec, is_array, open_source, refuse_image
from ..frame_file import FrameFile

Block = Any  # consecutive frames, in a tensor or an array that is converted a slice at a time
BLOCK_BYTES = 2**24  # of a file that are mapped at a time, and of frames that are kept together


def _lent(source: Any) -> Any:
    """Anew for each pass, since a process cannot keep thousands of files mapped."""
    refuse_image(source)
    source = source._lend() if isinstance(source, FrameFile) else source
    return to_tensor(source) if is_array(source) and not isinstance(source, np.ndarray) else source


def _length(lent: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(lent)
    return None


def _is_repeatable(source: Any) -> bool:
    if isinstance(source, FrameFile):
        return source._reader.is_repeatable
    return not isinstance(source, Iterator)


def _check_gradient(requires_grad: bool) -> None:
    checks.refuse_gradient(requires_grad, "strips have", ", or use frame_median or clipped_mean")


def _spec(block: Block) -> FrameSpec:
    corner = to_tensor(block[(slice(1),) * block.ndim + (...,)])
    stacks.check_stack_shape(block.shape, corner.dtype)
    _check_gradient(corner.requires_grad)
    return FrameSpec(tuple(block.shape[1:]), corner.dtype, corner.device)


class Stack:
    """The frames of some sources, one after another.

    Attributes:
        kind: None if there are no frames.
        order: The stack's dimensions, time first and then from the outermost in memory.
        length: The number of frames, or None. Only a hint, unless `is_counted`.
        is_sliced: Whether a part of each frame can be read without the rest.
    """

    def __init__(self, sources: Sequence[Any]) -> None:
        self.sources, self.is_repeatable = sources, all(map(_is_repeatable, sources))
        lengths, self.is_sliced = [], True
        for lent in map(_lent, sources):
            lengths.append(_length(lent))
            self.is_sliced &= is_array(lent)
        self.length = None if None in lengths else sum(filter(None, lengths))
        self.is_counted = self.is_sliced or all(type(s) in (list, tuple) for s in sources)
        self.spec: FrameSpec | None = None
        self.order: list[int] = []
        # The first pass starts here, since only a frame tells what the frames are.
        self._begun: Generator[Block, None, None] | None = self._read()
        self._first = next(self._begun, None)

    def _check(self, block: Block, number: int) -> None:
        if self.spec is None:
            self.spec = _spec(block)
            strides = block.stride() if isinstance(block, Tensor) else block.strides
            self.order = [0, *sorted(range(1, block.ndim), key=lambda dim: -abs(strides[dim]))]
        else:
            self.spec.check(_spec(block), f"frame {number}")

    def _read(self) -> Generator[Block, None, None]:
        count = 0
        for lent in map(_lent, self.sources):
            if not is_array(lent):
                opened: Any = open_source(lent)
                _check_gradient(opened.requires_grad)
                for frame in opened.take(math.inf, threading.Event()):
                    if opened.position == 0:  # it compares the others with this one
                        self._check(frame[None], count)
                    yield frame[None]
                count += opened.position
            elif lent.ndim == 0 or len(lent):
                self._check(lent, count)
                yield lent
                count += len(lent)

    def blocks(self, most: int) -> Generator[Block, None, None]:
        """One pass, in blocks of up to `most` frames. Each lasts only until the next."""
        begun, self._begun = self._begun, None
        with contextlib.closing(begun or self._read()) as wholes:
            whole, self._first = self._first if begun else next(wholes, None), None
            while whole is not None:
                is_mapped, step = isinstance(whole, np.memmap), most
                if is_mapped:  # the system maps more than the pages that are read
                    step = min(most, max(1, BLOCK_BYTES // max(1, abs(whole.strides[0]))))
                for start in range(0, len(whole), step):
                    yield whole[start : start + step]
                    if is_mapped:
                        release_pages(whole[start : start + step])
                whole = next(wholes, None)

    def in_place(self) -> Tensor | None:
        """All the frames, where they already lie in memory."""
        source = self.sources[0]
        if len(self.sources) > 1 or not is_array(source) or isinstance(source, np.memmap):
            return None
        return to_tensor(source) if is_viewable(source) else None


def keep(stack: Stack, blocks: Iterable[Block], most: int) -> tuple[Stack | None, int]:
    """A pass over the stack as a copy on the host, or None past `most` frames, and its length.

    A stack that cannot be read again is not counted to its end, which it may never reach.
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
    return Stack([*kept[:-1], kept[-1][: (count - 1) % size + 1]]), count
