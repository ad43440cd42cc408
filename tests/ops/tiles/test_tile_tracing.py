"""The tile ops under opcheck, TorchScript, compile, export, ONNX and vmap."""

import onnxruntime
import oracle
import pytest
import scripting
import torch
from oracle import random_frames
from processes import run_saved_model
from torch._dynamo.testing import CompileCounterWithBackend

import torchframes

ops = torch.ops.torchframes


class Model(torch.nn.Module):
    """Every op and kind of argument."""

    def __init__(self):
        super().__init__()
        self.means = torchframes.transforms.TileMeans((2, 3))

    def forward(self, frames: torch.Tensor, mask: torch.Tensor):
        means = self.means(frames)
        written = torchframes.tile_means(frames, [2, 3], mask=mask, out=torch.empty_like(means))
        stats = torchframes.tile_stats(frames, tile=8, mask=mask, correction=1)
        return means, written, stats.mean, stats.std, stats.min, stats.max, stats.count


def inputs(shape=(2, 20, 30), dtype=torch.uint8, device="cpu", seed=0):
    mask = random_frames(shape[-2:], torch.bool, seed + 1)
    return random_frames(shape, dtype, seed).to(device), mask.to(device)


def check_model(results, frames, mask):
    frames, mask = frames.cpu(), mask.cpu()
    means, written, *stats = (torch.as_tensor(result).cpu() for result in results)
    oracle.assert_means(means, oracle.tile_stats(frames, (2, 3))[0], frames)
    oracle.assert_means(written, oracle.tile_stats(frames, (2, 3), mask=mask)[0], frames)
    expected = oracle.tile_stats(frames, tile=8, mask=mask, correction=1)
    oracle.assert_stats(torchframes.Stats(*stats), expected, frames)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.each_value(dtype=[torch.float32])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_opcheck(device, dtype):
    frames, mask = inputs(dtype=dtype, device=device)
    out = torch.empty(2, 2, 3, device=device)
    torch.library.opcheck(ops._tile_means_into.default, (frames, [2, 3], None, mask, out))
    frames.requires_grad_(dtype.is_floating_point)
    for op in ops.tile_means.default, ops.tile_stats.default:
        torch.library.opcheck(op, (frames, [2, 3]))
        torch.library.opcheck(op, (frames.mT,), {"tile": [8, 7], "mask": mask.mT})


@pytest.mark.each_value(how=["export"])
@pytest.mark.parametrize("how", scripting.WAYS_TO_SAVE)
def test_saved_model_runs_in_a_new_process(device, how, tmp_path):
    example = inputs(device=device)
    path = tmp_path / ("model.pt2" if how == "export" else "model.pt")
    if how == "export":
        torch.export.save(export(example), path)
    else:
        model = torch.jit.script(Model()) if how == "script" else torch.jit.trace(Model(), example)
        torch.jit.save(model, path)
    other = inputs((3, 27, 41), device=device, seed=5)
    check_model(run_saved_model(path, other), *other)


@scripting.required
@pytest.mark.parametrize("grid", [2, (2, 2), [2, 2]], ids=str)
def test_scripted_functions(grid):
    frames, _ = inputs()
    expected = oracle.tile_stats(frames, 2)
    oracle.assert_means(torch.jit.script(torchframes.tile_means)(frames, grid), expected[0], frames)
    oracle.assert_stats(torch.jit.script(torchframes.tile_stats)(frames, grid), expected, frames)


@scripting.required
def test_trace_with_a_size_taken_from_the_frames():
    frames, _ = inputs()
    with pytest.warns(torch.jit.TracerWarning):
        traced = torch.jit.trace(lambda x: torchframes.tile_means(x, tile=(1, x.shape[2])), frames)
    oracle.assert_means(traced(frames), oracle.tile_stats(frames, (20, 1))[0], frames)


def test_fx_symbolic_trace():
    frames, _ = inputs()
    model = torch.nn.Sequential(torchframes.transforms.TileStats(2))
    oracle.assert_stats(
        torch.fx.symbolic_trace(model)(frames), oracle.tile_stats(frames, 2), frames
    )
    rows = torch.fx.symbolic_trace(lambda x: torchframes.tile_means(x, (x.shape[1], 1)))
    oracle.assert_means(rows(frames), oracle.tile_stats(frames, (20, 1))[0], frames)


def test_saved_stats_load_with_weights_only(tmp_path):
    frames, _ = inputs()
    torch.save(torchframes.tile_stats(frames, 2), tmp_path / "stats")
    assert b"torchframes\nStats" in (tmp_path / "stats").read_bytes()
    oracle.assert_stats(torch.load(tmp_path / "stats"), oracle.tile_stats(frames, 2), frames)


