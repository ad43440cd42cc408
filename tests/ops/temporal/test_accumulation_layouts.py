"""The accumulation ops on tensors that lie in every way."""

import pytest
import stack_oracle
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import random_frames
from sampling import NOT_NUMBA, TRITON
from stack_oracle import (
    check_accumulate,
    check_running_mean,
    check_stats,
    check_windows,
    random_shifts,
)

pytestmark = pytest.mark.each_value

T = 9
# The shape of the storage, and the view of it. What lies around a view is noise.
STACKS = {
    "dense": ((T, 8, 32), lambda x: x),
    "one pixel": ((T, 1, 1), lambda x: x),
    "one column": ((T, 21, 1), lambda x: x),
    "ragged storage": ((T, 7, 19), lambda x: x),
    "odd frames": ((16, 7, 19), lambda x: x[:T]),
    "pitched": ((T, 6, 48), lambda x: x[..., :32]),
    "odd crop": ((T, 8, 48), lambda x: x[:, 1:, 3:]),
    "several blocks": ((T, 48, 53), lambda x: x[..., 1:]),
    "by columns": ((T, 32, 16), lambda x: x.mT),
    "by odd columns": ((T, 21, 13), lambda x: x.mT),
    "RGB": ((T, 4, 16, 3), lambda x: x.permute(0, 3, 1, 2)),
    "RGB of RGBA": ((T, 5, 11, 4), lambda x: x[..., 1:].permute(0, 3, 1, 2)),
    "planar RGB": ((T, 3, 4, 16), lambda x: x),
    "UYVY luma": ((T, 5, 11, 2), lambda x: x[..., 1]),
    "seven channels": ((T, 5, 6, 7), lambda x: x.permute(0, 3, 1, 2)),
    "time last": ((5, 8, 32), lambda x: x.permute(2, 0, 1)[:19]),
    "Fortran order": ((7, 5, 19), lambda x: x.permute(2, 1, 0)),
    "repeated frame": ((1, 8, 16), lambda x: x.expand(T, 8, 16)),
    "repeated row": ((T, 1, 16), lambda x: x.expand(T, 5, 16)),
    "every other frame": ((2 * T, 4, 16), lambda x: x[::2]),
    "three batch dimensions": ((T, 3, 3, 3, 4, 8), lambda x: x[:, :2, :2, :2, :3, :7]),
}
MAIN_STACKS = ["dense", "ragged storage", "odd crop", "by columns", "RGB", "time last"]


def permuted(shape, dtype, order, padding=0, seed=1):
    """Noise whose dimensions lie in memory in `order`, each cropped by `padding`."""
    stored = random_frames([shape[dim] + padding for dim in order], dtype, seed)
    cropped = stored[(slice(padding, None),) * len(order)]
    return cropped.permute([list(order).index(dim) for dim in range(len(order))])


def stack(name, dtype, seed=0):
    shape, view = STACKS[name]
    return view(random_frames(shape, dtype, seed))


def totals(frames, dtype):
    """Contiguous, as the frames lie, and with everything the other way round."""
    shape, dims = frames.shape[1:], range(frames.dim() - 1)
    alike = torch.empty_like(frames[0], dtype=dtype).copy_(random_frames(shape, dtype))
    found = permuted(shape, dtype, dims), alike, permuted(shape, dtype, dims[::-1])
    return {total.stride(): total for total in found}.values()


@pytest.mark.each_value(backend=TRITON)
@pytest.mark.each_value(backend=["cpu"], dtype=[torch.uint8])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16], ids=str)
@pytest.mark.parametrize("name", STACKS)
def test_odd_sums(backend, name, dtype):
    frames = stack(name, dtype)
    for total in totals(frames, torch.int32):
        check_accumulate(backend, total, frames if dtype == torch.uint8 else frames[1])


@pytest.mark.each_value(backend=TRITON, name=MAIN_STACKS)
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("name", STACKS)
def test_odd_shifts(backend, name):
    frames = stack(name, torch.uint8)
    for total in totals(frames, torch.int32):
        check_accumulate(backend, total, frames, shifts=random_shifts(len(frames)))


