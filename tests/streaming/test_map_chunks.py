"""`map_chunks`: its results, `out`, memory limits, and how it fails."""

import functools
import gc
import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import late_devices
import numpy as np
import pytest
import torch
from late_devices import linger, tagged
from oracle import random_frames
from processes import run_python
from test_chunks import FRAMES, memmap

import torchframes
from torchframes import chunks, map_chunks
from torchframes.streaming import sizing
from torchframes.streaming.memory import pool


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("limit", [0, 4096, 20_000])
def test_frames_larger_than_any_buffer(late, limit, as_list):
    frames = random_frames((3, 2, 3, 3000), torch.int32)[..., 1:]
    torchframes.set_pinned_limit(0)
    if torchframes.pinned_bytes():
        gc.collect()  # Tensors that an earlier test pinned may wait in a reference cycle.
    torchframes.set_pinned_limit(limit)
    assert torch.equal(
        map_chunks(torch.neg, list(frames) if as_list else frames, device=late), -frames
    )
    assert torchframes.pinned_bytes() <= limit


def test_frames_that_the_device_is_still_writing(device):
    frames = FRAMES.to(device)
    for target in "cpu", device:
        source = (linger(frame) + 1 for frame in frames)
        assert torch.equal(map_chunks(torch.neg, source, chunk_frames=9, device=target), ~FRAMES)


@pytest.mark.cuda
@pytest.mark.parametrize("pinned", [False, True])
def test_on_a_side_stream_with_a_source_that_the_gpu_has_just_written(pinned, monkeypatch):
    source = late_devices.pinned_copy(tagged(60) * 0)
    view, frames = torchframes.device_view(source), tagged(60).cuda()
    torch.cuda.synchronize()
    monkeypatch.setattr(torch.cuda, "synchronize", None)
    with torch.cuda.stream(torch.cuda.Stream()):
        linger(view, 0.2).copy_(frames)
        found = map_chunks(lambda x: linger(x) + 1, source if pinned else source.mT, chunk_frames=7)
    assert found[:, -1, -1].tolist() == list(range(1, 61))


def test_a_changed_chunk_does_not_reach_the_next_overlap(late):
    found = map_chunks(lambda x: x.neg_()[:1], list(FRAMES), chunk_frames=3, overlap=2, device=late)
    assert torch.equal(found, -FRAMES[:-2])


@pytest.mark.parametrize("dtype", [torch.complex64, torch.bool, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(50,), (50, 32)], ids=str)
def test_any_dtype_and_rank(late, dtype, shape):
    values = (
        torch.randn(shape, dtype=torch.complex64)
        if dtype.is_complex
        else torch.randn(shape).round()
    ).to(dtype)
    assert torch.equal(map_chunks(torch.conj, values.conj(), chunk_frames=7, device=late), values)


def test_windows_across_chunks(late):
    found = map_chunks(
        lambda x: torchframes.window_mean(x, 4), FRAMES, chunk_frames=6, overlap=3, device=late
    )
    assert torch.equal(found, torchframes.window_mean(FRAMES, 4))


@pytest.mark.parametrize("kind", [lambda x: x, iter], ids=["array", "iterator"])
def test_nested_results_of_any_length(late, kind):
    def fn(chunk):
        return {
            "stats": torchframes.tile_stats(chunk, 2),
            "bright": chunk[chunk > 30000],
            "sum": chunk.sum()[None],
        }

    found = map_chunks(fn, kind(FRAMES), chunk_frames=5, device=late)
    assert torch.equal(found["stats"].mean, torchframes.tile_means(FRAMES, 2))
    assert torch.equal(found["bright"], FRAMES[FRAMES > 30000])
    assert found["sum"].tolist() == [part.sum() for part in FRAMES.split(5)]


def test_a_dict_of_results_goes_by_key(late):
    out = {"low": torch.empty_like(FRAMES), "high": torch.empty_like(FRAMES)}
    map_chunks(lambda x: {"high": x | 1, "low": x & -2}, FRAMES, device=late, out=out)
    assert torch.equal(out["high"], out["low"] + 1)


def test_fn_may_change_chunks_of_a_read_only_file(late, tmp_path):
    assert torch.equal(map_chunks(torch.neg_, memmap(tmp_path), device=late), -FRAMES)


WRITABLE = {
    "tensor": lambda path, device: FRAMES.clone(),
    "pinned": lambda path, device: late_devices.pinned_copy(FRAMES),
    "array": lambda path, device: FRAMES.numpy().copy(),
    "memmap": lambda path, device: np.load(memmap(path).filename, mmap_mode="r+"),
    "list": lambda path, device: list(FRAMES.numpy().copy()),
    "on the device": lambda path, device: FRAMES.to(device, copy=True),
    "list on the device": lambda path, device: list(FRAMES.to(device, copy=True)),
}


