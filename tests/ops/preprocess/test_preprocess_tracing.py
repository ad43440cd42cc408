"""`preprocess` under opcheck, TorchScript, compile, export, ONNX, vmap, autograd and graphs."""

import backends
import numpy as np
import preprocess_oracle as expected
import pytest
import scripting
import torch
from front_ends import DYNAMIC, FrontEnds, compile_once
from oracle import random_frames
from preprocess_oracle import assert_close

import torchframes
from torchframes.core.layout import TensorSpec
from torchframes.ops.common import registry
from torchframes.ops.preprocess import arguments
from torchframes.transforms import Preprocess

op = torch.ops.torchframes.preprocess.default
BT709 = {"matrix": "bt709", "color_range": "limited"}
FIXED = {"crop": (1, 0, 9, 7), "flip": True, "fit": "crop", "mean": (0.4, 0.5, 0.6), "std": 0.25}


class Model(torch.nn.Module):
    """Every fit, filter and kind of argument."""

    def __init__(self):
        super().__init__()
        self.prepare = Preprocess((4, 9), **FIXED)

    def forward(
        self, frames: torch.Tensor, boxes: torch.Tensor, flips: torch.Tensor, chroma: torch.Tensor
    ):
        padded = torchframes.preprocess(
            frames, (8, 5), boxes, flips, "pad", "bicubic", mean=(0.1, 0.2, 0.3), fill=0.5
        )
        rgb = torchframes.preprocess(
            frames[:, 0], 6, boxes, filter="area", std=0.5, chroma=chroma, matrix="bt709",
            color_range="limited",
        )  # fmt: skip
        return self.prepare(frames), padded, rgb


def inputs(shape=(6, 5, 7), dtype=torch.uint8, device="cpu", seed=0):
    """`shape` is the chroma's. The frames are twice as large, and the boxes follow its samples."""
    (count, height, width), rng = shape, np.random.default_rng(seed)
    frames = random_frames((count, 3, 2 * height, 2 * width), seed=seed)
    chroma = random_frames((count, 2, height, width), seed=seed + 1)
    if dtype.is_floating_point:
        frames, chroma = frames.to(dtype) / 255, chroma.to(dtype) / 255
    starts = rng.integers([width, height], size=(count, 2))
    boxes = torch.from_numpy(2 * np.hstack([starts, rng.integers(starts, [width, height]) + 1]))
    flips = random_frames((count,), torch.bool, seed)
    return tuple(tensor.to(device) for tensor in (frames, boxes, flips, chroma))


def check_model(results, *example):
    frames, boxes, flips, chroma = (tensor.detach().cpu() for tensor in example)
    padding = {"fit": "pad", "filter": "bicubic", "mean": (0.1, 0.2, 0.3), "fill": 0.5}
    wanted = (
        expected.preprocess(frames, (4, 9), **FIXED),
        expected.preprocess(frames, (8, 5), boxes, flips, **padding),
        expected.preprocess(frames[:, 0], 6, boxes, chroma=chroma, filter="area", std=0.5, **BT709),
    )
    for result, values, std in zip(results, wanted, (0.25, 1, 0.5), strict=True):
        assert_close(torch.as_tensor(result), values, frames.dtype, std)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class TestFrontEnds(FrontEnds):
    model, inputs, check = Model, staticmethod(inputs), staticmethod(check_model)
    planes = (DYNAMIC, None, DYNAMIC, DYNAMIC)
    dynamic_shapes = planes, (DYNAMIC, None), (DYNAMIC,), planes

    @pytest.mark.slow
    @pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
    def test_onnx_runs_without_us(self, dtype, tmp_path):
        self.check_onnx(dtype, tmp_path)

    @pytest.mark.each_value(compiled=[False])
    @pytest.mark.parametrize(
        "dims",
        [
            (0, 0, 0, 0),
            (2, None, None, None),
            (None, 2, None, None),
            (None, None, 1, None),
            (None, None, None, 4),
        ],
        ids=str,
    )
    @pytest.mark.parametrize("compiled", [False, True])
    def test_vmap(self, device, dims, compiled):
        self.check_vmap(device, dims, compiled)


@pytest.mark.each_value(dtype=[torch.uint8])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_opcheck(device, dtype):
    frames, boxes, flips, chroma = inputs(dtype=dtype, device=device)
    for planes in frames, chroma:
        planes.requires_grad_(dtype.is_floating_point)
    torch.library.opcheck(op, (frames.mT, [3, 4]), {"box": [1, 2, 9, 8], "mirror": True})
    luma = frames.detach()[:, 0]
    torch.library.opcheck(op, (luma, [3, 4], boxes, flips), {"chroma": chroma, **BT709})


def test_the_decomposed_program_needs_nothing_of_ours():
    program = TestFrontEnds().export(inputs())
    program = program.run_decompositions(torchframes.export.decompositions())
    assert "torchframes" not in program.graph_module.code
    other = inputs((3, 4, 11), seed=5)
    check_model(program.module()(*other), *other)


def test_one_compile_serves_every_box_and_size_of_plain_integers():
    compiled = compile_once(torchframes.preprocess, "aot_eager")
    frames = random_frames((2, 3, 20, 30))
    for size, box in ((5, 6), (4, 7, 21, 18)), ((9, 9), (0, 1, 30, 20)), ((4, 11), (8, 8, 9, 9)):
        wanted = expected.preprocess(frames, size, box)
        assert_close(compiled(frames, size, box), wanted, torch.uint8)
    with pytest.raises(ValueError, match="crop must be a box"):
        compiled(frames, (5, 6), (4, 7, 31, 18))
    with pytest.raises(torch._dynamo.exc.RecompileError):
        compiled(frames, (5, 6), (4, 7, 21, 18), mean=0.5)


