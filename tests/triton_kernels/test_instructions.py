"""What bounds the kernels on a GeForce card, by the count of their machine instructions.

The `check_` functions run in a process of their own, where kernels are not interpreted.
"""

import pytest
import torch
from processes import run_python
from torch import bfloat16, float16, float32, int16, int32, int64, uint8, uint16

pytest.importorskip("triton")

import instructions
import launches
from instructions import MOST_FLOAT64, MOST_INSTRUCTIONS, Count
from test_alignment_launches import matching

DTYPES = uint8, uint16, float16, bfloat16, float32


def run(call):
    run_python(f"from test_instructions import *; {call}")


def frames_of(dtype, count=16):
    return torch.empty(count, 1080, 1920, dtype=dtype)


def compiled(name, *arguments, arch=86, **options):
    (found,) = launches.of_op(name, *arguments, arch=arch, **options)
    launches.compile_and_check(str(arch), *found)
    return launches.compile_for(arch, *found)


def usual_path(kernel):
    code = instructions.without_fallbacks(instructions.disassemble(kernel))
    return instructions.split_loops(code)


def test_the_counter_on_a_short_listing():
    lines = [
        "LDG.E.U16 R0, [R2.64]",
        "LDG.E.128 R4, [R2.64]",
        "@P0 I2F.F64.U32 R6, R0",
        "FADD R1, R1, R0",
        "@!P1 BRA 0x30",
        "@P2 BRA 0x10",
        "@P0 BRA 0xb0",
        "DADD R6, R6, R6",
        "F2F.F32.F64 R1, R6",
        "@P1 BRA 0x70",
        "CALL.REL.NOINC 0xd0",
        "STG.E [R2.64], R1",
        "EXIT",
        "DFMA R6, R6, R6, R6",
        "RET.REL.NODEC R2 0x0",
        "BRA 0xf0",
        "NOP",
    ]
    code = instructions.parse("\n".join(f"/*{16 * i:04x}*/ {x} ;" for i, x in enumerate(lines)))
    outer, inner, fallback = Count(3, 1, 16, 0), Count(2, 0, 0, 0), Count(3, 2, 0, 0)
    assert instructions.split_loops(code) == (Count(5, 0, 2, 4), [outer, inner, fallback])
    usual = instructions.split_loops(instructions.without_fallbacks(code))
    assert usual == (Count(4, 0, 2, 4), [outer, inner])


def check_ranks(dtype, count):
    """A thread takes one pixel, and has no loop."""
    frames = frames_of(dtype, count)
    median = usual_path(compiled("frame_median", frames))
    quantile = usual_path(compiled("frame_quantile", frames, 0.3))
    assert median.loops == quantile.loops == []
    assert median.outside.float64 == 0
    assert median.outside.per_byte().is_bound_by_memory
    # Sorting all of a longer series of bytes takes more instructions than memory would hide.
    most = 24 if dtype is uint8 and count > 16 else MOST_INSTRUCTIONS
    assert quantile.outside.per_byte().instructions <= most
    assert quantile.outside.per_byte().float64 <= MOST_FLOAT64


def check_clipping(dtype, count, deviation):
    """Each round searches the sorted values, so instructions bound it. Float64 must not."""
    outside, rounds = usual_path(
        compiled("clipped_mean", frames_of(dtype, count), 3, 5, None, deviation)
    )
    assert (outside.loaded, outside.stored) == (count * dtype.itemsize, 4)
    assert outside.per_byte().float64 <= MOST_FLOAT64 / 2
    assert rounds
    assert not any(loop.float64 for loop in rounds)


def check_a_few():
    check_ranks(uint8, 16)
    check_clipping(float16, 8, None)


def test_a_few_kernels():
    run("check_a_few()")


@pytest.mark.slow
@pytest.mark.parametrize("count", [16, 40, 64])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_medians_and_quantiles_are_bound_by_memory(dtype, count):
    run(f"check_ranks({dtype}, {count})")


