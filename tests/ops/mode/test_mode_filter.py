"""The mode filter on every back end."""

import backends
import mode_oracle
import numpy as np
import oracle
import pytest
import skimage.filters.rank
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mode_oracle import check, random_labels
from PIL import Image, ImageFilter

import torchframes

DTYPES = [dtype for dtype in oracle.DTYPES if not dtype.is_floating_point]
SORTED, COUNTED = 2, 5  # a radius for each of the GPU's ways


@pytest.fixture(params=["cpu", "reference", "triton"])  # plans do not depend on how full a GPU is
def backend(request, monkeypatch):
    yield from backends.activate(request.param, monkeypatch)


def skimage_mode(frame, radius):
    return skimage.filters.rank.modal(frame, np.ones((2 * radius + 1,) * 2, bool))


@pytest.mark.each_value(backend=["reference"])
@pytest.mark.each_value(backend=["triton"])
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("radius", [SORTED, COUNTED])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_with_its_lowest_and_highest_label(backend, dtype, radius):
    check(backend, random_labels((19, 35), dtype), radius)


@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.each_value(backend=["reference", "triton"], radius=[0, 1, 3, 4, 9])
@pytest.mark.parametrize("radius", [0, 1, 2, 3, 4, 8, 9, 16, 17, 32])
def test_it_equals_scikit_image(backend, radius):
    shape = (34, 36) if backend.name == "reference" else (21 if radius < 4 else 70, 133)
    frame = random_labels(shape, count=12, seed=radius)
    expected = skimage_mode(frame.numpy(), radius)
    np.testing.assert_array_equal(backend.mode_filter(frame, radius).numpy(), expected, strict=True)


@pytest.fixture(params=["triton"])
def sliding(request, monkeypatch):
    """Counts labels without tensor cores at every large radius, as on sm_75."""
    kernel = pytest.importorskip("torchframes.triton_kernels.mode.kernel")

    def choose_tuning(radius, itemsize, arch, original=kernel.choose_tuning):
        return original(radius, itemsize, 75)

    monkeypatch.setattr(kernel, "choose_tuning", choose_tuning)
    yield from backends.activate(request.param, monkeypatch)


@pytest.mark.each_value(dtype=[torch.int8, torch.uint32, torch.int64], radius=[4, 9])
@pytest.mark.parametrize("radius", [3, 4, 8, 9, 16, 17, 32])
@pytest.mark.parametrize("dtype", DTYPES)
def test_sliding_windows_with_the_lowest_and_highest_label(sliding, dtype, radius):
    frame = random_labels((radius + 10, 6 * radius + 50), dtype, count=5, seed=radius)
    check(sliding, frame, radius)


@pytest.mark.each_value(dtype=[torch.int32], radius=[COUNTED])
@pytest.mark.parametrize("radius", [COUNTED, 32])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_sliding_windows_with_every_rule(sliding, dtype, radius):
    limits, frame = torch.iinfo(dtype), random_labels((50, 2 * radius), dtype, count=6).T
    check(sliding, frame, radius, 3, radius**2 + 2, limits.min)
    check(sliding, frame, radius, limits.bits - 1, 2, limits.max)


@pytest.mark.slow
def test_sliding_windows_count_the_most_votes_there_can_be(sliding):
    frame = torch.full((70, 270), 7, dtype=torch.uint8)
    frame[35, ::90] = 9
    assert sliding.mode_filter(frame, 32, 0, 65**2 - 1)[35, ::90].tolist() == [9, 7, 7]


