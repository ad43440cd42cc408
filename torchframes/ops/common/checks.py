"""Argument checks that op families share.

They run on real tensors and on the fake ones of `torch.compile` and `torch.export`. A condition on
symbolic sizes is checked only at run time, because deciding it while tracing would specialise the
graph to those sizes.
"""

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy

from ...core.addresses import extent, shares_memory
from ...core.dynamic import packaging
from ...core.interop import check_writable

FRAME_DTYPES = (
    torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32,
    torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64,
)  # fmt: skip
OPTIONAL = ("mask", "out", "chroma")
MAX_CHANNELS = 4  # a last dimension this short is more likely colours than columns


def known(condition: bool | torch.SymBool) -> bool:
    """Whether the condition is certainly true. A symbolic one is not, and adds no guard.

    A package has no later chance to check, so there the example decides, and torch adds a guard.
    """
    if isinstance(condition, torch.SymBool) and packaging.get():
        return bool(condition)
    return condition is True


def shown(sizes: Iterable[int]) -> tuple[int, ...]:
    """Sizes as plain integers for an error message, even if they are symbolic."""
    return tuple(int(size) for size in sizes)


def fail_unless(holds: Tensor, values: Tensor) -> Tensor:
    """Return `values`, but fail with an index out of range if `holds` is false.

    This is how an exported program checks its input when it runs, since ONNX has no assertions.
    """
    return values.unsqueeze(0).index_select(0, (~holds).long().reshape(1)).squeeze(0)


def check_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, (Tensor, Proxy)) and (value is not None or name not in OPTIONAL):
            fix = "as_frames(data)" if name == "frames" else f"torch.as_tensor({name})"
            fix = f"{name}.read(), or use {name}.map" if hasattr(value, "_lend") else fix
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}; pass {fix}")


def is_integer(value: object) -> bool:
    # `torch.jit.trace` gives sizes as tensors
    if isinstance(value, Tensor):
        return value.dim() == 0 and value.dtype in (torch.int32, torch.int64)
    is_index = isinstance(value, (int, Proxy)) or hasattr(value, "__index__")
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    return is_index and not is_array and not isinstance(value, (bool, np.bool_))


def as_integer(name: str, value: Any) -> Any:
    """Return `value` as a Python int. Symbolic integers and fx proxies pass through."""
    if type(value) is not int:
        if not is_integer(value):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        if isinstance(value, (torch.SymInt, Proxy)):
            return value
        value = int(value)
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} must fit in 64 bits with a sign, got {value}")
    return value


def as_real(name: str, value: Any, allowed: str = "a number") -> Any:
    """Return `value` as a Python float. Symbolic floats and fx proxies pass through."""
    if not isinstance(value, (numbers.Real, torch.SymFloat, Proxy)):
        raise TypeError(f"{name} must be {allowed}, got {value!r}")
    return value if isinstance(value, (float, torch.SymFloat, Proxy)) else float(value)


def check_strided(name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be dense, got {tensor.layout}; pass {name}.to_dense()")


def check_frames(shape: Sequence[int], dtype: torch.dtype) -> None:
    if len(shape) < 2:
        raise ValueError(
            f"frames must have the shape (..., H, W), got {shown(shape)}; "
            "cut a flat buffer into frames with as_frames(data, shape=(H, W))"
        )
    if known(shape[-2] == 0) or known(shape[-1] == 0):
        raise ValueError(
            f"frames are empty: got the shape {shown(shape)}, but H and W must be at least 1"
        )
    if dtype not in FRAME_DTYPES:
        allowed = ", ".join(str(dtype).removeprefix("torch.") for dtype in FRAME_DTYPES)
        raise TypeError(
            f"frames have the unsupported dtype {dtype}; convert them to one of {allowed}"
        )


def check_channels_first(shape: Sequence[int], narrow: bool) -> None:
    """Refuse a shape that looks like `(..., H, W, C)`, whose colours would be taken for columns.

    Only the last two sizes count, so the answer does not depend on the batch size.
    """
    if narrow or len(shape) < 3:
        return
    if (
        known(shape[-1] > 0)
        and known(shape[-1] <= MAX_CHANNELS)
        and known(shape[-2] > MAX_CHANNELS)
    ):
        raise ValueError(
            f"the shape {shown(shape)} looks channels-last, but frames must be (..., H, W); pass "
            'as_frames(data, layout="HWC"), or narrow=True if the width really is '
            f"{int(shape[-1])}"
        )


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, (bool, Proxy)):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_choice(name: str, value: object, choices: Sequence[str | None]) -> None:
    if not isinstance(value, Proxy) and value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_device(name: str, tensor: Tensor, frames: Tensor) -> None:
    if tensor.device != frames.device:
        raise ValueError(
            f"{name} is on {tensor.device} but the frames are on {frames.device}; "
            f'move it with {name}.to("{frames.device}")'
        )


def check_mask_shape(mask_shape: Sequence[int], shape: Sequence[int], name: str = "mask") -> None:
    pairs = zip(reversed(mask_shape), reversed(shape), strict=False)
    if len(mask_shape) > len(shape) or any(known(m != 1) and known(m != n) for m, n in pairs):
        raise ValueError(
            f"{name} has the shape {shown(mask_shape)}, which does not broadcast to the frames' "
            f"shape {shown(shape)}; counted from the last, each size must match or be 1"
        )


def check_mask(mask: Tensor, frames: Tensor) -> None:
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must have the dtype torch.bool, got {mask.dtype}; pass mask != 0")
    check_strided("mask", mask)
    check_device("mask", mask, frames)
    check_mask_shape(mask.shape, frames.shape)


def check_correction(correction: int) -> None:
    if correction < 0:
        raise ValueError(
            f"correction must be 0 or more, got {correction}; "
            "0 gives the population's deviation and 1 the sample's"
        )


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def refuse_gradient(is_needed: bool, who: str, instead: str = "") -> None:
    if is_needed and torch.is_grad_enabled():
        raise RuntimeError(f"{who} no gradient, but the frames need one; detach them{instead}")


def overlap_check(name: str, target: Tensor, **inputs: Tensor | None) -> Callable[..., None]:
    """Refuse a target that overlaps itself, and return the check to run on every call.

    That check takes the target and the inputs, in order, with the same layouts as these. It refuses
    a target that is read-only or shares memory with an input.
    """
    if packaging.get():  # the compiler copies what overlaps
        return lambda *_: None
    if target.numel() and _overlaps_itself(target):
        raise ValueError(
            f"{name} overlaps itself (shape {shown(target.shape)}, strides {target.stride()}); "
            f"pass {name}.clone()"
        )
    reach = extent(target)
    sources = [
        (i, other, extent(tensor))
        for i, (other, tensor) in enumerate(inputs.items())
        if tensor is not None and tensor.numel() and target.numel()
    ]

    def check(target: Tensor, *tensors: Tensor) -> None:
        check_writable(name, target)
        start = target.data_ptr()
        for i, other, length in sources:
            if -length < tensors[i].data_ptr() - start < reach and shares_memory(
                target, tensors[i]
            ):
                raise ValueError(f"{name} shares memory with {other}; give it memory of its own")

    return check
