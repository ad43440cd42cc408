"""Marks and parameters for tests of TorchScript, which torch 2.16 removed."""

import pickle

import pytest
import torch

AVAILABLE = hasattr(torch.jit, "script")
assert AVAILABLE or torch.__version__ >= "2.16.dev0"
required = pytest.mark.skipif(not AVAILABLE, reason="this torch has no TorchScript")


def case(value, name=None):
    return pytest.param(value, marks=required, id=name)


SCRIPTED = case(lambda module: torch.jit.script(module), "scripted")
COPIES = [pytest.param(lambda module: pickle.loads(pickle.dumps(module)), id="pickled"), SCRIPTED]
WAYS_TO_SAVE = [case("script"), case("trace"), "export"]
