"""Many threads share one `Pipeline`, each with a buffer that it reuses, and with no lock."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import torchframes

THREADS, FRAMES = 8, 100


def main() -> None:
    def camera(number: int) -> int:
        buffer, futures = np.empty((1080, 1920), np.uint16), []
        for frame in range(FRAMES):
            buffer[:] = tag = number * FRAMES + frame
            futures.append((tag, pipeline.submit(buffer)))  # the buffer is free again at once
        return sum(bool((future.result() == tag).all()) for tag, future in futures)

    with torchframes.Pipeline(torchframes.tile_means) as pipeline, ThreadPoolExecutor() as threads:
        right = sum(threads.map(camera, range(THREADS)))
    print(f"{right} of {THREADS * FRAMES} results went to the right thread")


if __name__ == "__main__":
    main()
