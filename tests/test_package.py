"""The package as users get it: the wheel, the import, the demo, the docs and the benchmarks."""

import re
import shutil
import zipfile

import matplotlib.image
import pytest
import torch
from processes import ROOT, run_python

import torchframes
from benchmarks import accumulation, ceilings, mode_filter, report, robust, tiles, timing
from benchmarks.__main__ import FAMILIES


def test_the_public_surface():
    assert torchframes.__all__ == [
        "FrameAccumulator", "FrameFile", "FrameRing", "Pipeline", "Stats", "accumulate_",
        "as_frames", "chunked_accumulate_", "chunked_clipped_mean", "chunked_frame_median",
        "chunked_tile_means", "chunks", "clipped_mean", "device_view", "distributed",
        "estimate_shifts", "export", "frame_median", "frame_stats", "map_chunks", "mode_filter",
        "open_frames", "pin", "pinned_bytes", "pinned_empty", "prefetch", "running_mean_",
        "set_pinned_limit", "tile_means", "tile_stats", "transforms", "window_mean",
    ]  # fmt: skip
    assert torchframes.distributed.__all__ == ["gather", "merge", "shard"]
    pairs = "Tensor frames, SymInt[2]? grid=None, SymInt[2]? tile=None, Tensor? mask=None"
    stats = "int correction=0) -> (Tensor mean, Tensor std, Tensor min, Tensor max, Tensor count)"
    adds = "total, Tensor frames, Tensor? mask=None, Tensor? shifts=None)"
    blends = "average, Tensor frames, float alpha, Tensor? mask=None)"
    schemas = [
        f"tile_means({pairs}) -> Tensor",
        f"tile_stats({pairs}, {stats}",
        f"frame_stats(Tensor frames, Tensor? mask=None, {stats}",
        "window_mean(Tensor frames, SymInt size) -> Tensor",
        "frame_median(Tensor frames, Tensor? mask=None) -> Tensor",
        "clipped_mean(Tensor frames, float sigma=3., int iterations=5, "
        "Tensor? mask=None) -> Tensor",
        "mode_filter(Tensor frames, int radius=1, int bitshift=0, int min_count=1, "
        "int? ignore=None) -> Tensor",
        "_estimate_shifts(Tensor frames, Tensor reference, Tensor? mask=None, "
        "Tensor? reference_mask=None) -> Tensor",
        "chunked_tile_means(Tensor frames, SymInt[2]? grid=None, SymInt[2]? tile=None, "
        "int? chunk_frames=None, Device? device=None) -> Tensor",
    ]
    streams = "total, Tensor frames, int? chunk_frames=None)"
    in_place = {"accumulate": adds, "running_mean": blends, "chunked_accumulate": streams}
    for name, rest in in_place.items():
        schemas += [
            f"{name}_(Tensor(a!) {rest} -> Tensor(a!)",
            f"_{name}_into(Tensor(a!) {rest} -> ()",
            f"_{name}_copy(Tensor {rest} -> Tensor",
        ]
    for schema in schemas:
        op = getattr(torch.ops.torchframes, schema.split("(")[0])
        assert str(op.default._schema) == f"torchframes::{schema}"


def test_heavy_imports_wait_for_their_first_use():
    code = """
import sys, torch
before = set(sys.modules)
import torchframes
print(sorted({"triton", "numba", "PIL", "sympy", "torch._dynamo"} & set(sys.modules) - before))
torchframes.tile_means(torch.ones(32, 32))
print("triton" in set(sys.modules) - before, torch.cuda.is_initialized())
"""
    assert run_python(code).splitlines() == ["[]", "False False"]


def test_a_wheel_built_from_the_sdist_holds_every_module(tmp_path):
    source = tmp_path / "source"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignored)
    build = "import os, sys, setuptools.build_meta as b; os.chdir(sys.argv[1]); b.{}(sys.argv[2])"
    run_python(build.format("build_sdist"), source, tmp_path)
    shutil.unpack_archive(next(tmp_path.glob("*.tar.gz")), tmp_path / "unpacked")
    run_python(build.format("build_wheel"), next((tmp_path / "unpacked").iterdir()), tmp_path)

    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    expected = {"torchframes/py.typed"}
    expected |= {path.relative_to(ROOT).as_posix() for path in ROOT.glob("torchframes/**/*.py")}
    expected |= {f"torchframes/triton_kernels/{p.name}" for p in ROOT.glob("triton_kernels/*.py")}
    assert {name for name in names if ".dist-info" not in name} == expected


def test_the_demo(tmp_path):
    code = "import runpy; runpy.run_module('examples.heat_map', run_name='__main__')"
    lines = run_python(code, "--output", tmp_path / "map.png").splitlines()
    assert lines[0].endswith("-> (3, 32, 32) torch.float32")
    assert [len(line.split()) for line in lines[1:-1]] == [32] * 32
    assert matplotlib.image.imread(tmp_path / "map.png").std() > 0


