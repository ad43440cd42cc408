"""`unpack`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.layout import TensorSpec, placement
from ...core.packings import PACKINGS, BitField
from ...core.torch_private import can_skip_dispatch
from ..common import checks, plan_cache, registry
from ..common.batching import Dims, batch_first


def _check(frames: Tensor, packing: str) -> tuple[int, ...]:
    """Check the arguments, and return the result's shape."""
    checks.check_choice("packing", packing, list(PACKINGS))
    checks.check_strided("frames", frames)
    if frames.dtype != torch.uint8:
        raise TypeError(
            f"packed frames must be bytes, got {frames.dtype}; read the data as uint8, or pass "
            "frames.view(torch.uint8)"
        )
    if frames.dim() == 0:
        raise ValueError("packed frames must have the shape (..., bytes in a row), got ()")
    length, group = frames.shape[-1], PACKINGS[packing].group_bytes
    pixels = len(PACKINGS[packing].pixels)
    if checks.known(length % group != 0):
        raise ValueError(
            f"a row has {length} bytes, but {packing} packs {pixels} pixels into each {group} "
            f"bytes; cut off the rows' padding with frames[..., : width * {group} // {pixels}]"
        )
    return *frames.shape[:-1], length // group * pixels


def _plan(frames: Tensor, packing: str) -> Callable[[Tensor], Tensor]:
    def plan() -> plan_cache.Run:
        kernels = registry.kernels("unpack", frames)
        run: plan_cache.Run = kernels.plan_unpack(TensorSpec.of(frames), PACKINGS[packing])
        return run

    return plan_cache.with_new_result(_check(frames, packing), torch.uint16, frames, plan)


def _compute(frames: Tensor, packing: str) -> Tensor:
    key = "unpack", placement(frames), packing
    compute = plan_cache.calls.get(key) or plan_cache.remember(key, _plan(frames, packing))
    return compute(frames)


def _reference(frames: Tensor, packing: str) -> Tensor:
    shape, layout = _check(frames, packing), PACKINGS[packing]
    # Unlike a reshape, indexing leaves a symbolic length free. A last partial group fails here.
    starts = torch.arange(0, frames.shape[-1], layout.group_bytes, device=frames.device)
    group = [frames.index_select(-1, starts + i).int() for i in range(layout.group_bytes)]

    def bits(field: BitField) -> Tensor:
        byte, lowest = divmod(field.start, 8)
        value: Tensor = group[byte] // 2**lowest % 2**field.length * 2**field.shift
        return value

    pixels = torch.stack([bits(first) + bits(second) for first, second in layout.pixels], -1)
    return pixels.flatten(-2).narrow(-1, 0, shape[-1]).to(torch.uint16).contiguous()


def _fake(frames: Tensor, packing: str) -> Tensor:
    return frames.new_empty(_check(frames, packing), dtype=torch.uint16)


def _batched(info: Any, dims: Dims, frames: Tensor, packing: str) -> tuple[Tensor, int]:
    frames = batch_first(frames, dims[0], info.batch_size)
    _check(frames.new_empty(()).expand(frames.shape[1:]), packing)
    return torch.ops.torchframes.unpack(frames, packing), 0


registry.define(
    "unpack(Tensor frames, str packing) -> Tensor",
    compiled=_compute,
    reference=_reference,
    fake=_fake,
    batched=_batched,
    backward=None,
)


def unpack(frames: Tensor, packing: str) -> Tensor:
    """Unpack rows of bytes that hold 10- or 12-bit pixels, as cameras send them.

    Args:
        frames: Uint8 of the shape `(..., bytes in a row)`, with any strides. If the rows are
            padded, pass a view without the padding.
        packing: "mipi10" or "mipi12" for MIPI CSI-2's RAW10 and RAW12. "mono10p" or "mono12p" for
            GenICam's formats of those names, and for its Bayer formats that end in "10p" or "12p".

    Returns:
        Contiguous uint16 of the shape `(..., pixels in a row)`, from 0 to 1023 or to 4095.

    Example:
        >>> row = torch.tensor([255, 0, 1, 128, 0b00_10_01_11], dtype=torch.uint8)
        >>> torchframes.unpack(row, "mipi10").tolist()
        [1023, 1, 6, 512]
    """
    if not torch.jit.is_scripting():
        checks.check_tensors(frames=frames)
        checks.check_choice("packing", packing, list(PACKINGS))
        if can_skip_dispatch(frames, packing):
            return _compute(frames, packing)
    pixels: Tensor = torch.ops.torchframes.unpack(frames, packing)
    return pixels
