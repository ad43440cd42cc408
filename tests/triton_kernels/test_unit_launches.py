"""The kernels that read units: what they compile, how they share work, and where they read."""

import backends
import numpy as np
import pytest
import region_oracle
import tile_oracle
import torch
from oracle import random_frames
from processes import run_python
from torch import float32, int16, uint8, uint16

pytest.importorskip("triton")

import launches

from torchframes.triton_kernels.regions import boxes, label_plan
from torchframes.triton_kernels.tiles import config, differences, histograms, sharpness, unit_tiles


def kernels(*arguments, **options):
    return {launches.specialisation(*found) for found in launches.of_op(*arguments, **options)}


def empty(dtype, shape=(1080, 1920)):
    return torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize("dtype", [uint8, uint16, float32], ids=str)
def test_new_limits_bins_boxes_and_labels_compile_nothing(dtype):
    frame, labels = empty(dtype), empty(torch.int32)
    variants = {
        "tile_means": [{"valid": (1, 200)}, {"valid": (0.5, 0.7)}, {"valid": (16, np.inf)}],
        "tile_histograms": [
            {"grid": 4, "range": (0, 256)},
            {"grid": 4, "range": (0.3, 77), "bins": 10},
            {"grid": 4, "range": (0, 2**16), "bins": 2**16},
        ],
        "tile_differences": [{"reference": frame, "threshold": t} for t in (0, 1, 16, 1e9)],
        "region_stats": [{"labels": labels, "count": count} for count in (1, 16, 70_001)],
        "box_stats": [{"boxes": torch.zeros(count, 4).long()} for count in (1, 16, 999)],
    }
    for name, (first, *others) in variants.items():
        for options in others:
            assert kernels(name, frame, **options) == kernels(name, frame, **first), options


def test_boxes_take_one_launch():
    assert len(launches.of_op("box_stats", empty(uint8), torch.zeros(100, 4).long())) == 1


def compile_every_way(target):
    """Runs in a process of its own, where kernels are not interpreted."""
    mask, labels, one_box = empty(torch.bool), empty(torch.int64), torch.zeros(1, 4).long()
    jobs = [("unpack", empty(uint8)[:, ::step], "mipi10") for step in (1, 2)]
    for frames in empty(uint8, (4, 1080, 1920)), empty(int16, (4, 1080, 1920)), empty(float32):
        jobs += [
            ("tile_means", frames, 8, None, None, None, False, (1, 9)),
            ("tile_histograms", frames, 8, None, mask, 100, (0, 9)),
            ("tile_histograms", frames, None, 4, None, 2, (0, 9), False, "bggr"),
            ("tile_differences", frames, frames, 1),
            ("tile_sharpness", frames, 1),
            ("region_means", frames, labels, 9),
            ("box_stats", frames, one_box),
        ]
    for job in jobs:
        for found in launches.of_op(*job, arch=0 if target == "gfx942" else int(target)):
            launches.compile_and_check(target, *found)


@pytest.mark.parametrize("target", launches.TARGETS)
@pytest.mark.slow
def test_compiles_ahead_of_time(target):
    run_python(f"import test_unit_launches as t; t.compile_every_way({target!r})")


@pytest.fixture(params=["triton"])
def gpu(request, monkeypatch):
    """An idle GPU, which is worth splitting even small tiles for."""
    yield from backends.activate(request.param, monkeypatch)


def check_tile_ops(backend, frames, **options):
    tile_oracle.check_histograms(backend, frames, bins=16, range=(0, 256), **options)
    tile_oracle.check_differences(backend, frames, frames.flip(-2)[0], **options)
    tile_oracle.check_sharpness(backend, frames, **options)


def as_bytes(shape, dtype):
    """Values that every dtype holds, in one that can be flipped."""
    return random_frames(shape, uint8).to(dtype)


@pytest.mark.parametrize("dtype", [uint8, int16, float32], ids=str)
@pytest.mark.parametrize(("shape", "most"), [((1, 19, 80), 400), ((1, 2, 592), 128)], ids=str)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.each_value(dtype=[int16], most=[400], masked=[True])
def test_tiles_split_into_rows_and_columns(gpu, monkeypatch, dtype, shape, most, masked):
    monkeypatch.setattr(unit_tiles, "MOST_PIXELS", most)
    mask = random_frames(shape[1:], torch.bool, 1) if masked else None
    check_tile_ops(gpu, as_bytes(shape, dtype), grid=(1, 2), mask=mask)


