"""The private names of torch that the package uses outside its GPU kernels.

Most of them only make calls cheaper, and one switch decides about all of those. If torch has every
one, the package takes the fast path. If any is missing, it takes the public path, which gives the
same results through torch's public functions and its dispatcher. `FAST_PATH` tells which it is.
"""

# ruff: noqa: E731

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function
from torch.utils import _pytree

_torch: Any = torch  # type checkers do not know the private names

# These features have no public equivalent, so both paths use them.

# Applies a function to every value in nested containers. Torchvision depends on it too.
tree_map: Callable[[Callable[[Any], Any], Any], Any] = _pytree.tree_map
tree_leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
# Lets `torch.export.save` store a program that returns a named tuple.
register_namedtuple: Callable[..., None] = getattr(
    _pytree, "_register_namedtuple", lambda cls, serialized_type_name: None
)
# Fails with a message unless a one-element tensor is true. The host does not wait for the device.
assert_on_device: Callable[[Tensor, str], None] = _torch._assert_async


def _is_exporting() -> bool:
    """In torch 2.11 the public function alone is true under `torch.compile` too."""
    return bool(_torch.compiler._is_exporting_flag and torch.compiler.is_exporting())


# Torch 2.16 has no such flag, and needs none.
is_exporting: Callable[[], bool] = (
    _is_exporting if hasattr(torch.compiler, "_is_exporting_flag") else torch.compiler.is_exporting
)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether this is one of the tensors of zeros without memory that autograd makes."""
    return tensor.nbytes > 0 and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize


# Dispatch keys


def _keyset(keys: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, map(torch.DispatchKeySet, keys))


KERNEL_KEYS = (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)
# Keys are numbered by priority. The highest, the Python dispatcher, must stay in every set.
_KEYS_UP_TO_AUTOGRAD = _keyset(
    key
    for key in _torch.DispatchKey.__members__.values()
    if int(_torch.DispatchKey.AutogradOther) <= int(key) < int(_torch.DispatchKey.PythonDispatcher)
)
# The keys of a dense CPU or CUDA tensor, in a thread where no mode or tracer is active.
_USUAL = "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
_PLAIN_TYPES = {type(None), bool, int, float, str, torch.dtype}
_ends_in_kernel_by_bits: dict[int, bool] = {}


def after_autograd(keyset: Any) -> Any:
    """The dispatch keys that remain to be handled once an op's autograd kernel has run."""
    return keyset - _KEYS_UP_TO_AUTOGRAD


# The fast path's functions


def _can_skip_dispatch(*args: Any) -> bool:
    if torch.compiler.is_compiling() or _is_profiling() or forward_ad._current_level >= 0:
        return False
    keys = _key_bits(_thread_keys())
    for arg in args:
        if type(arg) is Tensor and not arg.requires_grad:
            keys |= _key_bits(_keys_of(arg))
        elif type(arg) not in _PLAIN_TYPES and not (
            type(arg) is list and {*map(type, arg)} <= _PLAIN_TYPES
        ):
            return False
    return not (keys & _UNUSUAL_KEYS or has_torch_function(args))


def _ends_in_kernel(keyset: Any) -> bool:
    bits = _key_bits(keyset)
    if bits not in _ends_in_kernel_by_bits:
        _ends_in_kernel_by_bits[bits] = _first_key(after_autograd(keyset)) in KERNEL_KEYS
    return _ends_in_kernel_by_bits[bits]


