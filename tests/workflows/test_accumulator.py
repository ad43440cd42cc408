"""`FrameAccumulator`: its values, its sources, and what it refuses."""

import itertools

import late_devices
import numpy as np
import oracle
import pytest
import stack_oracle
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import DTYPES, random_frames
from PIL import Image
from stack_oracle import assert_accumulated, random_shifts

import torchframes
from torchframes import FrameAccumulator
from torchframes.streaming import sizing
from torchframes.workflows.accumulator import batches

SHAPE = (11, 3, 16)
FRAMES, MASK = random_frames(SHAPE, torch.uint16), random_frames(SHAPE, torch.bool, 1)
SHIFTS = random_shifts(SHAPE[0], 2)


def plain(state):
    return {k: v.tolist() if isinstance(v, torch.Tensor) else v for k, v in state.items()}


@pytest.mark.pairwise(dtype=[torch.uint16, torch.float32])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(backend, dtype):
    frames = random_frames(SHAPE, dtype)
    moved = frames.to(backend.device)
    accumulator = backend.accumulator().add(moved[0]).extend(moved[1:])
    assert accumulator.count.shape == ()
    assert_accumulated(accumulator, frames, correction=1)


@pytest.mark.each_value(dtype=[torch.float32])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float32], ids=str)
def test_masks_and_shifts_after_plain_frames(backend, dtype):
    frames, mask, shifts = random_frames(SHAPE, dtype), MASK.clone(), SHIFTS.clone()
    mask[0], shifts[0] = True, 0
    accumulator = backend.accumulator().add(frames[0]).add(frames[1], mask[1], shifts[1].tolist())
    accumulator.extend(frames[2:], mask[2:], shifts[2:])
    assert accumulator.count.shape == SHAPE[1:]
    assert_accumulated(accumulator, frames, mask, shifts)


@pytest.mark.each_value(dtype=[torch.uint16])
@pytest.mark.parametrize("dtype", [torch.uint16, torch.float32], ids=str)
def test_pixels_that_no_frame_reaches(backend, dtype):
    frames = FRAMES.to(dtype)
    first, second = (backend.accumulator().extend(frames, MASK[0]) for _ in range(2))
    assert_accumulated(first.merge(second), torch.cat([frames, frames]), MASK[0])


@pytest.mark.each_value(dtype=[torch.uint16])
@pytest.mark.parametrize("dtype", [torch.uint16, torch.float32], ids=str)
@pytest.mark.parametrize("track", ["sum", "min", ("mean", "max"), ["std", "count"]], ids=str)
def test_track_keeps_only_what_it_needs(backend, dtype, track):
    frames = FRAMES.to(dtype)
    accumulator = backend.accumulator(track=track).extend(frames[:9])
    accumulator.merge(backend.accumulator().extend(frames[9:]))
    mean, std, low, high, _ = stack_oracle.frame_stats(frames)
    expected = {"sum": oracle.widened(frames).sum(0), "mean": mean, "std": std}
    for name, values in (expected | {"min": low, "max": high}).items():
        if name in track or (name in ("sum", "mean") and track != "min"):
            found = oracle.widened(getattr(accumulator, name)().cpu())
            np.testing.assert_allclose(found, values, rtol=2e-7)
        else:
            with pytest.raises(ValueError, match=f'create it with "{name}" in track'):
                getattr(accumulator, name)()
    if track == "sum":
        assert [sums.itemsize for sums in accumulator._sums] == [8 if dtype.itemsize > 2 else 4]


def test_the_known_traps(device):
    def accumulated(*values):
        accumulator = FrameAccumulator(device=device)
        for value in values:
            accumulator.add(np.full((2, 2), value, "u2"))
        return [getattr(accumulator, name)().unique().item() for name in ("sum", "mean", "std")]

    assert accumulated(40000, 40000) == [80000, 40000, 0]
    assert accumulated(*[65535] * 1000) == [65_535_000, 65535, 0]
    assert accumulated(*[60000, 60002] * 500) == [60_001_000, 60001, 1]


@pytest.mark.each_value
@pytest.mark.parametrize("track", ["sum", "std"])
@pytest.mark.parametrize(("dtype", "value"), [(torch.uint16, 65535), (torch.int16, -32768)])
def test_sums_widen_before_they_overflow(device, track, dtype, value):
    frame = torch.full((2, 4), value, dtype=dtype, device=device)
    count = 2**31 // abs(value) - 2
    accumulator = FrameAccumulator(track, device).extend(frame.expand(count, 2, 4))
    for more in range(1, 5):
        assert accumulator.add(frame).sum().unique().item() == (count + more) * value


