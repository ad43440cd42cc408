"""Finds the frames in a data set's sample, and the annotations that must change with them.

A sample is one value, or nested tuples, lists and dicts. Its frames are found by the rules of
torchvision's v2 transforms. An annotation is a `Mask`, `BoundingBoxes` or `KeyPoints`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.fx import Proxy

from .frames import as_frames
from .interop import has_type, is_pil_image
from .torch_private import tree_map

# Updates a value of a sample that is not frames. It is given the value and the original frames.
Follow = Callable[[Any, list[Any]], Any]


def is_tv_tensor(value: object, *names: str) -> bool:
    """Whether `value` has one of these types of `tv_tensors`."""
    return isinstance(value, Tensor) and has_type(value, "torchvision.tv_tensors", *names)


def is_image(value: object) -> bool:
    return is_pil_image(value) or is_tv_tensor(value, "Image", "Video")


def is_annotation(value: object) -> bool:
    return is_tv_tensor(value, "Mask", "BoundingBoxes", "KeyPoints")


def _is_bare_array(value: object) -> bool:
    return isinstance(value, (Tensor, np.ndarray)) and not is_tv_tensor(value, "TVTensor")


def as_tensor(value: Any) -> Any:
    if is_pil_image(value):
        return as_frames(value, layout="HWC")  # (C, H, W) for grey images too, as in torchvision
    if is_tv_tensor(value, "TVTensor"):
        # A plain view. torch.compile can trace neither a subclass's dtype nor as_subclass(Tensor).
        return value.view_as(value)
    return value if isinstance(value, (Tensor, Proxy)) else as_frames(value)


def picture_as_tensor(image: Any, needs_rgb: bool) -> Tensor:
    """A PIL image's grey levels or RGB colours, and any alpha unless just RGB is needed."""
    is_plain = image.mode in ("1", "L", "LA", "RGB", "RGBA", "F") or image.mode.startswith("I")
    bands: Tensor = as_tensor(image if is_plain else image.convert("RGB"))
    if not needs_rgb:
        return bands
    return bands[:3] if len(bands) >= 3 else bands[:1].expand(3, -1, -1)


def _shape(array: Any) -> tuple[int, ...]:
    return tuple(array.size() if isinstance(array, Tensor) else array.shape)  # size() compiles


def _size(value: Any) -> tuple[int, ...] | None:
    """The height and width of a picture, or of the picture that an annotation belongs to."""
    if is_pil_image(value):
        return value.height, value.width
    if is_tv_tensor(value, "BoundingBoxes", "KeyPoints"):
        return tuple(value.canvas_size)
    return _shape(value)[-2:] if isinstance(value, (Tensor, np.ndarray)) else None


# Choosing what to transform


def _choose_frames(leaves: list[Any]) -> list[int]:
    images = [i for i, leaf in enumerate(leaves) if is_image(leaf)]
    return images or [i for i, leaf in enumerate(leaves) if _is_bare_array(leaf)][:1]


def _refuse_possible_labels(value: Any, frames: Sequence[Any]) -> None:
    """Refuse a PIL image or plain array of the size of one of `frames`: it may hold labels."""
    if is_pil_image(value) or _is_bare_array(value):
        size = _size(value)
        if any(other is not value and _size(other) == size for other in frames):
            raise TypeError(
                f"the sample holds 2 pictures of the size {size}, and one of them may be labels; "
                "wrap labels in torchvision.tv_tensors.Mask, and every image in tv_tensors.Image "
                "or tv_tensors.Video"
            )


def _typed_as(value: Any, result: Any) -> Any:
    """Give `result` the torchvision type of `value`, so that the next transform can find it."""
    has_tv_type = is_tv_tensor(value, "Image", "Video")
    return result.as_subclass(type(value)) if has_tv_type and isinstance(result, Tensor) else result


def _leaves(sample: Any) -> list[Any]:
    leaves: list[Any] = []
    tree_map(lambda leaf: leaves.append(leaf), sample)
    return leaves


def map_frames(function: Callable[[Any], Any], sample: Any, follow: Follow) -> Any:
    """Apply `function` to every image and video in a sample, or else to its first plain array.

    Every other value goes through `follow`. A sample that is a single value is always the frames.
    """
    leaves = _leaves(sample)
    is_single = len(leaves) == 1 and leaves[0] is sample
    chosen = [0] if is_single else _choose_frames(leaves)
    if not chosen:
        kinds = ", ".join(sorted({type(leaf).__name__ for leaf in leaves})) or "nothing"
        raise TypeError(f"a sample needs a tensor, an array or a PIL image, but holds {kinds}")

    frames = [leaves[i] for i in chosen]
    for value in frames:
        _refuse_possible_labels(value, frames)
    results = {i: _typed_as(leaves[i], function(leaves[i])) for i in chosen}
    leaves = [results[i] if i in results else follow(leaf, frames) for i, leaf in enumerate(leaves)]
    return tree_map(lambda _: leaves.pop(0), sample)


def map_labels(function: Callable[[Any], Any], sample: Any) -> Any:
    """Apply `function` to a sample's masks, or to its frames if it has none."""

    def on_mask(value: Any) -> Any:
        return function(value).as_subclass(type(value)) if is_tv_tensor(value, "Mask") else value

    def unchanged(value: Any, frames: list[Any]) -> Any:
        _refuse_possible_labels(value, frames)
        return value

    if any(is_tv_tensor(leaf, "Mask") for leaf in _leaves(sample)):
        return tree_map(on_mask, sample)
    return map_frames(function, sample, unchanged)


# Updating annotations


def follow_image(value: Any, frames: list[Any], move: Callable[[Any, Sequence[int]], Any]) -> Any:
    """If `value` is an annotation, return `move(value, size)` with the size of its image."""
    _refuse_possible_labels(value, frames)
    size = _size(value)
    if size is None or not is_annotation(value):
        return value
    sizes = [_size(image) for image in frames]
    if size not in sizes:
        raise ValueError(
            f"the sample's {type(value).__name__} is for an image of the size {size}, but its "
            f"image has the size {sizes[0]}; give both the same height and width"
        )
    return move(value, size)


def follow_windows(value: Any, clips: list[Any], size: int) -> Any:
    """If there are masks or key points for each frame, keep those of each window's middle one."""
    has_tv_type = is_tv_tensor(value, "Mask", "KeyPoints")
    if size == 1 or not (has_tv_type or _is_bare_array(value)) or len(_shape(value)) < 3:
        return value
    clips = [clip for clip in clips if len(clip) == len(value)]
    if not has_tv_type:
        _refuse_possible_labels(value, clips)
    if not (has_tv_type and clips):
        return value
    if value.ndim == 3 and all(value.shape != clip.shape for clip in clips):
        name = type(value).__name__
        raise ValueError(
            f"the sample's {name} of the shape {tuple(value.shape)} may be for each of the clip's "
            f"{len(value)} frames, or for {len(value)} objects; pass {name}(data[:, None]) for "
            f"frames, or {name}(data[None]) for objects"
        )
    from torchvision import tv_tensors

    middles = value.as_subclass(Tensor).narrow(0, size // 2, len(value) - size + 1)
    return tv_tensors.wrap(middles, like=value)
