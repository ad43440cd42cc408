"""Raw layouts at random, and their frames by the address of each byte."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

DTYPES = ["bool", "uint8", "int8", "<u2", ">u2", ">i2", "<i4", ">u4", "<f2", ">f4", "<f8", ">c8"]
PACKED = ["yuyv", "yvyu", "uyvy", "vyuy"]  # each name spells the order of its samples
ONE_PLANE, TWO_PLANES = ["nv12", "nv21", "p010"], ["i420", "yv12"]
LUMA_BYTES = dict.fromkeys([*ONE_PLANE, *TWO_PLANES, *PACKED, "gray8"], 1)
LUMA_BYTES |= {"p010": 2, "gray16": 2}


class Layout(NamedTuple):
    options: dict
    dtype: np.dtype
    frame_bytes: int
    starts: np.ndarray  # of each pixel within a frame, channels first
    chroma_starts: np.ndarray | None = None  # the same for U and V, if there are any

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
    is_packed, channels = name in PACKED, channels if order else 1

    step = 2 if is_packed else size * channels if order == "HWC" else size
    padding = draw(st.none() | st.integers(0, 9))
    pitch = step * (even_width if is_packed else width) + (padding or 0)
    plane = size if order == "HWC" else height * pitch
    channel, row, column = np.indices((channels, height, width))
    starts = channel * plane + row * pitch + column * step + (name.index("y") if is_packed else 0)

    frame_bytes = height * pitch * (channels if order == "CHW" else 1)
    second, row, column = np.indices((2, height if is_packed else half_height, even_width // 2))
    second = 1 - second if name in ("nv21", "yv12") else second
    chroma = None
    if is_packed:
        chroma = row * pitch + column * 4 + np.where(second, name.index("v"), name.index("u"))
    elif name in ONE_PLANE:
        chroma_pitch = max(pitch, even_width * size)
        chroma = frame_bytes + row * chroma_pitch + (2 * column + second) * size
        frame_bytes += half_height * chroma_pitch
    elif name in TWO_PLANES:
        chroma = frame_bytes + (second * half_height + row) * -(-pitch // 2) + column
        frame_bytes += half_height * (pitch + pitch % 2)
    shape = tuple({"C": channels, "H": height, "W": width}[axis] for axis in order or "HW")
    options = dict(shape=shape, layout=order, dtype=dtype, pixel_format=name)
    options["pitch"] = None if padding is None else pitch
    return Layout(options, stored, frame_bytes, starts if order else starts[0], chroma)


@st.composite
def dumps(draw, dtypes=DTYPES):
    """A layout and its bytes, which are now and then too few or too many."""
    layout = draw(layouts(dtypes))
    length = draw(st.sampled_from([2, 1, 3, 4, 0])) * layout.frame_bytes
    length = max(0, length + draw(st.sampled_from([0, 0, 0, 0, 0, -1, 1, 7])))
    return layout, np.random.default_rng(draw(st.integers(0, 9))).bytes(length)
