"""`tile_histograms`."""

import math

import numpy as np
import torch
from torch import Tensor

from ...core.bins import Bins, compares_in_float32
from ...core.host_memory import check_fits
from ...core.layout import TensorSpec, mask_spec, sums_exactly, value_range
from ...core.torch_private import can_skip_dispatch
from ..common import checks, plan_cache, registry, stats
from . import family, mosaic
from .limits import Limits, LimitsLike, as_limits
from .tiling import Pair, Sizes, as_pair

MAX_BINS = 2**20
NARROWEST_BIN = 8  # in units in the last place, so that rounding moves no edge by half a bin


def resolve_bins(bins: int, range: Limits, dtype: torch.dtype) -> Bins:
    """Check `bins` and `range` for frames of `dtype`."""
    if not 1 <= bins <= MAX_BINS:
        raise ValueError(f"bins must be from 1 to {MAX_BINS}, got {bins}")
    if range is None:
        if not sums_exactly(dtype):
            example = (0, 1) if dtype.is_floating_point else (0, 65536)
            raise ValueError(
                f"{dtype} frames have no default range; pass range=(low, high), such as {example}"
            )
        lowest, highest = value_range(dtype)
        range = float(lowest), float(highest + 1)
    if len(range) != 2 or not -math.inf < range[0] < range[1] < math.inf:
        raise ValueError(
            f"range must be two finite numbers, (low, high), with low < high, got {tuple(range)}"
        )
    resolved = Bins(bins, *range)
    real = np.float32 if compares_in_float32(dtype) else np.float64
    with np.errstate(over="ignore", invalid="ignore"):
        low, high = real(resolved.low), real(resolved.high)
        overflows = not np.isfinite(high - low) or not np.isfinite(real(range[1] - range[0]))
        spacing = float(np.spacing(np.abs([low, high]).max()))
    if overflows:
        raise ValueError(
            f"range {tuple(range)} is too wide for {real.__name__}, in which {dtype} frames are "
            "compared; pass a narrower range"
        )
    if resolved.width < max(NARROWEST_BIN * spacing, float(np.finfo(real).smallest_normal)):
        raise ValueError(
            f"{bins} bins over the range {tuple(range)} are too narrow for {real.__name__}, in "
            f"which {dtype} frames are compared; pass fewer bins or a wider range"
        )
    return resolved


def _compute(
    frames: Tensor,
    grid: Sizes = None,
    tile: Sizes = None,
    mask: Tensor | None = None,
    bins: int = 256,
    range: Limits = None,
    narrow: bool = False,
) -> Tensor:
    limits = None if range is None else tuple(range)
    key = family.plan_key(frames, grid, tile, mask, "histograms", bins, limits, narrow)
    compute = plan_cache.calls.get(key)
    if compute is None:
        tilings, shape = family.check(frames, grid, tile, mask, narrow)
        resolved = resolve_bins(bins, range, frames.dtype)
        check_fits(f"a result of {bins:,} bins a tile", 8 * bins * math.prod(shape), frames.device)

        def plan() -> plan_cache.Run:
            run: plan_cache.Run = registry.kernels("tiles", frames).plan_tile_histograms(
                TensorSpec.of(frames), mask_spec(mask, frames), tilings, resolved
            )
            return run

        compute = plan_cache.with_new_result((*shape, bins), torch.int64, frames, plan)
        plan_cache.remember(key, compute)
    return compute(frames, mask)


def _edges(bins: Bins, dtype: torch.dtype, like: Tensor) -> Tensor:
    """`Bins.edges` by arithmetic, because an exported reference cannot hold a constant tensor."""
    width, low, high = (stats.constant(like, value) for value in (bins.width, bins.low, bins.high))
    steps = torch.arange(bins.number, device=like.device).to(like.dtype)
    edges = torch.cat([steps * width + low, high[None]])
    return edges.float().to(like.dtype) if compares_in_float32(dtype) else edges


