"""Histograms, differences, sharpness, `valid` and `bayer` in scripts, graphs and ONNX."""

import numpy as np
import onnxruntime
import oracle
import pytest
import scripting
import tile_oracle
import torch
from front_ends import DYNAMIC, FrontEnds, compile_once
from oracle import random_frames
from tile_oracle import assert_result

import torchframes as tf

ops = torch.ops.torchframes


class Model(torch.nn.Module):
    bayer: str | None

    def __init__(self, bayer=None):
        super().__init__()
        self.bayer = bayer

    def forward(self, frames: torch.Tensor, reference: torch.Tensor, mask: torch.Tensor):
        bayer = self.bayer
        means = tf.tile_means(frames, 2, valid=(0.1, 200), bayer=bayer)
        out = None if bayer is None else means.clone()  # torch.func.functionalize refuses `out`
        written = tf.tile_means(frames, 2, None, mask, out, valid=(9, 200), bayer=bayer)
        counts = tf.tile_histograms(frames, (1, 2), None, mask, 7, (0.1, 200.3), bayer=bayer)
        return (
            means,
            written,
            tf.tile_stats(frames, 2, valid=[9, 200], bayer=bayer).max,
            counts,
            tf.histogram_quantiles(counts, [0.1, 0.7], (0.1, 200.3)),
            tf.tile_differences(frames, reference, 2, mask=mask, bayer=bayer),
            tf.tile_differences(frames, reference, 2, threshold=40.1, bayer=bayer),
            tf.tile_sharpness(frames, 2, mask=mask, bayer=bayer),
        )


def inputs(shape=(6, 5, 7), dtype=torch.uint8, device="cpu", seed=0):
    frames, reference = random_frames(shape, dtype, seed), random_frames(shape[1:], dtype, seed + 9)
    mask = random_frames(shape[1:], torch.bool, seed + 1)
    return frames.to(device), reference.to(device), mask.to(device)


def quantiles(counts):
    values = np.repeat(np.linspace(0.1, 200.3, 8)[:-1], counts)
    return np.quantile(values, [0.1, 0.7], method="inverted_cdf") if values.size else [np.nan] * 2


def check_model(results, *example, bayer=None):
    frames, reference, mask = (tensor.cpu() for tensor in example)
    means, written, high, *others = (torch.as_tensor(result).cpu() for result in results)
    expected = tile_oracle.tile_stats(frames, 2, valid=(0.1, 200), bayer=bayer)
    oracle.assert_means(means, expected[0], frames)
    expected = tile_oracle.tile_stats(frames, 2, mask=mask, valid=(9, 200), bayer=bayer)
    oracle.assert_means(written, expected[0], frames)
    expected = tile_oracle.tile_stats(frames, 2, valid=(9, 200), bayer=bayer)
    np.testing.assert_array_equal(oracle.widened(high), expected[3], strict=True)
    counts = tile_oracle.tile_histograms(frames, (1, 2), None, mask, 7, (0.1, 200.3), bayer)
    np.testing.assert_allclose(others.pop(1), np.apply_along_axis(quantiles, -1, counts), 1e-14)
    expected = (
        counts,
        tile_oracle.tile_differences(frames, reference, 2, mask=mask, bayer=bayer),
        tile_oracle.tile_differences(frames, reference, 2, threshold=40.1, bayer=bayer),
        tile_oracle.tile_sharpness(frames, 2, mask=mask, bayer=bayer),
    )
    for result, wanted in zip(others, expected, strict=True):
        assert_result(result, wanted, frames)


def as_onnx(program, folder):
    torch.onnx.export(program, f=folder / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(folder / "model.onnx")

    def run(*tensors):
        pairs = zip(session.get_inputs(), tensors, strict=True)
        return session.run(None, {arg.name: x.cpu().numpy() for arg, x in pairs})

    return run


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class TestFrontEnds(FrontEnds):
    model, inputs, check = Model, staticmethod(inputs), staticmethod(check_model)
    dynamic_shapes = [DYNAMIC] * 3, [DYNAMIC] * 2, [DYNAMIC] * 2

    @pytest.mark.slow
    def test_one_compile_serves_every_size(self, device):
        super().test_one_compile_serves_every_size(device)

    @pytest.mark.slow
    @pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32], ids=str)
    def test_onnx_runs_without_us(self, dtype, tmp_path):
        self.check_onnx(dtype, tmp_path)

    @pytest.mark.each_value(dims=[(0, 0, 0), (2, None, None)])
    @pytest.mark.parametrize("dims", [(0, 0, 0), (2, None, None), (3, None, 1)], ids=str)
    def test_vmap(self, device, dims):
        self.check_vmap(device, dims)


