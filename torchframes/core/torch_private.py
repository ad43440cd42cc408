"""Every private name of torch that is used outside the GPU kernels, each with a fallback.

A name is looked up once, at import, and exported as torch has it, so a call passes through no
code of ours. A fallback may be slower, but gives the same results.
"""

import contextlib
import copy
import functools
import operator
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function


def _find(path: str) -> Any:
    """`torch.PATH`, or None where this release has no such name."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


# Devices and memory

# What compiled models allocate with, in a third of `torch.empty`'s time. It takes a shape, strides
# and a dtype, and uses the current device.
quick_empty: dict[str, Callable[..., Tensor] | None] = {
    "cpu": _find("_C._dynamo.guards._empty_strided_cpu"),
    "cuda": _find("_C._dynamo.guards._empty_strided_cuda"),
}

current_device: Callable[[], int] = _find("_C._cuda_getDevice") or torch.cuda.current_device

current_stream_handle: Callable[[int], int] = _find("_C._cuda_getCurrentRawStream") or (
    lambda index: torch.cuda.current_stream(index).cuda_stream
)


def _cuda_fails_to_start() -> bool:
    try:
        if torch.cuda.is_available():
            torch.cuda.init()
    except RuntimeError:
        return True
    return False


is_forked_after_cuda: Callable[[], bool] = _find("cuda._is_in_bad_fork") or _cuda_fails_to_start


def _as_tensor_without_modes(data: object) -> Tensor:
    with _no_function_modes():
        return torch.as_tensor(data)


def _as_tensor_in_thread(data: object) -> Tensor:
    with ThreadPoolExecutor(1) as thread:  # the default device belongs to a thread
        return thread.submit(torch.as_tensor, data).result()


# `torch.as_tensor`, which `torch.set_default_device` cannot turn into a copy.
_no_function_modes = _find("_C.DisableTorchFunction")
as_tensor_in_place = _as_tensor_without_modes if _no_function_modes else _as_tensor_in_thread


def _has_no_memory(tensor: Tensor) -> bool:
    return tensor.nbytes > 0 and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize


# Autograd makes such tensors, which are zero without holding any bytes.
is_zero_tensor: Callable[[Tensor], bool] = _find("Tensor._is_zerotensor") or _has_no_memory


# Autograd and dispatch

_version = _find("Tensor._version")


def version(tensor: Tensor) -> int | None:
    """A count of the tensor's changes in place, or None where that is not known."""
    return None if _version is None or tensor.is_inference() else int(_version.__get__(tensor))


increment_versions: Callable[[tuple[Tensor, ...]], None] = (
    _find("_C._increment_version") or torch.autograd.graph.increment_version
)

any_requires_grad: Callable[..., bool] = _find("_C._any_requires_grad") or (
    lambda *args: any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
)

unpack_dual: Callable[[Tensor, int], Any] = _find("_unpack_dual") or (
    lambda tensor, level: forward_ad.unpack_dual(tensor, level=level)
)


def _keyset(keys: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, map(torch.DispatchKeySet, keys))


@functools.cache
def _keys_up_to_autograd() -> Any:
    """Keys are numbered by priority. The Python dispatcher, the highest, sees every step."""
    keys: Any = torch.DispatchKey
    ranks = range(int(keys.AutogradOther), int(keys.PythonDispatcher))
    return _keyset(key for key in keys.__members__.values() if int(key) in ranks)


KERNEL_KEYS = (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)
_KEYS_AFTER_AUTOGRAD = _find("_C._after_autograd_keyset")
_key_bits = _find("DispatchKeySet.raw_repr")
_first_key = _find("DispatchKeySet.highestPriorityTypeId")
_kernel_keysets: dict[int, bool] = {}


def after_autograd(keyset: Any) -> Any:
    """What is left of the keys that an autograd kernel was called with."""
    if _KEYS_AFTER_AUTOGRAD is None:
        return keyset - _keys_up_to_autograd()
    return keyset & _KEYS_AFTER_AUTOGRAD


def _ends_in_kernel(keyset: Any) -> bool:
    bits = _key_bits(keyset)
    if bits not in _kernel_keysets:
        _kernel_keysets[bits] = _first_key(after_autograd(keyset)) in KERNEL_KEYS
    return _kernel_keysets[bits]


# Whether it is certain that nothing lies between autograd and the CPU or CUDA kernel.
ends_in_kernel: Callable[[Any], bool] = (
    _ends_in_kernel if _key_bits and _first_key else lambda _: False
)


def may_be_recording(keyset: Any) -> bool:
    """False in inference mode and in another op's kernel, which are below autograd."""
    return not _first_key or _first_key(keyset) not in KERNEL_KEYS


# Without it, the ops that a kernel calls pass through autograd, which has nothing to record.
below_autograd = _find("_C._AutoDispatchBelowAutograd") or contextlib.nullcontext

