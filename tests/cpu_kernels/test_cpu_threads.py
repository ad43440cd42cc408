"""The CPU kernels under threads, forks and an unusable disk cache."""

import os
import shutil
import subprocess
import sys
import textwrap
import threading
import weakref
from pathlib import Path

import pytest
import torch
from backends import from_tensors

from torchframes import cpu_kernels
from torchframes.core.layout import Tiling
from torchframes.cpu_kernels.common import threads as common_threads
from torchframes.cpu_kernels.common.threads import MIN_SHARE, run_shared

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def slow(*values, **options):
    """A parameter that runs only with `--all`."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


PRELUDE = """
import ctypes, mmap, os, signal, sys, threading, traceback
import numpy, torch
from torchframes import cpu_kernels
from torchframes.core.layout import TensorSpec, Tiling

def from_tensors(plan):
    of = TensorSpec.of
    return lambda frames, _, tiles, outs, n: plan(of(frames), None, tiles, [*map(of, outs)], n)

def mean_of_frame(value):
    height = 2 * cpu_kernels.load("common.threads").MIN_SHARE // 1024  # enough for two threads
    frame, out = torch.from_numpy(numpy.full((height, 1024), value, "u1")), torch.empty(1, 1)
    tilings = Tiling(1, height), Tiling(1, 1024)
    plan = from_tensors(cpu_kernels.load("tiles").plan_tile_stats)
    plan(frame, None, tilings, [out], 0)(frame, None, [out])
    return out.item()

def bytes_before_a_locked_page(pages):
    size = pages * mmap.PAGESIZE
    memory = numpy.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), "u1")
    end = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(end, mmap.PAGESIZE, 0) == 0
    return memory[:size]

def holds_in_child(condition):
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    signal.alarm(120)  # ends a child that hangs
    try:
        os._exit(0 if condition() else 1)
    except BaseException:
        traceback.print_exc()
        os._exit(1)

torch.set_num_threads(2)
"""


def run_python(code, cwd=None, **environment):
    """Run `code` in a new process, which must end cleanly. Returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(code)],
        cwd=cwd or Path(cpu_kernels.__file__).parents[2],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("shape", "grid"),
    [((2100, 2100), (1, 1)), ((5, 900, 1000), (7, 9)), ((1, 4_400_000), (1, 2))],
    ids=["one tile", "batch", "one row"],
)
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float64)], ids=str)
def test_every_thread_count_gives_the_same_bits(shape, grid, dtype, set_threads, monkeypatch):
    monkeypatch.setattr("torchframes.cpu_kernels.common.threads.MIN_SHARE", 2**18)
    frames = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
    tilings = Tiling(grid[0], shape[-2]), Tiling(grid[1], shape[-1])
    dtypes = [dtype] * 4 + [torch.int64]
    results = []
    for threads in (1, 2, 3, 7):
        set_threads(threads)
        outs = [torch.full((*shape[:-2], *grid), threads, dtype=dtype) for dtype in dtypes]
        from_tensors(cpu_kernels.load("tiles").plan_tile_stats)(frames, None, tilings, outs, 0)(
            frames, None, outs
        )
        results.append([out.numpy().tobytes() for out in outs])
    assert outs[4].sum() == frames.numel()
    assert all(result == results[0] for result in results)


def test_the_pool_follows_torch_thread_count(set_threads):
    for threads in (2, 5, 1, 3):
        set_threads(threads)
        everyone, shares = threading.Barrier(threads, timeout=60), []

        def task(start, stop, everyone=everyone, shares=shares):
            everyone.wait()
            shares.append(range(start, stop))

        run_shared(task, 11, 100 * MIN_SHARE)
        assert len(shares) == threads
        assert sorted(unit for share in shares for unit in share) == list(range(11))


def test_a_finished_job_keeps_no_tensor_while_the_helpers_are_busy(set_threads, monkeypatch):
    set_threads(2)
    monkeypatch.setattr(common_threads, "_pool", common_threads._HelperThreads())
    released, frames = threading.Event(), torch.zeros(2)
    common_threads._pool.offer(lambda *_: released.wait(60), 0, 1, 1)
    run_shared(lambda start, stop, frames=frames: frames[start:stop].add_(1), 2, 2 * MIN_SHARE)
    assert frames.tolist() == [1, 1]
    alive = weakref.ref(frames)
    del frames
    is_kept = alive() is not None
    released.set()
    assert not is_kept


