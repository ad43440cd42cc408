"""Tells the GPUs on which float64 is worth avoiding."""

import triton


@triton.constexpr_function
def has_slow_float64(ARCH: int) -> bool:
    """Only data-centre GPUs run float64 at half the rate of float32. Others run it at 1/32 or 1/64.

    ARCH is 0 in the interpreter and on AMD's GPUs, which keep float64.
    """
    return ARCH not in (0, 80, 90, 100)