def spellings(frames: torch.Tensor):
    return [
        torchframes.preprocess(frames, 4, (1, 2, 9, 8), True, mean=0.5, std=(0.1, 0.2, 0.3)),
        torchframes.preprocess(frames, [4, 5], [1, 2, 9, 8], False, mean=[0.1, 0.2, 0.3]),
        torchframes.preprocess(frames, (4, 5), dtype=torch.float16, bit_depth=8),
    ]


@scripting.required
def test_a_script_takes_every_spelling():
    frames = inputs()[0]
    torch.testing.assert_close(torch.jit.script(spellings)(frames), spellings(frames))


def test_vmap_does_not_take_its_dimension_for_channels():
    frames = random_frames((3, 8, 9))
    with pytest.raises(ValueError, match="are for 3 channels"):
        torch.vmap(lambda frame: torchframes.preprocess(frame, 4, mean=(0.1, 0.2, 0.3)))(frames)
    boxes = torch.tensor([[0, 0, 9, 8], [2, 1, 7, 5]])
    crops = torch.vmap(lambda box: torchframes.preprocess(frames, 4, box))(boxes)
    assert_close(crops, expected.preprocess(frames.expand(2, 3, 8, 9), 4, boxes), torch.uint8)


@pytest.mark.each_value
@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "area"])
@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
def test_gradients_of_every_order_and_mode(device, fit, filter):
    frames, boxes, flips, chroma = inputs((2, 3, 4), torch.float64, device)

    def results(frames, chroma):
        options = {"fit": fit, "filter": filter, "std": (0.1, 0.2, 0.3), "dtype": torch.float64}
        return (
            torchframes.preprocess(frames, (3, 5), boxes, flips, **options),
            torchframes.preprocess(frames[:, 0], 4, chroma=chroma, **options, **BT709),
        )

    planes = frames.requires_grad_(), chroma.requires_grad_()
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(results, planes, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(results, planes, **options)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_values_and_gradients_of_float32_equal_those_of_torch(device, compiled):
    frames = inputs(dtype=torch.float32, device=device)[0].requires_grad_()
    ours = torch.compile(Preprocess(4), fullgraph=True) if compiled else Preprocess(4)
    results = (
        ours(frames),
        torch.nn.functional.interpolate(frames, 4, None, "bilinear", antialias=True),
    )
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), frames) for x in results))


def test_chroma_alone_has_a_gradient(device):
    frames, _, _, chroma = inputs(dtype=torch.float32, device=device)

    def loss(chroma):
        return torchframes.preprocess(frames[:, 0], 4, chroma=chroma, **BT709).sum()

    (gradient,) = torch.autograd.grad(loss(chroma.requires_grad_()), chroma)
    assert gradient.any()
    torch.testing.assert_close(gradient, torch.func.grad(loss)(chroma))


@pytest.mark.slow
def test_a_gradient_for_each_sample_with_its_own_box(device):
    frames, boxes, _, _ = inputs(dtype=torch.float32, device=device)
    gradient = torch.func.grad(lambda x, box: torchframes.preprocess(x, 4, box).square().sum())
    wanted = gradient(frames, boxes)
    torch.testing.assert_close(torch.vmap(gradient)(frames, boxes), wanted)
    compiled = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(frames, boxes), wanted)


def test_autocast_changes_nothing(device):
    example = inputs(dtype=torch.float32, device=device)
    example[0].requires_grad_()
    with torch.autocast(device):
        check_model(Model()(*example), *example)


@pytest.mark.cuda
def test_a_cuda_graph_refuses_boxes_on_the_host():
    frames, boxes, _, _ = inputs()
    frames = frames.cuda()
    torchframes.preprocess(frames, 4, boxes)
    with pytest.raises(RuntimeError, match="to be on the GPU"):  # noqa: SIM117
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            torchframes.preprocess(frames + 1, 4, boxes)


# Boxes for frames of 10 rows and 14 columns, and what they are clamped to.
WILD, CLAMPED = torch.tensor([
    [[-5, -(2**31), 99, 2**31], [0, 0, 14, 10]],
    [[2**32 + 3, 2**40, 2**32 + 9, 2**62], [13, 9, 14, 10]],
    [[-(2**63), 2, 2**63 - 1, 2**32 + 4], [0, 2, 14, 10]],
    [[2**63 - 1, -(2**32) + 5, -(2**63), -1], [13, 0, 14, 1]],
    [[9, 7, 3, 7], [9, 7, 10, 8]],
]).unbind(1)  # fmt: skip


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "reference"])
@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
def test_boxes_on_the_gpu_are_clamped(fit, dtype):
    frames = inputs((5, 5, 7))[0]
    result = torchframes.preprocess(frames.cuda(), 6, WILD.cuda(), fit=fit, dtype=dtype)
    assert_close(result, expected.preprocess(frames, 6, CLAMPED, fit=fit), torch.uint8)


def test_the_triton_kernel_clamps_boxes(monkeypatch):
    device = backends.use_triton(monkeypatch, crowded=False)
    frames, out = inputs((5, 5, 7), device=device)[0], torch.empty(5, 3, 6, 6, device=device)
    settings = arguments.settings(arguments.Arguments(frames, (6, 6), fit="pad"))
    specs = TensorSpec.of(out), TensorSpec.of(frames)
    run = registry.gpu_kernels("preprocess").plan_preprocess(*specs, None, settings)
    run(out, frames, None, WILD.contiguous().to(device), None, (0, 0, 14, 10), False)
    assert_close(out, expected.preprocess(frames.cpu(), 6, CLAMPED, fit="pad"), torch.uint8)