@pytest.mark.each_value(backend=TRITON, name=MAIN_STACKS)
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("name", STACKS)
def test_odd_stats_and_windows(backend, name):
    frames = stack(name, torch.uint16)
    check_stats(backend, frames)
    check_windows(backend, frames, 3)


@pytest.mark.each_value(backend=TRITON)
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("name", ["odd crop", "by columns", "RGB", "Fortran order"])
def test_odd_floats(backend, name):
    frames = stack(name, torch.float32)
    check_stats(backend, frames)
    check_windows(backend, frames, 3)
    total = permuted(frames.shape[1:], torch.float32, range(frames.dim() - 1), padding=1)
    check_running_mean(backend, total, frames)
    check_accumulate(backend, total, frames, shifts=random_shifts(len(frames)))


MASKS = {
    "alike": lambda name, shape: stack(name, torch.bool, 2),
    "contiguous": lambda _, shape: random_frames(shape, torch.bool, 2),
    "still": lambda _, shape: random_frames(shape[-2:], torch.bool, 2),
    "of frames": lambda _, shape: random_frames((shape[0], *[1] * len(shape[1:])), torch.bool, 2),
    "of columns": lambda _, shape: random_frames(shape[-1:], torch.bool, 2),
}


@pytest.mark.each_value(backend=NOT_NUMBA)
@pytest.mark.pairwise(backend=["cpu"])
@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("name", ["dense", "odd crop", "by columns", "RGB", "time last"])
def test_odd_masks(backend, name, kind):
    frames = stack(name, torch.uint8)
    mask, total = MASKS[kind](name, frames.shape), torch.zeros(frames.shape[1:])
    check_accumulate(backend, total, frames, mask, random_shifts(len(frames)))
    check_running_mean(backend, total, frames, mask=mask)
    check_stats(backend, frames, mask)


@pytest.mark.each_value(backend=TRITON)
@pytest.mark.each_value(backend=["cpu"], dtype=[torch.uint8])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float16], ids=str)
def test_odd_alignment_of_every_kind(backend, dtype):
    frames, total = random_frames((19, 2, 40), dtype), torch.zeros(2, 40)
    shifts = torch.tensor([[0, move] for move in range(-9, 10)])
    check_accumulate(backend, total, frames, shifts=shifts)
    check_accumulate(backend, total, frames, random_frames(frames.shape, torch.bool, 1), shifts)


@pytest.mark.each_value(backend=TRITON)
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("name", ["odd crop", "by columns", "RGB", "three batch dimensions"])
def test_odd_accumulators(backend, name):
    frames, shifts = stack(name, torch.uint8), random_shifts(T)
    accumulator = backend.accumulator().extend(frames.to(backend.device), shifts=shifts)
    accumulator.extend(frames.contiguous().to(backend.device))
    both = torch.cat([frames, frames]), None, torch.cat([shifts, 0 * shifts])
    stack_oracle.assert_accumulated(accumulator, *both)


@st.composite
def tensors(draw, shape, dtype):
    order = draw(st.permutations(range(len(shape))))
    return permuted(shape, dtype, order, draw(st.integers(0, 1)), draw(st.integers(0, 99)))


@pytest.mark.slow
@settings(max_examples=12)
@given(data=st.data())
def test_any_order_of_dimensions(backend, data):
    batch = data.draw(st.lists(st.integers(1, 5), max_size=2))
    shape = data.draw(st.integers(1, 11)), *batch, *data.draw(st.tuples(*[st.integers(1, 16)] * 2))
    frames = data.draw(tensors(shape, torch.uint8))
    mask = data.draw(st.none() | tensors(shape, torch.bool) | tensors(shape[-2:], torch.bool))
    shifts = data.draw(st.sampled_from([None, random_shifts(shape[0])]))
    check_accumulate(backend, data.draw(tensors(shape[1:], torch.int32)), frames, mask, shifts)
    check_stats(backend, frames, mask)
    check_windows(backend, frames, data.draw(st.integers(1, shape[0])))