def test_the_long_exposure_example(tmp_path):
    code = "import runpy; runpy.run_module('examples.long_exposure', run_name='__main__')"
    output = run_python(code, "--frames", 100, "--output", tmp_path / "exposure.png")
    one, shaken, aligned = map(float, re.findall(r"([\d.]+) counts", output))
    assert aligned < shaken / 1.5
    assert aligned == pytest.approx(one / 10, rel=0.1)
    assert matplotlib.image.imread(tmp_path / "exposure.png").std() > 0


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("live_camera", "The lamp was found in 60 of 60 frames"),
        ("signal_database", "The strongest bin is 100 in 100% of the slots"),
        ("flat_frames", "2997 windows; the flash is at frame 1500"),
        ("many_threads", "800 of 800 results went to the right thread\n800 of 800 masks"),
        ("data_loader", "The scripted and compiled models agree on 96 images"),
    ],
)
def test_the_streaming_examples(device, name, line):
    code = f"import runpy; runpy.run_module('examples.{name}', run_name='__main__')"
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    assert line in run_python(code, **hidden)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/tiles.md",
        "docs/accumulation.md",
        "docs/mode_filter.md",
        "docs/stacking.md",
        "docs/streaming.md",
        "docs/files.md",
        "docs/pytorch.md",
    ],
)
def test_the_examples_in_the_docs_run(page, tmp_path):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"))
    assert blocks
    (tmp_path / "page.py").write_text("".join(blocks), encoding="utf-8")
    run_python("import os, sys; os.chdir(sys.argv[1]); import page", tmp_path)


def test_the_docs_show_the_stored_results():
    page = (report.DOCS / "performance.md").read_text(encoding="utf-8")
    assert set(report.stored()) == {f"{f}_{d}" for f, devices in FAMILIES.items() for d in devices}
    assert report.with_tables(page) == page


def test_a_benchmark_checks_what_it_times(monkeypatch):
    monkeypatch.setattr(tiles, "POOL_BYTES", 2**18)
    monkeypatch.setattr(tiles, "CPU_CALL_BYTES", 2**16)
    monkeypatch.setattr(timing, "ROUNDS", 2)
    monkeypatch.delitem(tiles.PEERS["cpu"], "torch.compile")
    case, readers = tiles.Case("small", (64, 128), (4, 4)), ceilings.readers("cpu")
    assert len(tiles.measure_case(case, "cpu", True, readers)["seconds"]) == 5

    right = torchframes.tile_means
    monkeypatch.setattr(torchframes, "tile_means", lambda *args: right(*args).mT)
    with pytest.raises(AssertionError, match="torchframes"):
        tiles.measure_case(case, "cpu", False, readers)


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("accumulate_", {"single": True, "turned": ("total",)}),
        ("accumulate_", {"shifted": True}),
        ("accumulate_", {"masked": True}),
        ("running_mean_", {"total": torch.float32}),
        ("frame_stats", {}),
        ("window_mean", {"size": 3}),
    ],
)
def test_an_accumulation_benchmark_checks_what_it_times(monkeypatch, op, options):
    monkeypatch.setattr(accumulation, "CEILING_BYTES", 2**16)
    monkeypatch.setattr(timing, "ROUNDS", 2)
    case = accumulation.Case("small", op, (5, 70, 80), **options)
    readers = {"sum": torch.sum}
    assert len(accumulation.measure_case(case, "cpu", True, readers)["seconds"]) >= 2

    right = getattr(torchframes, op)
    flipped = 0 if op in ("frame_stats", "window_mean") else 1

    def wrong(*args):
        return right(*args[:flipped], args[flipped].flip(-1), *args[flipped + 1 :])

    monkeypatch.setattr(torchframes, op, wrong)
    with pytest.raises(AssertionError, match="torchframes"):
        accumulation.measure_case(case, "cpu", False, readers)


@pytest.mark.parametrize(
    ("family", "case", "op"),
    [
        (mode_filter, mode_filter.Case("mask", 1), "mode_filter"),
        (robust, robust.Case("median", (6, 4, 9), torch.uint16), "frame_median"),
        (robust, robust.Case("clipped mean", (9, 4, 9), torch.uint16), "clipped_mean"),
    ],
)
def test_the_other_benchmarks_check_what_they_time(monkeypatch, family, case, op):
    monkeypatch.setattr(timing, "SLOW_ROUNDS", 2)
    assert len(family.measure_case(case, "cpu", True)["seconds"]) >= 2

    right = getattr(torchframes, op)
    monkeypatch.setattr(torchframes, op, lambda *args: right(*args).flip(-1))
    with pytest.raises(AssertionError, match=r"Mismatched elements"):
        family.measure_case(case, "cpu", False)
