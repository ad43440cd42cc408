"""Matches frames against one reference, whose spectra are computed once."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.dynamic import packaging
from ..common import stacks
from .edges import FrameEdges, as_planes, sampled_places
from .frequencies import Frequencies
from .peaks import PeakSearch
from .refinement import refine
from .rolls import RollSearch, profiles
from .spectra import CrossSpectrum

# A batch takes about 22 bytes for each pixel. A GPU needs a large one to hide its many launches.
CPU_PIXELS, GPU_PIXELS = 2**20, 2**27
GPU_BYTES_A_PIXEL = 512  # of its whole memory, so that a batch takes a twentieth at most


class Matches(NamedTuple):
    shifts: Tensor  # `(T, 2)`: int64, or float32 to a fraction of a pixel
    scores: Tensor  # deviations above the noise; 0 without a clear match, infinite for a copy
    shared: Tensor  # the share of the correlation that was discounted as noise in both frames


class _Tables:
    """All that depends only on the frames' size. They are kept, since making them is slow."""

    def __init__(self, height: int, width: int, limit: float, device: torch.device) -> None:
        self.grid = Frequencies(height, width, device)
        self.peaks, self.rolls = PeakSearch(self.grid, limit), RollSearch(height, width, device)
        self.samples = sampled_places(height * width, device)


@functools.lru_cache(4)
def _kept_tables(
    height: int, width: int, limit: float, device: torch.device, stream: object
) -> _Tables:
    with torch.autocast(device.type, enabled=False):
        return _Tables(height, width, limit, device)


def _tables_for(frame: Tensor, limit: float, is_traced: bool) -> _Tables:
    """A stream has tables of its own, and so has a graph, which may outlive those that are kept."""
    size = frame.shape[-2], frame.shape[-1], limit, frame.device
    if is_traced:
        return _Tables(*size)
    if frame.is_cuda and torch.cuda.is_current_stream_capturing():
        return _kept_tables.__wrapped__(*size, None)
    return _kept_tables(*size, torch.cuda.current_stream(frame.device) if frame.is_cuda else None)


class Matcher:
    """Takes checked arguments. Without `uses_kernels` it is plain torch, which can be exported."""

    def __init__(
        self,
        frame: Tensor,
        mask: Tensor | None,
        subpixel: bool,
        max_shift: float | None,
        uses_kernels: bool = True,
    ) -> None:
        self._subpixel, self._uses_kernels = subpixel, uses_kernels
        limit = math.inf if max_shift is None else max_shift
        self._limit = limit if subpixel or limit == math.inf else math.floor(limit)
        self._tables = _tables_for(frame, self._limit, not uses_kernels or bool(packaging.get()))
        self._edges, self._sums, no_shifts = self._edges_of(frame[None], mask)
        self._headroom = self._edges.headroom()
        self._spectra = self._edges.spectra(self._headroom, no_shifts)

    def _edges_of(self, stack: Tensor, mask: Tensor | None) -> tuple[FrameEdges, Tensor, Tensor]:
        """With the frames' profiles, and a shift of 0 for each."""
        planes = as_planes(stack, mask)
        sums, zeros = profiles(planes), stack.new_zeros((stack.shape[0], 2), dtype=torch.float32)
        return FrameEdges(planes, self._tables.samples, self._uses_kernels), sums, zeros

    def at_once(self, stack: Tensor, mask: Tensor | None) -> Matches:
        tables, limit = self._tables, self._limit
        edges, sums, no_shifts = self._edges_of(stack, mask)
        correlate = functools.partial(
            CrossSpectrum, grid=tables.grid, uses_kernels=self._uses_kernels
        )
        cross = correlate(edges.spectra(self._headroom, no_shifts), self._spectra)
        peaks = tables.peaks.find(cross, no_shifts)
        if self._subpixel:
            del cross
            # A cap bends a star's profile, and what only one frame shows pulls on a smooth scene.
            # So the fraction of a pixel comes from edges with no cap, where the frames overlap.
            reference = self._edges.spectra(math.inf, -peaks.shifts)
            cross = correlate(edges.spectra(math.inf, peaks.shifts), reference)
        shifts = refine(cross, peaks).nan_to_num(0, 0, 0).clamp(-limit, limit)
        shifts = shifts + 0 if self._subpixel else shifts.round().long()  # adding 0 turns -0 to 0

        rolls, is_roll = tables.rolls.find(sums, self._sums)
        is_roll = is_roll & (rolls.abs().amax(1, keepdim=True) <= limit)
        scores = torch.where(is_roll.any(1), math.inf, peaks.scores)
        return Matches(torch.where(is_roll, rolls.to(shifts.dtype), shifts), scores, peaks.shared)

    def match(self, stack: Tensor, mask: Tensor | None) -> Matches:
        """The same, in batches of bounded memory."""
        if packaging.get():  # a package cannot loop over a dynamic number of frames
            return self.at_once(stack, mask)
        pixels = CPU_PIXELS
        if stack.is_cuda:
            memory = torch.cuda.get_device_properties(stack.device).total_memory
            pixels = min(GPU_PIXELS, memory // GPU_BYTES_A_PIXEL)
        step = max(1, pixels // math.prod(stack.shape[1:]))
        dtype = torch.float32 if self._subpixel else torch.int64
        shifts = stack.new_empty((len(stack), 2), dtype=dtype)
        scores, shared = stack.new_empty((2, len(stack)), dtype=torch.float32)
        use = stacks.expand_mask(mask, stack)
        for start in range(0, len(stack), step):
            part = slice(start, start + step)
            with torch.autocast(stack.device.type, enabled=False):
                found = self.at_once(stack[part], None if use is None else use[part])
            shifts[part], scores[part], shared[part] = found
        return Matches(shifts, scores, shared)
