"""The results of `FrameFile.map` and `FrameFile.preprocess`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.interop import DTYPES
from ..ops.common.checks import check_channels_first
from ..ops.preprocess.function import preprocess
from ..streaming.device_transfer import open_transfer
from ..streaming.sources import FrameSpec
from .file_reading import Chunks, Conversion, Reading, in_parts, read_chunks, read_file
from .frame_file import FrameFile


class MappedFile(FrameFile):
    """Another file's frames, after a function.

    Args:
        base: The other file.
        fn: Takes a chunk, or with `on_planes` its luma and its chroma.
        spec: That of one frame of the result, if it is known. `fn` then only reads its chunk.
    """

    def __init__(
        self, base: FrameFile, fn: Callable[..., Tensor], spec: FrameSpec | None, on_planes: bool
    ) -> None:
        super().__init__(base._reader, base._numbers)
        self._base, self._fn, self._known, self._on_planes = base, fn, spec, on_planes
        self.color_range = self.pixel_format = None

    @functools.cached_property
    def _spec(self) -> FrameSpec:
        if self._known is not None:
            return self._known
        blank = torch.zeros(1, *self._base.shape, dtype=self._base.dtype, device="cpu")
        try:
            return FrameSpec.of(self._apply(blank)[0])
        except RuntimeError:  # `fn` may hold tensors on the GPU
            return FrameSpec.of(self._apply(blank.to(open_transfer(None).device))[0])

    @property
    def is_color(self) -> bool:
        has_colors = len(self.shape) > 2 and self.shape[-3] in (3, 4)
        return has_colors and (self._on_planes or self._base.is_color)

    def _check_layout(self) -> None:
        """`preprocess` has checked the other file's, and `map` may be what puts it right."""

    def _pick(self, numbers: Any) -> FrameFile:
        return MappedFile(self._base._pick(numbers), self._fn, self._known, self._on_planes)

    @property
    def _is_mapped(self) -> bool:
        return True

    def choose_decoder(self, device: Any = None) -> tuple[str, str]:
        if self._on_planes:
            return self._base._choose_decoder(device, wants_planes=True)
        return self._base.choose_decoder(device)

    @torch.no_grad()
    def _apply(self, chunk: Tensor) -> Tensor:
        result = self._fn(chunk)
        if not isinstance(result, Tensor):
            raise TypeError(f"fn must return a tensor, got {type(result).__name__}")
        if result.shape[:1] != chunk.shape[:1]:
            raise ValueError(
                f"fn must keep the number of frames, but made {tuple(result.shape)} of a chunk of "
                f"the shape {tuple(chunk.shape)}; map_chunks takes any function"
            )
        if result.device != chunk.device:
            raise ValueError(f"fn must return a tensor on {chunk.device}, got {result.device}")
        return result

    def _chunks(self, reading: Reading) -> Chunks:
        spec = self._known
        if spec is not None and self._on_planes:
            yield from read_file(self._base, reading, Conversion(self._fn, spec.nbytes))
            return
        chunks = read_chunks(self._base, reading, by_frame=True, copy=spec is None)
        with contextlib.closing(chunks):
            for chunk in chunks:
                yield from map(
                    self._apply, in_parts(chunk, spec.nbytes, reading) if spec else [chunk]
                )

    def __repr__(self) -> str:
        return f"{self._base!r}.{'preprocess' if self._known else 'map'}(...)"


def _preprocess(options: dict[str, Any], frames: Tensor, chroma: Tensor | None = None) -> Tensor:
    return preprocess(frames, chroma=chroma, **options)


def preprocessed(file: FrameFile, options: dict[str, Any]) -> FrameFile:
    """`options` are the op's. Its checks run now, on frames that hold no pixels."""
    file._check_layout()
    for name, dims in ("crop", 1), ("flip", 0):
        if options[name] is not None and torch.as_tensor(options[name]).dim() > dims:
            raise ValueError(
                f"{name} must be one for all of a file's frames; read them, and give "
                "torchframes.preprocess one for each"
            )
        if isinstance(options[name], Tensor):
            options[name] = options[name].tolist()
    given = {name: value for name, value in options.items() if value is not None}
    planes = None if file._is_mapped else file._reader.planes
    if planes is None and file.format == "video" and not file._is_mapped:
        reader, tags = file._reader.as_shown()
        file, given = FrameFile(reader, file._numbers), tags | given
    check_channels_first(file.shape, given["narrow"])
    blanks: Any = [torch.empty(1, *file.shape, dtype=file.dtype, device="meta")]
    if planes is not None:
        packed = torch.empty(1, planes.length, dtype=DTYPES[planes.dtype.name], device="meta")
        blanks, given = planes.split(packed), planes.tags | given
    fn = functools.partial(_preprocess, given | {"narrow": True})
    result = fn(*blanks)
    spec = FrameSpec(tuple(result.shape[1:]), result.dtype, torch.device("cpu"))
    return MappedFile(file, fn, spec, planes is not None)
