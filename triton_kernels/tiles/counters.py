"""Counters in a program's shared memory. Triton has no atomics there, so these are in NVIDIA's PTX.

Every argument must be 1-D with an element for each thread, or Triton would run an instruction
twice. Addresses count bytes.
"""

import triton
import triton.language as tl

WORDS = tl.constexpr(8192)
SPARE_WORDS = tl.constexpr(32)  # which follow those, and take the pixels that do not count
SIZE = WORDS.value + SPARE_WORDS.value
DECLARATION = tl.constexpr(f"{{ .shared .align 16 .b32 counters[{SIZE}]; mov.u32 $0, counters; }}")


@triton.jit
def reserve() -> tl.tensor:
    """The address of the first counter. Triton would repeat the declaration for a block of them."""
    return tl.inline_asm_elementwise(DECLARATION, "=r", [], tl.int32, False, 1)


@triton.jit
def clear_four(address: tl.tensor) -> None:
    instruction: tl.constexpr = "st.shared.v4.b32 [$1], {0, 0, 0, 0}; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(instruction, "=r,r", [address], tl.int32, False, 1)


@triton.jit
def increment(address: tl.tensor) -> None:
    instruction: tl.constexpr = "red.shared.add.u32 [$1], 1; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(instruction, "=r,r", [address], tl.int32, False, 1)


@triton.jit
def add(address: tl.tensor, number: tl.tensor) -> None:
    """Slower than `increment` where threads of a warp share a counter."""
    instruction: tl.constexpr = "red.shared.add.u32 [$1], $2; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(instruction, "=r,r,r", [address, number], tl.int32, False, 1)


@triton.jit
def read(address: tl.tensor) -> tl.tensor:
    instruction: tl.constexpr = "ld.shared.b32 $0, [$1];"
    return tl.inline_asm_elementwise(instruction, "=r,r", [address], tl.int32, False, 1)
