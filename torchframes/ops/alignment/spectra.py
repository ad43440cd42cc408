"""The cross spectrum of frames with a reference, without the noise that they share.

Complex values are held as pairs of floats, since ONNX can do little with complex numbers.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.layout import SPECTRUM_BLOCK
from .frequencies import BANDS, Frequencies, block_means, repeated
from .steps import launch

# No frequency counts as cleaner than white noise with this share of the power would leave it.
NOISE_FLOOR = 3e-3
MOST_COLORED = 8  # shared noise may be this many times stronger in a band than at its weakest
# Among the `col_groups` of `Frequencies`.
UPPER_BANDS, HALVES, UPPER_HALF = slice(BANDS // 2, BANDS), slice(BANDS, None), slice(-1, None)


def _reference_cross(
    spectra: Tensor, reference: Tensor, down: Tensor, right: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The real and imaginary parts of the gradients' cross spectrum, and the Laplacian's gain."""
    (a, b), (c, d), gain = spectra.unbind(-1), reference.unbind(-1), down[1, :, None] + right[1]
    loss = torch.where(gain > 0, 1 / gain, 0)
    return (a * c + b * d).sum(1) * loss, (b * c - a * d).sum(1) * loss, gain


def _reference_blocks(
    spectra: Tensor, reference: Tensor, down: Tensor, right: Tensor, shifts: Tensor
) -> Tensor:
    """For each block, the mean magnitude and value of the cross spectrum.

    Then come its mean and the gain's, once the phases that `shifts` would cause are taken out.
    """
    real, imaginary, gain = _reference_cross(spectra, reference, down, right)
    angles = shifts[:, 0, None, None] * down[0, :, None] + shifts[:, 1, None, None] * right[0]
    cos, sin = angles.cos(), angles.sin()
    turned = real * cos + imaginary * sin, imaginary * cos - real * sin, gain * cos, -gain * sin
    magnitude = (real * real + imaginary * imaginary).sqrt()
    return block_means(torch.stack([magnitude, real, imaginary, *turned], 1))


def _reference_whiten(
    spectra: Tensor, reference: Tensor, down: Tensor, right: Tensor, noise: Tensor, sizes: Tensor
) -> Tensor:
    """The cross spectrum less `noise` times the gain, over the `sizes` of its blocks.

    Opposite rows share their divisor, since cuFFT requires the spectrum of a real signal.
    """
    real, imaginary, gain = _reference_cross(spectra, reference, down, right)
    height, width = gain.shape
    real = real - repeated(noise, 2, SPECTRUM_BLOCK, width) * gain
    sizes = repeated(repeated(sizes, 1, SPECTRUM_BLOCK, height), 2, SPECTRUM_BLOCK, width)
    weights = 2 / (sizes + torch.cat([sizes[:, :1], sizes[:, 1:].flip(1)], 1))
    return torch.stack([real * weights, imaginary * weights], -1)


def _shared_noise(values: Tensor, grid: Frequencies) -> Tensor:
    """For each column of blocks, the power of noise that lies in the same place in both frames.

    That is a sensor's fixed pattern, or a frame's own noise in a mean of frames. Unlike a scene it
    is real at all frequencies, and does not fall with the vertical one. It may fall with the
    horizontal one, as where a microscope's amplifier smooths each line.
    """
    real, imaginary = (grid.row_groups @ values @ grid.col_groups / grid.group_gains).unbind(1)
    highest, next_highest, low_rows, high_rows = real.split([1, 1, 1, 2], 1)
    # Their mean, but nothing where the power falls by half, as a scene's does.
    steady = torch.minimum(highest.lerp(next_highest, 0.5), 3 * highest - 1.5 * next_highest)
    # White noise shows in every quarter of the spectrum that has high frequencies.
    weakest = torch.minimum(high_rows[..., HALVES].amin((1, 2), True), low_rows[..., UPPER_HALF])
    # A very sharp scene that has hardly moved looks much the same, but is not quite real.
    corners = imaginary[:, -2:, UPPER_BANDS]
    moving = torch.maximum(corners.amin(2, True), -corners.amax(2, True)).amax(1, True).relu()
    power = torch.minimum(steady, MOST_COLORED * weakest).sub(moving, alpha=3).relu()
    return power.index_select(2, grid.band)


class SpectrumBlocks(NamedTuple):
    sizes: Tensor  # the mean magnitude, `(T, rows, cols)`
    noise: Tensor  # the power of the shared noise, `(T, 1, cols)`
    turned: Tensor  # the last four parts of `_reference_blocks`


class CrossSpectrum(NamedTuple):
    """That of the frames' gradients, which is about equally large at all frequencies.

    Its transform peaks where the frames' content lies, relative to the reference's. It is worked
    out anew by each step, which is quicker than storing it.
    """

    spectra: Tensor  # of the frames' Laplacians, `(T, channels, H, W // 2 + 1, 2)`
    reference: Tensor  # the same, for all frames or for each
    grid: Frequencies
    uses_kernels: bool

    def _arguments(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.spectra, self.reference, self.grid.down, self.grid.right

    def blocks(self, shifts: Tensor) -> SpectrumBlocks:
        if self.uses_kernels:
            shape = shifts.shape[0], 7, *self.grid.gain.shape
            means = launch("blocks", shape, *self._arguments(), shifts)
        else:
            means = _reference_blocks(*self._arguments(), shifts)
        level = means[:, 0].mean((1, 2), keepdim=True).clamp(min=1e-20)
        sizes = torch.addcmul(means[:, 0], level, self.grid.gain + 1e-12, value=NOISE_FLOOR)
        return SpectrumBlocks(sizes, _shared_noise(means[:, 1:3], self.grid), means[:, 3:])

    def whitened(self, noise: Tensor, sizes: Tensor) -> Tensor:
        if not self.uses_kernels:
            return _reference_whiten(*self._arguments(), noise, sizes)
        shape = sizes.shape[0], *self.spectra.shape[2:]
        return launch("whiten", shape, *self._arguments(), noise, sizes)
