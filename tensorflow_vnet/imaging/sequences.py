"""Telling which channel a series or a file is, by its modality and the words that describe it.

A *kind* is a modality or an MRI sequence that is known here by its usual names. Only such names,
and those that the user gives, become the names of channels. A series' description never does, since
it may name the patient.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from common.errors import UsageError
from tensorflow_vnet.imaging.labels import fold_name

Candidate = TypeVar("Candidate")

CT = "CT"
MRI = "MRI"
PET = "PET"
_CT_SUFFIX = " (CT)"  # of a channel that is a CT under another name
_MODALITIES = (CT, MRI, PET)
_UNKNOWN_MODALITIES = ("", "OT", "DICOM")  # OT is DICOM's "other"
_KIND_BY_NAME = {
    "ct": CT,
    **dict.fromkeys(("mr", "mri"), MRI),
    **dict.fromkeys(("pt", "pet", "suv"), PET),
    **dict.fromkeys(("flair", "t2flair", "t2f"), "FLAIR"),
    **dict.fromkeys(("t1", "t1w", "t1n"), "T1"),
    **dict.fromkeys(("t1c", "t1+c", "t1ce", "t1gd", "t1post", "cet1"), "T1c"),
    **dict.fromkeys(("t2", "t2w"), "T2"),
    "adc": "ADC",
    "dwi": "DWI",
}
_FAMILY_BY_SEQUENCE = {"T1c": "T1", "FLAIR": "T2", "ADC": "DWI"}  # what people also call these

# These are matched against lower-case words with single spaces between them.
_ADC = re.compile(r"\b(d?adc|apparent diffusion)")
_DWI = re.compile(r"\b(s?dwi?|diff|diffusion|tracew)\b")
_T1 = re.compile(r"\b([es]|3d|ce)?t1(w|wi|fs|n|c|ce|gd|pre|post)?\b|\b(mp ?rage|f?spgr|bravo)\b")
_T2 = re.compile(r"\b([es]|3d)?t2(w|wi|fs)?\b(?! ?(\*|star))")
_FLAIR = re.compile(r"flair\b|\bt2f\b|\bdark ?fluid\b|\bda fl\b")
_AGENT = r"(ce|gd|gad|gado\w*|gadavist|dotarem|km|mdc|contrast[eo]?)"
_CONTRAST = re.compile(rf"\+ ?c\b|\bc ?\+|\b(t1(c|ce|gd|post)|cet1|post|(post)?{_AGENT})\b")
_NO_CONTRAST = re.compile(
    r"\b(t1n|t1pre|pre|nativ|native|without|wo|w o|unenhanced)\b"
    rf"|\b(non?|pre|pr[äé]|prae|before|ohne|vor|sans|avant|sin|senza) ?{_AGENT}\b"
)
# In these, a word such as "post" or "without" does not speak of a contrast agent.
_NOT_OF_CONTRAST = re.compile(
    r"\b(pre|post) (op|operative|surgery|surgical|rt|treatment|biopsy|fossa)\b"
    r"|\b(without|wo|w o) (fs|fat ?sat|mtc?)\b"
)
_NO_SEQUENCE = re.compile(r"\b(map|mapping|sub|subtraction|mip|stir|eadc|exponential)\b")
_SCOUT = re.compile(r"\b(locali[sz]er|loc|\w*scout|survey|topogram|surview)\b")
_UNCORRECTED = re.compile(r"\b(nac|non? ?ac|uncorrected)\b")
_BIDS_IDS = re.compile(r"(?<![^_])(sub|ses)-[^\W_]+")  # as in sub-01_ses-post_T1w, a file's name
_CT_FILE = re.compile(r"\b(ct|ctres)\b")
_PET_FILE = re.compile(r"\b(pet|suv)\b|\bpt$")
_MRI_FILE = re.compile(r"\bmri?\b")


def _to_words(text: str) -> str:
    """Return a text in lower case, with single spaces in place of its separators."""
    return " ".join(re.findall(r"(?:[^\W_]|[+*])+", text.casefold()))


def _find_sequence(words: str, *, has_contrast_agent: bool) -> str:
    """Return the MRI sequence that the words name, or "" if they name none for sure."""
    if _ADC.search(words) and "exponential" not in words:
        return "ADC"
    if _NO_SEQUENCE.search(words) or _SCOUT.search(words):
        return ""
    if _DWI.search(words):
        return "DWI"
    is_t1 = bool(_T1.search(words))
    if _FLAIR.search(words) and not re.search(r"\bt1w? ?flair", words):  # a T1 FLAIR is a T1
        return "FLAIR"
    if _T2.search(words):
        return "" if is_t1 else "T2"
    if not is_t1:
        return ""
    words = _NOT_OF_CONTRAST.sub("", words)
    has_contrast = has_contrast_agent or _CONTRAST.search(words)
    return "T1c" if has_contrast and not _NO_CONTRAST.search(words) else "T1"


class Description(NamedTuple):
    """What is known of a series or a file."""

    text: str
    modality: str  # "" if it is unknown
    sequence: str  # "" if it is unknown, or the scan is no MRI

    @classmethod
    def of_series(cls, text: str, modality: str, *, has_contrast_agent: bool) -> "Description":
        sequence = _find_sequence(_to_words(text), has_contrast_agent=has_contrast_agent)
        return cls(text, modality, sequence if modality in (MRI, *_UNKNOWN_MODALITIES) else "")

    @classmethod
    def of_file(cls, stem: str) -> "Description":
        words = _to_words(_BIDS_IDS.sub("", stem))
        if sequence := _find_sequence(words, has_contrast_agent=False):
            return cls(stem, MRI, sequence)
        patterns = {CT: _CT_FILE, PET: _PET_FILE, MRI: _MRI_FILE}
        modalities = [name for name, pattern in patterns.items() if pattern.search(words)]
        if len(modalities) > 1:  # as in PET-CT_01_pet, where the last word decides
            last_word = words.split()[-1]
            modalities = [name for name in modalities if patterns[name].search(last_word)]
        return cls(stem, modalities[0] if modalities else "", "")

    @property
    def kind(self) -> str:
        return self.sequence or self.modality

    @property
    def is_scout(self) -> bool:
        """Whether the text is that of a quick overview, by which the real series are planned."""
        return bool(_SCOUT.search(_to_words(self.text)))

    @property
    def says_uncorrected(self) -> bool:
        """Whether the text is that of a PET without attenuation correction."""
        return bool(_UNCORRECTED.search(_to_words(self.text)))

    def has_words(self, pattern: str) -> bool:
        """Return whether the text has these whole words, in which * stands for anything."""
        parts = (re.escape(part.strip()) for part in _to_words(pattern).split("*"))
        return bool(re.search(rf"(?<!\w){'.*'.join(parts)}(?!\w)", _to_words(self.text)))


class Channel(NamedTuple):
    """An entry of --modality, NAME or NAME=WORDS|WORDS, or a channel of a network."""

    name: str
    patterns: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        return _KIND_BY_NAME.get(fold_name(self.name), "")

    @property
    def modality(self) -> str:
        """The modality that the name implies, or ""."""
        if is_ct(self.name):
            return CT
        return MRI if self.kind and self.kind not in _MODALITIES else self.kind

    @property
    def is_sequence(self) -> bool:
        """Whether it is an MRI sequence that is known here, and has no words."""
        return self.modality == MRI and self.kind != MRI and not self.patterns

    @property
    def words(self) -> tuple[str, ...]:
        """The texts that a description is searched for."""
        return self.patterns or (self.name.removesuffix(_CT_SUFFIX),)

    def allows_modality(self, description: Description) -> bool:
        """Return whether the modalities agree, or one of them is unknown."""
        return not self.modality or description.modality in (self.modality, *_UNKNOWN_MODALITIES)

    def is_called(self, description: Description) -> bool:
        """Return whether a description is just one of the channel's `words`."""
        return fold_name(description.text) in map(fold_name, self.words)

    def matches(self, description: Description) -> bool:
        """Return whether a description fits: by the patterns if any, else by the kind or name."""
        if not self.allows_modality(description):
            return False
        if not self.patterns:
            if self.kind:
                return self.kind in (description.modality, description.sequence)
            if fold_name(self.name) == fold_name(description.modality):
                return True
        return self.is_called(description) or any(map(description.has_words, self.words))

    def may_be(self, description: Description) -> bool:
        """Return whether this is a sequence, and the description that of an MRI that names none."""
        return self.is_sequence and description.kind == MRI

    def contradicts(self, description: Description) -> bool:
        """Return whether a description states another modality, or a sequence of another name."""
        if not self.allows_modality(description):
            return True
        if not (self.is_sequence and description.sequence):
            return False
        family = _FAMILY_BY_SEQUENCE.get(description.sequence)
        return self.kind not in (description.sequence, family)

    def list_shared_words(self, scans: Sequence[tuple[str, Description]]) -> list[str]:
        """Return the patterns that fit scans of several patients, and so name none of them.

        `scans` has the patient and the description of each scan that was chosen for this channel.
        """
        shared = []
        for pattern in self.patterns:
            patients = {patient for patient, description in scans if description.has_words(pattern)}
            if len(patients) > 1:
                shared.append(pattern)
        return shared

    def name_for(self, descriptions: Sequence[Description]) -> str:
        """Return the channel's name, which says so if the scans of these descriptions are CT."""
        are_ct = all(description.modality == CT for description in descriptions)
        return self.name + _CT_SUFFIX if are_ct and not is_ct(self.name) else self.name


