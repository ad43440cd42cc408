"""Raw files and pipes of packed pixels, which are packed here from the published layouts."""

import io
import pickle

import numpy as np
import pytest
import torch

import torchframes
from torchframes import open_frames
from torchframes.io import FileError
from torchframes.workflows import frame_file

PACKINGS = ["mipi10", "mipi12", "mono10p", "mono12p"]
SHAPE = 6, 16


def pixels(packing, shape=(37, *SHAPE)):
    return np.random.default_rng(0).integers(0, 1024 if "10" in packing else 4096, shape, np.uint16)


def packed(frames, packing):
    def lowest_first(values, depth):
        bits = (values[..., None] >> np.arange(depth) & 1).reshape(*values.shape[:-1], -1)
        return np.packbits(bits, -1, bitorder="little")

    depth = 10 if "10" in packing else 12
    if packing.startswith("mono"):
        return lowest_first(frames, depth)
    groups = frames.reshape(*frames.shape[:-1], -1, 8 // (depth - 8))
    parts = (groups >> depth - 8).astype(np.uint8), lowest_first(groups, depth - 8)
    return np.concatenate(parts, -1).reshape(*frames.shape[:-1], -1)


@pytest.fixture
def dump(tmp_path):
    frames = pixels("mipi10")
    packed(frames, "mipi10").tofile(path := tmp_path / "in.raw")
    return frames, open_frames(path, shape=SHAPE, packing="mipi10")


@pytest.mark.parametrize("is_pipe", [False, True])
@pytest.mark.parametrize("packing", PACKINGS)
def test_pitch_and_offset_count_bytes(tmp_path, device, packing, is_pipe):
    frames = pixels(packing)
    rows = np.pad(packed(frames, packing), [(0, 0), (0, 0), (0, 3)], constant_values=255)
    (path := tmp_path / "in.raw").write_bytes(data := b"header!" + rows.tobytes())
    options = dict(shape=SHAPE, packing=packing.upper(), pitch=rows.shape[-1], offset=7, step=2)
    file = open_frames(io.BytesIO(data) if is_pipe else path, **options)
    assert (file.shape, file.dtype, file.pixel_format) == (SHAPE, torch.uint16, packing)
    np.testing.assert_array_equal(file.read(device).cpu(), frames[::2])


def test_every_way_to_read(dump, device):
    frames, file = dump
    np.testing.assert_array_equal(torch.stack(list(pickle.loads(pickle.dumps(file)))), frames)
    np.testing.assert_array_equal(file[-2], frames[-2])
    np.testing.assert_array_equal(file[[5, 1, 5]].read(device).cpu(), frames[[5, 1, 5]])
    np.testing.assert_array_equal(file[[1, 5]].read(device).cpu(), frames[[1, 5]])
    np.testing.assert_array_equal(file.map(torch.Tensor.float)[3:].read(device).cpu(), frames[3:])
    assert file[40:].read(device).shape == (0, *SHAPE)
    total = torchframes.stack(file, "sum", device=device, memory_limit=400).image
    np.testing.assert_array_equal(total, frames.sum(0))
    in_strips = torchframes.stack(file, "median", device=device, memory_limit=2000).image
    np.testing.assert_array_equal(in_strips, np.median(frames, 0))


def test_the_bytes_are_unpacked_on_the_device(dump, device, monkeypatch):
    seen = set()

    def unpack(frames, packing):
        seen.add((frames.device.type, frames.dtype, frames.shape[-1]))
        return torchframes.unpack(frames, packing)

    monkeypatch.setattr(frame_file, "unpack", unpack)
    dump[1].read(device)
    assert seen == {(device, torch.uint8, 20)}


def test_planes_and_a_live_pipe_that_is_cut():
    frames = pixels("mono12p", (20, 3, *SHAPE))
    data = io.BytesIO(packed(frames, "mono12p").tobytes() + b"cut")
    pipe = open_frames(data, shape=(3, *SHAPE), layout="CHW", dtype="uint16", packing="mono12p")
    live = torchframes.LiveFrames(pipe)
    np.testing.assert_array_equal(torchframes.stack(live, "median").image, np.median(frames, 0))
    assert "3 bytes into frame 20" in str(live.error)


def test_preprocess_knows_the_depth(dump):
    frames, file = dump
    np.testing.assert_allclose(file.preprocess(SHAPE).read(), frames / 1023, atol=1e-3)
    with pytest.raises(ValueError, match="has 10 bits"):
        file.map(torch.clone).preprocess(SHAPE)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(shape=(6, 18)), "a row of 18 pixels does not fit.* such as 20"),
        (dict(shape=(6, 15), packing="mono12p"), "2 pixels into 3 bytes.* 15 pixels.* such as 16"),
        (dict(shape=(6, 20)), "frames of 150.* pitch, .*packing or offset is wrong"),
        (dict(pitch=16), "at least the 20 bytes of one row, but is 16"),
        (dict(packing="raw10"), "one of mipi10, mipi12, mono10p, mono12p, but is 'raw10'"),
        (dict(packing=10), "but is 10"),
        (dict(dtype="uint8"), "which gives uint16"),
        (dict(dtype=">u2"), "which gives uint16"),
        (dict(pixel_format="gray16"), "conflicts with pixel_format"),
        (dict(shape=(6, 4, 4), layout="HWC"), "no interleaved channels"),
        (dict(max_frame_bytes=150), "takes 192 bytes"),
    ],
)
def test_options_that_do_not_fit(dump, options, cause):
    with pytest.raises(FileError, match=cause):
        open_frames(dump[1].name, **dict(shape=SHAPE, packing="mipi10") | options)
