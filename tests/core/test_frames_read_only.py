"""Views of read-only memory are marked, so that nothing of ours writes to them."""

import gc
import mmap

import numpy as np
import pytest
import torch
from arrays import noise, read_only

from torchframes import as_frames, device_view, open_frames, pin
from torchframes.core.interop import check_writable, to_tensor


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "frames.npy", noise((3, 8, 6), "u2"))
    return tmp_path / "frames.npy"


def mapped_bytes(path):
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


READ_ONLY = {
    "bytes": lambda _: as_frames(bytes(96), shape=(4, 6), dtype=torch.float32),
    "luma": lambda _: as_frames(bytes(36), shape=(4, 6), pixel_format="nv12"),
    "memoryview": lambda _: as_frames(memoryview(bytearray(24)).toreadonly(), shape=(4, 6)),
    "array": lambda _: as_frames(read_only(noise((4, 6, 3))), layout="HWC"),
    "memmap": lambda path: as_frames(np.load(path, mmap_mode="r")),
    "mmap": lambda path: as_frames(mapped_bytes(path), shape=(2, 2)),
    "opened file": lambda path: to_tensor(open_frames(path)._lend()),
}
WRITABLE = {
    "bytearray": lambda _: as_frames(bytearray(24), shape=(4, 6)),
    "array": lambda _: as_frames(noise((4, 6))),
    "memmap": lambda path: as_frames(np.load(path, mmap_mode="r+")),
    "copy-on-write memmap": lambda path: as_frames(np.load(path, mmap_mode="c")),
    "clone": lambda path: as_frames(np.load(path, mmap_mode="r")).clone(),
    "flipped, so copied": lambda path: as_frames(np.load(path, mmap_mode="r")[::-1]),
    "big-endian, so copied": lambda _: as_frames(bytes(48), shape=(4, 6), dtype=">u2"),
}


@pytest.mark.parametrize("name", READ_ONLY)
def test_any_view_of_read_only_memory_is_refused(name, path):
    view = READ_ONLY[name](path)[0].view(torch.uint8).mT.detach()
    gc.collect()  # the mark must outlive the tensor that it was set on
    with pytest.raises(ValueError, match=r"total is written to.*read-only.*clone"):
        check_writable("total", view)


@pytest.mark.parametrize("name", WRITABLE)
def test_writable_memory_and_copies_pass(name, path):
    check_writable("total", WRITABLE[name](path))


@pytest.mark.parametrize("convert", [np.asarray, as_frames])
def test_pinning_keeps_the_mark(device, convert):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the CUDA case covers it")
    pinned = pin(convert(read_only(noise((64, 64)))))
    for view in pinned, pin(pinned[1:]), device_view(pinned), device_view(pinned[1:]):
        with pytest.raises(ValueError, match="read-only"):
            check_writable("total", view)
    writable = pin(convert(noise((64, 64))))
    check_writable("total", writable)
    check_writable("total", device_view(writable))