def is_ct(name: str) -> bool:
    """Return whether a channel of that name is in Hounsfield units."""
    return name.strip().upper() == CT or name.endswith(_CT_SUFFIX)


def fold_channel_name(name: str) -> str:
    """Return a channel's name for comparing: without letter case, separators and synonyms."""
    folded = fold_name(name.removesuffix(_CT_SUFFIX))
    return fold_name(_KIND_BY_NAME.get(folded, folded))


def parse_channels(entries: Sequence[str]) -> list[Channel]:
    """Return the channels of entries such as FLAIR or T1c=mprage post|t1 gd."""
    channels = []
    for entry in entries:
        name, has_patterns, text = entry.partition("=")
        patterns = tuple(text.split("|")) if has_patterns else ()
        if not all(map(_to_words, (name, *patterns))):
            raise UsageError(f"a channel is NAME or NAME=WORDS, as in T1c=mprage, not '{entry}'.")
        channels.append(Channel(name.strip(), patterns))
    return channels


def restore_channels(preprocessing: Mapping[str, Any]) -> list[Channel]:
    """Return a network's channels, given the `preprocessing` of its manifest."""
    words_by_name = preprocessing.get("channel_words") or {}
    names = preprocessing["modalities"]
    return [Channel(name, tuple(words_by_name.get(name, ()))) for name in names]


def prefer(candidates: list[Candidate], test: Callable[[Candidate], object]) -> list[Candidate]:
    """Return the candidates that pass the test or, if none does, all."""
    return [candidate for candidate in candidates if test(candidate)] or candidates


def drop_taken(candidates_by_channel: Sequence[list[Candidate]]) -> list[list[Candidate]]:
    """Return each channel's candidates without those that are the only one of another channel."""
    remaining = list(candidates_by_channel)
    for index in range(len(remaining)):
        others = remaining[:index] + remaining[index + 1 :]
        taken = [candidates[0] for candidates in others if len(candidates) == 1]
        remaining[index] = [one for one in remaining[index] if one not in taken]
    return remaining


def describe_mismatch(
    channel: Channel, matches: Sequence[str], everything: Sequence[str], noun: str
) -> str:
    """Say that no or several series or files, by the `noun`, fit a channel, and how to choose."""
    if matches:
        problem = f"{len(matches)} {noun} could be {channel.name}: {', '.join(matches)}"
    else:
        problem = f"none of the {noun} is {channel.name}: there are {', '.join(everything)}"
    name = channel.name.removesuffix(_CT_SUFFIX)
    return f"{problem}. Choose by words of the name, as with {name}=WORDS in --modality"
