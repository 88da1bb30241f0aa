"""Turning the DICOM series that have structures into cases with the wanted channels.

A *drawing* is a series with structures, as a case of that one series.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from common.errors import UsageError
from tensorflow_vnet.dataloading.task import Case
from tensorflow_vnet.imaging.files import studies
from tensorflow_vnet.imaging.files.dicom_tree import Series
from tensorflow_vnet.imaging.files.studies import Study
from tensorflow_vnet.imaging.files.volumes import BadFileError
from tensorflow_vnet.imaging.sequences import Channel

Drawings = Mapping[Path, Case]  # by their series' places
_MAX_LISTED_DESCRIPTIONS = 5


@dataclass
class Assembly:
    """The cases that a tree's studies give, and the errors of the studies that give none."""

    cases: list[Case] = field(default_factory=list)
    scans: list[list[Series]] = field(default_factory=list)  # each with its series by channel
    used: set[Path] = field(default_factory=set)  # the places of the series that cases read
    errors: list[BadFileError] = field(default_factory=list)

    def add(self, name: str, scan: list[Series], drawn: list[Series], drawings: Drawings) -> None:
        """Add the case of a scan, with the structures of the series `drawn`."""
        first, *later = scan
        origins = {mask: series for series in drawn for mask in drawings[series.place].masks}
        mask, *more_masks = origins
        case = drawings[drawn[0].place]._replace(
            name=name,
            image=first.source.path,
            mask=mask,
            slices=first.files,
            more_masks=tuple(more_masks),
            later_series=tuple(series.files for series in later),
            drawn_on=tuple((path, one.files) for path, one in origins.items() if one is not first),
        )
        self.cases.append(case)
        self.scans.append(scan)
        self.used.update(series.place for series in (*scan, *drawn))


def _list_drawn(study: Sequence[Series], drawings: Drawings) -> list[Series]:
    return [series for series in study if series.place in drawings]


def _find_drawn_beside(first: Series, study: Study, drawings: Drawings) -> Series:
    """Return the series whose structures serve a scan of which no channel has any."""
    drawn = _list_drawn(study, drawings)
    aligned = [series for series in drawn if studies.share_frame(series, first)]
    if len(aligned) == 1:
        return aligned[0]
    places = " and ".join(str(series.place) for series in aligned or drawn)
    problem = "so it is unclear which to use" if aligned else "in another frame of reference"
    cause = f"its study's structures are drawn on {places}, {problem}. Name one in --modality"
    raise BadFileError(first.place, cause)


def _list_single_scans(study: Study, channel: Channel, drawings: Drawings) -> list[Series]:
    """Return the scans of one channel in a study with structures.

    These are its series that have structures, or else one beside those. A study has none if it is
    of another modality. It is refused if the drawn series and another may both be the channel.
    """
    drawn = _list_drawn(study, drawings)
    matches = studies.list_matches(channel, study, intended=drawings)
    if drawn_matches := _list_drawn(matches, drawings):
        return drawn_matches
    aligned = [match for match in matches if any(studies.share_frame(match, one) for one in drawn)]
    if aligned:
        rivals = [one for one in drawn if not channel.contradicts(one.description)]
        if channel.is_sequence and rivals:
            raise studies.refuse(channel, [*rivals, *aligned], study)
    elif unnamed_sequences := [series for series in drawn if channel.may_be(series.description)]:
        return unnamed_sequences
    elif not any(channel.allows_modality(series.description) for series in drawn):
        return []
    return studies.choose_series(study, [channel])


def _list_scans(
    study: Study, channels: Sequence[Channel], drawings: Drawings
) -> list[list[Series]]:
    """Return the scans of a study with structures, each with its series for each channel."""
    if len(channels) == 1:
        return [[series] for series in _list_single_scans(study, channels[0], drawings)]
    return [studies.choose_series(study, channels, drawn_on=drawings)]


