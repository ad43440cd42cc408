"""The values of `accumulate_`, `running_mean_`, `frame_stats` and `window_mean`."""

import cv2
import numpy as np
import oracle
import pytest
import stack_oracle
import torch
from oracle import DTYPES, random_frames
from sampling import NOT_NUMBA, TRITON
from stack_oracle import check_accumulate, check_running_mean, check_stats, check_windows

pytestmark = pytest.mark.each_value

TOTALS = [
    (torch.bool, torch.uint8), (torch.bool, torch.float32), (torch.uint8, torch.uint8),
    (torch.uint8, torch.int16), (torch.uint8, torch.int64),
    (torch.int8, torch.int8), (torch.int8, torch.int32), (torch.uint16, torch.uint16),
    (torch.uint16, torch.uint32), (torch.uint16, torch.float64), (torch.int16, torch.int16),
    (torch.int16, torch.int64), (torch.uint32, torch.uint64), (torch.uint32, torch.int64),
    (torch.int32, torch.int32), (torch.int32, torch.float32), (torch.int64, torch.int64),
    (torch.int64, torch.float64), (torch.float16, torch.float32),
    (torch.bfloat16, torch.float32), (torch.float32, torch.float32),
    (torch.float32, torch.float64), (torch.float64, torch.float32), (torch.float64, torch.float64),
]  # fmt: skip
QUICK_DTYPES = [
    torch.bool, torch.uint8, torch.uint16, torch.int32, torch.int64, torch.bfloat16, torch.float32,
]  # fmt: skip
SHAPE = (19, 3, 16)  # more frames than any loop unrolls, and some left over


def random_total(shape, dtype):
    if dtype == torch.uint64:
        return random_frames(shape, torch.int64, 1).view(dtype)
    return random_frames(shape, dtype, 1)


def repeated(values, dtype, shape=(1, 4)):
    """A stack whose frame t is all `values[t]`."""
    column = torch.as_tensor(values, dtype=torch.float64).to(dtype)
    return column.view(-1, 1, 1).repeat(1, *shape)


def unique(tensor):
    return np.unique(oracle.widened(tensor)).tolist()


@pytest.mark.each_value(backend=["reference"])
@pytest.mark.each_value(backend=TRITON, dtype=QUICK_DTYPES)
@pytest.mark.each_value(backend=["cpu"], dtype=QUICK_DTYPES)
@pytest.mark.parametrize(("dtype", "total_dtype"), TOTALS, ids=str)
def test_accumulate_in_every_dtype(backend, dtype, total_dtype):
    frames, total = random_frames(SHAPE, dtype), random_total(SHAPE[1:], total_dtype)
    check_accumulate(backend, total, frames)
    check_accumulate(backend, total, frames[0])


@pytest.mark.each_value(backend=NOT_NUMBA)
@pytest.mark.each_value(backend=["cpu"], dtype=[torch.uint8, torch.float32])
@pytest.mark.parametrize(
    ("dtype", "average_dtype"),
    [(dtype, torch.float32) for dtype in DTYPES] + [(torch.uint8, torch.float64)],
    ids=str,
)
def test_running_mean_in_every_dtype(backend, dtype, average_dtype):
    check_running_mean(backend, random_total(SHAPE[1:], average_dtype), random_frames(SHAPE, dtype))


@pytest.mark.each_value(backend=["reference"])
@pytest.mark.each_value(backend=TRITON)
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_frame_stats_in_every_dtype(backend, dtype):
    frames = random_frames((35, 3, 16), dtype)
    check_stats(backend, frames)
    mask = random_frames((9, 3, 16), torch.bool, 1)
    mask[:, 0, 0], mask[1:, 0, 1], mask[:-1, 0, 2] = False, False, False
    check_stats(backend, frames[:9], mask, correction=1)


