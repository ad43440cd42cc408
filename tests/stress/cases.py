"""Ops, their groups of cases, and the seeds that name them."""

import functools
import importlib
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import oracle
import torch

from . import families, layouts
from .draws import Draw

# A "medium" case fills a GPU and several CPU threads. A "far" one is small, but its addresses span
# more than 2³² bytes. A "large" one has more than 2³¹ elements.
CASES_IN_GROUP = {"small": 30, "medium": 3, "far": 1, "large": 1}


@dataclass(frozen=True)
class Op:
    name: str  # of the public function, unless `variant_of` gives that
    draw: Callable  # gives its keyword arguments from a `Draw`
    expect: Callable  # gives an `Expected` for each result from those arguments
    dtypes: Sequence[torch.dtype] = tuple(oracle.DTYPES)
    target: str | None = None  # the argument that it writes, if that is given
    small_groups: int = 36
    # More small groups, of frames as a camera gives them. The fastest kernels are for those, and
    # chance would seldom draw them. With any, the medium groups have such frames too.
    camera_groups: int = 0
    medium_groups: int = 2
    far_groups: int = 4
    large_groups: int = 2
    variant_of: str | None = None
    # For checking a part of a big result: the pixels down and across that one result stands for,
    # and the results around it whose pixels it also reads.
    footprint: Callable = lambda arguments: ((1, 1), 0)
    dims_after_tiles: int = 0  # of a result
    # For an op without a footprint: indices into a big result, each with what `expect` gives there.
    expect_parts: Callable | None = None
    # Gives the arguments for a device, and the names of the tensors that stay on the host.
    send: Callable = lambda arguments, device, draw: (arguments, ())

    @property
    def function(self):
        return self.variant_of or self.name

    def count_groups(self, scale):
        return getattr(self, f"{scale}_groups") + (self.camera_groups if scale == "small" else 0)

    def is_camera(self, seed):
        if seed.scale == "small":
            return seed.group % self.count_groups("small") >= self.small_groups
        return seed.scale == "medium" and self.camera_groups > 0


def first_and_last(expect):
    """An `expect_parts` for an op that treats each frame of a stack alone."""

    def expect_parts(**arguments):
        frames = arguments["frames"]
        stacks = {k: v for k, v in arguments.items() if getattr(v, "shape", None) == frames.shape}
        for i in sorted({0, len(frames) - 1}):
            expected = expect(**arguments | {k: v[i : i + 1] for k, v in stacks.items()})
            yield (..., slice(i, i + 1), *[slice(0, None)] * (expected[0].value.ndim - 1)), expected

    return expect_parts


@functools.cache
def ops():
    names = sorted(module.name for module in pkgutil.iter_modules(families.__path__))
    modules = [importlib.import_module(f"{families.__name__}.{name}") for name in names]
    return {op.name: op for module in modules for op in module.OPS}


class Seed(NamedTuple):
    op: str
    scale: str
    group: int
    case: int = 0

    def __str__(self):
        return f"{self.op}-{self.scale}-{self.group}-{self.case}"

    @classmethod
    def parse(cls, text):
        found = re.fullmatch(rf"(\w+)-({'|'.join(CASES_IN_GROUP)})-(\d+)-(\d+)", text)
        if not found or found[1] not in ops():
            raise ValueError(f"a seed looks like tile_means-small-3-17, got {text!r}")
        return cls(found[1], found[2], int(found[3]), int(found[4]))


def groups(scales=tuple(CASES_IN_GROUP), run=0):
    """The seeds of each group. Every `run` has groups of its own."""
    return [
        [Seed(op.name, scale, group, case) for case in range(CASES_IN_GROUP[scale])]
        for op in ops().values()
        for scale in scales
        for group in range(run * op.count_groups(scale), (run + 1) * op.count_groups(scale))
    ]


class Case:
    """The arguments of one call, on the CPU."""

    def __init__(self, seed, blank=False):
        self.seed, self.op = seed, ops()[seed.op]
        self.draw = Draw(seed, self.op.dtypes, blank, self.op.is_camera(seed))
        self.arguments = self.op.draw(self.draw)
        self.target = self.op.target if self.arguments.get(self.op.target) is not None else None
        if seed.scale == "far":
            second = next((n for n in ("reference", "labels") if n in self.arguments), "mask")
            name = self.draw.trait("far", ["frames", "frames", second, self.target])
            name = "frames" if self.arguments.get(name) is None else name
            self.arguments[name] = layouts.stretch(self.arguments[name], self.draw)

    def _describe(self, name, value):
        if not isinstance(value, torch.Tensor):
            return f"{name}={value}"
        dtype = str(value.dtype).removeprefix("torch.")
        place = f"{list(value.shape)} strides {list(value.stride())} +{value.storage_offset()}"
        return f"{name}=<{dtype} {place} {self.draw.kinds.get(name, '')}>"

    def __str__(self):
        given = (self._describe(*item) for item in self.arguments.items() if item[1] is not None)
        return f"{self.seed} ({self.draw.layout}) {' '.join(given)}"
