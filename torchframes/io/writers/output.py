"""An output file that appears whole or not at all, and replaces another only on request."""

import contextlib
import io
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import FileError


def _check_replaceable(name: str, existing: os.stat_result, inputs: Iterable[Path | int]) -> None:
    if not stat.S_ISREG(existing.st_mode):
        raise FileError(name, "it is a folder, pipe or device, but the output must be a file")
    for source in inputs:
        with contextlib.suppress(OSError):
            if os.path.samestat(existing, os.stat(source)):
                raise FileError(name, "it is an input, which is never overwritten")
    if not os.access(name, os.W_OK):
        raise FileError(name, "it is read-only")


class Output:
    """Written under a temporary name, which `creating` changes at the end.

    It is enough of a file for tifffile, and has no descriptor: given one, NumPy reports a full disk
    without its cause.
    """

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name, self._file = name, file

    def write(self, data: bytes | memoryview) -> int:
        with _writing(self.name):
            return self._file.write(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        with _writing(self.name):
            return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def flush(self) -> None:
        with _writing(self.name):
            self._file.flush()

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


@contextlib.contextmanager
def _writing(name: str) -> Iterator[None]:
    """The system's error names the temporary file, or none."""
    try:
        yield
    except OSError as error:
        raise FileError(name, f"cannot be written ({error.strerror or error})") from error


def _rename_without_replacing(source: Path, target: Path) -> None:
    """Creating the target first reserves its name, also where there are no hard links."""
    target.touch(exist_ok=False)
    try:
        source.replace(target)
    except OSError:
        target.unlink()
        raise


@contextlib.contextmanager
def creating(
    name: str, inputs: Iterable[Path | int] = (), overwrite: bool = False, is_live: bool = False
) -> Iterator[Output]:
    """After any failure, what was at `name` is as it was.

    Args:
        inputs: Paths or descriptors of the files that must never be replaced.
        overwrite: Whether any other file at `name` may be replaced.
        is_live: The result cannot be computed again. If another program takes `name` in the
            meantime, the result is saved under a different name.
    """
    target = Path(os.path.realpath(name))  # a link is written through, as `open` would
    with _writing(name):
        if not target.parent.is_dir():
            raise FileError(name, f"there is no folder {target.parent}")
        existing = target.stat() if target.exists() else None
    if existing is not None:
        _check_replaceable(name, existing, inputs)
        if not overwrite:
            raise FileError(name, "it exists; choose another name, or pass --overwrite")

    token = secrets.token_hex(8)
    temporary, file = target.with_name(f".torchframes-{token}.part"), None
    try:
        with _writing(name):
            file = temporary.open("xb")
        if existing is not None:
            with contextlib.suppress(OSError):  # not every file system has permissions
                temporary.chmod(stat.S_IMODE(existing.st_mode))
        yield Output(name, file)
        with _writing(name):
            file.close()
            try:
                (Path.replace if overwrite else _rename_without_replacing)(temporary, target)
            except FileExistsError:
                advice = "choose another name, or pass --overwrite"
                if is_live:
                    spare = temporary.rename(target.with_name(f"result-{token}{Path(name).suffix}"))
                    advice = f"the result is in {spare}"
                raise FileError(name, f"it appeared while the command ran; {advice}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if file is not None:
            with contextlib.suppress(OSError):  # a full disk fails again here
                file.close()
