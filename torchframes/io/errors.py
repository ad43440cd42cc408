"""Errors that name a file and a cause, in one line."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any


class FileError(ValueError):
    """A file cannot be read or written as asked. `args` is its name, and the cause in one line."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, " ".join(cause.split()))

    def __str__(self) -> str:
        return ": ".join(self.args)


def require(module: str, name: str, extra: str = "io") -> Any:
    """Import the library that the file `name` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{name}: this needs the module {module.partition('.')[0]}; "
            f"install it with: pip install 'torchframes[{extra}]'"
        ) from error


@contextlib.contextmanager
def blaming(name: str, kind: str) -> Iterator[None]:
    """Libraries raise every type of error for a damaged file, and seldom say which file."""
    try:
        yield
    except (FileError, ImportError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, (FileNotFoundError, PermissionError, IsADirectoryError)):
            raise
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise FileError(name, f"damaged, or not {kind} ({cause})") from error