def _reference(
    frames: Tensor,
    grid: Sizes,
    tile: Sizes,
    mask: Tensor | None,
    bins: int,
    range: Limits,
    narrow: bool,
) -> Tensor:
    tilings, shape = family.check(frames, grid, tile, mask, narrow)
    resolved = resolve_bins(bins, range, frames.dtype)
    values, use = family.gather(stats.widen_to_float(frames.detach()), mask, tilings)
    edges = _edges(resolved, frames.dtype, values)
    use = use & (values >= edges[0]) & (values <= edges[-1])
    values = torch.where(use, values, edges[0])
    # ONNX has no binary search, so find the nearest edge by arithmetic and compare with that.
    nearest = ((values - edges[0]) / (edges[-1] - edges[0]) * bins).round().long()
    index = (nearest - (values < edges[nearest]).long()).clamp(max=bins - 1)
    index, ones = (pixels.transpose(-3, -2).flatten(-2) for pixels in (index, use.long()))
    return index.new_zeros((*shape, bins)).scatter_add(-1, index, ones)


def _fake(
    frames: Tensor,
    grid: Sizes,
    tile: Sizes,
    mask: Tensor | None,
    bins: int,
    range: Limits,
    narrow: bool,
) -> Tensor:
    _, shape = family.check(frames, grid, tile, mask, narrow)
    resolve_bins(bins, range, frames.dtype)
    return frames.new_empty((*shape, bins), dtype=torch.int64)


family.define(
    "tile_histograms(Tensor frames, SymInt[2]? grid=None, SymInt[2]? tile=None, Tensor? mask=None,"
    " int bins=256, float[]? range=None, bool narrow=False) -> Tensor",
    compiled=_compute,
    reference=_reference,
    fake=_fake,
    backward=None,
    has_gradient=lambda *_: False,
)


def _call(
    frames: Tensor,
    grid: list[int] | None,
    tile: list[int] | None,
    mask: Tensor | None,
    bins: int,
    range: list[float] | None,
    narrow: bool,
) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript would compile a second condition)
        if can_skip_dispatch(frames, grid, tile, mask, bins, range, narrow):
            return _compute(frames, grid, tile, mask, bins, range, narrow)
    result: Tensor = torch.ops.torchframes.tile_histograms(
        frames, grid, tile, mask, bins, range, narrow
    )
    return result


def tile_histograms(
    frames: Tensor,
    grid: Pair = None,
    tile: Pair = None,
    mask: Tensor | None = None,
    bins: int = 256,
    range: LimitsLike = None,
    narrow: bool = False,
    bayer: str | None = None,
) -> Tensor:
    """Return the histogram of each tile, with the bins of `numpy.histogram`.

    Args:
        frames, grid, tile, mask, narrow, bayer: As for `tile_means`.
        bins: The number of bins, which have equal widths.
        range: `(low, high)`. The last bin includes `high`. Values outside it and NaN are not
            counted. For bools and 8- and 16-bit integers the default runs from the dtype's lowest
            value to its highest plus one. Other dtypes have no default. For 12 bits in uint16,
            pass (0, 4096).

    Returns:
        Int64 counts, `(..., rows, cols, bins)`, or `(..., 4, rows, cols, bins)` with `bayer`.

    Example:
        >>> frame = torch.tensor([[0, 10, 70, 255]], dtype=torch.uint8)
        >>> torchframes.tile_histograms(frame, grid=(1, 2), bins=4)
        tensor([[[2, 0, 0, 0],
                 [0, 1, 0, 1]]])
    """
    grids, tiles, limits = as_pair("grid", grid), as_pair("tile", tile), as_limits("range", range)
    if not torch.jit.is_scripting():
        checks.check_tensors(frames=frames, mask=mask)
        bins = checks.as_integer("bins", bins)
        checks.check_flag("narrow", narrow)
    if bayer is None:
        return _call(frames, grids, tiles, mask, bins, limits, narrow)
    colors, mask = mosaic.split(frames, mask, bayer, narrow)
    return mosaic.join(_call(colors, grids, tiles, mask, bins, limits, True), bayer, 3)
