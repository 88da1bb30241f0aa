"""Walking a folder of data, past what systems and archives leave in it."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

_OF_SYSTEMS = {"@eadir", "@__thumb", "@recycle", "@recently-snapshot", "#recycle", "#snapshot"}
_OF_SYSTEMS |= {"$recycle.bin", "system volume information", "lost+found", "__pycache__", "_thumbs"}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_clutter(name: str) -> bool:
    """Whether a file or a folder is hidden, or is a system's own, as a NAS's thumbnails are."""
    return is_hidden(name) or name.lower() in _OF_SYSTEMS


def list_entries(folder: Path, skips: Callable[[str], bool] = is_clutter) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        return sorted((e for e in found if not skips(e.name)), key=lambda e: e.name)


def leads_up(link: Path, listed: Iterable[str]) -> bool:
    """Return whether `link` leads to one of the real folders `listed`, or to one above them."""
    return any(Path(folder).is_relative_to(os.path.realpath(link)) for folder in listed)


def walk(
    folder: Path,
    suffixes: tuple[str, ...],
    others: Counter[str],
    loops: list[Path] | None = None,
    skips: Callable[[str], bool] = is_clutter,
) -> Iterator[str]:
    """Yield the files below a folder that have a suffix, sorted. `others` counts the rest.

    Given `loops`, links that lead upwards are added to it and are not followed.
    """

    def below(place: Path, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
        if loops is not None and leads_up(place, above):
            loops.append(place)
            return
        real = os.path.realpath(place)
        if real in above:  # a link back to a folder that is being listed
            return
        for entry in list_entries(place, skips):
            if entry.is_dir():
                yield from below(Path(entry), f"{prefix}{entry.name}/", (*above, real))
            elif entry.name.lower().endswith(suffixes):
                yield prefix + entry.name
            else:
                others[os.path.splitext(entry.name)[1].lower() or "no extension"] += 1

    return below(folder, "", ())


def describe_others(others: Counter[str], kind: str = "images") -> list[str]:
    counts = ", ".join(f"{count} {extension}" for extension, count in others.most_common())
    return [f"Passed over files that are not {kind}: {counts}"] if others else []
