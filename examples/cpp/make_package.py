"""Compile the package that `measure.cpp` runs: `python make_package.py camera.pt2`."""

import sys

import torch

import torchframes


class Camera(torch.nn.Module):
    """From RGB frames as a camera lays them out, to a model's input and 8×8 zone brightnesses."""

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        frames = pixels.permute(0, 3, 1, 2)
        return torchframes.preprocess(frames, 224), torchframes.tile_means(frames, grid=8)


if __name__ == "__main__":
    device = torchframes.default_device()
    example = torch.zeros(8, 1080, 1920, 3, dtype=torch.uint8, device=device)
    dynamic = {"pixels": {0: torch.export.Dim("batch", max=8)}}
    print(torchframes.export.compile_package(Camera(), (example,), sys.argv[1], dynamic))
