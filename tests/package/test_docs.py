"""The code and the links in the README and the docs."""

import doctest
import re
import shlex

import numpy as np
import pytest
from processes import ROOT, run_python

from torchframes.cli.main import _parser

PAGES = {
    path.name: path
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
MIGRATIONS = re.findall(r"(?m)^\| `(.+?)` \| `(.+?)` \|(.*)\|$", TEXTS["migration.md"])


def code_of(page, language="python"):
    return "".join(re.findall(rf"(?s)```{language}\n(.*?)```", TEXTS[page]))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)])
def test_the_code_runs(page, device, tmp_path):
    if ">>>" in code_of(page):
        failed, tried = doctest.testfile(str(PAGES[page]), module_relative=False, encoding="utf-8")
        assert (failed, tried > 0) == (0, True)
        return
    (tmp_path / "page.py").write_text(code_of(page), encoding="utf-8")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    run_python("import os, sys; os.chdir(sys.argv[1]); import page", tmp_path, **hidden)


def test_the_commands_parse():
    shell = "".join(code_of(page, "sh") for page in PAGES)
    commands = re.findall(r"torchframes ((?:info|tiles|stack|mode) [^#\n]*)", shell)
    assert len(commands) >= 7
    for command in commands:
        _parser().parse_args(shlex.split(command))


@pytest.mark.parametrize(("theirs", "ours", "note"), MIGRATIONS, ids=[row[0] for row in MIGRATIONS])
def test_ours_equals_the_call_that_it_replaces(theirs, ours, note):
    def value(expression):
        exec(code_of("migration.md"), names := {})
        result = eval(expression, names)
        parts = result if isinstance(result, tuple) else [result]
        return np.squeeze([np.asarray(part).astype(float) for part in parts])

    found, expected = value(ours), value(theirs)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.51 if "rounds" in note else 1e-4)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", TEXTS[page])
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", TEXTS[page]):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        assert not anchor or anchor in anchors(target.name), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"\((?:docs/)?(\w+\.md)", TEXTS["README.md"])
    assert set(listed) == set(PAGES) - {"README.md"}
