"""The progress bar of the workflows that read files."""

from collections.abc import Sequence
from typing import Any

from .frame_file import FrameFile


def frame_bar(files: Sequence[FrameFile], is_shown: bool) -> Any:
    """A tqdm bar for the frames of these files, which disappears when it is closed."""
    from tqdm import tqdm

    lengths = [file.estimated_length for file in files]
    total = None if None in lengths else sum(filter(None, lengths))
    return tqdm(total=total, unit="frame", leave=False, disable=not is_shown)
