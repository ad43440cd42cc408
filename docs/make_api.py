"""Writes api.md from the docstrings of the public names. Run `python docs/make_api.py`."""

import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torchframes

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Every public name, with its arguments. The examples assume `import torch, torchframes`. The
[glossary](glossary.md) explains the terms, and [The ops](ops.md) has the rules that all ops share.

<!-- Made from the docstrings by `python docs/make_api.py`. Edit those, not this page. -->
"""
MODULE_METHODS = ("forward", "extra_repr")  # torch calls these, and users do not
SECTION = re.compile(r"(?m)^(Args|Attributes|Returns|Yields|Raises|Examples?):\n((?: +.*\n|\n)+)")


def public_names(module: ModuleType = torchframes) -> Iterator[tuple[str, Any]]:
    """Each public function and class, and then those of the public modules."""
    prefix = f"{module.__name__}.".removeprefix("torchframes.")
    values = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    yield from ((prefix + name, value) for name, value in values.items() if callable(value))
    for submodule in filter(inspect.ismodule, values.values()):
        yield from public_names(submodule)


def members(cls: Any) -> Iterator[tuple[str, Any]]:
    """The public methods and properties that our own classes define."""
    ours = [base for base in getattr(cls, "__mro__", ()) if "torchframes" in base.__module__]
    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        member = getattr(cls, name, None)
        is_property = isinstance(member, (property, functools.cached_property))
        is_public = not name.startswith("_") and name not in MODULE_METHODS
        if is_public and (is_property or inspect.isroutine(member)):
            yield name, member


def _signature(value: Any) -> str:
    """Without annotations, which each version of Python prints in its own way."""
    if not callable(value) or value is torchframes.FrameFile:  # only `open_frames` makes one
        return ""
    parameters = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def _section(match: re.Match[str]) -> str:
    title, body = match[1], inspect.cleandoc("\n" + match[2])
    if title.startswith("Example"):
        return f"```pycon\n{body}\n```\n\n"
    if title in ("Returns", "Yields"):
        return f"**{title}:** {body}\n\n"
    items = re.sub(r"(?m)^(\S.*?):", r"- `\1`:", body).replace("\n    ", "\n  ")
    return f"**{title.replace('Args', 'Arguments')}:**\n\n{items}\n\n"


def _markdown(value: Any) -> str:
    return SECTION.sub(_section, inspect.cleandoc(value.__doc__ or "") + "\n").strip()


def render() -> str:
    names = dict(public_names())
    links = (f"[`{name}`](#{name.lower().replace('.', '')})" for name in names)
    blocks = [INTRODUCTION.strip(), ",\n".join(links)]
    for name, value in names.items():
        blocks += [f"## {name}", f"`torchframes.{name}{_signature(value)}`", _markdown(value)]
        for short_name, member in members(value):
            blocks += [f"### `{name}.{short_name}{_signature(member)}`", _markdown(member)]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
