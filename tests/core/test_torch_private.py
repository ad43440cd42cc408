"""Torch's private names stay in one module, and the package works without them."""

import ast
import collections
import os
import re
import subprocess
import sys

import pytest
import torch
from processes import ROOT, environment, run_python

import torchframes
from torchframes.core import torch_private
from torchframes.ops.common import registry
from torchframes.streaming.device_transfer import open_transfer

PACKAGE = ROOT / "torchframes"
NAMES = re.findall(r'_find\("(.+?)"\)', (PACKAGE / "core" / "torch_private.py").read_text())
# Named tuples document these.
TUPLE_NAMES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
UNDOCUMENTED = {"raw_repr", "from_raw_repr", "highestPriorityTypeId"}


def is_private(name):
    return name in UNDOCUMENTED or (name.startswith("_") and not name.endswith("__"))


def private_uses(source):
    """Lines that reach a private name through torch, or one that its tensors and ops have."""
    torchs = {*dir(torch.Tensor), *dir(torch.ops.aten.add.Tensor), *dir(torch.cuda.Stream)}
    torchs |= UNDOCUMENTED
    tree, roots, lines = ast.parse(source), {"torch"}, set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if path[0] == "torch":
                    roots.add(alias.asname or alias.name)
                    lines |= {node.lineno} if any(map(is_private, path)) else set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner, name = ast.unparse(node.value), node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            owner, name = ast.unparse(node.args[0]), ast.unparse(node.args[1]).strip("'")
        else:
            continue
        is_ours = owner in ("self", "super()", "torch.ops.torchframes") or name in TUPLE_NAMES
        if is_private(name) and not is_ours and (owner.split(".")[0] in roots or name in torchs):
            lines.add(node.lineno)
    return sorted(lines)


def test_no_other_module_uses_a_private_name():
    # The Triton kernels may import nothing of the package, so their `driver` has its own guard.
    allowed = (
        PACKAGE / "core" / "torch_private.py",
        ROOT / "triton_kernels" / "common" / "driver.py",
    )
    paths = {path.resolve() for path in [*PACKAGE.rglob("*.py"), *ROOT.glob("triton_kernels/*.py")]}
    uses = {path: private_uses(path.read_text(encoding="utf-8")) for path in paths}
    assert {path for path, lines in uses.items() if lines} <= set(allowed)
    assert uses[allowed[0]]


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.anything",
        "torch.cuda._sleep(1)",
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch.utils._pytree import tree_map",
        "from torch import cuda as gpu; gpu._lazy_init()",
        "getattr(torch.compiler, '_flag', None)",
        "frames._version",
        "op._schema",
        "keyset.raw_repr()",
    ],
)
def test_a_private_name_is_noticed(source):
    assert private_uses(source) == [1]


@pytest.mark.parametrize("name", NAMES)
def test_this_torch_has_the_name(name):
    """Without it the package is right but slower, which no other test would show."""
    if "cuda" in name and not torch.backends.cuda.is_built():
        pytest.skip("torch is built without CUDA")
    if name == "compiler._is_exporting_flag" and torch.__version__ >= "2.16":
        pytest.skip("the public function serves")
    assert torch_private._find(name) is not None


def test_compiling_is_not_taken_for_exporting():
    class Model(torch.nn.Module):
        def forward(self, x):
            return x + int(torch_private.is_exporting())

    zero = torch.zeros(())
    assert torch.compile(Model(), fullgraph=True, backend="eager")(zero) == 0
    for strict in False, True:
        assert torch.export.export(Model(), (zero,), strict=strict).module()(zero) == 1


# Torch needs the names itself, so they are gone only while the package makes its choices.
WITHOUT_NAMES = """
import functools, sys, pytest, torch, torch._dynamo

class Missing:
    def __get__(self, *_):
        raise AttributeError

hidden = []
for path in sys.argv[1].split():
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, torch)
    if hasattr(owner, name):
        hidden.append((owner, name, getattr(owner, name)))
        setattr(owner, name, Missing()) if owner is torch.Tensor else delattr(owner, name)
import torchframes
assert not any(map(torchframes.core.torch_private._find, sys.argv[1].split()))
for owner, name, value in hidden:
    setattr(owner, name, value)
sys.exit(pytest.main(sys.argv[2:]))
"""
OP_TESTS = {
    "tile_gradients": "narrow_floats_and_ties_match_torch torch_func out_refuses_gradients",
    "tile_tracing": "opcheck[{device}-torch.uint8] inference_mode_and_autocast",
    "accumulation_tracing": "symbolic_tracing_and_functionalization lazily_negated_views "
    "an_exported_model_changes_its_buffer an_accumulator_only_breaks_a_compiled_graph "
    "in_place_ops_inside_another_ops_kernel",
    "transforms": "in_compose_with_a_label only_the_images_of_a_sample_change",
}
STREAMING_TESTS = {
    "pipeline": "threads_get_their_own_frames_from_late_streams "
    "zero_copy_reads_a_pinned_frame_in_place a_subclass_without_bytes_of_its_own",
    "chunks": "nested_results_of_any_length a_dict_of_results_goes_by_key out",
    "prefetch": "prefetch_keeps_the_nesting",
    "pinned": "nothing_starts_cuda_in_a_forked_worker",
}
SHARED_TESTS = {
    "torch_private": "a_zero_tensor_is_uploaded_as_zeros a_view_ignores_the_default_device "
    "an_addition_spoils_a_graph_that_saved_the_total a_child_forked_after_cuda_takes_the_cpu "
    "a_chunk_that_fn_has_changed_is_never_tried_again"
}


