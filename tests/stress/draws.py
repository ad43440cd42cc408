"""Draws the sizes, tensors and settings of one case from its seed.

Compiling takes far longer than running. So whatever a kernel is compiled for is a *trait*, which
all the cases of a group share, and the rest is drawn anew for each case.
"""

import math
import random

import numpy as np
import torch

from . import layouts, values

NARROW_DTYPES = [torch.uint8, torch.int16, torch.int8, torch.float16]
CAMERA_DTYPES = [torch.uint8, torch.uint8, torch.uint16, torch.int16]
CAMERA_LAYOUTS = ["contiguous", "contiguous", "contiguous", "pitched"]
ELEMENTS = {"medium": 2**22, "large": 2**31 + 2**25}
MASKS = [None] * 5 + ["alike", "unalike", "plane", "plane", "rows", "columns", "frames"]


class Draw:
    def __init__(self, seed, dtypes, blank=False, camera=False):
        """The tensors of a `blank` draw lie as the real ones do, but hold no values."""
        self.seed, self.scale, self.blank, self.camera = seed, seed.scale, blank, camera
        self.rng = np.random.default_rng(list(str(seed).encode()))
        self.is_big = self.scale in ELEMENTS
        self.kinds = {}  # of values, by tensor
        if self.scale == "large":
            dtypes = [dtype for dtype in (torch.uint8, torch.int8) if dtype in dtypes]
        if self.scale == "far":  # so that there are more than 2³¹ elements to skip, too
            dtypes = [dtype for dtype in NARROW_DTYPES if dtype in dtypes]
        options = layouts.DENSE if self.scale == "large" else layouts.ALL
        if camera:
            dtypes, options = [d for d in CAMERA_DTYPES if d in dtypes], CAMERA_LAYOUTS
        self.dtype, self.layout = self.trait("dtype", dtypes), self.trait("layout", options)

    def trait(self, name, options):
        """The same in a whole group. Each `len(options)` groups in a row take every option."""
        deal, place = divmod(self.seed.group, len(options))
        shuffler = random.Random(f"{self.seed.op} {self.scale} {name} {deal}")
        return shuffler.sample(options, len(options))[place]

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def integer(self, low, high):
        """From `low` to `high`, with each octave as likely as any other."""
        return min(high, int(low * ((high + 1) / low) ** self.rng.random()))

    def size(self, name, low, high):
        """About that large. The power of two that divides it is a trait: it sets the alignment."""
        power = min(self.trait(f"{name} power", [1, 1, 2, 4, 16, 16]), 2 ** int(math.log2(low)))
        if self.camera and name == "width":
            power = self.trait("camera power", [4, 16, 16])
        multiple = max(1, self.integer(low, high) // power)
        return power * (multiple if power == 16 else multiple | 1)

    def channels(self):
        """The dimensions between time and a frame."""
        if self.layout == "channels-last":
            return (self.trait("channels", [2, 3, 3, 4]),)
        if self.is_big:
            return ()
        return self.trait("channels", [(), (), (), (), (1,), (3,), (2, 3)])

    def big_shape(self, length, times=1):
        """A stack of at least this scale's elements, so many `times` over."""
        batch = length, *self.channels()
        pixels = times * ELEMENTS[self.scale] // math.prod(batch)
        width = self.size("width", math.isqrt(pixels), 2 * math.isqrt(pixels))
        return *batch, (pixels // width + 16) // 16 * 16 + self.trait("odd rows", [0, 1]), width

    def stack_shape(self, length, longest, most_pixels):
        """A stack whose frames are of about one size in a group, since that sets a kernel's block.

        At their `longest`, the group's stacks have frames of up to `most_pixels`.
        """
        channels = self.channels()
        room = max(1, min(most_pixels, 2**17 // longest) // math.prod(channels))
        width = min(room, self.trait("width", [1, 2, 5, 12, 24, 48, 48, 100, 200, 400, 1100]))
        height = min(self.trait("height", [1, 3, 6, 12, 24, 40, 70]), max(1, room // width))
        sides = [
            side if side <= 4 else self.size(name, side, side * 3 // 2)
            for name, side in (("height", height), ("width", width))
        ]
        return length, *channels, *sides

    def _filled(self, name, shape, dtype, layout, kinds):
        kind = self.pick([values.noise] if self.is_big and kinds is values.KINDS else kinds)
        is_raw = self.scale == "large" and not dtype.is_floating_point
        self.kinds[name] = "random bytes" if is_raw else kind.__name__
        fill = None if is_raw else lambda: kind(shape, dtype, self)
        return layouts.lay(name, shape, dtype, layout, self, fill)

    def frames(self, shape, kinds=values.KINDS):
        return self._filled("frames", shape, self.dtype, self.layout, kinds)

    def target(self, name, shape, dtype):
        """A tensor that the op writes. It lies as the frames do, or plainly, or in any way."""
        options = layouts.DENSE if self.scale == "large" else layouts.WRITABLE
        alike = self.layout if self.layout in options else "contiguous"
        layout = self.trait(name, [alike, "contiguous", self.trait(f"{name} layout", options)])
        return self._filled(name, shape, dtype, layout, values.KINDS)

    def beside(self, name, shape, dtype, kinds=values.KINDS):
        """A second input. It lies as the frames do, or plainly, or in any way."""
        options = [self.layout, "contiguous"]
        if not self.camera and self.scale != "large":
            options.append(self.trait(f"{name} layout", layouts.ALL))
        return self._filled(name, shape, dtype, self.trait(f"{name} lies", options), kinds)

    def mask(self, frames):
        kind = self.trait("mask", [None, "rows", "columns"] if self.scale == "large" else MASKS)
        if kind is None:
            return None
        *batch, height, width = frames.shape
        shape = {
            "plane": (height, width),
            "rows": (height, 1),
            "columns": (1, width),
            "frames": (*batch, 1, 1),
        }.get(kind, frames.shape)
        layout = self.layout if kind == "alike" else self.trait("mask layout", layouts.ALL)
        share = self.pick([0.5, 0.9] if self.is_big else [0, 0.03, 0.5, 0.5, 0.9, 0.9, 1])
        self.kinds["mask"] = f"{share:.0%} true"

        def flags():
            return torch.from_numpy(self.rng.random(shape) < share)

        return layouts.lay("mask", shape, torch.bool, layout, self, flags)
