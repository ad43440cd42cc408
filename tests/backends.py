"""Runs the ops on each implementation, from CPU tensors, keeping their strides and offsets."""

import functools
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import torchframes
from torchframes import cpu_kernels
from torchframes.ops import prepared, registry, tiling

# "triton" plans for an idle GPU and "triton-crowded" for a full one, whatever the input's size.
# Without a GPU both run in Triton's interpreter.
NAMES = ["cpu", "plain", "triton", "triton-crowded"]


def move(tensor, device):
    """The same view of a copy of the whole storage."""
    if tensor is None or device == "cpu":
        return tensor
    storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).to(device)
    moved = torch.empty(0, dtype=tensor.dtype, device=device)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return moved.set_(storage.untyped_storage(), *place)


def _take(results):
    """The bytes of results, whose memory is spoiled so that reusing it unwritten would show."""
    flat = [result.view(-1).view(torch.uint8) for result in tree_leaves(results)]
    taken = [data.cpu().numpy().tobytes() for data in flat]
    for data in flat:
        data.fill_(0x55)
    return taken


class Backend:
    def __init__(self, name, device):
        self.name = name
        self.device = device

    def _run(self, op, frames, grid, tile, mask, *more):
        frames, mask = move(frames, self.device), move(mask, self.device)
        if self.name == "plain":
            plain = registry.plain_forms[getattr(torch.ops.torchframes, op).default]
            pairs = tiling.as_pair("grid", grid), tiling.as_pair("tile", tile)
            return plain(frames, *pairs, mask, *more)
        if self.device == "cuda":  # the first launch of a plan takes another path
            first = _take(getattr(torchframes, op)(frames, grid, tile, mask, *more))
        results = getattr(torchframes, op)(frames, grid, tile, mask, *more)
        if self.device == "cuda":
            assert _take(tree_map(torch.clone, results)) == first
        return results

    def means(self, frames, grid=None, tile=None, mask=None):
        return self._run("tile_means", frames, grid, tile, mask).cpu()

    def stats(self, frames, grid=None, tile=None, mask=None, correction=0):
        results = self._run("tile_stats", frames, grid, tile, mask, correction)
        return torchframes.Stats(*(result.cpu() for result in results))

    def skip_if_slow(self):
        if self.name != "cpu" and self.device == "cpu":
            pytest.skip("too large for the interpreter and the plain form")


def _hurry_interpreter(monkeypatch, tile_shapes):
    """It pays by the operation, not by the lane: so less unrolling, and wider programs."""
    from triton.runtime.interpreter import interpreter_builder as builder

    choose, pieces = tile_shapes._choose_shape, tile_shapes.Shape.pieces.fget
    monkeypatch.setattr(tile_shapes, "_choose_shape", lambda job: choose(job)._replace(unroll=2))
    monkeypatch.setattr(tile_shapes.Shape, "pieces", property(lambda shape: 16 * pieces(shape)))
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


def use_triton(monkeypatch, crowded):
    """Send the ops to the Triton kernels. Gives the device for their tensors."""
    triton = pytest.importorskip("triton")
    from torchframes.triton_kernels import tile_plan, tile_shapes

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        if triton.__version__.startswith("3.6"):
            pytest.skip("the interpreter of Triton 3.6 cannot run loops with run-time bounds")
        monkeypatch.setattr(cpu_kernels, "load", lambda name: tile_plan)
        _hurry_interpreter(monkeypatch, tile_shapes)
    real = tile_plan.describe_device(torch.device(device))
    pretended = real._replace(processors=1 if crowded else 2**30)
    monkeypatch.setattr(tile_plan, "describe_device", lambda device: pretended)
    monkeypatch.setattr(tile_shapes, "CROWD", 1)
    # Caches of their own keep these plans from other tests.
    fresh = functools.lru_cache(tile_plan._plan.__wrapped__)
    monkeypatch.setattr(tile_plan, "_plan", fresh)
    monkeypatch.setattr(prepared, "calls", {})
    return device


def activate(name, monkeypatch):
    triton = name.startswith("triton")
    device = use_triton(monkeypatch, crowded=name != "triton") if triton else "cpu"
    # This mode has `torch.empty` give NaN or the largest integer, so unwritten results show.
    if device == "cpu":
        monkeypatch.setattr(prepared, "_guards", None)
        monkeypatch.setattr(prepared, "calls", {})
    torch._C._set_deterministic_algorithms(True)
    yield Backend(name, device)
    torch._C._set_deterministic_algorithms(False)