@pytest.mark.each_value(backend=["cpu"], radius=[15])
@pytest.mark.each_value(backend=["triton"], radius=[3])
@pytest.mark.parametrize("radius", [1, 3, 15, 32])
def test_full_frames_of_noise_and_of_real_labels(backend, shared_data, radius):
    backend.skip_if_slow()
    if backend.name == "reference":
        pytest.skip("too large for the reference")
    mask = np.array(Image.open(shared_data("stardist_mask2d.tif")))
    for frame in oracle.random_frames((300, 1921)).numpy(), mask.astype(np.uint8):
        expected = skimage_mode(frame, radius).astype(np.int64)
        for dtype, scale in (torch.uint8, 1), (torch.int64, 2**40 + 1):
            labels = (torch.from_numpy(frame).long() * scale).to(dtype)
            np.testing.assert_array_equal(backend.mode_filter(labels, radius), expected * scale)


@pytest.mark.each_value
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("radius", [1, SORTED, COUNTED])
def test_three_votes_give_pillows_result(backend, radius):
    frame = random_labels((20, 30), count=8 * radius**2)
    expected = Image.fromarray(frame.numpy()).filter(ImageFilter.ModeFilter(2 * radius + 1))
    np.testing.assert_array_equal(backend.mode_filter(frame, radius, 0, 3), np.array(expected))


@pytest.mark.parametrize("radius", [SORTED, COUNTED])
def test_the_smallest_wins_a_tie(backend, radius):
    for values, winner in ([1, 2, 3, 3, 2], 2), ([5, -7, 5, -7, 0], -7):
        row = torch.full((1, 13), 99, dtype=torch.int8)
        row[0, 4:9] = torch.tensor(values)
        assert backend.mode_filter(row, radius, 0, 1, 99)[0, 6] == winner


@pytest.mark.parametrize("radius", [SORTED, COUNTED])
def test_labels_that_differ_only_in_their_lowest_or_highest_bits(backend, radius):
    labels = torch.tensor([300, 70000, 2**62, 2**62 + 1, 300 + 2**32, -(2**62)])
    check(backend, labels[oracle.random_frames((12, 20)).long() % 6], radius)


@pytest.mark.each_value(backend=["reference", "triton"])
@pytest.mark.pairwise(backend=["cpu"], dtype=[torch.int8, torch.int64])
@pytest.mark.parametrize("radius", [SORTED, COUNTED])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint16, torch.uint32, torch.int64])
def test_bitshift_min_count_and_ignore(backend, dtype, radius):
    limits, frame = torch.iinfo(dtype), random_labels((10, 18), dtype, count=6)
    check(backend, frame, radius, 3, radius**2 + 2, limits.min)
    check(backend, frame, radius, limits.bits - 1, 2, limits.max)
    check(backend, frame, radius, 0, 2**40, 7)


@pytest.mark.parametrize("radius", [SORTED, COUNTED])
def test_ignore_is_compared_before_the_shift_and_never_wraps(backend, radius):
    frame = torch.tensor([[255, 254, 255, 255, 16, 255, 254]], dtype=torch.uint8)
    assert backend.mode_filter(frame, radius, 4, 2, 255)[0, 0] == 255
    for ignore in 255, -1, 256 + 16:
        check(backend, frame, radius, 4, 2, ignore)
    check(backend, torch.full((3, 9), 255, dtype=torch.uint8), radius, 4, 2, 255)


@pytest.mark.parametrize("radius", [SORTED, COUNTED])
def test_any_byte_but_zero_is_true(backend, radius):
    data = oracle.random_frames((9, 14)) * (oracle.random_frames((9, 14), seed=1) > 127)
    result = backend.mode_filter(data.view(torch.bool), radius).view(torch.uint8)
    np.testing.assert_array_equal(result, mode_oracle.mode_filter(data != 0, radius))
    check(backend, data.view(torch.bool), radius, 0, 1, False)


LAYOUTS = {
    "crop": lambda x: x[0, 0, 1:, 3:-2],
    "transposed": lambda x: x[0].mT,
    "channels last": lambda x: x.view(2, 7, 10, 3).permute(0, 3, 1, 2),
    "every other": lambda x: x[:, 1, ::2, 1::2],
    "repeated": lambda x: x[0, 0, :1].expand(2, 5, 10),
    "a column": lambda x: x[0, :, :, :1],
    "a pixel": lambda x: x[0, 0, :1, :1],
    "four batch dimensions": lambda x: (
        x.view(-1)[:400].view(2, 2, 2, 2, 5, 5).permute(3, 1, 2, 0, 4, 5)[..., :2, :]
    ),
    "no frames": lambda x: x[:0],
}


