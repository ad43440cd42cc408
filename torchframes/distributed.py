"""A source sharded over the ranks of `torch.distributed`, and their results put together.

Every rank of the group must make the same calls. Without a process group there is one rank.
"""

import io
from collections.abc import Sized
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .core.arguments import at_least
from .core.interop import DTYPES, to_tensor
from .streaming.sources import is_array
from .workflows.accumulator.frame_accumulator import FrameAccumulator
from .workflows.frame_file import FrameFile

__all__ = ["gather", "merge", "shard"]

_PIECE_BYTES = 2**26  # that pass through the GPU at a time, for NCCL
_MOST_DIMENSIONS = 30
_DTYPES = list(DTYPES.values())


def _is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized())


def _place(group: Any) -> tuple[int, int]:
    """This rank, and how many there are."""
    if _is_alone():
        return 0, 1
    if dist.get_rank(group) < 0:
        raise ValueError("this process is not a member of the group")
    return dist.get_rank(group), dist.get_world_size(group)


def shard(source: Any, group: Any = None) -> Any:
    """This rank's consecutive range of an opened file, an array or a sequence. It may be empty."""
    rank, ranks = _place(group)
    if isinstance(source, FrameFile) and ranks == 1:
        return source
    if isinstance(source, FrameFile) and not source._reader.is_repeatable:
        raise source._reader.error(
            f"a pipe cannot be shared among {ranks} ranks; save it to a file"
        )
    is_indexed = isinstance(source, Sized) and hasattr(source, "__getitem__")
    if isinstance(source, (str, bytes, dict)) or not is_indexed:
        raise TypeError(
            "source must be a result of open_frames, an array or a sequence of frames, got "
            f"{type(source).__name__}"
        )
    start, stop = (len(source) * at // ranks for at in (rank, rank + 1))
    if isinstance(source, (FrameFile, list, tuple)) or is_array(source):
        # The last rank reads to the end, where a file shows whether it is whole.
        return source[start : None if rank == ranks - 1 else stop]
    return torch.utils.data.Subset(source, range(start, stop))


def _wire(group: Any) -> torch.device:
    backend = dist.get_backend(group)
    return torch.device("cuda" if "nccl" in backend and "gloo" not in backend else "cpu")


def _outlines(tensor: Tensor | None, group: Any, ranks: int) -> list[Tensor | None]:
    """Every rank's shape and dtype, as meta tensors."""
    words = (
        [-1, 0] if tensor is None else [_DTYPES.index(tensor.dtype), tensor.dim(), *tensor.shape]
    )
    own = torch.tensor(words + [0] * (2 + _MOST_DIMENSIONS - len(words)), device=_wire(group))
    found = [torch.empty_like(own) for _ in range(ranks)]
    dist.all_gather(found, own, group)
    return [
        None if dtype < 0 else torch.empty(sizes[:count], dtype=_DTYPES[dtype], device="meta")
        for dtype, count, *sizes in torch.stack(found).tolist()
    ]


def _move(tensor: Tensor, owner: int, dst: int | None, group: Any) -> None:
    """Fill a contiguous tensor from the `owner`'s, on `dst` or on every rank."""
    is_owner, wire = dist.get_rank(group) == owner, _wire(group)
    data = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    for start in range(0, len(data), _PIECE_BYTES):
        piece = data[start : start + _PIECE_BYTES]
        is_staged = not is_owner and wire.type != "cpu"
        sent = torch.empty_like(piece, device=wire) if is_staged else piece.to(wire)
        if dst is None:
            dist.broadcast(sent, group=group, group_src=owner)
        elif is_owner:
            dist.send(sent, group=group, group_dst=dst)
        else:
            dist.recv(sent, group=group, group_src=owner)
        if is_staged:
            piece.copy_(sent)


def _check_joinable(outlines: list[Tensor | None]) -> list[Tensor]:
    present = [outline for outline in outlines if outline is not None]
    if len({(o.shape[1:], o.dtype) for o in present}) > 1 or any(o.dim() == 0 for o in present):
        found = [None if o is None else (tuple(o.shape), o.dtype) for o in outlines]
        raise ValueError(
            f"the ranks' tensors must have a dimension 0, and differ in nothing else, got {found}"
        )
    return present


def gather(tensor: Any, group: Any = None, dst: int | None = None) -> Tensor | None:
    """The ranks' tensors on the host, joined along dimension 0 in the order of the ranks.

    A rank that has nothing passes None. With `dst`, a rank of the group, the others get None.
    """
    rank, ranks = _place(group)
    if dst is not None and at_least(0, "dst", dst) >= ranks:
        raise ValueError(f"dst must be a rank below {ranks}, got {dst}")
    own = None if tensor is None else to_tensor(tensor).detach().resolve_conj().resolve_neg()
    outlines = [own] if _is_alone() else _outlines(own, group, ranks)
    present = _check_joinable(outlines)
    if dst not in (None, rank):
        if own is not None:
            _move(own.contiguous(), rank, dst, group)
        return None
    if not present:
        return None
    rows = [0 if outline is None else len(outline) for outline in outlines]
    joined = torch.empty((sum(rows), *present[0].shape[1:]), dtype=present[0].dtype, device="cpu")
    for owner, part in enumerate(joined.split(rows)):
        if owner == rank and own is not None:
            part.copy_(own)
        if not _is_alone() and owner != dst:
            _move(part, owner, dst, group)
    return joined


def merge(accumulator: FrameAccumulator, group: Any = None) -> FrameAccumulator:
    """A new accumulator of all the ranks' frames, with the same bits on every rank."""
    if not isinstance(accumulator, FrameAccumulator):
        raise TypeError(f"accumulator must be a FrameAccumulator, got {type(accumulator).__name__}")
    rank, ranks = _place(group)
    merged = FrameAccumulator(device=accumulator.device)
    if _is_alone():
        return merged.load_state_dict(accumulator.state_dict())
    stored = io.BytesIO()
    torch.save(accumulator.state_dict(), stored)
    own = torch.frombuffer(bytearray(stored.getvalue()), dtype=torch.uint8)
    for owner, outline in enumerate(_outlines(own, group, ranks)):
        size = 0 if outline is None else len(outline)
        data = own if owner == rank else torch.empty(size, dtype=torch.uint8, device="cpu")
        _move(data, owner, None, group)
        state = torch.load(io.BytesIO(data.numpy().data), weights_only=True)
        if owner == 0:
            merged.load_state_dict(state)
        else:
            merged.merge(FrameAccumulator(device=accumulator.device).load_state_dict(state))
    return merged
