"""How every kernel is declared and launched, and the index arithmetic that kernels share."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import linecache
import os
import struct
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime.errors import PTXASError

from . import driver

OVERLAP_ARCH = tl.constexpr(90)  # from here on a kernel can start before the last one ends
# Where it sees no unit stride, Triton 3.6 gives neighbouring threads a block's first dimension.
# Calling so many elements contiguous makes it take the last. Being unaligned, they are still
# loaded one by one.
SIDE_BY_SIDE = tl.constexpr(2)
_DOUBLE, _BITS = struct.Struct("d"), struct.Struct("q")

# Triton's compiler, its lazy module loading and its interpreter are not thread-safe.
_triton_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_triton_lock.acquire,
        after_in_parent=_triton_lock.release,
        after_in_child=_triton_lock.release,
    )
# While an op is traced for a package, this holds the list to which launches go instead of the GPU.
recording = contextvars.ContextVar[list[Any] | None]("recording", default=None)


def define_function(name: str, source: str, module: str, scope: dict[str, Any]) -> Any:
    """The function that `source` defines, in a form from which Triton can read that source back."""
    path, scope = f"<kernel {module}.{name}>", {"__name__": module, "tl": tl, **scope}
    linecache.cache[path] = len(source), None, source.splitlines(True), path
    exec(compile(source, path, "exec"), scope)
    return scope[name]


def _unfold(name: str, annotation: Any, parameters: dict[str, Any], scope: dict[str, Any]) -> str:
    """Add a parameter, or one for each field of a named tuple. Returns the source that gives it."""
    if not hasattr(annotation, "_fields"):
        parameters[name] = annotation
        return name
    scope[annotation.__name__] = annotation
    fields = annotation.__annotations__.items()
    values = [_unfold(f"{name}_{field}", kind, parameters, scope) for field, kind in fields]
    return f"{annotation.__name__}({', '.join(values)})"


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, compiled once for each set of dtypes and `tl.constexpr` values.

    Triton would otherwise compile again whenever an integer or an address changes its remainder
    by 16. Kernels state the alignment that they rely on with `align_down` instead.

    Parameters come in the order tensors, integers (annotated with their width), constants. ARCH is
    always among the constants. Tensors and integers may be grouped in named tuples. Triton always
    specialises on the values in a tuple, so the kernel that it gets is a generated one, which takes
    each field by itself and calls `function`.
    """
    name, parameters = function.__name__, dict[str, Any]()
    scope = {"body": triton.jit(function)}
    given = inspect.signature(function).parameters.values()
    arguments = [_unfold(p.name, p.annotation, parameters, scope) for p in given]
    declared = [f"{key}: tl.{getattr(kind, '__name__', kind)}" for key, kind in parameters.items()]
    source = f"def {name}({', '.join(declared)}):\n    body({', '.join(arguments)})\n"
    # A package's kernel calls this one, and Triton would confuse two functions of one full name.
    flat = define_function(name, source, f"{function.__module__}.flat", scope)
    names = [key for key, annotation in parameters.items() if annotation is not tl.constexpr]
    return triton.jit(flat, do_not_specialize=names, do_not_specialize_on_alignment=names)


