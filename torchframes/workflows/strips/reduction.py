"""`chunked_frame_median` and `chunked_clipped_mean`, for stacks that do not fit in memory.

Both need all of a pixel's values at once, so a stack is cut across the frames and not along time.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ...core.arguments import at_least
from ...core.eager import never_compiled
from ...core.host_memory import check_fits, usable_bytes
from ...ops.common import checks, stats
from ...ops.robust import averages
from ...streaming.device_transfer import DeviceLike, DeviceTransfer, open_transfer, refuse_capture
from ...streaming.sizing import LARGE_CHUNK_BYTES
from ...streaming.sources import FrameSpec
from ...streaming.staging import bring
from .landing import Box, Landing, Strip
from .sources import Block, Stack, keep

Reduce = Callable[[Tensor, Tensor | None], Tensor]
HOST_SHARE, DEVICE_SHARE = 4, 2  # the default limit is this part of the usable, or the free, memory
BLOCK_SHARE = 16  # at most this part of a strip's frames is on its way to it
STRIP_SHARE = 8  # frames that are kept need this part of their bytes again, for their strips
RUN_BYTES = 2**16  # of each frame, from which a disk reads a strip about as fast as whole frames


def _boxes(whole: Box, order: Sequence[int], pixels: int) -> list[Box]:
    """The fewest of up to so many pixels that are runs in memory. `order` is a stack's."""
    cuts = [[span] for span in whole]
    for dim in reversed(order[1:]):
        start, stop = whole[dim - 1].start, whole[dim - 1].stop
        step = math.ceil((stop - start) / math.ceil((stop - start) / pixels))
        cuts[dim - 1] = [slice(at, min(at + step, stop)) for at in range(start, stop, step)]
        pixels = max(1, pixels // (stop - start))
    return list(itertools.product(*cuts))


class Strips:
    """Reduces a stack over time within a limit. It may first read the stack into the host's memory.

    `on_frames` hears of frames that were read, and of how many all the passes come to, if known.
    The default limit is divided among the `processes` that do this at once.
    """

    def __init__(
        self,
        stack: Stack,
        transfer: DeviceTransfer,
        memory_limit: int | None,
        on_frames: Callable[[int, int | None], None] = lambda *_: None,
        processes: int = 1,
    ) -> None:
        self.stack, self._transfer, self._on_frames = stack, transfer, on_frames
        self._spec = cast(FrameSpec, stack.spec)
        self._read = 0
        self._limit = self._host_limit = memory_limit or usable_bytes() // HOST_SHARE // processes
        if memory_limit is None and transfer.device.type != "cpu":
            self._limit = int(transfer.free_bytes()) // DEVICE_SHARE // processes
        self._taken = 0  # of the limit, by frames that are kept
        # So much for each frame, and the rest of `_pixel_bytes`, leave room for a strip.
        spare = max(self._spec.nbytes // STRIP_SHARE, 2 * (self._spec.dtype.itemsize + 1))
        self._most_kept = max(0, self._host_limit - 32) // (self._spec.nbytes + spare)

    def _pass(self, most: int, total: int | None) -> Generator[Block, None, None]:
        with contextlib.closing(self.stack.blocks(most)) as blocks:
            for block in blocks:
                yield block
                self._read += len(block)
                self._on_frames(len(block), total)

    def survey(self) -> None:
        """Count the frames, and keep them if they fit."""
        with contextlib.closing(self._pass(1, self.stack.length)) as blocks:
            kept, count = keep(self.stack, blocks, self._most_kept)
        if kept is not None:
            self.stack = kept
            self._taken = count * self._spec.nbytes * (self._transfer.device.type == "cpu")
        elif self.stack.is_repeatable:
            self.stack.length, self.stack.is_counted = count, True
        else:
            raise ValueError(
                f"the frames can be read only once, so all must be kept, but a limit of "
                f"{self._host_limit:,} bytes holds only {self._most_kept:,} of them; raise "
                "memory_limit, or save them to a file, which can be read in strips"
            )

    def _pixel_bytes(self, landing: Landing, count: int) -> int:
        """A pixel's values and mask, those on their way, and its result."""
        size, result = self._spec.dtype.itemsize, stats.mean_dtype(self._spec.dtype).itemsize
        in_flight = math.ceil(count / BLOCK_SHARE) * 2 * (size + 1)
        return count * (size + landing.is_uneven) + in_flight + result

    def _plan(self, landing: Landing, whole: Box, count: int) -> list[Box]:
        room, needed = self._limit - self._taken, self._pixel_bytes(landing, count)
        if needed > room:
            raise ValueError(
                f"memory_limit is {self._limit:,} bytes, but one pixel of {count:,} frames at a "
                f"time needs {needed + self._taken:,}; raise it"
            )
        if self.stack.is_sliced:  # where more strips cost no more reading
            room = min(room, max(LARGE_CHUNK_BYTES, count * RUN_BYTES))
        boxes = _boxes(whole, self.stack.order, room // needed)
        pixels = math.prod(span.stop - span.start for span in boxes[0])
        check_fits("a strip under this memory_limit", pixels * needed, self._transfer.device)
        return boxes

    def _gather(
        self, landing: Landing, box: Box, count: int, total: int
    ) -> tuple[tuple[Tensor, Tensor | None], int]:
        """A strip's values and mask, which hold only if the pass finds `count` frames."""
        frames = None if landing.is_uneven else self.stack.in_place()
        if frames is not None and self._transfer.has(frames):
            mask = None if landing.mask is None else bring(self._transfer, landing.mask[0][box])
            return (frames[(slice(None), *box)], mask), count
        strip = Strip(landing, box, count, self.stack.order, self._transfer)
        found, step = 0, math.ceil(count / BLOCK_SHARE)
        with contextlib.closing(self._pass(step, total)) as blocks:
            for block in blocks:
                found += len(block)
                if found <= count:
                    strip.add(block)
        strip.leave_out_fill(step)
        landing.release()
        return (strip.values, strip.mask), found

    def _first_count(self, landing: Landing) -> int:
        """The number of frames, or a hint that is worth trying in place of a pass to count them."""
        stack = self.stack
        if not stack.is_counted:
            hint = min(landing.lengths().values(), default=stack.length or 0)
            is_long = self._most_kept < hint and self._pixel_bytes(landing, hint) <= self._limit
            if is_long and stack.is_repeatable:
                return hint
            self.survey()
        landing.check_length(count := self.stack.length or 0)
        return count

    @torch.no_grad()
    def reduce(self, reduce: Reduce, landing: Landing, rows: slice = slice(None)) -> Tensor:
        """The result for these rows of the frames, on the host."""
        *channels, height, width = self._spec.shape
        top, bottom, _ = rows.indices(height)
        whole = (*(slice(0, size) for size in channels), slice(top, bottom), slice(0, width))
        dtype = stats.mean_dtype(self._spec.dtype)
        shape = *channels, bottom - top, width
        check_fits("the result", math.prod(shape) * dtype.itemsize, torch.device("cpu"))
        result = torch.empty(shape, dtype=dtype, device="cpu")
        if result.numel() == 0:
            return result
        count = self._first_count(landing)
        boxes = self._plan(landing, whole, count)
        total = self._read + count * len(boxes)
        for box in boxes:
            strip, found = self._gather(landing, box, count, total)
            if found != count and self.stack.is_counted:
                raise ValueError(
                    f"the source had {count:,} frames, but {found:,} when it was read again; each "
                    "strip needs the same frames, so save them to a file first"
                )
            self.stack.length, self.stack.is_counted = found, True
            if found != count:  # the hint was wrong
                del strip
                return self.reduce(reduce, landing, rows)
            landing.check_length(count)
            place = (*box[:-2], slice(box[-2].start - top, box[-2].stop - top), box[-1])
            result[place] = reduce(*strip).cpu()
            del strip  # so that the next takes its memory
        return result


def clipping(sigma: float, iterations: int, deviation: str | None = None) -> Reduce:
    sigma, iterations = checks.as_real("sigma", sigma), checks.as_integer("iterations", iterations)
    averages.check_clipping(sigma, iterations, deviation)
    return lambda frames, mask: averages.clipped_mean(frames, sigma, iterations, mask, deviation)


def _in_strips(
    reduce: Reduce,
    source: Any,
    landing: tuple[Any, Any, Any, bool],
    memory_limit: int | None,
    device: DeviceLike,
) -> Tensor:
    limit = None if memory_limit is None else at_least(1, "memory_limit", memory_limit)
    transfer = open_transfer(device)
    refuse_capture(transfer, "work in strips")
    stack = Stack([source])
    if stack.spec is None:
        raise ValueError("statistics need at least one frame, but the source has none")
    return Strips(stack, transfer, limit).reduce(reduce, Landing(stack.spec, *landing))


@never_compiled
def chunked_frame_median(
    source: Any,
    *,
    mask: Any = None,
    shifts: Any = None,
    ignore: float | None = None,
    memory_limit: int | None = None,
    device: DeviceLike = None,
    narrow: bool = False,
) -> Tensor:
    """`frame_median` of a source of any size, with the same bits. The result is on the host.

    It takes a strip of pixels from all the frames at a time, and reads the source once for each.
    Of an array or a mapped file it reads only that strip. An iterator or a pipe must fit the limit.

    Args:
        source: Anything that `chunks` takes, with frames of the shape `(..., H, W)`.
        mask: Bools that broadcast to the stack; true means "use". It moves with its frame.
        shifts: `(T, 2)` integers, as for `accumulate_`. A frame counts only where it lands.
        ignore: Pixels of this value, which may be NaN, are not used.
        memory_limit: Bytes of the device. The default is half of what a GPU has free, or a quarter
            of the memory that the process may use.
        device: The default is CUDA where there is one, and otherwise the CPU.
        narrow: True if frames with `shifts` really are at most 4 pixels wide, not channels-last.
    """
    return _in_strips(
        averages.frame_median, source, (mask, shifts, ignore, narrow), memory_limit, device
    )


@never_compiled
def chunked_clipped_mean(
    source: Any,
    sigma: float = 3.0,
    iterations: int = 5,
    *,
    deviation: str | None = None,
    mask: Any = None,
    shifts: Any = None,
    ignore: float | None = None,
    memory_limit: int | None = None,
    device: DeviceLike = None,
    narrow: bool = False,
) -> Tensor:
    """`clipped_mean` of a source of any size, with the same bits. The result is on the host.

    It reads the source, and takes its other keywords, as `chunked_frame_median` does.
    """
    reduce = clipping(sigma, iterations, deviation)
    return _in_strips(reduce, source, (mask, shifts, ignore, narrow), memory_limit, device)
