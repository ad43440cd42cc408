"""Medians and clipped means in strips: the op's own bits, from any source, within the limit."""

import io
import itertools

import numpy as np
import pytest
import robust_oracle
import torch
from late_devices import pinned_copy
from processes import run_python
from robust_oracle import noisy_frames
from stack_oracle import landed

import torchframes
from torchframes import chunked_clipped_mean, chunked_frame_median
from torchframes.workflows.strips import buffer
from torchframes.workflows.strips import sources as strip_sources

FRAMES = noisy_frames((9, 12, 14))
MEDIAN = torch.from_numpy(np.median(FRAMES.numpy(), 0)).float()
SHIFTS = torch.tensor(
    [[0, 0], [2, -3], [-1, 5], [11, 0], [0, -14], [-(2**62), 2**62], *[[1, 1]] * 3]
)
LIMITS = None, 2000, 300, 60  # for FRAMES: all of it, rows, part of a row, and one pixel


def same(result, expected):
    assert result.is_cpu
    assert result.is_contiguous()
    np.testing.assert_array_equal(result.numpy(), expected.cpu().numpy(), strict=True)


class Rereadable:
    """Gives each pass its own stack, or the last, in one reused buffer."""

    def __init__(self, *stacks):
        self.stacks, self.passes = stacks, 0

    def __iter__(self):
        stack = self.stacks[min(self.passes, len(self.stacks) - 1)]
        self.passes += 1
        buffer = pinned_copy(stack[0]) if len(stack) else None
        return (buffer.copy_(frame) for frame in stack)


class Hinted(Rereadable):
    def __init__(self, hint, *stacks):
        super().__init__(*stacks)
        self.hint = hint

    def __len__(self):
        return self.hint


@pytest.mark.each_value(dtype=[torch.uint16])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("count", [1, 9, 150])
def test_any_limit_gives_the_bits_of_the_op(device, dtype, count):
    frames = noisy_frames((count, 2, 5, 37), dtype)
    median = torchframes.frame_median(frames.to(device))
    mean = torchframes.clipped_mean(frames.to(device), 2, 3)
    for pixels, source in itertools.product((None, 200, 80, 9), (frames, list(frames))):
        limit = pixels and pixels * (count + 3) * (dtype.itemsize + 1)
        same(chunked_frame_median(source, memory_limit=limit, device=device), median)
        same(chunked_clipped_mean(source, 2, 3, memory_limit=limit, device=device), mean)


@pytest.mark.parametrize("limit", LIMITS)
def test_every_kind_of_source(device, limit, tmp_path):
    array = FRAMES.numpy()
    np.save(tmp_path / "f.npy", np.asfortranarray(array))
    np.save(tmp_path / "big.npy", array.astype(">u2"))
    sources = [
        FRAMES.to(device),
        list(FRAMES.to(device)),
        array[::-1],
        list(array.astype(">u2")),
        np.load(tmp_path / "f.npy", "r"),
        torchframes.open_frames(tmp_path / "big.npy"),
        Rereadable(FRAMES),
    ]
    for source in sources:
        same(chunked_frame_median(source, memory_limit=limit, device=device), MEDIAN)


def test_uploads_that_run_late(late):
    mask = torch.from_numpy(np.random.default_rng(0).random((9, 1, 14)) < 0.7)
    sources = Rereadable(FRAMES), pinned_copy(FRAMES), FRAMES.mT.contiguous().mT
    for source, shifts in itertools.product(sources, (None, SHIFTS)):
        values, use = map(torch.tensor, landed(FRAMES, mask, shifts))
        found = chunked_frame_median(
            source, mask=mask, shifts=shifts, memory_limit=3000, device=late
        )
        same(found, torch.from_numpy(robust_oracle.median(values, use)).float())


