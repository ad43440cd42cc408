"""What `import torchframes` costs."""

from processes import run_python


def test_heavy_imports_wait_for_their_first_use():
    code = """
import sys, torch
before = set(sys.modules)
import torchframes
print(sorted({"triton", "numba", "PIL", "sympy", "torch._dynamo"} & set(sys.modules) - before))
torchframes.tile_means(torch.ones(32, 32))
print("triton" in set(sys.modules) - before, torch.cuda.is_initialized())
"""
    assert run_python(code).splitlines() == ["[]", "False False"]
