"""What Ctrl-C and a request to end do."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import cast

from ..io.errors import FileError
from ..io.pipe import PipeReader
from ..io.reader import Array
from ..workflows.frame_file import FrameFile
from .text import counted

TOO_LONG = "its frames do not all fit in memory; raise --memory-limit, or save them to a file first"


class Terminated(BaseException):
    """Unwinds as Ctrl-C does, so that the temporary file is removed."""

    def __init__(self, number: int, message: str = "terminated") -> None:
        super().__init__(message)
        self.number = number


class _ReadInterrupted(BaseException):
    """Breaks out of a read that might otherwise wait for ever."""


@contextlib.contextmanager
def _handling(name: str, handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    number = getattr(signal, name, None)
    in_main = threading.current_thread() is threading.main_thread()
    if number is None or not in_main or signal.getsignal(number) is signal.SIG_IGN:  # as by nohup
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@contextlib.contextmanager
def raising_on_termination() -> Iterator[None]:
    def terminate(number: int, _: FrameType | None) -> None:
        raise Terminated(number)

    with _handling("SIGTERM", terminate), _handling("SIGHUP", terminate):
        yield


class LiveEnd:
    """Turns a signal or a read error into the end of a pipe, so that its results are not lost.

    Ctrl-C is the normal way to end a pipe. Any other cause is raised by `check`, afterwards.
    """

    def __init__(self) -> None:
        self._pipe: PipeReader | None = None
        self._is_signalled = self._is_reading = self._is_draining = False
        self._failure: FileError | Terminated | None = None
        self._count = 0
        self.most_frames = sys.maxsize  # for work that must keep them all in memory

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if self._is_signalled:
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            return  # `timeout` and a closing terminal send their signal twice
        self._is_signalled = True
        if number != signal.SIGINT:
            self._failure = self._failure or Terminated(number)
        self._is_draining = self._pipe is not None and self._pipe.finish()
        if self._is_reading and not self._is_draining:
            raise _ReadInterrupted

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in "SIGINT", "SIGTERM", "SIGHUP":
                stack.enter_context(_handling(name, self._on_signal))
            yield

    def _next(self, frames: Iterator[Array]) -> Array | None:
        try:
            self._is_reading = True
            return next(frames, None) if self._is_draining or not self._is_signalled else None
        finally:
            self._is_reading = False

    def frames(self, pipe: FrameFile) -> Generator[Array, None, None]:
        """To be read in the main thread, which is where signals arrive."""
        self._pipe, frames = cast(PipeReader, pipe._reader), iter(pipe._lend())
        try:
            while (frame := self._next(frames)) is not None:
                if self._count >= self.most_frames:
                    self._failure = self._failure or FileError(pipe.name, TOO_LONG)
                    break
                self._count += 1
                yield frame
        except _ReadInterrupted:
            pass
        except FileError as error:
            if not self._is_signalled:  # a signal may stop the writer in the middle of a frame
                self._failure = self._failure or error
        self._is_draining = False
        if self._failure is not None and self._count == 0:
            raise self._failure

    def check(self) -> None:
        """Call it once the results are saved or printed."""
        kept = f"the result of {counted(self._count, 'whole frame')} was kept"
        if isinstance(self._failure, Terminated):
            raise Terminated(self._failure.number, f"terminated; {kept}")
        if self._failure is not None:
            name, cause = self._failure.args
            raise FileError(name, f"{cause}; {kept}")
