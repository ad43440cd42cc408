"""The CPU kernels after Ctrl-C in their first call, and with a damaged disk cache."""

import pytest
from processes import run_python

INTERRUPTED = """
import signal, sys, threading, torch, torchframes

interrupted = threading.Event()

def handle(*arguments):
    interrupted.set()
    raise KeyboardInterrupt

def press_ctrl_c():
    if not interrupted.is_set():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert interrupted.wait(60)

signal.signal(signal.SIGINT, handle)
{arrange}
frames = torch.full((8, 8), 7, dtype=torch.uint8)
try:
    torchframes.tile_means(frames, 1)
except KeyboardInterrupt:
    print(torchframes.tile_means(frames, 1).item())
"""
IN_THE_IMPORT = """
class Watch:
    def find_spec(self, name, *_):
        if name == "numba.core.dispatcher":
            press_ctrl_c()

sys.meta_path.insert(0, Watch())
"""
# Numba registers its types during its first compilation, and refuses to register one twice.
IN_A_COMPILATION = """
torchframes.cpu_kernels.load("tiles")
from numba.core import extending

def overload_method(*arguments, original=extending.overload_method, **options):
    if sys._getframe(1).f_globals["__name__"] == "numba.cpython.unicode":
        press_ctrl_c()
    return original(*arguments, **options)

extending.overload_method = overload_method
"""


@pytest.mark.parametrize("arrange", [IN_THE_IMPORT, IN_A_COMPILATION], ids=["import", "compile"])
@pytest.mark.slow
def test_a_call_works_after_ctrl_c_in_the_first(arrange):
    assert run_python(INTERRUPTED.format(arrange=arrange)) == "7.0\n"


def test_a_damaged_cache_file_is_repaired_once(tmp_path, monkeypatch, capsys):
    import numba

    from torchframes.cpu_kernels.common import compiler

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "DEBUG_CACHE", True)

    def saved_and_loaded():
        """New objects have compiled nothing, like those of a new process."""
        compiler.Kernel(do_nothing).bind(compiler.NoConstants())(1)
        compiler.Callback(do_nothing_again).address(compiler.NoConstants(), 1)
        log = capsys.readouterr().out
        return log.count("data saved"), log.count("data loaded")

    assert saved_and_loaded() == (2, 0)
    for pattern in "*.nbi", "*.nbc":  # the index, and the code
        for kept in 0, 100:
            for path in tmp_path.rglob(pattern):
                path.write_bytes(path.read_bytes()[:kept])
            assert [saved_and_loaded(), saved_and_loaded()] == [(2, 0), (0, 2)]


def do_nothing(constants, value):
    pass


def do_nothing_again(constants, value):
    pass
