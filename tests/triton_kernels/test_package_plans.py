"""The launches that a package holds, run in Triton's interpreter for each range of batch sizes."""

import backends
import pytest
import torch
from front_ends import DYNAMIC
from oracle import random_frames
from packaged import CASES, Calling, Case, assert_agrees

import torchframes
from torchframes import cpu_kernels
from torchframes.ops.common import registry
from torchframes.workflows import packaging
from torchframes.workflows.package_inputs import conditions

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="test_compiled_packages.py runs them"
)
EMBEDDED = []
QUICK = "unpack", "accumulate_ every other"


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


def allows(assumed, count):
    return all(condition.subs(*condition.free_symbols, count) for condition in assumed)


@pytest.fixture
def embedded(monkeypatch):
    """Gives the program that Inductor would get, but with an op that interprets each launch."""
    load = cpu_kernels.load
    backends.use_triton(monkeypatch, crowded=False)
    monkeypatch.setattr(cpu_kernels, "load", load)
    monkeypatch.setattr(packaging, "has_kernels", lambda op, frames: True)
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
        return program.module(check_guards=False), conditions(program, package.largest)

    monkeypatch.setattr(torch.library, "wrap_triton", Wrapped)
    return embed


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_every_op_at_other_batch_sizes(embedded, name):
    case = CASES[name]
    run, assumed = embedded(case.function, case.inputs(5, 12, 24), case.dynamic_shapes())
    for count in case.least, 5, 9:
        assert allows(assumed, count)
        assert_agrees(case, run, case.inputs(count, 12, 24))


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (torchframes.frame_stats, (1, 8)),
        pytest.param(lambda x: torchframes.tile_means(x, 1), (1200, 64), marks=pytest.mark.slow),
    ],
)
def test_plans_that_share_scratch(embedded, function, size):
    case, before = Case(function, lambda n: (random_frames((n, *size)),)), len(EMBEDDED)
    run, _ = embedded(function, case.inputs(20), case.dynamic_shapes())
    names = {name for found in EMBEDDED[before:] for name in found.kernel.arg_names}
    assert names & {"scratch", "partials"}
    for count in 1, 8, 32:
        assert_agrees(case, run, case.inputs(count))


def test_a_fixed_batch_has_one_plan(embedded):
    case, before = CASES["tile_means"], len(EMBEDDED)
    run, _ = embedded(case.function, case.inputs(3, 12, 24), None)
    assert len(EMBEDDED) == before + 1
    assert_agrees(case, run, case.inputs(3, 12, 24))


def test_the_batch_ends_where_indices_would_overflow(embedded):
    def function(x, y):
        return torchframes.tile_means(y, tile=1) + x

    inputs = random_frames((2, 100, 100)), random_frames((2, 100, 100))
    _, assumed = embedded(function, inputs, Case(function, None, (0, 0)).dynamic_shapes())
    most = (2**31 - 2**10) // 100**2
    assert allows(assumed, most)
    assert not allows(assumed, most + 1)
    with pytest.raises(ValueError, match="lower its `max`"):
        embedded(function, inputs, (({0: torch.export.Dim("n", max=most + 1)},) * 2,))


def test_fixed_shifts_fix_the_batch(embedded):
    """A larger batch would read past them."""
    case = CASES["shift_frames"]._replace(dims=(0, None))
    with pytest.raises(Exception, match="specialized it to be a constant"):
        embedded(case.function, case.inputs(5, 12, 24), case.dynamic_shapes())


@pytest.mark.parametrize(
    ("function", "shape", "dims", "message"),
    [
        (torchframes.frame_stats, (3, 8, 8), [2], "fixed height and width"),
        (torchframes.frame_stats, (3, 4, 8, 8), [0, 1], "only one dynamic size"),
        (
            lambda x: torchframes.tile_means(x[:, :2, :2], 2),
            (4, 3, 3, 8, 8),
            [0],
            "make them contiguous",
        ),
    ],
)
def test_what_cannot_be_dynamic(embedded, function, shape, dims, message):
    with pytest.raises(ValueError, match=message):
        embedded(function, (random_frames(shape),), ((dict.fromkeys(dims, DYNAMIC),),))


@pytest.mark.slow
def test_autocast_leaves_an_op_in_float32(embedded):
    def function(frames, scene):
        with torch.autocast("cpu"):
            return torchframes.estimate_shifts(frames, scene, subpixel=True)

    inputs = CASES["estimate_shifts"].inputs(2, 12, 24)
    run, _ = embedded(function, inputs, None)
    expected = torchframes.estimate_shifts(*inputs, subpixel=True)
    torch.testing.assert_close(run(*inputs)[0], expected, rtol=0, atol=1e-4)