def _mark_as_skipped(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark the function's code. Unlike a wrapper, this adds nothing to the cost of a call."""
    _set_strategy(function.__code__, _SKIP_WITH_CALLEES)
    return function


def _as_tensor_without_modes(data: object) -> Tensor:
    with _no_function_modes():
        return torch.as_tensor(data)


# The public path's functions


def _as_tensor_in_thread(data: object) -> Tensor:
    with ThreadPoolExecutor(1) as thread:  # a new thread has no default device
        return thread.submit(torch.as_tensor, data).result()


def _cuda_fails_to_start() -> bool:
    try:
        if torch.cuda.is_available():
            torch.cuda.init()
    except RuntimeError:
        return True
    return False


def _public_stream_handle(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


# What both paths provide

# Whether an op may call its kernel directly, because no autograd, compiler, mode or profiler is
# active and the arguments are plain. The dispatcher takes much of the time of a small call.
can_skip_dispatch: Callable[..., bool]
# Whether the CPU or CUDA kernel is certain to come right after autograd, for these dispatch keys.
ends_in_kernel: Callable[[Any], bool]
# False where these keys show that autograd is off: in inference mode, or in another op's kernel.
may_be_recording: Callable[[Any], bool]
# Whether a `torch.func` transform is active. The public path always says yes, which is safe.
may_be_in_torch_func: Callable[[], bool]
# A context in which ops bypass autograd.
below_autograd: Callable[[], Any]
# A tensor's primal and tangent at a level of forward-mode autograd.
unpack_dual: Callable[[Tensor, int], Any]
# How often a tensor was changed in place, or None if that is not known.
version: Callable[[Tensor], int | None]
# By device type, a quicker `torch.empty_strided(shape, strides, dtype)` on the current device.
quick_empty: dict[str, Callable[..., Tensor]]
# `torch.as_tensor`, except that `torch.set_default_device` cannot make it copy.
as_tensor_in_place: Callable[[object], Tensor]
# Keeps `torch.compile` from tracing a kernel that it meets while it runs eager code.
hide_from_compiler: Callable[..., Any]
# `torch.compiler.disable`. Nothing can be compiled until `COMPILER_MODULE` has been imported, and
# the fast path avoids that import, which takes as long as torch's own.
disable_compiler: Callable[..., Any]
current_device: Callable[[], int]
current_stream_handle: Callable[[int], int]
is_forked_after_cuda: Callable[[], bool]

try:
    _C = _torch._C
    _key_bits = _torch.DispatchKeySet.raw_repr
    _first_key = _torch.DispatchKeySet.highestPriorityTypeId
    _keys_of, _thread_keys = _C._dispatch_keys, _C._dispatch_tls_local_include_set
    _UNUSUAL_KEYS = ~_key_bits(_keyset(getattr(torch.DispatchKey, key) for key in _USUAL.split()))
    _is_profiling, _no_function_modes = _C._autograd._profiler_enabled, _C.DisableTorchFunction
    _get_version = _torch.Tensor._version.__get__
    _dynamo, _guards = _C._dynamo.eval_frame, _C._dynamo.guards
    _set_strategy, _skip = _dynamo.set_code_exec_strategy, _dynamo._FrameAction.SKIP
    _SKIP_WITH_CALLEES = _dynamo._FrameExecStrategy(_skip, _skip)
    # These two lines fail here, and not in a user's call, if torch has changed.
    _mark_as_skipped(lambda: None)
    operator.index(forward_ad._current_level)

    can_skip_dispatch, ends_in_kernel = _can_skip_dispatch, _ends_in_kernel
    may_be_recording = lambda keyset: _first_key(keyset) not in KERNEL_KEYS
    may_be_in_torch_func = _C._are_functorch_transforms_active
    below_autograd, unpack_dual = _C._AutoDispatchBelowAutograd, _torch._unpack_dual
    version = lambda tensor: None if tensor.is_inference() else _get_version(tensor)
    quick_empty = {"cpu": _guards._empty_strided_cpu}
    as_tensor_in_place, hide_from_compiler = _as_tensor_without_modes, _mark_as_skipped
    disable_compiler, COMPILER_MODULE = _torch._disable_dynamo, "torch._dynamo"
    is_forked_after_cuda = _torch.cuda._is_in_bad_fork
    current_device, current_stream_handle = torch.cuda.current_device, _public_stream_handle
    if torch.backends.cuda.is_built():
        quick_empty["cuda"] = _guards._empty_strided_cuda
        current_device, current_stream_handle = _C._cuda_getDevice, _C._cuda_getCurrentRawStream
    FAST_PATH = True
except (AttributeError, TypeError):  # a name is missing, or takes other arguments
    can_skip_dispatch = ends_in_kernel = lambda *_: False
    may_be_recording = lambda keyset: True
    may_be_in_torch_func = lambda: True
    below_autograd = contextlib.nullcontext
    unpack_dual = lambda tensor, level: forward_ad.unpack_dual(tensor, level=level)
    version = lambda tensor: None
    quick_empty = {}
    as_tensor_in_place, hide_from_compiler = _as_tensor_in_thread, torch.compiler.disable
    disable_compiler, COMPILER_MODULE = torch.compiler.disable, "torch"
    is_forked_after_cuda = _cuda_fails_to_start
    current_device, current_stream_handle = torch.cuda.current_device, _public_stream_handle
    FAST_PATH = False


def empty_on_host(like: Tensor) -> Tensor:
    """A contiguous tensor of the same shape and dtype."""
    if "cpu" in quick_empty and like.is_contiguous():
        return quick_empty["cpu"](tuple(like.shape), like.stride(), like.dtype)
    return torch.empty(like.shape, dtype=like.dtype, device="cpu")
