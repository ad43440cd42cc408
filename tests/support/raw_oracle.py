"""Raw layouts at random, and their frames by the address of each byte."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

DTYPES = ["bool", "uint8", "int8", "<u2", ">u2", ">i2", "<i4", ">u4", "<f2", ">f4", "<f8", ">c8"]
LUMA_BYTES = {"nv12": 1, "i420": 1, "yuyv": 1, "uyvy": 1, "p010": 2, "gray8": 1, "gray16": 2}


class Layout(NamedTuple):
    options: dict
    dtype: np.dtype
    frame_bytes: int
    starts: np.ndarray  # of each pixel within a frame, channels first

    def frames(self, data):
        """None unless `data` is whole frames."""
        if len(data) % self.frame_bytes:
            return None
        starts = np.add.outer(np.arange(0, len(data), self.frame_bytes), self.starts)
        picked = np.frombuffer(data, np.uint8)[starts[..., None] + np.arange(self.dtype.itemsize)]
        if self.dtype == bool:
            return picked[..., 0] != 0
        frames = np.frombuffer(picked.tobytes(), self.dtype).reshape(starts.shape)
        return frames.astype(self.dtype.newbyteorder("="))


@st.composite
def layouts(draw, dtypes=DTYPES):
    height, width, channels = (draw(st.integers(1, 5)) for _ in range(3))
    name = draw(st.none() | st.sampled_from(list(LUMA_BYTES)))
    if name:
        order, dtype = None, draw(st.sampled_from([None, f">u{LUMA_BYTES[name]}"]))
    else:
        order, dtype = draw(st.sampled_from([None, "HWC", "CHW"])), draw(st.sampled_from(dtypes))
    stored = np.dtype(dtype or f"<u{LUMA_BYTES[name]}")
    size, even_width, half_height = stored.itemsize, width + width % 2, -(-height // 2)
    is_packed, channels = name in ("yuyv", "uyvy"), channels if order else 1

    step = 2 if is_packed else size * channels if order == "HWC" else size
    padding = draw(st.none() | st.integers(0, 9))
    pitch = step * (even_width if is_packed else width) + (padding or 0)
    plane = size if order == "HWC" else height * pitch
    channel, row, column = np.indices((channels, height, width))
    starts = channel * plane + row * pitch + column * step + (name == "uyvy")

    frame_bytes = height * pitch * (channels if order == "CHW" else 1)
    if name in ("nv12", "p010"):
        frame_bytes += half_height * max(pitch, even_width * size)
    elif name == "i420":
        frame_bytes += half_height * (pitch + pitch % 2)
    shape = tuple({"C": channels, "H": height, "W": width}[axis] for axis in order or "HW")
    options = dict(shape=shape, layout=order, dtype=dtype, pixel_format=name)
    options["pitch"] = None if padding is None else pitch
    return Layout(options, stored, frame_bytes, starts if order else starts[0])


@st.composite
def dumps(draw, dtypes=DTYPES):
    """A layout and its bytes, which are now and then too few or too many."""
    layout = draw(layouts(dtypes))
    length = draw(st.sampled_from([2, 1, 3, 4, 0])) * layout.frame_bytes
    length = max(0, length + draw(st.sampled_from([0, 0, 0, 0, 0, -1, 1, 7])))
    return layout, np.random.default_rng(draw(st.integers(0, 9))).bytes(length)