def subtract_in_map_chunks(source, device):
    return map_chunks(lambda chunk: chunk.sub_(1), source, device=device)


def subtract_in_a_loop(source, device):
    return torch.cat([chunk.sub_(1) for chunk in chunks(source, chunk_frames=1, device=device)])


def subtract_in_a_pipeline(source, device):
    with torchframes.Pipeline(lambda frame: frame.sub_(1), device=device) as pipeline:
        return torch.stack([pipeline.submit(frame).result() for frame in source])


@pytest.mark.parametrize("name", WRITABLE)
@pytest.mark.parametrize(
    "subtract", [subtract_in_map_chunks, subtract_in_a_loop, subtract_in_a_pipeline]
)
def test_work_in_place_never_changes_the_source(late, subtract, name, tmp_path):
    source = WRITABLE[name](tmp_path, late)
    assert torch.equal(subtract(source, late).cpu(), FRAMES - 1)
    assert [frame.tolist() for frame in source] == FRAMES.tolist()


def test_fn_may_change_chunks_of_a_read_only_tensor(late):
    data = FRAMES.numpy().tobytes()
    frames = torchframes.as_frames(data, shape=FRAMES.shape[1:], dtype=FRAMES.dtype)
    assert torch.equal(map_chunks(torch.neg_, frames, device=late), -FRAMES)
    assert data == FRAMES.numpy().tobytes()


def test_a_read_only_tensor_is_refused_as_out(late):
    data = bytes(FRAMES.nbytes)
    out = torchframes.as_frames(data, shape=FRAMES.shape[1:], dtype=FRAMES.dtype)
    with pytest.raises(ValueError, match=r"out is written to.*read-only"):
        map_chunks(torch.neg, FRAMES, device=late, out=out)
    assert not any(data)


def test_fn_may_reuse_its_result(late):
    result = torch.empty(5, 16, 64, dtype=torch.int32, device=late)
    found = map_chunks(lambda x: linger(result).copy_(x), tagged(100), chunk_frames=5, device=late)
    assert torch.equal(found, tagged(100))


@pytest.mark.parametrize("kind", ["pinned", "array", "strided", "memmap", "device", "source"])
def test_out(late, kind, tmp_path):
    source = FRAMES.clone()
    out = {
        "pinned": lambda: torchframes.pinned_empty(FRAMES.shape, torch.int16),
        "array": lambda: np.empty(FRAMES.shape, "i2"),
        "strided": lambda: torch.empty(FRAMES.shape[::-1], dtype=torch.int16).permute(2, 1, 0),
        "memmap": lambda: np.memmap(tmp_path / "out", "i2", "w+", shape=tuple(FRAMES.shape)),
        "device": lambda: torch.empty_like(FRAMES, device=late),
        "source": lambda: source,
    }[kind]()
    assert map_chunks(torch.neg, source, chunk_frames=4, device=late, out=out) is out
    assert out.tolist() == (-FRAMES).tolist()
    if kind == "memmap":
        assert (tmp_path / "out").read_bytes() == (-FRAMES).numpy().tobytes()
    assert len(map_chunks(torch.neg, FRAMES[:9], device=late, out=out)) == 9


def test_changes_to_a_copy_on_write_memmap_stay(late, tmp_path):
    source = np.load(memmap(tmp_path).filename, mmap_mode="c")
    source[:] = 5
    for _ in range(2):
        assert map_chunks(torch.neg, source, chunk_frames=9, device=late).unique().item() == -5


def test_inference_mode_and_progress(late, capsys):
    with torch.inference_mode():
        assert torch.equal(map_chunks(torch.neg, list(FRAMES), device=late, progress=True), -FRAMES)
    assert "23/23" in capsys.readouterr().err
    assert not map_chunks(torch.neg, FRAMES.float().requires_grad_(), device=late).requires_grad
    assert capsys.readouterr().err == ""


def test_threads_at_a_small_limit_get_their_own_frames(late):
    torchframes.set_pinned_limit(2**16)

    def work(i):
        frames = tagged(12) + 100 * i
        source = frames if i % 2 else iter(frames)
        return torch.equal(map_chunks(torch.neg, source, chunk_frames=5, device=late), -frames)

    assert all(ThreadPoolExecutor(16).map(work, range(16)))
    assert torchframes.pinned_bytes() <= 2**16


def test_a_steady_state_pins_and_allocates_nothing(late):
    def counts():
        map_chunks(torch.neg, tagged(200), chunk_frames=8, device=late)
        driver_calls = torch.cuda.memory_stats()["num_device_alloc"] if late == "cuda" else 0
        buffers = itertools.chain(*pool.pool._returned.values())
        return {buffer.memory.data_ptr() for buffer in buffers}, driver_calls

    for _ in range(3):
        counts()
    assert counts() == counts()


