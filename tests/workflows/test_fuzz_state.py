"""Every state that an accumulator writes loads, and a malformed one does not."""

import math

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from oracle import DTYPES

from torchframes import FrameAccumulator
from torchframes.workflows.accumulator.saved import STATISTICS

SHAPE = (2, 16)
# Each dtype compiles kernels, so these stand for the two kinds of sums.
FEW_DTYPES = [torch.uint16, torch.float32]
TRACKS = st.just(STATISTICS) | st.sets(st.sampled_from(STATISTICS), min_size=1).map(sorted)


def awkward_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        return torch.tensor([low, low + 1, 0, 1, high // 3, high - 1, high]).to(dtype)
    info = torch.finfo(dtype)
    sizes = [0, info.tiny * info.eps, math.sqrt(info.tiny) / 2e8, 0.1, 1, 1 + info.eps, 1e4]
    sizes += [math.sqrt(info.max), info.max, math.inf, math.nan]
    return torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.float64).to(dtype)


@st.composite
def accumulators(draw, dtypes):
    """After any history of stacks, masks, shifts and merges."""
    values, track = awkward_values(draw(st.sampled_from(dtypes))).unsqueeze(1), draw(TRACKS)
    random = np.random.default_rng(draw(st.integers(0, 999)))
    pairs = random.integers(len(values), size=(2, *SHAPE))  # so that some pixels stay finite
    accumulator = FrameAccumulator(track, "cpu")
    for step in draw(st.lists(st.sampled_from(["add", "mask", "shift", "merge"]), max_size=3)):
        count = draw(st.sampled_from([1, 2, 5, 300]))
        frames = values[np.where(random.random((count, *SHAPE)) < 0.8, *pairs), 0]
        mask = random.random(frames.shape) < 0.5 if step == "mask" else None
        shifts = random.integers(-2, 3, (count, 2)) if step == "shift" else None
        if step == "merge":
            accumulator.merge(FrameAccumulator(device="cpu").extend(frames))
        else:
            accumulator.extend(frames, mask, shifts)
    for _ in range(draw(st.sampled_from([0, 0, 1, 30, 37]))):
        accumulator.merge(accumulator)
    return accumulator


def plain(state):
    """In a form in which NaN equals itself."""
    return {k: repr(v.tolist()) if isinstance(v, torch.Tensor) else v for k, v in state.items()}


def assert_refused(state, message):
    accumulator = FrameAccumulator("max", "cpu").load_state_dict(BEFORE)
    with pytest.raises(ValueError, match=message):
        accumulator.load_state_dict(state)
    assert plain(accumulator.state_dict()) == plain(BEFORE)


BEFORE = dict(version=1, track=["min"], frames=3, dtype="int64", uniform=True)
BEFORE["low"] = torch.tensor([[7]])


@pytest.mark.slow
@settings(max_examples=40)
@given(accumulators(FEW_DTYPES))
def test_any_real_state_loads(accumulator):
    state = accumulator.state_dict()
    assert plain(FrameAccumulator().load_state_dict(state).state_dict()) == plain(state)


def state_of(values, dtype, frames=None):
    """As the documentation describes it, for one pixel, which `frames` leaves masked at times."""
    is_exact = dtype in ("bool", "uint8", "int8", "uint16", "int16")
    pivot = 0 if is_exact or not values else values[0]
    pixel = {"total": sum(v - pivot for v in values)}
    pixel["squares"] = sum((v - pivot) ** 2 for v in values)
    pixel |= {} if is_exact else {"pivot": pivot}
    wide = torch.int64 if is_exact else torch.float64
    fields = {name: torch.tensor([[value]], dtype=wide) for name, value in pixel.items()}
    for name, value in ("low", min(values, default=255)), ("high", max(values, default=0)):
        fields[name] = torch.tensor([[value]], dtype=getattr(torch, dtype))
    if frames or not is_exact:
        fields["count"] = torch.tensor([[len(values)]])
    header = dict(version=1, track=list(STATISTICS), dtype=dtype, uniform=not frames)
    return header | {"frames": frames or len(values)} | fields


LONG = state_of([1, 2], "uint16", 2**30) | {"carries": torch.tensor([[0]])}
BYTES, MASKED = state_of([1, 2, 6], "uint8"), state_of([1, 2, 6], "uint8", 5)
UNUSED, FLOATS = state_of([], "uint8", 5), state_of([1, 2, 6], "float32")


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (FLOATS | {"track": ["sum", "min", "max"]}, r"entries \['squares', 'pivot', 'count'\]"),
        (MASKED | {"uniform": True}, r"entries \['count'\]"),
        (BEFORE | {"frames": True}, "'frames' must be of the type int, got bool"),
        (BEFORE | {"low": BEFORE["low"][:0]}, r"shape \(0, 1\)"),
        (BEFORE | {"low": BEFORE["low"].expand(2**20, 2**20)}, "a value for each pixel"),
        (BEFORE | {"low": BEFORE["low"].to("meta")}, "a value for each pixel"),
        (BEFORE | {"low": BEFORE["low"].to_sparse()}, "a value for each pixel"),
    ],
)
def test_entries_that_no_accumulator_writes(state, message):
    assert_refused(state, message)


