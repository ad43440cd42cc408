"""The most memory that a call takes, for tests that run it in a new interpreter."""

import re
from pathlib import Path

import torch


def _resident(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def most_resident():
    """Unlike `ru_maxrss`, it does not start at the parent's peak."""
    return _resident("VmHWM")


def print_peak(device, function, /, *arguments, **options):
    """In bytes of the device, beyond those in use before. Gives the function's result."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # which resets this process's peak
        before = _resident("VmRSS")
    result = function(*arguments, **options)
    print((torch.cuda.max_memory_allocated() if device == "cuda" else most_resident()) - before)
    return result