@pytest.mark.parametrize("ctrl_c", [False, True])
def test_a_failing_fn(late, ctrl_c):
    def fn(chunk):
        if chunk[0, 0, 0] == 10:
            return signal.default_int_handler(signal.SIGINT, None) if ctrl_c else 1 / 0
        return chunk

    with pytest.raises(KeyboardInterrupt if ctrl_c else ZeroDivisionError) as raised:
        map_chunks(fn, tagged(100), chunk_frames=5, device=late)
    assert ctrl_c or "frames 10 to 14" in raised.value.__notes__[0]
    late_devices.assert_all_returned()
    assert torch.equal(map_chunks(fn, tagged(10), device=late), tagged(10))


def test_automatic_chunks_halve_when_memory_runs_out(late, monkeypatch):
    monkeypatch.setattr(sizing, "CHUNK_BYTES", 40 * tagged(1).nbytes)
    applied, map_chunks = [], functools.partial(torchframes.map_chunks, retry=True)

    def fn(chunk):
        if len(chunk) > 6:
            raise torch.OutOfMemoryError("no room")
        applied.extend(chunk[1:, 0, 0].tolist())
        return chunk[1:]

    assert torch.equal(map_chunks(fn, tagged(150), overlap=1, device=late), tagged(150)[1:])
    assert applied == list(range(1, 150))
    with torch.inference_mode():
        doubled = map_chunks(lambda x: fn(x).mul_(2), iter(tagged(150)), overlap=1, device=late)
    assert torch.equal(doubled, 2 * tagged(150)[1:])
    with pytest.raises(
        torch.OutOfMemoryError, match=r"8 frames, which need 32,768.*chunk_frames=4"
    ):
        map_chunks(fn, tagged(150), chunk_frames=8, device=late)
    with pytest.raises(torch.OutOfMemoryError, match=r"7 frames.*lower overlap"):
        map_chunks(fn, tagged(150), overlap=6, device=late)
    with pytest.raises(torch.OutOfMemoryError, match="chunk_frames=20"):  # it would add 1 twice
        map_chunks(lambda chunk: fn(chunk.add_(1)), tagged(150), device=late)


def test_a_changed_part_of_a_halved_chunk_does_not_reach_the_next(late, monkeypatch):
    monkeypatch.setattr(sizing, "CHUNK_BYTES", 12 * FRAMES[0].nbytes)

    def fn(chunk):
        if len(chunk) > 4:
            raise torch.OutOfMemoryError("no room")
        return chunk.neg_()[:-1]

    found = map_chunks(fn, list(FRAMES), overlap=1, retry=True, device=late)
    assert torch.equal(found, -FRAMES[:-1])


def test_a_side_effect_never_happens_twice_by_default(late, monkeypatch):
    monkeypatch.setattr(sizing, "CHUNK_BYTES", 40 * tagged(1).nbytes)
    seen = []

    def fn(chunk):
        seen.extend(chunk[:, 0, 0].tolist())
        if len(chunk) > 20:
            raise torch.OutOfMemoryError("no room")
        return chunk

    with pytest.raises(torch.OutOfMemoryError, match="chunk_frames=20"):
        map_chunks(fn, tagged(150), device=late)
    assert seen == list(range(40))


def run(source=FRAMES, fn=torch.neg, **options):
    return lambda device: map_chunks(fn, source, **{"device": device, **options})


