"""The CPU kernel for stacks, with patches so small that little frames cross all their edges."""

import numpy as np
import pytest
import torch
from backends import from_tensors
from test_cpu_threads import run_python, slow

import torchframes
from torchframes import cpu_kernels
from torchframes.core.layout import value_range

SHAPES = [(1, 1), (3, 3), (70, 1), (1, 150), (37, 5), (45, 131), (3, 21, 67), (2, 3, 9, 40)]


@pytest.fixture(params=[64, slow(700)], ids="patches of {}".format)
def kernels(request, monkeypatch):
    plan = cpu_kernels.load("temporal.patches")
    monkeypatch.setattr(plan, "PATCH_BYTES", 0)
    monkeypatch.setattr(plan, "MIN_PATCH", request.param)
    return cpu_kernels.load("temporal")


def scattered(array, random, gaps=True):
    """An equal tensor with its dimensions in any order, and perhaps gaps between its elements."""
    order = random.permutation(array.ndim) if random.random() < 0.6 else np.arange(array.ndim)
    steps = random.choice([1] * 12 + [2, 3, 4, 5] * gaps, array.ndim)
    margins = random.choice([0, 0, 0, 3 * gaps], array.ndim)
    sizes = np.array(array.shape)[order] * steps
    view = np.ones(sizes + margins, array.dtype)[tuple(map(slice, 0 * sizes, sizes, steps))]
    view = view.transpose(np.argsort(order))
    view[...] = array
    return torch.from_numpy(view)


def cases(dtype, shifts=True, masks=True):
    """Frames, mask and shifts, then the frames as they land and which of their pixels count."""
    random = np.random.default_rng(0)
    for shape in SHAPES * 20:
        count = int(random.choice([1, 3, 19, 70]))
        values = random.integers(0, 256, (count, *shape)).astype(dtype)
        used, mask, moves = np.ones(values.shape, bool), None, None
        if masks and random.random() < 0.5:
            flags = random.random([random.choice([1, n, n]) for n in values.shape]) < 0.7
            used, mask = used & flags, scattered(flags, random).expand(values.shape)
        frames = scattered(values, random)
        if shifts and random.random() < 0.5:
            reach = random.choice([1, 4, 100])
            moves = torch.from_numpy(random.integers(-reach, reach + 1, (count, 2)))
            rows, cols = np.indices(shape[-2:])
            for time, (down, right) in enumerate(moves.tolist()):
                inside = np.isin(rows - down, rows) & np.isin(cols - right, cols)
                values[time] = np.roll(values[time], (down, right), (-2, -1))
                used[time] = np.roll(used[time], (down, right), (-2, -1)) & inside
        yield random, frames, mask, moves, np.ma.array(values, mask=~used, dtype=np.float64)


@pytest.mark.parametrize(
    ("dtype", "total_dtype"), [("u1", "i4"), ("i2", "f4"), slow("f4", "f4"), slow("f8", "f8")]
)
def test_totals(kernels, dtype, total_dtype):
    for random, frames, mask, shifts, landed in cases(dtype):
        before = random.integers(0, 99, landed.shape[1:]).astype(total_dtype)
        total = scattered(before, random)
        run = from_tensors(kernels.plan_add)(
            total, frames, mask, shifts is not None, False, total_dtype == "i4"
        )
        assert not run(total, frames, mask, shifts, 0.0)
        np.testing.assert_array_equal(total, before + landed.filled(0).sum(0))


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_moments(kernels, dtype):
    for random, frames, mask, shifts, landed in cases(dtype):
        count = scattered(np.zeros(landed.shape[1:], np.int64), random, gaps=False)
        wide = torch.float64 if frames.is_floating_point() else torch.int64
        pivot, total, squares = (torch.zeros_like(count, dtype=wide) for _ in range(3))
        lowest, highest = value_range(frames.dtype)
        low, high = (torch.full_like(count, end, dtype=frames.dtype) for end in (highest, lowest))
        state = count, pivot if frames.is_floating_point() else None, total, squares, low, high
        run = from_tensors(kernels.plan_moments)(state, frames, mask, shifts is not None)
        for _ in range(2):
            run(state, frames, mask, shifts)
        around = (landed - pivot.numpy()).filled(0)
        np.testing.assert_array_equal(count, 2 * landed.count(0))
        np.testing.assert_array_equal(total, 2 * around.sum(0))
        np.testing.assert_array_equal(squares, 2 * (around**2).sum(0))
        np.testing.assert_array_equal(low, landed.filled(highest).min(0))
        np.testing.assert_array_equal(high, landed.filled(lowest).max(0))