@pytest.mark.slow
def test_onnx_keeps_limits_and_edges_in_float64(tmp_path):
    edges = torch.from_numpy(np.append(np.linspace(0.1, 200.3, 8), [40.1, 200]))
    near = [edges.nextafter(torch.full_like(edges, way)) for way in (-np.inf, np.inf)]
    frames = torch.stack([edges, *near])[None]
    example = frames, torch.zeros_like(frames[0]), torch.ones(3, 10, dtype=torch.bool)
    program = torch.export.export(Model(), example).run_decompositions(tf.export.decompositions())
    check_model(as_onnx(program, tmp_path)(*example), *example)


def test_vmap_over_the_reference_alone(device):
    frames, references = random_frames((2, 4, 6)), random_frames((6, 3), seed=1)
    call = torch.vmap(lambda reference: tf.tile_differences(frames.to(device), reference, 2), 1)
    for result, reference in zip(call(references.to(device)), references.T, strict=True):
        assert_result(result, tile_oracle.tile_differences(frames, reference, 2), frames)
    with pytest.raises(ValueError, match=r"reference has the shape \(3,\)"):
        call(references.T.to(device))


@pytest.mark.parametrize(
    "how",
    [
        scripting.case("script"),
        "fx",
        "vmap",
        pytest.param("trace", marks=[scripting.required, pytest.mark.slow]),
        *[pytest.param(how, marks=pytest.mark.slow) for how in ("compile", "export", "onnx")],
    ],
)
def test_mosaics_of_other_sizes(device, how, tmp_path):
    model, example = Model("grbg"), inputs((3, 8, 12), device=device)
    if how == "script":
        torch.jit.save(torch.jit.script(model), tmp_path / "model.pt")
        program = torch.jit.load(tmp_path / "model.pt")
    elif how == "fx":
        program = torch.fx.symbolic_trace(model)
    elif how == "vmap":
        program = torch.vmap(model, (0, None, None))
    elif how == "trace":
        program = torch.jit.trace(model, example)
    elif how == "compile":
        program = compile_once(model)
    else:
        exported = torch.export.export(model, example, dynamic_shapes=TestFrontEnds.dynamic_shapes)
        exported = exported.run_decompositions(tf.export.decompositions())
        program = as_onnx(exported, tmp_path) if how == "onnx" else exported.module()
    for shape in (3, 8, 12), (5, 14, 10):
        example = inputs(shape, device=device, seed=5)
        check_model(program(*example), *example, bayer="grbg")


@pytest.mark.cuda
def test_a_mosaic_in_a_cuda_graph():
    buffers, graph = inputs((3, 8, 12), device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = Model("bggr")(*buffers)
    for buffer, new in zip(buffers, inputs((3, 8, 12), seed=5), strict=True):
        buffer.copy_(new)
    graph.replay()
    check_model(results, *buffers, bayer="bggr")


@scripting.required
@pytest.mark.parametrize("limits", [(0, 8), (0.0, 8.0), (0, 8.0), (0.0, 8), [0, 8], [0.0, 8.0]])
def test_scripted_limits_and_quantiles(limits):
    scripted, counts = torch.jit.script(tf.histogram_quantiles), torch.ones(4, dtype=torch.int64)
    found = [scripted(counts, q, limits).tolist() for q in (0.5, 1, [0.0, 0.75])]
    assert found == [2, 6, [0, 4]]


class Defaults(torch.nn.Module):
    def forward(self, frames: torch.Tensor):
        return tf.tile_means(frames, 2), tf.tile_histograms(frames, 2)


@scripting.required
def test_a_saved_script_without_limits(tmp_path):
    frames = random_frames((4, 6))
    torch.jit.save(torch.jit.script(Defaults()), tmp_path / "model.pt")
    means, counts = torch.jit.load(tmp_path / "model.pt")(frames)
    oracle.assert_means(means, tile_oracle.tile_stats(frames, 2)[0], frames)
    assert_result(counts, tile_oracle.tile_histograms(frames, 2))


@pytest.mark.slow
def test_opcheck(device):
    frames, reference, mask = inputs(dtype=torch.float32, device=device)
    out = torch.empty(6, 2, 2, device=device)
    into = frames, [2, 2], None, mask, out, False, [-90.0, 90.0]
    torch.library.opcheck(ops._tile_means_into.default, into)
    frames.requires_grad_(), reference.requires_grad_()
    for op, tensors, options in [
        (ops.tile_means, [frames], {"valid": [-90.0, 90.0]}),
        (ops.tile_stats, [frames], {"valid": [-90.0, 90.0]}),
        (ops.tile_histograms, [frames], {"range": [0.0, 50.0]}),
        (ops.tile_differences, [frames, reference], {}),
        (ops.tile_differences, [frames.detach().byte(), reference], {}),
        (ops.tile_differences, [frames, reference], {"threshold": 9.0}),
        (ops.tile_sharpness, [frames], {}),
    ]:
        torch.library.opcheck(op.default, (*tensors, [1, 2]), {"mask": mask, **options})
