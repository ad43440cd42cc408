"""Ops refuse read-only targets, work beyond memory, and sizes that an ONNX model cannot take."""

import numpy as np
import oracle
import preprocess_oracle
import pytest
import stack_oracle
import torch

import torchframes as tf
from torchframes.core import host_memory

FRAMES = torch.ones(3, 8, 8)
WRITES = {
    "accumulate_": lambda target: tf.accumulate_(target, FRAMES),
    "the op": lambda target: torch.ops.torchframes.accumulate_(target, FRAMES),
    "a view": lambda target: tf.accumulate_(target.mT[:4], FRAMES[:, :4]),
    "running_mean_": lambda target: tf.running_mean_(target, FRAMES, 0.5),
    "chunked": lambda target: tf.chunked_accumulate_(target, FRAMES),
    "chunked list": lambda target: tf.chunked_accumulate_(target, list(FRAMES)),
    "out": lambda target: tf.tile_means(FRAMES[0], 8, out=target),
    "valid": lambda target: tf.tile_means(FRAMES[0], 8, out=target, valid=(0, 2)),
    "bayer": lambda target: tf.tile_means(FRAMES[0], 4, out=target.view(4, 4, 4), bayer="grbg"),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("kind", ["memmap", "bytes"])
def test_read_only_memory_is_not_written(name, kind, tmp_path):
    source = bytes(256)
    if kind == "memmap":
        (tmp_path / "total").write_bytes(source)
        source = np.memmap(tmp_path / "total", np.uint8, "r")
    writable = tf.as_frames(bytearray(256), shape=(8, 8), dtype=torch.float32)[0]
    assert WRITES[name](writable).min() > 0  # so the next call finds a remembered plan
    with pytest.raises(ValueError, match=r"read-only memory.*clone"):
        WRITES[name](tf.as_frames(source, shape=(8, 8), dtype=torch.float32)[0])
    assert not any(source)


def sparse_file(path, shape):
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w") as file:
        file.create_dataset("frames", shape, "u1", chunks=(1, 256, 256), fillvalue=1)[-1, 0, 0] = 2
    return tf.open_frames(path, max_frame_bytes=2**40)


@pytest.mark.parametrize(
    ("work", "shape", "needed"),
    [
        (tf.chunked_tile_means, (10**9, 256, 256), "4,096,000,000,000"),
        (lambda file: tf.map_chunks(torch.clone, file), (10**9, 256, 256), "65,536,000,000,000"),
        (
            lambda file: tf.FrameAccumulator(device="cpu").extend(file),
            (2, 8192, 4096),
            "469,762,048",
        ),
        (
            lambda file: tf.FrameAccumulator("std", "cpu").extend(file).std(),
            (2, 4096, 2048),
            "503,316,480",
        ),
        (tf.chunked_frame_median, (4, 400_000, 400_000), "160,000,000,000"),
        (tf.chunked_frame_median, (2, 16384, 8192), "536,870,912"),
        (
            lambda file: tf.chunked_frame_median(
                list(file[:1]) * 10**4, device="cpu", memory_limit=2**40
            ),
            (1, 256, 256),
            r"[\d,]+",
        ),
    ],
    ids=["means", "map", "accumulator", "its result", "a frame", "median", "its strips"],
)
def test_work_beyond_memory_is_refused_with_its_size(work, shape, needed, tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "usable_bytes", lambda assumed=0: 400 * 2**20)
    with pytest.raises(MemoryError, match=f"needs {needed} bytes"):
        work(sparse_file(tmp_path / "sparse.h5", shape))


def test_a_stack_of_more_tile_means_than_fit_is_refused():
    with pytest.raises(MemoryError, match="needs 4,096,000,000,000,000 bytes"):
        tf.chunked_tile_means(torch.ones(64, 64).expand(10**12, 64, 64))


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, frames):
        return self.function(frames)


def as_onnx(function, shape, path):
    onnxruntime = pytest.importorskip("onnxruntime")
    sizes = [[torch.export.Dim.AUTO] * 3]
    example = oracle.random_frames(shape)
    program = torch.export.export(Model(function).eval(), (example,), dynamic_shapes=sizes)
    torch.onnx.export(program.run_decompositions(tf.export.decompositions()), f=path, verbose=False)
    session = onnxruntime.InferenceSession(path)
    return lambda frames: session.run(None, {"frames": frames.numpy()})[0]


@pytest.mark.each_value(least=[(2, 6, 8)])
@pytest.mark.parametrize(
    ("function", "expect", "least", "too_small"),
    [
        (
            lambda x: tf.tile_means(x, (6, 8)),
            lambda x: oracle.tile_stats(x, (6, 8))[0],
            (2, 6, 8),
            [(2, 5, 8), (2, 6, 7)],
        ),
        (
            lambda x: tf.tile_stats(x, 6).max,
            lambda x: oracle.tile_stats(x, 6)[3],
            (2, 6, 6),
            [(2, 5, 9)],
        ),
        (
            lambda x: tf.tile_histograms(x, 6, bins=2)[..., 1],
            lambda x: oracle.tile_stats(x, 6, mask=x >= 128)[4],
            (2, 6, 6),
            [(2, 5, 9)],
        ),
        (
            lambda x: tf.tile_differences(x, x // 2, 6),
            lambda x: oracle.tile_stats(x - x // 2, 6)[0],
            (2, 6, 6),
            [(2, 5, 9)],
        ),
        (
            lambda x: tf.tile_sharpness(x, 6),
            lambda x: np.zeros((2, 6, 6)),  # the variance of one pixel
            (2, 6, 6),
            [(2, 9, 5)],
        ),
        (
            lambda x: tf.preprocess(x, 5, crop=(1, 2, 8, 7)),
            lambda x: preprocess_oracle.preprocess_frame(x, 5, (1, 2, 8, 7)),
            (2, 7, 8),
            [(2, 6, 8), (2, 7, 7)],
        ),
        (
            lambda x: tf.window_mean(x, 5),
            lambda x: stack_oracle.window_mean(x, 5),
            (5, 6, 8),
            [(4, 6, 8), (3, 6, 8)],
        ),
        (
            lambda x: tf.window_mean(x, 5, 2),
            lambda x: stack_oracle.window_mean(x, 5, 2),
            (5, 6, 8),
            [(4, 6, 8), (3, 6, 8)],
        ),
    ],
    ids=["means", "stats", "histograms", "differences", "sharpness", "crop", "window", "step"],
)
def test_onnx_fails_on_frames_that_are_too_small(function, expect, least, too_small, tmp_path):
    run, frames = as_onnx(function, (9, 24, 32), tmp_path / "m.onnx"), oracle.random_frames(least)
    np.testing.assert_allclose(run(frames), expect(frames), rtol=1e-6)
    for shape in too_small:
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(oracle.random_frames(shape))


@pytest.mark.slow
def test_onnx_exported_on_one_tile_never_averages_a_larger_frame_as_one(tmp_path):
    """Torch 2.11 fixes the number of tiles then, and later releases keep it dynamic."""
    run = as_onnx(lambda x: tf.tile_means(x, tile=16), (2, 12, 14), tmp_path / "m.onnx")
    frames = oracle.random_frames((2, 40, 50))
    try:
        means = run(frames)
    except Exception as error:
        assert "ONNXRuntimeError" in str(error)  # noqa: PT017
    else:
        np.testing.assert_allclose(means, oracle.tile_stats(frames, tile=16)[0], rtol=1e-6)
