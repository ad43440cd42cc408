"""Many threads share the mode filter and one `Pipeline`, each reusing a buffer, with no lock."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import torchframes

THREADS, FRAMES = 8, 100


def camera(pipeline: torchframes.Pipeline, number: int) -> int:
    buffer, futures = np.empty((1080, 1920), np.uint16), []
    for frame in range(FRAMES):
        buffer[:] = tag = number * FRAMES + frame
        buffer[::7, ::5] = 65535  # specks, which the filter removes
        futures.append((tag, pipeline.submit(buffer)))  # the buffer is free again at once
    return sum(bool((future.result() == tag).all()) for tag, future in futures)


def clean_means(frame: torch.Tensor) -> torch.Tensor:
    return torchframes.tile_means(torchframes.mode_filter(frame, radius=1))


def segmenter(number: int) -> int:
    """Calls the op itself, on a buffer of its own."""
    labels, right = torch.empty(256, 256, dtype=torch.int64), 0
    for frame in range(FRAMES):
        labels[:] = tag = 70_000 + number * FRAMES + frame
        labels[::7, ::5] = 0
        right += bool((torchframes.mode_filter(labels, radius=2) == tag).all())
    return right


def main() -> None:
    with torchframes.Pipeline(clean_means) as pipeline, ThreadPoolExecutor(THREADS) as threads:
        right = sum(threads.map(camera, [pipeline] * THREADS, range(THREADS)))
        print(f"{right} of {THREADS * FRAMES} results went to the right thread")
        right = sum(threads.map(segmenter, range(THREADS)))
        print(f"{right} of {THREADS * FRAMES} masks came back clean")


if __name__ == "__main__":
    main()
