"""`estimate_shifts`: how far each frame must move to land on a reference frame.

Plain phase correlation weights all frequencies equally. Patterns that stay in place, such as the
frame's border, codec blocks and hot pixels, then outweigh the scene and pull the shift to 0. So we
correlate image gradients, which are 0 at the border and at unused pixels. The gradients are
clamped, their spectrum is whitened only halfway, and the highest frequencies are attenuated.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..common import checks, registry, stacks, stats
from ..common.batching import Dims, batch_first
from ..common.checks import known, shown

# Gradients are clamped at this multiple of the frame's mean, so a hot pixel counts as one edge.
STEEPEST = 4
BLUR = 1.2  # the sigma of the Gaussian that smooths the correlation, in pixels
# Scores within this fraction of the peak count as a tie, since rounding could reorder them.
FLOAT32_TIE, FLOAT64_TIE = 2**-17, 2**-40
# The most pixels that are matched at a time. Each needs about 80 bytes of working memory.
CPU_PIXELS, GPU_PIXELS = 2**18, 2**22


def _check(
    frames: Tensor,
    reference: Tensor,
    mask: Tensor | None,
    reference_mask: Tensor | None,
    narrow: bool,
) -> bool:
    """Check the arguments, and return whether `frames` is a single frame."""
    for name, tensor in ("frames", frames), ("reference", reference):
        checks.check_strided(name, tensor)
    checks.check_frames(frames.shape, frames.dtype)
    is_single = frames.dim() == reference.dim()
    shape = frames.shape if is_single else frames.shape[1:]
    pairs = zip(shape, reference.shape, strict=False)
    if len(shape) != reference.dim() or len(shape) < 2 or any(known(a != b) for a, b in pairs):
        raise ValueError(
            f"reference has the shape {shown(reference.shape)} and frames {shown(frames.shape)}, "
            "but frames must be one frame of the reference's shape (..., H, W) or a stack of them; "
            "pass a reference such as frames[0]"
        )
    checks.check_frames(reference.shape, reference.dtype)
    checks.check_channels_first(reference.shape, narrow)
    checks.check_device("reference", reference, frames)
    if mask is not None:
        checks.check_mask(mask, frames)
    if reference_mask is not None:
        try:
            checks.check_mask(reference_mask, reference)
        except (TypeError, ValueError) as error:
            raise type(error)(str(error).replace("mask", "reference_mask")) from None
    return is_single


def _planes(stack: Tensor, mask: Tensor | None) -> Tensor:
    """The stack as `(T, channels, H, W)` floats of enough precision, with NaN where masked out."""
    fits = stack.dtype.itemsize < 4 or stack.dtype is torch.float32
    values = stack.float() if fits else stats.widen_to_float(stack)
    values = values if mask is None else torch.where(mask, values, torch.nan)
    return values.unsqueeze(1).flatten(1, -3).contiguous()


def _slope_spectra(planes: Tensor) -> Tensor:
    """The Fourier transforms of the clamped vertical and horizontal gradients."""
    pad = torch.nn.functional.pad
    down = pad(planes[..., 1:, :] - planes[..., :-1, :], (0, 0, 0, 1))
    right = pad(planes[..., 1:] - planes[..., :-1], (0, 1))
    slopes = torch.cat([down, right], 1).nan_to_num(0, 0, 0)
    del down, right
    cap = STEEPEST * slopes.abs().mean((1, 2, 3), keepdim=True)
    slopes = (slopes / cap.clamp(min=torch.finfo(cap.dtype).tiny)).clamp(-1, 1)
    spectra: Tensor = torch.fft.rfft2(slopes.float())
    return spectra


def _conjugate(values: Tensor) -> Tensor:
    """The complex conjugate. Decomposition loses `conj`'s flag, and ONNX lacks `conj_physical`."""
    real, imaginary = torch.view_as_real(values).unbind(-1)
    return torch.complex(real, -imaginary)


