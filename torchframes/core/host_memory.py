"""How much memory this process may use, and `madvise` hints about its pages."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .addresses import byte_range

ROOT = Path("/")
HUGE_PAGE = 2**21
ASSUMED_BYTES = 2**33
# Allocations of up to this many bytes are not checked, because the check would cost too much.
ALWAYS_FITS = 2**26


def _container_limits() -> Iterator[int]:
    """The memory limits of this process's cgroup and its ancestors, in cgroup v1 or v2."""
    listing = ROOT / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = ROOT / "sys/fs/cgroup" / ("memory" if controllers else "")
        own = Path(group.lstrip("/"))
        for folder in own, *own.parents:
            path = mount / folder / ("memory.limit_in_bytes" if controllers else "memory.max")
            try:
                yield int(path.read_text())
            except (OSError, ValueError):  # not mounted here, or "max"
                continue


def usable_bytes(assumed: int = ASSUMED_BYTES) -> int:
    """The host's memory or the container's limit, or `assumed` if the system does not tell."""
    has_count = "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ())
    installed = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE if has_count else assumed
    return min([installed, *_container_limits()])


def available_bytes() -> int:
    """What could be allocated without swapping. Linux counts the file cache that it would drop."""
    with contextlib.suppress(OSError):
        if found := re.search(r"MemAvailable: *(\d+)", (ROOT / "proc/meminfo").read_text()):
            return min(int(found[1]) * 1024, usable_bytes())
    return usable_bytes() // 2


def check_fits(what: str, nbytes: int, device: torch.device) -> None:
    """Raise MemoryError if `what` needs more memory than the device has in all.

    Call this before allocating. Linux may grant more memory than it has, and then kill the
    process when the pages are written.
    """
    if isinstance(nbytes, torch.SymInt) or nbytes <= ALWAYS_FITS:
        return
    if device.type == "cuda":
        place, total = f"the GPU {device}", torch.cuda.get_device_properties(device).total_memory
    else:
        place, total = "the host", usable_bytes(assumed=nbytes)
    if nbytes > total:
        raise MemoryError(
            f"{what} needs {nbytes:,} bytes ({nbytes / 2**30:,.1f} GiB), but {place} has "
            f"{total:,} ({total / 2**30:,.1f} GiB); use fewer or smaller frames"
        )


@functools.cache
def _madvise() -> Any:
    """The C library's `madvise`. Unlike Python's, it takes any address and releases the GIL."""
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def _advise(span: range, advice: int) -> None:
    start = span.start // mmap.PAGESIZE * mmap.PAGESIZE
    _madvise()(start, span.stop - start, advice)


def prefer_huge_pages(fresh: Tensor) -> Tensor:
    """Ask for huge pages in a new tensor: faulting in small ones takes longer than filling them."""
    if fresh.nbytes >= 2 * HUGE_PAGE and fresh.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        _advise(range(fresh.data_ptr(), fresh.data_ptr() + fresh.nbytes), mmap.MADV_HUGEPAGE)
    return fresh


def _advise_file(array: object, advice: int, most_spread: float) -> None:
    """Apply `advice` to a memmap, unless it spans over `most_spread` times its own bytes."""
    mapping: Any = getattr(array, "_mmap", None)
    # A copy-on-write map would lose its changes.
    if not isinstance(array, np.memmap) or mapping is None or array.mode == "c" or not array.size:
        return
    span = byte_range(array.ctypes.data, array.shape, array.strides, array.itemsize)
    # Holding a view keeps other threads from closing the mapping, after which its addresses could
    # belong to other memory.
    with contextlib.suppress(ValueError), memoryview(mapping) as held:
        first = np.frombuffer(held, np.uint8).ctypes.data
        is_inside = first <= span.start and span.stop <= first + len(held)
        if is_inside and len(span) <= most_spread * array.nbytes:
            _advise(span, advice)


def read_in_huge_pages(array: object) -> None:
    """Ask the system to cache a memmap's file in huge pages, which are faster to map."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        _advise_file(array, mmap.MADV_HUGEPAGE, most_spread=2)


def release_pages(array: object) -> None:
    """Drop a memmap's pages from this process's resident memory. They stay in the file cache."""
    if hasattr(mmap, "MADV_DONTNEED"):
        _advise_file(array, mmap.MADV_DONTNEED, math.inf)
