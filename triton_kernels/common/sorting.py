"""Sorts a tuple of blocks, element by element, with Batcher's odd-even merges.

Every index is known when the kernel is compiled, so the values stay in registers, and whatever
does not lead to a result that is used is dropped.
"""

import triton
import triton.language as tl


@triton.jit
def halves(block: tl.tensor) -> tl.tuple:
    """The left and the right of a 2-D block."""
    paired = tl.reshape(block, (block.shape[0], 2, block.shape[1] // 2))
    return tl.split(tl.permute(paired, 0, 2, 1))


@triton.jit
def columns(block: tl.tensor) -> tl.tuple:
    """The columns of a 2-D block. A load for each would take Triton many seconds to compile."""
    if block.shape[1] == 1:
        found = (tl.reshape(block, (block.shape[0],)),)
    else:
        left, right = halves(block)
        found = columns(left) + columns(right)
    return found


@triton.jit
def joined(values: tl.tuple) -> tl.tensor:
    """The opposite of `columns`."""
    if len(values) == 1:
        block = values[0][:, None]
    else:
        paired = tl.join(joined(values[0::2]), joined(values[1::2]))
        block = tl.reshape(paired, (paired.shape[0], len(values)))
    return block


@triton.jit
def merge(values: tl.tuple, SPLIT: tl.constexpr) -> tl.tuple:
    """Sorts values that are sorted before `SPLIT` and from it on.

    Given two tuples, Triton 3.6 would reuse the code for any others of the same total length.
    """
    first, second = values[:SPLIT], values[SPLIT:]
    if len(values) == 2:
        merged = tl.minimum(first[0], second[0]), tl.maximum(first[0], second[0])
    else:
        even = merge(first[0::2] + second[0::2], (SPLIT + 1) // 2)
        odd = first[1::2] + second[1::2]
        if len(first) > 1 and len(second) > 1:
            odd = merge(odd, SPLIT // 2)
        merged = even[:1]
        for i in tl.static_range(len(odd)):
            if i + 1 < len(even):
                merged += tl.minimum(odd[i], even[i + 1]), tl.maximum(odd[i], even[i + 1])
            else:
                merged += (odd[i],)
        if len(even) == len(odd) + 2:
            merged += (even[len(even) - 1],)
    return merged


@triton.jit
def sort(values: tl.tuple, RUN: tl.constexpr = 1) -> tl.tuple:
    """Sort the values, of which each consecutive `RUN` must be in order already."""
    if len(values) > RUN:
        SPLIT: tl.constexpr = len(values) // RUN // 2 * RUN
        values = merge(sort(values[:SPLIT], RUN) + sort(values[SPLIT:], RUN), SPLIT)
    return values


@triton.jit
def pick(values: tl.tuple, index: tl.tensor) -> tl.tensor:
    """Each element's own `values[index]`. An index outside the tuple gives any of them."""
    if len(values) == 1:
        picked = values[0]
    else:
        odd = (index & 1) != 0
        halved = ()  # type: tl.tuple
        for i in tl.static_range(0, len(values) - 1, 2):
            halved += (tl.where(odd, values[i + 1], values[i]),)
        if len(values) % 2 == 1:
            halved += (values[len(values) - 1],)
        picked = pick(halved, index >> 1)
    return picked
