"""The futures of a `Pipeline`, and the worker that completes them."""

import concurrent.futures
import contextlib
import gc
import sys
import threading
import time
import types
import unittest.mock
import weakref

import pytest
import torch
from late_devices import linger, tagged
from processes import run_python

from torchframes import Pipeline
from torchframes.streaming import futures as results
from torchframes.streaming.device_transfer import open_transfer
from torchframes.streaming.futures import FrameFuture, PendingFutures
from torchframes.streaming.memory import driver
from torchframes.streaming.memory.pool import pool


def becomes_finished(future):
    """It looks at the future without watching it."""
    deadline = time.monotonic() + 9
    while not future.finished and time.monotonic() < deadline:
        time.sleep(0.001)
    return future.finished


WAKERS = {
    "a callback": lambda pipe, future: future.add_done_callback(id),
    "wait": lambda pipe, future: concurrent.futures.wait([future], 0),
    "as_completed": lambda pipe, future: next(concurrent.futures.as_completed([future], 9)),
    "done": lambda pipe, future: future.done(),
    "a large result": lambda pipe, future: pipe.submit(torch.ones(2**19)),
    "many futures": lambda pipe, future: [pipe.submit(torch.ones(1)) for _ in range(4)],
}


@pytest.mark.parametrize("waker", WAKERS)
def test_the_worker_sleeps_until_it_is_needed(late, waker, monkeypatch):
    if not open_transfer(late).stages:
        pytest.skip("the CPU has no worker")
    monkeypatch.setattr(results, "SWEEP_SECONDS", 60)
    monkeypatch.setattr(results, "MOST_PENDING", 4)
    with Pipeline(torch.neg, device=late) as pipe:
        future = pipe.submit(torch.ones(1))
        time.sleep(0.02)
        assert not future.finished
        WAKERS[waker](pipe, future)
        assert becomes_finished(future)
        assert waker == "many futures" or becomes_finished(pipe.submit(torch.ones(1)))


def calls_back_at_once(future):
    called = []
    future.add_done_callback(called.append)
    return bool(called)


LOOKS = {
    "done": lambda futures: [f for f in futures if f.done()],
    "running": lambda futures: [f for f in futures if not f.running()],
    "a callback": lambda futures: list(filter(calls_back_at_once, futures)),
    "wait": lambda futures: concurrent.futures.wait(futures, 0).done,
    "wait for one": lambda futures: concurrent.futures.wait(futures, 0, "FIRST_COMPLETED").done,
    "as_completed": lambda futures: list(concurrent.futures.as_completed(futures, 0)),
}


@pytest.mark.parametrize("look", LOOKS)
def test_the_first_look_sees_every_frame_that_has_ended(late, look, monkeypatch):
    monkeypatch.setattr(results, "SWEEP_SECONDS", 60)
    with Pipeline(torch.neg, device=late) as pipe:
        futures = [pipe.submit(torch.tensor(number)) for number in range(4)]
        futures[-1].result()  # Frames end in order.
        assert set(LOOKS[look](futures)) == set(futures)
        assert [future.result(0) for future in futures] == [0, -1, -2, -3]


@pytest.fixture
def pending(monkeypatch):
    """Its worker sleeps until it is woken."""
    monkeypatch.setattr(results, "SWEEP_SECONDS", 60)
    yield (pending := PendingFutures())
    pending.close(wait=True)


def add_future(pending, synchronize=lambda: None, query=lambda: True):
    future = FrameFuture(pending.watch)
    future.computed = types.SimpleNamespace(synchronize=synchronize, query=query)
    pending.add(future)
    return future


def test_the_first_look_stops_at_a_frame_that_has_not_ended(pending):
    ended = threading.Event()
    futures = [add_future(pending, lambda: ended.wait(9), ended.is_set), add_future(pending)]
    assert [future.running() for future in futures] == [True, True]
    ended.set()
    assert not concurrent.futures.wait(futures, 9).not_done


@pytest.mark.parametrize("call", ["result", "done"])
def test_a_signal_s_handler_may_look_during_another_call(pending, call):
    seen = []
    future = add_future(pending, synchronize=lambda: seen.append(future.done()))
    thread = threading.Thread(target=getattr(future, call), daemon=True)
    thread.start()
    thread.join(9)
    assert seen == [False]
    assert future.done()


