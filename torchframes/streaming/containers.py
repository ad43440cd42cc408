"""Finds the tensors in tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor

from ..core.torch_private import tree_map


def _like(mapping: Any, items: dict[Any, Any]) -> Any:
    """A mapping of the same type with new items. Not every shallow copy is safe to update."""
    copies_items = isinstance(mapping, dict) or hasattr(mapping, "__copy__")
    if copies_items and isinstance(mapping, MutableMapping):
        changed: Any = copy.copy(mapping)
        changed.update(items)
        return changed
    try:
        return type(mapping)(items)
    except TypeError:
        return items


def _with_fields(instance: Any, fields: dict[Any, Any]) -> Any:
    changed = copy.copy(instance)
    for name, value in fields.items():
        object.__setattr__(changed, name, value)  # it may be frozen
    return changed


class _TensorMapper:
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function, self._replaced = function, 0
        self._entered: set[int] = set()  # guards against reference cycles

    def visit(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor) or type(leaf) is np.ndarray:
            self._replaced += 1
            return self._function(leaf) if isinstance(leaf, Tensor) else leaf.copy("K")
        is_dataclass = dataclasses.is_dataclass(leaf) and not isinstance(leaf, type)
        if id(leaf) in self._entered or not (is_dataclass or isinstance(leaf, Mapping)):
            return leaf
        rebuild: Callable[[Any, dict[Any, Any]], Any]
        if isinstance(leaf, Mapping):
            parts, rebuild = dict(leaf), _like
        else:
            names = [field.name for field in dataclasses.fields(leaf) if hasattr(leaf, field.name)]
            parts, rebuild = {name: getattr(leaf, name) for name in names}, _with_fields
        before = self._replaced
        self._entered.add(id(leaf))
        parts = tree_map(self.visit, parts)
        self._entered.remove(id(leaf))
        return leaf if self._replaced == before else rebuild(leaf, parts)


def map_tensors(function: Callable[[Tensor], Tensor], nested: Any) -> Any:
    """Apply `function` to each tensor, and return the results in new containers.

    NumPy arrays are copied, because the code that made them may reuse them.
    """
    return tree_map(_TensorMapper(function).visit, nested)
