"""A long exposure from the dim, shaken frames of a simulated camera, with its noise map."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import matplotlib.image
import numpy as np
import numpy.typing as npt
from matplotlib.figure import Figure

import torchframes

BRIGHTEST = 12  # photons a pixel in one frame
BLACK_LEVEL = 100
READ_NOISE = 2


def camera(
    scene: npt.NDArray[np.float64], shakes: npt.NDArray[np.int64]
) -> Iterator[npt.NDArray[np.uint16]]:
    rng = np.random.default_rng(1)
    for shake in shakes:
        photons = rng.poisson(np.roll(scene, shake, (0, 1)))
        yield np.rint(photons + rng.normal(BLACK_LEVEL, READ_NOISE, scene.shape)).astype(np.uint16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=400, help="default: %(default)s")
    parser.add_argument("--output", default="long_exposure.png", help="default: %(default)s")
    options = parser.parse_args()

    # Matplotlib ships this public-domain US Navy portrait of Grace Hopper.
    path = Path(matplotlib.get_data_path(), "sample_data/grace_hopper.jpg")
    scene = matplotlib.image.imread(path).mean(-1) * BRIGHTEST / 255
    shakes = np.random.default_rng(0).integers(-6, 7, (options.frames, 2))

    shaken, aligned = torchframes.FrameAccumulator("mean"), torchframes.FrameAccumulator("std")
    for frame, shake in zip(camera(scene, shakes), shakes, strict=True):
        shaken.add(frame)
        aligned.add(frame, shifts=-shake)

    pictures = {
        "One frame": next(camera(scene, 0 * shakes)),
        "Long exposure, shaken": shaken.mean().cpu().numpy(),
        "Long exposure, aligned": aligned.mean().cpu().numpy(),
    }
    figure = Figure(figsize=(14, 4.2), layout="constrained")
    *panels, noise_panel = figure.subplots(1, 4, subplot_kw={"xticks": [], "yticks": []})
    for panel, (title, picture) in zip(panels, pictures.items(), strict=True):
        error = np.sqrt(np.mean((picture - scene - BLACK_LEVEL) ** 2))
        print(f"{title}: an error of {error:.2f} counts")
        panel.imshow(picture, cmap="gray", vmin=BLACK_LEVEL, vmax=BLACK_LEVEL + BRIGHTEST)
        panel.set_title(title)
    noise = noise_panel.imshow(aligned.std(correction=1).cpu(), cmap="inferno")
    noise_panel.set_title("Noise of one frame")
    figure.colorbar(noise, label="standard deviation, in counts")
    figure.savefig(options.output)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
