"""A DataLoader's workers smooth speckled label masks, and `prefetch` uploads the batches."""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchframes

SAMPLES, SPECKLED = 32, 0.1


def patches() -> Tensor:
    labels = torch.arange(16).view(4, 4) * 5000  # labels may have any values
    return labels.repeat_interleave(64, 0).repeat_interleave(64, 1)


class Segmentations(torch.utils.data.Dataset[dict[str, Tensor]]):
    """Stands for a data set whose masks came from a model, with some pixels wrong."""

    def __init__(self, truth: Tensor, transform: v2.Compose) -> None:
        self.truth, self.transform = truth, transform

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        noise, shape = torch.Generator().manual_seed(index), self.truth.shape
        image = torch.randint(256, (3, *shape[-2:]), generator=noise, dtype=torch.uint8)
        is_wrong = torch.rand(shape, generator=noise) < SPECKLED
        mask = torch.where(is_wrong, self.truth.max() + 1, self.truth)
        # The types tell the transforms which is which: only a `Mask` is smoothed.
        sample: dict[str, Tensor] = self.transform(
            {"image": tv_tensors.Image(image), "mask": tv_tensors.Mask(mask)}
        )
        return sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", nargs="?", type=Path, help="default: a generated mask")
    path = parser.parse_args().labels
    truth = torchframes.open_frames(path, palette="indices")[0].long() if path else patches()

    transform = v2.Compose(  # runs in the workers, on the CPU
        [
            torchframes.transforms.ModeFilter(radius=2),
            v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True),
        ]
    )
    loader = torch.utils.data.DataLoader(Segmentations(truth, transform), 8, num_workers=2)

    wrong = 0
    for batch in torchframes.prefetch(loader):
        masks = batch["mask"]
        wrong += int((masks != truth.to(masks.device)).sum())
    share = wrong / (SAMPLES * truth.numel())
    print(f"{SAMPLES} masks on {masks.device}: {share:.2%} of the pixels are still wrong")


if __name__ == "__main__":
    main()
