"""Torch's private names stay in two modules, and the package works without them."""

import ast
import os

import pytest
import torch
from processes import ROOT, run_python

import torchframes
from torchframes.core import torch_private
from torchframes.ops.common import registry
from torchframes.streaming.device_transfer import open_transfer

PACKAGE = ROOT / "torchframes"
# Named tuples document these.
TUPLE_NAMES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
UNDOCUMENTED = {"raw_repr", "from_raw_repr", "highestPriorityTypeId"}


def is_private(name):
    return name in UNDOCUMENTED or (name.startswith("_") and not name.endswith("__"))


def private_uses(source):
    """Lines that reach a private name through torch, or one that its tensors and ops have."""
    torchs = {*dir(torch.Tensor), *dir(torch.ops.aten.add.Tensor), *dir(torch.cuda.Stream)}
    torchs |= UNDOCUMENTED
    tree, roots, lines = ast.parse(source), {"torch", "_torch"}, set()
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
    # The Triton kernels have a guard of their own, and `rglob` may or may not follow their link.
    paths = [path for path in PACKAGE.rglob("*.py") if "triton_kernels" not in path.parts]
    users = {path for path in paths if private_uses(path.read_text(encoding="utf-8"))}
    assert {path.name for path in users} == {"torch_private.py", "inductor_private.py"}
    kernels = (ROOT / "triton_kernels").rglob("*.py")
    assert sum(bool(private_uses(path.read_text(encoding="utf-8"))) for path in kernels) <= 1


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


def test_this_torch_takes_the_fast_path():
    """On the public path the package is right but slower, which no other test would show."""
    assert torch_private.FAST_PATH


def test_compiling_is_not_taken_for_exporting():
    class Model(torch.nn.Module):
        def forward(self, x):
            return x + int(torch_private.is_exporting())

    zero = torch.zeros(())
    assert torch.compile(Model(), fullgraph=True, backend="eager")(zero) == 0
    for strict in False, True:
        assert torch.export.export(Model(), (zero,), strict=strict).module()(zero) == 1


# Torch needs its own names, so they are changed only while the package is imported.
ON_THE_PUBLIC_PATH = """
import sys, pytest, torch, torch._dynamo

with pytest.MonkeyPatch.context() as patch:
    frames = torch._C._dynamo.eval_frame
    if sys.argv[2] == "missing":
        patch.delattr(torch._C, "_dispatch_keys")
    else:
        patch.setattr(frames, "_FrameExecStrategy", lambda first, second, third: None)
    import torchframes
from torchframes.core import torch_private

assert not torch_private.FAST_PATH
device, same = sys.argv[1], torch.testing.assert_close
frames = torch.arange(48.0, device=device).view(3, 4, 4)
ours = lambda frames: torchframes.tile_means(frames, 2)
pooled = lambda frames: torch.nn.functional.avg_pool2d(frames, 2)

for use in [
    lambda fn: fn(frames),
    lambda fn: torch.inference_mode(fn)(frames),
    lambda fn: torch.vmap(fn)(frames[None]),
    lambda fn: torch.func.jvp(fn, (frames,), (frames,)),
    lambda fn: torch.autograd.functional.vjp(lambda x: fn(x).square().sum(), frames),
    lambda fn: torch.compile(fn, fullgraph=True, backend="aot_eager")(frames),
    lambda fn: torchframes.map_chunks(fn, frames.cpu(), chunk_frames=2, device=device),
]:
    same(use(ours), use(pooled))
same(torchframes.tile_means(frames, 2, out=frames.new_empty(3, 2, 2)), pooled(frames))
with torchframes.Pipeline(ours, device=device) as pipeline:
    same(pipeline.submit(frames.cpu()).result(), pooled(frames).cpu())

for add in torchframes.accumulate_, torch.func.functionalize(torchframes.accumulate_):
    total = torch.zeros_like(frames[0])
    add(total, frames)
    same(total, frames.sum(0))
with pytest.raises(RuntimeError, match="has no gradient"):
    torchframes.accumulate_(total, frames.clone().requires_grad_())
with torch.device("meta"):
    assert torch_private.as_tensor_in_place(frames).data_ptr() == frames.data_ptr()
"""


@pytest.mark.parametrize("name", ["missing", pytest.param("changed", marks=pytest.mark.slow)])
def test_the_public_path_gives_right_results(device, name):
    run_python(ON_THE_PUBLIC_PATH, device, name)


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


def test_schemas_are_read_as_torch_reads_them():
    schema = "f(Tensor a, int[2] b=[1, 2], Tensor(a!)? c=None, Tensor(b!)? d=None) -> Tensor(a!)"
    for text in schema, *(str(op._schema) for op in registry.references):
        arguments = list(enumerate(torch._C.parse_schema(text).arguments))
        assert registry._defaults(text) == [a.default_value for _, a in arguments]
        assert registry._written_arguments(text) == [i for i, a in arguments if a.is_write]


def test_the_keys_after_autograd_agree_with_torch():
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
def test_entering_a_stream_restores_the_device_and_its_stream():
    index = torch.cuda.device_count() - 1  # another than the current one, if there are two
    upload, before = open_transfer(index).upload, torch.cuda.current_stream(index)
    with upload.entered():
        assert (torch.cuda.current_device(), torch.cuda.current_stream()) == (index, upload.stream)
    assert (torch.cuda.current_device(), torch.cuda.current_stream(index)) == (0, before)
