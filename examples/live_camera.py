"""A live loop: a kernel reads each pinned frame in place and writes zone means for the CPU."""

import statistics
import time

import torch

import torchframes

FRAMES = 60
ZONES = 32


def grab(frame: torch.Tensor, number: int) -> None:
    """Stands for a camera's driver, which fills a buffer: a lamp moves along the diagonal."""
    rows, cols = (size // ZONES for size in frame.shape)
    zone = number % ZONES
    frame.fill_(20)[zone * rows :, zone * cols :][:rows, :cols] = 250


def main() -> None:
    frame = torchframes.pinned_empty((2048, 4096), torch.uint8)
    means = torchframes.pinned_empty((ZONES, ZONES), torch.float32)
    frame_view, means_view = torchframes.device_view(frame), torchframes.device_view(means)

    found, seconds = 0, []
    for number in range(FRAMES):
        grab(frame, number)
        start = time.perf_counter()
        torchframes.tile_means(frame_view, ZONES, out=means_view)
        if frame_view.is_cuda:  # before the means are read, or the frame is filled again
            torch.cuda.current_stream().synchronize()
        seconds.append(time.perf_counter() - start)
        found += divmod(int(means.argmax()), ZONES) == (number % ZONES, number % ZONES)

    print(f"The lamp was found in {found} of {FRAMES} frames")
    print(f"{statistics.median(seconds) * 1e6:.0f} µs a frame on {frame_view.device}")


if __name__ == "__main__":
    main()
