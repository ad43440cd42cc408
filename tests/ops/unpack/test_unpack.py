"""`unpack`, against the layouts that MIPI CSI-2 and GenICam's PFNC define."""

import numpy as np
import pytest
import torch
from front_ends import DYNAMIC, FrontEnds
from oracle import random_frames
from processes import run_python

import torchframes

TENS = [0b10_0000_0001, 0b01_0101_0110, 0b11_1010_1011, 0b00_1111_1100]
WRITTEN_OUT = {
    "mipi10": ([0b10000000, 0b01010101, 0b11101010, 0b00111111, 0b00_11_10_01], TENS),
    "mono10p": ([0b00000001, 0b010110_10, 0b1011_0101, 0b00_111010, 0b00111111], TENS),
    "mipi12": ([0x12, 0xAB, 0xC3], [0x123, 0xABC]),
    "mono12p": ([0x23, 0xC1, 0xAB], [0x123, 0xABC]),
}
PACKINGS = list(WRITTEN_OUT)
# Each makes a view whose rows have n bytes.
LAYOUTS = {
    "one row": lambda n: random_frames((n,)),
    "contiguous": lambda n: random_frames((2, 3, n)),
    "padded": lambda n: random_frames((2, 3, n + -n % 64))[..., :n],
    "odd offset": lambda n: random_frames((3 * n + 1,))[1:].view(3, n),
    "odd pitch": lambda n: random_frames((4, n + 7))[1:, 3:-4],
    "stepped": lambda n: random_frames((3, 2 * n))[:, ::2],
    "transposed": lambda n: random_frames((n, 3)).mT,
    "expanded": lambda n: random_frames((1, n)).expand(3, n),
    "one byte": lambda n: random_frames((2, 1)).expand(2, n),
    "many dimensions": lambda n: random_frames((2, 3, 2, 3, n))[:, 1:, :, ::2].transpose(0, 2),
}


def unpacked(frames, packing):
    """Takes the bytes apart into bits, and puts each pixel's together, lowest first."""
    depth, group = (10, 5) if "10" in packing else (12, 3)
    *batch, length = frames.shape
    bits = np.unpackbits(frames.numpy()[..., None], axis=-1, bitorder="little")
    if packing.startswith("mipi"):
        groups = bits.reshape(-1, group, 8)
        bits = np.concatenate([groups[:, -1].reshape(-1, group - 1, depth - 8), groups[:, :-1]], -1)
    return bits.reshape(*batch, length * 8 // depth, depth) @ 2 ** np.arange(depth, dtype="u2")


def check(backend, frames, packing):
    pixels = backend.unpack(frames, packing)
    assert pixels.is_contiguous()
    np.testing.assert_array_equal(pixels.numpy(), unpacked(frames, packing), strict=True)


@pytest.mark.parametrize("packing", PACKINGS)
def test_bytes_that_are_written_out(backend, packing):
    packed, pixels = WRITTEN_OUT[packing]
    assert backend.unpack(torch.tensor(packed * 9).byte(), packing).tolist() == pixels * 9


@pytest.mark.each_value
@pytest.mark.pairwise(backend=["cpu"])
@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("groups", [1, 4, 16, 37])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(backend, packing, groups, layout):
    check(backend, LAYOUTS[layout](groups * len(WRITTEN_OUT[packing][0])), packing)


@pytest.mark.parametrize("shape", [(0,), (0, 15), (3, 0)], ids=str)
def test_no_bytes(backend, shape):
    check(backend, random_frames(shape), "mipi12")


@pytest.mark.each_value(backend=["cpu", "triton"], packing=["mipi10"], length=[4815])
@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("length", [4800, 4815, 4860])
def test_large_frames_on_several_threads(backend, packing, length):
    backend.skip_if_slow()
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        check(backend, random_frames((1001, 4860))[:, :length], packing)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("frames", "packing", "error", "message"),
    [
        (np.zeros(5, "u1"), "mipi10", TypeError, "frames must be a tensor"),
        (torch.zeros(5).short(), "mipi10", TypeError, "must be bytes, got torch.int16"),
        (torch.zeros(5, requires_grad=True), "mipi10", TypeError, "must be bytes"),
        (torch.zeros(5).byte().to_sparse(), "mipi10", TypeError, "must be dense"),
        (torch.tensor(1).byte(), "mipi10", ValueError, "must have the shape"),
        (torch.zeros(5, 32).byte(), "mipi10", ValueError, r"32 bytes.* width \* 5 // 4"),
        (torch.zeros(5).byte(), "mono12p", ValueError, "2 pixels into each 3 bytes"),
        (torch.zeros(5).byte(), "raw10", ValueError, "one of 'mipi10', .* got 'raw10'"),
        (torch.zeros(5).byte(), ["mipi10"], ValueError, "packing must be one of"),
    ],
)
def test_bad_input(frames, packing, error, message):
    with pytest.raises(error, match=message):
        torchframes.unpack(frames, packing)


class Model(torch.nn.Module):
    def forward(self, frames: torch.Tensor):
        return torchframes.unpack(frames, "mipi10"), torchframes.unpack(frames, "mono12p")


class TestFrontEnds(FrontEnds):
    model, dynamic_shapes = Model, ([DYNAMIC] * 3,)

    @staticmethod
    def inputs(shape=(6, 5, 7), dtype=torch.uint8, device="cpu", seed=0):
        return (random_frames((*shape[:-1], 15 * shape[-1]), dtype, seed).to(device),)

    @staticmethod
    def check(results, frames):
        for result, packing in zip(results, ["mipi10", "mono12p"], strict=True):
            pixels = torch.as_tensor(result).cpu().numpy()
            np.testing.assert_array_equal(pixels, unpacked(frames.cpu(), packing), strict=True)

    @pytest.mark.slow
    def test_onnx_runs_without_us(self, tmp_path):
        self.check_onnx(torch.uint8, tmp_path)

    @pytest.mark.parametrize("dim", [0, 3])
    def test_vmap(self, device, dim):
        self.check_vmap(device, (dim,))


@pytest.mark.slow
def test_opcheck(device):
    frames = random_frames((15, 4)).to(device).mT
    torch.library.opcheck(torch.ops.torchframes.unpack.default, (frames, "mipi10"))


@pytest.mark.slow
def test_only_the_result_takes_memory(device):
    code = """
import sys, peaks, torch, torchframes
frames = torch.ones(4096, 5184, dtype=torch.uint8, device=sys.argv[1])[:, :5120]
torchframes.unpack(frames, "mipi10")
peaks.print_peak(sys.argv[1], torchframes.unpack, frames, "mipi10")
"""
    assert int(run_python(code, device)) < 1.2 * 2 * 4096 * 4096
