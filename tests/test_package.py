"""The package as users get it: the wheel, the import, the demo, the docs and the benchmarks."""

import re
import shutil
import zipfile

import matplotlib.image
import pytest
import torch
from processes import ROOT, run_python

import torchframes
from benchmarks import ceilings, report, tiles, timing


def test_the_public_surface():
    assert torchframes.__all__ == [
        "Stats", "as_frames", "export", "tile_means", "tile_stats", "transforms",
    ]  # fmt: skip
    pairs = "Tensor frames, SymInt[2]? grid=None, SymInt[2]? tile=None, Tensor? mask=None"
    ops = torch.ops.torchframes
    assert [str(op.default._schema) for op in (ops.tile_means, ops.tile_stats)] == [
        f"torchframes::tile_means({pairs}) -> Tensor",
        f"torchframes::tile_stats({pairs}, int correction=0)"
        " -> (Tensor mean, Tensor std, Tensor min, Tensor max, Tensor count)",
    ]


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


@pytest.mark.parametrize("page", ["README.md", "docs/tiles.md", "docs/pytorch.md"])
def test_the_examples_in_the_docs_run(page, tmp_path):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"))
    assert blocks
    (tmp_path / "page.py").write_text("".join(blocks), encoding="utf-8")
    run_python("import os, sys; os.chdir(sys.argv[1]); import page", tmp_path)


def test_the_docs_show_the_stored_results():
    page = (report.DOCS / "performance.md").read_text(encoding="utf-8")
    assert set(report.stored()) == {"cpu", "cuda"}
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
