"""Stored accumulators."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from stack_oracle import assert_accumulated

from torchframes import FrameAccumulator

# Written by the first release. It must stay as it is, and go on loading.
STORED = Path(__file__).parents[1] / "stored" / "accumulator_v1.pt"

FRAMES = (torch.arange(60).view(5, 3, 4) ** 3 % 65536).to(torch.uint16)
MASK = torch.arange(60).view(5, 3, 4) % 7 > 0
EXAMPLES = {"uint16": (FRAMES, None), "masked float32": (FRAMES.float() / 3, MASK)}


@pytest.mark.parametrize("name", EXAMPLES)
def test_version_1_loads_and_goes_on(device, name):
    frames, mask = EXAMPLES[name]
    state = torch.load(STORED, weights_only=True)[name]
    assert state["version"] == 1
    accumulator = FrameAccumulator("sum", device).load_state_dict(state)
    assert_accumulated(accumulator, frames, mask)
    twice = None if mask is None else torch.cat([mask, mask])
    assert_accumulated(accumulator.extend(frames, mask), torch.cat([frames, frames]), twice)


def test_version_1_of_a_long_run(device):
    """FRAMES, 2**35 times over."""
    state = torch.load(STORED, weights_only=True)["long uint16"]
    accumulator = FrameAccumulator(device=device).load_state_dict(state)
    assert torch.equal(accumulator.sum().cpu(), FRAMES.long().sum(0) * 2**35)
    assert torch.equal(accumulator.std().cpu(), FRAMES.double().std(0, correction=0).float())


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_state_goes_to_another_device_and_back(device, name, tmp_path):
    frames, mask = EXAMPLES[name]
    accumulator = FrameAccumulator(device=device).extend(frames.mT.contiguous().mT, mask)
    for target in "cpu", device:
        torch.save(accumulator.state_dict(), tmp_path / "state")
        accumulator = FrameAccumulator(device=target)
        accumulator.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
        assert_accumulated(accumulator, frames, mask)


def test_an_empty_state_empties_an_accumulator():
    accumulator = FrameAccumulator().extend(FRAMES)
    accumulator.load_state_dict(FrameAccumulator("max").state_dict())
    assert (accumulator.count, accumulator.track) == (0, ("max",))
    assert torch.equal(accumulator.add(MASK[0]).max().cpu(), MASK[0])


def test_pickles_and_copies(device):
    accumulator = FrameAccumulator(device=device).extend(FRAMES[:4])
    for duplicate in pickle.loads(pickle.dumps(accumulator)), copy.copy(accumulator):
        assert duplicate.device == accumulator.device
        assert_accumulated(duplicate.add(FRAMES[4]), FRAMES)
    assert_accumulated(accumulator, FRAMES[:4])


def test_a_pickle_from_a_gpu_that_is_not_here():
    accumulator = FrameAccumulator(device="cpu").extend(FRAMES)
    pickled = pickle.dumps(accumulator, 0).replace(b"Vcpu\n", b"Vcuda:99\n", 1)
    assert b"cuda:99" in pickled
    assert_accumulated(pickle.loads(pickled), FRAMES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2, but this release reads version 1"),
        ({"version": None}, "version None"),
        ({"version": True}, "version True"),
        ({"track": ["median"]}, "track must be"),
        ({"frames": -1}, "counts -1 frames"),
        ({"frames": 0}, "holds 0 frames"),
        ({"frames": 5.0}, "'frames' must be of the type int"),
        ({"dtype": "complex64"}, "of 'complex64'"),
        ({"uniform": False}, "'count' must be of the type Tensor, got nothing"),
        ({"squares": None}, "'squares' must be of the type Tensor"),
        ({"total": torch.zeros(3, 4)}, "'total' is torch.float32"),
        ({"high": FRAMES[0].T}, r"shape \(4, 3\)"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_state_changes_nothing(change, message):
    accumulator = FrameAccumulator().extend(FRAMES[:2])
    with pytest.raises(ValueError, match=message):
        accumulator.load_state_dict(FrameAccumulator().extend(FRAMES).state_dict() | change)
    assert_accumulated(accumulator, FRAMES[:2])


def test_a_state_that_is_no_dict():
    with pytest.raises(TypeError, match=r"from state_dict\(\), got str"):
        FrameAccumulator().load_state_dict("state.pt")
