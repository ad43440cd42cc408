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
from ...streaming.sources import FrameSpec, Reading
from ...streaming.staging import to_device
from .buffer import FramePlacement, StripBuffer, StripSlices
from .sources import FrameBlock, JoinedSources, keep

ReduceFunction = Callable[[Tensor, Tensor | None], Tensor]
# The default limit is 1/4 of the host's usable memory, or 1/2 of a GPU's free memory.
HOST_SHARE, DEVICE_SHARE = 4, 2
BLOCK_SHARE = 16  # At most 1/16 of a strip's frames are being copied at once
STRIP_SHARE = 8  # Frames kept in memory leave 1/8 of their size free for strips
RUN_BYTES = 2**16  # A disk reads runs of this length about as fast as whole frames


def _boxes(whole: StripSlices, order: Sequence[int], pixels: int) -> list[StripSlices]:
    """Cut `whole` into the fewest strips of at most `pixels` pixels, each contiguous in a frame.

    `order` lists the stack's dimensions: time, and then from the outermost in memory.
    """
    cuts = [[span] for span in whole]
    for dim in reversed(order[1:]):
        start, stop = whole[dim - 1].start, whole[dim - 1].stop
        step = math.ceil((stop - start) / math.ceil((stop - start) / pixels))
        cuts[dim - 1] = [slice(at, min(at + step, stop)) for at in range(start, stop, step)]
        pixels = max(1, pixels // (stop - start))
    return list(itertools.product(*cuts))


class StripReducer:
    """Reduces a stack over time within a limit. It may first read the stack into the host's memory.

    `on_frames` is called with the number of frames just read, and the total of all passes if it is
    known. The default limit is divided among the `processes` that do this at once.
    """

    def __init__(
        self,
        stack: JoinedSources,
        transfer: DeviceTransfer,
        memory_limit: int | None,
        on_frames: Callable[[int, int | None], None] = lambda *_: None,
        processes: int = 1,
    ) -> None:
        self.frames, self._transfer, self._on_frames = stack, transfer, on_frames
        self._spec = cast(FrameSpec, stack.spec)
        self._read = 0
        self._limit = self._host_limit = memory_limit or usable_bytes() // HOST_SHARE // processes
        if memory_limit is None and transfer.device.type != "cpu":
            self._limit = int(transfer.free_bytes()) // DEVICE_SHARE // processes
        self._taken = 0  # Bytes of the limit that kept frames use
        # Kept frames must leave room for a strip of at least one pixel. By `_pixel_bytes`, that
        # takes up to 2 * (itemsize + 1) bytes for each frame, and 32 more.
        spare = max(self._spec.nbytes // STRIP_SHARE, 2 * (self._spec.dtype.itemsize + 1))
        self.most_kept = max(0, self._host_limit - 32) // (self._spec.nbytes + spare)

    def _pass(self, most: int, total: int | None) -> Generator[FrameBlock, None, None]:
        with contextlib.closing(self.frames.blocks(most)) as blocks:
            for block in blocks:
                yield block
                self._read += len(block)
                self._on_frames(len(block), total)

    def count_and_keep(self) -> None:
        """Count the frames, and keep them if they fit."""
        with contextlib.closing(self._pass(1, self.frames.length)) as blocks:
            kept, count = keep(self.frames, blocks, self.most_kept)
        if kept is not None:
            self.frames = kept
            self._taken = count * self._spec.nbytes * (self._transfer.device.type == "cpu")
        elif self.frames.is_repeatable:
            self.frames.length, self.frames.is_counted = count, True
        else:
            raise ValueError(
                f"the frames can be read only once, so all must be kept, but a limit of "
                f"{self._host_limit:,} bytes holds only {self.most_kept:,} of them; raise "
                "memory_limit, or save them to a file, which can be read in strips"
            )

    def _pixel_bytes(self, placement: FramePlacement, count: int) -> int:
        """Bytes per pixel of a strip: its values and mask, the copies in flight, and the result."""
        size, result = self._spec.dtype.itemsize, stats.mean_dtype(self._spec.dtype).itemsize
        in_flight = math.ceil(count / BLOCK_SHARE) * 2 * (size + 1)
        return count * (size + placement.needs_full_mask) + in_flight + result

    def _plan(self, placement: FramePlacement, whole: StripSlices, count: int) -> list[StripSlices]:
        room, needed = self._limit - self._taken, self._pixel_bytes(placement, count)
        if needed > room:
            raise ValueError(
                f"memory_limit is {self._limit:,} bytes, but one pixel of {count:,} frames at a "
                f"time needs {needed + self._taken:,}; raise it"
            )
        if self.frames.is_sliceable:  # then smaller strips cost no more reading
            room = min(room, max(LARGE_CHUNK_BYTES, count * RUN_BYTES))
        boxes = _boxes(whole, self.frames.order, room // needed)
        pixels = math.prod(span.stop - span.start for span in boxes[0])
        check_fits("a strip under this memory_limit", pixels * needed, self._transfer.device)
        return boxes

    def _gather(
        self, placement: FramePlacement, box: StripSlices, count: int, total: int
    ) -> tuple[tuple[Tensor, Tensor | None], int]:
        """Read a strip's values and mask, valid only if the count that comes back is `count`."""
        frames = None if placement.needs_full_mask else self.frames.in_place()
        if frames is not None and self._transfer.has(frames):
            mask = (
                None
                if placement.mask is None
                else to_device(self._transfer, placement.mask[0][box])
            )
            return (frames[(slice(None), *box)], mask), count
        strip = StripBuffer(placement, box, count, self.frames.order, self._transfer)
        found, step = 0, math.ceil(count / BLOCK_SHARE)
        with contextlib.closing(self._pass(step, total)) as blocks:
            for block in blocks:
                found += len(block)
                if found <= count:
                    strip.add(block)
        strip.leave_out_fill(step)
        placement.release()
        return (strip.values, strip.mask), found

    def _first_count(self, placement: FramePlacement) -> int:
        """The number of frames, or a hint that is worth trying in place of a pass to count them."""
        stack = self.frames
        if not stack.is_counted:
            hint = min(placement.lengths().values(), default=stack.length or 0)
            is_long = self.most_kept < hint and self._pixel_bytes(placement, hint) <= self._limit
            if is_long and stack.is_repeatable:
                return hint
            self.count_and_keep()
        placement.check_length(count := self.frames.length or 0)
        return count

    @torch.no_grad()
    def reduce(
        self, reduce: ReduceFunction, placement: FramePlacement, rows: slice = slice(None)
    ) -> Tensor:
        """Apply `reduce` to every strip within `rows`, and join the results on the host."""
        *channels, height, width = self._spec.shape
        top, bottom, _ = rows.indices(height)
        whole = (*(slice(0, size) for size in channels), slice(top, bottom), slice(0, width))
        dtype = stats.mean_dtype(self._spec.dtype)
        shape = *channels, bottom - top, width
        check_fits("the result", math.prod(shape) * dtype.itemsize, torch.device("cpu"))
        result = torch.empty(shape, dtype=dtype, device="cpu")
        if result.numel() == 0:
            return result
        count = self._first_count(placement)
        boxes = self._plan(placement, whole, count)
        total = self._read + count * len(boxes)
        for box in boxes:
            strip, found = self._gather(placement, box, count, total)
            if found != count and self.frames.is_counted:
                raise ValueError(
                    f"the source had {count:,} frames, but {found:,} when it was read again; each "
                    "strip needs the same frames, so save them to a file first"
                )
            self.frames.length, self.frames.is_counted = found, True
            if found != count:  # the hint was wrong
                del strip
                return self.reduce(reduce, placement, rows)
            placement.check_length(count)
            place = (*box[:-2], slice(box[-2].start - top, box[-2].stop - top), box[-1])
            result[place] = reduce(*strip).cpu()
            del strip  # so that the next takes its memory
        return result


def clipping(sigma: float, iterations: int, deviation: str | None = None) -> ReduceFunction:
    """`clipped_mean` with these settings, which are checked before any frame is read."""
    sigma, iterations = checks.as_real("sigma", sigma), checks.as_integer("iterations", iterations)
    averages.check_clipping(sigma, iterations, deviation)
    return lambda frames, mask: averages.clipped_mean(frames, sigma, iterations, mask, deviation)


def _in_strips(
    reduce: ReduceFunction,
    source: Any,
    placement: tuple[Any, Any, Any, bool],  # mask, shifts, ignore and narrow
    memory_limit: int | None,
    device: DeviceLike,
) -> Tensor:
    limit = None if memory_limit is None else at_least(1, "memory_limit", memory_limit)
    transfer = open_transfer(device)
    refuse_capture(transfer, "work in strips")
    stack = JoinedSources([source], Reading(transfer, limit))
    if stack.spec is None:
        raise ValueError("statistics need at least one frame, but the source has none")
    return StripReducer(stack, transfer, limit).reduce(
        reduce, FramePlacement(stack.spec, *placement)
    )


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

    Returns:
        One frame in float32, or float64 for float64 frames. NaN where no frame was used.

    Example:
        >>> import torch, torchframes
        >>> frames = [torch.full((1, 2), value) for value in (1, 3, 200)]
        >>> torchframes.chunked_frame_median(frames)
        tensor([[3., 3.]])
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

    It reads the source in strips, as `chunked_frame_median` does.

    Args:
        sigma, iterations, deviation: As for `clipped_mean`.
        source, mask, shifts, ignore, memory_limit, device, narrow: As for `chunked_frame_median`.

    Returns:
        One frame in float32, or float64 for float64 frames. NaN where no frame was used.
    """
    reduce = clipping(sigma, iterations, deviation)
    return _in_strips(reduce, source, (mask, shifts, ignore, narrow), memory_limit, device)
