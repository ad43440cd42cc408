"""The tests that every op family shares: one model is saved, traced, compiled and exported."""

import onnxruntime
import pytest
import scripting
import torch
from processes import run_saved_model

import torchframes

DYNAMIC = torch.export.Dim.DYNAMIC


def compile_once(function, backend="inductor"):
    """Compiled as one graph for all sizes. A call that would compile it again fails."""
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    return torch._dynamo.config.patch(error_on_recompile=True)(compiled.__call__)


class FrontEnds:
    """A family's tests subclass this as `TestFrontEnds`, and give the first four attributes."""

    model: type[torch.nn.Module]  # which calls every op of the family
    inputs: staticmethod  # inputs(shape, dtype, device, seed) gives its arguments, all optional
    check: staticmethod  # check(results, *arguments) compares with the oracle
    dynamic_shapes: tuple  # of its arguments, for `torch.export`
    other_shapes = (9, 6, 11), (12, 8, 8)
    graph_lengths = (6,)  # of stacks that take different GPU kernels

    def export(self, example):
        return torch.export.export(self.model(), example, dynamic_shapes=self.dynamic_shapes)

    @pytest.mark.slow
    @pytest.mark.parametrize("how", scripting.WAYS_TO_SAVE)
    def test_saved_model_runs_in_a_new_process(self, device, how, tmp_path):
        example = self.inputs(device=device)
        path = tmp_path / ("model.pt2" if how == "export" else "model.pt")
        if how == "export":
            torch.export.save(self.export(example).run_decompositions(), path)
        elif how == "script":
            torch.jit.save(torch.jit.script(self.model()), path)
        else:
            torch.jit.save(torch.jit.trace(self.model(), example), path)
        other = self.inputs(self.other_shapes[0], device=device, seed=5)
        self.check(run_saved_model(path, other), *other)

    def test_symbolic_tracing_and_functionalization(self):
        example = self.inputs()
        self.check(torch.fx.symbolic_trace(self.model())(*example), *example)
        self.check(torch.func.functionalize(self.model())(*example), *example)

    def test_one_compile_serves_every_size(self, device):
        torch.compiler.reset()
        compiled = compile_once(self.model())
        for seed, shape in enumerate([(6, 5, 7), *self.other_shapes]):
            example = self.inputs(shape, device=device, seed=seed)
            self.check(compiled(*example), *example)

    @pytest.mark.cuda
    def test_reduce_overhead_mode(self):
        skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
        compiled = torch.compile(self.model(), mode="reduce-overhead", fullgraph=True)
        for seed in range(5):
            example = self.inputs(device="cuda", seed=seed)
            self.check(compiled(*example), *example)
        assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips

    @pytest.mark.cuda
    def test_capture_in_a_cuda_graph(self):
        for count in self.graph_lengths:
            buffers, graph = self.inputs((count, 5, 7), device="cuda"), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                results = self.model()(*buffers)
            for seed in range(3):
                for buffer, new in zip(buffers, self.inputs((count, 5, 7), seed=seed), strict=True):
                    buffer.copy_(new)
                graph.replay()
                self.check(results, *buffers)

    def check_onnx(self, dtype, folder):
        program = self.export(self.inputs(dtype=dtype))
        program = program.run_decompositions(torchframes.export.decompositions())
        assert "torchframes" not in program.graph_module.code
        torch.onnx.export(program, f=folder / "model.onnx", verbose=False)
        session = onnxruntime.InferenceSession(folder / "model.onnx")
        for shape in (6, 5, 7), (3, 4, 11):
            example = self.inputs(shape, dtype, seed=5)
            pairs = zip(session.get_inputs(), example, strict=True)
            self.check(session.run(None, {arg.name: x.numpy() for arg, x in pairs}), *example)

    def check_vmap(self, device, dims, compiled=False):
        samples = [self.inputs(device=device, seed=seed) for seed in range(3)]
        samples = [
            [(samples[0] if dim is None else sample)[i] for i, dim in enumerate(dims)]
            for sample in samples
        ]
        stacked = [
            tensors[0] if dim is None else torch.stack(tensors, dim)
            for tensors, dim in zip(zip(*samples, strict=True), dims, strict=True)
        ]
        mapped = torch.vmap(self.model(), dims)
        results = (torch.compile(mapped, backend="aot_eager") if compiled else mapped)(*stacked)
        for i, sample in enumerate(samples):
            self.check([result[i] for result in results], *sample)
