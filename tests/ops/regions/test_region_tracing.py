"""Regions and boxes in scripts, graphs and autograd, and the memory that they take."""

import oracle
import pytest
import region_oracle
import scripting
import torch
from front_ends import DYNAMIC, FrontEnds, compile_once
from oracle import random_frames
from processes import run_python
from region_oracle import assert_same_bits, cells, random_boxes, scattered

import torchframes
from torchframes.ops.regions import boxes as plain

ops = torch.ops.torchframes
BOXES = [(0, 0, 5, 3), (2, 1, 99, 4), (-1, 2, 3, 4)]


class Model(torch.nn.Module):
    def forward(self, frames: torch.Tensor, labels: torch.Tensor, boxes: torch.Tensor):
        means = torchframes.region_means(frames, labels, 4)
        regions = torchframes.region_stats(frames, labels, 3, 1)
        return (means,) + regions[:5] + torchframes.box_stats(frames, boxes)[:5]  # noqa: RUF005


def inputs(shape=(6, 5, 7), dtype=torch.uint8, device="cpu", seed=0):
    frames, labels = random_frames(shape, dtype, seed), scattered(shape[1:], 3, seed=seed)
    boxes = random_boxes(shape[0] + 7, *shape[1:], seed)
    return frames.to(device), labels.to(device), boxes.to(device)


def check_model(results, *example):
    frames, labels, boxes = (tensor.cpu() for tensor in example)
    means, *fields = (torch.as_tensor(result).cpu() for result in results)
    regions, boxed = torchframes.Stats(*fields[:5]), torchframes.Stats(*fields[5:])
    oracle.assert_means(means, region_oracle.region_stats(frames, labels, 4)[0], frames)
    oracle.assert_stats(regions, region_oracle.region_stats(frames, labels, 3, 1), frames)
    oracle.assert_stats(boxed, region_oracle.box_stats(frames, boxes), frames)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class TestFrontEnds(FrontEnds):
    model, inputs, check = Model, staticmethod(inputs), staticmethod(check_model)
    dynamic_shapes = [DYNAMIC] * 3, [DYNAMIC] * 2, [DYNAMIC, None]

    @pytest.mark.slow
    @pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32], ids=str)
    def test_onnx_runs_without_us(self, dtype, tmp_path):
        self.check_onnx(dtype, tmp_path)

    @pytest.mark.parametrize(
        "dims", [(0, 0, 0), (2, None, None), (None, 1, 2), (1, 2, None)], ids=str
    )
    def test_vmap(self, device, dims):
        self.check_vmap(device, dims)


@pytest.mark.slow
def test_opcheck(device):
    frames, labels, _ = inputs(dtype=torch.float32, device=device)
    frames, boxes = frames.requires_grad_().mT, torch.tensor(BOXES, device=device)
    torch.library.opcheck(ops.region_means.default, (frames, labels.mT, 3))
    torch.library.opcheck(ops.region_stats.default, (frames, labels.mT, 3, 1))
    torch.library.opcheck(ops.box_stats.default, (frames, boxes, 1))


@scripting.required
def test_scripts_take_lists_of_boxes_and_find_the_count():
    def measure(frames: torch.Tensor, labels: torch.Tensor):
        pairs = (
            torchframes.box_stats(frames, [(0, 1, 4, 3)]),
            torchframes.box_stats(frames, [[2, 0, 5, 9]]),
        )
        return pairs[0].mean, pairs[1].mean, torchframes.region_means(frames, labels)

    example = inputs()[:2]
    assert_same_bits(torch.jit.script(measure)(*example), measure(*example))


def test_a_list_of_boxes_is_traced(device):
    def measure(frames):
        return torchframes.box_stats(frames, BOXES)

    frames = inputs(device=device)[0]
    for traced in compile_once(measure, "eager"), torch.fx.symbolic_trace(measure):
        assert_same_bits(traced(frames), measure(frames))


