"""`Pipeline`."""

import collections
import concurrent.futures
import contextlib
import contextvars
import dataclasses
import gc
import signal
import sys
import threading
import time
import types
import weakref

import late_devices
import numpy as np
import pytest
import torch
from late_devices import linger, tagged
from processes import run_python
from torch.testing._internal.two_tensor import TwoTensor

from torchframes import Pipeline
from torchframes.streaming import copiers, staging
from torchframes.streaming import futures as results


def send_tagged(pipe, thread, count, own_stream):
    """Frames from one reused buffer, with some results outstanding. Returns any wrong tags."""
    frame = late_devices.pinned_copy(tagged(1)[0]) if thread % 2 else tagged(1)[0]
    waiting, wrong = collections.deque(), []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for tag in range(thread * count, (thread + 1) * count):
            waiting.append((tag, pipe.submit(frame.fill_(tag))))
            while len(waiting) > (0 if tag % count == count - 1 else 3):
                expected, future = waiting.popleft()
                wrong += [] if future.result().tolist() == [expected] * 2 else [expected]
    return wrong


def run_threads(device, count, own_stream=False):
    result = torch.empty(2, dtype=torch.int32, device=device)  # reused, as a graph's would be
    with Pipeline(lambda x: torch.stack(x.aminmax(), out=result), device=device) as pipe:
        threads = concurrent.futures.ThreadPoolExecutor(16)
        return list(threads.map(lambda i: send_tagged(pipe, i, count, own_stream), range(16)))


def test_threads_get_their_own_frames_from_late_streams(late):
    assert run_threads(late, 15) == [[]] * 16


@pytest.mark.parametrize("count", [100, pytest.param(6250, marks=pytest.mark.slow)])
@pytest.mark.parametrize("own_stream", [False, True])
def test_many_tagged_frames(device, own_stream, count):
    if own_stream and device == "cpu":
        pytest.skip("needs a CUDA GPU")
    assert run_threads(device, count, own_stream) == [[]] * 16


@pytest.mark.parametrize("large", [False, True])
def test_a_result_is_right_when_first_read(late, large, monkeypatch):
    monkeypatch.setattr(results, "SMALL_RESULT", 0 if large else 2**20)
    result = torch.empty(64, 16, dtype=torch.int32, device=late)
    pipe = Pipeline(
        lambda x: {"turned": linger(result, 0.01).copy_(x.T).T, "name": "a"}, device=late
    )
    futures = [pipe.submit(frame.numpy()) for frame in tagged(30)]
    assert torch.equal(torch.stack([future.result()["turned"] for future in futures]), tagged(30))
    assert futures[0].result()["name"] == "a"


def test_fn_waits_for_the_upload(late):
    pipe = Pipeline(torch.neg, device=late)
    assert all(torch.equal(pipe.submit(frame).result(), -frame) for frame in tagged(20))


@pytest.mark.parametrize("kind", ["pageable", "strided", "pinned", "zero copy", "empty", "large"])
def test_any_frame_may_change_once_it_is_submitted(late, kind):
    frame = {
        "strided": lambda: tagged(9)[:, ::2],
        "pinned": lambda: late_devices.pinned_copy(tagged(9)),
        "zero copy": lambda: late_devices.pinned_copy(tagged(9)),
        "empty": lambda: tagged(0),
        "large": lambda: tagged(9, (700, 700)),
    }.get(kind, lambda: tagged(9))()
    expected, pipe = -frame, Pipeline(lambda x: -linger(x), device=late)
    future = pipe.submit(frame, zero_copy=kind == "zero copy")
    if kind != "zero copy":
        frame.fill_(-1)
    assert torch.equal(future.result(), expected)


def test_fn_sees_its_callers_modes_and_reports_to_it(late):
    def fn(frame):
        if len(frame) == 1:
            raise KeyboardInterrupt
        inner = pipe.submit(torch.ones(2)).result(9) if len(frame) == 3 else [None]
        return torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu"), inner[0]

    def outcome(size):
        return pipe.submit(torch.ones(size)).result(9)

    pipe = Pipeline(fn, device=late)
    with torch.inference_mode():
        assert outcome(2) == (True, False, None)
    with torch.autocast("cpu"):
        assert outcome(2) == (False, True, None)
    with pytest.raises(KeyboardInterrupt):
        outcome(1)
    assert outcome(3) == (False, False, False)
    pipe.close()
    assert late_devices.our_threads() == []