def choose_channels(
    all_series: Sequence[Series],
    drawings: Drawings,
    given: Sequence[Channel],
    network_channels: Sequence[Channel],
) -> list[Channel]:
    """Return the channels to choose series by, or none if each drawing is a scan as it is.

    They are the `given` ones or else, if the studies have them, a network's. A single name that no
    series has only names the channel. A network's words are dropped if they fit no study.
    """
    if len(given) > 1 or any(channel.patterns for channel in given):
        return list(given)
    drawn_studies = [
        one for one in studies.group_by_study(all_series) if _list_drawn(one, drawings)
    ]

    def fit_any_study(channels: Sequence[Channel]) -> bool:
        return any(studies.is_complete(study, channels) for study in drawn_studies)

    channels = list(given or network_channels)
    if not fit_any_study(channels):
        channels = [Channel(channel.name) for channel in channels]
    if not (channels and fit_any_study(channels)):
        return []
    if not given and len(channels) == 1:
        (channel,) = channels
        for study in drawn_studies:
            descriptions = [series.description for series in study]
            if not any(channel.matches(one) or channel.may_be(one) for one in descriptions):
                raise UsageError(
                    f"the network takes {channel.name}, which the study of {study[0].place} lacks "
                    "and others have. Say with --modality which series to use."
                )
    return channels


def assemble(
    all_series: Sequence[Series],
    names: Mapping[Path, str],
    drawings: Drawings,
    channels: Sequence[Channel],
) -> Assembly:
    """Return the cases of these channels. Each is named after its first series, by `names`."""
    assembly = Assembly()
    if not channels:
        for series in _list_drawn(all_series, drawings):
            assembly.add(names[series.place], [series], [series], drawings)
        return assembly
    for study in studies.group_by_study(all_series):
        if not _list_drawn(study, drawings):
            continue
        try:
            for scan in _list_scans(study, channels, drawings):
                first = scan[0]
                drawn = _list_drawn(scan, drawings) or [_find_drawn_beside(first, study, drawings)]
                assembly.add(names[first.place], scan, drawn, drawings)
        except BadFileError as error:
            assembly.errors.append(error)
    # The cases keep the order of their series, whichever way they were chosen.
    order = {name: index for index, name in enumerate(names.values())}
    assembly.cases.sort(key=lambda case: order[case.name])
    return assembly


def name_only_channel(assembly: Assembly, *, by_sequence: bool) -> str:
    """Return the sequence or else the modality that all scans share, and refuse mixed ones."""
    descriptions = [series.description for (series,) in assembly.scans]
    modalities = Counter(description.modality for description in descriptions)
    if len(modalities) > 1:
        counts = " and ".join(f"{count} {kind}" for kind, count in modalities.items())
        raise UsageError(f"structures are drawn on {counts} series. Choose one with --modality.")
    kinds = {description.kind for description in descriptions}
    return kinds.pop() if by_sequence and len(kinds) == 1 else descriptions[0].modality


def name_channels(assembly: Assembly, channels: Sequence[Channel]) -> list[str]:
    """Return each channel's name, which says so if all its series are CT."""
    return [
        channel.name_for([scan[index].description for scan in assembly.scans])
        for index, channel in enumerate(channels)
    ]


def list_shared_words(assembly: Assembly, channels: Sequence[Channel]) -> list[list[str]]:
    """Return each channel's words that an export may store, since they name no patient."""
    patients = [scan[0].patient for scan in assembly.scans]
    if len(set(patients)) == 1:  # an anonymiser has given all the same id
        patients = [scan[0].facts.study for scan in assembly.scans]
    words = []
    for index, channel in enumerate(channels):
        descriptions = [scan[index].description for scan in assembly.scans]
        words.append(channel.list_shared_words(list(zip(patients, descriptions, strict=True))))
    return words


def describe_channels(
    assembly: Assembly, names: Sequence[str], all_series: Sequence[Series]
) -> list[str]:
    """Return notes on the series that were chosen for each channel, so that the user can check."""
    has_choice = any(len(study) > 1 for study in studies.group_by_study(all_series))
    if not has_choice:
        return []
    notes = []
    for index, name in enumerate(names):
        texts = Counter(scan[index].description.text for scan in assembly.scans)
        usual = texts.most_common(_MAX_LISTED_DESCRIPTIONS)
        listed = ", ".join(f"'{text}' ({count})" for text, count in usual)
        others = ", and others" if len(texts) > len(usual) else ""
        notes.append(f"Channel {name}: series described as {listed}{others}")
    if len(names) == 1:
        notes.append("To use several series of each study, name them, as in --modality CT,PET")
    return notes
