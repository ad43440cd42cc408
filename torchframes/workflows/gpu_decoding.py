"""Shares a video among a GPU's decoders, and gives its frames in order and in bounded memory.

Each decoder has a thread, and takes every Nth stretch. It keeps what it has made of its frames,
such as their preprocessed form, until the consumer has used the stretches before.
"""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..io.memory import size_of
from ..io.video import nvdec
from ..io.video.nvdec import CannotDecodeError, Stretch
from ..io.video.reader import VideoReader
from ..io.video.track import usable_cores
from ..streaming.ahead import run_ahead
from ..streaming.device_transfer import DeviceTransfer
from ..streaming.memory.pool import Event

OnPlanes = Callable[[Tensor, Tensor], Tensor]

BLOCK_PIXELS, BLOCK_FRAMES = 2**25, 64  # a thread hands over at most so many at once
FREE_SHARE = 8  # frames that wait take at most the GPU's free memory divided by this
# Rough speeds, to choose the faster way. Rates are in pixels a second.
GPU_START_SECONDS, GPU_FRAME_SECONDS, DECODER_RATE = 0.5, 150e-6, 1.3e9
CORE_RATE, MOST_CORES = 0.35e9, 8
SMALL_FILE = 2**24  # bytes


class DecodingPlan(NamedTuple):
    stretches: list[Stretch]
    decoders: int


def _check_is_faster(reader: VideoReader, frames: int, decoders: float) -> None:
    pixels = reader.layout[0] * reader.layout[1]
    on_gpu = GPU_START_SECONDS + frames * max(GPU_FRAME_SECONDS, pixels / (decoders * DECODER_RATE))
    if on_gpu > frames * pixels / (min(usable_cores(), MOST_CORES) * CORE_RATE):
        raise CannotDecodeError("the CPU is faster for so few or such small frames")


def plan_decoding(
    reader: VideoReader, numbers: Sequence[int], device: torch.device, only_if_faster: bool
) -> DecodingPlan:
    """For rising numbers, of which a range may pass the file's end. Raises `CannotDecodeError`."""
    nvdec.check_video(reader)
    if only_if_faster:  # before the file is indexed, which reads all of it
        is_small = size_of(reader.track.source) < SMALL_FILE  # a header may count too few frames
        last = (
            min(numbers[-1], reader.count_hint) if is_small and reader.count_hint else numbers[-1]
        )
        _check_is_faster(reader, last - numbers[0] + 1, math.inf)
    decoders, index = nvdec.count_decoders(reader, device), reader.index
    if index is not None and index.damage:
        raise reader.error(index.damage)
    if index is not None and isinstance(numbers, range):
        numbers = range(numbers.start, min(numbers.stop, index.count_of_frames), numbers.step)
    stretches = nvdec.split_at_keyframes(index, numbers) if numbers else []
    decoders = max(1, min(decoders, len(stretches)))
    if only_if_faster:
        spans = (stretch.numbers[-1] - stretch.numbers[0] + 1 for stretch in stretches)
        _check_is_faster(reader, sum(spans), decoders)
    return DecodingPlan(stretches, decoders)


def _block_length(reader: VideoReader) -> int:
    return max(1, min(BLOCK_FRAMES, BLOCK_PIXELS // (reader.layout[0] * reader.layout[1])))


def _blocks(
    reader: VideoReader,
    stretches: list[Stretch],
    transfer: DeviceTransfer,
    on_planes: OnPlanes | None,
    checks_first: bool,
    stop: threading.Event,
) -> Generator[tuple[Tensor, Event] | None, None, None]:
    """One thread's work: each block with the event of its end. None comes first, to start it."""
    yield None
    with contextlib.closing(
        nvdec.decode_stretches(reader, stretches, transfer.device, stop, on_planes is not None)
    ) as each:
        for frames in each:
            while planes := list(itertools.islice(frames, _block_length(reader))):
                if checks_first:
                    nvdec.check_against_cpu(reader, stretches[0].numbers[0], planes[0])
                    checks_first = False
                lumas, chromas = zip(*planes, strict=True)
                block = nvdec.stack_upright(reader, lumas)
                if on_planes is not None:
                    block = on_planes(block, nvdec.stack_upright(reader, chromas))
                del planes, lumas, chromas  # the decoder reuses their memory
                yield block, transfer.current().record_event()


def decode_on_gpu(
    reader: VideoReader,
    plan: DecodingPlan,
    transfer: DeviceTransfer,
    on_planes: OnPlanes | None,
    frame_bytes: int,
    memory_limit: int | None,
) -> Generator[Tensor, None, None]:
    """Blocks of luma, or of `on_planes(luma, chroma)`, each ready for the current stream.

    `frame_bytes` is the size of one frame of a block.
    """
    stretches, count = plan
    length, stop = _block_length(reader), threading.Event()
    room = min(transfer.free_bytes() / FREE_SHARE, memory_limit or math.inf)
    # To keep every decoder busy, each must be able to run a whole stretch ahead.
    longest = max((len(stretch.numbers) for stretch in stretches), default=0) if count > 1 else 0
    depth = max(1, int(min(longest / length + 4, room / (count * length * frame_bytes))))
    with contextlib.ExitStack() as stack:
        threads = []
        for i in range(count):
            work = _blocks(reader, stretches[i::count], transfer, on_planes, i == 0, stop)
            threads.append(
                stack.enter_context(contextlib.closing(run_ahead(work, transfer, depth, stop)))
            )
            next(threads[-1])
        for stretch, thread in zip(stretches, itertools.cycle(threads)):
            for block, ready in itertools.islice(
                filter(None, thread), math.ceil(len(stretch.numbers) / length)
            ):
                stream = transfer.current()
                stream.wait(ready)
                stream.hold(block)
                yield block
