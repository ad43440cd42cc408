"""What Ctrl-C, SIGTERM and SIGHUP do."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

from .. import FrameFile, LiveFrames
from ..io import FileError
from .text import counted


class Terminated(BaseException):
    """Raised on SIGTERM or SIGHUP. It unwinds as Ctrl-C does, which removes the temporary file."""

    def __init__(self, number: int, message: str = "terminated") -> None:
        super().__init__(message)
        self.number = number


@contextlib.contextmanager
def _handling(name: str, handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Handle a signal within the block, unless it is being ignored, as under nohup."""
    number = getattr(signal, name, None)
    in_main = threading.current_thread() is threading.main_thread()
    if number is None or not in_main or signal.getsignal(number) is signal.SIG_IGN:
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


class PipeEnding:
    """Makes a signal end a command's pipes and not the command, so that the results are kept.

    Ctrl-C is the normal way to end a pipe. Any other cause is reported once the results are saved.
    """

    def __init__(self, files: Iterable[FrameFile]) -> None:
        self._pipes = [file for file in files if isinstance(file, LiveFrames)]
        self._is_signalled = False
        self._termination: Terminated | None = None

    def _read_error(self) -> FileError | None:
        return next((pipe.error for pipe in self._pipes if pipe.error is not None), None)

    def _frames_read(self) -> int:
        return sum(pipe.frames_read for pipe in self._pipes)

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if self._is_signalled:
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            return  # `timeout` and a closing terminal send their signal twice
        self._is_signalled = True
        if number != signal.SIGINT and self._read_error() is None:
            self._termination = Terminated(number)
        with contextlib.ExitStack() as stops:  # `stop` may raise to end a read, yet all must run
            for pipe in self._pipes:
                stops.callback(pipe.stop)

    @contextlib.contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        with contextlib.ExitStack() as handlers:
            for name in ("SIGINT", "SIGTERM", "SIGHUP") if self._pipes else ():
                handlers.enter_context(_handling(name, self._on_signal))
            yield

    def raise_if_empty(self) -> None:
        """A failure before the first frame leaves nothing worth keeping."""
        failure = self._termination or self._read_error()
        if failure is not None and self._frames_read() == 0:
            raise failure

    def raise_if_cut_short(self) -> None:
        """Call it once the results are saved or printed."""
        kept = f"the result of {counted(self._frames_read(), 'whole frame')} was kept"
        if self._termination is not None:
            raise Terminated(self._termination.number, f"terminated; {kept}")
        if (error := self._read_error()) is not None:
            name, cause = error.args
            raise FileError(name, f"{cause}; {kept}")