@pytest.mark.slow
@pytest.mark.parametrize(("count", "deviation"), [(16, None), (16, "std"), (64, None)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rounds_of_clipping_have_no_float64(dtype, count, deviation):
    run(f"check_clipping({dtype}, {count}, {deviation!r})")


def check_long_clipping(deviation):
    """Float64 is left for each pixel's bounds, but not for its values."""
    kernel = compiled("clipped_mean", frames_of(uint16, 128), deviation=deviation)
    loops = instructions.split_loops(instructions.disassemble(kernel)).loops
    assert sum(loop.float64 for loop in loops) <= sum(loop.instructions for loop in loops) / 64


@pytest.mark.slow
@pytest.mark.parametrize("deviation", [None, "std"])
def test_float64_does_not_bound_the_clipping_of_long_integer_stacks(deviation):
    run(f"check_long_clipping({deviation!r})")


def check_shifts(dtype):
    """Neighbours' loads overlap, so a result counts for one pixel of the frame."""
    frames, shifts = frames_of(dtype), torch.zeros(16, 2, dtype=torch.float64)
    for filter in "bilinear", "bicubic", "lanczos":
        (found,) = launches.of_op("shift_frames", frames, shifts, filter, arch=86)
        outside, (*_in_sines, inside, _at_borders) = instructions.profile(*found)
        pixels = frames.numel() / instructions.threads(found[0])
        total = outside + inside * (4 * pixels / inside.stored)
        assert total.per_byte(pixels * (dtype.itemsize + 4)).is_bound_by_memory, filter


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_shifts_are_bound_by_memory(dtype):
    run(f"check_shifts({dtype})")


def check_matching_and_unpacking():
    # A thread reads and writes eight floats, or moves two sets of four complex values.
    for found in matching(float32, 86):
        count = usual_path(launches.compile_for(86, *found)).whole
        assert count.per_byte(64).is_bound_by_memory, found[0].function.__name__
    for packing, size in ("mipi10", 20 + 32), ("mipi12", 24 + 32):
        kernel = compiled("unpack", torch.empty(1080, 2400, dtype=uint8), packing)
        assert usual_path(kernel).whole.per_byte(size).is_bound_by_memory


@pytest.mark.slow
def test_matching_and_unpacking_are_bound_by_memory():
    run("check_matching_and_unpacking()")


def check_preprocessing(dtype):
    frames = torch.empty(16, 1080, 1920, 3, dtype=dtype).movedim(3, 1)
    (found,) = launches.of_op("preprocess", frames, 224, arch=86)
    profile = instructions.profile(*found)
    assert profile.whole.float64 <= profile.whole.instructions / 256
    if not dtype.is_floating_point:  # the loop of wide loads
        (wide,) = [loop for loop in profile.loops if loop.loaded == 128]
        assert wide.per_byte().is_bound_by_memory


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_float64_does_not_bound_preprocessing(dtype):
    run(f"check_preprocessing({dtype})")


def check_mode_filter(arch, radius):
    for dtype in uint8, int16, int32, int64:
        kernel = compiled("mode_filter", frames_of(dtype, 1), radius, arch=arch)
        assert instructions.count(instructions.disassemble(kernel)).float64 == 0
        # With the largest tiles of bytes and of int64, ptxas leaves a few values on the stack.
        most = 32 if arch > 75 and radius > 16 and dtype in (uint8, int64) else 0
        assert instructions.spilled_bytes(kernel) <= most, dtype


@pytest.mark.slow
@pytest.mark.parametrize("radius", [3, 8, 16, 32])
@pytest.mark.parametrize("arch", [75, 86, 89, launches.THOR, 120], ids=str)
def test_the_mode_filter_keeps_its_labels_in_registers(arch, radius):
    run(f"check_mode_filter({arch}, {radius})")


def check_dot_products_on_sm_75():
    found = launches.of_op("tile_stats", frames_of(uint8), 8, arch=75)[0]
    code = instructions.disassemble(launches.compile_for(75, *found))
    assert any(each.name.startswith("IDP.4A") for each in code)


@pytest.mark.slow
def test_sm_75_sums_bytes_with_dp4a():
    run("check_dot_products_on_sm_75()")