@pytest.mark.parametrize("dtype", [uint8, int16], ids=str)
@pytest.mark.parametrize("tile", [(12, 48), (34, 60), (16, 24), (1, 112)], ids=str)
@pytest.mark.slow
def test_the_configurations_of_large_inputs(gpu, monkeypatch, dtype, tile):
    monkeypatch.setattr(config, "SMALL_PIXELS", 0)
    monkeypatch.setattr(config, "SATURATING_THREADS", 0)
    monkeypatch.setattr(histograms, "SMALLEST_SHARED_TILE", 1)
    check_tile_ops(gpu, as_bytes((1, tile[0] + 1, 112), dtype), tile=tile)


@pytest.mark.parametrize(
    ("dtype", "bins", "range"),
    [
        (uint16, 2**14, (0, 2**16)),
        (int16, 8193, (-8000, 193)),
        (uint16, 9000, (0.5, 60_000)),
        (float32, 2**14, (-1, 1)),
    ],
    ids=str,
)
@pytest.mark.each_value(dtype=[int16])
def test_more_bins_than_counters_take_several_passes(gpu, dtype, bins, range):
    values = np.random.default_rng(0).uniform(range[0] - 0.1, range[1] + 0.1, (64, 72))
    edges = np.linspace(*range, bins + 1)
    values[0, :6] = edges[[0, 8191, 8192, 8193, -2, -1]]
    frames = torch.from_numpy(values.clip(None, 65535)).to(dtype)
    tile_oracle.check_histograms(gpu, frames, grid=1, bins=bins, range=range)


@pytest.mark.slow
def test_more_results_than_one_launch_can_number(gpu, monkeypatch):
    for planner in differences, histograms, sharpness:
        monkeypatch.setattr(planner, "MOST_TILES", 8)
    for planner in boxes, label_plan:
        monkeypatch.setattr(planner, "MAX_INDEX", 8)
    frames = as_bytes((5, 4, 8), int16)
    check_tile_ops(gpu, frames, grid=2)
    region_oracle.check_regions(gpu, frames, region_oracle.cells((4, 8), 3), 3)
    region_oracle.check_boxes(gpu, frames, region_oracle.random_boxes(3, 4, 8))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it watches the interpreter's loads")
@pytest.mark.parametrize("width", [32, 12, 7])
@pytest.mark.each_value(width=[32])
def test_loads_stay_within_the_frames(gpu, monkeypatch, width):
    from triton.runtime.interpreter import interpreter_builder as builder

    def load(pointers, mask, *others, original=builder.create_masked_load):
        read.append(pointers.data[np.broadcast_to(mask.data, pointers.data.shape)])
        return original(pointers, mask, *others)

    monkeypatch.setattr(builder, "create_masked_load", load)
    read, memory = [], torch.ones(4096, dtype=uint8)
    frames = memory[2048 : 2048 + 5 * width].view(5, width)
    gpu.tile_sharpness(frames, (2, 3))
    gpu.box_stats(frames, [(-9, -9, 99, 99), (width - 1, 4, 2**40, 2**40), (99, 99, 100, 100)])
    offsets = np.concatenate(read).astype(np.int64) - frames.data_ptr()
    near = offsets[np.abs(offsets) < 2048]
    assert near.min() == 0
    assert frames.nbytes - 4 <= near.max() < frames.nbytes


@pytest.mark.parametrize("outlier", [-9999.0, -1e153])
def test_one_low_outlier_spoils_no_float_region(gpu, outlier):
    frame = torch.full((16, 32) if gpu.interpreted else (2160, 3840), 0.3, dtype=torch.float64)
    frame[3, 5] = outlier
    labels = region_oracle.scattered(frame.shape, 2) * (frame > 0)
    stats, chosen = gpu.region_stats(frame, labels, 2), frame[labels == 0].numpy()
    np.testing.assert_allclose([stats.mean[0], stats.std[0]], [chosen.mean(), chosen.std()], 1e-8)
    assert (stats.mean[1], stats.std[1]) == (0.3, 0)
