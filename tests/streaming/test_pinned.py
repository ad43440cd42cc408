"""Pinned tensors, their device views, the limit and the pool."""

import gc
import mmap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import late_devices
import numpy as np
import oracle
import pytest
import torch
from processes import run_python

import torchframes
from torchframes import device_view, pin, pinned_bytes, pinned_empty, set_pinned_limit
from torchframes.core import host_memory
from torchframes.streaming.memory.ledger import ledger
from torchframes.streaming.memory.pool import pool

PAGE = mmap.PAGESIZE
GPU = torch.cuda.is_available()


@pytest.fixture(autouse=True)
def nothing_pinned(device):
    """Each test runs as a CPU test and as a CUDA test, and uses a GPU wherever there is one."""

    def left_pinned():
        wait()
        set_pinned_limit(0)
        set_pinned_limit(None)
        return pinned_bytes()

    def release():
        if left_pinned():
            gc.collect()  # slow on a large heap, so only when something is left
        assert left_pinned() == 0

    release()
    yield
    release()


def wait():
    if GPU:
        torch.cuda.synchronize()


def test_real_bytes_are_counted_until_the_last_view_goes():
    frames = pinned_empty((5, 1000, 1001), torch.uint16)
    assert (frames.is_contiguous(), frames.is_pinned()) == (True, GPU)
    assert 0 <= pinned_bytes() - frames.nbytes < PAGE
    view = device_view(frames.fill_(40000)[2:, 1:])
    del frames
    assert pinned_bytes() > 10**7
    assert (view.is_cuda, torchframes.tile_means(view, 1).unique().item()) == (GPU, 40000)
    del view
    wait()
    assert pinned_bytes() == 0


@pytest.mark.parametrize("shape", [(), 5, (0, 3), (2, 3, 5)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex128], ids=str)
def test_any_shape_and_dtype(shape, dtype):
    expected = torch.ones(shape, dtype=dtype)
    tensor = pinned_empty(shape, dtype, row_alignment=8).fill_(1)
    assert torch.equal(device_view(tensor).cpu(), expected)


def test_pitched_rows():
    frames = pinned_empty((3, 120, 241), torch.int16, row_alignment=128)
    assert frames.stride() == (120 * 256, 256, 1)
    assert frames.data_ptr() % 128 == 0


def test_a_kernel_reads_and_writes_pinned_memory_in_place():
    frame, means = pinned_empty((120, 240), torch.uint8), pinned_empty((8, 8), torch.float32)
    views = device_view(frame), device_view(means)
    for seed in range(3):
        frame.copy_(oracle.random_frames(frame.shape, seed=seed))
        torchframes.tile_means(views[0], 8, out=views[1])
        wait()
        oracle.assert_means(means, oracle.tile_stats(frame, 8)[0], frame)


def test_pin_locks_an_array_where_it_lies():
    array = np.arange(300_000, dtype="u2").reshape(3, 100, 1000)[:, 1:, ::2]
    tensor = pin(array)
    assert (tensor.data_ptr(), tensor.is_pinned()) == (array.ctypes.data, GPU)
    counted, again = pinned_bytes(), pin(array[1:])
    assert 0 < counted == pinned_bytes() < array.base.nbytes + 2 * PAGE
    del tensor
    np.testing.assert_array_equal(device_view(again).cpu(), array[1:])
    np.testing.assert_array_equal(device_view(array).cpu(), array)
    del again
    with pytest.raises(ValueError, match="pageable"):
        device_view(array)
    assert pin(array.base).is_pinned() == GPU


def test_pinning_the_start_of_a_tensor_does_not_pin_the_rest():
    rows = torch.zeros(2, 2**20, dtype=torch.uint8)
    held = [pin(rows[0])]
    with pytest.raises(ValueError, match="pageable"):
        device_view(rows[1])
    held.append(pin(rows[1]))
    assert pinned_bytes() >= rows.nbytes


def test_pin_waits_for_another_thread_that_is_unpinning(monkeypatch):
    array, unlock, begun = np.ones(PAGE), ledger.unlock, threading.Event()
    pin(array[:9])
    monkeypatch.setattr(ledger, "unlock", lambda r: begun.set() or time.sleep(0.1) or unlock(r))
    threading.Thread(target=ledger.collect, args=[True]).start()
    assert begun.wait(9)
    assert pin(array).data_ptr() == array.ctypes.data


def test_neighbours_in_one_page_pin_separately():
    array = np.arange(64, dtype="i4")
    first, second = pin(array[:32]), pin(array[32:])
    assert [device_view(half).sum().item() for half in (first, second)] == [496, 1520]
    with pytest.raises(ValueError, match="pinned already"):
        pin(array)
    with pytest.raises(ValueError, match="pageable"):
        device_view(array)
    assert torch.equal(torchframes.map_chunks(lambda x: x, array), torch.arange(64).int())


@pytest.mark.parametrize("kind", ["ours", "array", "torch's"])
def test_memory_is_not_reused_while_the_gpu_reads_it(kind):
    if not GPU:
        pytest.skip("needs a CUDA GPU")
    make = {
        "ours": lambda: pinned_empty(2**20, torch.int32),
        "array": lambda: pin(np.empty(2**20, "i4")),
        "torch's": lambda: torch.empty(2**20, dtype=torch.int32, pin_memory=True),
    }[kind]
    view, side = device_view(make().fill_(7)), torch.cuda.Stream()
    view.clone()
    wait()
    with torch.cuda.stream(side):
        copy = late_devices.linger(view, 0.5).clone()
    del view
    assert pinned_bytes() >= (0 if kind == "torch's" else 2**22)
    assert not side.query()
    make().fill_(-1)
    side.synchronize()
    assert copy.unique().item() == 7


