"""A DataLoader's forked workers find Numba started, and nothing else pays for that."""

import multiprocessing
import pickle
import sys
import weakref

import preprocess_oracle
import pytest
import torch
from oracle import random_frames
from processes import run_python

from torchframes import cpu_kernels, transforms
from torchframes.cpu_kernels import workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

FRAMES = random_frames((2, 3, 16, 24))
MAKERS = {
    "TileMeans": (lambda: transforms.TileMeans(2), "tiles"),
    "TileStats": (lambda: transforms.TileStats(2), "tiles"),
    "TileHistograms": (lambda: transforms.TileHistograms(2), "tiles"),
    "TileSharpness": (lambda: transforms.TileSharpness(2), "tiles"),
    "RegionMeans": (lambda: transforms.RegionMeans(FRAMES[0, 0] % 4), "regions"),
    "Unpack": (lambda: transforms.Unpack("mipi12"), "unpack"),
    "FrameStats": (transforms.FrameStats, "temporal"),
    "WindowMean": (lambda: transforms.WindowMean(2), "temporal"),
    "ModeFilter": (transforms.ModeFilter, "mode"),
    "Preprocess": (lambda: transforms.Preprocess(5), "preprocess"),
}


def in_worker(work):
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: work(), multiprocessing_context="fork"
    )
    (result,) = loader
    return result


@pytest.fixture
def loaded(monkeypatch):
    """The families that the parent loads. Transforms of earlier tests do not count."""
    families = []
    monkeypatch.setattr(workers, "_waiting", weakref.WeakKeyDictionary())
    monkeypatch.setattr(workers, "load", families.append)
    return families


def imports_of(modules):
    before = set(sys.modules)
    for module in modules:
        module(FRAMES)
    # Numba imports `boxing` only to compile, which it does while its disk cache is empty.
    return sorted(set(sys.modules) - before - {"numba.core.boxing"})


@pytest.mark.parametrize("names", [["Preprocess"], pytest.param(MAKERS, marks=pytest.mark.slow)])
def test_a_worker_imports_nothing(names):
    code = """
import sys
from test_transform_workers import MAKERS, imports_of, in_worker
modules = [MAKERS[name][0]() for name in sys.argv[1:]]
print("numba" in sys.modules, in_worker(lambda: imports_of(modules)))
"""
    assert run_python(code, *names).strip() == "False []"


@pytest.mark.parametrize("name", MAKERS)
def test_the_parent_loads_a_transforms_kernels_once(loaded, name):
    assert set(MAKERS) == set(transforms.__all__)
    make, family = MAKERS[name]
    _transform = make()
    assert loaded == []
    assert in_worker(lambda: loaded) == in_worker(lambda: loaded) == [family]


def test_an_unpickled_transform_counts_and_a_deleted_one_does_not(loaded):
    _transform = pickle.loads(pickle.dumps(transforms.Preprocess(5))).cpu().half()
    transforms.ModeFilter()
    assert in_worker(lambda: loaded) == ["preprocess"]


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_model_that_left_the_cpu_loads_nothing(loaded, device):
    _model = torch.nn.Sequential(transforms.Preprocess(5)).to(device)
    assert in_worker(lambda: loaded) == []


def test_other_forks_load_nothing(loaded):
    _transform, child = transforms.Preprocess(5), multiprocessing.get_context("fork").Process()
    child.start()
    child.join()
    assert loaded == []


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_broken_numba_does_not_stop_a_loader_that_never_needs_it(loaded, monkeypatch):
    monkeypatch.setattr(workers, "load", lambda _: cpu_kernels.using_numba(lambda: 1 / 0))
    _transform = transforms.Preprocess(5)
    assert in_worker(lambda: 7) == 7


def test_a_worker_gives_the_right_result_after_the_parent_used_the_op(device):
    prepare = transforms.Preprocess(5)
    prepare(torch.ones(8, 1080, 1920, dtype=torch.uint8, device=device))  # on several threads
    result = in_worker(lambda: prepare(FRAMES))
    preprocess_oracle.assert_close(result, preprocess_oracle.preprocess(FRAMES, 5), torch.uint8)