def test_the_first_look_runs_no_callback_of_another_thread(pending):
    ran_in = []

    def fetch_slowly():
        other.start()
        time.sleep(0.05)

    future = add_future(pending, fetch_slowly)
    other = threading.Thread(
        target=future.add_done_callback, args=[lambda _: ran_in.append(threading.current_thread())]
    )
    assert future.done()
    other.join()
    assert ran_in == [other]


def test_a_future_that_nobody_watches_is_finished_too(late):
    with Pipeline(torch.neg, device=late) as pipe:
        assert becomes_finished(pipe.submit(torch.ones(1)))


def test_a_future_whose_caller_gave_up_keeps_its_turn(pending):
    events = [threading.Event(), threading.Event()]
    futures = [add_future(pending, event.wait, event.is_set) for event in events]
    threading.Timer(0.01, pending.watch).start()
    try:
        with pytest.raises(concurrent.futures.TimeoutError):
            futures[0].result(0.03)
        events[0].set()
        assert becomes_finished(futures[0])
        assert not futures[1].finished
        with pytest.raises(concurrent.futures.TimeoutError):
            futures[1].result(0.005)
        futures[1].value = 7
        threading.Timer(0.01, events[1].set).start()
        assert futures[1].result(9) == 7
    finally:
        for event in events:
            event.set()


def test_the_finalizer_of_a_result_may_close_the_pipeline(late):
    pipe = Pipeline(torch.neg, device=late)
    freed = weakref.finalize(pipe.submit(torch.ones(1)).result(), pipe.close)
    with contextlib.suppress(RuntimeError):  # It may be closed already.
        assert pipe.submit(torch.ones(1)).result(9) == -1
    pipe.close()
    assert not freed.alive


@pytest.mark.slow
def test_python_exits_after_the_last_callback_of_an_open_pipeline():
    code = """
import threading, types
from torchframes.streaming import futures
futures.IDLE_SECONDS = 3600
pending, event = futures.PendingFutures(), threading.Event()
future = futures.FrameFuture(pending.watch)
future.computed = types.SimpleNamespace(synchronize=event.wait, query=event.is_set)
pending.add(future)
future.add_done_callback(lambda _: print("called"))
threading.Timer(0.3, event.set).start()
"""
    assert run_python(code).strip() == "called"


def in_the_worker(pipe, callback):
    """Submit a frame, and return when the worker has begun to run `callback` for it."""
    added, begun = threading.Event(), threading.Event()
    with pytest.MonkeyPatch.context() as patch:  # or the worker could finish the future too soon
        patch.setattr(results.FrameFuture, "is_computed", lambda _: added.is_set())
        pipe.submit(torch.ones(1)).add_done_callback(lambda _: (begun.set(), callback()))
        added.set()
        assert begun.wait(9)


def test_a_timeout_does_not_wait_for_the_callback_of_another_frame(late):
    if not open_transfer(late).stages:
        pytest.skip("the CPU has no worker")
    leave, left = threading.Event(), threading.Event()
    with Pipeline(lambda x: linger(x, 0.03), device=late) as pipe:
        in_the_worker(pipe, lambda: (leave.wait(9), left.set()))
        assert pipe.submit(torch.ones(1)).result(timeout=60) == 1
        assert not left.is_set()
        leave.set()


def test_the_worker_outlives_a_callback_that_exits(late, caplog):
    if not open_transfer(late).stages:
        pytest.skip("the CPU has no worker")
    with Pipeline(linger, device=late) as pipe:
        in_the_worker(pipe, sys.exit)
        assert concurrent.futures.wait([pipe.submit(torch.ones(1))], 9).done
    assert "SystemExit" in caplog.text


