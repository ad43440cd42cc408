"""Moves torchvision's masks, boxes and key points to match a resized or preprocessed image.

A resize is described by the `Edges` of its rows and of its columns. Torchvision is imported only
when one of its tensors is given, so it stays optional.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .preprocessing import fit_axis

# Pixel i of the result covers the input from edges[i] up to edges[i + 1]. They must increase.
Edges = Sequence[float]


def resize(annotation: Any, rows: Edges, cols: Edges) -> Any:
    """A `Mask`, `BoundingBoxes` or `KeyPoints` of the same type and dtype, for the new image."""
    from torchvision import tv_tensors

    if isinstance(annotation, tv_tensors.Mask):
        labels = annotation.view_as(annotation)  # a plain view, which torch.compile can trace
        return _centre_pixels(labels, rows, cols).as_subclass(type(annotation))

    values = annotation.as_subclass(Tensor)
    coordinates = values.to(torch.float32 if values.is_mps else torch.float64)
    if isinstance(annotation, tv_tensors.KeyPoints):
        moved = _move_points(coordinates, rows, cols)
    elif tv_tensors.is_rotated_bounding_format(annotation.format):
        moved = _move_rotated_boxes(coordinates, annotation, rows, cols)
    else:
        corners = _convert(coordinates, annotation.format, "XYXY")
        moved = _convert(_move_points(corners, rows, cols), "XYXY", annotation.format)
    if not values.is_floating_point():
        # Integers are truncated, as in torchvision. A rounding error must not turn 3 into 2.
        moved = moved.round(decimals=8)
    return tv_tensors.wrap(moved.to(values.dtype), like=annotation, canvas_size=_size(rows, cols))


def _size(rows: Edges, cols: Edges) -> tuple[int, int]:
    return len(rows) - 1, len(cols) - 1


def _centre_pixels(mask: Tensor, rows: Edges, cols: Edges) -> Tensor:
    """Each new pixel takes the label at its centre, so labels are never blended."""
    for dim, edges in (-2, rows), (-1, cols):
        bounds = torch.tensor(edges, dtype=torch.float64, device="cpu")
        centres = ((bounds[:-1] + bounds[1:]) / 2).long()
        mask = mask.index_select(dim, centres.to(mask.device))
    return mask


def _move_along_axis(positions: Tensor, edges: Edges) -> Tensor:
    """Map coordinates to the resized axis: edge i goes to i, and the rest is interpolated."""
    bounds = positions.new_tensor(edges)
    inside = positions.clamp(edges[0], edges[-1]).contiguous()
    pixel = torch.bucketize(inside, bounds[1:-1], right=True)
    # The last tile may be partial, so coordinates outside the image use the first tile's scale.
    outside = (positions - inside) / (edges[1] - edges[0])
    return pixel + (inside - bounds[pixel]) / bounds.diff()[pixel] + outside


def _move_points(points: Tensor, rows: Edges, cols: Edges) -> Tensor:
    """The last dimension holds one or more pairs of x and y."""
    x, y = _move_along_axis(points[..., 0::2], cols), _move_along_axis(points[..., 1::2], rows)
    return torch.stack([x, y], -1).flatten(-2)


def _convert(boxes: Tensor, old_format: Any, new_format: Any) -> Tensor:
    from torchvision.transforms.v2.functional import convert_bounding_box_format

    converted: Tensor = convert_bounding_box_format(boxes, old_format, new_format)
    return converted


def _move_rotated_boxes(boxes: Tensor, like: Any, rows: Edges, cols: Edges) -> Tensor:
    """Unequal scales skew a rotated box, so a rectangle is fitted to its moved corners."""
    from torchvision.transforms.v2.functional import resize_bounding_boxes
    from torchvision.tv_tensors import BoundingBoxFormat

    corners = _move_points(_convert(boxes, like.format, "XYXYXYXY"), rows, cols)
    # Torchvision fits and clamps boxes only while it resizes them, so we double the coordinates and
    # let it halve them.
    height, width = _size(rows, cols)
    fitted, _ = resize_bounding_boxes(
        2 * corners,
        canvas_size=(2 * height, 2 * width),
        size=[height, width],
        format=BoundingBoxFormat.XYXYXYXY,
        clamping_mode=like.clamping_mode,
    )
    return _convert(fitted, "XYXYXYXY", like.format)


# Following `preprocess`


class _Axis(NamedTuple):
    """`length` pixels from `start` become `resized` pixels, of which `size` from `first` show."""

    start: int
    length: int
    resized: int
    first: int  # negative if a bar comes first
    size: int

    @property
    def edges(self) -> Edges:
        return [i * self.length / self.resized for i in range(self.resized + 1)]


def preprocess(
    annotation: Any,
    image: Sequence[int],
    size: Sequence[int],
    box: Sequence[int] | None,
    flip: bool,
    fit: str,
) -> Any:
    """Crop, fit and flip an annotation as `preprocess` does an image of the size `image`."""
    from torchvision import tv_tensors
    from torchvision.transforms.v2 import functional

    x1, y1, x2, y2 = box or (0, 0, image[1], image[0])
    height, width = y2 - y1, x2 - x1
    rows = _Axis(y1, height, *fit_axis(fit, height, width, size[0], size[1]), size[0])
    cols = _Axis(x1, width, *fit_axis(fit, width, height, size[1], size[0]), size[1])
    if isinstance(annotation, tv_tensors.Mask):
        labels = _fit_labels(annotation.view_as(annotation), -2, rows, False)
        return _fit_labels(labels, -1, cols, flip).as_subclass(type(annotation))

    # Narrow dtypes would wrap around or lose precision between the steps.
    wide = torch.float32 if annotation.is_mps else torch.float64
    moved = annotation.to(wide if annotation.is_floating_point() else torch.int64)
    if box is not None:
        moved = functional.crop(moved, y1, x1, height, width)
    moved = resize(moved, rows.edges, cols.edges)
    if fit != "stretch":
        moved = functional.crop(moved, rows.first, cols.first, rows.size, cols.size)  # or pad
    return (functional.horizontal_flip(moved) if flip else moved).to(annotation.dtype)


def _fit_labels(labels: Tensor, dim: int, axis: _Axis, flip: bool) -> Tensor:
    """Each new pixel takes the label at its centre, and bars take 0."""
    start, stop = max(0, axis.first), min(axis.resized, axis.first + axis.size)
    places = torch.arange(start, stop, device=labels.device)
    centres = axis.start + (2 * places + 1) * axis.length // (2 * axis.resized)
    bars = [start - axis.first, axis.first + axis.size - stop]
    if flip:
        centres, bars = centres.flip(0), bars[::-1]
    labels = labels.index_select(dim, centres)
    return torch.nn.functional.pad(labels, [0, 0] * (-1 - dim) + bars) if any(bars) else labels
