"""`chunked_tile_means` and `chunked_accumulate_`, which stream a host stack through a device."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy

from ..core.arguments import at_least
from ..core.frames import as_frames
from ..core.host_memory import check_fits, prefer_huge_pages
from ..core.interop import is_viewable
from ..ops.common import checks, registry, stacks
from ..ops.temporal import accumulate
from ..ops.temporal.overflow import OVERFLOW_CHOICES
from ..ops.tiles import means as tiles
from ..ops.tiles import mosaic
from ..ops.tiles.limits import Limits, LimitsLike, as_limits
from ..ops.tiles.tiling import Pair, Sizes, as_pair
from ..streaming import sources
from ..streaming.chunks import stream_chunks, tune_for_kernels
from ..streaming.device_transfer import DeviceTransfer, open_transfer
from ..streaming.futures import SMALL_RESULT
from ..streaming.mapping import map_source
from ..streaming.sizing import ChunkSizing
from ..streaming.sources import is_array
from .frame_file import FrameFile

if TYPE_CHECKING:
    SourceLike = Any
else:
    SourceLike = Tensor  # TorchScript takes only tensors

ops = torch.ops.torchframes
TAGS = (torch.Tag.cudagraph_unsafe,)  # These ops wait for the GPU, and copy on the host


def _check_chunk_frames(chunk_frames: int | None) -> None:
    if chunk_frames is not None:
        at_least(1, "chunk_frames", chunk_frames)


def _is_stack(frames: object) -> bool:
    """Whether `frames` can go to the op as a tensor. Any other source is streamed directly."""
    if isinstance(frames, (Tensor, Proxy)):
        return True
    if isinstance(frames, np.ndarray) and frames.ndim <= 2:  # one frame is cheap to copy
        return True
    # A memmap is streamed, which releases its pages as they are used.
    return is_array(frames) and is_viewable(frames) and not isinstance(frames, np.memmap)


def _open(source: Any, transfer: DeviceTransfer) -> sources.FrameSource:
    opened = sources.open_source(source, False, sources.Reading(transfer))
    checks.refuse_gradient(opened.requires_grad, "an iterable has", ", or stack them")
    return opened


def _as_stack(frames: Any) -> Any:
    return frames if isinstance(frames, (Tensor, Proxy)) else as_frames(frames)


def _like(frames: Tensor, device: torch.device | str) -> Tensor:
    """A stand-in for the frames on another device, for checks."""
    checks.check_strided("frames", frames)
    return frames.new_empty((), device=device).expand(frames.shape)


# chunked_tile_means


def _apply(
    function: Callable[..., Tensor],
    frames: Tensor,
    grid: Sizes,
    tile: Sizes,
    narrow: bool,
    valid: Limits,
    bayer: str | None,
) -> Tensor:
    """Call one implementation of the op `tile_means`, which knows nothing of mosaics.

    Here `bayer` is an argument of the op, so that a mosaic is split only once it is on the device.
    """
    if bayer is None:
        return function(frames, grid, tile, None, narrow, valid)
    colors, _ = mosaic.split(frames, None, bayer, narrow)
    return mosaic.join(function(colors, grid, tile, None, True, valid), bayer)


def _chunk_means(
    grid: Sizes, tile: Sizes, valid: Limits, bayer: str | None, chunk: Tensor
) -> Tensor:
    stacks.check_stack_shape(chunk.shape, chunk.dtype)
    narrow = True  # the source has been checked
    return _apply(tiles.compute_means, chunk, grid, tile, narrow, valid, bayer)


def _source_means(
    source: Any,
    grid: Sizes,
    tile: Sizes,
    chunk_frames: int | None,
    device: Any,
    narrow: bool,
    valid: Limits,
    bayer: str | None,
    out: Any = None,
) -> Tensor:
    transfer = open_transfer(device)
    opened = _open(source, transfer)
    sizing = ChunkSizing(chunk_frames, 0, None)
    if opened.spec is None and isinstance(source, FrameFile):
        nothing = torch.empty(0, *source.shape, dtype=source.dtype, device="cpu")
        return _apply(tiles.fake_means, nothing, grid, tile, True, valid, bayer)
    if opened.spec is not None:  # an array may be one (H, W, C) image, so check its whole shape
        checks.check_channels_first(source.shape if is_array(source) else opened.spec.shape, narrow)
    tune_for_kernels(sizing, opened, transfer, by_frame=True)
    fn = functools.partial(_chunk_means, grid, tile, valid, bayer)
    means: Tensor = map_source(fn, opened, transfer, sizing, out, retry=True)
    return means


def _fake_means(
    frames: Tensor,
    grid: Sizes = None,
    tile: Sizes = None,
    chunk_frames: int | None = None,
    device: torch.device | None = None,
    narrow: bool = False,
    valid: Limits = None,
    bayer: str | None = None,
) -> Tensor:
    _check_chunk_frames(chunk_frames)
    means = _apply(tiles.fake_means, frames, grid, tile, narrow, valid, bayer)
    return torch.empty_like(means, device="cpu") if frames.is_cuda else means


def _means(
    frames: Tensor,
    grid: Sizes = None,
    tile: Sizes = None,
    chunk_frames: int | None = None,
    device: torch.device | None = None,
    narrow: bool = False,
    valid: Limits = None,
    bayer: str | None = None,
) -> Tensor:
    arguments = grid, tile, chunk_frames, device
    like = _fake_means(_like(frames, "meta"), *arguments, narrow, valid, bayer)
    check_fits("the result", like.nbytes, torch.device("cpu"))
    if like.nbytes <= SMALL_RESULT:  # one download at the end is quicker than a thread for them
        out = torch.empty(like.shape, dtype=like.dtype, device=open_transfer(device).device)
    else:
        out = prefer_huge_pages(torch.empty_like(like, device="cpu"))
    stack, rows = (frames[None], out[None]) if frames.dim() == 2 else (frames, out)
    if len(stack):
        _source_means(stack.detach(), *arguments, narrow=True, valid=valid, bayer=bayer, out=rows)
    return out.cpu()


def _reference_means(
    frames: Tensor,
    grid: Sizes = None,
    tile: Sizes = None,
    chunk_frames: int | None = None,
    device: torch.device | None = None,
    narrow: bool = False,
    valid: Limits = None,
    bayer: str | None = None,
) -> Tensor:
    _check_chunk_frames(chunk_frames)
    return _apply(tiles.reference_means, frames, grid, tile, narrow, valid, bayer).cpu()


def _batched_means(
    info: Any, dims: Sequence[int], frames: Tensor, *others: Any
) -> tuple[Tensor, int]:
    *arguments, narrow, valid, bayer = others
    dim = 1 if frames.dim() > 3 else 0  # time stays first
    sample_shape = frames.movedim(dims[0], 0).shape[1:]
    checks.check_frames(sample_shape, frames.dtype)
    checks.check_channels_first(sample_shape, narrow)
    return ops.chunked_tile_means(frames.movedim(dims[0], dim), *arguments, True, valid, bayer), dim


def _means_backward(
    grads: Sequence[Tensor], results: Sequence[Tensor], frames: Tensor, *others: Any
) -> Tensor:
    grid, tile, *_, valid, bayer = others
    grad = grads[0].to(frames.device)
    if bayer is None:
        return tiles.means_backward([grad], results, frames, grid, tile, valid=valid)
    # Ordering the colours a second time puts each back in its place in the pattern.
    grad = mosaic.join(grad.unflatten(-3, (2, 2)), bayer).unflatten(-3, (2, 2))
    colors = tiles.means_backward([grad], results, mosaic.colors(frames), grid, tile, valid=valid)
    return colors.movedim((-4, -3), (-3, -1)).reshape(frames.shape)


registry.define(
    "chunked_tile_means(Tensor frames, SymInt[2]? grid=None, SymInt[2]? tile=None,"
    " int? chunk_frames=None, Device? device=None, bool narrow=False, float[]? valid=None,"
    " str? bayer=None) -> Tensor",
    compiled=_means,
    reference=_reference_means,
    fake=_fake_means,
    batched=_batched_means,
    backward=_means_backward,
    linear=lambda frames, grid, tile, chunk_frames, device, narrow, valid, bayer: valid is None,
    tags=TAGS,
)


# chunked_accumulate_


def _add_chunks(total: Tensor, source: Any, chunk_frames: int | None, overflow: str) -> None:
    """Adds to a copy, so that `total` stays as it was if the source fails or a sum overflows.

    A float32 total is copied as float64, or it would be rounded again for every chunk.
    """
    sums = total.to(torch.float64 if total.dtype is torch.float32 else total.dtype, copy=True)
    transfer = open_transfer(total.device)
    opened = _open(source, transfer)
    sizing = ChunkSizing(chunk_frames, 0, None)
    tune_for_kernels(sizing, opened, transfer)
    with contextlib.closing(stream_chunks(opened, transfer, sizing)) as arrivals:
        for _, chunk in arrivals:
            if chunk.dim() == total.dim():  # which `accumulate_` would take for one frame
                raise ValueError(
                    f"total has the shape {tuple(total.shape)}, but each frame of the source has "
                    f"{tuple(chunk.shape[1:])}; they must match"
                )
            ops.accumulate_(sums, chunk, None, None, overflow)
            del chunk  # so that the next takes its memory
    total.copy_(sums)


def _check_accumulate(
    total: Tensor, frames: Tensor, chunk_frames: int | None = None, overflow: str = "raise"
) -> Tensor:
    _check_chunk_frames(chunk_frames)
    return accumulate.check_accumulate(total, _like(frames, total.device), overflow=overflow)


def _accumulate(
    total: Tensor, frames: Tensor, chunk_frames: int | None = None, overflow: str = "raise"
) -> None:
    stack = frames.view(_check_accumulate(total, frames, chunk_frames, overflow).shape)
    checks.overlap_check("total", total, frames=frames)(total, frames)
    if frames.device == total.device:  # there is nothing to stream
        ops.accumulate_(total, stack.detach(), None, None, overflow)
    else:
        _add_chunks(total, stack.detach(), chunk_frames, overflow)


def _reference_accumulate(
    total: Tensor, frames: Tensor, chunk_frames: int | None = None, overflow: str = "raise"
) -> Tensor:
    _check_chunk_frames(chunk_frames)
    return accumulate.reference_accumulate(total, frames.to(total.device), overflow=overflow)


def _batched_accumulate(
    info: Any, dims: Sequence[int | None], total: Tensor, frames: Tensor, *others: Any
) -> None:
    total, frames, _ = accumulate.batch_addition(info, (*dims[:2], None), total, frames, None)
    ops.chunked_accumulate_(total, frames, *others)


registry.define_in_place(
    "chunked_accumulate_(Tensor(a!) total, Tensor frames, int? chunk_frames=None,"
    ' str overflow="raise")',
    compiled=_accumulate,
    reference=_reference_accumulate,
    check=_check_accumulate,
    batched=_batched_accumulate,
    tags=TAGS,
)


def chunked_tile_means(
    frames: SourceLike,
    grid: Pair = None,
    tile: Pair = None,
    chunk_frames: int | None = None,
    device: torch.device | None = None,
    narrow: bool = False,
    valid: LimitsLike = None,
    bayer: str | None = None,
) -> Tensor:
    """`tile_means` of a host stack of any size. The result is on the host, and safe to read.

    Args:
        frames: `(T, ..., H, W)`. Outside TorchScript, any source that `chunks` takes.
        grid, tile, narrow, valid, bayer: As for `tile_means`.
        chunk_frames: The frames that go to the device at a time. By default up to 256 MiB of them.
        device: Where they go. The default is CUDA where there is one, and otherwise the CPU.

    Returns:
        `(T, ..., rows, cols)`, or `(T, ..., 4, rows, cols)` with `bayer`. The values and dtype
        are those of `tile_means`.

    Example:
        >>> import torch, torchframes
        >>> frames = (torch.full((48, 64), value, dtype=torch.uint8) for value in range(100))
        >>> torchframes.chunked_tile_means(frames, grid=(3, 4)).shape
        torch.Size([100, 3, 4])
    """
    grids, tiles = as_pair("grid", grid), as_pair("tile", tile)
    limits = as_limits("valid", valid)
    if not torch.jit.is_scripting():
        checks.check_flag("narrow", narrow)
        if not _is_stack(frames):
            return _source_means(frames, grids, tiles, chunk_frames, device, narrow, limits, bayer)
        frames = _as_stack(frames)
    means: Tensor = torch.ops.torchframes.chunked_tile_means(
        frames, grids, tiles, chunk_frames, device, narrow, limits, bayer
    )
    return means


def chunked_accumulate_(
    total: Tensor, frames: SourceLike, chunk_frames: int | None = None, overflow: str = "raise"
) -> Tensor:
    """`accumulate_` of a host stack of any size, streamed to `total`'s device. Returns `total`.

    Args:
        total: As for `accumulate_`. It stays as it was if the source fails or a sum overflows.
        frames: `(T, ..., H, W)`. Outside TorchScript, any source that `chunks` takes. They may be
            overwritten as soon as this returns.
        chunk_frames: The frames that go to the device at a time. By default up to 256 MiB of them.
        overflow: As for `accumulate_`.
    """
    if not torch.jit.is_scripting():
        checks.check_tensors(total=total)
        checks.check_choice("overflow", overflow, OVERFLOW_CHOICES)
        if not _is_stack(frames):
            checks.overlap_check("total", total)(total)
            _add_chunks(total, frames, chunk_frames, overflow)
            return total
        frames = _as_stack(frames)
    result: Tensor = torch.ops.torchframes.chunked_accumulate_(
        total, frames, chunk_frames, overflow
    )
    return result
