"""The accumulation ops and `FrameAccumulator` with threads, streams, workers and Ctrl-C."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from processes import run_python

import torchframes
from torchframes.ops.common import plan_cache


@pytest.mark.each_value(device=["cuda"])
def test_a_first_call_adds_once_in_every_thread(device, tmp_path):
    code = """
import sys, threading, torch, torchframes
from concurrent.futures import ThreadPoolExecutor
device, barrier = sys.argv[1], threading.Barrier(16)
sys.setswitchinterval(1e-6)

def work(i):
    with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
        total, average = torch.full((2, 64, 64), 5.0, device=device)
        frames = torch.full((300, 64, 64), i, dtype=torch.uint8, device=device)
        barrier.wait()
        first = torchframes.accumulate_(total, frames[0]).unique().tolist()
        for _ in range(20):
            torchframes.accumulate_(total, frames)
            blended = torchframes.running_mean_(average.zero_(), frames[0], i / 16).unique()
        found = first, total.unique().tolist(), blended.tolist()
        return found == ([5 + i], [5 + 6001 * i], [i * i / 16])

print(sum(ThreadPoolExecutor(16).map(work, range(16))))
"""
    caches = {"TRITON_CACHE_DIR": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path)}
    assert run_python(code, device, **caches).strip() == "16"


class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, i):
        clip = torch.full((4, 32, 32), i, dtype=torch.uint8)
        sums = torchframes.FrameAccumulator().extend(clip).sum()
        stats = torchframes.transforms.FrameStats()(torchframes.window_mean(clip, 2))
        return sums + stats.mean, torch.cuda.is_initialized()


@pytest.mark.slow
def test_forked_workers_after_the_parent_used_the_ops(device):
    code = """
import sys, torch, torchframes
from test_accumulation_concurrency import Clips
torchframes.FrameAccumulator(device=sys.argv[1]).add(torch.ones(64, 64))
loader = torch.utils.data.DataLoader(Clips(), num_workers=2, multiprocessing_context="fork")
print([(results.unique().item(), used_cuda.item()) for results, used_cuda in loader])
"""
    assert run_python(code, device).strip() == str([(5.0 * i, False) for i in range(4)])


def test_threads_share_one_accumulator(device):
    accumulator, barrier = torchframes.FrameAccumulator(device=device), threading.Barrier(8)
    shape = (2048, 2048) if device == "cuda" else (128, 512)

    def work(i):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            frame = torch.full(shape, 60000 + i, dtype=torch.uint16, device=device)
            barrier.wait()
            for _ in range(40):
                if device == "cuda":
                    torch.cuda._sleep(200_000 * i)
                accumulator.add(frame).extend([frame]).extend(frame.expand(120, *shape))
            return accumulator.mean().unique().tolist()

    means = list(ThreadPoolExecutor(8).map(work, range(8)))
    assert all(len(mean) == 1 and 60000 <= mean[0] <= 60007 for mean in means)
    assert accumulator.count == 8 * 40 * 122
    assert accumulator.sum().unique().item() == 40 * 122 * sum(range(60000, 60008))


@pytest.mark.cuda
def test_a_result_waits_for_another_streams_frames():
    frame, stream = torch.ones(64, 64, device="cuda"), torch.cuda.Stream()
    accumulator = torchframes.FrameAccumulator("sum").add(frame)
    assert accumulator.sum().unique().item() == 1
    with torch.cuda.stream(stream):
        torch.cuda._sleep(500_000_000)
        accumulator.add(frame)
    assert accumulator.sum().unique().item() == 2


@pytest.mark.cuda
def test_a_kernel_waits_for_ours_before_it():
    """Our kernels start early, so one that adds to another's result must wait for it."""
    total = torch.zeros(1024, 1024, dtype=torch.int32, device="cuda")
    stack = torch.ones(256, 1024, 1024, dtype=torch.uint8, device="cuda")
    for _ in range(200):
        torchframes.accumulate_(total, stack)
        torchframes.accumulate_(total.T, stack[0])
    assert total.unique().item() == 200 * 257


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_cannot_capture_an_accumulator():
    frame, accumulator = torch.ones(4, 4, device="cuda"), torchframes.FrameAccumulator()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="accumulate_"):
        accumulator.add(frame)


def test_ctrl_c_leaves_sum_and_count_agreeing(monkeypatch):
    monkeypatch.setattr(plan_cache, "calls", {})
    frame, accumulator = torch.ones(4, 4), torchframes.FrameAccumulator("sum", "cpu")
    accumulator.add(frame)
    ((key, kernel),) = plan_cache.calls.items()
    plan_cache.calls[key] = lambda *args: (kernel(*args), signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            accumulator.add(frame)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert accumulator.count == accumulator.sum().unique().item() == 2
