"""`FrameAccumulator`: its interface, and what makes it safe to share."""

import contextlib
import io
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._eager import never_compiled
from .._interop import is_pil_image
from ..ops import checks
from . import saved, sources
from .sources import Piece
from .tally import Tally, field_dtypes

DeviceLike = torch.device | str | int | None


@contextlib.contextmanager
def _deferring_interrupts() -> Iterator[None]:
    """Ctrl-C would land just after a kernel: with a frame summed, and not yet counted."""
    in_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if in_main else None
    if not callable(handler):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def _resolve_device(device: DeviceLike) -> torch.device:
    if device is None:
        in_worker = torch.utils.data.get_worker_info() is not None
        device = "cuda" if not in_worker and torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise ValueError(f'device must be "cpu" or a CUDA GPU that is present, got "{device}"')
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


class FrameAccumulator:
    """Per-pixel statistics of any number of frames, in memory that does not grow.

    Bool, 8- and 16-bit frames are summed exactly, for up to 2**47 frames. Other dtypes are summed
    in float64. Any number of threads may use one accumulator, each on its own stream. A call that
    is refused leaves it as it was.

    Args:
        track: Which of "sum", "mean", "std", "min" and "max" to keep. Fewer are faster.
        device: Where the sums are kept and results come back; frames are moved there. The default
            is CUDA where there is one, except in a DataLoader's worker.
    """

    def __init__(
        self, track: str | Iterable[str] = saved.STATISTICS, device: DeviceLike = None
    ) -> None:
        self._track = saved.as_track(track)
        self._device = _resolve_device(device)
        self._tally: Tally | None = None
        self._frames_device: torch.device | None = None
        self._stream: torch.cuda.Stream | None = None
        self._lock = threading.RLock()

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def track(self) -> tuple[str, ...]:
        return self._track

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """One caller at a time, whose stream runs after the last caller's."""
        with self._lock, _deferring_interrupts():
            if self._device.type == "cuda":
                if torch.cuda.is_current_stream_capturing():
                    raise RuntimeError(
                        "a CUDA graph cannot capture a FrameAccumulator, which counts frames on "
                        "the host; use accumulate_"
                    )
                stream = torch.cuda.current_stream(self._device)
                if self._stream is not None and stream != self._stream:
                    stream.wait_stream(self._stream)
                    for sums in self._tally or ():
                        sums.record_stream(stream)
                self._stream = stream
            yield

    def _check_alike(
        self, shape: torch.Size, dtype: torch.dtype, device: torch.device | None
    ) -> None:
        tally = self._tally
        if tally is not None and shape != tally.layout.shape:
            raise ValueError(
                f"got frames of the shape {tuple(shape)}, but those before had "
                f"{tuple(tally.layout.shape)}; add() takes one frame and extend() a stack"
            )
        if tally is not None and dtype != tally.dtype:
            raise TypeError(
                f"got frames of the dtype {dtype}, but those before were {tally.dtype}; "
                "convert them, or give them an accumulator of their own"
            )
        if device is not None and self._frames_device not in (None, device):
            raise ValueError(
                f"got frames on {device}, but those before were on {self._frames_device}; "
                f'move them with .to("{self._frames_device}")'
            )

    def _add(self, piece: Piece) -> None:
        frames, moved = piece.frames, piece.to(self._device)
        with self._turn():
            self._check_alike(frames.shape[1:], frames.dtype, frames.device)
            if len(frames) == 0:
                return
            tally = self._tally
            if tally is None:  # the sums lie as the frames do, which is fastest
                layout = torch.empty_like(moved.frames[0], device="meta")
                tally = Tally(frames.dtype, self._track, layout, self._device)
            tally = tally.with_room(len(frames), piece.uniform)
            tally.add(*moved)
            self._tally, self._frames_device = tally, frames.device

    def _absorb(self, tally: Tally, frames_device: torch.device | None) -> None:
        """Take over a tally on this device that nothing else holds."""
        with self._turn():
            self._check_alike(tally.layout.shape, tally.dtype, frames_device)
            if self._tally is None and tally.track == self._track:
                self._tally = tally
            else:
                empty = Tally(tally.dtype, self._track, tally.layout, self._device)
                self._tally = (self._tally or empty).merged(tally)
            self._frames_device = frames_device or self._frames_device

    @never_compiled
    def add(self, frame: Any, mask: Any = None, shifts: Any = None) -> "FrameAccumulator":
        """Add one `(..., H, W)` frame: a tensor, or anything that `as_frames` takes.

        `mask` is bools that broadcast to it, where true means "use". `shifts` is `(down, right)`.
        The frame may be overwritten as soon as this returns, on the same stream if it is on a GPU.
        """
        self._add(sources.one_frame(frame, mask, shifts))
        return self

    @never_compiled
    def extend(self, source: Any, mask: Any = None, shifts: Any = None) -> "FrameAccumulator":
        """Add a `(T, ..., H, W)` tensor, array or memmap, or any iterable of frames.

        `mask` broadcasts to the stack, and `shifts` is `(T, 2)`, as for `accumulate_`. If an
        iterable raises or holds a bad frame, none of its frames count. After Ctrl-C, those so far
        do.
        """
        if is_pil_image(source):
            raise TypeError("source is one image, not a stack of frames; pass it to add()")
        if sources.is_array(source):
            for piece in sources.array_pieces(source, mask, shifts, self._device):
                self._add(piece)
            return self
        if not isinstance(source, Iterable) or isinstance(source, (str, bytes, bytearray)):
            raise TypeError(
                f"source must be a tensor, an array or an iterable of frames, got "
                f"{type(source).__name__}; cut a buffer into frames with as_frames"
            )
        staged = FrameAccumulator(self._track, self._device)
        try:
            for piece in sources.iterated_pieces(source, mask, shifts):
                self._check_alike(piece.frames.shape[1:], piece.frames.dtype, piece.frames.device)
                staged._add(piece)
        except Exception:
            staged._tally = None
            raise
        finally:  # Ctrl-C is how a live source ends, so it keeps the frames so far
            with staged._turn():
                if staged._tally is not None:
                    self._absorb(staged._tally, staged._frames_device)
        return self

    @never_compiled
    def merge(self, other: "FrameAccumulator") -> "FrameAccumulator":
        """Add the frames of `other`, which may be on any device and stays as it is."""
        if not isinstance(other, FrameAccumulator):
            raise TypeError(
                f"other must be a FrameAccumulator, got {type(other).__name__}; "
                "load a state into one with load_state_dict"
            )
        with other._turn():
            for name in self._track:
                other._check_tracked(name, "the other accumulator")
            tally = other._tally and other._tally.copy(self._device)
        if tally is not None:
            self._absorb(tally, None)
        return self

    def _check_tracked(self, name: str, owner: str) -> None:
        def kept(track: Iterable[str]) -> set[str]:
            return set(field_dtypes(torch.uint8, tuple(track), 0))

        if not kept([name]) <= kept(self._track):
            raise ValueError(f'{owner} tracks only {self._track}; create it with "{name}" in track')

    @never_compiled
    def _result(self, name: str, *arguments: int) -> Tensor:
        with self._turn():
            self._check_tracked(name, "this accumulator")
            if self._tally is None:
                raise ValueError(f"there is no {name} of no frames; call add or extend first")
            result: Tensor = getattr(self._tally, name)(*arguments)
            return result.clone(memory_format=torch.contiguous_format)

    @property
    @never_compiled
    def count(self) -> Tensor:
        """The frames used, in int64: one number, or one for each pixel after a mask or shifts."""
        with self._turn():
            if self._tally is None:
                return torch.zeros((), dtype=torch.int64, device=self._device)
            return self._tally.count().clone(memory_format=torch.contiguous_format)

    def sum(self) -> Tensor:
        """Int64 for bool, 8- and 16-bit frames, and otherwise float64."""
        return self._result("sum")

    def mean(self) -> Tensor:
        """Float32, or float64 for float64 frames. NaN where no frame was used."""
        return self._result("mean")

    def std(self, correction: int = 0) -> Tensor:
        """As `mean`. The variance divides by `count - correction`."""
        correction = checks.as_integer("correction", correction)
        checks.check_correction(correction)
        return self._result("std", correction)

    def min(self) -> Tensor:
        """In the frames' dtype. Its highest value where no frame was used."""
        return self._result("min")

    def max(self) -> Tensor:
        """In the frames' dtype. Its lowest value where no frame was used."""
        return self._result("max")

    @never_compiled
    def state_dict(self) -> dict[str, Any]:
        """A copy of the state on the CPU, which `torch.load` reads with `weights_only=True`."""
        with self._turn():
            return saved.save(self._track, self._tally)

    @never_compiled
    def load_state_dict(self, state: Mapping[str, Any]) -> "FrameAccumulator":
        """Replace the frames and `track` with those of a state from any device."""
        with self._turn():
            self._track, self._tally = saved.load(state, self._device)
            self._frames_device = None
        return self

    def __getstate__(self) -> dict[str, Any]:
        stored = io.BytesIO()  # plain pickle cannot restore a uint16 tensor
        torch.save(self.state_dict(), stored)
        return {"device": str(self._device), "state": stored.getvalue()}

    def __setstate__(self, pickled: Mapping[str, Any]) -> None:
        device = torch.device(pickled["device"])
        present = device.type == "cpu" or device.index < torch.cuda.device_count()
        FrameAccumulator.__init__(self, device=device if present else None)
        self.load_state_dict(torch.load(io.BytesIO(pickled["state"]), weights_only=True))

    def __repr__(self) -> str:
        frames = 0 if self._tally is None else self._tally.frames
        return f'FrameAccumulator(track={self._track}, device="{self._device}", frames={frames})'


FrameAccumulator.__module__ = "torchframes"  # the name that pickles store
