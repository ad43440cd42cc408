"""What `tiles` and `regions` share: measure each frame, then save, plot or describe the results."""

import contextlib
from argparse import Namespace
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from .. import FrameFile, imap_chunks
from . import inputs
from .messages import print_report
from .plotting import check_plotting
from .running import output_extension, running
from .tables import ArrayWriter, CsvWriter, Keys
from .text import Array

ARRAY, TABLE, PLOT = ".npy", ".csv", ".png"


class Measurement(Protocol):
    """A command's own part. `add` gets the results only if `report` or `draw_png` will follow."""

    keys: Keys  # as for `CsvWriter`
    columns: Sequence[str]

    def start(self, device: Any, group: Any) -> None: ...
    def measure(self, chunk: Tensor) -> Tensor: ...
    def add(self, numbers: Sequence[int], times: Array, results: Array) -> None: ...
    def report(self) -> str: ...
    def draw_png(self) -> bytes: ...


def check_output(name: str | None) -> str | None:
    """Gives the extension. Call it before any input is opened."""
    extension = output_extension(name, (ARRAY, TABLE, PLOT))
    if name is not None and extension == PLOT:
        check_plotting(name)
    return extension


def measure_frames(
    flags: Namespace, extension: str | None, files: Sequence[FrameFile], job: Measurement
) -> None:
    """Measure the first of `files`. The others are inputs too, which the output may not replace."""
    with running(flags, files) as (rank, output, options):
        add, count = job.add, 0
        if output is not None and extension == ARRAY:
            add = ArrayWriter(output).add
        elif output is not None and extension == TABLE:
            add = CsvWriter(output, job.keys, job.columns).add
        job.start(options["device"], options["group"])
        with contextlib.closing(imap_chunks(job.measure, files[0], copy=False, **options)) as parts:
            for numbers, times, results in parts:
                count += len(numbers)
                add(numbers, times.numpy(), results.numpy())
        if rank > 0:
            return
        if count == 0:
            raise inputs.no_frames(files[0], flags)
        if output is None:
            print_report(job.report())
        elif extension == PLOT:
            output.write(job.draw_png())
