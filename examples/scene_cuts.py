"""Finds the cuts of a video, and the zones that move in each shot, and plots both."""

import argparse
import itertools
import tempfile
from pathlib import Path

import av
import matplotlib.image
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import pad

import torchframes

ZONES = 9, 16  # rows, columns
OFTEN = 0.15  # a zone is reported if it moves in this share of a shot's frames


def film_three_shots(path: Path) -> Path:
    """Three views of a photograph, of two seconds each. In the second, a box crosses the frame."""
    photo = matplotlib.image.imread(
        Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")
    )
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate=25, width=320, height=180)
        for top, number in itertools.product((150, 420, 0), range(50)):
            picture = photo[top : top + 180, 100:420].copy()
            if top == 420:
                picture[60:100, 40 + 4 * number : 80 + 4 * number] = 255, 128, 0
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        file.mux(stream.encode())
    return path


def compare_neighbors(chunk: Tensor) -> tuple[Tensor, Tensor]:
    """For each frame but the first, its cut score and whether each zone moved. RGB from 0 to 1."""
    counts = torchframes.tile_histograms(chunk, grid=3, bins=64, range=(0, 1))  # (T, 3, 3, 3, 64)
    below = counts.cumsum(-1) / counts.sum(-1, keepdim=True)
    scores = below.diff(dim=0).abs().mean((1, 2, 3, 4))  # the earth mover's distance
    changed = torchframes.tile_differences(chunk[1:], chunk[:-1], grid=ZONES, threshold=0.06)
    return scores, changed.amax(1) > 0.03


def measure(video: torchframes.FrameFile, chunk_frames: int) -> tuple[Tensor, Tensor]:
    """`compare_neighbors` of the whole video. Row i compares the frames i and i + 1."""
    # At one size and scale, the same thresholds suit any resolution and bit depth.
    height, width = video.shape[-2:]
    small = video.preprocess([180 * side // min(height, width) for side in (height, width)])
    # With the overlap, each pair of neighbours lies in exactly one chunk.
    scores, moved = torchframes.map_chunks(
        compare_neighbors, small, chunk_frames=chunk_frames, overlap=1
    )
    return scores, moved


def find_cuts(scores: Tensor, threshold: float) -> list[int]:
    """The first frame of each new shot. Unlike a cut, fast motion raises the nearby scores too."""
    nearby = pad(scores, (5, 5), value=torch.nan).unfold(0, 11, 1)
    usual = nearby.index_fill(1, torch.tensor(5), torch.nan).nanmedian(1).values.nan_to_num(0)
    return [int(index) + 1 for index in (scores > threshold + 4 * usual).nonzero()]


def plot(
    video: torchframes.FrameFile, scores: Tensor, shots: dict[range, Tensor], output: str
) -> None:
    longest = sorted(shots, key=len)[-4:]
    figure = Figure(figsize=(12, 6), layout="constrained")
    rows = figure.add_gridspec(2)
    top, bottom = figure.add_subfigure(rows[0]), figure.add_subfigure(rows[1])
    curve = top.subplots()
    curve.plot(range(1, len(scores) + 1), scores, label="score")
    cuts = [shot.start for shot in shots][1:]
    curve.plot(cuts, [scores[cut - 1] for cut in cuts], "rv", label="cut")
    curve.set(xlabel="Frame", ylabel="Change of the histograms")
    curve.legend()
    panels = bottom.subplots(1, len(longest), squeeze=False)[0]
    extent = 0, video.shape[-1], video.shape[-2], 0
    for panel, shot in zip(panels, sorted(longest, key=lambda shot: shot.start), strict=True):
        panel.imshow(video[shot[len(shot) // 2]].float().mean(0), cmap="gray", extent=extent)
        shares = np.ma.masked_less(shots[shot].numpy(), OFTEN)
        heat = panel.imshow(shares, cmap="plasma", vmin=0, vmax=1, alpha=0.6, extent=extent)
        panel.set(title=f"Frames {shot[0]} to {shot[-1]}", xticks=[], yticks=[])
    bottom.colorbar(heat, ax=panels, label="Share of the frames with motion")
    figure.savefig(output)


def report(path: Path, threshold: float, chunk_frames: int, output: str) -> None:
    video = torchframes.open_frames(path, color="rgb")
    if len(video) < 2:
        raise SystemExit(f"{path} has no two frames to compare")
    scores, moved = measure(video, chunk_frames)

    cuts, times = find_cuts(scores, threshold), video.timestamps
    for cut in cuts:
        print(f"Cut at frame {cut}" + ("" if times is None else f", {times[cut]:.2f} s"))
    shots = {}
    for start, stop in itertools.pairwise([0, *cuts, len(video)]):
        # Leave out the step into the next shot, in which everything changes.
        shares = moved[start : stop - 1].sum(0) / max(stop - 1 - start, 1)
        shots[range(start, stop)] = shares
        moving = (shares >= OFTEN).sum()
        print(f"Frames {start} to {stop - 1}: {moving} of {shares.numel()} zones move")
    plot(video, scores, shots, output)
    print(f"Saved {output}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", nargs="?", type=Path, help="default: a generated one")
    parser.add_argument("--threshold", type=float, default=0.03, help="default: %(default)s")
    parser.add_argument("--chunk-frames", type=int, default=32, help="default: %(default)s")
    parser.add_argument("--output", default="scene_cuts.png", help="default: %(default)s")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = options.video or film_three_shots(Path(folder, "shots.mp4"))
        report(path, options.threshold, options.chunk_frames, options.output)


if __name__ == "__main__":
    main()