@pytest.mark.parametrize(
    ("dtype", "values"),
    [(torch.uint16, (0, 65535)), (torch.uint16, (65533, 65535)), (torch.int16, (-32768, 32767)),
     (torch.uint8, (254, 255))],
)  # fmt: skip
def test_exact_up_to_the_limit(device, dtype, values):
    frames = torch.tensor(values).view(2, 1, 1).to(dtype).expand(2, 2, 4)
    accumulator, count = FrameAccumulator(device=device).extend(frames), 2
    while count < 2**47:
        accumulator.merge(accumulator)
        count *= 2
        if count == 2**40:  # kernels go on from a large state too, and so does a loaded one
            restored = FrameAccumulator(device=device).load_state_dict(accumulator.state_dict())
            assert restored.extend(frames).sum().unique().item() == (count // 2 + 1) * sum(values)
            assert restored.std().unique().item() == (values[1] - values[0]) / 2
        assert accumulator.sum().unique().item() == count // 2 * sum(values)
        assert accumulator.std().unique().item() == (values[1] - values[0]) / 2
    with pytest.raises(OverflowError, match="up to 140,737,488,355,328 frames"):
        accumulator.add(frames[0])
    assert accumulator.count == 2**47


def test_floats_are_stable_after_an_outlier(backend):
    frames = 1e9 + 1e-5 * random_frames((40, 1, 8), torch.float64)
    frames[0, 0, :4] = 0
    accumulator = backend.accumulator()
    for piece in frames.split([1, 1, 1, 12, 25]):
        accumulator.extend(piece)
    assert_accumulated(accumulator, frames)
    assert (accumulator.state_dict()["pivot"] > 1e8).all()


def test_nan_and_infinity(backend):
    frames = random_frames(SHAPE, torch.float32)
    frames[0, 0, :3] = frames[5, 1, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    frames[10, 2, :3] = frames[0, 0, :3]
    accumulator = backend.accumulator().add(frames[0]).extend(frames[1:10])
    with np.errstate(invalid="ignore"):
        assert_accumulated(accumulator.merge(backend.accumulator().add(frames[10])), frames)


@pytest.mark.slow
@settings(max_examples=15)
@given(data=st.data())
@pytest.mark.parametrize("dtype", [torch.uint16, torch.float32], ids=str)
def test_any_split_merged_in_any_order(device, dtype, data):
    frames, parts = FRAMES.to(dtype), []
    cuts = sorted(data.draw(st.lists(st.integers(0, len(frames)), max_size=4)))
    mask, shifts = data.draw(st.sampled_from([(None, None), (MASK, None), (MASK, SHIFTS)]))
    for start, stop in itertools.pairwise([0, *cuts, len(frames)]):
        piece = [None if x is None else x[start:stop] for x in (frames, mask, shifts)]
        if data.draw(st.booleans()):
            piece[0] = piece[0].mT.contiguous().mT
        parts.append(FrameAccumulator(device=data.draw(st.sampled_from([device, "cpu"]))))
        parts[-1].extend(*piece)
    while len(parts) > 1:
        parts = data.draw(st.permutations(parts))
        parts[0].merge(parts.pop())
    assert_accumulated(parts[0], frames, mask, shifts)
    if dtype == torch.uint16:
        whole = FrameAccumulator(device="cpu").extend(frames, mask, shifts)
        assert plain(parts[0].state_dict()) == plain(whole.state_dict())
        if shifts is None:
            found = parts[0].mean().cpu()
            np.testing.assert_array_equal(found, torchframes.frame_stats(frames, mask).mean)


def memmap(path):
    np.save(path / "frames.npy", FRAMES.numpy())
    return np.load(path / "frames.npy", mmap_mode="r")


def one_buffer(_):
    buffer = np.empty(SHAPE[1:], "u2")
    for frame in FRAMES.numpy():
        buffer[...] = frame
        yield buffer


SOURCES = {
    "array": lambda _: FRAMES.numpy(),
    "big-endian": lambda _: FRAMES.numpy().astype(">u2"),
    "flipped": lambda _: FRAMES.numpy()[..., ::-1].copy()[..., ::-1],
    "memmap": memmap,
    "list": lambda _: list(FRAMES),
    "images": lambda _: map(Image.fromarray, FRAMES.numpy()),
    "reused buffer": one_buffer,
}


@pytest.mark.parametrize("name", SOURCES)
def test_kinds_of_source(late, name, tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "CHUNK_BYTES", 3 * FRAMES[0].nbytes)
    monkeypatch.setattr(batches, "VIEWED_BYTES", 4 * FRAMES[0].nbytes)
    for mask, shifts in (None, None), (MASK, SHIFTS), (MASK[0], None), (MASK[:1], None):
        arrays = [None if tensor is None else tensor.numpy() for tensor in (mask, shifts)]
        accumulator = FrameAccumulator(device=late).extend(SOURCES[name](tmp_path), *arrays)
        assert accumulator.sum().device.type == late
        assert_accumulated(accumulator, FRAMES, mask, shifts)


def test_pinned_frames_may_change_at_once_and_a_long_run_shows_progress(late, capsys):
    accumulator, buffer = FrameAccumulator(device=late), late_devices.pinned_copy(FRAMES[0])
    for frame in FRAMES[:4]:
        accumulator.add(buffer.copy_(frame))
    assert_accumulated(accumulator.extend(FRAMES[4:], progress=True), FRAMES)
    assert "7/7" in capsys.readouterr().err


def test_results_and_states_are_copies(device):
    frames = FRAMES.double()
    accumulator = FrameAccumulator(("sum", "min", "max"), device).extend(frames, MASK)
    before, state = plain(accumulator.state_dict()), accumulator.state_dict()
    loaded = FrameAccumulator(device=device).load_state_dict(state)
    merged = FrameAccumulator(("sum", "min", "max"), device).merge(accumulator)
    for tensor in accumulator.sum(), accumulator.min(), accumulator.count, state["total"]:
        tensor.fill_(-1)
    merged.extend(frames)
    assert plain(accumulator.state_dict()) == plain(loaded.state_dict()) == before


def test_in_and_out_of_inference_mode(device):
    accumulator = FrameAccumulator("sum", device)
    with torch.inference_mode():
        accumulator.add(FRAMES[0])
    stack_oracle.assert_sum(accumulator.extend(FRAMES[1:]).sum(), FRAMES)


def test_the_default_device():
    assert FrameAccumulator().device.type == ("cuda" if torch.cuda.is_available() else "cpu")


def fails_halfway(error=OSError):
    yield FRAMES[0]
    raise error("the camera is gone")


def test_ctrl_c_keeps_the_frames_of_a_live_source(device):
    accumulator = FrameAccumulator(device=device).extend(FRAMES[1:])
    with pytest.raises(KeyboardInterrupt):
        accumulator.extend(fails_halfway(KeyboardInterrupt))
    assert_accumulated(accumulator, FRAMES)


REFUSED = {
    "shape": (lambda a: a.add(FRAMES[0].T), ValueError, r"\(16, 3\), but those before had"),
    "stack as a frame": (lambda a: a.add(FRAMES), ValueError, r"shape \(11, 3, 16\)"),
    "frame as a stack": (lambda a: a.extend(FRAMES[0]), ValueError, "time first"),
    "dtype": (lambda a: a.add(FRAMES[0].short()), TypeError, "those before were torch.uint16"),
    "complex": (lambda a: a.add(np.ones((3, 16), "c8")), TypeError, "unsupported dtype"),
    "gradient": (lambda a: a.add(torch.ones(3, 16).requires_grad_()), RuntimeError, "detach"),
    "mask": (lambda a: a.add(FRAMES[0], MASK), ValueError, "does not broadcast"),
    "mask list": (lambda a: a.add(FRAMES[0], [True]), TypeError, "mask must be a tensor"),
    "mask dtype": (lambda a: a.extend(FRAMES, MASK.byte()), TypeError, "torch.bool"),
    "shifts": (lambda a: a.extend(FRAMES, None, SHIFTS[1:]), ValueError, r"shape \(11, 2\)"),
    "few shifts": (lambda a: a.extend(iter(FRAMES), None, SHIFTS[1:]), ValueError, "at least 11"),
    "many masks": (lambda a: a.extend(list(FRAMES[1:]), MASK), ValueError, "has 10 frames"),
    "late shape": (lambda a: a.extend([FRAMES[0], FRAMES[0].T]), ValueError, "those before"),
    "late failure": (lambda a: a.extend(fails_halfway()), OSError, "camera is gone"),
    "image": (lambda a: a.extend(Image.new("RGB", (16, 3))), TypeError, r"one image, not a stack"),
    "path": (lambda a: a.extend("clip.mp4"), TypeError, "an iterable of frames, got str"),
    "merge a state": (lambda a: a.merge(a.state_dict()), TypeError, "load_state_dict"),
    "merge less": (lambda a: a.merge(FrameAccumulator("sum")), ValueError, "other.*tracks only"),
    "merge dtype": (lambda a: a.merge(FrameAccumulator().extend(MASK)), TypeError, "torch.bool"),
    "correction": (lambda a: a.std(-1), ValueError, "0 or more"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_call_changes_nothing(device, name):
    call, error, message = REFUSED[name]
    accumulator = FrameAccumulator(device=device).extend(FRAMES)
    before = plain(accumulator.state_dict())
    with pytest.raises(error, match=message):
        call(accumulator)
    assert plain(accumulator.state_dict()) == before


@pytest.mark.cuda
def test_frames_from_another_device_than_those_before():
    accumulator = FrameAccumulator().extend(FRAMES.cuda())
    with pytest.raises(ValueError, match="on cpu, but those before were on cuda"):
        accumulator.add(FRAMES[0].numpy())
    assert_accumulated(accumulator, FRAMES)


@pytest.mark.parametrize("name", ["sum", "mean", "std", "min", "max"])
def test_there_are_no_statistics_of_no_frames(name):
    accumulator = FrameAccumulator().extend(FRAMES[:0]).extend([]).merge(FrameAccumulator())
    assert accumulator.count == 0
    with pytest.raises(ValueError, match=f"no {name} of no frames"):
        getattr(accumulator, name)()


@pytest.mark.parametrize("track", [(), "median", ("sum", "var"), None, "count", [["sum"]]], ids=str)
def test_a_track_that_is_unknown(track):
    with pytest.raises(ValueError, match="track must be one or more of"):
        FrameAccumulator(track)


def test_a_device_without_kernels():
    with pytest.raises(ValueError, match='must be "cpu" or a CUDA GPU'):
        FrameAccumulator(device="meta")