@settings(max_examples=100)
@given(st.sampled_from([d for d in DTYPES if d != torch.bfloat16]), st.data())
def test_a_state_by_the_documentation_gives_its_statistics(dtype, data):
    pool = [v for v in awkward_values(dtype).tolist() if abs(v) < 2**20]
    values = data.draw(st.lists(st.sampled_from(pool), min_size=1, max_size=6))
    state = state_of(values, str(dtype).removeprefix("torch."), data.draw(st.sampled_from([0, 9])))
    loaded = FrameAccumulator().load_state_dict(state)
    for name in STATISTICS:
        expected = getattr(np, name)(np.array(values, np.float64))
        assert getattr(loaded, name)().item() == pytest.approx(expected, rel=1e-6, abs=1e-9)


JUNK = st.sampled_from(
    [None, True, False, -1, 0, 1, 2**47, 2**64, 1.0, "", "int8", "sum", [], ["std"], [[]], {}]
) | st.builds(
    lambda shape, value, dtype: torch.full(shape, value).to(dtype),
    st.sampled_from([(1, 1), (1, 1), (1, 1), (), (1,), (0, 1), (1, 2)]),
    st.sampled_from([-(2**63), -1, 0, 1, 2, 5, 41, 2**63 - 1, 0.5, math.inf, math.nan]),
    st.sampled_from([torch.int64, torch.uint8, torch.float64, torch.float32, torch.complex64]),
)
KEYS = st.sampled_from([*FLOATS, "carries", "epoch", 0])


@settings(max_examples=200)
@given(
    st.sampled_from([BYTES, MASKED, UNUSED, LONG, FLOATS, BEFORE]),
    st.dictionaries(KEYS, JUNK, max_size=2),
    st.sets(KEYS, max_size=1),
)
@example(MASKED, {"frames": 2**47}, set())
def test_any_edit_is_refused_or_kept_whole(state, changes, dropped):
    state = {key: value for key, value in (state | changes).items() if key not in dropped}
    try:
        loaded = FrameAccumulator(device="cpu").load_state_dict(state)
    except ValueError:
        assert_refused(state, "the state is damaged|format version|track must be")
        return
    # Saving normalises the sums of squares, which an edit may have left in any range.
    kept, given = (
        {k: v for k, v in plain(each).items() if k not in ("squares", "carries")}
        for each in (loaded.state_dict(), state)
    )
    assert kept == given


def test_squares_that_underflow_are_not_stored_below_zero():
    accumulator, other = (
        FrameAccumulator(device="cpu").load_state_dict(state_of(values, "float64"))
        for values in ([0.0] + [1e-162] * 2000, [1e-162])
    )
    accumulator.merge(other)
    assert accumulator._sums.fields["squares"] < 0
    assert FrameAccumulator().load_state_dict(accumulator.state_dict()).std() == 0
