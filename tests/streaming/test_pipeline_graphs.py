"""`Pipeline(graph=True)`."""

import collections
import concurrent.futures
import contextlib

import numpy as np
import pytest
import torch
from late_devices import linger, pinned_copy, tagged

import torchframes
from torchframes import Pipeline
from torchframes.streaming import replay

KINDS = {
    "small": lambda: tagged(9),
    "strided": lambda: tagged(9)[:, ::2],
    "transposed": lambda: tagged(9).mT,
    "empty": lambda: tagged(0),
    "medium": lambda: tagged(9, (300, 200)),
    "large": lambda: tagged(9, (700, 700)),
    "large and transposed": lambda: tagged(2, (300, 200)).mT,
    "large and pinned": lambda: pinned_copy(tagged(9, (300, 200))),
    "on the device": lambda: tagged(9).to("cuda" if torch.cuda.is_available() else "cpu"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_frame_may_change_once_it_is_submitted(device, kind):
    frame = KINDS[kind]()
    first = frame.cpu().numpy().copy()
    with Pipeline(lambda x: -linger(x), device=device, depth=3, graph=True) as pipe:
        futures = [pipe.submit(frame.add_(1)) for _ in range(9)]
        frame.fill_(-1)
    for number, future in enumerate(futures, 1):
        np.testing.assert_array_equal(future.result(), -(first + number))


def test_state_changes_once_for_each_frame_of_any_shape(device, monkeypatch):
    monkeypatch.setattr(replay, "MOST_SHAPES", 2)
    total, calls = torch.zeros((), dtype=torch.int64, device=device), []

    def fn(frame):
        calls.append(1)
        stats = torchframes.tile_stats(frame, 2)
        return {"total": total.add_(frame.sum()), "stats": stats, "name": "a"}

    random = np.random.default_rng(0)
    frames = [random.integers(0, 256, (40 + n % 3 * 500, 300), np.uint8) for n in range(60)]
    with Pipeline(fn, device=device, depth=2, graph=True) as pipe:
        futures = [pipe.submit(frame) for frame in frames]
    results = [future.result() for future in futures]
    assert [each["total"] for each in results] == np.cumsum([f.sum() for f in frames]).tolist()
    for result, frame in zip(results, frames, strict=True):
        assert result["stats"].mean.mean() == pytest.approx(frame.mean())
        assert result["name"] == "a"
    assert len(calls) == 60 if device == "cpu" else len(calls) <= 20 + 2 * 2 * 3


@pytest.mark.cuda
def test_random_numbers_and_matrix_products():
    weights = torch.eye(64, device="cuda")
    with torch.inference_mode():
        pipe = Pipeline(lambda x: (x @ weights, torch.rand(4, device="cuda")), graph=True)
        results = [pipe.submit(frame).result() for frame in tagged(3, dtype=torch.float32)]
    results += [pipe.submit(frame).result() for frame in tagged(2, dtype=torch.float32)]
    assert [float(product.mean()) for product, _ in results] == [0, 1, 2, 0, 1]
    assert len({tuple(drawn.tolist()) for _, drawn in results}) == 5


@pytest.mark.cuda
def test_a_model_from_several_threads():
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3), torch.nn.Linear(62, 5)).cuda()
    frames = torch.rand(80, 1, 16, 64)
    with Pipeline(lambda x: model(linger(x)), graph=True) as pipe:
        threads = concurrent.futures.ThreadPoolExecutor(4)
        results = list(threads.map(lambda frame: pipe.submit(frame).result(), frames))
    torch.testing.assert_close(torch.stack(results), model.cpu()(frames), atol=5e-3, rtol=0)


def test_results_of_any_dtype_size_and_layout(device):
    def fn(x):
        parts = x[0, 0], x[1, 1:4], x[:3, :5].T, x[:0], x
        return [part.to(dtype) for part in parts for dtype in dtypes]

    dtypes = torch.bool, torch.uint8, torch.bfloat16, torch.int32, torch.complex128
    frames = torch.randint(3, (4, 300, 200), dtype=torch.int32)
    with Pipeline(fn, device=device, graph=True) as pipe:
        for frame in frames:
            torch.testing.assert_close(pipe.submit(frame).result(), fn(frame), rtol=0, atol=0)


def test_pageable_and_pinned_frames_share_a_graph(device):
    frames = tagged(6, (300, 200))
    by_torch = torch.Tensor.pin_memory if device == "cuda" else torch.clone
    with Pipeline(linger, device=device, graph=True) as pipe:
        for frame, place in zip(frames, [torch.clone, pinned_copy, by_torch] * 2, strict=True):
            future = pipe.submit(placed := place(frame))
            placed.fill_(-1)
            assert torch.equal(future.result(), frame)


