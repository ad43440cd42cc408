"""The main job, for an interpreter that has torchframes installed and no test dependencies.

It writes `frames.npy` to the working folder, and prints where the package is.
"""

import numpy as np
import torch

import torchframes

pixels = np.random.default_rng(0).integers(256, size=(5, 64, 96), dtype=np.uint8)
frames = torch.from_numpy(pixels)
np.save("frames.npy", pixels)

means = pixels.reshape(5, 32, 2, 32, 3).mean((2, 4)).astype(np.float32)
np.testing.assert_array_equal(torch.ops.torchframes.tile_means(frames), means)

exposure = torchframes.FrameAccumulator(track="sum").extend(torchframes.open_frames("frames.npy"))
np.testing.assert_array_equal(exposure.sum().cpu(), pixels.sum(0))

labels = torch.full((9, 9), 3, dtype=torch.uint8)
labels[4, 4] = 7
np.testing.assert_array_equal(torchframes.mode_filter(labels), np.full((9, 9), 3))

print(torchframes.__file__)
