"""Compares the drawn cases: a few with `--all`, and all of them with `--stress`."""

import functools
import itertools
import os
import sys
import traceback

import backends
import pytest
import torch

from . import cases, comparing, running, tally

FEW = 12  # of one group for each op
INTERPRETED = 2  # of those, the smallest
FEW_ELEMENTS = 2000
THREADS = 4  # for a big case. Small ones take one, since the workers already fill the cores


def _size(seed):
    """What a case costs the interpreter. An empty one is never worth choosing."""
    return cases.Case(seed, blank=True).arguments["frames"].numel() or torch.inf


@functools.cache
def _few_groups(run):
    """The first of each op that suits the interpreter too, so that both share their CPU kernels."""
    by_op = itertools.groupby(cases.groups(["small"], run), lambda group: group[0].op)
    return [next(g[:FEW] for g in groups if _size(g[0]) <= FEW_ELEMENTS) for _, groups in by_op]


def _chosen_groups(config):
    run = config.getoption("--stress-run")
    if seeds := config.getoption("--seeds"):
        return [[cases.Seed.parse(seed)] for seed in seeds.split(",")]
    return cases.groups(run=run) if config.getoption("--stress") else _few_groups(run)


def _is_asked_for(config):
    return any(config.getoption(option) for option in ("--all", "--stress", "--seeds"))


def pytest_generate_tests(metafunc):
    if not _is_asked_for(metafunc.config):  # even choosing the few takes time
        metafunc.parametrize("seeds", [pytest.param([], marks=pytest.mark.slow)])
        return
    groups = _chosen_groups(metafunc.config)
    if metafunc.function is test_the_interpreter_agrees:
        is_wanted = not metafunc.config.getoption("--stress") and not torch.cuda.is_available()
        groups = [group for group in groups if is_wanted and group[0].scale == "small"]
    metafunc.parametrize("seeds", groups, ids=[str(group[0]) for group in groups])


def _gpu_is_lost():
    """After an illegal address, every CUDA call of the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def problems_of(seed, gpu):
    """A line for the case and one for each mismatch, or none."""
    title, problems = seed, []
    try:
        title = case = cases.Case(seed)
        for problem in comparing.mismatches(case, gpu):
            problems.append(problem)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = " ".join(str(error).split())[-400:]
        problems.append(f"{place.filename}:{place.lineno} raised {type(error).__name__}: {message}")
    return [str(title), *(f"    {problem}" for problem in problems)] if problems else []


@pytest.fixture
def compare(record_property, capfd):
    def give_up(lines):
        with capfd.disabled():
            print(
                "\nThe GPU is lost, at the last of:", *lines, sep="\n", file=sys.stderr, flush=True
            )
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # xdist then gives the other groups to a new worker
        pytest.exit("the GPU is lost", 1)

    def compare(seeds, devices, gpu):
        torch.set_num_threads(1 if seeds[0].scale == "small" else THREADS)
        lines, failures = [], 0
        for seed in seeds:
            if problems := problems_of(seed, gpu):
                lines, failures = lines + problems, failures + 1
                if _gpu_is_lost():
                    give_up(lines)
        tally.record(record_property, seeds[0], devices, len(seeds), failures)
        if lines:
            hint = "To run one again: pytest tests/stress/test_drawn.py --seeds SEED"
            pytest.fail("\n".join([*lines, hint]), pytrace=False)

    threads = torch.get_num_threads()
    yield compare
    torch.set_num_threads(threads)
    torch.cuda.empty_cache()  # workers share the GPU


def test_the_devices_agree(seeds, compare, pytestconfig):
    if torch.cuda.is_available():
        compare(seeds, "CUDA, CPU and oracle", functools.partial(running.run, device="cuda"))
    elif pytestconfig.getoption("--require-gpu"):
        pytest.fail("--require-gpu was given, but torch finds no CUDA GPU", pytrace=False)
    else:
        compare(seeds, "CPU and oracle", None)


def interpret(case):
    with pytest.MonkeyPatch.context() as patch:
        return running.run(case, backends.use_triton(patch, crowded=case.seed.case % 2 == 1))


def test_the_interpreter_agrees(seeds, compare):
    smallest = [seed for seed in sorted(seeds, key=_size)[:INTERPRETED] if _size(seed) < torch.inf]
    if not smallest:
        pytest.skip("the case is empty")
    compare(smallest, "interpreter, CPU and oracle", interpret)