def test_lazily_conjugated_results(device):
    frames = torch.randn(4, 8, dtype=torch.complex64)
    with Pipeline(torch.conj, device=device, graph=True) as pipe:
        for frame in frames:
            np.testing.assert_array_equal(pipe.submit(frame).result(), frame.numpy().conj())


def test_at_the_pinned_limit_frames_run_plainly(device):
    torchframes.set_pinned_limit(0)
    try:
        with Pipeline(torch.neg, device=device, graph=True) as pipe:
            assert all(torch.equal(pipe.submit(frame).result(), -frame) for frame in tagged(3))
    finally:
        torchframes.set_pinned_limit(None)


def hides_its_failure(frame):
    with contextlib.suppress(RuntimeError):
        frame.sum().item()


kept = []
REFUSED = {
    "reads a value": (lambda x: x * x.sum().item(), "captur"),
    "downloads": (lambda x: x.cpu(), "captur"),
    "hides its failure": (hides_its_failure, "ends a capture"),
    "host result": (lambda x: torch.ones(2), "returns a tensor on cpu"),
    "keeps its frame": (lambda x: kept.append(x) or -x, "keeps its frame"),
    "keeps a tensor": (lambda x: kept.append(x + 1) or -x, "keeps its frame"),
    "changing results": (lambda x: kept.append(1) or x[: len(kept)], "results change"),
}


@pytest.mark.cuda
@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_captured_is_an_error_that_spoils_nothing(case):
    kept.clear()
    with Pipeline(REFUSED[case][0], graph=True) as pipe:
        for frame in tagged(2):
            with pytest.raises(RuntimeError, match=f"cannot be captured.*{REFUSED[case][1]}"):
                pipe.submit(frame).result()
    assert torch.rand(99, device="cuda").std() > 0
    torch.cuda.empty_cache()
    with Pipeline(torch.neg, graph=True) as pipe:
        assert all(torch.equal(pipe.submit(frame).result(), -frame) for frame in tagged(3))


@pytest.mark.cuda
def test_autocast_must_be_inside():
    with torch.autocast("cuda"), pytest.raises(RuntimeError, match="autocast inside fn"):
        Pipeline(torch.neg, graph=True).submit(torch.ones(3)).result()


@pytest.mark.cuda
def test_ctrl_c_after_a_replay_loses_no_graph(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    frames, calls = pinned_copy(tagged(3, (300, 200))), []
    with Pipeline(lambda x: calls.append(1) or -linger(x), depth=1, graph=True) as pipe:
        pipe.submit(frames[0]).result()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(replay._Slot, "new_value", interrupt)
            pipe.submit(frames[1])
        assert torch.equal(pipe.submit(frames[2]).result(), -frames[2])
    assert len(calls) == 2  # one plain run and one capture


def test_an_error_of_fn_is_its_own(device):
    with Pipeline(lambda x: x.view(2), device=device, graph=True) as pipe:
        with pytest.raises(RuntimeError, match="invalid for input"):
            pipe.submit(torch.ones(3)).result()
        assert pipe.submit(torch.ones(1, 2)).result().tolist() == [1, 1]


def send_tagged(pipe, thread, count, shape=(16, 64)):
    frame, waiting, wrong = np.zeros(shape, np.int32), collections.deque(), 0
    with torch.cuda.stream(torch.cuda.Stream() if thread % 2 else None):
        for tag in range(thread * count, (thread + 1) * count):
            frame.fill(tag)
            waiting.append((tag, pipe.submit(frame)))
            while len(waiting) > (0 if tag % count == count - 1 else 3):
                expected, future = waiting.popleft()
                wrong += future.result().tolist() != [expected] * 2
    return wrong


@pytest.mark.cuda
@pytest.mark.parametrize("count", [300, pytest.param(62_500, marks=pytest.mark.slow)])
def test_tagged_frames_from_16_threads(count):
    with Pipeline(lambda x: torch.stack(x.aminmax()), graph=True) as pipe:
        threads = concurrent.futures.ThreadPoolExecutor(16)
        assert list(threads.map(lambda i: send_tagged(pipe, i, count), range(16))) == [0] * 16


@pytest.mark.cuda
def test_tagged_frames_that_are_staged():
    with Pipeline(lambda x: torch.stack(linger(x).aminmax()), graph=True) as pipe:
        threads = concurrent.futures.ThreadPoolExecutor(8)
        assert not any(threads.map(lambda i: send_tagged(pipe, i, 40, (512, 512)), range(8)))
