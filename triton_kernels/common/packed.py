"""Running statistics of unsigned bytes, four to a 32-bit word.

A `choice` is a word with 1 in each byte that counts and 0 in the others. Results are `Moments` with
one entry for each word.
"""

import triton
import triton.language as tl

from .moments import Moments

PTX_ARCH = tl.constexpr(75)
HALF_MAXIMUM_ARCH = tl.constexpr(80)  # the first with `max.f16x2`
ONES = tl.constexpr(0x01010101)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """`total` plus the products of the four pairs of bytes."""
    if ARCH >= PTX_ARCH:
        total = tl.inline_asm_elementwise(
            "dp4a.u32.u32 $0, $1, $2, $3;", "=r,r,r,r", [left, right, total], tl.int32, True, 1
        )
    else:
        for shift in tl.static_range(0, 32, 8):
            total += (left >> shift & 255) * (right >> shift & 255)
    return total


@triton.jit
def weigh(word: tl.tensor, weights: tl.tensor, total: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """As `dot`, with signed bytes on the right."""
    if ARCH >= PTX_ARCH:
        total = tl.inline_asm_elementwise(
            "dp4a.u32.s32 $0, $1, $2, $3;", "=r,r,r,r", [word, weights, total], tl.int32, True, 1
        )
    else:
        for shift in tl.static_range(0, 32, 8):
            total += (word >> shift & 255) * (weights << 24 - shift >> 24)
    return total


@triton.constexpr_function
def _dot_instruction(bits: int, signed: bool) -> str:
    return f"{'dp4a' if bits == 8 else 'dp2a.lo'}.{'s' if signed else 'u'}32.u32 $0, $1, $2, $3;"


@triton.jit
def add_chosen(
    word: tl.tensor, choice: tl.tensor, total: tl.tensor, dtype: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """For a word of any 8- or 16-bit integers. Two of them take the choice's two lower bytes."""
    BITS: tl.constexpr = dtype.primitive_bitwidth
    if ARCH >= PTX_ARCH:
        instruction: tl.constexpr = _dot_instruction(BITS, dtype.is_int_signed())
        total = tl.inline_asm_elementwise(
            instruction, "=r,r,r,r", [word, choice, total], tl.int32, True, 1
        )
    else:
        for i in tl.static_range(32 // BITS):
            total += (word >> BITS * i).to(dtype).to(tl.int32) * (choice >> 8 * i & 1)
    return total


@triton.jit
def _highest(best: tl.tensor, word: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Fold the bytes of `word` into a running maximum kept in the two halves of `best`."""
    if ARCH >= HALF_MAXIMUM_ARCH:
        # Small integers order as the float16 values with the same bits do.
        best = tl.inline_asm_elementwise(
            """{ .reg .b32 even, odd;
            and.b32 even, $2, 0x00FF00FF; prmt.b32 odd, $2, 0, 0x4341;
            max.f16x2 even, even, odd; max.f16x2 $0, $1, even; }""",
            "=r,r,r", [best, word], tl.int32, True, 1,
        )  # fmt: skip
    else:
        for shift in tl.static_range(0, 32, 8):
            best = tl.maximum(best, word >> shift & 255)
    return best


@triton.jit
def permute(low: tl.tensor, high: tl.tensor, selector: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Four of the eight bytes of two words, each numbered by four bits of `selector`."""
    if ARCH >= PTX_ARCH:
        result = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1
        )
    else:
        result = tl.zeros_like(low)
        for i in tl.static_range(4):
            byte = selector >> 4 * i & 7
            result |= (tl.where(byte < 4, low, high) >> 8 * (byte & 3) & 255) << 8 * i
    return result


@triton.jit
def span_bits(start: tl.tensor, span: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """A bit for each byte that lies in a run of `span`, of vectors that begin `start` into it."""
    first = tl.minimum(tl.maximum(-start, 0), VECTOR)
    last = tl.minimum(tl.maximum(span - start, first), VECTOR)
    return (1 << last) - (1 << first)


@triton.jit
def from_nibble(bits: tl.tensor) -> tl.tensor:
    """The choice that has bit i in byte i."""
    return (bits & 15) * 0x00204081 & ONES


@triton.jit
def choose(
    start: tl.tensor,
    span: tl.tensor,
    channel: tl.constexpr,
    PIXEL_STRIDE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """The bytes of one channel in vectors that begin `start` bytes into a run of `span`."""
    bits = span_bits(start, span, VECTOR)
    if PIXEL_STRIDE > 1:
        EVERY_PIXEL: tl.constexpr = (2**24 - 1) // (2**PIXEL_STRIDE - 1)
        phase = (start + (VECTOR * PIXEL_STRIDE + PIXEL_STRIDE - 1 - channel)).to(tl.uint32)
        bits &= EVERY_PIXEL << (PIXEL_STRIDE - 1) >> (phase % PIXEL_STRIDE).to(tl.int32)
    return from_nibble(bits[:, None] >> 4 * tl.arange(0, VECTOR // 4)[None, :])


@triton.jit
def first(count: tl.tensor) -> tl.tensor:
    """The choice of the first bytes. `count` is at most 4, and may be negative."""
    return (tl.full((), ONES, tl.uint64) >> (32 - 8 * tl.maximum(count, 0)).to(tl.uint64)).to(
        tl.int32
    )


@triton.jit
def join(low: tl.tensor, high: tl.tensor, lead: tl.tensor) -> tl.tensor:
    """The word that starts `lead` bytes into two neighbours."""
    pair = high.to(tl.uint32).to(tl.uint64) << 32 | low.to(tl.uint32).to(tl.uint64)
    return (pair >> (8 * lead).to(tl.uint64)).to(tl.int32)


@triton.constexpr_function
def _selector(start: int, stride: int, word: int) -> int:
    """For `prmt`: from what words before `word` gave, and from that one, the bytes of `every`."""
    selector = 0
    for i, byte in enumerate(range(start, 4 * stride, stride)):
        earlier = byte % 4 if word == 1 else i
        selector |= (4 + byte % 4 if byte // 4 == word else earlier) << 4 * i
    return selector


@triton.jit
def every(words: tl.tuple, START: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Every n-th byte of n words, from START."""
    picked = words[0]
    for word in tl.static_range(1, len(words)):
        selector = tl.full(picked.shape, _selector(START, len(words), word), tl.int32)
        picked = permute(picked, words[word], selector, ARCH)
    return picked


@triton.jit
def nonzero(word: tl.tensor) -> tl.tensor:
    """The choice of the bytes that are not 0."""
    return ((word & 0x7F7F7F7F) + 0x7F7F7F7F | word) >> 7 & ONES


@triton.jit
def _at_least(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """In the top bit of each byte, whether the left word's byte is at least the right's."""
    lower_bits = (left | ~0x7F7F7F7F) - (right & 0x7F7F7F7F)  # no byte borrows from the next
    return left & ~right | ~(left ^ right) & lower_bits


@triton.jit
def within(word: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The choice of the bytes from `low` to `high`, which are between 0 and 255."""
    return (_at_least(word, low * ONES) & _at_least(high * ONES, word)) >> 7 & ONES


@triton.jit
def distance(left: tl.tensor, right: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """The absolute difference of each pair of bytes."""
    if ARCH >= PTX_ARCH:
        result = tl.inline_asm_elementwise(
            "vabsdiff4.u32.u32.u32 $0, $1, $2, $1;", "=r,r,r", [left, right], tl.int32, True, 1
        )
    else:
        result = tl.zeros_like(left)
        for shift in tl.static_range(0, 32, 8):
            result |= tl.abs((left >> shift & 255) - (right >> shift & 255)) << shift
    return result


@triton.jit
def start(like: tl.tensor) -> Moments:
    zero = tl.zeros(like.shape, tl.int32)
    return Moments(zero, zero, zero, zero, zero, zero)


@triton.jit
def add(
    sums: Moments,
    word: tl.tensor,
    choice: tl.tensor,
    use: tl.tensor,
    STATS: tl.constexpr,
    ARCH: tl.constexpr,
) -> Moments:
    """Add the chosen bytes where `use` holds. `word` must be 0 elsewhere."""
    count, pivot, total, squares, low, high = sums
    if STATS:
        kept = word & choice * 255
        squares = dot(kept, kept, squares, ARCH)
        high = _highest(high, kept, ARCH)
        # The minimum is kept as the maximum of the complement, so that a 0 byte is neutral to both.
        low = _highest(low, tl.where(use, ~word & choice * 255, 0), ARCH)
    count = dot(choice, choice, count, ARCH)
    return Moments(count, pivot, dot(word, choice, total, ARCH), squares, low, high)


@triton.jit
def finish(sums: Moments, HIGHEST: tl.constexpr) -> Moments:
    count, pivot, total, squares, low, high = sums
    low = tl.minimum(255 - tl.maximum(low & 255, low >> 16), HIGHEST)
    return Moments(count, pivot, total, squares, low, tl.maximum(high & 255, high >> 16))
