"""Stands in for the PTX of `counters.py`, so that the interpreter can run the kernel around it."""

import numpy as np


def emulate(monkeypatch):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    from torchframes.triton_kernels.tiles import counters, histograms

    memory = np.empty(counters.SIZE, np.int32)
    start = 1024

    def words(address):
        offsets = address.handle.data - start
        assert (offsets >= 0).all()
        assert (offsets % 4 == 0).all()
        return offsets // 4

    def reserve():
        memory[:] = 0x5555
        return tl.full((), start, tl.int32)

    def clear_four(address):
        memory[words(address)[:, None] + np.arange(4)] = 0

    def increment(address):
        np.add.at(memory, words(address), 1)

    def add(address, number):
        np.add.at(memory, words(address), number.handle.data)

    def read(address):
        return tl.tensor(TensorHandle(memory[words(address)], tl.int32), address.type)

    for function in reserve, clear_four, increment, add, read:
        monkeypatch.setattr(counters, function.__name__, function)
    monkeypatch.setattr(histograms, "has_shared_counters", lambda arch: True)
