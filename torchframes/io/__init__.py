"""Write frames to files, and tell which file failed. To read files, use `torchframes.open_frames`.

Only the names in `__all__` are public.
"""

from .errors import FileError
from .writers.frames import FrameWriter
from .writers.output import OutputFile

__all__ = ["FileError", "FrameWriter", "OutputFile"]
