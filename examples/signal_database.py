"""FFT, low-pass filter and inverse FFT over every slot of a signal database, from file to file."""

import tempfile
from pathlib import Path

import numpy as np
import torch

import torchframes

SLOTS, SAMPLES = 4096, 4096
TONE, HUM, CUTOFF = 100, 1500, 500  # frequency bins


def low_pass(signals: torch.Tensor) -> torch.Tensor:
    spectra = torch.fft.fft(signals)
    spectra[:, CUTOFF:-CUTOFF] = 0
    filtered: torch.Tensor = torch.fft.ifft(spectra)
    return filtered


def strongest_bin(signals: torch.Tensor) -> torch.Tensor:
    bins: torch.Tensor = torch.fft.fft(signals).abs().argmax(1)
    return bins


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        raw, filtered = (
            np.memmap(Path(folder, name), np.complex64, "w+", shape=(SLOTS, SAMPLES))
            for name in ("raw", "filtered")
        )
        turns = 2j * np.pi * np.arange(SAMPLES) / SAMPLES
        raw[:] = np.exp(TONE * turns) + 5 * np.exp(HUM * turns)

        torchframes.map_chunks(low_pass, raw, out=filtered, memory_limit=2**27, progress=True)

        bins = torchframes.map_chunks(strongest_bin, filtered)
    print(f"The strongest bin is {TONE} in {(bins == TONE).float().mean():.0%} of the slots")


if __name__ == "__main__":
    main()
