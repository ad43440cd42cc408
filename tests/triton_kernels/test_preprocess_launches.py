"""What the GPU back end compiles for `preprocess`, and where it reads."""

from unittest import mock

import backends
import numpy as np
import pytest
import torch
from processes import run_python
from test_robust_launches import compiled

pytest.importorskip("triton")

import launches

import torchframes
from torchframes.ops.common import plan_cache, registry

BT709 = {"matrix": "bt709", "color_range": "limited"}


def job(kind, dtype=torch.uint8, shape=(1080, 1920), size=224, **options):
    height, width = shape
    frames = torch.empty(1, height, width, 3 if kind == "rgb" else 1, dtype=dtype).movedim(3, 1)
    if kind in ("nv12", "i420"):
        chroma = torch.empty(1, height // 2, width // 2, 2, dtype=dtype).movedim(3, 1)
        options |= {"chroma": chroma if kind == "nv12" else chroma.contiguous(), **BT709}
        frames = frames[:, 0]

    def call():
        with (
            mock.patch.object(registry, "kernels", lambda name, _: registry.gpu_kernels(name)),
            mock.patch.object(plan_cache, "calls", {}),
        ):
            torchframes.preprocess(frames, size, **options)

    return call


@pytest.mark.parametrize("kind", ["rgb", "nv12"])
def test_a_new_size_box_fit_or_mean_compiles_nothing(kind):
    jobs = [
        job(kind),
        job(kind, shape=(376, 502), size=(31, 900), crop=(3, 5, 40, 41), flip=True),
        job(kind, shape=(16, 6), size=1, fit="pad", filter="area", mean=(0.1, 0.2, 0.3)),
        job(kind, shape=(2160, 3840), fit="crop", std=0.5),
    ]
    assert len({launches.specialisation(*launches.recorded(each)[0]) for each in jobs}) == 1


def compile_every_way(target):
    """Runs in a process of its own, where kernels are not interpreted."""
    per_frame = {"crop": torch.tensor([[0, 0, 9, 9]]), "flip": torch.tensor([True])}
    with mock.patch.object(torch.version, "hip", "7" if target == "gfx942" else None):
        compiled(target, job("nv12", dtype=torch.uint8, filter="bicubic"))
        compiled(target, job("i420", dtype=torch.uint16))
        compiled(target, job("rgb", dtype=torch.uint8))
        compiled(target, job("rgb", dtype=torch.bfloat16, **per_frame))


@pytest.mark.parametrize("target", launches.TARGETS)
@pytest.mark.slow
def test_compiles_ahead_of_time(target):
    run_python(f"import test_preprocess_launches as t; t.compile_every_way({target!r})")


@pytest.mark.skipif(torch.cuda.is_available(), reason="it watches the interpreter's loads")
@pytest.mark.parametrize("box", [(0, 0, 5, 3), (91, 67, 96, 70), (0, 0, 96, 70)], ids=str)
def test_wide_loads_stay_within_the_frames(monkeypatch, box):
    from triton.runtime.interpreter import interpreter_builder as builder

    def load(pointers, mask, *others, original=builder.create_masked_load):
        read.append(pointers.data[np.broadcast_to(mask.data, pointers.data.shape)])
        return original(pointers, mask, *others)

    backends.use_triton(monkeypatch, crowded=False)
    monkeypatch.setattr(builder, "create_masked_load", load)
    read, frames = [], torch.ones(70, 96, 3, dtype=torch.uint8).movedim(2, 0)
    torchframes.preprocess(frames, (200, 45), box, fit="pad", filter="bicubic")
    offsets = np.concatenate(read).astype(np.int64) - frames.data_ptr()
    assert 0 <= offsets.min() < offsets.max() < frames.nbytes
