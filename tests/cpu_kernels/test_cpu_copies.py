"""The copy that stages a patch, on blocks that end where readable memory does."""

import sys

import pytest
from test_cpu_threads import run_python


@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
@pytest.mark.slow
def test_a_copy_touches_its_block_and_no_more():
    code = """
        import itertools
        from torchframes.cpu_kernels.common.copies import StridedRect, copier
        from torchframes.cpu_kernels.common.pointers import call

        import numba

        @numba.njit
        def copy(address, target, source, height, width):
            call(address, target, source, height, width)

        memory = bytes_before_a_locked_page(64)
        memory[:] = numpy.random.default_rng(0).integers(0, 256, len(memory))

        widths = 1, 4, 5, 16, 17, 32, 33, 34, 65, 128, 129, 131, 700
        for itemsize, step, height, width in itertools.product(
            (1, 2, 4, 8), range(6), (1, 2, 3, 4, 5, 9), widths
        ):
            values = memory.view(f"u{itemsize}")
            for pitch in 0, 1, width * step, width * step + 3:
                span = (height - 1) * pitch + (width - 1) * step + 1
                strides = pitch * itemsize, step * itemsize
                block = numpy.lib.stride_tricks.as_strided(values[-span:], (height, width), strides)
                expected = numpy.pad(block, 2).copy()
                out = numpy.zeros_like(expected)
                target = StridedRect(out[2:, 2:].ctypes.data, width + 4, 1)
                source = StridedRect(block.ctypes.data, pitch, step)
                copy(copier(itemsize), target, source, height, width)
                assert (out == expected).all(), (itemsize, step, height, width, pitch)
    """
    run_python(code)
