"""A total holds the true sum, or the call fails."""

import numpy as np
import pytest
import stack_oracle
import torch
from oracle import random_frames
from processes import run_python
from sampling import NOT_NUMBA, TRITON

import torchframes
from torchframes import accumulate_, chunked_accumulate_

PAIRS = [
    ("bool", "uint8"), ("uint8", "uint8"), ("int8", "int8"), ("uint8", "int16"), ("int8", "int16"),
    ("uint8", "uint16"), ("int16", "int16"), ("uint16", "uint16"), ("uint16", "int32"),
    ("uint16", "uint32"), ("int32", "int32"), ("uint32", "uint32"), ("int16", "int64"),
    ("uint32", "uint64"), ("int64", "int64"),
]  # fmt: skip


def filled(shape, value, dtype):
    return torch.from_numpy(np.full(shape, value, dtype))


def assert_overflows(backend, total, *arguments):
    if backend.device == "cuda":  # it would end CUDA for this process, so see `GPU_CASES`
        return
    before = total.numpy().copy()
    error = Exception if backend.interpreted else OverflowError
    with pytest.raises(error, match="integer overflow"):
        backend.accumulate_(total, *arguments)
    assert backend.interpreted or (total.numpy() == before).all()


@pytest.mark.each_value(backend=["reference"])
@pytest.mark.each_value(backend=TRITON)
@pytest.mark.pairwise(
    backend=["cpu"], total_dtype=["int16", "int64"], dtype=["uint8", "int16", "int64"]
)
@pytest.mark.parametrize("count", [1, 19])
@pytest.mark.parametrize(("dtype", "total_dtype"), PAIRS)
def test_a_total_may_reach_its_limits_but_not_pass_them(backend, dtype, total_dtype, count):
    limits, step = np.iinfo(total_dtype), 1 if dtype == "bool" else 5
    ends = [(limits.max, step), (limits.min, -step)] if dtype[0] == "i" else [(limits.max, step)]
    for end, value in ends:
        frames = filled((count, 3, 70), value, dtype)
        total = filled((3, 70), end - count * value, total_dtype)
        assert (backend.accumulate_(total.clone(), frames).numpy() == end).all()
        total.numpy()[2, 69] = end - count * value + (1 if value > 0 else -1)
        assert_overflows(backend, total, frames)


@pytest.mark.each_value(backend=NOT_NUMBA)
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize(
    ("count", "value", "dtype", "total_dtype", "wrapped"),
    [
        (200, 200, "uint8", "int16", -25_536),
        (40_000, 60_000, "uint16", "int32", -1_894_967_296),
        # These wrap all the way round, to the value that they started from.
        (512, 128, "uint8", "int16", 0),
        (4, 2**30, "int32", "int32", 0),
        (4, 2**62, "int64", "int64", 0),
        (16, 2**60, "int64", "int64", 0),
    ],
)
def test_long_sums_overflow_unless_asked_to_wrap(
    backend, count, value, dtype, total_dtype, wrapped
):
    if count > 1000:
        backend.skip_if_slow()
    frames, total = filled((count, 2, 8), value, dtype), filled((2, 8), 0, total_dtype)
    assert_overflows(backend, total.clone(), frames)
    assert (backend.accumulate_(total, frames, overflow="wrap") == wrapped).all()


@pytest.mark.each_value(backend=NOT_NUMBA)
@pytest.mark.each_value(backend=["cpu"], dtype=["int16"])
@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
def test_only_the_final_sum_must_fit(backend, dtype):
    frames = filled((24, 2, 8), np.iinfo(dtype).max, dtype)
    frames[12:] *= -1
    assert (backend.accumulate_(filled((2, 8), 7, dtype), frames) == 7).all()


