import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
# Test modules and their helpers import each other by their bare names.
TEST_FOLDERS = sorted(
    {str(path.parent) for path in (ROOT / "tests").rglob("*.py") if "stress" not in path.parts}
)


def environment(**changes):
    """For a new interpreter that finds the checkout and these tests."""
    inherited = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    folders = str(ROOT), *TEST_FOLDERS, inherited.get("PYTHONPATH")
    path = os.pathsep.join(filter(None, folders))
    return {**inherited, "PYTHONPATH": path, **changes}


def run_python(code, *arguments, **changes):
    """Run code in a new interpreter. Gives its output."""
    return run_interpreter("-c", code, *arguments, **changes)


def run_interpreter(*arguments, **changes):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**changes),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_saved_model(path, inputs):
    """The results of a scripted or exported model, which is loaded in a new interpreter."""
    code = """
import sys, torch, torchframes
path = sys.argv[1]
model = torch.export.load(path).module() if path.endswith(".pt2") else torch.jit.load(path)
torch.save(model(*torch.load(path + ".inputs")), path + ".results")
"""
    torch.save(inputs, f"{path}.inputs")
    run_python(code, path)
    return torch.load(f"{path}.results")