def _offsets(size: int, device: torch.device) -> Tensor:
    """The signed shift that each index of a circular correlation means: 0, 1, ..., -2, -1."""
    places = torch.arange(size, device=device)
    return torch.where(places > size // 2, places - size, places)


def _peak(scores: Tensor, distances: Tensor, tie: float) -> Tensor:
    """The index of the best score. In a tie, as on a stripe or flat frame, the least shift wins."""
    is_best = scores >= scores.amax(1, keepdim=True) * (1 - tie)
    return torch.where(is_best, distances, torch.inf).argmin(1)


def _profile_spectrum(planes: Tensor, across: int) -> Tensor:
    """The Fourier transform of the sums of each row, or of each column."""
    profile = stats.widen_to_float(planes.sum((1, across)))
    spectrum: Tensor = torch.fft.fft(profile - profile.mean(1, keepdim=True))
    return spectrum


def _matcher(reference: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that finds the shifts of frames. Both it and this one take `_planes`."""
    height, width = reference.shape[-2:]
    rows, cols = _offsets(height, reference.device), _offsets(width, reference.device)
    squares = (rows.float() / height)[:, None] ** 2 + (cols[: width // 2 + 1].float() / width) ** 2
    fading = (-2 * (math.pi * BLUR) ** 2 * squares).exp()
    distances = (rows.float()[:, None] ** 2 + cols.float() ** 2).flatten()
    spectra = _slope_spectra(reference)
    profiles = {across: _profile_spectrum(reference, across) for across in (2, 3)}

    def by_slopes(planes: Tensor) -> Tensor:
        # ONNX cannot sum complex numbers, or scale them by real ones.
        parts = torch.view_as_real(spectra * _conjugate(_slope_spectra(planes))).sum(1)
        weights = fading * torch.view_as_complex(parts).abs().clamp(min=1e-30).rsqrt()
        cross = torch.view_as_complex(parts * weights[..., None])
        best = _peak(torch.fft.irfft2(cross, (height, width)).flatten(1), distances, FLOAT32_TIE)
        row = best // width  # ONNX has no remainder by a dynamic size
        return torch.stack([rows[row], cols[best - row * width]], 1)

    def by_rolling(planes: Tensor) -> tuple[Tensor, Tensor]:
        """The circular shift that the sums of rows and columns suggest, and whether it is exact."""
        moves, rolled = [], planes
        for dim, across, offsets in (2, 3, rows), (3, 2, cols):
            size, own = planes.shape[dim], _profile_spectrum(planes, across)
            # ONNX Runtime infers the wrong length for `irfft` to a dynamic size.
            scores = torch.view_as_real(torch.fft.ifft(profiles[across] * _conjugate(own)))[..., 0]
            moves.append(offsets[_peak(scores, offsets.abs().float(), FLOAT64_TIE)])
            origins = offsets - moves[-1][:, None]
            origins = torch.where(origins < 0, origins + size, origins)
            rolled = rolled.gather(dim, origins[:, None].unsqueeze(across).expand(planes.shape))
        return torch.stack(moves, 1), (rolled == reference).flatten(1).all(1, keepdim=True)

    def match(planes: Tensor) -> Tensor:
        # Gradients miss the seam of a circularly shifted frame, which may be the only feature of a
        # tiny or flat one. So an exact circular shift takes precedence.
        shifts, (rolls, is_roll) = by_slopes(planes), by_rolling(planes)
        return torch.where(is_roll, rolls, shifts)

    return match


class Reference:
    """A reference frame with its spectra, computed once for frames that come in many chunks."""

    def __init__(self, frame: Tensor, mask: Tensor | None, narrow: bool = False) -> None:
        _check(frame, frame, None, mask, narrow)
        self._match = _matcher(_planes(frame[None], mask))
        self._step = max(1, (CPU_PIXELS if frame.is_cpu else GPU_PIXELS) // frame.numel())

    def shifts(self, stack: Tensor, mask: Tensor | None) -> Tensor:
        shifts = stack.new_empty((len(stack), 2), dtype=torch.int64)
        use = stacks.expand_mask(mask, stack)
        for start in range(0, len(stack), self._step):
            part = slice(start, start + self._step)
            shifts[part] = self._match(_planes(stack[part], None if use is None else use[part]))
        return shifts


def _estimate(
    frames: Tensor,
    reference: Tensor,
    mask: Tensor | None = None,
    reference_mask: Tensor | None = None,
    narrow: bool = False,
) -> Tensor:
    is_single = _check(frames, reference, mask, reference_mask, narrow)
    stack = frames[None] if is_single else frames
    if stack.numel():
        shifts = Reference(reference, reference_mask, narrow).shifts(stack, mask)
    else:
        shifts = stack.new_zeros((len(stack), 2), dtype=torch.int64)
    return shifts[0].clone() if is_single else shifts


def _reference(
    frames: Tensor,
    reference: Tensor,
    mask: Tensor | None = None,
    reference_mask: Tensor | None = None,
    narrow: bool = False,
) -> Tensor:
    """Match all frames at once, since a graph cannot loop over a dynamic number of them."""
    is_single = _check(frames, reference, mask, reference_mask, narrow)
    if known(frames.numel() == 0):
        return torch.zeros_like(_fake(frames, reference, narrow=narrow))
    match = _matcher(_planes(reference[None], reference_mask))
    return match(_planes(frames[None], mask))[0] if is_single else match(_planes(frames, mask))


def _fake(
    frames: Tensor,
    reference: Tensor,
    mask: Tensor | None = None,
    reference_mask: Tensor | None = None,
    narrow: bool = False,
) -> Tensor:
    is_single = _check(frames, reference, mask, reference_mask, narrow)
    return frames.new_empty((2,) if is_single else (frames.shape[0], 2), dtype=torch.int64)


def _batched(info: Any, dims: Dims, *arguments: Any) -> tuple[Tensor, int]:
    size, tensors, narrow = info.batch_size, arguments[:4], arguments[4]
    op = functools.partial(torch.ops.torchframes._estimate_shifts, narrow=narrow)
    fake = functools.partial(_fake, narrow=narrow)
    batches = [t if t is None else batch_first(t, dims[i], size) for i, t in enumerate(tensors)]
    if size == 0:
        frames, reference = (t.new_empty(t.shape[1:]) for t in batches[:2] if t is not None)
        return batch_first(fake(frames, reference), None, 0), 0
    samples: list[list[Any]] = [[t if t is None else t[i] for t in batches] for i in range(size)]
    if all(dim is None for dim in dims[1:]) and fake(*samples[0]).dim() == 1:
        return op(batches[0], *tensors[1:]), 0
    return torch.stack([op(*sample) for sample in samples]), 0


# This is an op so that a graph holds a single call, which can loop over any number of frames in
# bounded memory.
registry.define(
    "_estimate_shifts(Tensor frames, Tensor reference, Tensor? mask=None,"
    " Tensor? reference_mask=None, bool narrow=False) -> Tensor",
    compiled=_estimate,
    reference=_reference,
    fake=_fake,
    batched=_batched,
    backward=None,
)


def estimate_shifts(
    frames: Tensor,
    reference: Tensor,
    mask: Tensor | None = None,
    reference_mask: Tensor | None = None,
    narrow: bool = False,
) -> Tensor:
    """Find the whole-pixel shift that lands each frame on `reference`, by phase correlation.

    Channels share a shift. NaN and infinite pixels are not used, and a flat frame gives 0.

    Args:
        frames: `(T, ..., H, W)` with any strides, or one frame of the reference's shape.
        reference: `(..., H, W)`, of any frame dtype.
        mask: Bools that broadcast to the frames; true means "use".
        reference_mask: The same for the reference.
        narrow: True if the frames really are at most 4 pixels wide, and not channels-last.

    Returns:
        Int64 `(T, 2)`, or `(2,)` for one frame: pixels down and right, up to half the frame's size.
        `accumulate_` takes them as `shifts`.

    Example:
        >>> scene = torch.rand(32, 32)
        >>> torchframes.estimate_shifts(scene.roll((2, -3), (0, 1)), scene)
        tensor([-2,  3])
    """
    if not torch.jit.is_scripting():
        checks.check_tensors(frames=frames, reference=reference, mask=mask)
        checks.check_flag("narrow", narrow)
        if reference_mask is not None:
            checks.check_tensors(reference_mask=reference_mask)
    shifts: Tensor = torch.ops.torchframes._estimate_shifts(
        frames.detach(), reference.detach(), mask, reference_mask, narrow
    )
    return shifts
