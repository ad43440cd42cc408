"""`open_frames`: a path as a source of frames."""

from typing import Any

import torch

from ..core.arguments import at_least
from ..io.errors import blaming
from ..io.opening import EXTENSIONS, open_reader
from ..io.palettes import PALETTES
from ..io.reader import MAX_FRAME_BYTES
from .file_reading import refusal
from .frame_file import FrameFile


def open_frames(
    path: Any,
    *,
    start: int | None = None,
    stop: int | None = None,
    step: int | None = None,
    format: str | None = None,
    max_frame_bytes: int = MAX_FRAME_BYTES,
    palette: str | None = None,
    decoder: str = "auto",
    on_damage: str = "raise",
    **options: Any,
) -> FrameFile:
    """Open a video, an image stack or raw frames, to be read lazily and at full bit depth.

    Args:
        path: A file; or a folder, a glob or a list of files that make one recording. For a video
            also its bytes, or a seekable binary file, which is read into memory; and for raw frames
            a pipe, an open binary file or "-". It is never taken as a URL.
        start, stop, step: The frames to read, as in a slice.
        format: The default follows the extension, then the content, and is "raw" with `shape`.
        max_frame_bytes: A larger frame is refused before anything is allocated for it.
        palette: "colors" or "indices". A PNG, GIF, BMP or video whose palette is not plain grey
            needs it. It has no effect on other files, or on an animated PNG or GIF.
        decoder: What decodes a video that is streamed or read to a CUDA device: "gpu", "cpu", or
            "auto" for the GPU where it can and is faster. "gpu" raises where it cannot.
        on_damage: "raise" fails when a read reaches damage. "skip" reads a video past it and
            any other file up to it, warns, and lists what is left out in `FrameFile.damage`.
        options: Those of the format, which docs/files.md leads to. None leaves one at its default.

    Returns:
        A `FrameFile`, which every function that takes a source accepts.

    Raises:
        OSError: The file cannot be opened.
        io.FileError: It is damaged, or the options do not fit it. Reading raises this too.
        ImportError: The library that its format needs is not installed.

    Example:
        >>> import numpy as np, pathlib, tempfile, torchframes
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "stack.npy")
        ...     np.save(path, np.zeros((100, 6, 8), np.uint16))
        ...     frames = torchframes.open_frames(path, step=10)
        ...     len(frames), frames.shape, frames.dtype
        (10, (6, 8), torch.uint16)
    """
    if format is not None and format not in EXTENSIONS:
        raise ValueError(f"format must be one of {', '.join(EXTENSIONS)}, got {format!r}")
    if palette is not None and palette not in PALETTES:
        raise ValueError(f"palette must be 'colors' or 'indices', got {palette!r}")
    if decoder not in ("auto", "gpu", "cpu"):
        raise ValueError(f"decoder must be 'auto', 'gpu' or 'cpu', got {decoder!r}")
    if on_damage not in ("raise", "skip"):
        raise ValueError(f"on_damage must be 'raise' or 'skip', got {on_damage!r}")
    options["palette"] = palette
    limit = at_least(1, "max_frame_bytes", max_frame_bytes)
    given = {name: value for name, value in options.items() if value is not None}
    reader = open_reader(path, format, limit, on_damage == "skip", given)
    with blaming(reader.name, reader.kind):
        reader.find_damage()
    if decoder == "gpu" and not (reader.format == "video" and torch.cuda.device_count()):
        causes = {"video": "torch finds no CUDA GPU", "folder": "it is not one video"}
        raise refusal(reader, causes.get(reader.format, "it is not a video"))
    reader.decoder = decoder
    frames: FrameFile = FrameFile(reader)[start:stop:step]
    frames._warn_of_damage()
    return frames
