"""Chooses the cases of the quick run, from the marks `slow`, `pairwise` and `each_value`.

docs/development.md shows how to use them.
"""

import zlib
from collections import Counter, defaultdict
from itertools import combinations

import pytest

# How many parameters' values each mark covers together.
STRENGTHS = {"each_value": 1, "pairwise": 2}
MARKS = [
    "each_value(**limits): without --all, runs each value of each parameter at least once",
    "pairwise(**limits): without --all, runs each pair of values of two parameters at least once",
]
# Limits for `backend`. On these a new dtype costs little, since Numba compiles nothing for it.
TRITON = ["triton", "triton-crowded"]
NOT_NUMBA = ["reference", *TRITON]


def quick_cases(items):
    """The set of collected items that run without `--all`."""
    chosen, products = set(), defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow"):
            continue
        if not _sampling_marks(item) or not hasattr(item, "callspec"):
            chosen.add(item)
        else:
            # CUDA cases may skip, so they are sampled apart and never stand in for others.
            needs_gpu = item.get_closest_marker("cuda") is not None
            products[item.parent, item.originalname, needs_gpu].append(item)
    for cases in products.values():
        for mark in _sampling_marks(cases[0]):
            allowed = [case for case in cases if _is_within(case, mark.kwargs)]
            chosen.update(_cover(allowed, STRENGTHS[mark.name]))
    return chosen


def _sampling_marks(item):
    """The test's own marks, or else its module's."""
    for node in reversed(item.listchain()):
        if marks := [mark for mark in node.own_markers if mark.name in STRENGTHS]:
            return marks
    return []


def _is_within(case, limits):
    parameters = case.callspec.params
    if unknown := limits.keys() - parameters.keys():
        raise pytest.UsageError(f"{case.nodeid} has no parameter {sorted(unknown)} to limit")
    return all(parameters[name] in values for name, values in limits.items())


def _values(case):
    """One key for each `parametrize` and each fixture with params, for its value in this case."""
    parameters = dict(case.callspec.params)
    keys = []
    for mark in case.iter_markers("parametrize"):
        names = mark.args[0]
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        # By identity, since arrays and dicts cannot be hashed.
        keys.append(tuple((name, id(parameters.pop(name))) for name in names))
    return keys + [((name, id(value)),) for name, value in parameters.items()]


def _cover(cases, strength):
    """Few cases that hold every combination of `strength` values, picked greedily."""
    # A fixed shuffle, so that tests with the same parameters combine them differently.
    cases = sorted(cases, key=lambda case: zlib.crc32(case.name.encode()))
    values = {case: _values(case) for case in cases}
    uncovered = {
        case: set(combinations(keys, min(strength, len(keys)))) for case, keys in values.items()
    }
    uses = Counter()

    def merit(case):
        return len(uncovered[case]), -sum(uses[key] for key in values[case])

    while uncovered:
        best = max(uncovered, key=merit)
        yield best
        uses.update(values[best])
        covered = uncovered[best]
        uncovered = {case: left for case, keys in uncovered.items() if (left := keys - covered)}
