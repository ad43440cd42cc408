"""The benchmarks check what they time, and the docs show what they stored."""

import importlib
import os

import pytest
import torch

import torchframes
from benchmarks import mode, robust, sweep
from benchmarks.__main__ import families, measure
from benchmarks.common import ceilings, report, timing
from benchmarks.feeding import resizing
from benchmarks.temporal import throughput as accumulation
from benchmarks.tiles import throughput as tiles


def test_the_docs_show_the_stored_results():
    page = (report.DOCS / "performance.md").read_text(encoding="utf-8")
    assert report.with_table(page) == page
    titles = {module.TITLE for module in families().values()}
    assert all(set(run["families"]) == titles for run in report.stored().values())


@pytest.mark.slow
def test_a_family_leaves_nothing_behind_for_the_next(tmp_path, monkeypatch):
    """As `torch.compile` would, which names its own assembler in the environment."""
    for name in "first", "second":
        (tmp_path / f"{name}_family.py").write_text(
            f"import os\nTITLE = {name!r}\n"
            "def measure(device, peers):\n"
            "    return [device, peers, os.environ.setdefault('LEFT_BEHIND', TITLE)]\n"
        )
    monkeypatch.syspath_prepend(tmp_path)
    modules = [importlib.import_module(f"{name}_family") for name in ("first", "second")]
    found = measure(modules, "cpu", True)["families"]
    assert found == {name: ["cpu", True, name] for name in ("first", "second")}
    assert "LEFT_BEHIND" not in os.environ


def test_the_table_shows_losses():
    def row(name, ours, peer):
        seconds = {report.OURS: [ours] * 3, "slow": [9] * 3, "torch": [peer] * 3}
        rates = {"bytes": 10**9, "ceiling_bytes_per_second": 10**9}
        return {"name": name, "op": "op", "seconds": seconds, **rates}

    rows = [*[row("usual", 1.25, 5)] * report.MOST_ROWS, row("cliff", 4, 2)]
    table = report.table({"cpu": {"hardware": "", "versions": {}, "families": {"all": rows}}})
    assert "1 of 41 large batches are under half the ceiling" in table
    assert "| usual (median share) | 0.80 GB/s | 80.0% | torch | 4.0× |" in table
    assert "| cliff (least gain) | 0.25 GB/s | 25.0% | torch | **0.50×** |" in table


@pytest.mark.slow
@pytest.mark.parametrize("op", ["tile_means", "tile_stats", "accumulate_", "running_mean_"])
@pytest.mark.parametrize("mask", [None, "still"])
def test_the_sweeps_peer_does_the_same_job(op, mask):
    case = sweep.Case(op, "64×64", mask=mask, frames=3)
    frames = torch.randint(100, (3, 64, 64), dtype=torch.uint8)
    flags = frames[0] > 9 if mask else None
    ours, eager = (sweep._calls(case, frames, flags)[name]() for name in (report.OURS, sweep.EAGER))
    if op == "tile_stats":
        ours, eager = ours.max.float(), eager[-1]
    torch.testing.assert_close(ours, eager)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "mask", "bytes_a_pixel", "writes"),
    [("accumulate_", "each", 4 * 8 + 3 * 8 + 2 * 12, False), ("window_mean", None, 32 + 60, True)],
)
def test_the_sweep_counts_every_byte_that_moves(monkeypatch, op, mask, bytes_a_pixel, writes):
    monkeypatch.setattr("benchmarks.sweep_cases.BATCH_BYTES", 8 * 720 * 1280 * 4)
    monkeypatch.setattr(sweep, "CASES", [case := sweep.Case(op, "720p, RGB of RGBA", mask=mask)])
    monkeypatch.setattr(sweep, "_noise", sweep._noise.__wrapped__)
    row = sweep.measure_case(case, "cpu", True, {False: 1, True: 2}.get)
    assert row["bytes"] == 720 * 1280 * bytes_a_pixel
    assert row["ceiling_bytes_per_second"] == 1 + writes
    assert set(row["seconds"]) == {report.OURS, sweep.EAGER}


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "case", "op"),
    [
        (mode, mode.Case("mask", 1), "mode_filter"),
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


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["planar RGB", "NV12"])
def test_the_resizing_benchmark_checks_what_it_times(monkeypatch, kind):
    monkeypatch.setattr(timing, "SLOW_ROUNDS", 2)
    assert len(resizing._batch_row(kind, "cpu", True, {})["seconds"]) == 2

    right = torchframes.preprocess
    monkeypatch.setattr(torchframes, "preprocess", lambda *a, **k: right(*a, **k).flip(-1))
    with pytest.raises(AssertionError, match=r"Mismatched elements"):
        resizing._batch_row(kind, "cpu", False, {})