@pytest.mark.each_value(backend=["reference", "triton"])
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("radius", [SORTED, COUNTED])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout, radius):
    check(backend, LAYOUTS[layout](random_labels((2, 3, 7, 10))), radius)


def test_a_window_larger_than_the_frame_clips(backend):
    frame = torch.tensor([[4, 9, 9], [1, 4, 9]], dtype=torch.uint8)
    assert backend.mode_filter(frame, 32).tolist() == [[9] * 3] * 2


@pytest.mark.slow
@settings(max_examples=20)
@given(st.data())
def test_drawn_cases(backend, data):
    shape = data.draw(st.tuples(st.integers(1, 24), st.integers(1, 40)))
    dtype = data.draw(st.sampled_from([torch.int16, torch.int32]))
    frame = random_labels(
        shape, dtype, data.draw(st.integers(2, 30)), data.draw(st.integers(0, 99))
    )
    rules = st.integers(0, 10), st.integers(0, 15), st.integers(2, 9)
    check(backend, frame, *map(data.draw, rules), int(frame[-1, -1]))


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("radius", [1, COUNTED])
def test_past_two_to_the_31_elements_with_no_other_memory(radius):
    frames = torch.zeros(257, 2048, 4096, dtype=torch.uint8, device="cuda")
    corner = random_labels((40, 40))
    frames[-1, -40:, -40:] = corner
    for view in frames, frames.view(-1, 4096):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = torchframes.mode_filter(view, radius).view(-1, 4096)[-30:, -30:].cpu()
        assert torch.cuda.max_memory_allocated() - before <= frames.nbytes + 2**21
        np.testing.assert_array_equal(result, skimage_mode(corner.numpy(), radius)[10:, 10:])


@pytest.mark.parametrize(
    ("frames", "arguments", "error", "message"),
    [
        (torch.ones(4, 4), (), TypeError, r"integer frames, got torch.float32; pass labels"),
        (torch.ones(4, 4, requires_grad=True), (), TypeError, "integer frames"),
        (torch.ones(4, 4, dtype=torch.uint64), (), TypeError, "unsupported dtype"),
        (np.ones((4, 4), int), (), TypeError, "as_frames"),
        (torch.ones(4).int(), (), ValueError, r"\(\.\.\., H, W\)"),
        (torch.ones(0, 4).int(), (), ValueError, "empty"),
        (torch.ones(4, 4).int(), (-1,), ValueError, "from 0 to 32, got -1"),
        (torch.ones(4, 4).int(), (33,), ValueError, "from 0 to 32, got 33; for a wider window"),
        (torch.ones(4, 4).int(), (1.5,), TypeError, "radius must be an integer"),
        (torch.ones(4, 4).byte(), (1, 8), ValueError, "from 0 to 7 for torch.uint8 frames, got 8"),
        (torch.ones(4, 4).bool(), (1, 1), ValueError, "from 0 to 0"),
        (torch.ones(4, 4).int(), (1, -1), ValueError, "bitshift must be 0 or more"),
        (torch.ones(4, 4).int(), (1, 0, 0), ValueError, "min_count must be 1 or more"),
        (torch.ones(4, 4).int(), (1, 0, 1, 0.5), TypeError, "ignore must be an integer"),
        (torch.ones(4, 4).int(), (1, 0, 1, 2**63), ValueError, "ignore must fit in 64 bits"),
    ],
)
def test_bad_arguments(frames, arguments, error, message):
    with pytest.raises(error, match=message):
        torchframes.mode_filter(frames, *arguments)
