"""What all transforms share: samples, pickling and a DataLoader's workers."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ..core import samples
from ..core.interop import is_pil_image
from ..core.torch_private import tree_map
from ..cpu_kernels import workers
from ..ops.common import checks


def _holds_integers(value: Tensor) -> bool:
    tensor = samples.as_tensor(value)
    return not tensor.is_floating_point() and tensor.dtype != torch.bool


def _without_image_type(value: Any) -> Any:
    return samples.as_tensor(value) if samples.is_image(value) else value


class Transform(nn.Module):
    """The base of all transforms.

    `forward` takes one tensor and can be scripted. An eager call also takes images and whole
    samples, which `_map` takes apart.
    """

    _family = ""  # of the kernels that it runs

    def __init__(self) -> None:
        super().__init__()
        workers.preload_for(self, self._family)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        workers.preload_for(self, self._family)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to` and `cuda` end here. A module that moves to a GPU needs no CPU kernels."""
        if not fn(torch.empty(0, device="cpu")).is_cpu:
            workers.forget(self)
        return super()._apply(fn, recurse)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if not inputs and "frames" in named:
            inputs = (named.pop("frames"),)
        if named or (len(inputs) == 1 and type(inputs[0]) in (Tensor, Proxy)):
            return super().__call__(*inputs, **named)
        return self._map(inputs[0] if len(inputs) == 1 else inputs)

    def _map(self, sample: Any) -> Any:
        raise NotImplementedError

    def _run(self, frames: Tensor, **settings: Any) -> Any:
        """Call `forward` and its hooks. `settings` replace attributes for this call only."""
        module = self
        if settings:
            module = copy.copy(self)  # other threads may be calling this module
            vars(module).update(settings)
        return nn.Module.__call__(module, frames)


class FrameTransform(Transform):
    """A transform of a sample's frames, which never treats labels as pixel values."""

    _gives_pictures = True  # whether a result ends in rows and columns

    def _map(self, sample: Any) -> Any:
        result = samples.map_frames(self._transform, sample, self._follow)
        return result if self._gives_pictures else tree_map(_without_image_type, result)

    def _transform(self, value: Any) -> Any:
        self._check(value)
        if is_pil_image(value) and value.width <= checks.MAX_CHANNELS:
            # a PIL image's layout is never in doubt
            return self._run(samples.as_tensor(value), narrow=True)
        return self._run(samples.as_tensor(value))

    def _follow(self, value: Any, frames: list[Any]) -> Any:
        """Update a value of the sample that is not frames, such as a mask or boxes."""
        return value

    def _check(self, value: Any) -> None:
        is_mask = samples.is_tv_tensor(value, "Mask")
        if samples.is_annotation(value) and (not is_mask or _holds_integers(value)):
            raise TypeError(
                f"{type(self).__name__} got a {type(value).__name__} without its image; pass both "
                "in one call, or pass data.as_subclass(torch.Tensor) to use its values"
            )

    def _shown(self, *names: str) -> str:
        """Those of these arguments that were given, for `extra_repr`."""
        values = {name: getattr(self, name) for name in names}
        return "".join(
            f", {name}={tuple(value) if isinstance(value, list) else value!r}"
            for name, value in values.items()
            if value is not None and (name != "narrow" or value)
        )


class AveragingTransform(FrameTransform):
    """A transform that averages, so its results are floats whatever the dtype of the frames."""

    scale: bool | None

    def __init__(self, scale: bool | None) -> None:
        super().__init__()
        if scale is not None:
            checks.check_flag("scale", scale)
        self.scale = scale

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of version 0.1 have no `scale`. That version always kept the frames' scale.
        super().__setstate__({"scale": False} | state)

    def _check(self, value: Any) -> None:
        super()._check(value)
        is_marked = samples.is_tv_tensor(value, "Image", "Video")
        if self.scale is None and is_marked and _holds_integers(value):
            raise ValueError(
                f"{type(self).__name__} turns this {value.dtype} {type(value).__name__} into "
                "floats, which torchvision expects to lie from 0 to 1; make it with scale=True for "
                "that range, or with scale=False to keep the frames' scale"
            )
