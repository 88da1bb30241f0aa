"""Finding a name that people may have typed in another way."""

import re
import unicodedata
from collections.abc import Sequence

_WHOLE_NUMBER = re.compile(r"0*(\d{1,18})(\.0+)?", re.ASCII)  # spreadsheets write 007 as 7 or 7.0


def folded(name: str) -> str:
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
            key = folded(own)
            self._loose[key] = None if key in self._loose else index
        return self._loose.get(folded(name))
