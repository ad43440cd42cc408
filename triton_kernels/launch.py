"""The one way that kernels are declared and launched."""

import inspect
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

# Releases whose `CompiledKernel.run` takes the arguments that `Launch` passes it.
DIRECT_LAUNCH_RELEASES = ("3.6", "3.7", "3.8")

# Triton's compiler, its lazy module loading and its interpreter are not thread-safe.
_triton_lock = threading.RLock()
os.register_at_fork(
    before=_triton_lock.acquire,
    after_in_parent=_triton_lock.release,
    after_in_child=_triton_lock.release,
)


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, compiled once for each set of dtypes and `tl.constexpr` values.

    Triton would otherwise compile again whenever an integer or an address changes its remainder
    by 16. Kernels state the alignment that they rely on with `align_down`. Parameters come in the
    order tensors, integers (annotated with their width), constants.
    """
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names, do_not_specialize_on_alignment=names)


@triton.jit
def align_down(pointer: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """The 16-byte boundary at or before `pointer`, and the elements from there to `pointer`."""
    address = pointer.to(tl.int64)
    base = tl.multiple_of((address & -16).to(tl.pointer_type(dtype)), 16)
    return base, (address & 15) // (dtype.primitive_bitwidth // 8)


@triton.jit
def whole_vectors(offset: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """`offset`, which must be a multiple of VECTOR, in a form from which Triton can tell so.

    A `tl.multiple_of` hint on a block would be lost whenever Triton changes the block's layout.
    """
    return (offset & -VECTOR) // VECTOR * VECTOR


@triton.jit
def load_vectors(starts: tl.tensor, use: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """A row of VECTOR elements from each pointer, or 0 where `use` fails.

    Loops should carry the 1-D pointers: Triton passes carried 2-D ones through shared memory.
    """
    return tl.load(starts[:, None] + tl.arange(0, VECTOR)[None, :], use, other=0)


def fraction(numerator: int, denominator: int) -> int:
    """A ratio of at most 1 in the fixed-point form that `scale` takes."""
    return -((-numerator << 63) // denominator)


@triton.jit
def scale(index: tl.tensor, ratio: tl.tensor) -> tl.tensor:
    """`index * numerator // denominator`, exact below 2**31, for the price of two multiplies."""
    wide = index.to(tl.uint32).to(tl.uint64)
    ratio = ratio.to(tl.uint64)
    low = (wide * (ratio & 0xFFFFFFFF)) >> 32
    return ((wide * (ratio >> 32) + low) >> 31).to(tl.int32)


def _direct_launch_hooks() -> tuple[Callable[[], int], Callable[[int], int]] | None:
    """Torch's raw current-device and current-stream getters, if launching directly is safe."""
    release = ".".join(triton.__version__.split(".")[:2])
    device = getattr(torch._C, "_cuda_getDevice", None)
    stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    if release not in DIRECT_LAUNCH_RELEASES or torch.version.hip or not device or not stream:
        return None
    return device, stream


class Launch:
    """A kernel with its grid and every argument but the tensors, ready to run many times.

    Every call must pass tensors of the same dtypes on the same device. The first goes through
    Triton's public launch, which compiles; later ones skip its argument binding, which costs more
    than the kernel does on one frame.
    """

    def __init__(
        self,
        function: Any,
        programs: int,
        arguments: Mapping[str, Any],
        warps: int,
        registers: int | None = None,
    ) -> None:
        """`registers` a thread: without a budget, ptxas saves them by keeping few loads in flight."""
        self.function = function
        self.programs = programs
        self.arguments = arguments
        self.options = {"num_warps": warps}
        if registers and not torch.version.hip:
            self.options["maxnreg"] = registers
        self._direct: tuple[Any, ...] | None = None

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        """Run on the current stream of the first tensor's device."""
        if self._direct is not None:
            run, handle, metadata, values, device, current_device, current_stream = self._direct
            if current_device() == device:
                addresses = [None if t is None else t.data_ptr() for t in tensors]
                stream = current_stream(device)
                run(self.programs, 1, 1, stream, handle, metadata, None, None, None,
                    *addresses, *values)  # fmt: skip
                return
        self._launch_through_triton(tensors)

    def _launch_through_triton(self, tensors: Sequence[torch.Tensor | None]) -> None:
        values = [self.arguments[name] for name in self.function.arg_names[len(tensors) :]]
        with _triton_lock, torch.cuda.device_of(tensors[0]):
            compiled = self.function[(self.programs,)](*tensors, *values, **self.options)
        hooks = _direct_launch_hooks()
        if hooks and tensors[0] is not None and tensors[0].is_cuda and compiled is not None:
            entry = compiled.run, compiled.function, compiled.packed_metadata
            self._direct = (*entry, values, tensors[0].get_device(), *hooks)