def test_the_limit():
    set_pinned_limit(10 * PAGE)
    held = pinned_empty(6 * PAGE, torch.uint8)
    for refused in lambda: pinned_empty(5 * PAGE, torch.uint8), lambda: pin(np.ones(PAGE)):
        with pytest.raises(MemoryError, match=f"limit of {10 * PAGE:,}.*set_pinned_limit"):
            refused()
    with pytest.raises(MemoryError):
        pinned_empty((2**40, 2**10), torch.uint8)
    assert pinned_bytes() == 6 * PAGE
    del held
    assert pinned_empty(10 * PAGE, torch.uint8).numel() == pinned_bytes()


def test_idle_staging_buffers_make_way():
    set_pinned_limit(16 * PAGE)
    pool.release(pool.lease(4 * PAGE), None)
    assert pinned_bytes() == 4 * PAGE
    assert pinned_empty(16 * PAGE, torch.uint8).numel() == pinned_bytes()


def test_at_the_limit_leases_shrink_and_never_wait_for_each_other():
    set_pinned_limit(18 * PAGE)
    buffers = [pool.lease(100 * PAGE) for _ in range(6)]
    assert [buffer.size // PAGE for buffer in buffers] == [4, 4, 4, 4, 2, 100]
    assert (buffers[-1].region, pinned_bytes()) == (None, 18 * PAGE)
    set_pinned_limit(5 * PAGE)
    for buffer in buffers:
        pool.release(buffer, None)
    assert 0 < pinned_bytes() <= 5 * PAGE


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000", "memory.max": "7000"}, 5000),
        ("0::/not/mounted", {"memory.max": "7000\n"}, 7000),
        ("3:cpu:/x\n2:memory:/x", {"memory/x/memory.limit_in_bytes": "6000"}, 6000),
        ("0::/", {"memory.max": "max"}, None),
    ],
)
def test_the_default_limit_respects_a_container(groups, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "ROOT", tmp_path)
    installed = host_memory.usable_bytes()
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    set_pinned_limit(None)
    with pytest.raises(MemoryError, match=f"limit of {(expected or installed) // 4:,},"):
        pinned_empty(2**50, torch.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: device_view(torch.ones(3)), ValueError, "pageable.*pinned_empty"),
        (lambda: device_view(torch.ones(3, device="meta")), ValueError, "takes host memory"),
        (lambda: pin(np.ones(9)[::-1]), ValueError, "flipped"),
        (lambda: pin([1, 2]), TypeError, "list"),
        (lambda: pinned_empty((2, -1), torch.uint8), ValueError, "0 or more, got -1"),
        (lambda: pinned_empty(2.5, torch.uint8), TypeError, "must be an integer"),
        (lambda: pinned_empty(2, "uint8"), TypeError, "torch dtype"),
        (lambda: pinned_empty(2, torch.uint8, row_alignment=48), ValueError, "power of two"),
        (lambda: set_pinned_limit(-1), ValueError, "0 or more"),
        (lambda: set_pinned_limit("1G"), TypeError, "must be an integer"),
    ],
)
def test_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


class Streamed(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, i):
        frames = device_view(pinned_empty((4, 8, 8), torch.uint8).fill_(i))
        mean = torchframes.chunked_tile_means(frames, 1).mean()
        total = torchframes.Pipeline(torch.sum).submit(frames).result()
        return mean + total, torch.cuda.is_initialized()


def test_nothing_starts_cuda_in_a_forked_worker():
    code = """
import torch, torchframes
from test_pinned import Streamed
held = torchframes.pinned_empty(8, torch.uint8), Streamed()[0]
torchframes.chunked_tile_means(torch.ones(4, 8, 8), 1)  # which leaves events in the pool
loader = torch.utils.data.DataLoader(Streamed(), num_workers=2, multiprocessing_context="fork")
print([(value.item(), used_cuda.item()) for value, used_cuda in loader])
"""
    assert run_python(code).strip() == "[(0.0, False), (257.0, False)]"


@pytest.mark.slow
def test_a_forked_child_frees_none_of_its_parents_events():
    code = """
import os, torch
from torchframes.streaming.memory.ledger import PinnedRegion, ledger
from torchframes.streaming.memory.pool import pool

class Event:
    def __del__(self, parent=os.getpid(), os=os):
        if os.getpid() != parent:  # where a CUDA event aborts the process
            os._exit(9)

pool.release(pool.lease(4096), Event())
ledger._retired.append(PinnedRegion(None, range(0), 0))
ledger._retired[0].fence = [Event()]
if os.fork():
    print(os.waitstatus_to_exitcode(os.wait()[1]))
else:
    assert ledger.used == 0 and pool.lease(4096).free_after is None
"""
    assert run_python(code) == "0\n"


@pytest.mark.cuda
def test_an_old_driver_keeps_memory_that_a_side_stream_still_reads(monkeypatch):
    driver, side = torchframes.streaming.memory.driver, torch.cuda.Stream()
    monkeypatch.setattr(driver, "_has_context_events", lambda: False)
    with torch.cuda.stream(side):
        late_devices.linger(torch.empty(1, device="cuda"), 0.3)
    for event in driver.fence():
        event.synchronize()
    assert side.query()


@pytest.mark.cuda
def test_an_event_can_be_queried_by_a_thread_that_has_not_used_cuda():
    late_devices.linger(torch.empty(1, device="cuda"), 0.2)
    event = torchframes.streaming.memory.driver.record_event(torch.cuda.current_stream())
    with ThreadPoolExecutor(1) as thread:
        assert not thread.submit(event.query).result()
        event.synchronize()
        assert thread.submit(event.query).result()