@pytest.mark.each_value(backend=["reference"])
@pytest.mark.each_value(backend=TRITON)
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_window_mean_in_every_dtype(backend, dtype):
    check_windows(backend, random_frames((29, 3, 16), dtype), 3)
    check_windows(backend, random_frames((29, 3, 32), dtype)[..., ::2], 3)


@pytest.mark.each_value(backend=TRITON)
@pytest.mark.each_value(backend=["cpu"], dtype=[torch.uint16, torch.float32])
@pytest.mark.parametrize("dtype", [torch.uint16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("count", "size"), [(1, 1), (9, 1), (9, 9), (43, 4), (45, 5), (90, 17), (64, 64), (150, 65)]
)
def test_window_sizes(backend, dtype, count, size):
    check_windows(backend, random_frames((count, 1, 8), dtype), size)


@pytest.mark.each_value(backend=TRITON)
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
@pytest.mark.parametrize("size", [1, 3, 5, 13, 16])
def test_short_windows_of_frames_that_fill_a_program(backend, dtype, size):
    """A GPU takes these in many short parts."""
    check_windows(backend, random_frames((52, 4, 120), dtype), size)


@pytest.mark.each_value(backend=TRITON, size=[40, 300])
@pytest.mark.pairwise(backend=["cpu"])
@pytest.mark.parametrize("dtype", [torch.uint16, torch.float32, torch.int32], ids=str)
@pytest.mark.parametrize(("count", "size"), [(400, 40), (300, 300), (301, 300), (1100, 520)])
def test_long_windows(backend, dtype, count, size):
    frames = random_frames((count, 2, 4), dtype)
    check_windows(backend, frames, size)
    check_windows(backend, frames.mT, size)


@pytest.mark.each_value(backend=["cpu", "triton"], size=[7, 255])
@pytest.mark.parametrize("size", [3, 7, 10, 49, 255, 256])
def test_every_16_bit_sum_gives_its_rounded_mean(backend, size):
    backend.skip_if_slow()
    # Column c holds v in c frames and v + 1 in the others, so every sum occurs.
    values = torch.arange(65535).view(1, -1, 1)[:, :: 1 + size // 50]
    frames = values + (torch.arange(size).view(-1, 1, 1) >= torch.arange(size)[: 2**9 // size + 9])
    check_windows(backend, frames.to(torch.uint16), size)


def test_two_uint16_frames_do_not_wrap(backend):
    frames = repeated([40000, 40000], torch.uint16)
    assert unique(backend.accumulate_(torch.zeros(1, 4, dtype=torch.int32), frames)) == [80000]
    assert unique(backend.frame_stats(frames).mean) == [40000]
    assert unique(backend.window_mean(frames, 2)) == [40000]


def test_an_integer_total_can_wrap_as_add_does(backend):
    total, frames = random_frames((3, 16), torch.int16), random_frames(SHAPE, torch.int16, 1)
    expected = total.clone()
    for frame in frames:
        expected.add_(frame)
    assert torch.equal(backend.accumulate_(total, frames, overflow="wrap"), expected)


@pytest.mark.each_value(backend=["cpu", "reference", "triton"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.float32], ids=str)
def test_a_thousand_frames_do_not_drift(backend, dtype):
    frames = repeated([65535] * 1000, torch.uint16)
    assert unique(backend.accumulate_(torch.zeros(1, 4, dtype=dtype), frames)) == [65_535_000]


@pytest.mark.pairwise
@pytest.mark.parametrize("dtype", [torch.uint16, torch.float32], ids=str)
def test_variance_does_not_cancel(backend, dtype):
    stats = backend.frame_stats(
        repeated([60000, 60002] * (20 if backend.interpreted else 500), dtype)
    )
    assert [unique(result) for result in stats[:4]] == [[60001], [1], [60000], [60002]]


def test_small_noise_on_a_large_offset(backend):
    check_stats(backend, 1e9 + 1e-5 * random_frames(SHAPE, torch.float64))


def test_narrow_squares_and_flat_pixels(backend):
    assert unique(backend.frame_stats(repeated([0, 255], torch.uint8)).std) == [127.5]
    stats = backend.frame_stats(repeated([0.1] * 19, torch.float64))
    assert (unique(stats.std), unique(stats.min)) == ([0], [0.1])


@pytest.mark.each_value(backend=["cpu", "triton"], dtype=[torch.uint16])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint16], ids=str)
def test_sums_past_32_bits(backend, dtype):
    backend.skip_if_slow()
    highest, lowest = oracle.highest_and_lowest(dtype)
    frames = repeated([highest] * 140_000, dtype)
    frames[:, 0, 1], frames[::2, 0, 2] = lowest, lowest
    check_stats(backend, frames)
    check_windows(backend, frames, 139_990)
    for total_dtype in torch.int64, torch.float64:
        total = backend.accumulate_(torch.zeros(1, 4, dtype=total_dtype), frames)
        np.testing.assert_array_equal(total, oracle.widened(frames).sum(0))


@pytest.mark.each_value(backend=["cpu"])
def test_correction_may_change_from_call_to_call(backend):
    for correction in 0, 1:
        check_stats(backend, random_frames(SHAPE), correction=correction)


def test_any_bool_byte_is_true(backend):
    flags = (random_frames(SHAPE) & 0xF1) * random_frames(SHAPE, torch.bool, 1)
    odd, plain = flags.view(torch.bool), flags != 0
    zeros = torch.zeros(SHAPE[1:], dtype=torch.int32)
    assert torch.equal(backend.accumulate_(zeros.clone(), odd, odd), plain.sum(0).int())
    oracle.assert_stats(backend.frame_stats(odd), stack_oracle.frame_stats(plain), plain)
    oracle.assert_means(backend.window_mean(odd, 3), stack_oracle.window_mean(plain, 3), plain)


def with_specials():
    frames = random_frames(SHAPE, torch.float32)
    frames[0, 0, :3] = frames[18, 1, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    frames[2, 2, 0], frames[17, 2, 0], frames[:, 2, 1] = torch.inf, -torch.inf, torch.inf
    return frames


def test_nan_and_infinity_stay_in_their_pixels(backend):
    frames = with_specials()
    check_accumulate(backend, torch.zeros(3, 16), frames)
    check_stats(backend, frames)
    check_running_mean(backend, torch.zeros(3, 16), frames.nan_to_num(torch.nan, 1, 1))


@pytest.mark.each_value
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("still", [False, True])
def test_a_mask_hides_nan(backend, still):
    frames = with_specials()
    mask = frames.isfinite().all(0) if still else frames.isfinite()
    total, average = torch.zeros(2, 3, 16)
    check_accumulate(backend, total, frames, mask)
    check_running_mean(backend, average, frames, mask=mask)
    check_stats(backend, frames, mask)
    assert total.isfinite().all()
    assert average.isfinite().all()


@pytest.mark.each_value(backend=NOT_NUMBA)
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("size", [3, 8, 70])
def test_an_outlier_spoils_only_its_own_windows(backend, size):
    frames = repeated([1.5] * (2 * size + 9), torch.float32, (1, 8))
    frames[size + 2, 0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30])
    frames[size - 1, 0, 4], frames[size, 0, 5] = torch.nan, torch.nan
    expected = stack_oracle.window_mean(frames, size)
    assert (expected == 1.5).sum() == expected.size - 6 * size
    for turn in lambda x: x, lambda x: x.reshape(-1, 2, 4).swapaxes(1, 2):
        means = backend.window_mean(turn(frames), size)
        np.testing.assert_allclose(means, turn(expected), rtol=1e-6)


def test_windows_do_not_drift(backend):
    backend.skip_if_slow()
    frames = random_frames((100_000, 1, 8), torch.float32) * 1e4
    frames[-10:] = 0.25
    assert unique(backend.window_mean(frames, 7)[-4:]) == [0.25]


@pytest.mark.each_value(dtype=[torch.uint8, torch.float32])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_against_opencv(backend, dtype, masked):
    frames, mask = random_frames(SHAPE, dtype), random_frames(SHAPE[1:], torch.bool, 1)
    mask, flags = (mask, mask.numpy().view("u1")) if masked else (None, None)
    total, average = np.zeros((2, *SHAPE[1:]), "f4")
    for frame in frames.numpy():
        cv2.accumulate(frame, total, flags)
        cv2.accumulateWeighted(frame, average, 0.1, flags)
    ours = backend.accumulate_(torch.zeros(SHAPE[1:]), frames, mask)
    np.testing.assert_allclose(ours, total, rtol=0, atol=1e-3 * dtype.is_floating_point)
    ours = backend.running_mean_(torch.zeros(SHAPE[1:]), frames, 0.1, mask)
    np.testing.assert_allclose(ours, average, rtol=2e-6, atol=1e-4)


def test_alpha_may_change_from_call_to_call(backend):
    frames, average = random_frames((5, 3, 16)), torch.full((3, 16), 7.0)
    assert unique(backend.running_mean_(average, frames, 0)) == [7]
    for count, frame in enumerate(frames, 1):
        backend.running_mean_(average, frame, 1 / count)
    np.testing.assert_allclose(average, frames.numpy().mean(0), rtol=1e-6)


def test_shifts_move_down_and_right(backend):
    frame = torch.arange(1, 7, dtype=torch.uint8).view(2, 3)
    total = backend.accumulate_(torch.zeros(2, 3), frame, shifts=torch.tensor([1, 1]))
    assert total.tolist() == [[0, 0, 0], [0, 1, 2]]
    total = backend.accumulate_(torch.zeros(2, 3), frame, frame != 3, torch.tensor([[0, -1]]))
    assert total.tolist() == [[2, 0, 0], [5, 6, 0]]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_frames_that_leave_altogether(backend, dtype):
    far = [3, 16, 17, 2**31, 2**32, 2**32 + 1, 2**63 - 1]
    moves = [2, 15, -2, -15, -(2**63), *far, *(-move for move in far)]
    shifts = torch.tensor([pair for move in moves for pair in ([move, 0], [0, move])])
    frames = random_frames((len(shifts), 3, 16), dtype)
    check_accumulate(backend, torch.zeros(3, 16), frames, shifts=shifts)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32], ids=str)
