"""Raw bytes and their options are read as the oracle reads them, or refused by name."""

import io
import itertools
import re
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from raw_oracle import Layout, dumps

from torchframes import as_frames, open_frames

HOLDERS = [
    bytes,
    lambda data: memoryview(b"?" + data)[1:],
    lambda data: np.frombuffer(data, np.int8),
    lambda data: np.frombuffer(data, np.uint8).repeat(2)[::2],
    lambda data: np.frombuffer(data[::-1], np.uint8)[::-1],
    lambda data: torch.tensor([[0, 0, 0, *data]], dtype=torch.uint8)[:, 3:],
]
ONE_PIXEL = Layout({"shape": (1, 1)}, np.dtype("u1"), 1, np.zeros((1, 1), int)), b"\0"
SLICES = st.builds(slice, *(st.none() | st.integers(lowest, 4) for lowest in (0, 0, 1)))
NUMBERS = st.integers(-1, 9) | st.sampled_from([2**31, 2**62, 2**63, 2**64 + 2, -(10**30), 10**400])
ODDITIES = st.sampled_from(
    [
        *(True, 2.0, np.nan, np.inf, 5e-324, 1j, Fraction(1, 10**400), b"\2\2", (), {}, [[2], 2]),
        *(np.uint8(200), np.True_, np.array([2, 2]), np.array(2.5), np.array([2]), object),
        *(torch.tensor(2), torch.tensor(2.5), torch.tensor(True), torch.tensor([2, 2])),
        *(torch.qint8, torch.complex32, torch.bfloat16, np.longdouble, np.integer, range(2**62)),
        *("u2,u2", "(2,)u1", "(9999999999,)u1", "O", "a", "M8", "V0", "\0", "\ud800", " HWC\n"),
        *({"names": ["a"], "formats": ["u1"], "itemsize": 2**70}, ("u1", -1), ("u2", "u1,u1")),
    ]
)
JUNK = NUMBERS | ODDITIES | st.lists(NUMBERS, max_size=4) | st.text("<>uif1248,() ", max_size=5)
# A value that is good in itself may be refused for the sake of another option.
FITS_NO_OTHER = re.compile(
    r"pitch must be at least|shape must be \(|conflicts|max_frame_bytes|divide"
)


class Trickle(io.BytesIO):
    """Gives a few bytes at a time, as a pipe may."""

    def readinto(self, target):
        return super().readinto(target[:7])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("raw") / "dump.raw"


def assert_same_bytes(frames, expected):
    assert len(frames) == len(expected)
    for frame, wanted in zip(frames, expected, strict=True):
        found = frame.numpy()
        found = found.view(np.uint8) != 0 if found.dtype == bool else found
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert found.tobytes() == wanted.tobytes()


@pytest.mark.slow
@settings(max_examples=120)
@given(dumps(), st.sampled_from(HOLDERS))
def test_a_buffer(dump, hold):
    layout, data = dump
    if (expected := layout.frames(data)) is None:
        with pytest.raises(ValueError, match=f"data of {len(data):,} bytes does not divide"):
            as_frames(hold(data), **layout.options)
    else:
        assert_same_bytes(as_frames(hold(data), **layout.options), expected)
        if layout.chroma_starts is not None:
            chroma = layout._replace(starts=layout.chroma_starts).frames(data)
            assert_same_bytes(as_frames(hold(data), **layout.options, plane="uv"), chroma)


@pytest.mark.slow
@settings(max_examples=120)
@given(dumps(), st.integers(0, 9), SLICES, st.booleans())
def test_a_file_or_a_pipe(path, dump, offset, picked, is_pipe):
    layout, data = dump
    path.write_bytes(b"\xff" * offset + data)
    count, rest = divmod(len(data), layout.frame_bytes)
    is_whole = count and not rest

    def read():
        source = Trickle(path.read_bytes()) if is_pipe else path
        return list(open_frames(source, offset=offset, **layout.options)[picked])

    # A pipe is read no further than the last frame that is asked for.
    wanted = range(99)[picked]
    if is_whole or (is_pipe and (not wanted or wanted[-1] < count)):
        assert_same_bytes(read(), layout.frames(data[: len(data) - rest])[picked])
    else:
        with pytest.raises(ValueError, match=r"do not divide|it ended|no frames|is empty"):
            read()


@pytest.mark.slow
@settings(max_examples=250)
@given(
    dumps(), st.sampled_from(["shape", "dtype", "pitch", "layout", "pixel_format", "plane"]), JUNK
)
@example(ONE_PIXEL, "dtype", {"names": ["a"], "formats": ["u1"], "itemsize": 2**70})
def test_any_option_of_a_buffer(dump, name, value):
    layout, data = dump
    try:
        frames = as_frames(data, **layout.options | {name: value})
    except (TypeError, ValueError) as error:
        message = str(error)
    else:
        assert frames.numel() * frames.element_size() <= len(data)
        return
    assert name in message or FITS_NO_OTHER.search(message)


@pytest.mark.slow
@settings(max_examples=250)
@given(dumps(), st.sampled_from(["shape", "dtype", "pitch", "offset", "rate"]), JUNK)
@example(ONE_PIXEL, "offset", np.array([2, 2]))
def test_any_option_of_a_file(path, dump, name, value):
    layout, _ = dump
    path.write_bytes(bytes(2 * layout.frame_bytes))
    try:
        file = open_frames(path, **layout.options | {name: value})
    except ValueError as error:
        message = error.args[1]
    else:
        assert 0 < sum(frame.nbytes for frame in file) <= 2 * layout.frame_bytes
        assert file.rate is None or file.timestamps.isfinite().all()
        return
    assert name in message or FITS_NO_OTHER.search(message)
    assert "damaged" not in message


@pytest.mark.parametrize("options", [{"shape": (2**32, 2**32)}, {"shape": (1, 1), "pitch": 2**63}])
def test_no_frames_of_an_impossible_size(options):
    with pytest.raises(ValueError, match="the limit is that of a tensor"):
        as_frames(b"", **options)


@pytest.mark.parametrize("rate", [True, 5e-324, 10**400], ids=["bool", "slow", "fast"])
def test_a_rate_that_gives_no_times(rate):
    with pytest.raises(ValueError, match="rate must be from"):
        open_frames(io.BytesIO(), shape=(1, 1), rate=rate)


def test_a_shape_is_not_read_to_its_end():
    sizes = itertools.count(1)
    with pytest.raises(ValueError, match=r"shape must be \(H, W\)"):
        as_frames(bytes(4), shape=itertools.islice(sizes, 10**6))
    assert next(sizes) < 99
