"""The benchmarks check what they time, and the docs show what they stored."""

import importlib
import os
import sys

import pytest
import torch

import torchframes
from benchmarks import exported, mode, reading, reading_cases, robust, stacking, stacking_job, sweep
from benchmarks.__main__ import families, measure, runs_on
from benchmarks.common import ceilings, report, timing
from benchmarks.feeding import resizing
from benchmarks.measuring import cases as measuring_cases
from benchmarks.measuring import throughput as measuring
from benchmarks.temporal import throughput as accumulation
from benchmarks.tiles import throughput as tiles


def test_the_docs_show_the_stored_results():
    page = (report.DOCS / "performance.md").read_text(encoding="utf-8")
    assert report.with_table(page) == page
    for device, run in report.stored().items():
        titles = {module.TITLE for module in families().values() if runs_on(module, device)}
        assert set(run["families"]) == titles


def test_a_family_runs_only_on_its_devices(monkeypatch):
    monkeypatch.setattr("benchmarks.__main__._hardware", str)
    monkeypatch.setattr("benchmarks.__main__._versions", dict)
    monkeypatch.setattr("benchmarks.__main__._measure_alone", lambda *_: [])
    assert list(measure([mode, reading], "cpu", True)["families"]) == [mode.TITLE, reading.TITLE]
    assert list(measure([mode, reading], "cuda", True)["families"]) == [mode.TITLE]


def test_a_small_machine_gives_what_it_can(monkeypatch):
    def measure_alone(module, device, peers):
        if module is mode or peers:
            raise torch.OutOfMemoryError("no room\nadvice")
        return ["rows"]

    monkeypatch.setattr("benchmarks.__main__._versions", dict)
    monkeypatch.setattr("benchmarks.__main__._measure_alone", measure_alone)
    results = measure([mode, robust], "cpu", True)
    assert results["families"] == {robust.TITLE: ["rows"]}
    assert results["failures"][1:] == [
        f"{mode.TITLE}, without peers: OutOfMemoryError: no room",
        f"{robust.TITLE}, with peers: OutOfMemoryError: no room",
    ]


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
    assert f"1 of {len(rows)} large batches are under half the ceiling" in table
    assert "| usual (median share) | 0.80 GB/s | 80.0% | torch | 4.0× |" in table
    assert "| cliff (least gain) | 0.25 GB/s | 25.0% | torch | **0.50×** |" in table


@pytest.mark.parametrize(("device", "worst"), [("cuda", "slow"), ("cpu", "beaten")])
def test_the_docs_show_the_worst_row_of_a_group(device, worst):
    rates = {"bytes": 10**9, "ceiling_bytes_per_second": 10**9}
    rows = [
        {"name": name, "group": "all", "seconds": {report.OURS: [a] * 3, "peer": [b] * 3}, **rates}
        for name, a, b in [("usual", 1, 5), ("slow", 4, 9), ("beaten", 2, 1)]
    ]
    table = report.table({device: {"hardware": "", "versions": {}, "families": {"": rows}}}, "main")
    assert table.count("GB/s") == 1
    assert f"| {worst} (the worst of 3) |" in table


def test_the_docs_show_the_most_growth_in_memory_even_of_a_fast_row():
    rows = [
        {
            "name": name,
            "group": "all",
            "seconds": {report.OURS: [ours] * 3, "peer": [1] * 3},
            "peak_bytes": [2**20, peak * 2**20],
        }
        for name, ours, peak in [("slow", 2, 3), ("growing", 0.5, 10)]
    ]
    table = report.table({"cpu": {"hardware": "", "versions": {}, "families": {"": rows}}}, "main")
    assert "at most 9 MiB more memory" in table
    assert "| slow (the worst of 2) | 2,000 ms, 1 to 3 MiB |  | peer | **0.50×** |" in table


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
@pytest.mark.parametrize(
    ("step", "arguments", "op"),
    [
        ("estimate", [(3, 200, 240), False], "estimate_shifts"),
        ("estimate", [(3, 200, 240), True], "estimate_shifts"),
        *(("shift", [(2, 80, 96), torch.uint16, way], "shift_frames") for way in stacking.FILTERS),
        ("quantile", [(25, 4, 9)], "frame_quantile"),
        ("binning", [(16, 8, 32)], "window_mean"),
    ],
)
def test_a_stacking_benchmark_checks_what_it_times(monkeypatch, device, step, arguments, op):
    monkeypatch.setattr(timing, "SLOW_ROUNDS", 2)
    measure_step = getattr(stacking, f"measure_{step}")
    has_peer = device == "cpu" or "lanczos" not in arguments
    assert len(measure_step(*arguments, device, True)["seconds"]) >= 1 + has_peer

    right = getattr(torchframes, op)
    monkeypatch.setattr(torchframes, op, lambda *a, **k: right(*a, **k).flip(-1))
    with pytest.raises(AssertionError, match="torchframes"):
        measure_step(*arguments, device, False)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [{"flat": None}, {"normalize": None}, {"dark": None}], ids=str)
