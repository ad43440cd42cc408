"""`prefetch`."""

import collections
import dataclasses
import time

import late_devices
import numpy as np
import pytest
import torch
from late_devices import linger, tagged
from torchvision import tv_tensors

import torchframes
from torchframes import prefetch


@pytest.mark.parametrize("workers", [0, 2])
def test_prefetch_keeps_a_loaders_order_and_length(late, workers):
    data = torch.utils.data.TensorDataset(tagged(22), torch.arange(22))
    options = {"num_workers": workers, "pin_memory": late == "cuda" and workers > 0}
    batches = prefetch(torch.utils.data.DataLoader(data, 4, **options), late)
    assert len(batches) == 6
    for _ in range(2):
        seen = [linger(frames, 0.01)[:, -1, -1] + labels for frames, labels in batches]
        assert torch.cat(seen).tolist() == list(range(0, 44, 2))
        assert seen[0].device.type == late


@dataclasses.dataclass(frozen=True)
class Sample:
    image: torch.Tensor
    more: object


def test_prefetch_keeps_the_nesting(late):
    image = tv_tensors.Image(torch.ones(3, 4, 4))
    nested = {"stats": torchframes.Stats(*tagged(5)), "names": ["a"], "empty": torch.ones(0)}
    (sample,) = prefetch([Sample(image, collections.UserDict(nested))], late)
    assert (type(sample.image), sample.image.device.type) == (tv_tensors.Image, late)
    assert (sample.more["stats"].max.device.type, sample.more["names"]) == (late, ["a"])
    assert sample.more["stats"].max.unique().item() == 3
    assert nested["stats"].max.is_cpu


def test_prefetch_from_a_loader_that_reuses_its_batch_and_then_fails(late):
    def loader():
        batch = late_devices.pinned_copy(tagged(1))
        yield from (batch.fill_(i) for i in range(9))
        raise OSError("gone")

    seen = []
    with pytest.raises(OSError, match="gone"):
        seen.extend(time.sleep(0.005) or batch.max().item() for batch in prefetch(loader(), late))
    assert seen == list(range(9))
    assert next(iter(prefetch(loader(), late))).max() == 0


@pytest.mark.parametrize("on_device", [False, True])
def test_batches_share_no_memory_with_the_loader(late, on_device):
    frames, labels = torch.zeros(4, device=late if on_device else "cpu"), np.zeros(1)

    def loader():
        for _ in range(6):
            np.add(labels, 1, out=labels)
            yield linger(frames).add_(1), labels

    seen = [(batch.neg_(), label) for batch, label in prefetch(loader(), late)]
    assert [(batch[0].item(), label[0]) for batch, label in seen] == [(-i, i) for i in range(1, 7)]
    assert frames.tolist() == [6] * 4


@pytest.mark.cuda
def test_prefetch_waits_for_what_the_loader_queued():
    batch = torch.zeros(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        batch.cpu()
        loader = (linger(batch, 0.2).fill_(7) for _ in range(1))
        assert [found.tolist() for found in prefetch(loader)] == [[7] * 4]