def test_an_exported_grid_takes_tiles_of_one_pixel():
    shapes = [[torch.export.Dim.DYNAMIC] * 3]
    model = torchframes.transforms.TileMeans(4)
    program = torch.export.export(model, inputs()[:1], dynamic_shapes=shapes)
    module = program.run_decompositions(torchframes.export.decompositions()).module()
    frames = random_frames((2, 4, 4))
    assert torch.equal(module(frames), frames.float())


def test_one_compile_serves_every_size(device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(Model(), backend=counter, fullgraph=True, dynamic=True)
    for shape in (4, 20, 30), (5, 33, 17), (3, 64, 64):
        example = inputs(shape, device=device)
        check_model(compiled(*example), *example)
    assert counter.frame_count == 1


def test_one_compile_serves_every_grid():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(torchframes.tile_means, backend=counter, fullgraph=True, dynamic=True)
    frames, _ = inputs()
    for grid in (3, 4), (5, 7), (6, 3):
        oracle.assert_means(compiled(frames, grid), oracle.tile_stats(frames, grid)[0], frames)
    assert counter.frame_count == 1


@pytest.mark.cuda
def test_reduce_overhead_mode():
    compiled = torch.compile(Model(), mode="reduce-overhead", fullgraph=True)
    for seed in range(5):
        example = inputs(device="cuda", seed=seed)
        check_model(compiled(*example), *example)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def export(example):
    shapes = [[torch.export.Dim.DYNAMIC] * tensor.dim() for tensor in example]
    return torch.export.export(Model(), example, dynamic_shapes=shapes)


@pytest.mark.each_value(strict=[False])
@pytest.mark.parametrize("strict", [False, True])
def test_decomposed_program(strict):
    example = inputs()
    program = torch.export.export(Model(), example, strict=strict)
    program = program.run_decompositions(torchframes.export.decompositions())
    assert "torchframes" not in program.graph_module.code
    check_model(program.module()(*example), *example)


def test_an_exported_named_tuple_saves(tmp_path):
    frames, _ = inputs()
    program = torch.export.export(torchframes.transforms.TileStats(2), (frames,))
    torch.export.save(program, tmp_path / "model.pt2")
    stats = torch.export.load(tmp_path / "model.pt2").module()(frames)
    oracle.assert_stats(stats, oracle.tile_stats(frames, 2), frames)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.uint16, torch.float32], ids=str)
def test_onnx_runs_without_us(dtype, tmp_path):
    program = export(inputs(dtype=dtype)).run_decompositions(torchframes.export.decompositions())
    assert "torchframes" not in program.graph_module.code
    torch.onnx.export(program, f=tmp_path / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for shape in (2, 20, 30), (3, 27, 41), (2, 5, 7):
        frames, mask = inputs(shape, dtype, seed=5)
        if dtype.is_floating_point:
            frames[0, 1, 1], mask[1, 1] = torch.nan, True
        results = session.run(None, {"frames": frames.numpy(), "mask": mask.numpy()})
        check_model(results, frames, mask)


@pytest.mark.parametrize("dims", [(0, 0), (2, None), (None, 1), (3, 2)], ids=str)
def test_vmap(device, dims):
    samples = [inputs(device=device, seed=seed) for seed in range(3)]
    samples = [[s[i] if dims[i] is not None else samples[0][i] for i in (0, 1)] for s in samples]
    stacked = [
        tensors[0] if dim is None else torch.stack(tensors, dim)
        for tensors, dim in zip(zip(*samples, strict=True), dims, strict=True)
    ]

    def call(frames, mask, out):
        written = torchframes.tile_means(frames, (2, 3), mask=mask, out=out)
        stats = torchframes.tile_stats(frames, tile=8, mask=mask, correction=1)
        return torchframes.tile_means(frames, (2, 3)), written, *stats

    results = torch.vmap(call, (*dims, 1))(*stacked, torch.empty(2, 3, 2, 3, device=device))
    for i, sample in enumerate(samples):
        check_model([result[i] for result in results], *sample)


def test_vmap_checks_each_sample():
    frames = torch.ones(40, 40, 40)
    with pytest.raises(ValueError, match=r"\(..., H, W\), got \(40,\)"):
        torch.vmap(torchframes.tile_means)(frames[0])
    with pytest.raises(ValueError, match="mask has the shape"):
        torch.vmap(lambda frame: torchframes.tile_stats(frame, mask=frames > 0))(frames)
    with pytest.raises(ValueError, match="out must be mapped"):
        torch.vmap(lambda frame: torchframes.tile_means(frame, out=torch.ones(32, 32)))(frames)


def test_inference_mode_and_autocast(device):
    example = inputs(dtype=torch.float32, device=device)
    with torch.inference_mode(), torch.autocast(device):
        check_model(Model()(example[0].clone(), example[1]), *example)


def test_a_lazily_negated_view(device):
    frames = torch.full((4, 4), 2 + 3j, device=device).conj().imag
    assert torchframes.tile_means(frames, 1).item() == -3
    with torch.inference_mode():
        assert torchframes.tile_means(frames, 1).item() == -3
