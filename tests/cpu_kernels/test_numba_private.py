"""When the installed Numba cannot build the kernels, the error says what to do."""

import re
import sys

import pytest
from processes import run_python
from test_cpu_threads import slow

BREAKS = {
    "no import": "sys.modules['numba'] = None",
    "a missing name": "import numba; del numba.extending.lower_getattr_generic",
    "no compilation": "import numba; numba.core.dispatcher.Dispatcher.compile = None",
    "no library": "import ctypes; ctypes.CDLL = lambda _, load=ctypes.CDLL: load('/missing.so')",
}
PRELUDE = "import sys, warnings, torch, torchframes\n"


@pytest.mark.parametrize("damage", [name if name == "no import" else slow(name) for name in BREAKS])
def test_an_op_names_the_fix_and_changes_nothing(damage):
    code = f"""
{BREAKS[damage]}
total = torch.zeros(4, 4)
try:
    torchframes.accumulate_(total, torch.ones(4, 4))
except ImportError as error:
    print(total.any().item(), error)
"""
    assert re.match(r"(?s)False Numba cannot .* `pip install 'numba>=", run_python(PRELUDE + code))


@pytest.mark.slow
def test_the_command_line_blames_the_setting_and_not_the_file(tmp_path):
    code = f"""
import os, numpy
from torchframes.cli.main import main
os.environ["NUMBA_DISABLE_JIT"], sys.stderr = "1", sys.stdout
numpy.save(path := {str(tmp_path / "clip.npy")!r}, numpy.ones((3, 8, 8), "uint8"))
main(["tiles", path, "--grid", "2x2", "--device", "cpu"])
"""
    expected = "torchframes: the CPU kernels need Numba's compiler; unset NUMBA_DISABLE_JIT\n"
    assert run_python(PRELUDE + code) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has copier threads")
@pytest.mark.parametrize("damage", [name if name == "no import" else slow(name) for name in BREAKS])
def test_host_copies_go_on_with_one_warning(damage):
    code = f"""
{BREAKS[damage]}
from torchframes.streaming.copiers import HostCopy
torch.get_num_threads = lambda: 4
source = torch.arange(2**18)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        target, copy = torch.zeros_like(source), HostCopy()
        copy.start(target, 0, source, 0, source.nbytes)
        copy.wait()
        assert torch.equal(target, source)
print(sum("one thread" in str(warning.message) for warning in caught))
"""
    assert run_python(PRELUDE + code) == "1\n"
