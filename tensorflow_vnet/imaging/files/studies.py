"""Choosing, among the DICOM series of each study, the one for each channel of a network."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tensorflow_vnet.imaging import sequences
from tensorflow_vnet.imaging.files.dicom_tree import Series
from tensorflow_vnet.imaging.files.reading import Source
from tensorflow_vnet.imaging.files.volumes import BadFileError
from tensorflow_vnet.imaging.sequences import Channel, prefer

Study = list[Series]


@dataclass
class Choice:
    scans: list[list[Series]] = field(default_factory=list)  # each with a series for each channel
    errors: list[BadFileError] = field(default_factory=list)  # of studies with no clear choice


def group_by_study(all_series: Iterable[Series]) -> list[Study]:
    """Return the series of each study. Those that name none are grouped by their coordinates."""
    studies = defaultdict(list)
    for series in all_series:
        key = series.facts.study or frozenset(series.frames_of_reference) or series.place
        studies[series.patient, key].append(series)
    return list(studies.values())


def share_frame(first: Series, second: Series) -> bool:
    """Return whether two series have one frame of reference, so that their coordinates agree."""
    return bool(first.frames_of_reference & second.frames_of_reference)


def list_matches(channel: Channel, study: Study, intended: Collection[Path] = ()) -> list[Series]:
    """Return the series of a study that fit a channel.

    A PET without attenuation correction does so only by words, or at one of the `intended` places.
    """
    matches = [series for series in study if channel.matches(series.description)]
    if channel.patterns or not channel.kind:
        return matches
    return [one for one in matches if one.place in intended or not one.is_uncorrected_pet]


def is_complete(study: Study, channels: Sequence[Channel]) -> bool:
    """Return whether a study has enough series, and some for each channel."""
    return len(study) >= len(channels) and all(list_matches(one, study) for one in channels)


def _prefer_diagnostic(channel: Channel, candidates: list[Series]) -> list[Series]:
    """Return the candidates that the words describe wholly, but no scout or uncorrected PET."""
    if channel.patterns:
        candidates = prefer(candidates, lambda series: channel.is_called(series.description))
    candidates = prefer(candidates, lambda series: not series.description.is_scout)
    return prefer(candidates, lambda series: not series.is_uncorrected_pet)


def _prefer_acquired(channel: Channel, candidates: list[Series]) -> list[Series]:
    """Return the candidates that have the channel's name, and are no reformats or projections.

    A derived series stays if it is a sequence that no acquired one is, as an ADC map is.
    """
    candidates = prefer(candidates, lambda series: channel.is_called(series.description))
    acquired = [series for series in candidates if not series.facts.is_derived]
    if not acquired:
        return candidates
    covered_sequences = {"", *(series.description.sequence for series in acquired)}
    return [
        series
        for series in candidates
        if not series.facts.is_derived or series.description.sequence not in covered_sequences
    ]


def refuse(channel: Channel, matches: Sequence[Series], study: Study) -> BadFileError:
    """Return the error for a study in which no series, or more than one, is the channel."""

    def list_titles(some: Sequence[Series]) -> list[str]:
        return [f"{one.modality} '{one.description.text}'" for one in some]

    cause = sequences.describe_mismatch(channel, list_titles(matches), list_titles(study), "series")
    return BadFileError((matches or study)[0].place, f"in its study, {cause}")


def choose_series(
    study: Study, channels: Sequence[Channel], drawn_on: Collection[Path] = ()
) -> list[Series]:
    """Return a study's series for each channel, and refuse a study with none or several for one.

    The series at the places `drawn_on`, which have structures, come before others.
    """
    matches = [list_matches(channel, study) for channel in channels]

    def shares_frame_with_all(series: Series) -> bool:
        return all(any(share_frame(series, other) for other in some) for some in matches)

    narrowed = []
    for channel, candidates in zip(channels, sequences.drop_taken(matches), strict=True):
        candidates = prefer(candidates, lambda series: series.place in drawn_on)
        candidates = prefer(candidates, shares_frame_with_all)
        candidates = _prefer_diagnostic(channel, candidates)
        narrowed.append(_prefer_acquired(channel, candidates))
    chosen = []
    for channel, candidates in zip(channels, sequences.drop_taken(narrowed), strict=True):
        if len(candidates) != 1:
            raise refuse(channel, candidates, study)
        chosen += candidates
    return chosen


def _list_single_candidates(
    study: Study, channel: Channel, named: Collection[Path], *, is_name_of_use: bool
) -> list[Series]:
    """Return the series of a study that may be a network's only channel.

    `is_name_of_use` says that the channel's name or words fit a series of some study.
    """
    if is_name_of_use:
        unnamed_sequences = [series for series in study if channel.may_be(series.description)]
        return list_matches(channel, study, intended=named) or unnamed_sequences
    candidates = [series for series in study if channel.allows_modality(series.description)]
    return [
        one for one in candidates if one.place in named or not channel.contradicts(one.description)
    ]


def _are_versions(all_series: Sequence[Series]) -> bool:
    """Return whether the series share their UID or their description."""
    uids = {series.uid for series in all_series}
    descriptions = {(series.facts.description, series.description.kind) for series in all_series}
    return len(uids) <= 1 or len(descriptions) == 1


def _choose_single_scans(
    study: Study, channel: Channel, candidates: list[Series], named: Collection[Path]
) -> list[Series]:
    """Return the candidates that a network of one channel is to segment, or refuse a choice.

    There are several if the user's words fit them, if the user has named each, or if they are
    versions of one series.
    """
    candidates = _prefer_diagnostic(channel, candidates)
    are_all_named = all(series.place in named for series in candidates)
    if channel.patterns or are_all_named or _are_versions(candidates):
        return candidates
    candidates = _prefer_acquired(channel, candidates)
    if not _are_versions(candidates):
        raise refuse(channel, candidates, study)
    return candidates


def _choose_for_one_channel(
    studies: Sequence[Study], channel: Channel, named: Collection[Path]
) -> Choice:
    """Return the scans for a network of one channel, whose name need not be any series'."""
    descriptions = [series.description for study in studies for series in study]
    is_name_of_use = bool(channel.patterns) or any(map(channel.matches, descriptions))
    has_modality = any(map(channel.allows_modality, descriptions))
    choice = Choice()
    passed_over = []
    for study in studies:
        candidates = _list_single_candidates(study, channel, named, is_name_of_use=is_name_of_use)
        if not (has_modality or channel.patterns):
            candidates = study  # MRI is also the name of a channel that nobody has named
        if not candidates:
            passed_over.append(study)
            continue
        try:
            chosen = _choose_single_scans(study, channel, candidates, named)
        except BadFileError as error:
            choice.errors.append(error)
            continue
        choice.scans += [[series] for series in chosen]
    # A patient with series of the right modality must not go without a mask unnoticed.
    served_patients = {series.patient for (series,) in choice.scans} - {""}
    for study in passed_over:
        is_candidate = any(channel.allows_modality(series.description) for series in study)
        if (is_candidate or not has_modality) and study[0].patient not in served_patients:
            choice.errors.append(refuse(channel, [], study))
    return choice


def choose_scans(
    all_series: Iterable[Series], channels: Sequence[Channel], named: Collection[Path]
) -> Choice:
    """Return the scans that a network with these channels is to segment.

    A study that lacks a channel is an error, unless its patient has another that is complete.
    `named` has the places of the series that the user has given one by one.
    """
    studies = group_by_study(all_series)
    if len(channels) == 1:
        return _choose_for_one_channel(studies, channels[0], named)
    served_patients = {study[0].patient for study in studies if is_complete(study, channels)} - {""}
    choice = Choice()
    for study in studies:
        if study[0].patient in served_patients and not is_complete(study, channels):
            continue
        try:
            choice.scans.append(choose_series(study, channels))
        except BadFileError as error:
            choice.errors.append(error)
    return choice


def create_source(scan: Sequence[Series], channels: Sequence[Channel]) -> Source:
    """Return the source of a scan, given its series for each channel."""
    first, *later = scan
    return first.source._replace(
        later_series=tuple(series.files for series in later),
        channel_names=tuple(channel.name for channel in channels),
    )
