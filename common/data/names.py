"""Finding a name that people may have typed in another way."""

import posixpath
import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import cached_property
from urllib.parse import unquote

_WHOLE_NUMBER = re.compile(r"0*(\d{1,18})(\.0+)?", re.ASCII)  # spreadsheets write 007 as 7 or 7.0
_UPLOADED = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts this before a file's name
# A scan's extensions, with the channel's number that nnU-Net puts before them.
_SUFFIX = re.compile(r"(_0000)?(\.seg|\.nii)?(\.[A-Za-z]\w{1,3})?$")


def fold_name(name: str) -> str:
    """Return one form for names that differ in case, spacing, Unicode form or a number's zeros."""
    normalised = unicodedata.normalize("NFKC", name).casefold()
    plain = " ".join(normalised.split()).removesuffix(".")
    number = _WHOLE_NUMBER.fullmatch(plain)
    # A whole number loses its leading zeros and any ".0".
    return number.group(1) if number else plain


class NameIndex:
    """Finds a name exactly or, where only one matches, in any case, spacing and Unicode form."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._exact = {name: position for position, name in enumerate(names)}

    @cached_property
    def _by_folded_name(self) -> dict[str, int | None]:
        """Each folded name's position, or None where several names fold to it."""
        positions: dict[str, int | None] = {}
        for position, name in enumerate(self._names):
            key = fold_name(name)
            positions[key] = None if key in positions else position
        return positions

    def find(self, name: str) -> int | None:
        """Return the position of that name, or None if it is unknown or ambiguous."""
        if name in self._exact:
            return self._exact[name]
        return self._by_folded_name.get(fold_name(name))


class FileIndex:
    """Finds the file that a table's cell names: with or without its folders and its extension.

    A path through a folder named in `elsewhere` is not of these files.
    """

    def __init__(
        self, files: Sequence[str], elsewhere: Collection[str] = (), *, with_extensions: bool = True
    ) -> None:
        """Index `files`, which are relative paths, by full path and by each shorter name.

        `elsewhere` names folders that hold other files, so a cell that leads through one finds
        nothing. `with_extensions` says whether the paths in `files` end in their extensions.
        """
        self._elsewhere = elsewhere
        self._with_extensions = with_extensions
        self._paths = NameIndex(files)
        file_of_short_name: dict[str, int | None] = {}  # None where several files share one
        for position, file in enumerate(files):
            for name in self._list_short_names(file):
                file_of_short_name[name] = None if name in file_of_short_name else position
        self._short_names = NameIndex(list(file_of_short_name))
        self._files_of_short_names = list(file_of_short_name.values())

    def _list_short_names(self, file: str) -> set[str]:
        """Return what a table may call a file besides its full path."""
        without_extension = posixpath.splitext(file)[0] if self._with_extensions else file
        with_last_folder = "/".join(file.split("/")[-2:])
        base_name = posixpath.basename(file)
        return {
            without_extension,
            with_last_folder,
            base_name,
            posixpath.basename(without_extension),
            base_name.replace(" ", "_"),
        }

    def find(self, cell: str) -> int | None:
        """Return the position of the file that the cell names, or None if it names no one file."""
        path = cell.strip().strip('"').replace("\\", "/")
        readings = [path]  # the paths that the cell may stand for, in the order of trying
        if not self._with_extensions:
            # The indexed names have no extensions, so also try the cell without its own.
            readings.append(_SUFFIX.sub("", path, count=1))
        if "/" in path:  # it may be a labelling tool's address of the file
            # Label Studio puts a local file's path after "?d=". Any other query is dropped.
            address = unquote(path).replace("?d=", "/").partition("?")[0]
            folder, name = posixpath.split(address)
            readings.append(f"{folder}/{name}")
            if "upload" in folder:
                # Also try the name without the random prefix that an upload has given it.
                readings.append(_UPLOADED.sub("", name))
        for reading in readings:
            position = self._find_path(reading)
            if position is not None:
                return position
        return None

    def _find_path(self, path: str) -> int | None:
        """Return the position of the file at `path`, or None if it is unknown or ambiguous.

        One leading folder after another is dropped, until the rest is a file's path or short name.
        """
        parts = path.split("/")
        last_two_folders = parts[-3:-1]
        if any(folder in self._elsewhere for folder in last_two_folders):
            return None
        for start in range(len(parts)):
            name = "/".join(parts[start:])
            if (position := self._paths.find(name)) is not None:
                return position
            if (position := self._short_names.find(name)) is not None:
                return self._files_of_short_names[position]
        return None