def test_one_compile_serves_every_count(device):
    frames, labels, _ = inputs(device=device)
    compiled = compile_once(torchframes.region_means, "aot_eager")
    for count in 3, 4, 9:
        expected = region_oracle.region_stats(frames.cpu(), labels.cpu(), count)[0]
        oracle.assert_means(compiled(frames, labels, count).cpu(), expected, frames.cpu())


def differentiable(frames):
    labels, boxes = scattered((4, 6), 2).to(frames.device), torch.tensor(BOXES).to(frames.device)
    regions = torchframes.region_stats(frames, labels, 2, 1)
    means = torchframes.region_means(frames, labels, 2)
    return means, *regions[:4], *torchframes.box_stats(frames, boxes, 1)[:4]


@pytest.mark.slow
def test_gradients_of_every_order_and_mode(device):
    frames = random_frames((2, 4, 6), torch.float64).to(device).requires_grad_()
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(differentiable, frames, check_forward_ad=True, **options)
    # The second derivative is torch's own scatter, whose order of adding varies on a GPU.
    assert torch.autograd.gradgradcheck(differentiable, frames, nondet_tol=1e-12, **options)


@pytest.mark.parametrize(
    "how", ["eager", "in parts", pytest.param("compiled", marks=pytest.mark.slow)]
)
def test_gradients_are_those_of_torch_on_each_group(device, how, monkeypatch):
    """Ties share a gradient, and neither empty groups nor a NaN outside the groups spoil it."""
    frames = (random_frames((2, 6, 8), torch.float32) / 40).round().to(device)
    labels, frames[:, 5, 7] = cells((6, 8), 3).to(device), torch.nan
    labels[5, 7], boxes = -1, torch.tensor([*BOXES, (4, 4, 2, 2)], device=device)

    def ours(frames):
        regions, boxed = (
            torchframes.region_stats(frames, labels, 4),
            torchframes.box_stats(frames, boxes),
        )
        means = torchframes.region_means(frames, labels, 4)
        return sum(field[:, :3].sum() for field in (means, *regions[:4], *boxed[:4]))

    def theirs(frames):
        groups = [frames[:, labels == k] for k in range(3)]
        loss = sum(group.mean(1) for group in groups)
        groups += [frames[:, y1:y2, max(x1, 0) : x2].flatten(1) for x1, y1, x2, y2 in BOXES]
        for group in groups:
            loss = loss + group.mean(1) + group.std(1, correction=0) + group.amin(1) + group.amax(1)
        return loss.sum()

    if how == "in parts":
        monkeypatch.setattr(plain, "can_skip_dispatch", lambda *_: False)
        monkeypatch.setattr(plain, "MOST_MASKED", 3 * frames.numel())
    loss = compile_once(ours, "aot_eager") if how == "compiled" else ours
    frames.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(frames), frames) for f in (loss, theirs)))


@pytest.mark.slow
def test_memory(device):
    """The ops make no frame-sized temporary, and their gradients no mask for each group."""
    code = """
import sys, peaks, region_oracle, torch, torchframes
device = sys.argv[1]
frames = torch.ones(2048, 2048, 2, device=device).permute(2, 0, 1)
labels = region_oracle.scattered(frames.shape, 199).to(device)
boxes = region_oracle.random_boxes(200, 2048, 2048).to(device)
calls = (torchframes.region_means, labels), (torchframes.region_stats, labels)
for function, groups in *calls, (torchframes.box_stats, boxes):
    function(frames, groups)
    peaks.print_peak(device, function, frames, groups)
frames = torch.rand(512, 512, device=device, requires_grad=True)
for stats in (
    torchframes.region_stats(frames, labels[0, :512, :512]),
    torchframes.box_stats(frames, boxes // 4),
):
    loss = sum(field.nansum() for field in stats[:4])
    loss.backward(retain_graph=True)
    peaks.print_peak(device, loss.backward)
"""
    peaks = list(map(int, run_python(code, device).split()))
    assert max(peaks[:3]) < 2048 * 2048 // 2
    assert max(peaks[3:]) < 100 * 512 * 512
