"""Counts the Triton kernels that a full run compiles for an H100, without compiling any.

Run `PYTHONPATH=tests python -m stress.census` after a change to the draws or to the plans.
"""

import collections
import functools

import backends
import launches
import pytest

import torchframes
from torchframes import cpu_kernels
from torchframes.ops.common import plan_cache
from torchframes.streaming import device_transfer, staging

from . import cases


def launches_of(seed):
    """What a case would launch, as `launches.recorded` gives it."""
    case = cases.Case(seed, blank=True)
    arguments, _ = case.op.send(dict(case.arguments), "cpu", case.draw)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_kernels, "load", backends.gpu_kernels)
        patch.setattr(plan_cache, "calls", {})
        # Uploaded chunks are dense, however the frames lie. Their values do not matter.
        uploading = device_transfer.DeviceTransfer(case.arguments["frames"].device)
        uploading.stages = True
        patch.setattr(device_transfer, "_transfer", lambda device: uploading)
        patch.setattr(staging, "_stage", lambda *_: None)
        function = getattr(torchframes, case.op.function)
        return launches.recorded(functools.partial(function, **arguments))


def main():
    kernels, counts = collections.defaultdict(set), collections.Counter()
    for group in cases.groups():
        for seed in group:
            kernels[seed.op] |= {launches.specialisation(*found) for found in launches_of(seed)}
            counts[seed.op] += 1
    for op, found in kernels.items():
        print(f"{op:24}{counts[op]:6} cases{len(found):6} kernels")
    print(f"{'all':24}{counts.total():6} cases{len(set().union(*kernels.values())):6} kernels")


if __name__ == "__main__":
    main()
