"""Decides how any tile reduction reads its frames."""

from torchframes.core.layout import TensorSpec, Tiling, describe

from ..common.launch import describe_device
from . import gather_tuning, vector_tuning
from .config import TileProblem, TileSplit


def plan_reading(
    frames: TensorSpec,
    mask: TensorSpec | None,
    out: TensorSpec,
    tilings: tuple[Tiling, Tiling],
    stats: bool,
    limited: bool = False,
) -> tuple[TileProblem, TileSplit]:
    """With wide loads where they suit, and otherwise by gathers. `mask` has the frames' shape."""
    layout = describe(
        frames.shape, frames.strides, None if mask is None else mask.strides, out.strides
    )
    rows, cols = tilings[::-1] if layout.transposed else tilings
    problem = TileProblem(
        layout=layout,
        row_tiling=rows,
        col_tiling=cols,
        dtype=frames.dtype,
        address=frames.address,
        ragged=frames.ragged,
        mask_address=None if mask is None or mask.ragged else mask.address,
        masked=mask is not None,
        stats=stats,
        device=describe_device(frames.device),
        limited=limited,
    )
    split = vector_tuning.choose_split(problem)
    if split is None:
        problem = gather_tuning.with_channels(problem)
        split = gather_tuning.choose_split(problem)
    return problem, split
