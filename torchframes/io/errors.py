"""Errors that name a file and a cause, in one line."""

import contextlib
import errno
import importlib
import re
from collections.abc import Iterator
from typing import Any


class FileError(ValueError):
    """A file cannot be read or written as asked. `args` is its name, and the cause in one line."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, " ".join(cause.split()))

    def __str__(self) -> str:
        return ": ".join(self.args)

    @property
    def is_damage(self) -> bool:
        """Whether the file is damaged or cut, and not merely unlike what was asked for."""
        return re.match(r"damaged|truncated|the file is empty", self.args[1]) is not None


def require(module: str, name: str) -> Any:
    """Import the library that the file `name` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("PIL", "pillow")
        raise ImportError(
            f"{name}: this needs {package}; install it with: pip install {package}"
        ) from error


def _is_the_systems(error: Exception) -> bool:
    if isinstance(error, RuntimeError):  # threads do not start when Python is ending, or has many
        return re.search(r"new thread|after (interpreter )?shutdown", str(error)) is not None
    is_exhausted = getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
    return is_exhausted or isinstance(
        error, (FileNotFoundError, PermissionError, IsADirectoryError)
    )


@contextlib.contextmanager
def blaming(name: str, kind: str) -> Iterator[None]:
    """Libraries raise every type of error for a damaged file, and seldom say which file."""
    try:
        yield
    except (FileError, ImportError, MemoryError):
        raise
    except Exception as error:
        if _is_the_systems(error):
            raise
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise FileError(name, f"damaged, or not {kind} ({cause})") from error