@pytest.mark.cuda
@pytest.mark.parametrize(("look", "size"), [(False, 1), (True, 1), (False, 2**20)])
def test_pending_frames_do_not_spoil_the_caller_s_capture(look, size, monkeypatch):
    monkeypatch.setattr(results, "SWEEP_SECONDS", 60)
    begun, is_computed = threading.Event(), FrameFuture.is_computed
    monkeypatch.setattr(FrameFuture, "is_computed", lambda f: begun.is_set() and is_computed(f))
    count, graph = torch.zeros(1, device="cuda").add_(1), torch.cuda.CUDAGraph()
    while pool.free_one():  # so that the worker pins a buffer for a large result
        pass
    with Pipeline(lambda x: -x.expand(size), device="cuda") as pipe:
        future = pipe.submit(torch.ones(1))
        with torch.cuda.graph(graph):
            count.add_(1)
            begun.set()
            future.done() if look else pipe._pending._wake_worker()
            assert becomes_finished(future)
    graph.replay()
    assert (count.item(), future.result().sum().item()) == (2, -size)


@pytest.mark.parametrize("has_bindings", [False, True])
def test_the_worker_runs_where_its_capture_mode_cannot_be_set(pending, has_bindings, monkeypatch):
    failing = unittest.mock.Mock(**{"cuThreadExchangeStreamCaptureMode.return_value": (719, None)})
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(driver, "is_installed", lambda _: has_bindings)
    monkeypatch.setattr(driver, "_bindings", (lambda: failing) if has_bindings else None)
    pending.watch()
    assert becomes_finished(add_future(pending))


@pytest.mark.cuda
def test_kept_futures_hold_no_events():
    with Pipeline(torch.neg, device="cuda") as pipe:
        kept = [pipe.submit(torch.ones(1)) for _ in range(1000)]
    assert [future.result().item() for future in kept] == [-1] * 1000
    assert sum(type(thing) is driver.CudaEvent for thing in gc.get_objects()) < 1000


def test_futures_follow_concurrent_futures(late):
    pipe, called = Pipeline(lambda x: linger(x).max(), device=late), threading.Event()
    futures = [pipe.submit(frame) for frame in tagged(6)]
    futures[-1].add_done_callback(lambda _: called.set())
    assert not futures[-1].cancel()
    assert len(list(concurrent.futures.as_completed(futures, timeout=9))) == 6
    assert called.wait(9)
    assert [future.result(timeout=0).item() for future in futures] == list(range(6))


def test_a_callback_may_wait_for_a_later_frame(late):
    with Pipeline(lambda x: -linger(x), device=late) as pipe:
        last, start = concurrent.futures.Future(), time.monotonic()
        again = lambda f: last.set_result(pipe.submit(f.result()).result(20))  # noqa: E731
        pipe.submit(torch.ones(2)).add_done_callback(again)
        assert last.result(30).tolist() == [1, 1]
        assert time.monotonic() - start < 10


def test_a_callback_may_submit(late):
    pipe, last = Pipeline(torch.neg, device=late, depth=1), concurrent.futures.Future()
    again = lambda f: pipe.submit(f.result()).add_done_callback(last.set_result)  # noqa: E731
    pipe.submit(torch.ones(2)).add_done_callback(again)
    assert last.result(9).result().tolist() == [1, 1]


def test_submit_runs_no_callback(late):
    pipe, lock, called = Pipeline(linger, device=late, depth=1), threading.Lock(), []

    def callback(future):
        assert lock.acquire(timeout=5)
        lock.release()
        called.append(future.result(0).item())

    for number in range(20):
        with lock:
            future = pipe.submit(torch.tensor(number))
        future.add_done_callback(callback)
    pipe.close()
    assert sorted(called) == list(range(20))


def test_the_worker_takes_over_from_an_interrupted_caller():
    pending, caller = PendingFutures(), threading.get_ident()
    future = FrameFuture(pending.watch)

    def synchronize():
        if threading.get_ident() == caller:
            pending.watch()
            pending.add(future)
            time.sleep(0.02)  # in which the worker waits for this caller
            raise KeyboardInterrupt

    future.computed = types.SimpleNamespace(synchronize=synchronize, query=lambda: True)
    future.value = 7
    with pytest.raises(KeyboardInterrupt):
        future.result()
    assert concurrent.futures.wait([future], 5).done
    assert future.result() == 7
    pending.close(wait=True)