def test_ops_and_streaming_work_without_the_names(device):
    chosen = [
        f"{next(ROOT.glob(f'tests/*/**/test_{module}.py'))}::test_{name.format(device=device)}"
        for module, names in (OP_TESTS | STREAMING_TESTS | SHARED_TESTS).items()
        for name in names.split()
    ]
    marks = "cuda" if device == "cuda" else "not cuda"
    command = [sys.executable, "-c", WITHOUT_NAMES, " ".join(NAMES), "-qx", "-m", marks, *chosen]
    done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_name_that_takes_other_arguments_counts_as_missing():
    code = """
import torch, torch._dynamo
frames = torch._C._dynamo.eval_frame
real, frames._FrameExecStrategy = frames._FrameExecStrategy, lambda first, second, third: None
import torchframes
frames._FrameExecStrategy = real
print(torchframes.tile_means(torch.full((4, 4), 3.0), 1).item())
"""
    assert run_python(code) == "3.0\n"


@pytest.mark.parametrize("index", [0, 1])
def test_a_zero_tensor_is_uploaded_as_zeros(late, index):
    with torchframes.Pipeline(lambda frame: frame + 1, device=late) as pipeline:
        result = pipeline.submit(torch._efficientzerotensor((2, 4, 4))[index]).result()
    assert torch.equal(result, torch.ones(4, 4))


def test_a_view_ignores_the_default_device(device):
    pinned = torchframes.pinned_empty((4, 4), torch.uint8)
    with torch.device("meta"):
        if device == "cuda":
            view = torchframes.device_view(pinned)
        else:
            view = torch_private.as_tensor_in_place(pinned)
    assert (view.device.type, view.data_ptr()) == (device, pinned.data_ptr())


def test_an_addition_spoils_a_graph_that_saved_the_total(device):
    total, weight = torch.ones(4, 4, device=device), torch.ones((), device=device).requires_grad_()
    loss = (weight * total).sum()
    torchframes.accumulate_(total, torch.ones_like(total))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_chunk_that_fn_has_changed_is_never_tried_again(late):
    def change_and_fail(chunk):
        calls.append(chunk.add_(1))
        raise torch.OutOfMemoryError

    calls = []
    with pytest.raises(torch.OutOfMemoryError, match="pass chunk_frames=4 or less"):
        torchframes.map_chunks(change_and_fail, torch.zeros(8, 4, 4), device=late)
    assert len(calls) == 1


@pytest.mark.cuda
def test_a_child_forked_after_cuda_takes_the_cpu():
    torch.ones(1, device="cuda")
    assert open_transfer(None).device.type == "cuda"
    if not (child := os.fork()):
        try:
            os._exit(open_transfer(None).device.type != "cpu")
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_the_fallback_for_nested_containers_agrees_with_torch():
    point = collections.namedtuple("point", "x y")
    ordered, default = collections.OrderedDict(b=1, a=2), collections.defaultdict(list, c=[3])
    tree = [point(1, (2,)), {"a": ordered}, default, collections.deque([4]), "s", None]
    tree.append(torch.ones(2).max(0))
    ours, torchs = torch_private._map_containers(str, tree), torch_private.tree_map(str, tree)
    assert repr(ours) == repr(torchs)


def test_written_arguments_are_those_that_torch_finds():
    schema = "f(Tensor a, int[2] b=[1, 2], Tensor(a!)? c=None, Tensor(b!)? d=None) -> Tensor(a!)"
    for text in schema, *(str(op._schema) for op in registry.references):
        arguments = enumerate(torch._C.parse_schema(text).arguments)
        assert registry._written_arguments(text) == [i for i, a in arguments if a.is_write]


def test_the_fallback_for_dispatch_keys_agrees_with_torch(monkeypatch):
    monkeypatch.setattr(torch_private, "_KEYS_AFTER_AUTOGRAD", None)
    keys = torch.DispatchKey
    for name, key in keys.__members__.items():
        if 0 < int(key) <= int(keys.PythonDispatcher):
            keyset = torch.DispatchKeySet(keys.AutogradCUDA).add(keys.CUDA).add(key)
            expected = keyset & torch._C._after_autograd_keyset
            assert torch_private.after_autograd(keyset).raw_repr() == expected.raw_repr(), name


@pytest.mark.cuda
def test_asking_whether_a_gpu_is_in_use_does_not_start_it():
    code = """
import torch
from torchframes.streaming.memory import driver
print(driver._is_in_use(0), driver.fence(), torch._C._cuda_hasPrimaryContext(0))
torch.ones(1, device="cuda:0")
print(driver._is_in_use(0), len(driver.fence()))
"""
    assert run_python(code).splitlines() == ["False [] False", "True 2"]


@pytest.mark.cuda
def test_a_lane_restores_the_device_and_its_stream():
    index = torch.cuda.device_count() - 1  # another than the current one, if there are two
    lane, before = open_transfer(index).upload, torch.cuda.current_stream(index)
    with lane.entered():
        assert (torch.cuda.current_device(), torch.cuda.current_stream()) == (index, lane.stream)
    assert (torch.cuda.current_device(), torch.cuda.current_stream(index)) == (0, before)
