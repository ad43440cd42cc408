"""What Ctrl-C and a request to end do."""

import contextlib
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from types import FrameType

from ..io.errors import FileError
from ..io.reader import Array


class Terminated(BaseException):
    """Unwinds as Ctrl-C does, so that the temporary file is removed."""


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
    """Makes Ctrl-C the end of a live source. It breaks only into a read, so no frame is lost."""

    def __init__(self) -> None:
        self._is_asked = self._is_reading = False

    def _interrupt(self, number: int, _: FrameType | None) -> None:
        is_repeated, self._is_asked = self._is_asked, True
        if self._is_reading or is_repeated:
            raise KeyboardInterrupt

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return _handling("SIGINT", self._interrupt)

    def frames(self, source: Iterable[Array]) -> Generator[Array, None, None]:
        """To be read in the main thread, which is where signals arrive."""
        frames = iter(source)
        while True:
            try:
                self._is_reading = True
                frame = None if self._is_asked else next(frames, None)
            except (KeyboardInterrupt, FileError):
                if not self._is_asked:  # Ctrl-C also stops the producer, maybe within a frame
                    raise
                return
            finally:
                self._is_reading = False
            if frame is None:
                return
            yield frame
