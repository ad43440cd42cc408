"""A DataLoader takes tile means, and `prefetch` feeds a scripted and a compiled model."""

import torch
from torch import nn

import torchframes


class Images(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    transform = torchframes.transforms.TileMeans(grid=16)  # runs in the workers, on the CPU

    def __len__(self) -> int:
        return 96

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        noise = torch.Generator().manual_seed(index)
        image = torch.randint(256, (3, 480, 640), generator=noise, dtype=torch.uint8)
        return self.transform(image), index % 10


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = torchframes.transforms.TileMeans(grid=4), nn.Flatten(), nn.Linear(3 * 4 * 4, 10)
    model = nn.Sequential(*layers).to(device)
    scripted, compiled = torch.jit.script(model), torch.compile(model, fullgraph=True)

    loader, seen = torch.utils.data.DataLoader(Images(), batch_size=16, num_workers=2), 0
    for means, labels in torchframes.prefetch(loader, device):
        torch.testing.assert_close(scripted(means), compiled(means), rtol=1e-4, atol=1e-3)
        seen += len(labels)
    print(f"The scripted and compiled models agree on {seen} images, on {device}")


if __name__ == "__main__":
    main()
