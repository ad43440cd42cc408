import os
import signal
import sys
from pathlib import Path

import backends
import late_devices
import processes
import pytest
import sampling
import torch
from hypothesis import HealthCheck, settings
from stress import tally

sys.path.extend(processes.TEST_FOLDERS)

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are first imported

# A shell's background job ignores Ctrl-C, which some tests send themselves.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Likewise nohup ignores SIGHUP. Under a handler that does nothing, the tests can still catch it.
if os.name == "posix" and signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail, instead of skipping, without a CUDA GPU"
    )
    parser.addoption("--all", action="store_true", help="run slow tests and full products too")
    parser.addoption("--stress", action="store_true", help="compare all the drawn cases, not a few")
    parser.addoption("--stress-run", type=int, default=0, help="draw another set of cases")
    parser.addoption("--seeds", help="compare only these drawn cases, with commas between them")


def pytest_configure(config):
    for mark in sampling.MARKS:
        config.addinivalue_line("markers", mark)


@pytest.hookimpl(tryfirst=True)  # so that -k and -m pick from the same sample
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        quick = sampling.quick_cases(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in quick])
        items[:] = [item for item in items if item in quick]
    if torch.cuda.is_available():
        for item in items:
            if "triton" in str(getattr(item, "callspec", None) and item.callspec.id):
                item.add_marker("cuda")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        if item.config.getoption("--require-gpu"):
            pytest.fail("--require-gpu was given, but torch finds no CUDA GPU", pytrace=False)
        pytest.skip("needs a CUDA GPU")


def pytest_terminal_summary(terminalreporter):
    tally.summarise(terminalreporter)


@pytest.fixture
def shared_data():
    def find(name):
        if not (SHARED_DATA / name).exists():
            pytest.skip(f"needs the sample file {SHARED_DATA / name}")
        return SHARED_DATA / name

    return find


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(params=[*backends.NAMES, pytest.param(backends.GEFORCE[0], marks=pytest.mark.slow)])
def backend(request, monkeypatch):
    yield from backends.activate(request.param, monkeypatch)


@pytest.fixture(params=backends.GEFORCE)
def geforce(request, monkeypatch):
    yield from backends.activate(request.param, monkeypatch)


@pytest.fixture(params=late_devices.NAMES)
def late(request, monkeypatch):
    yield from late_devices.activate(request.param, monkeypatch)
