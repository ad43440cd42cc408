"""Counts the machine instructions of compiled kernels, to tell what bounds them on an RTX 3060.

Its 28 SMs run at 1.78 GHz and share 360 GB/s. In a clock an SM thus gets 7.2 bytes, and runs 128
instructions of single threads, of which only 2 can be float64.

Counts are of the code and not of a run, so they take in both sides of a branch. They leave out
subroutines, which ptxas makes for the rare cases of a division or a square root.
"""

import re
from typing import NamedTuple

import launches

BYTES_A_CLOCK = 360 / 1.78 / 28
MOST_INSTRUCTIONS, MOST_FLOAT64 = 128 / BYTES_A_CLOCK, 2 / BYTES_A_CLOCK  # for each byte

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")
# Conversions to or from any 64-bit type run on the float64 unit too.
_FLOAT64 = re.compile(r"D(ADD|MUL|FMA|SETP|MNMX)|(I2F|F2I|F2F|FRND).*\.[FSU]64")
_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}


class Instruction(NamedTuple):
    address: int
    name: str  # with its modifiers, as "LDG.E.128"
    target: int | None  # of a branch or a call


class Count(NamedTuple):
    """For one thread."""

    instructions: float
    float64: float
    loaded: float  # bytes of global memory
    stored: float

    def __add__(self, other):
        return Count(*(a + b for a, b in zip(self, other, strict=True)))

    def __mul__(self, times):
        return Count(*(a * times for a in self))

    def per_byte(self, size=None):
        """For each of `size` bytes, or else of those that this code loads and stores."""
        return self * (1 / (size or self.loaded + self.stored))

    @property
    def is_bound_by_memory(self):
        """For a result of `per_byte`."""
        return self.instructions <= MOST_INSTRUCTIONS and self.float64 <= MOST_FLOAT64


class Profile(NamedTuple):
    """Each instruction counts once: in the innermost loop around it, or else as `outside`."""

    outside: Count
    loops: list[Count]  # in the order in which they start

    @property
    def whole(self):
        return sum(self.loops, self.outside)


def spilled_bytes(compiled):
    """The size of a thread's stack, which holds the values that do not fit in its registers."""
    return launches.resource(compiled, "STACK")


def parse(sass):
    """The instructions in the text of `cuobjdump -sass`, without subroutines and padding."""
    code = []
    for address, name, operands in _LINE.findall(sass):
        target = re.search(r"0x([0-9a-f]+)\s*$", operands) if re.match("BRA|CALL", name) else None
        code.append(Instruction(int(address, 16), name, target and int(target[1], 16)))
    # A call also serves as a far jump, but a subroutine follows an exit or a branch, and returns.
    returns = [each.address for each in code if each.name.startswith("RET")]
    calls = [each.target for each in code if each.name.startswith("CALL.REL") and each.target]
    ends = [max(call for call in calls if call <= returns[0])] if returns else []
    ends += [each.address for each in code if each.target == each.address]
    ends += [each.target for each in code if each.name == "BRA.DIV"]  # for warps that diverged
    return [each for each in code if each.address < min(ends) and each.name != "NOP"]


def disassemble(compiled):
    return parse(launches.dump(compiled, "-sass"))


def _moved(code, kind):
    names = [each.name.split(".") for each in code if each.name.startswith(kind)]
    return sum(next((_WIDTHS[part] for part in name if part in _WIDTHS), 4) for name in names)


def count(code):
    float64 = sum(bool(_FLOAT64.match(each.name)) for each in code)
    return Count(len(code), float64, _moved(code, ("LDG.", "LDGSTS")), _moved(code, "STG"))


def split_loops(code):
    """A loop reaches from a branch's target to the last branch back to it."""
    ends = {
        each.target: each.address
        for each in code
        if each.name.startswith("BRA") and each.target < each.address
    }
    parts = {start: [] for start in [-1, *sorted(ends)]}
    for each in code:
        around = [start for start, end in ends.items() if start <= each.address <= end]
        parts[max(around, default=-1)].append(each)
    outside, *loops = map(count, parts.values())
    return Profile(outside, loops)


def without_fallbacks(code):
    """Leaves out what a branch can skip, if it has a loop and several float64 instructions.

    That is meant for rare cases, such as the sine of a huge angle. It would also hide a main loop
    that uses float64, so check which loops are left.
    """
    skipped = set()
    for branch in code:
        if branch.name.startswith("BRA"):
            part = [each for each in code if branch.address < each.address < branch.target]
            starts = [each.target for each in part if each.target and each.target < each.address]
            if count(part).float64 > 1 and any(start > branch.address for start in starts):
                skipped.update(part)
    return [each for each in code if each not in skipped]


def profile(call, tensors, arch=86):
    """For a launch that `launches.recorded` gave, in a process that does not interpret kernels."""
    return split_loops(disassemble(launches.compile_for(arch, call, tensors)))


def threads(call):
    """Of the whole launch."""
    return call.programs * call.options["num_warps"] * 32
