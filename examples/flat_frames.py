"""Frames of 240×120 in one flat array, of which 4 consecutive ones are needed at a time."""

import numpy as np
import torch

import torchframes

COUNT, SHAPE, WINDOW = 3000, (120, 240), 4


def brightness(frames: torch.Tensor) -> torch.Tensor:
    """One value for each window."""
    return torchframes.tile_means(torchframes.window_mean(frames, WINDOW), 1).flatten()


def main() -> None:
    flat = np.random.default_rng(0).integers(100, size=COUNT * SHAPE[0] * SHAPE[1], dtype=np.uint8)
    frames = torchframes.as_frames(flat, shape=SHAPE)  # a view
    frames[COUNT // 2] += 100  # a flash

    # All at once: the overlap gives each chunk the frames that its first windows need.
    levels = torchframes.map_chunks(brightness, frames, overlap=WINDOW - 1, memory_limit=2**27)
    flash = int(levels.diff().argmax()) + WINDOW
    print(f"{len(levels)} windows; the flash is at frame {flash}")

    # Frame by frame, as they would come from a camera.
    ring = torchframes.FrameRing(WINDOW)
    for frame in frames[flash - 9 : flash + 1]:
        ring.push(frame)
    print(f"Its window has the level {brightness(ring.window()).item():.1f}")


if __name__ == "__main__":
    main()
