"""Guessing whether two names are spellings of one structure, as Lt Parotid and Parotid_L are.

The guess is only ever proposed to the user. Every word and number that it does not know must be in
both names, so sides, levels, margins and parts of an organ stay apart.
"""

import functools
import re
from typing import NamedTuple

from tensorflow_vnet.imaging.synonyms import fold_name, separate_words

_SIDE_WORDS = {
    "left": ("l", "lt", "lft", "left", "li", "links", "gauche", "izq", "sx"),
    "right": ("r", "rt", "rgt", "right", "re", "rechts", "droit", "droite", "der", "dx"),
}
_SIDE_BY_WORD = {word: side for side, words in _SIDE_WORDS.items() for word in words}
# Abbreviations, most of them of AAPM's TG-263, and other usual forms of a word.
_FULL_WORDS = {
    "ant": "anterior",
    "chiasma": "chiasm",
    "fem": "femur",
    "femoral": "femur",
    "glnd": "gland",
    "inf": "inferior",
    "mandibula": "mandible",
    "musc": "muscle",
    "nrv": "nerve",
    "oesophagus": "esophagus",
    "opt": "optic",
    "parotis": "parotid",
    "post": "posterior",
    "submand": "submandibular",
    "sup": "superior",
    "tumour": "tumor",
}
# Words that add nothing beside one of these others, as in "parotid gland".
_IMPLIED_WORDS = {
    "bone": {"mandible", "hyoid"},
    "gland": {
        "adrenal",
        "lacrimal",
        "parotid",
        "pituitary",
        "prostate",
        "submandibular",
        "thyroid",
    },
    "optic": {"chiasm"},
    "spinal": {"cord"},
    "urinary": {"bladder"},
}
_TARGETS = {"gtv", "ctv", "itv", "ptv"}
_OPERATORS = {"minus", "not", "in", "sub", "excl", "without", "+"}
# Structures that come in a numbered row, in which the first is not the whole.
_NUMBERED_WORD = re.compile(
    r"(cervical|class|dis[ck]|finger|label|level|lumbar|meta(carp|tars)al|node|rib|sacral|segment"
    r"|station|thoracic|tooth|vert|vertebra|zone)[es]?"
)
_MIN_UNNUMBERED_LENGTH = 4  # shorter words number their structures, as in T1 and Rib 1
_MIN_MISSPELT_LENGTH = 7  # shorter words differ by one letter too often
_ROMAN_ENDING = re.compile(r"[ivx]{2}[abc]?$")
# A target's dose in Gy or cGy. A single digit counts targets, and millimetres are a margin.
_DOSE = re.compile(
    r"(?<=[GCIP]TV)[\s_-]*(\d{2,4}(?:[.,]\d+)?)(?![\d.,]|[\s_-]*[cm]m)(?:[\s_]*c?Gy)?",
    re.IGNORECASE,
)
_MIN_CENTIGRAY = 1000


class _Parts(NamedTuple):
    sides: tuple[str, ...]
    numbers: tuple[int, ...]
    words: tuple[str, ...]
    dose: float | None


@functools.cache
def remove_dose(name: str) -> str:
    """Return a target's name without its dose, as PTV for PTV_7000."""
    return _DOSE.sub("", name, count=1)


def _read_dose(name: str) -> float | None:
    """Return the dose in Gy that a target's name carries, if any."""
    match = _DOSE.search(name)
    if not match:
        return None
    number = float(match[1].replace(",", "."))
    return round(number / 100 if number >= _MIN_CENTIGRAY else number, 2)


def _standardise_words(words: list[str]) -> tuple[str, ...]:
    """Return the words written out, and without those that the others imply."""
    full_words = [_FULL_WORDS.get(word, word) for word in words]
    return tuple(
        word for word in full_words if _IMPLIED_WORDS.get(word, set()).isdisjoint(full_words)
    )


def _is_numbered_kind(words: tuple[str, ...]) -> bool:
    """Return whether a 1 after these words tells the structure from others of its kind."""
    if not _TARGETS.isdisjoint(words):
        return False
    return not words or any(
        len(word) < _MIN_UNNUMBERED_LENGTH or _NUMBERED_WORD.fullmatch(word) for word in words
    )


@functools.cache
def _parse(name: str) -> _Parts:
    """Take a name apart. Brackets and commas count as separators, and other signs as words."""
    tokens = re.findall(r"\w+|[^\w\s(),\[\]]", separate_words(remove_dose(name)))
    sides = tuple(_SIDE_BY_WORD[token] for token in tokens if token in _SIDE_BY_WORD)
    numbers = tuple(int(token) for token in tokens if token.isdecimal())
    words = _standardise_words(
        [token for token in tokens if token not in _SIDE_BY_WORD and not token.isdecimal()]
    )
    # Planning systems number the first of a name, as in GTV-1 and Heart (1).
    if numbers == (1,) and tokens[-1].isdecimal() and not _is_numbered_kind(words):
        numbers = ()
    return _Parts(sides, numbers, words, _read_dose(name))


def find_side(name: str) -> str | None:
    """Return "left" or "right" if a name has just that side."""
    sides = _parse(name).sides
    return sides[0] if len(sides) == 1 else None


def _is_slip(first: str, second: str) -> bool:
    """Return whether two long words differ by a plural, a lost letter, or two swapped ones.

    A replaced letter is no slip, since it tells parotid from carotid. Nor is a first or last letter
    that is added, which may be a side.
    """
    shorter, longer = sorted((first, second), key=len)
    if longer == f"{shorter}s" and len(shorter) >= _MIN_UNNUMBERED_LENGTH:
        return True
    has_roman_number = _ROMAN_ENDING.search(shorter) or _ROMAN_ENDING.search(longer)
    if len(longer) < _MIN_MISSPELT_LENGTH or has_roman_number:
        return False
    for place in range(1, len(longer) - 1):
        start = longer[:place]
        with_lost_letter = start + longer[place + 1 :]
        with_swap = start + longer[place + 1] + longer[place] + longer[place + 2 :]
        if shorter in (with_lost_letter, with_swap):
            return True
    return False


def _have_same_words(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """Return whether two names have the same words, however they are joined or ordered."""
    if "".join(first) == "".join(second):
        return True
    if len(first) != len(second):
        return False
    # Lung-GTV is the lung without the tumour, and GTV_Lung is the tumour.
    if (_TARGETS | _OPERATORS).isdisjoint(first):
        first = tuple(sorted(first))
        second = tuple(sorted(second))
    pairs = zip(first, second, strict=True)
    return all(one == other or _is_slip(one, other) for one, other in pairs)


def _is_run_together(name: str, other: _Parts) -> bool:
    """Return whether `name` is the other's side and words with nothing between, as LTPAROTID."""
    if len(other.sides) != 1 or other.numbers or other.dose or _parse(name).sides:
        return False
    stem = "".join(other.words)
    if len(stem) < _MIN_UNNUMBERED_LENGTH:
        return False
    return any(
        fold_name(name) in (word + stem, stem + word) for word in _SIDE_WORDS[other.sides[0]]
    )


def look_alike(first: str, second: str) -> bool:
    """Return whether two names look like one structure."""
    if fold_name(first) == fold_name(second):
        return True
    one = _parse(first)
    other = _parse(second)
    if (one.sides, one.numbers, one.dose) == (other.sides, other.numbers, other.dose):
        return _have_same_words(one.words, other.words)
    return _is_run_together(first, other) or _is_run_together(second, one)


def look_alike_but_for_dose(first: str, second: str) -> bool:
    """Return whether two names look like one structure, whatever doses they carry."""
    return look_alike(remove_dose(first), remove_dose(second))
