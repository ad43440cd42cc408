"""`chunked_tile_means` and `chunked_accumulate_`."""

import late_devices
import numpy as np
import oracle
import pytest
import scripting
import tile_oracle
import torch
from late_devices import linger
from oracle import random_frames
from processes import run_saved_model

import torchframes
from torchframes import chunked_accumulate_, chunked_tile_means

ops = torch.ops.torchframes
FRAMES = random_frames((11, 12, 20), torch.uint16)
SOURCES = {
    "tensor": lambda: FRAMES,
    "pinned": lambda: late_devices.pinned_copy(FRAMES),
    "array": FRAMES.numpy,
    "big-endian": lambda: FRAMES.numpy().astype(">u2"),
    "iterator": lambda: iter(FRAMES),
    "reused buffer": lambda: map(torch.empty_like(FRAMES[0]).copy_, FRAMES),
}


class Model(torch.nn.Module):
    def forward(self, total: torch.Tensor, frames: torch.Tensor):
        return chunked_tile_means(frames, 3, None, 4), chunked_accumulate_(total.clone(), frames, 4)


def check(results, frames=FRAMES):
    means, total = results
    assert means.is_cpu
    oracle.assert_means(means, oracle.tile_stats(frames, 3)[0], frames)
    np.testing.assert_array_equal(total.cpu(), oracle.widened(frames).sum(0))


def zeros(device="cpu"):
    return torch.zeros(FRAMES.shape[1:], dtype=torch.int32, device=device)


@pytest.mark.parametrize("chunk_frames", [None, 1, 4])
@pytest.mark.parametrize("name", SOURCES)
def test_any_source_and_chunk_size_gives_the_same_bits(late, name, chunk_frames):
    means = chunked_tile_means(SOURCES[name](), 3, chunk_frames=chunk_frames, device=late)
    check((means, chunked_accumulate_(zeros(late), SOURCES[name](), chunk_frames)))


@pytest.mark.each_value
@pytest.mark.parametrize("bayer", [None, "rggb", "bggr", "grbg", "gbrg"])
@pytest.mark.parametrize("name", SOURCES)
def test_valid_values_of_each_colour(late, name, bayer):
    arguments = {"tile": (4, 3), "valid": (9000, 50000), "bayer": bayer}
    means = chunked_tile_means(SOURCES[name](), chunk_frames=4, device=late, **arguments)
    oracle.assert_means(means, tile_oracle.tile_stats(FRAMES, **arguments)[0], FRAMES)


class MosaicModel(torch.nn.Module):
    def forward(self, frames: torch.Tensor):
        return chunked_tile_means(frames, 2, chunk_frames=4, valid=(9000, 50000), bayer="gbrg")


def decomposed(model):
    program = torch.export.export(model, (FRAMES,))
    program = program.run_decompositions(torchframes.export.decompositions())
    assert "ops.torchframes" not in program.graph_module.code
    return program.module()


