"""Walking a folder of data, past what systems and archives leave in it."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

ANY_SUFFIX = ("",)  # makes `walk` yield files of every kind
_SYSTEM_NAMES = {"@eadir", "@__thumb", "@recycle", "@recently-snapshot", "#recycle", "#snapshot"}
_SYSTEM_NAMES |= {
    "$recycle.bin",
    "system volume information",
    "lost+found",
    "__pycache__",
    "_thumbs",
}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_clutter(name: str) -> bool:
    """Return whether a name is hidden, or one that a system makes, as for a NAS's thumbnails."""
    return is_hidden(name) or name.lower() in _SYSTEM_NAMES


def list_entries(folder: Path, skips: Callable[[str], bool] = is_clutter) -> list[os.DirEntry[str]]:
    """Return a folder's entries in the order of their names, without those that it `skips`."""
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not skips(entry.name)]
    return sorted(entries, key=lambda entry: entry.name)


def leads_up(link: Path, listed: Iterable[str]) -> bool:
    """Return whether `link` points to one of the folders `listed`, or to a folder above one.

    `listed` has real paths, without links. Following such a link would list those folders again.
    """
    return any(Path(folder).is_relative_to(os.path.realpath(link)) for folder in listed)


def walk(
    folder: Path,
    suffixes: tuple[str, ...],
    others: Counter[str],
    loops: list[Path] | None = None,
    skips: Callable[[str], bool] = is_clutter,
) -> Iterator[str]:
    """Yield the sorted, relative names of the files below a folder that end in a given suffix.

    The walk fills two of its arguments: `others` counts the remaining files by extension, and
    `loops`, if given, gets the links that lead back to a folder above them, which are not followed.
    `skips` takes the name of a file or a folder, and says whether to ignore it.
    """

    def walk_below(place: Path, prefix: str, ancestors: tuple[str, ...]) -> Iterator[str]:
        """Walk the folder `place`, whose relative path is `prefix`.

        `ancestors` are the real paths of the folders through which the walk has reached it.
        """
        if loops is not None and leads_up(place, ancestors):
            loops.append(place)
            return
        real_path = os.path.realpath(place)
        if real_path in ancestors:  # a link back to a folder that is being listed
            return
        for entry in list_entries(place, skips):
            if entry.is_dir():
                yield from walk_below(
                    Path(entry), f"{prefix}{entry.name}/", (*ancestors, real_path)
                )
            elif entry.name.lower().endswith(suffixes):
                yield prefix + entry.name
            else:
                others[os.path.splitext(entry.name)[1].lower() or "no extension"] += 1

    return walk_below(folder, prefix="", ancestors=())


def describe_others(others: Counter[str], kind: str = "images") -> list[str]:
    """Return a list with one note on the files that `walk` has passed over, or an empty list.

    `others` counts them by extension, and `kind` is the word for the files that were wanted.
    """
    counts = ", ".join(f"{count} {extension}" for extension, count in others.most_common())
    return [f"Passed over files that are not {kind}: {counts}"] if others else []
