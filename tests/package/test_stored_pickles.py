"""Objects that version 0.1 pickled or scripted must load, and give the same results, for good.

Never remake these files. They hold results of `FRAMES` and `MASK`, and transforms with the
arguments that `check_transforms` gives to the oracles.
"""

import pickle
from pathlib import Path

import mode_oracle
import numpy as np
import oracle
import pytest
import scripting
import stack_oracle
import torch
from torchvision import tv_tensors

from torchframes import FrameAccumulator, Stats

STORED = Path(__file__).parents[1] / "stored"
FRAMES = (torch.arange(240).view(5, 6, 8) ** 3 % 251).to(torch.uint8)
MASK = torch.arange(48).view(6, 8) % 7 > 0


def unpickle(name):
    return pickle.loads((STORED / f"{name}_v1.pickle").read_bytes())


def load_sequentials():
    return torch.load(STORED / "transforms_v1_sequential.pt", weights_only=False)


def check_transforms(transforms, device="cpu"):
    def run(name):
        result = transforms[name].to(device)(FRAMES.to(device))
        return result.cpu() if torch.is_tensor(result) else Stats(*(part.cpu() for part in result))

    oracle.assert_means(run("TileMeans"), oracle.tile_stats(FRAMES, (2, 3), mask=MASK)[0], FRAMES)
    oracle.assert_stats(run("TileStats"), oracle.tile_stats(FRAMES, None, (4, 3), MASK, 1), FRAMES)
    oracle.assert_stats(run("FrameStats"), stack_oracle.frame_stats(FRAMES, MASK, 1), FRAMES)
    oracle.assert_means(run("WindowMean"), stack_oracle.window_mean(FRAMES, 3), FRAMES)
    np.testing.assert_array_equal(run("ModeFilter"), mode_oracle.mode_filter(FRAMES, 2, 6, 2, 27))


@pytest.mark.parametrize(
    ("name", "frames", "mask"),
    [("uint8", FRAMES, None), ("masked float32", FRAMES.float() / 3, MASK)],
    ids=["uint8", "masked float32"],
)
def test_a_pickled_accumulator_loads_and_goes_on(name, frames, mask):
    accumulator = unpickle("accumulators")[name]
    assert type(accumulator) is FrameAccumulator
    stack_oracle.assert_accumulated(accumulator, frames, mask)
    accumulator.extend(frames[:2], mask)
    stack_oracle.assert_accumulated(accumulator, torch.cat([frames, frames[:2]]), mask)


def test_pickled_stats():
    stats = unpickle("stats")
    assert type(stats) is Stats
    oracle.assert_stats(stats, oracle.tile_stats(FRAMES, 2), FRAMES)


def test_pickled_transforms(device):
    check_transforms(unpickle("transforms"), device)


def test_transforms_saved_inside_a_model(device):
    check_transforms(load_sequentials(), device)


@scripting.required
def test_scripted_transforms(device):
    loaded = torch.jit.load(STORED / "transforms_v1_scripted.pt")
    check_transforms(dict(loaded.named_children()), device)


@pytest.mark.parametrize("copy", scripting.COPIES)
def test_loaded_transforms_can_be_saved_again(copy):
    check_transforms({name: copy(model) for name, model in load_sequentials().items()})


def test_loaded_transforms_have_every_attribute_of_new_ones():
    for name, loaded in unpickle("transforms").items():
        new = type(loaded)(2) if name == "WindowMean" else type(loaded)()
        assert {key for key in vars(new) if not key.startswith("_")} <= set(vars(loaded))
        assert repr(loaded).startswith(name)


def test_a_loaded_transform_keeps_the_scale_of_an_integer_video():
    means = unpickle("transforms")["WindowMean"](tv_tensors.Video(FRAMES[:, None]))
    oracle.assert_means(means[:, 0], stack_oracle.window_mean(FRAMES, 3), FRAMES)
