"""`FrameWriter` and `OutputFile`, called from Python. tests/cli covers them through commands."""

import numpy as np
import pytest
import torch

from torchframes.io import FileError, FrameWriter, OutputFile

DTYPES = ["bool", "u1", "i1", "i2", "u2", ">u2", "u4", "i8", "f2", "f4", "f8"]
READERS = {".tif": ("tifffile", "imread"), ".FITS": ("astropy.io.fits", "getdata")}


@pytest.mark.parametrize("extension", READERS)
@pytest.mark.parametrize("shape", [(5, 3), (3, 5, 6), (2, 5, 4)])
def test_images_and_stacks_keep_every_bit(tmp_path, extension, shape):
    module, function = READERS[extension]
    read, path = getattr(pytest.importorskip(module), function), tmp_path / f"out{extension}"
    random = np.random.default_rng(0)
    for dtype in map(np.dtype, DTYPES):
        frames = random.integers(-(2**63), 2**63, (2, *shape))
        frames = (frames > 0 if dtype.kind == "b" else frames).astype(dtype.str.replace("f", "i"))
        frames = (frames / 7).astype(dtype) if dtype.kind == "f" else frames
        for is_image in True, False:
            with OutputFile(path, overwrite=True) as output:
                writer = FrameWriter(output, is_image=is_image, is_color=shape[0] == 3)
                for frame in frames[: 1 if is_image else 2]:
                    writer.add(frame[None])
                writer.finish()
            np.testing.assert_array_equal(read(path), frames[0] if is_image else frames)


@pytest.mark.parametrize(
    ("name", "is_image", "stacks", "message"),
    [
        ("o.txt", False, [], "must end in one of"),
        ("o.npy", False, [], "no frames to write"),
        ("o.npy", False, [torch.zeros(4, 4)], r"frame\[None\]"),
        ("o.npy", False, [torch.zeros(1, 4, 4), torch.zeros(1, 4, 5)], "but earlier had"),
        ("o.npy", True, [torch.zeros(2, 4, 4)], "an image has one frame"),
        ("o.png", True, [torch.zeros(1, 4, 4)], "a PNG holds only integers"),
    ],
)
def test_refused_frames_leave_no_file(tmp_path, name, is_image, stacks, message):
    def write(output):
        writer = FrameWriter(output, is_image=is_image)
        for frames in stacks:
            writer.add(frames)
        writer.finish()

    with pytest.raises(ValueError, match=message), OutputFile(tmp_path / name) as output:
        write(output)
    assert list(tmp_path.iterdir()) == []


def test_a_file_that_exists_is_kept(tmp_path):
    (path := tmp_path / "old").write_bytes(b"old")
    with pytest.raises(FileError, match="pass overwrite=True"), OutputFile(path):
        pass
    with (
        pytest.raises(FileError, match="an input"),
        OutputFile(path, overwrite=True, inputs=[path]),
    ):
        pass
    assert path.read_bytes() == b"old"