def test_fn_sees_context_variables(late):
    (variable := contextvars.ContextVar("name")).set("mine")
    pipe = Pipeline(lambda _: variable.get(), device=late)
    assert pipe.submit(torch.ones(2)).result() == "mine"


def test_ctrl_c_withdraws_a_frame_that_waits_for_fn(late):
    seen, entered, leave = [], threading.Event(), threading.Event()
    pipe = Pipeline(lambda x: (seen.append(len(x)), entered.set(), leave.wait(9)), device=late)
    slow = threading.Thread(target=pipe.submit, args=[torch.ones(1)])
    slow.start()
    assert entered.wait(9)
    threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        pipe.submit(torch.ones(2))
    leave.set()
    slow.join()
    pipe.close()
    assert seen == [1]


def test_fn_may_close_its_pipeline_while_another_frame_waits(late):
    def fn(frame):
        if len(frame) == 1:
            other.start()
            time.sleep(0.1)
            pipe.close()
        return len(frame)

    pipe, found = Pipeline(fn, device=late), []
    other = threading.Thread(target=lambda: found.append(pipe.submit(torch.ones(2)).result()))
    assert pipe.submit(torch.ones(1)).result() == 1
    other.join(9)
    assert found == [2]


def test_it_works_when_no_thread_can_start(late, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    pipe, frame = Pipeline(torch.neg, device=late), tagged(3, (500, 500))
    monkeypatch.setattr(copiers, "_threads", copiers._CopyThreads())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert torch.equal(pipe.submit(frame).result(), -frame)
    pipe.close()


def test_a_failed_frame_is_freed_without_the_collector(late):
    frames = []
    pipe = Pipeline(lambda x: (frames.append(weakref.ref(x)), x[9]), device=late)
    gc.disable()
    try:
        for _ in range(2):
            with contextlib.suppress(IndexError):
                pipe.submit(torch.ones(2)).result()
        pipe.close()
        assert [frame() for frame in frames] == [None, None]
    finally:
        gc.enable()


def test_a_subclass_without_bytes_of_its_own(late):
    pair = TwoTensor(torch.ones(3), torch.ones(3))
    assert Pipeline(lambda x: x.b + 1, device=late).submit(pair).result().tolist() == [2] * 3


def test_a_lazily_conjugated_result(late):
    values = torch.tensor([1 + 2j, 3 - 4j])
    assert Pipeline(torch.conj, device=late).submit(values).result().tolist() == [1 - 2j, 3 + 4j]


def interrupt(*_):
    signal.default_int_handler(signal.SIGINT, None)


def test_ctrl_c_in_a_download_loses_nothing(late, monkeypatch):
    monkeypatch.setattr(results.FrameFuture, "sleep_until_computed", lambda _: time.sleep(0.3))
    future = Pipeline(torch.neg, device=late).submit(torch.ones(2**19))
    if not future.done():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(staging.StagedSegment, "drain", interrupt)
            future.result()
    assert future.result().unique().item() == -1


def test_an_error_reaches_its_own_caller(late):
    pipe = Pipeline(lambda x: x[5], device=late)
    good, bad, later = (pipe.submit(torch.arange(n)) for n in (9, 2, 9))
    assert isinstance(bad.exception(9), IndexError)
    assert (good.result(), later.result()) == (5, 5)
    with pytest.raises(TypeError, match="NoneType"):
        pipe.submit(None)


def test_ctrl_c_and_dropped_futures_leave_nothing_behind(late):
    def fn(frame):
        if len(frame) == 1:
            raise KeyboardInterrupt
        return frame

    pipe = Pipeline(fn, device=late)
    for frame in tagged(20):
        pipe.submit(frame)
    with pytest.raises(KeyboardInterrupt):
        pipe.submit(torch.ones(1))
    late_devices.assert_all_returned()
    assert pipe.submit(torch.ones(2)).result().tolist() == [1, 1]
    pipe.close()
    assert late_devices.our_threads() == []
    with pytest.raises(RuntimeError, match="closed"):
        pipe.submit(torch.ones(2))


def test_zero_copy_reads_a_pinned_frame_in_place(late):
    pipe = Pipeline(lambda x: (x.data_ptr(), linger(x).max()), device=late)
    pinned, pageable = late_devices.pinned_copy(tagged(4)[3]), tagged(4)[3]
    assert pipe.submit(pinned, zero_copy=True).result() == (pinned.data_ptr(), 3)
    future = pipe.submit(pageable, zero_copy=True)
    pageable.fill_(0)
    assert future.result()[1] == 3


@pytest.mark.cuda
def test_depth_timeouts_and_the_callers_stream():
    weight, frame = torch.zeros(2, device="cuda"), torch.ones(2, device="cuda")
    pipe = Pipeline(lambda x: x + weight, depth=1)
    pipe.submit(frame).result()
    linger(weight, 0.3).fill_(5)
    first = pipe.submit(torch.ones(2))
    with pytest.raises(concurrent.futures.TimeoutError):
        first.result(0.01)
    second = pipe.submit(frame)
    frame.fill_(0)
    assert first.fetched
    assert first.result().tolist() == second.result().tolist() == [6, 6]


@pytest.mark.cuda
def test_a_result_does_not_wait_for_unrelated_work():
    pipe, other = Pipeline(torch.neg), torch.cuda.Stream()
    for _ in range(4):
        pipe.submit(torch.ones(2)).result()
    with torch.cuda.stream(other):
        torch.cuda._sleep(10**9)
    assert pipe.submit(torch.ones(2)).result().tolist() == [-1, -1]
    assert not other.query()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_kept_results_do_not_strand_their_frames_memory():
    code = """
import mmap, numpy as np, torchframes
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE
frame = np.ones((240, 320), np.uint16)
with torchframes.Pipeline(torchframes.transforms.TileMeans(8), device="cpu") as pipeline:
    pipeline.submit(frame).result()
    before = resident()
    kept = [pipeline.submit(frame).result() for _ in range(1000)]
print((resident() - before) / frame.nbytes)
"""
    assert float(run_python(code)) < 100


@dataclasses.dataclass
class Reading:
    total: torch.Tensor
    owner: object = None
    unset: int = dataclasses.field(init=False)


class Wrapper(collections.abc.MutableMapping):
    """A shallow copy of it shares its items."""

    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


def test_fn_may_reuse_a_numpy_result(late):
    count = np.zeros(1)
    with Pipeline(lambda frame: np.add(count, 1, out=count), device=late) as pipe:
        futures = [pipe.submit(torch.zeros(2, 2)) for _ in range(3)]
    assert [future.result()[0] for future in futures] == [1, 2, 3]


def test_a_reused_result_is_copied_out_of_any_container(device):
    total = torch.zeros((), device=device)
    reading, items = Reading(total), {"total": total}
    reading.owner = [reading]
    kept = reading, Wrapper(**items), collections.UserDict(items), types.MappingProxyType(items)

    def count(frame):
        total.add_(1)
        return kept

    with Pipeline(count, device=device) as pipe:
        futures = [pipe.submit(torch.zeros(2, 2)) for _ in range(3)]
    for number, (first, *mappings) in enumerate((future.result() for future in futures), 1):
        totals = [first.total, *(mapping["total"] for mapping in mappings)]
        assert [(found.is_cpu, found.item()) for found in totals] == [(True, number)] * 4
    assert all(mapping["total"] is reading.total is total for mapping in kept[1:])


@pytest.mark.cuda
def test_small_frames_queue_to_the_whole_depth():
    with Pipeline(lambda x: linger(x, 0.1), device="cuda", depth=8) as pipe:
        for _ in range(2):  # the first round pins the buffers
            futures = [pipe.submit(frame) for frame in tagged(8)]
            is_running = not futures[0].is_computed()
            concurrent.futures.wait(futures)
    assert is_running
