"""`FrameFile`: an opened file as a source."""

import contextlib
import functools
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.arguments import at_least
from ..core.interop import DTYPES
from ..io.errors import FileError, blaming
from ..io.reader import Array, Frame, Reader

ENDLESS = 2**62  # Stands in for the length of a file whose frames have not been counted


class FrameFile:
    """The frames of a file, read lazily. Only `open_frames` makes one.

    Each loop over it reads the file anew, and each tensor is the caller's to keep or change.
    `file[i]` is one frame, and `file[start:stop:step]` another `FrameFile`.

    Attributes:
        name: The path, as it was given.
        format: "video", "raw", "npy", "tiff", "fits", "mrc", "hdf5", "image" or "folder".
        shape, dtype: Those of one frame.
        rate: Frames a second in the file, before any `step`, or None.
        color_range: "limited" or "full", or None where the file does not say.
        pixel_format: How the pixels are stored, or None.

    Example:
        >>> import io, torchframes
        >>> file = torchframes.open_frames(io.BytesIO(bytes(5 * 48)), shape=(6, 8))
        >>> [tuple(frame.shape) for frame in file[1:3]]
        [(6, 8), (6, 8)]
    """

    def __init__(self, reader: Reader, numbers: range | None = None) -> None:
        if not isinstance(reader, Reader):
            raise TypeError("only open_frames makes a FrameFile; call open_frames(path)")
        self._reader = reader
        self._numbers = range(reader.count or ENDLESS) if numbers is None else numbers
        self.name, self.format, self.rate = reader.name, reader.format, reader.rate
        self.shape, self.dtype = reader.shape, DTYPES[reader.dtype.name]
        self.color_range, self.pixel_format = reader.color_range, reader.pixel_format
        self._frame_bytes = math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_color(self) -> bool:
        """Whether the third axis from last holds colour channels, and not slices or stains."""
        return self._reader.is_color

    @property
    def is_pipe(self) -> bool:
        """Whether the frames can be read only once, as from a pipe, a device or an open file."""
        return not self._reader.is_repeatable

    @property
    def details(self) -> dict[str, str]:
        """More facts, such as the codec, to show to people. Keys and wording may change."""
        return dict(self._reader.details)

    def _check_layout(self) -> None:
        if self._reader.may_be_channels_last:
            raise self._reader.error(
                f"its last axis, of size {self.shape[-1]}, could be channels or columns; pass "
                'layout="HWC" if it is channels, or else layout="HW"'
            )

    def _no_frames_error(self) -> FileError:
        is_cut = self._numbers.start > 0 or self._numbers.stop < (self._reader.count or ENDLESS)
        return self._reader.error(f"it has no frames{' from start to stop' * is_cut}")

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        """A context that refuses a changed file, and names the file in any error."""
        self._reader.check_unchanged()
        return blaming(self.name, self._reader.kind)

    def _within(self, count: int) -> range:
        """The selected frames' numbers, if the whole file has `count` frames."""
        return range(self._numbers.start, min(self._numbers.stop, count), self._numbers.step)

    @functools.cached_property
    def _counted(self) -> range | None:
        """The frames' numbers in the file. For a video this reads all its packets."""
        with self._reading():
            count = self._reader.find_count()
        return None if count is None else self._within(count)

    @property
    def estimated_length(self) -> int | None:
        """The number of frames by the header, or None. It is free, but a video's may be wrong."""
        count = self._reader.count or self._reader.count_hint
        return None if count is None else len(self._within(count))

    def __len__(self) -> int:
        if self._counted is None:
            raise TypeError(f"{self.name}: its frames cannot be counted without reading them")
        return len(self._counted)

    def __bool__(self) -> bool:
        return True

    @property
    def timestamps(self) -> Tensor | None:
        """Each frame's time in float64 seconds, or None."""
        with self._reading():
            times = self._reader.find_times()
        if times is not None:
            return torch.tensor([times[i] for i in self._within(len(times))], dtype=torch.float64)
        if self.rate is None or self._counted is None:
            return None
        return torch.tensor(self._counted, dtype=torch.float64) / self.rate

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            number = at_least(-ENDLESS, "a frame's number", index)
            with contextlib.closing(iter(self[number : number + 1 or None])) as frames:
                frame = next(frames, None) if number >= 0 or -number <= len(self) else None
            if frame is None:
                raise IndexError(f"{self.name}: it has no frame {index}")
            return frame
        ends = {"start": index.start, "stop": index.stop}
        lowest = min(at_least(-ENDLESS, name, 0 if n is None else n) for name, n in ends.items())
        at_least(1, "step", 1 if index.step is None else index.step)
        numbers = self._numbers if lowest >= 0 else self._counted
        if numbers is None:
            raise self._reader.error("its length is not known, so start and stop must be 0 or more")
        return FrameFile(self._reader, numbers[index])

    def _read(self) -> Generator[Frame, None, None]:
        reader, numbers = self._reader, self._numbers
        if not numbers:
            return
        stop = None if numbers[-1] + numbers.step >= ENDLESS else numbers[-1] + 1
        with (
            self._reading(),
            contextlib.closing(reader.read(numbers.start, stop, numbers.step)) as frames,
        ):
            for number, frame in zip(numbers, frames, strict=False):
                pixels = frame.pixels
                if pixels.shape != self.shape or pixels.dtype.newbyteorder("=") != reader.dtype:
                    raise reader.error(
                        f"frame {number} is {pixels.dtype.name} of the shape {pixels.shape}, but "
                        f"those before are {reader.dtype} of the shape {self.shape}"
                    )
                try:
                    yield frame
                except GeneratorExit:  # In Python 3.10 its traceback would keep the file open.
                    return
            next(frames, None)  # lets the reader check how the file ends

    def __iter__(self) -> Generator[Tensor, None, None]:
        with contextlib.closing(self._read()) as frames:
            for frame in frames:
                yield torch.from_numpy(np.array(frame.pixels, self._reader.dtype, order="C"))

    def _lend(self, on_time: Callable[[float], None] | None = None) -> "Array | BorrowedFrames":
        """The frames without a copy, for streaming: a memory map, or else an iterable.

        `on_time` is called with the time of each frame that is decoded, if the file stores one.
        """
        with self._reading():
            mapped = self._reader.mapped()
        if mapped is None:
            return BorrowedFrames(self._read, self.estimated_length, on_time)
        return mapped[self._numbers.start : self._numbers.stop : self._numbers.step]

    def __repr__(self) -> str:
        return f"FrameFile({self.name!r}, {self.format}, shape={self.shape}, dtype={self.dtype})"


class BorrowedFrames:
    """Decoded frames. Each frame's buffer may be reused, and the length is only an estimate."""

    is_decoded = True  # Tells streaming to copy on one core, and leave the others to the decoder

    def __init__(
        self,
        read: Callable[[], Iterator[Frame]],
        estimate: int | None,
        on_time: Callable[[float], None] | None,
    ) -> None:
        self._read, self.estimated_length, self._on_time = read, estimate, on_time

    def __len__(self) -> int:
        if self.estimated_length is None:
            raise TypeError("the frames have not been counted")
        return self.estimated_length

    def __iter__(self) -> Iterator[Array]:
        for pixels, time in self._read():
            if time is not None and self._on_time is not None:
                self._on_time(time)
            yield pixels


FrameFile.__module__ = "torchframes"  # the name that pickles store