@pytest.mark.pairwise
@pytest.mark.parametrize("limit", [None, 2000, 200])
@pytest.mark.parametrize("mask_shape", [None, (14,), (1, 2, 12, 14), (9, 1, 1, 1), (9, 2, 12, 14)])
@pytest.mark.parametrize(("shifts", "ignore"), [(None, None), (None, 100), (SHIFTS, 100)])
def test_masks_and_fill_move_with_their_frames(device, limit, mask_shape, shifts, ignore):
    frames = noisy_frames((9, 12, 14, 2)).permute(0, 3, 1, 2)
    mask = mask_shape and np.random.default_rng(0).random(mask_shape) < 0.7
    given = (True if mask is None else mask) & (frames.numpy() != ignore)
    values, use = map(torch.tensor, landed(frames, torch.from_numpy(given), shifts))
    options = dict(mask=mask, shifts=shifts, ignore=ignore, memory_limit=limit, device=device)
    median = torch.from_numpy(robust_oracle.median(values, use)).float()
    same(chunked_frame_median(frames, **options), median)
    mean = torchframes.clipped_mean(values.to(frames.dtype), mask=use)
    same(chunked_clipped_mean(list(frames), **options), mean)


@pytest.mark.parametrize(
    ("dtype", "value", "ignore", "is_ignored"),
    [
        (torch.uint16, 65535, 65535, True),
        (torch.uint16, 65535, -1, False),
        (torch.uint32, 2**32 - 2, np.uint32(2**32 - 2), True),
        (torch.uint32, 2**32 - 2, 2**32 - 1, False),
        (torch.uint8, 56, -200, False),
        (torch.uint8, 3, 3.5, False),
        (torch.uint8, 3, torch.tensor(3.0), True),
        (torch.uint8, 0, np.nan, False),
        (torch.bool, True, 1, True),
        (torch.bool, True, 2, False),
        (torch.int64, 2**60 + 1, 2**60 + 1, True),
        (torch.int64, 2**60 + 1, 2.0**60, False),
        (torch.int64, 2**63 - 1, 2**63 - 1, True),
        (torch.float32, np.nan, np.nan, True),
        (torch.float32, -np.inf, -np.inf, True),
        (torch.float32, -999.9, -999.9, True),
        (torch.float32, 1e20, 1e20, True),
        (torch.float32, 2**24, 2**24 + 1, False),
        (torch.float32, 0, 1e-60, False),
        (torch.float32, np.inf, 1e60, False),
        (torch.float32, np.inf, 10**400, False),
    ],
    ids=lambda value: str(value)[:14],
)
def test_which_pixels_ignore_names(device, dtype, value, ignore, is_ignored):
    frames = torch.tensor([value, value, 0], dtype=dtype).view(3, 1, 1)
    expected = torch.zeros(1, 1) if is_ignored else frames[0].float()
    same(chunked_frame_median(frames, ignore=ignore, device=device), expected)


def test_a_source_that_is_read_once_must_fit(device):
    same(chunked_frame_median(iter(FRAMES), memory_limit=4000, device=device), MEDIAN)
    raw = dict(shape=(12, 14), dtype="uint16", format="raw")
    pipe = torchframes.open_frames(io.BytesIO(FRAMES.numpy().tobytes()), **raw)
    same(chunked_frame_median(pipe, device=device), MEDIAN)
    with pytest.raises(ValueError, match=r"read only once.*raise memory_limit, or save them"):
        chunked_frame_median(itertools.repeat(FRAMES[0]), memory_limit=4000, device=device)


@pytest.mark.parametrize("count", [2, 3, 8, 9])
def test_frames_that_are_kept_in_several_blocks(device, count, monkeypatch):
    monkeypatch.setattr(strip_sources, "BLOCK_BYTES", 3 * FRAMES[0].nbytes)
    expected = torchframes.frame_median(FRAMES[:count])
    same(chunked_frame_median(iter(FRAMES[:count]), device=device), expected)


@pytest.mark.parametrize("hint", [0, 1, 8, 9, 10, 2**60])
def test_a_length_is_only_a_hint(device, hint):
    source = Hinted(hint, FRAMES)
    same(chunked_frame_median(source, device=device), MEDIAN)
    assert source.passes == 1
    source = Hinted(hint, FRAMES)
    same(chunked_frame_median(source, memory_limit=2000, device=device), MEDIAN)
    assert source.passes == 3 + (hint != 9)


def test_an_array_is_read_once_in_runs(monkeypatch):
    reads, parts = np.zeros((9, 12, 14, 3), np.uint8), []

    def counting(part):
        part += 1
        parts.append(part)
        return torch.from_numpy(part)

    monkeypatch.setattr(buffer, "to_tensor", counting)
    chunked_frame_median(reads.transpose(0, 3, 1, 2), ignore=7, memory_limit=3000, device="cpu")
    assert (reads == 1).all()
    assert all(part[0].transpose(1, 2, 0).flags.c_contiguous for part in parts)


