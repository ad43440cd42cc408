"""NumPy arrays that lie in every way, for the tests of `as_frames`."""

import numpy as np
import torch


def noise(shape, dtype="u1"):
    rng = np.random.default_rng(0)
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        native = dtype.newbyteorder("=")
        return rng.integers(np.iinfo(native).min, np.iinfo(native).max, shape, native).astype(dtype)
    values = rng.normal(size=shape)
    if dtype.kind == "c":
        values = values + 1j * rng.normal(size=shape)
    return values > 0 if dtype.kind == "b" else values.astype(dtype)


def assert_same(frames, expected):
    assert type(frames) is torch.Tensor
    native = np.asarray(expected).astype(expected.dtype.newbyteorder("="))
    np.testing.assert_array_equal(frames.cpu().numpy(), native, strict=True)


def is_view(frames, source):
    return np.shares_memory(frames.numpy(), source)


def misaligned(values):
    memory = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    memory[...] = values
    return memory


def packed_field(values):
    records = np.zeros(values.shape, [("value", values.dtype), ("flag", "u1")])
    records["value"] = values
    return records["value"]


def read_only(values):
    values.flags.writeable = False
    return values


VIEWABLE = {
    "contiguous": lambda a: a,
    "cropped": lambda a: a[1:, 1:4, 2:],
    "stepped": lambda a: a[:, ::2, ::3],
    "transposed": lambda a: a.transpose(0, 2, 1),
    "broadcast": lambda a: np.broadcast_to(a[0], (4, *a.shape[1:])),
    "read-only": read_only,
    "one frame, reversed": lambda a: a[:1][::-1],
}
UNVIEWABLE = {
    "mirrored": lambda a: a[..., ::-1],
    "flipped crop": lambda a: a[::-1, 4:0:-2, 1:],
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "big-endian, flipped": lambda a: a.astype(a.dtype.newbyteorder(">"))[:, ::-1],
    "misaligned": misaligned,
    "odd strides": packed_field,
}


def encode(luma, pixel_format, pitch=None):
    """Frames written row by row as the format lays them out, with 128 as all the chroma."""
    content = b""
    for frame in luma:
        pairs_down, pairs_across = -(-frame.shape[0] // 2), -(-frame.shape[1] // 2)
        rows = [row.tobytes() for row in frame]
        if pixel_format in ("yuyv", "uyvy"):
            order = 1 if pixel_format == "yuyv" else -1
            rows = [row.ljust(2 * pairs_across, b"\0") for row in rows]
            rows = [b"".join(bytes([value, 128])[::order] for value in row) for row in rows]
        if pixel_format in ("nv12", "p010"):
            rows += [b"\x80" * 2 * pairs_across * frame.itemsize] * pairs_down
        content += b"".join(row.ljust(pitch or 0, b"\xff") for row in rows)
        if pixel_format == "i420":
            content += (b"\x80" * pairs_across).ljust((pitch or 0) // 2, b"\xff") * 2 * pairs_down
    return content


GRAY, COLOUR, FLAT = noise((6, 8)), noise((6, 6, 3)), bytes(48)