REFUSED = {
    "shape": (run([FRAMES[0], FRAMES[0].T]), ValueError, r"frame 1 has the shape \(40, 12\)"),
    "array": (run([np.ones((2, 3)), np.ones((1, 3))]), ValueError, "frame 1 has the shape"),
    "no frame": (run([FRAMES[0], None]), TypeError, "NoneType"),
    "dtype": (run([*FRAMES, FRAMES[0].int()]), TypeError, "frame 23 has the dtype torch.int32"),
    "overlap": (run(chunk_frames=4, overlap=4), ValueError, "overlap must be less"),
    "chunk": (run(chunk_frames=0), ValueError, "chunk_frames must be 1 or more"),
    "fraction": (run(chunk_frames=2.5), TypeError, "chunk_frames must be an integer"),
    "limit": (run(memory_limit=900), ValueError, "memory_limit is 900 bytes.*need 3,840"),
    "both": (run(memory_limit=9000, chunk_frames=5), ValueError, "lower chunk_frames"),
    "device": (run(device="cuda:99"), ValueError, "CUDA GPU that this process can use"),
    "name": (run(device="gpu"), ValueError, "device must be"),
    "path": (run("clip.mp4"), TypeError, "iterable of frames, got str"),
    "scalar": (run(FRAMES.sum()), ValueError, "first dimension"),
    "empty": (run([]), ValueError, "no frames"),
    "no fn": (run(fn=FRAMES), TypeError, "fn must be a function"),
    "none": (run(fn=lambda x: None), TypeError, "must return tensors"),
    "scalar result": (run(fn=torch.sum), ValueError, r"value\[None\]"),
    "ragged": (run(fn=lambda x: x.transpose(0, 1), chunk_frames=9), ValueError, "only dimension 0"),
    "out dtype": (run(out=FRAMES.float()), TypeError, "does not join with out"),
    "out rows": (run(out=FRAMES[1:].clone()), ValueError, "out has 22 rows"),
    "outs": (run(out=[FRAMES.clone()] * 2), ValueError, r"has \[.result\[0\].,"),
    "read-only": (run(out=np.broadcast_to(0, 9)), ValueError, "read-only"),
    "swapped": (run(out=np.empty(FRAMES.shape, ">i2")), ValueError, "big-endian"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(late, name):
    call, error, message = REFUSED[name]
    with pytest.raises(error, match=message):
        call(late)


@pytest.mark.cuda
def test_a_memory_limit_holds_for_a_gibibyte():
    frames = torch.ones(1, 1024, 1024, dtype=torch.uint8).expand(1024, -1, -1)
    for consume in (
        lambda: map_chunks(lambda x: linger(x).neg(), frames, memory_limit=2**26),
        lambda: [linger(chunk).shape for chunk in chunks(frames, memory_limit=2**26)],
    ):
        gc.collect()  # or the memory of earlier tests could go meanwhile
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        consume()
        assert 2**24 < torch.cuda.max_memory_allocated() - before <= 2**26


@pytest.mark.slow
def test_peak_memory_does_not_grow_with_the_source(device, tmp_path):
    code = """
import peaks, sys, numpy as np, torch, torchframes
device, path, scale = sys.argv[1:]
if device == "cuda":
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
frame = np.ones((2048, 4096), "u1")
for count in int(scale), 10 * int(scale):
    mapped = np.memmap(path, "u1", "w+", shape=(count // 8, 2048, 4096))
    for source in np.broadcast_to(frame, (count, 2048, 4096)), [frame] * (count // 4), mapped:
        means = torchframes.chunked_tile_means(source, 1, device=device, chunk_frames=2)
        assert means.sum() == (0 if source is mapped else len(source))
    on_device = torch.cuda.max_memory_reserved() if device == "cuda" else 0
    print(on_device, torchframes.pinned_bytes(), peaks.most_resident())
"""
    output = run_python(code, device, tmp_path / "sparse", 256 if device == "cuda" else 32)
    short, long = np.loadtxt(output.splitlines())
    assert (long <= short + 2**25 + 2**24).all(), (short, long)


def test_a_function_in_place_changes_the_overlap_once(device):
    source = FRAMES.to(device, copy=True)
    found = map_chunks(lambda c: c.sub_(1)[2:], source, chunk_frames=4, overlap=2, device=device)
    assert torch.equal(found, FRAMES[2:] - 1)


@pytest.mark.parametrize("kind", [torch.from_numpy, np.asarray])
def test_out_may_not_overtake_its_source(kind):
    data = kind(FRAMES.numpy().copy())
    for fn, source, out, overlap in [
        (lambda c: c[1:-1] + 1, data, data[1:], 2),
        (lambda c: {"sum": c + 1}, np.asarray(data)[::-1], {"sum": data}, 0),
        (lambda c: c.repeat_interleave(2, 0), data[:8], data, 0),
    ]:
        with pytest.raises(ValueError, match="out shares memory with the source"):
            map_chunks(fn, source, chunk_frames=4, overlap=overlap, out=out)
    np.testing.assert_array_equal(data, FRAMES)


@pytest.mark.parametrize(
    ("fn", "view", "overlap"),
    [
        (lambda c: c[2:] + c[:-2], np.s_[:], 2),
        (lambda c: c + 1, np.s_[:, :, ::-1], 0),
        (lambda c: c + 1, np.s_[2::2], 0),
    ],
)
def test_out_may_trail_its_source(fn, view, overlap):
    data = FRAMES.numpy().copy()
    expected = fn(data[view])
    found = map_chunks(fn, data[view], chunk_frames=4, overlap=overlap, out=data)
    np.testing.assert_array_equal(found, expected)


def test_one_image_is_not_cut_into_rows():
    image = pytest.importorskip("PIL.Image").new("RGB", (8, 6))
    with pytest.raises(TypeError, match="one image"):
        map_chunks(torch.clone, image)