def test_a_small_job_stays_on_the_calling_thread(set_threads):
    set_threads(4)
    calls = []
    run_shared(lambda *share: calls.append((threading.get_ident(), share)), 11, MIN_SHARE)
    assert calls == [(threading.get_ident(), (0, 11))]


def test_an_error_in_a_helper_reaches_the_caller(set_threads):
    set_threads(2)
    both = threading.Barrier(2, timeout=60)

    def task(start, stop):
        both.wait()
        if start:
            raise MemoryError

    with pytest.raises(MemoryError):
        run_shared(task, 2, 2 * MIN_SHARE)


@needs_fork
@pytest.mark.slow
def test_a_forked_child_gets_a_pool_of_its_own():
    run_python("""
        threads = cpu_kernels.load("common.threads")

        def two_threads_meet():
            both = threading.Barrier(2, timeout=60)
            threads.run_shared(lambda start, stop: both.wait(), 2, 2 * threads.MIN_SHARE)
            return True

        assert two_threads_meet() and mean_of_frame(3) == 3
        assert holds_in_child(lambda: two_threads_meet() and mean_of_frame(200) == 200)
    """)


@needs_fork
@pytest.mark.slow
def test_a_fork_during_the_first_import_or_compile_does_not_hang(tmp_path):
    code = """
        importing, compiling, forked = threading.Event(), threading.Event(), threading.Event()

        class Watch:
            def find_spec(self, name, *_):
                if name == "numba.core":
                    importing.set()

        def first_call():
            cpu_kernels.load("tiles")
            forked.wait()
            from numba.core import event

            class Listener(event.Listener):
                on_start = on_end = lambda *_: compiling.set()

            event.register("numba:compile", Listener())
            mean_of_frame(1)

        sys.meta_path.insert(0, Watch())
        threading.Thread(target=first_call, daemon=True).start()
        assert importing.wait(120) and holds_in_child(lambda: cpu_kernels.load("tiles"))
        forked.set()
        assert compiling.wait(120) and holds_in_child(lambda: mean_of_frame(7) == 7)
    """
    run_python(code, NUMBA_CACHE_DIR=tmp_path)


@pytest.mark.slow
def test_a_call_works_while_python_exits():
    code = """
        import atexit
        atexit.register(lambda: print(mean_of_frame(9)))
    """
    assert run_python(code).strip() == "9.0"


@pytest.fixture
def package_copy(tmp_path):
    """A copy of the package with no compiled code, in a folder that Python can import from."""
    source = Path(cpu_kernels.__file__).parents[1]
    shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


@pytest.mark.slow
def test_threads_start_cold_where_no_cache_can_be_written(package_copy):
    # A file in a folder's place stops even root from writing there.
    blocked = package_copy / "torchframes" / "cpu_kernels" / "tiles" / "__pycache__"
    blocked.touch()
    code = """
        from concurrent.futures import ThreadPoolExecutor
        assert cpu_kernels.__file__.startswith(os.getcwd())
        with ThreadPoolExecutor(16) as callers:
            assert list(callers.map(mean_of_frame, range(64))) == list(range(64))
    """
    run_python(code, package_copy, HOME=blocked, XDG_CACHE_HOME=blocked, NUMBA_CACHE_DIR=blocked)
    assert not list(package_copy.rglob("*.nbi"))


@pytest.mark.slow
def test_the_disk_cache_is_used_until_any_source_changes(package_copy):
    def run():
        cache = package_copy / "cache"
        code = "print(mean_of_frame(5))"
        return run_python(code, package_copy, NUMBA_CACHE_DIR=cache, NUMBA_DEBUG_CACHE=1)

    assert "data saved" in run()
    assert "data loaded" in run()
    helper = package_copy / "torchframes" / "cpu_kernels" / "tiles" / "moments.py"
    written = "convert(means, config.mean)"
    helper.write_text(helper.read_text().replace(written, written + " * -1"))
    assert run().split()[-1] == "-5.0"
