"""Joins the results of chunks along dimension 0, on the host or in `out`."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.host_memory import check_fits, prefer_huge_pages
from ..core.interop import check_writable, is_viewable, to_tensor
from ..core.torch_private import tree_map
from .sources import is_array


class JoinedTensor:
    """One of the tensors that `fn` returns. It grows by blocks, unless the caller gave `out`."""

    def __init__(self, out: Any = None) -> None:
        self.out = out
        self._blocks: list[Tensor] = [] if out is None else [_writable(out)]
        self._filled = 0  # rows of the last block

    def _check(self, result: Tensor) -> None:
        if result.dim() == 0:
            raise ValueError(
                "fn returned a scalar, but results are joined along dimension 0; return value[None]"
            )
        if not self._blocks:
            return
        block, name = self._blocks[-1], "the earlier results" if self.out is None else "out"
        if result.shape[1:] != block.shape[1:]:
            raise ValueError(
                f"fn returned the shape {tuple(result.shape)}, which does not join with "
                f"{name}, of {tuple(block.shape)}; only dimension 0 may differ"
            )
        if result.dtype != block.dtype:
            raise TypeError(
                f"fn returned {result.dtype}, which does not join with {name}, of {block.dtype}; "
                "convert it in fn"
            )

    def place(self, result: Tensor, expected: int) -> tuple[Tensor, Any]:
        """Reserve rows for a result, with about `expected` rows still to come.

        Returns the rows as a tensor, and also as a memmap if `out` is one.
        """
        self._check(result)
        rows = result.shape[0]
        if not self._blocks or self._filled + rows > self._blocks[-1].shape[0]:
            if self.out is not None:
                raise ValueError(
                    f"out has {len(self.out)} rows, but the results need "
                    f"at least {self._filled + rows}"
                )
            self._blocks[-1:] = [block[: self._filled] for block in self._blocks[-1:]]
            shape = max(rows, expected), *result.shape[1:]
            check_fits("the result", math.prod(shape) * result.itemsize, torch.device("cpu"))
            block = torch.empty(shape, dtype=result.dtype, device="cpu")
            self._blocks.append(prefer_huge_pages(block))
            self._filled = 0
        part = slice(self._filled, self._filled + rows)
        self._filled += rows
        # Autograd would not notice a raw copy of bytes.
        torch.autograd.graph.increment_version(self._blocks[-1])
        return self._blocks[-1][part], self.out[part] if isinstance(self.out, np.memmap) else None

    def whole(self) -> Any:
        if self.out is not None:
            return self.out if self._filled == len(self.out) else self.out[: self._filled]
        *blocks, last = self._blocks
        return torch.cat([*blocks, last[: self._filled]]) if blocks else last[: self._filled]


def _writable(out: Any) -> Tensor:
    if not is_array(out):
        raise TypeError(f"out must be a tensor, an array or a memmap, got {type(out).__name__}")
    if not is_viewable(out):
        raise ValueError("out is flipped, big-endian or misaligned; give a plain array")
    tensor = to_tensor(out)
    check_writable("out", tensor)
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.dim() == 0 or any(size > 1 and stride == 0 for size, stride in steps):
        raise ValueError("out needs a first dimension, and memory for each of its elements")
    return tensor


def _by_place(nested: Any, place: str = "") -> dict[str, Any]:
    """Flatten to a dict keyed by path, such as `['mean'][0]`. Tuples and lists count as alike."""
    if not isinstance(nested, (dict, tuple, list)):
        return {place: nested}
    items = nested.items() if isinstance(nested, dict) else enumerate(nested)
    return {k: v for key, item in items for k, v in _by_place(item, f"{place}[{key!r}]").items()}


class JoinedResults:
    """All the tensors that `fn` returns, nested as `out` is, or else as its first result was."""

    def __init__(self, out: Any) -> None:
        self._nested = None if out is None else tree_map(JoinedTensor, out)

    def match(self, returned: Any) -> list[tuple[JoinedTensor, Tensor]]:
        """Pair each tensor that `fn` returned with the output that it belongs to."""
        results = _by_place(returned)
        for result in results.values():
            if not is_array(result):
                raise TypeError(
                    f"fn must return tensors, alone or in tuples, lists or dicts, got "
                    f"{type(result).__name__}; without a result, loop over chunks(source) instead"
                )
        if self._nested is None:
            self._nested = tree_map(lambda _: JoinedTensor(), returned)
        columns = _by_place(self._nested)
        if columns.keys() != results.keys():
            found, wanted = ([f"result{place}" for place in named] for named in (results, columns))
            raise ValueError(f"fn returned {found}, but out or its first result has {wanted}")
        return [(columns[place], to_tensor(result)) for place, result in results.items()]

    def whole(self) -> Any:
        return tree_map(JoinedTensor.whole, self._nested)