def test_shifts_of_any_integer_dtype_and_strides(backend, dtype):
    shifts = stack_oracle.random_shifts(10).abs().to(dtype).view(2, 10).T[::2]
    check_accumulate(backend, torch.zeros(3, 16), random_frames((5, 3, 16)), shifts=shifts)


def test_empty_stacks_and_batches(backend):
    total = torch.ones(2, 3)
    assert unique(backend.accumulate_(total, torch.ones(0, 2, 3))) == [1]
    assert unique(backend.running_mean_(total, torch.ones(0, 2, 3), 0.5)) == [1]
    assert backend.accumulate_(torch.ones(0, 2, 3), torch.ones(4, 0, 2, 3)).shape == (0, 2, 3)
    assert backend.frame_stats(torch.ones(4, 0, 2, 3)).std.shape == (0, 2, 3)
    assert backend.window_mean(torch.ones(4, 0, 2, 3), 2).shape == (3, 0, 2, 3)


@pytest.mark.parametrize("alpha", [0.5, 1.0])
def test_a_huge_average_fades_away(backend, alpha):
    """Also where time is cut into parts, each of which leaves almost nothing of it."""
    average, frames = torch.full((2, 3), 1e20), torch.ones(8000, 2, 3)
    frames = frames[:160] if backend.interpreted else frames
    torch.testing.assert_close(backend.running_mean_(average, frames, alpha), frames[0])
