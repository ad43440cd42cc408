"""The CPU kernels of regions, boxes and unpacking read whole vectors, but never past a tensor."""

import sys

import pytest
from test_cpu_threads import run_python


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_nothing_is_read_past_the_last_element():
    run_python("""
        import torchframes

        memory = torch.from_numpy(bytes_before_a_locked_page(8))
        for width in 15, 30, 45, 60, 120, 255:
            for step in 0, 1, 2, 3, 4, 7:
                for pitch in width * step, 2000:
                    start = len(memory) - 1 - (6000 + 2 * pitch + (width - 1) * step)
                    frames = memory.as_strided((2, 3, width), (6000, pitch, step), start)
                    assert torchframes.region_stats(frames, frames, 1).count.sum() == 6 * width
                    torchframes.region_means(frames, frames, 1)
                    torchframes.box_stats(frames, [(0, 0, 999, 9), (width - 1, 2, width, 3)])
                    torchframes.unpack(frames, "mipi10")
                    torchframes.unpack(frames, "mono12p")
    """)