@pytest.mark.parametrize(
    "convert",
    [
        scripting.SCRIPTED,
        pytest.param(torch.vmap, id="vmap"),
        pytest.param(decomposed, id="exported", marks=pytest.mark.slow),
        pytest.param(
            lambda model: torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager"),
            id="compiled",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_mosaic_in_a_graph(convert):
    expected = tile_oracle.tile_stats(FRAMES, 2, valid=(9000, 50000), bayer="gbrg")[0]
    oracle.assert_means(convert(MosaicModel())(FRAMES), expected, FRAMES)


@pytest.mark.parametrize("source", [lambda frames: frames, iter], ids=["tensor", "iterator"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bayer": "rgb"}, "bayer must be"),
        ({"bayer": "rggb"}, "got 11 rows and 20 columns"),
        ({"valid": (2, 1)}, "low <= high"),
    ],
)
def test_a_bad_pattern_or_range(source, arguments, message):
    with pytest.raises(ValueError, match=message):
        chunked_tile_means(source(FRAMES[:, 1:]), 2, **arguments)


def test_pinned_frames_may_change_at_once(late):
    frames = late_devices.pinned_copy(FRAMES)
    chunked_accumulate_(zeros(late), frames).cpu()  # a first call is slow
    total = chunked_accumulate_(linger(zeros(late), 0.1), frames)
    frames.fill_(0)
    np.testing.assert_array_equal(total.cpu(), oracle.widened(FRAMES).sum(0))


def test_many_chunks_come_back_in_order(late):
    frames = random_frames((150, 6, 6))
    assert torch.equal(
        chunked_tile_means(frames, 3, None, 1, late), torchframes.tile_means(frames, 3)
    )


def test_large_frames_from_one_buffer(late):
    frames = random_frames((3, 1030, 1030))
    means = chunked_tile_means(map(torch.empty_like(frames[0]).copy_, frames), 3, device=late)
    oracle.assert_means(means, oracle.tile_stats(frames, 3)[0], frames)


def test_one_frame_and_none(late):
    frame = FRAMES[0]
    assert torch.equal(chunked_tile_means(frame, 3, device=late), torchframes.tile_means(frame, 3))
    assert torch.equal(chunked_accumulate_(zeros(late), frame).cpu(), frame.int())
    assert chunked_tile_means(FRAMES[:0], 3, device=late).shape == (0, 3, 3)
    assert not chunked_accumulate_(zeros(late), FRAMES[:0]).any()


def test_opcheck(device):
    frames = FRAMES.float()
    torch.library.opcheck(ops.chunked_accumulate_.default, (zeros(device).float(), frames, 4))
    arguments = frames.requires_grad_(), [2, 3], None, 4, torch.device(device)
    torch.library.opcheck(ops.chunked_tile_means.default, arguments)


@scripting.required
def test_script(device, tmp_path):
    torch.jit.save(torch.jit.script(Model()), tmp_path / "model.pt")
    check(run_saved_model(tmp_path / "model.pt", (zeros(device), FRAMES)))


def test_compile_export_and_vmap(device):
    example = zeros(device), FRAMES
    check(torch.compile(Model(), fullgraph=True, dynamic=True)(*example))
    program = torch.export.export(Model(), example)
    program = program.run_decompositions(torchframes.export.decompositions())
    assert "torchframes" not in program.graph_module.code
    check(program.module()(*example))
    mapped = torch.vmap(Model())(*(torch.stack([tensor] * 2) for tensor in example))
    check([result[1] for result in mapped])


@pytest.mark.each_value
@pytest.mark.parametrize("bayer", [None, "grbg"])
@pytest.mark.parametrize("valid", [None, (-70, 110)], ids=str)
def test_gradients(device, bayer, valid):
    frames = random_frames((3, 8, 10), torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: chunked_tile_means(x, 2, None, 2, device, valid=valid, bayer=bayer),
        frames,
        fast_mode=True,
    )


@pytest.mark.parametrize(
    ("frames", "chunk_frames", "error", "message"),
    [
        (FRAMES.mT, None, ValueError, "total has the shape"),
        (FRAMES.float(), None, TypeError, "cannot hold"),
        (FRAMES, 0, ValueError, "chunk_frames must be 1 or more"),
        ([*FRAMES, FRAMES[0].T], 2, ValueError, "frame 11 has the shape"),
        (list(FRAMES[0]), None, ValueError, r"each frame of the source has \(20,\)"),
    ],
)
def test_a_refused_stack_leaves_the_total(late, frames, chunk_frames, error, message):
    total = zeros(late)
    with pytest.raises(error, match=message):
        chunked_accumulate_(total, frames, chunk_frames)
    assert not total.any()


def test_a_total_among_its_frames_is_refused():
    frames = FRAMES.int()
    with pytest.raises(ValueError, match="shares memory"):
        chunked_accumulate_(frames[-1], frames, 2)
    assert torch.equal(frames, FRAMES.int())


def test_an_iterable_that_needs_a_gradient_is_refused():
    frames, total = list(torch.ones(3, 4, 4, requires_grad=True)), torch.zeros(4, 4)
    with pytest.raises(RuntimeError, match="no gradient"):
        chunked_tile_means(frames, 2)
    with pytest.raises(RuntimeError, match="no gradient"):
        chunked_accumulate_(total, frames)
    with torch.no_grad():
        assert chunked_accumulate_(total, frames).eq(3).all()


def test_one_big_endian_frame_is_a_frame():
    frame, total = FRAMES[0].numpy().astype(">u2"), torch.zeros(12, 20, dtype=torch.int32)
    np.testing.assert_array_equal(chunked_accumulate_(total, frame), frame)
    np.testing.assert_array_equal(chunked_tile_means(frame, (12, 20)), frame)


def test_an_empty_part_of_a_file_has_no_means(tmp_path):
    pytest.importorskip("tifffile").imwrite(tmp_path / "a.tif", FRAMES.numpy(), compression="zlib")
    np.save(tmp_path / "a.npy", FRAMES.numpy())
    for path in tmp_path.iterdir():
        means = chunked_tile_means(torchframes.open_frames(path)[:0], (2, 3))
        assert (means.shape, means.dtype) == ((0, 2, 3), torch.float32)
        means = chunked_tile_means(torchframes.open_frames(path)[:0], (2, 3), bayer="rggb")
        assert means.shape == (0, 4, 2, 3)