def stats_of(kernels, frames, mask=None):
    dtypes = torch.float32, torch.float32, frames.dtype, frames.dtype, torch.int64
    outs = [torch.empty(frames.shape[1:], dtype=dtype) for dtype in dtypes]
    from_tensors(kernels.plan_stats)(outs, frames, mask, 0)(outs, frames, mask)
    return outs


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_stats(kernels, dtype):
    for _, frames, mask, _, landed in cases(dtype, shifts=False):
        mean, std, low, high, count = stats_of(kernels, frames, mask)
        lowest, highest = value_range(frames.dtype)
        np.testing.assert_allclose(mean, landed.mean(0).filled(np.nan), rtol=1e-7)
        np.testing.assert_allclose(std, landed.std(0).filled(np.nan), rtol=1e-7)
        np.testing.assert_array_equal(low, landed.filled(highest).min(0))
        np.testing.assert_array_equal(high, landed.filled(lowest).max(0))
        np.testing.assert_array_equal(count, landed.count(0))


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_window_means(kernels, dtype):
    for random, frames, _, _, landed in cases(dtype, shifts=False, masks=False):
        size = int(random.integers(len(frames))) + 1
        out = torch.empty(len(frames) - size + 1, *frames.shape[1:])
        from_tensors(kernels.plan_window_mean)(out, frames, size)(out, frames)
        windows = np.lib.stride_tricks.sliding_window_view(landed.data, size, 0)
        np.testing.assert_array_equal(out, windows.mean(-1).astype(np.float32))


@pytest.mark.parametrize("dtype", [torch.uint8, slow(torch.int16), torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(4, 1, 1), (5, 3, 5), (9, 2, 7, 33), (40, 37, 70)], ids=str)
def test_short_windows_do_not_depend_on_the_layout(shape, dtype):
    wide = torch.randint(100, shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    wide = wide.repeat_interleave(2, -1)
    gapped = wide[..., ::2]
    crop = torch.nn.functional.pad(gapped, (1, 2, 1, 0))[..., 1:, 1:-2]
    for size in range(1, 5):
        windows = np.lib.stride_tricks.sliding_window_view(gapped.double().numpy(), size, 0)
        for frames in gapped.contiguous(), crop, gapped:
            found = torchframes.window_mean(frames, size)
            np.testing.assert_array_equal(found, windows.mean(-1).astype(np.float32))


def test_every_thread_count_gives_the_same_bits(kernels, monkeypatch):
    monkeypatch.setattr("torchframes.cpu_kernels.common.threads.MIN_SHARE", 2**10)
    frames = torch.randn(50, 45, 131, generator=torch.Generator().manual_seed(0)).mT
    results = set()
    for threads in (1, 2, 3, 7):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.add(b"".join(out.numpy().tobytes() for out in stats_of(kernels, frames)))
    assert len(results) == 1


def test_a_long_stack_of_bright_pixels_does_not_wrap(kernels):
    frames = torch.full((1, 1, 64), 65535, dtype=torch.uint16).expand(100_000, 1, 64)
    mean, std, *_ = stats_of(kernels, frames)
    assert (mean == 65535).all()
    assert (std == 0).all()


def test_a_window_mean_halfway_between_two_floats_rounds_to_even(kernels):
    size = 49 * 512  # multiplying by its reciprocal would break some ties the other way
    bright = torch.arange(size).view(-1, 1, 1) < torch.arange(49, size, 2 * 49 * 3)
    frames, out = (bright + 65534).to(torch.uint16), torch.empty(1, *bright.shape[1:])
    from_tensors(kernels.plan_window_mean)(out, frames, size)(out, frames)
    np.testing.assert_array_equal(out[0], frames.numpy().mean(0).astype(np.float32))


@pytest.mark.slow
def test_a_cpu_without_float16_instructions_reads_every_value():
    code = """
        import torchframes
        frame = torch.arange(-(2**15), 2**15).short().view(torch.float16)[None]
        total = torchframes.accumulate_(torch.zeros(frame.shape), frame)
        numpy.testing.assert_array_equal(total, frame.float())
    """
    run_python(code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