@pytest.mark.parametrize(
    ("later", "error", "message"),
    [
        (FRAMES[:8], ValueError, "had 9 frames, but 8 when it was read again"),
        (FRAMES[:0], ValueError, "had 9 frames, but 0"),
        (torch.cat([FRAMES, FRAMES]), ValueError, "had 9 frames, but 18"),
        (FRAMES[:, :11], ValueError, r"frame 0 has the shape \(11, 14\)"),
        (FRAMES.int(), TypeError, "frame 0 has the dtype torch.int32"),
    ],
)
def test_a_source_that_changes_is_refused(later, error, message):
    for source in Rereadable(FRAMES, later), Hinted(9, FRAMES, FRAMES, later):
        with pytest.raises(error, match=message):
            chunked_frame_median(source, memory_limit=2000)


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ([], {}, ValueError, "at least one frame"),
        (FRAMES[:0], {}, ValueError, "at least one frame"),
        (FRAMES[0], {}, ValueError, "with time first"),
        (FRAMES[0, 0, 0], {}, ValueError, "must have the shape"),
        ("clip.mp4", {}, TypeError, "open_frames"),
        ([FRAMES[0], FRAMES[1].T], {}, ValueError, "frame 1 has the shape"),
        (torch.zeros(2, 2, 2).cfloat(), {}, TypeError, "unsupported dtype"),
        (torch.zeros(2, 2, 2, requires_grad=True), {}, RuntimeError, "detach them"),
        (FRAMES, dict(memory_limit=10), ValueError, "is 10 bytes, but one pixel of 9 frames"),
        (FRAMES, dict(memory_limit=0), ValueError, "memory_limit must be 1 or more"),
        (FRAMES, dict(sigma=0), ValueError, "sigma must be"),
        (FRAMES, dict(ignore=[1, 2]), TypeError, "ignore must be one number"),
        (FRAMES, dict(mask=FRAMES), TypeError, "mask must have the dtype"),
        (FRAMES, dict(mask=np.ones(3, bool)), ValueError, "does not broadcast"),
        (FRAMES, dict(mask=np.ones((8, 1, 1), bool)), ValueError, "mask has 8 entries"),
        (FRAMES, dict(shifts=SHIFTS.float()), TypeError, "shifts must be integers"),
        (FRAMES, dict(shifts=[1, 2]), ValueError, "shifts must have the shape"),
        (Rereadable(FRAMES), dict(shifts=SHIFTS[:8], memory_limit=999), ValueError, "has 9 frames"),
    ],
)
def test_bad_input(source, options, error, message):
    with pytest.raises(error, match=message):
        chunked_clipped_mean(source, **options)


def test_a_real_cube_is_astropys(device, shared_data):
    fits, stats = (pytest.importorskip(f"astropy.{name}") for name in ("io.fits", "stats"))
    path = shared_data("iris_sji_1400.fits")
    cube = np.ma.masked_equal(fits.getdata(path).astype(np.float64), -200)
    expected = stats.sigma_clip(cube, 3, maxiters=5, stdfunc="mad_std", axis=0).mean(0)
    options = dict(ignore=-200, memory_limit=50_000, device=device)
    found = chunked_clipped_mean(torchframes.open_frames(path), **options)
    np.testing.assert_allclose(found, expected.filled(np.nan), rtol=1e-6)


@pytest.mark.slow
def test_peak_memory_is_within_the_limit(device, tmp_path):
    code = """
import sys, numpy as np, peaks
from torchframes import chunked_frame_median as median
device, path, limit, shape = *sys.argv[1:], 2**24, (24, 1024, 2048)
frame = np.ones(shape[1:], "u2")
mapped = np.memmap(path, "u2", "w+", shape=shape)
moved = dict(shifts=[(t, -t) for t in range(shape[0])], ignore=7)
for source, options in (mapped, {}), (mapped, moved), ([frame] * shape[0], moved):
    median(mapped[:, :64], device=device, **options)
    peaks.print_peak(device, median, source, memory_limit=limit, device=device, **options)
"""
    output = run_python(code, device, tmp_path / "sparse")
    peaks = np.array(output.split(), int)
    allowed = 2**24
    if device == "cpu":
        allowed += 2**23 + 2**22 + 2**23  # the result, whole huge pages, and part of the file
    assert (peaks <= allowed).all(), peaks
