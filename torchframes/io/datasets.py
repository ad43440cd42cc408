"""Which of the arrays in a file is meant."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from .reader import Reader

Dataset = int | str | None
MOST_LISTED = 12


class Entry(NamedTuple):
    key: int | str  # what picks it
    content: str  # its shape and dtype, for people
    names: tuple[str, ...] = ()  # what else picks it, in any case
    is_candidate: bool = True  # otherwise it is read only when it is asked for

    def __str__(self) -> str:
        return " ".join([f"{self.key}:", *self.names[:1], self.content])


def listing(entries: Sequence[Entry]) -> str:
    unlisted = len(entries) - MOST_LISTED
    more = f"; and {unlisted} more" if unlisted > 0 else ""
    return "; ".join(map(str, entries[:MOST_LISTED])) + more


def choose(
    reader: Reader,
    entries: Sequence[Entry],
    dataset: Dataset,
    several: str = "it holds several data sets",
) -> int:
    """The position of the entry that `dataset` picks, or else of the only candidate."""
    if not entries:
        raise reader.error("it holds no image")
    if dataset is None:
        found = [entry for entry in entries if entry.is_candidate] or list(entries)
    else:
        asked = str(dataset).casefold()
        found = [entry for entry in entries if str(entry.key) == asked] or [
            entry for entry in entries if asked in map(str.casefold, entry.names)
        ]
    if not found:
        raise reader.error(
            f"dataset must be one of its images ({listing(entries)}), got {dataset!r}"
        )
    if len(found) > 1:
        raise reader.error(
            f"{several} ({listing(found)}); pick one, as dataset={found[0].key} does"
        )
    return entries.index(found[0])


def choose_path(reader: Reader, under: Callable[[str], Iterable[Entry]], dataset: Dataset) -> str:
    """For a tree of groups, where `dataset` is the path of an array or of a group that has one."""
    entries = list(under("" if dataset is None else str(dataset)))
    if entries:
        return str(entries[choose(reader, entries, None)].key)
    entries = list(under(""))
    return str(entries[choose(reader, entries, dataset)].key)
