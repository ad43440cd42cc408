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
from ..io.errors import blaming
from ..io.reader import Array, Frame, Reader

ENDLESS = 2**62  # stands for the count of a file that has not been counted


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

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        self._reader.check_unchanged()
        return blaming(self.name, self._reader.kind)

    def _within(self, count: int) -> range:
        return range(self._numbers.start, min(self._numbers.stop, count), self._numbers.step)

    @functools.cached_property
    def _counted(self) -> range | None:
        """The frames' numbers in the file. A video is read through for it, but not decoded."""
        with self._reading():
            count = self._reader.find_count()
        return None if count is None else self._within(count)

    @property
    def _estimate(self) -> int | None:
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
                except GeneratorExit:  # in Python 3.10 `blaming` would keep it, and so the file
                    return
            next(frames, None)  # lets the reader check how the file ends

    def __iter__(self) -> Generator[Tensor, None, None]:
        with contextlib.closing(self._read()) as frames:
            for frame in frames:
                yield torch.from_numpy(np.array(frame.pixels, self._reader.dtype, order="C"))

    def _lend(self, on_time: Callable[[float], None] | None = None) -> "Array | Lent":
        """For streaming, which copies each frame at once. `on_time` gets times that are read."""
        with self._reading():
            mapped = self._reader.mapped()
        if mapped is None:
            return Lent(self._read, self._estimate, on_time)
        return mapped[self._numbers.start : self._numbers.stop : self._numbers.step]

    def __repr__(self) -> str:
        return f"FrameFile({self.name!r}, {self.format}, shape={self.shape}, dtype={self.dtype})"


class Lent:
    """Frames that last only until the next. Its length is an estimate."""

    is_decoded = True  # so streaming leaves the other cores to the decoder

    def __init__(
        self,
        read: Callable[[], Iterator[Frame]],
        estimate: int | None,
        on_time: Callable[[float], None] | None,
    ) -> None:
        self._read, self._estimate, self._on_time = read, estimate, on_time

    def __len__(self) -> int:
        if self._estimate is None:
            raise TypeError("the frames have not been counted")
        return self._estimate

    def __iter__(self) -> Iterator[Array]:
        for pixels, time in self._read():
            if time is not None and self._on_time is not None:
                self._on_time(time)
            yield pixels


FrameFile.__module__ = "torchframes"  # the name that pickles store