def test_the_whole_stacking_job_is_checked(monkeypatch, device, fault):
    if device == "cpu":
        pytest.importorskip("ccdproc")
    monkeypatch.setattr(torch, "set_num_threads", id)
    shape = 12, 200, 240
    assert len(stacking_job.measure_job(device, True, shape)["seconds"]) >= 2

    right = torchframes.stack
    monkeypatch.setattr(torchframes, "stack", lambda *a, **k: right(*a, **k | fault))
    with pytest.raises(AssertionError, match="torchframes against the truth differs"):
        stacking_job.measure_job(device, False, shape)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["planar RGB", "NV12"])
def test_the_resizing_benchmark_checks_what_it_times(monkeypatch, kind):
    monkeypatch.setattr(timing, "SLOW_ROUNDS", 2)
    assert len(resizing._batch_row(kind, "cpu", True, {})["seconds"]) == 2

    right = torchframes.preprocess
    monkeypatch.setattr(torchframes, "preprocess", lambda *a, **k: right(*a, **k).flip(-1))
    with pytest.raises(AssertionError, match=r"Mismatched elements"):
        resizing._batch_row(kind, "cpu", False, {})


def small(case):
    """With rows of whole groups of packed pixels, and frames of whole Bayer tiles."""
    return case._replace(size=(64, 960), compiled=False)


@pytest.mark.slow
@pytest.mark.parametrize("case", measuring_cases.CASES, ids=lambda case: case.name)
def test_the_measuring_peers_do_the_same_job(case, device):
    inputs = small(case).inputs(device, 3)
    peers = measuring.peers_of(case.op, device)
    assert "eager torch" in peers
    for name, peer in peers.items():
        measuring.check_peer(name, peer, case, inputs)


@pytest.mark.slow
@pytest.mark.parametrize(("inputs", "frames"), [("two stacks", 6), ("one", 4), ("before", 4)])
def test_differences_count_each_byte_once(inputs, frames):
    case = small(next(c for c in measuring_cases.CASES if "diff" in c.op and inputs in c.name))
    assert case.bytes_moved(case.inputs("cpu", 3)) == frames * 64 * 960 + 3 * 32 * 32 * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    {case.op: case for case in measuring_cases.CASES if "flat" not in case.name}.values(),
    ids=lambda case: case.name,
)
def test_a_measuring_benchmark_checks_what_it_times(monkeypatch, case):
    monkeypatch.setattr(measuring, "CPU_POOL_BYTES", 2**20)
    monkeypatch.setattr(measuring, "CPU_CALL_BYTES", 2**18)
    monkeypatch.setattr(measuring, "CPU_ROUNDS", 2)
    readers = {"sum": torch.sum}
    assert len(measuring.measure_case(small(case), "cpu", True, readers)["seconds"]) >= 3

    right = getattr(torchframes, case.op)
    monkeypatch.setattr(torchframes, case.op, lambda x, *a, **k: right(x.flip(-2), *a, **k))
    with pytest.raises(AssertionError, match="torchframes"):
        measuring.measure_case(small(case), "cpu", False, readers)


@pytest.mark.slow
def test_the_box_benchmark_checks_what_it_times(monkeypatch, device):
    monkeypatch.setattr(timing, "SLOW_ROUNDS", 2)
    assert len(measuring.measure_boxes(device, True)["seconds"]) >= 2

    right = torchframes.box_stats
    monkeypatch.setattr(torchframes, "box_stats", lambda frame, boxes: right(frame, boxes + 1))
    with pytest.raises(AssertionError, match="torchframes"):
        measuring.measure_boxes(device, False)


@pytest.mark.slow
@pytest.mark.parametrize("case", reading_cases.CASES, ids=lambda case: case.name)
def test_a_reading_benchmark_checks_what_it_times(monkeypatch, case):
    monkeypatch.setattr(reading_cases, "HEIGHT", 256)
    monkeypatch.setattr(reading_cases, "WIDTH", 256)
    monkeypatch.setattr(reading, "ROUNDS", 2)
    case = case._replace(frames=80)
    assert list(reading.measure_case(case)["seconds"]) == [report.OURS, case.library]

    right = torchframes.chunks
    monkeypatch.setattr(
        torchframes, "chunks", lambda *a, **k: [*right(*a, **k | {"chunk_frames": 8})][::-1]
    )
    with pytest.raises(AssertionError, match="Mismatched elements"):
        reading.measure_case(case)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_reading_benchmark_sees_memory_that_grows():
    case = next(case for case in reading_cases.CASES if case.name == ".npy")
    short, long = reading.measure_case(case._replace(frames=80, source=case.read))["peak_bytes"]
    assert (long - short) / 2**20 == pytest.approx(80 - 8, abs=10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [exported.CASES[0], exported.CASES[-1]], ids=lambda case: case.name
)
def test_an_exported_benchmark_checks_what_it_times(monkeypatch, case):
    monkeypatch.setattr(exported, "HEIGHT", 240)
    monkeypatch.setattr(exported, "WIDTH", 320)
    assert len(exported.measure_case(case)["seconds"]) == 2

    right = exported.in_onnxruntime
    monkeypatch.setattr(exported, "in_onnxruntime", lambda model, x: right(model, x.flip(-1)))
    with pytest.raises(AssertionError, match="Mismatched elements"):
        exported.measure_case(case)
