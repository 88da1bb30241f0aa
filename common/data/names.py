"""Finding a name that people may have typed in another way."""

import posixpath
import re
import unicodedata
from collections.abc import Collection, Sequence
from urllib.parse import unquote

_WHOLE_NUMBER = re.compile(r"0*(\d{1,18})(\.0+)?", re.ASCII)  # spreadsheets write 007 as 7 or 7.0
_UPLOADED = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts this before a file's name
_SUFFIX = re.compile(r"(_0000)?(\.seg|\.nii)?(\.[A-Za-z]\w{1,3})?$")


def fold_name(name: str) -> str:
    plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(plain)) else plain


class NameIndex:
    """Finds a name exactly or, where only one matches, in any case, spacing and Unicode form."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._loose = names, dict[str, int | None]()
        self._exact = {name: index for index, name in enumerate(names)}

    def find(self, name: str) -> int | None:
        if name in self._exact:
            return self._exact[name]
        for index, own in enumerate(() if self._loose else self._names):
            key = fold_name(own)
            self._loose[key] = None if key in self._loose else index
        return self._loose.get(fold_name(name))


class FileIndex:
    """Finds the file that a table's cell names: with or without its folders and its extension.

    A path through a folder named in `elsewhere` is not of these files.
    """

    def __init__(
        self, files: Sequence[str], elsewhere: Collection[str] = (), *, with_extensions: bool = True
    ) -> None:
        self._elsewhere, self._paths = elsewhere, NameIndex(files)
        self._with_extensions = with_extensions
        short: dict[str, int | None] = {}
        for index, file in enumerate(files):
            stem = posixpath.splitext(file)[0] if with_extensions else file
            base = posixpath.basename(file)
            forms = {stem, "/".join(file.split("/")[-2:]), base, posixpath.basename(stem)}
            for name in forms | {base.replace(" ", "_")}:
                short[name] = None if name in short else index
        self._short, self._owners = NameIndex(list(short)), list(short.values())

    def find(self, cell: str) -> int | None:
        path = cell.strip().strip('"').replace("\\", "/")
        found = self._find(path)
        if found is None and not self._with_extensions:
            found = self._find(_SUFFIX.sub("", path, count=1))
        if found is None and "/" in path:  # a labelling tool's address of the file
            folder, name = posixpath.split(unquote(path).replace("?d=", "/").partition("?")[0])
            found = self._find(f"{folder}/{name}")
            found = (
                self._find(_UPLOADED.sub("", name))
                if found is None and "upload" in folder
                else found
            )
        return found

    def _find(self, path: str) -> int | None:
        parts = path.split("/")
        if any(part in self._elsewhere for part in parts[-3:-1]):
            return None
        for start in range(len(parts)):
            name = "/".join(parts[start:])
            if (index := self._paths.find(name)) is not None:
                return index
            if (place := self._short.find(name)) is not None:
                return self._owners[place]
        return None