# Where torch cannot tell, both say yes, for which callers take a path that is always right.
may_be_in_torch_func: Callable[[], bool] = _find("_C._are_functorch_transforms_active") or (
    lambda: True
)
may_be_in_dispatch_mode: Callable[[], int] = _find("_C._len_torch_dispatch_stack") or (lambda: True)

_keys_of, _thread_keys = _find("_C._dispatch_keys"), _find("_C._dispatch_tls_local_include_set")
_is_profiling = _find("_C._autograd._profiler_enabled")
_knows_dual_level = _find("autograd.forward_ad._current_level") is not None
_set_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy")
_Strategy = _find("_C._dynamo.eval_frame._FrameExecStrategy")
_SKIP = _find("_C._dynamo.eval_frame._FrameAction.SKIP")


def _mark_as_skipped(function: Callable[..., Any]) -> bool:
    """Whether Dynamo could be told to leave the function's code alone."""
    try:
        _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
    except TypeError:  # a name is missing, or takes other arguments
        return False
    return True


_can_hide = _mark_as_skipped(lambda: None)
_PLAIN = {type(None), bool, int, float, str}
# The keys of a dense CPU or CUDA tensor, and of a thread that no mode or tracer has entered.
_USUAL = "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
_USUAL_KEYS = _keyset(getattr(torch.DispatchKey, name) for name in _USUAL.split())
_UNUSUAL_KEYS = _key_bits and ~_key_bits(_USUAL_KEYS)


def _can_skip_dispatch(*args: Any) -> bool:
    if torch.compiler.is_compiling() or _is_profiling() or forward_ad._current_level >= 0:
        return False
    keys = _key_bits(_thread_keys())
    for arg in args:
        if type(arg) is Tensor and not arg.requires_grad:
            keys |= _key_bits(_keys_of(arg))
        elif type(arg) not in _PLAIN and not (type(arg) is list and {*map(type, arg)} <= _PLAIN):
            return False
    return not (keys & _UNUSUAL_KEYS or has_torch_function(args))


# Whether an op on these arguments would go straight to its kernel, with nothing to see it.
# The way there through the dispatcher is much of a small call. A kernel that is called directly
# must be hidden from the compiler without a wrapper.
can_skip_dispatch: Callable[..., bool] = (
    _can_skip_dispatch
    if all((_key_bits, _keys_of, _thread_keys, _is_profiling, _knows_dual_level, _can_hide))
    else lambda *_: False
)


# The compiler


def _is_exporting() -> bool:
    flag: bool = torch.compiler._is_exporting_flag  # type: ignore[attr-defined, unused-ignore]
    return flag and torch.compiler.is_exporting()


# In torch 2.11 the public function is true under `torch.compile` too, which costs callers a copy.
# Torch 2.16 has no flag, and needs none.
_has_exporting_flag = _find("compiler._is_exporting_flag") is not None
is_exporting: Callable[[], bool] = (
    _is_exporting if _has_exporting_flag else torch.compiler.is_exporting
)

# Nothing is compiled until `COMPILER_MODULE` is imported. The public function imports it at once,
# which takes as long as importing torch.
_disable_lazily = _find("_disable_dynamo")
disable_compiler: Callable[..., Any] = _disable_lazily or torch.compiler.disable
COMPILER_MODULE = "torch._dynamo" if _disable_lazily else "torch"


def hide_from_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """Where a compiled function falls back to eager code, Dynamo tries all that it calls.

    Marking the code itself costs a call nothing, and needs no import of the compiler.
    """
    return function if _mark_as_skipped(function) else disable_compiler(function)


# Fails with a message unless a one-element tensor is true, without making the host wait for it.
# Callers follow it with `checks.fail_unless`, which fails too, but cannot say why.
assert_on_device: Callable[[Tensor, str], None] = _find("_assert_async") or (lambda *_: None)


# Nested containers


def _map_containers(function: Callable[[Any], Any], tree: Any) -> Any:
    """Knows Python's own containers, but not the classes that others register with torch."""
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        mapped.update({key: _map_containers(function, item) for key, item in tree.items()})
        return mapped
    is_named = isinstance(tree, tuple) and hasattr(tree, "_fields")
    if not is_named and type(tree) not in _SEQUENCES:
        return function(tree)
    items = [_map_containers(function, item) for item in tree]
    return type(tree)(*items) if is_named else type(tree)(items)


_SEQUENCES = (tuple, list, deque, *torch.return_types.all_return_types)
tree_map: Callable[[Callable[[Any], Any], Any], Any] = (
    _find("utils._pytree.tree_map") or _map_containers
)

# Without it `torch.export.save` refuses a program that returns the tuple, and says why.
register_namedtuple: Callable[..., None] = _find("utils._pytree._register_namedtuple") or (
    lambda cls, serialized_type_name: None
)