@pytest.mark.each_value(backend=NOT_NUMBA)
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("shape", [(3, 5), (4, 70)], ids=str)
@pytest.mark.parametrize("turned", [False, True])
def test_pixels_that_are_masked_or_moved_away_do_not_overflow(backend, shape, turned):
    frames, total = filled((9, *shape), 200, "uint8"), filled(shape, 0, "int16")
    total = total.mT.contiguous().mT if turned else total
    total[0, 1] = 32_767
    still = total == 0
    for mask, shifts in (
        (still, None),
        (still.repeat(9, 1, 1), None),
        (None, torch.tensor([[1, 0]] * 9)),
    ):
        stack_oracle.check_accumulate(backend, total, frames, mask, shifts)
        assert total[0, 1] == 32_767
    assert_overflows(backend, total, frames, ~still, torch.zeros(9, 2, dtype=torch.int64))


def test_any_thread_reports_an_overflow():
    frame, threads = filled((4096, 2048), 1, "uint8"), torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        for row in 0, 4095:
            total = filled(frame.shape, 0, "int16")
            total[row, 5] = 32_767
            with pytest.raises(OverflowError, match=rf"int16 would be 32,768 at \({row}, 5\)"):
                accumulate_(total, frame)
            assert total.sum() == 32_767
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("source", [lambda frames: frames, list], ids=["tensor", "list"])
def test_chunks_overflow_and_leave_the_total(source):
    frames, total = filled((200, 2, 8), 200, "uint8"), filled((2, 8), 0, "int16")
    with pytest.raises(OverflowError, match="integer overflow"):
        chunked_accumulate_(total, source(frames), chunk_frames=16)
    assert (total == 0).all()
    assert (chunked_accumulate_(total, source(frames), 16, overflow="wrap") == -25_536).all()


class Adding(torch.nn.Module):
    def __init__(self, overflow="raise"):
        super().__init__()
        self.overflow = overflow

    def forward(self, total, frames):
        return accumulate_(total, frames, overflow=self.overflow) + 0


def decomposed(model, inputs):
    program = torch.export.export(model.eval(), inputs)
    return program.run_decompositions(torchframes.export.decompositions())


FRONT_ENDS = {
    "compiled": lambda model, inputs: torch.compile(model, fullgraph=True),
    "exported": lambda model, inputs: torch.export.export(model, inputs).module(),
    "decomposed": lambda model, inputs: decomposed(model, inputs).module(),
    "mapped": lambda model, inputs: lambda *pair: torch.vmap(model)(*(t[None] for t in pair))[0],
}


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_front_ends_check_or_wrap(name):
    inputs = filled((2, 8), 30_000, "int16"), filled((20, 2, 8), 100, "uint8")
    model = FRONT_ENDS[name](Adding(), inputs)
    assert (model(*inputs) == 32_000).all()
    with pytest.raises((OverflowError, RuntimeError), match="integer overflow"):
        model(*inputs)
    assert (FRONT_ENDS[name](Adding("wrap"), inputs)(*inputs) == 34_000 - 2**16).all()