def _flatten(arguments: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Arguments by the names that `kernel` gives their parameters."""
    for name, value in arguments.items():
        if hasattr(value, "_fields"):
            yield from _flatten(value._asdict(), f"{prefix}{name}_")
        elif dataclasses.is_dataclass(value):  # Triton passes a field on only if it is a constexpr
            fields = map(tl.constexpr, dataclasses.astuple(value))  # type: ignore[arg-type]
            yield prefix + name, type(value)(*fields)  # type: ignore[misc]
        else:
            yield prefix + name, value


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


@triton.jit
def side_by_side(down: tl.tensor, across: tl.tensor) -> tl.tensor:
    """The sum of 2-D offsets, with each warp along a row of them whatever its stride."""
    return tl.max_contiguous(down + across, (1, SIDE_BY_SIDE))


def float_bits(value: float) -> int:
    """A float64 as an int64, since a packed launch passes only integers."""
    bits: int = _BITS.unpack(_DOUBLE.pack(value))[0]
    return bits


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    """The opposite of `float_bits`."""
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


def fraction(numerator: int, denominator: int) -> int:
    """A ratio of at most 1 in the fixed-point form that `scale` takes."""
    if numerator == denominator:  # a compiled package computes all others in 64 signed bits
        return 1 << 63
    return ((numerator << 63) - 1) // denominator + 1


@triton.jit
def scale(index: tl.tensor, ratio: tl.tensor) -> tl.tensor:
    """`index * numerator // denominator`, exact below 2**31, for the price of two multiplies."""
    wide = index.to(tl.uint32).to(tl.uint64)
    ratio = ratio.to(tl.uint64)
    low = (wide * (ratio & 0xFFFFFFFF)) >> 32
    return ((wide * (ratio >> 32) + low) >> 31).to(tl.int32)


@triton.jit
def await_earlier_kernels(ARCH: tl.constexpr) -> None:
    """Every kernel calls this before it touches memory.

    A kernel's launch and its index arithmetic can then overlap the end of the kernel before it.
    """
    if ARCH >= OVERLAP_ARCH:
        gdc_wait()
        gdc_launch_dependents()


class Device(NamedTuple):
    """What plans need to know of a GPU."""

    arch: int  # NVIDIA's compute capability, as 90; 0 elsewhere, where kernels use no PTX
    processors: int  # SMs
    cache_bytes: int  # of the last level, which all processors share


@functools.cache
def describe_device(device: torch.device) -> Device:
    if device.type != "cuda" or triton.knobs.runtime.interpret:
        return Device(0, 1, 0)
    properties = torch.cuda.get_device_properties(device)
    arch = 0 if torch.version.hip else 10 * properties.major + properties.minor
    return Device(arch, properties.multi_processor_count, properties.L2_cache_size)


@dataclasses.dataclass(eq=False)
class Scratch:
    """Stands for a scratch tensor while launches are recorded."""

    size: int
    dtype: torch.dtype
    device: torch.device
    zeroed: bool


def new_scratch(like: torch.Tensor, size: int, dtype: torch.dtype, zeroed: bool = False) -> Any:
    """A tensor that a plan's launches pass to each other, and that nothing else reads."""
    if recording.get() is not None:
        return Scratch(size, dtype, like.device, zeroed)
    return like.new_zeros(size, dtype=dtype) if zeroed else like.new_empty(size, dtype=dtype)


def _bools_as_bytes(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return tensor.view(torch.uint8) if tensor is not None and tensor.dtype is torch.bool else tensor


@contextlib.contextmanager
def _explaining_tools() -> Iterator[None]:
    """Say how to mend the tools that Triton runs, since its own errors do not."""
    try:
        yield
    except PTXASError as error:
        if "is not defined for option 'gpu-name'" not in str(error):
            raise
        raise RuntimeError(
            "Triton's ptxas is too old for this GPU, as that of Triton 3.6 is for Jetson Thor; set "
            "TRITON_PTXAS_BLACKWELL_PATH=/usr/local/cuda/bin/ptxas to use that of CUDA 13"
        ) from error
    except subprocess.CalledProcessError as error:
        raise RuntimeError(
            f"Triton could not run {error.cmd[0]}; it needs a C compiler and Python's headers "
            "(apt install gcc python3-dev), and `torchframes info` says what is missing"
        ) from error


class Launch:
    """A kernel with its grid and every argument but the tensors, ready to run many times.

    Every call must pass tensors of the same dtypes on the same device. The first goes through
    Triton's public launch, which compiles, and so does any that the driver does not take.
    """

    def __init__(
        self,
        function: Any,
        programs: int,
        arguments: Mapping[str, Any],
        warps: int,
        registers: int | None = None,
        asserts: bool = False,
        fuses: bool = True,
    ) -> None:
        """Without a budget of `registers` a thread, ptxas keeps few loads in flight.

        Triton compiles a kernel's `tl.device_assert` only if `asserts` is true. Unless `fuses` is
        false, it may round a product and a sum once instead of twice.
        """
        self.function = function
        self.programs = programs
        self.arguments = dict(_flatten(arguments))
        self.options = {"num_warps": warps}
        if registers and arguments["ARCH"]:
            self.options["maxnreg"] = registers
        if asserts:  # debugging alone would also check every 32-bit sum and product
            self.options |= {"debug": True, "sanitize_overflow": False}
        if not fuses:
            self.options["enable_fp_fusion"] = False
        self.packed: driver.PackedLaunch | None = None

    def run(self, tensors: Sequence[torch.Tensor | None], leading: Sequence[int] = ()) -> None:
        """Run on the current stream of the first tensor's device.

        `leading` replaces the kernel's first integers. Every call must give as many.
        """
        if self.packed is None or not self.packed.run(tensors, leading):
            self._launch_through_triton(tensors, leading)

    def _launch_through_triton(
        self, tensors: Sequence[torch.Tensor | None], leading: Sequence[int]
    ) -> None:
        replaced = zip(self.function.arg_names[len(tensors) :], leading, strict=False)
        arguments = self.arguments | dict(replaced)
        if (recorded := recording.get()) is not None:
            integers = {name: value for name, value in arguments.items() if name.islower()}
            recorded.append((self, list(tensors), integers))
            return
        tensors = [_bools_as_bytes(tensor) for tensor in tensors]
        given = [tensor for tensor in tensors if tensor is not None]
        with _triton_lock, torch.cuda.device_of(given[0]), _explaining_tools():
            compiled = self.function[(self.programs,)](*tensors, **arguments, **self.options)
        if self.packed is None and self.arguments["ARCH"] and driver.can_launch(compiled):
            parameters = self.function.params[len(tensors) :]
            values = [self.arguments[p.name] for p in parameters if not p.is_constexpr]
            overlaps = self.arguments["ARCH"] >= OVERLAP_ARCH.value
            self.packed = driver.PackedLaunch(
                compiled, given[0].get_device(), self.programs, len(given), values, overlaps
            )
