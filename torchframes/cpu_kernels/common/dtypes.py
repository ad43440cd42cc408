"""How kernels read each torch dtype.

Every pixel is loaded as an integer of its own width, since Numba has no 16-bit floats. `decode`
turns those bits into a value. `rank` turns them into a *rank*: an integer that sorts as the value
does, with NaNs beyond the infinities.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from llvmlite import ir
from numba.core import types

from ...core.layout import sums_exactly, value_range
from .compiler import Constants, inline
from .vectors import Emit, Emitter, Number, VectorType, primitive


@dataclass(frozen=True)
class PixelType(Constants):
    """A torch dtype, as a kernel sees it."""

    name: str
    bits: Number  # the integer type that it is loaded as
    itemsize: int
    floating: bool
    exact: bool  # whether it is summed in integers
    lowest: int  # the ranks of its lowest and highest value
    highest: int
    nan: int  # the rank of a float's usual NaN


@dataclass(frozen=True)
class ReadConfig(Constants):
    """The constants of any kernel that reads pixels a vector at a time."""

    pixel: PixelType
    lanes: int  # elements in a vector
    masked: bool = field(default=False, kw_only=True)


@functools.cache
def pixel_of(dtype: torch.dtype) -> PixelType:
    width = 8 * dtype.itemsize
    lowest, highest = value_range(dtype)
    nan = 0
    if dtype.is_floating_point:
        fractions = round(1 / torch.finfo(dtype).eps)
        infinity = 2 ** (width - 1) - fractions
        lowest, highest, nan = ~infinity, infinity, infinity + fractions // 2
    return PixelType(
        name=str(dtype).removeprefix("torch."),
        bits=types.Integer.from_bitwidth(width, signed=dtype.is_signed),
        itemsize=dtype.itemsize,
        floating=dtype.is_floating_point,
        exact=sums_exactly(dtype),
        lowest=int(lowest),
        highest=int(highest),
        nan=nan,
    )


def rank_range(dtype: torch.dtype, low: float, high: float) -> tuple[int, int]:
    """The ranks of the first and the last value of a dtype that lie in a closed range."""
    if not dtype.is_floating_point:
        return int(low), int(high)
    # The two zeros are equal but have different ranks, so a limit of zero takes in both.
    nearest = torch.tensor([low or -0.0, high or 0.0], dtype=dtype, device="cpu")
    sign = 1 << (8 * dtype.itemsize - 1)
    bits = nearest.view(getattr(torch, f"int{8 * dtype.itemsize}")).tolist()
    first, last = (each if each >= 0 else each ^ (sign - 1) for each in bits)
    return first + (nearest[0].item() < low), last - (nearest[1].item() > high)


def _converts_float16(e: Emitter) -> bool:
    """Whether the CPU can convert float16. If not, LLVM would call a routine that Numba lacks."""
    triple, _, features = e.context.codegen().magic_tuple()
    return "+f16c" in features or triple.startswith(("aarch64", "arm64"))


def _float16_to_float32(e: Emitter, bits: Any, lanes: int) -> Any:
    builder = e.builder
    words, floats = (e.llvm(VectorType(dtype, lanes)) for dtype in (types.int32, types.float32))
    if _converts_float16(e):
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), lanes)), floats)

    def each(value: int) -> Any:
        return words([value] * lanes)

    extended = builder.sext(bits, words)
    size = builder.and_(extended, each(0x7FFF))
    special = builder.icmp_signed(">=", size, each(0x7C00))  # infinity or NaN
    bias = builder.select(special, each((255 - 31) << 23), each((127 - 15) << 23))
    normal = builder.add(builder.shl(size, each(13)), bias)
    tiny = builder.fmul(builder.sitofp(size, floats), floats([2.0**-24] * lanes))
    subnormal = builder.icmp_signed("<", size, each(0x0400))
    unsigned = builder.select(subnormal, builder.bitcast(tiny, words), normal)
    return builder.bitcast(builder.or_(unsigned, builder.and_(extended, each(-(2**31)))), floats)


def _normalised(e: Emitter, pixel: PixelType, bits: VectorType) -> Any:
    """The primitive's second argument, with true as 1, because Pillow's bool arrays hold 255."""
    if pixel.name != "bool":
        return e.values[1]
    return e.arithmetic("min", bits.dtype, e.values[1], e.llvm(bits)([1] * bits.lanes))


@primitive
def decode(constants: Any, bits: VectorType, dtype: Any) -> tuple[Any, Emit]:
    """The values of a vector of `PixelType.bits`, as `dtype`."""
    pixel, lanes = constants.value, bits.lanes

    def emit(e: Emitter) -> Any:
        value, source = _normalised(e, pixel, bits), bits.dtype
        if pixel.name == "float16":
            value = _float16_to_float32(e, value, lanes)
        elif pixel.name == "bfloat16":
            value = e.convert(value, types.uint16, types.uint32)
            value = e.builder.shl(value, value.type([16] * lanes))
        if pixel.floating:
            source = types.float64 if pixel.itemsize == 8 else types.float32
            value = e.builder.bitcast(value, e.llvm(VectorType(source, lanes)))
        return e.convert(value, source, dtype.instance_type)

    return VectorType(dtype.instance_type, lanes), emit


@primitive
def encode(constants: Any, values: VectorType) -> tuple[Any, Emit]:
    """The inverse of `decode`. It does not support 16-bit floats."""
    pixel, lanes = constants.value, values.lanes
    result = VectorType(pixel.bits, lanes)

    def emit(e: Emitter) -> Any:
        if not pixel.floating:
            return e.convert(e.values[1], values.dtype, pixel.bits)
        nearest = types.float64 if pixel.itemsize == 8 else types.float32
        value = e.convert(e.values[1], values.dtype, nearest)
        return e.builder.bitcast(value, e.llvm(result))

    return result, emit


@primitive
def rank(constants: Any, bits: VectorType) -> tuple[Any, Emit]:
    """Turn bits into ranks, or ranks back into bits."""
    pixel = constants.value

    def emit(e: Emitter) -> Any:
        value = _normalised(e, pixel, bits)
        if not pixel.floating:
            return value
        sign = e.builder.ashr(value, value.type([bits.dtype.bitwidth - 1] * bits.lanes))
        return e.builder.xor(value, e.builder.lshr(sign, value.type([1] * bits.lanes)))

    return bits, emit


@inline
def rank_values(pixel: PixelType, ranks: Any) -> Any:
    """The values of a vector of ranks, in float64."""
    return decode(pixel, rank(pixel, ranks), types.float64)