@pytest.mark.slow
def test_an_onnx_model_fails_instead_of_wrapping(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    total, frames = filled((2, 8), 30_000, "int32"), filled((20, 2, 8), 100, "uint8")
    torch.onnx.export(decomposed(Adding(), (total, frames)), f=tmp_path / "m.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    names = [given.name for given in session.get_inputs()]

    def run(total):
        return session.run(None, dict(zip(names, (total.numpy(), frames.numpy()), strict=True)))[0]

    assert (run(total) == 32_000).all()
    with pytest.raises(Exception, match="out of data bounds"):
        run(filled((2, 8), 2**31 - 2000, "int32"))


# The frames' shape and dtype, the total's dtype, and how the sum is called.
GPU_CASES = {
    "one frame": ((1, 480, 640), "int16", "int16", "eager"),
    "unsigned": ((9, 480, 640), "uint16", "uint32", "eager"),
    "64 bits": ((9, 480, 640), "int64", "int64", "eager"),
    "in parts": ((40_000, 8, 16), "uint16", "int32", "eager"),
    "by columns": ((9, 479, 639), "uint8", "int16", "turned"),
    "in a graph": ((9, 480, 640), "uint8", "int16", "graph"),
    "in chunks": ((9, 480, 640), "uint8", "int16", "chunked"),
    "compiled": ((9, 480, 640), "uint8", "int32", "compiled"),
    "decomposed": ((9, 48, 64), "uint8", "int32", "decomposed"),
}


def overflow_on_the_gpu(name):
    """Fills the total to its limit, then passes that. Needs a process of its own."""
    shape, dtype, total_dtype, way = GPU_CASES[name]
    highest = np.iinfo(total_dtype).max
    start = filled(shape[1:], 0, total_dtype)
    start.numpy()[-1, -1] = highest - 3 * shape[0]
    frames, total = filled(shape, 3, dtype), start.cuda()
    frames = frames if way == "chunked" else frames.cuda()
    total = total.mT.contiguous().mT if way == "turned" else total
    model = FRONT_ENDS[way](Adding(), (total, frames)) if way in FRONT_ENDS else accumulate_

    def add():
        if way == "chunked":
            chunked_accumulate_(total, frames, chunk_frames=4)
        else:
            model(total, frames)

    add()
    total.copy_(start)
    if way == "graph":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            add()
        add = graph.replay
    torch.cuda.set_sync_debug_mode("default" if way == "chunked" else "error")
    add()
    torch.cuda.set_sync_debug_mode("default")
    assert total.cpu().numpy()[-1, -1] == highest
    print("it fitted", flush=True)
    add()
    torch.cuda.synchronize()


@pytest.mark.each_value(name=["one frame", "in parts", "in chunks"])
@pytest.mark.cuda
@pytest.mark.parametrize("name", GPU_CASES)
def test_a_gpu_fails_and_names_the_overflow(name):
    with pytest.raises(AssertionError, match=r"(?s)it fitted.*device-side assert") as failure:
        run_python(f"import test_overflow; test_overflow.overflow_on_the_gpu({name!r})")
    assert "integer overflow" in str(failure.value)


@pytest.mark.each_value(backend=["cpu", "reference", "triton-crowded"], dtype=[torch.float32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32], ids=str)
def test_a_float32_total_does_not_drift(backend, dtype):
    count = 2000 if backend.interpreted else 1_000_000
    frame = torch.tensor([[0.1, 3.3, 1234.567, 60_001.0]]).to(dtype)
    total = backend.accumulate_(torch.zeros(1, 4), frame.expand(count, 1, 4))
    np.testing.assert_allclose(total, count * frame.double(), rtol=3e-7)


def test_a_float32_total_is_rounded_once(backend):
    frames = filled((257, 1, 4), 65_535, "uint16")  # float32 cannot hold their sum
    before = np.array([[-1, -3, -(2**24), -257 * 2**16]], np.float32)
    total = backend.accumulate_(torch.tensor(before), frames)
    np.testing.assert_array_equal(total, before.astype(np.float64) + 257 * 65_535)


def test_a_float32_total_is_as_accurate_as_torch_sum(backend):
    frames = random_frames((300 if backend.interpreted else 20_000, 4, 16), torch.float32).abs()
    exact = frames.numpy().sum(0, np.float64)
    ours = backend.accumulate_(torch.zeros(4, 16), frames)
    assert np.abs(ours.numpy() - exact).max() <= np.abs(frames.sum(0).numpy() - exact).max()


@pytest.mark.parametrize("source", [lambda frames: frames, list], ids=["tensor", "list"])
def test_small_chunks_do_not_make_a_float32_total_drift(device, source):
    frames, total = torch.full((3000, 1, 4), 0.1), torch.zeros(1, 4, device=device)
    chunked_accumulate_(total, source(frames), chunk_frames=1)
    np.testing.assert_allclose(total.cpu(), frames.double().sum(0), rtol=1e-7)


@pytest.mark.parametrize("source", [lambda frames: frames, list], ids=["tensor", "list"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_chunks_refuse_a_half_precision_total(device, source, dtype):
    total = torch.zeros(2, 8, dtype=dtype, device=device)
    with pytest.raises(TypeError, match="float32"):
        chunked_accumulate_(total, source(torch.ones(5000, 2, 8, dtype=dtype)))
