"""The launches that a package holds, run in Triton's interpreter for each range of batch sizes."""

import backends
import pytest
import torch
from oracle import random_frames
from packaged import CASES, Calling, assert_agrees

import torchframes
from torchframes import cpu_kernels
from torchframes.ops.common import registry
from torchframes.workflows import packaging

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_packages.py runs real ones")
EMBEDDED = []


@torch.library.custom_op("torchframes_tests::launch", mutates_args=["tensors"])
def launch(index: int, programs: int, tensors: list[torch.Tensor], integers: list[int]) -> None:
    from torchframes.triton_kernels.packaging.embedding import WRITTEN

    kernel = EMBEDDED[index].kernel
    tensors = [x.view(torch.uint8) if x.dtype is torch.bool else x for x in tensors]
    named = zip(kernel.arg_names, tensors, strict=False)
    read = [
        (x, backends.storage_bytes(x).clone()) for key, x in named if not key.startswith(WRITTEN)
    ]
    if programs:
        kernel[(programs,)](*tensors, *integers)
    assert all(torch.equal(backends.storage_bytes(x), before) for x, before in read)


@pytest.fixture
def embedded(monkeypatch):
    """Gives the program that Inductor would get, but with an op that interprets each launch."""
    load = cpu_kernels.load
    backends.use_triton(monkeypatch, crowded=False)
    monkeypatch.setattr(cpu_kernels, "load", load)
    monkeypatch.setattr(packaging, "has_kernels", lambda frames: True)
    kernels = registry.gpu_kernels("packaging").embedding._kernels

    class Wrapped:
        def __init__(self, stub):
            EMBEDDED.append(next(found for found in kernels.values() if found.stub is stub))

        def __getitem__(self, grid):
            def call(*arguments):
                tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
                launch(len(EMBEDDED) - 1, *grid, tensors, arguments[len(tensors) :])

            return call

    def embed(function, inputs, shapes):
        program, package = packaging.export_with_kernels(Calling(function), inputs, shapes)
        assert not any(node.target in registry.implementations for node in program.graph.nodes)
        return program.module(check_guards=False), package

    monkeypatch.setattr(torch.library, "wrap_triton", Wrapped)
    return embed


@pytest.mark.parametrize("name", CASES)
def test_every_op_at_other_batch_sizes(embedded, name):
    case = CASES[name]
    run, _ = embedded(case.function, case.inputs(5, 12, 24), case.dynamic_shapes())
    for count in case.least, 5, 9:
        assert_agrees(case, run, case.inputs(count, 12, 24))
