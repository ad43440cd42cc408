"""Bad limits, bins, references, mosaics and quantiles are refused with the value and the fix."""

import functools
import math
import re

import numpy as np
import pytest
import scripting
import torch

import torchframes as tf

NAN, INF = math.nan, math.inf
FUNCTIONS = {
    "means": tf.tile_means,
    "stats": tf.tile_stats,
    "histograms": tf.tile_histograms,
    "differences": lambda frames, **options: tf.tile_differences(frames, frames, **options),
    "sharpness": tf.tile_sharpness,
}
# The function, the frames' dtype, the arguments and the error.
BAD_VALUES = [
    ("means", "uint8", {"valid": (9, 1)}, ValueError, "low <= high and no NaN, got (9.0, 1.0)"),
    ("stats", "float32", {"valid": (0, NAN)}, ValueError, "got (0.0, nan)"),
    ("means", "uint8", {"valid": 255}, TypeError, "valid must be a pair of numbers"),
    ("stats", "uint8", {"valid": (1, 2, 3)}, TypeError, "got (1, 2, 3)"),
    ("means", "uint8", {"valid": (None, 9)}, TypeError, "got None"),
    ("means", "int64", {"valid": (0, 2**60 + 1)}, ValueError, f"in float64; pass {2**60}"),
    ("histograms", "uint8", {"bins": 0}, ValueError, "from 1 to 1048576, got 0"),
    ("histograms", "uint8", {"bins": 2**20 + 1}, ValueError, "got 1048577"),
    ("histograms", "uint8", {"bins": [0, 9]}, TypeError, "bins must be an integer"),
    ("histograms", "float16", {}, ValueError, "no default range; pass range="),
    ("histograms", "int32", {}, ValueError, "no default range"),
    ("histograms", "uint8", {"range": (3, 3)}, ValueError, "low < high, got (3.0, 3.0)"),
    ("histograms", "uint8", {"range": (0, INF)}, ValueError, "two finite numbers"),
    ("histograms", "uint8", {"range": (NAN, 1)}, ValueError, "got (nan, 1.0)"),
    ("histograms", "uint8", {"range": "01"}, TypeError, "range must be a pair of numbers"),
    ("histograms", "float32", {"range": (-3e38, 3e38)}, ValueError, "too wide for float32"),
    ("histograms", "float16", {"range": (0, 1e39)}, ValueError, "too wide for float32"),
    ("histograms", "uint8", {"range": (-1e308, 1e308)}, ValueError, "too wide for float64"),
    ("histograms", "float32", {"range": (1e6, 1e6 + 1)}, ValueError, "too narrow for float32"),
    ("histograms", "float32", {"range": (0, 1e-37)}, ValueError, "too narrow for float32"),
    ("histograms", "int64", {"range": (2**53, 2**53 + 256)}, ValueError, "pass fewer bins"),
    ("differences", "uint8", {"threshold": -1}, ValueError, "0 or more, got -1.0"),
    ("differences", "uint8", {"threshold": NAN}, ValueError, "got nan"),
    ("differences", "uint8", {"threshold": "9"}, TypeError, "a number or None, got '9'"),
]


@pytest.mark.parametrize(("name", "dtype", "options", "error", "message"), BAD_VALUES)
def test_bad_values(device, name, dtype, options, error, message):
    for place, count in (device, 1), (device, 0), ("meta", 1):
        frames = torch.zeros(count, 32, 32, dtype=getattr(torch, dtype), device=place)
        with pytest.raises(error, match=re.escape(message)):
            FUNCTIONS[name](frames, **options)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("bayer", [None, "grbg"])
def test_the_checks_that_all_share_name_the_users_shapes(name, bayer):
    call = functools.partial(FUNCTIONS[name], grid=1, bayer=bayer)
    frames = torch.zeros(8, 8, 4, dtype=torch.uint8)
    with pytest.raises(ValueError, match=r"\(8, 8, 4\) looks channels-last"):
        call(frames)
    with pytest.raises(ValueError, match=r"mask has the shape \(4, 2\).* shape \(8, 8, 4\)"):
        call(frames, narrow=True, mask=torch.ones(4, 2, dtype=torch.bool))
    with pytest.raises(ValueError, match=r"got \(4,\)"):
        call(frames[0, 0])
    with pytest.raises(TypeError, match="pass as_frames"):
        call(frames.numpy())
    with pytest.raises(TypeError, match="frames must be dense"):
        call(frames.to_sparse())


BAD_MOSAICS = [
    ((8, 8), "rgbg", "'grbg' or 'gbrg', got 'rgbg'"),
    ((8, 8), "", "got ''"),
    ((7, 8), "rggb", "got 7 rows and 8 columns; crop the frames with frames[..., :6, :8]"),
    ((8, 9), "bggr", "frames[..., :8, :8]"),
    ((8, 8, 2), "rggb", "looks channels-last"),
]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("shape", "bayer", "message"), [*BAD_MOSAICS, ((8, 8), True, "'True'")])
def test_bad_mosaics(name, shape, bayer, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        FUNCTIONS[name](torch.zeros(shape, dtype=torch.uint8), grid=1, bayer=bayer)


@pytest.mark.parametrize(
    "how", [scripting.case("script"), pytest.param("compile", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(("shape", "bayer", "message"), BAD_MOSAICS)
def test_bad_mosaics_in_a_program(how, shape, bayer, message):
    torch.compiler.reset()
    compiler = functools.partial(torch.compile, backend="aot_eager", dynamic=True)
    program = (torch.jit.script if how == "script" else compiler)(tf.tile_sharpness)
    with pytest.raises(Exception, match=re.escape(message)):
        program(torch.zeros(shape), 1, bayer=bayer)


@pytest.mark.parametrize("bayer", [None, "rggb"])
@pytest.mark.parametrize(
    ("reference", "error", "message"),
    [
        (torch.ones(4, 4), ValueError, r"reference has the shape \(4, 4\).* shape \(8, 8\)"),
        (torch.ones(2, 8, 8), ValueError, r"reference has the shape \(2, 8, 8\)"),
        (torch.ones(8, dtype=torch.complex64), TypeError, "unsupported dtype torch.complex64"),
        (torch.ones(8, device="meta"), ValueError, "reference is on meta"),
        (torch.ones(8).to_sparse(), TypeError, "reference must be dense"),
        (np.ones(8), TypeError, "reference must be a tensor"),
        (None, TypeError, "reference must be a tensor"),
    ],
)
def test_bad_references(reference, error, message, bayer):
    with pytest.raises(error, match=message):
        tf.tile_differences(torch.ones(8, 8), reference, 1, bayer=bayer)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": 99}, ValueError, "got 99.0; divide a percentile by 100"),
        ({"q": [0.5, -0.1]}, ValueError, "got -0.1"),
        ({"q": NAN}, ValueError, "got nan"),
        ({"q": []}, ValueError, "q is empty"),
        ({"q": [[0.5]]}, TypeError, "q must be a number or a list"),
        ({"range": None}, TypeError, "such as (0, 256)"),
        ({"range": (1, 0)}, ValueError, "low < high"),
        ({"range": (0, INF)}, ValueError, "two finite numbers"),
        ({"counts": torch.tensor(3)}, ValueError, "(..., bins)"),
        ({"counts": torch.ones(3, 0)}, ValueError, "got [3, 0]"),
        ({"counts": [1, 2]}, TypeError, "counts must be a tensor"),
    ],
)
def test_bad_quantiles(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        tf.histogram_quantiles(**{"counts": torch.ones(4), "q": 0.5, "range": (0, 4), **change})
