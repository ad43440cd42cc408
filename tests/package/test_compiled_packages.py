"""`compile_package`, from the module to a package that runs without this library."""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import random_frames
from packaged import CASES, Calling, assert_agrees
from torch.export import Dim

import torchframes
from torchframes.export import compile_package
from torchframes.workflows.package_inputs import conditions
from torchframes.workflows.packaging import calls, export_with_kernels

EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp"
SIZE = 96, 168
# Most of a package's time to compile is the same for any ops, so each holds several cases.
GROUPS = [list(CASES)[first::7] for first in range(7)]


def load(path):
    """Unlike `aoti_load_package`, this does not build a probe of the CPU first."""
    loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1)
    return lambda *inputs: loader.run(list(inputs))


class Several(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.calls = torch.nn.ModuleList(Calling(case.function) for case in cases)

    def forward(self, inputs):
        return [call(*tensors) for call, tensors in zip(self.calls, inputs, strict=True)]


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("names", GROUPS, ids="+".join)
def test_every_op_at_other_batch_sizes(names, tmp_path):
    cases = [CASES[name] for name in names]
    module, shapes = (
        Several(cases),
        [case.dynamic_shapes(f"n{i}")[0] for i, case in enumerate(cases)],
    )

    def inputs_for(count):
        return [
            tuple(x.cuda() for x in case.inputs(max(count, case.least), *SIZE)) for case in cases
        ]

    run = load(compile_package(module, (inputs_for(5),), tmp_path / "ops.pt2", (shapes,)))
    for count in 1, 2, 5, 7, 8, 33, 64, 65, 130, 600, 1100:
        inputs = inputs_for(count)
        copies = [tuple(x.clone() for x in tensors) for tensors in inputs]
        results = iter(run(*itertools.chain(*copies)))
        for name, case, given, copy in zip(names, cases, inputs, copies, strict=True):
            expected = [*Calling(case.function)(*given), *given]
            found = [*itertools.islice(results, len(expected) - len(given)), *copy]
            # At the example's size the plans are those of eager calls.
            error = case.tolerance if count != 5 or name == "estimate_shifts" else 0
            label = f"{name}, batch {count}"  # which a failure then shows
            torch.testing.assert_close(
                {label: found}, {label: expected}, rtol=error, atol=error, equal_nan=True
            )


class Watcher(torch.nn.Module):
    """It has weights, a constant, state, and an op on a computed input, and one with no kernel."""

    def __init__(self):
        super().__init__()
        self.prepare = torchframes.transforms.Preprocess(16, mean=[0.5], std=[0.25])
        self.layer, self.labels = torch.nn.Conv2d(3, 2, 3), torch.arange(14).cuda() % 3
        self.register_buffer("total", torch.zeros(3, *SIZE, dtype=torch.int32))

    def forward(self, frames):
        with torch.autocast("cuda"):
            features = self.layer(self.prepare(frames)).relu().float()
        with torch.no_grad():
            before = torch.ops.torchframes.tile_means(self.total, [2, 2])
        torch.ops.torchframes.accumulate_(self.total, frames)
        means = torch.stack([torchframes.tile_means(self.total, 2), before])
        decomposed = torchframes.chunked_tile_means(frames[0], 2)
        return torchframes.region_means(features, self.labels, 3), means, decomposed


@pytest.mark.slow
@pytest.mark.cuda
def test_a_whole_model(tmp_path):
    model, frames = Watcher().cuda().eval(), random_frames((9, 3, *SIZE)).cuda()
    dynamic = {"frames": {0: Dim.DYNAMIC}}
    run = load(compile_package(model, (frames[:4],), tmp_path / "model.pt2", dynamic))
    assert not model.total.any()
    for part in frames[:1], frames, frames.flatten()[1:][: frames[:2].numel()].view_as(frames[:2]):
        torch.testing.assert_close(run(part), list(model(part)), rtol=1e-2, atol=1e-3)


@pytest.mark.slow
def test_a_package_refuses_inputs_that_it_would_misread(device, tmp_path):
    case = CASES["tile_stats"]
    frames, mask = (x.to(device) for x in case.inputs(4, 12, 24))
    path = compile_package(
        Calling(case.function), (frames, mask), tmp_path / "a.pt2", case.dynamic_shapes()
    )
    for count in 1, 9:
        assert_agrees(case, load(path), case.inputs(count, 12, 24), device)
    script = f"""
import sys, torch
loader = torch._C._aoti.AOTIModelPackageLoader({path!r}, "model", False, 1, -1)
frames = torch.full((4, 12, 24), 7, dtype=torch.uint8, device={device!r})
mask = frames > 0
for inputs in [
    (frames.float(), mask),
    (frames[:, :6], mask[:, :6]),
    (frames.mT.contiguous().mT, mask),
    (frames, mask[:3]),
    (frames[:0], mask[:0]),
]:
    try:
        loader.run(list(inputs))
    except RuntimeError as error:
        print(error, file=sys.stderr)
    else:
        sys.exit("accepted")
assert loader.run([frames, mask])[0].eq(7).all() and "torchframes" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    causes = "dtype", "dim value", "stride", "[1].size(0) == inputs[0].size(0)", ".size(0) >= 1"
    assert [cause for cause in causes if cause not in done.stderr] == []


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_cpp_example(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(
        "cmake",
        "-S",
        EXAMPLE,
        "-B",
        "build",
        f"-DCMAKE_PREFIX_PATH={Path(torch.__file__).parent}",
    )
    run("cmake", "--build", "build")
    run(sys.executable, EXAMPLE / "make_package.py", "camera.pt2")
    pixels = (
        (random_frames((9, 1080, 1920, 3)) // torch.arange(1, 10).view(-1, 1, 1, 1)).byte().numpy()
    )
    pixels.tofile(tmp_path / "frames.rgb")
    printed = np.loadtxt(run("build/measure", "camera.pt2", "frames.rgb").splitlines())
    zones = pixels.reshape(9, 8, 135, 8, 240, 3).mean((2, 4)).max((1, 2, 3))
    expected = np.stack([np.arange(9), pixels.mean((1, 2, 3)) / 255, zones], 1)
    np.testing.assert_allclose(printed, expected, atol=1e-3)
    assert "libpython" not in run("ldd", "build/measure")


def allowed_sizes(function, dim):
    program, package = export_with_kernels(
        Calling(function), (torch.ones(6, 4, 4),), (({0: dim},),)
    )
    found = conditions(program, package.largest)
    return [n for n in range(10) if all(c.subs(*c.free_symbols, n) for c in found)]


@pytest.mark.parametrize(
    ("function", "dim", "expected"),
    [
        (lambda x: torchframes.tile_means(x, 2), Dim.DYNAMIC, range(1, 10)),
        (lambda x: torchframes.tile_differences(x[0], x[1], 2), Dim("n", max=7), range(2, 8)),
        (torch.no_grad()(lambda x: x[0] + x[1]), Dim("n"), range(2, 10)),
        (
            lambda x: torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: -x, (x,)),
            Dim("n"),
            range(1, 10),
        ),
        (lambda x: x + 1 if x.shape[0] > 4 else x, Dim.DYNAMIC, range(5, 10)),
        (lambda x: x + 1 if x.shape[0] % 2 == 0 else x, Dim.DYNAMIC, range(2, 10, 2)),
    ],
)
def test_a_package_takes_only_the_sizes_that_tracing_holds_for(function, dim, expected):
    assert allowed_sizes(function, dim) == list(expected)


def test_a_size_that_the_module_fixes_stays_fixed():
    mean = Calling(lambda x: x.sum(0) / len(x))
    program, _ = export_with_kernels(mean, (torch.ones(6, 4),), (({0: Dim.AUTO},),))
    assert not program.range_constraints


def test_no_op_is_left_in_a_branch(tmp_path, monkeypatch):
    def means(x):
        return torch.ops.torchframes.tile_means(x, [2, 2])

    programs = []

    def keep(program, package_path, inductor_configs):
        programs.append(program)
        Path(package_path).touch()

    monkeypatch.setattr("torch._inductor.aoti_compile_and_package", keep)
    model = Calling(lambda x: torch.cond(x.sum() > 0, means, lambda x: -means(x), (x,)))
    compile_package(model, (torch.ones(4, 4),), tmp_path / "model.pt2")
    parts = list(programs[0].graph_module.modules())
    assert len(parts) == 3
    assert not [
        node for part in parts for node in part.graph.nodes if "torchframes" in str(node.target)
    ]


@pytest.mark.parametrize("block", [torch.no_grad, lambda: torch.autocast("cpu")])
def test_an_op_is_found_inside_a_block(block):
    def function(x):
        with block():
            return torchframes.tile_means(x, 2)

    program = torch.export.export(Calling(function), (torch.ones(4, 4),))
    assert calls(program, "torchframes.")
    assert not calls(program, "triton")


def test_an_input_that_is_no_tensor_is_refused(tmp_path):
    with pytest.raises(TypeError, match="would freeze 2"):
        compile_package(Calling(torchframes.tile_means), (torch.ones(4, 4), 2), tmp_path / "a.pt2")


def test_a_bad_path_is_refused_before_compiling(tmp_path):
    model, inputs = torchframes.transforms.TileMeans(2), (torch.ones(4, 4),)
    with pytest.raises(ValueError, match=r"must end in \.pt2"):
        compile_package(model, inputs, tmp_path / "model.so")
    with pytest.raises(FileNotFoundError, match="no folder"):
        compile_package(model, inputs, tmp_path / "missing" / "model.pt2")


def test_a_failure_keeps_the_old_package(tmp_path, monkeypatch):
    def fail(program, package_path, inductor_configs):
        Path(package_path).write_text("half")
        raise OSError("disk full")

    monkeypatch.setattr("torch._inductor.aoti_compile_and_package", fail)
    (path := tmp_path / "model.pt2").write_text("old")
    with pytest.raises(OSError, match="disk full"):
        compile_package(torchframes.transforms.TileMeans(2), (torch.ones(4, 4),), path)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]
