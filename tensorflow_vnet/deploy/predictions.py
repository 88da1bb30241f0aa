"""Writing the masks of many scans into a folder, with a table and a page to review them by.

The *reference* is NVIDIA's V-Net for TensorFlow, whose scripts and flags this app also offers.
"""

import itertools
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from common import editable_files, watchdog
from common.errors import UsageError
from common.logging import Log
from common.run import summaries
from tensorflow_vnet.config import PROBABILITIES, Config
from tensorflow_vnet.deploy import review, segmenter
from tensorflow_vnet.deploy.segmentation import RTSTRUCT_ENDING, Segmentation
from tensorflow_vnet.deploy.segmented_series import SegmentedSeries
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.imaging import prefetching, time_series
from tensorflow_vnet.imaging.files import image_files, reading, search, volumes
from tensorflow_vnet.imaging.files.reading import Rules, Source
from tensorflow_vnet.imaging.files.volumes import BadFileError, Volume, skip_or_raise
from tensorflow_vnet.imaging.labels import Labels
from tensorflow_vnet.imaging.predictor import Predictor

FOLDER = "predictions"
PICKLE = "predictions.pkl"  # the reference's file, which main.py writes
EARLIER = "earlier"
_UNSAFE_IN_FILE_NAMES = re.compile(r'^\.|[\x00-\x1f%/\\:*?"<>|]')  # on any system


@dataclass
class _Outputs:
    """A folder where an earlier prediction is moved to earlier/N/, and an edited file stays."""

    folder: Path
    moved: int = 0  # files so far
    earlier: Path = field(init=False)

    def __post_init__(self) -> None:
        """Choose the first folder earlier/N/ that does not exist yet."""
        places = (self.folder / EARLIER / str(number) for number in itertools.count(1))
        self.earlier = next(place for place in places if not place.exists())

    def write(self, name: str, content: bytes) -> None:
        """Write a file of the folder, after moving away an unedited one with other content."""
        path = self.folder / name
        is_outdated = path.is_file() and path.read_bytes() != content
        if is_outdated and not editable_files.find_edited([path]):
            (self.earlier / name).parent.mkdir(parents=True, exist_ok=True)
            path.rename(self.earlier / name)
            self.moved += 1
        editable_files.write_or_divert(path, content)  # it may have been edited during this run


def _list_file_names(config: Config, labels: Labels, scans: dict[Path, Source]) -> list[list[str]]:
    """Return the files to write for each scan, its mask first."""
    # Only a DICOM series has `slices`.
    has_series = any(source.slices for source in scans.values())
    if (config.dicom_seg or config.dicom_rtstruct) and not has_series:
        flag = "--dicom-seg" if config.dicom_seg else "--dicom-rtstruct"
        raise UsageError(f"{flag} is for DICOM series, and none of the scans is one.")
    all_names = []
    for name, source in zip(reading.list_relative_names(list(scans)), scans.values(), strict=True):
        is_stack = image_files.is_image(source.path) and image_files.count_pages(source.path) > 1
        names = [volumes.name_mask(name, is_stack=is_stack)]
        # Regions are labels that may overlap, which a plain mask cannot show. nnU-Net's regions,
        # which have `members`, need no second file, since each is a set of that mask's values.
        if labels.are_regions and not labels.members:
            names.append(f"{volumes.strip_extension(name)}.seg.nrrd")
        if config.dicom_seg and source.slices:
            names.append(f"{name}.seg.dcm")
        if config.dicom_rtstruct and source.slices:
            names.append(f"{name}.{RTSTRUCT_ENDING}")
        all_names.append(names)
    return all_names


def _name_maps(config: Config, labels: Labels, mask_name: str) -> dict[int, str]:
    """Return the file of each label's probabilities, by the label's index, if they are asked for.

    A character of a label's name that does not suit a file's is escaped as in a URL.
    """
    if not config.probabilities:
        return {}
    stem = volumes.strip_extension(mask_name)
    suffix = mask_name.removeprefix(stem).replace(".png", ".tif")  # a PNG holds no floats
    names = {}
    for label, title in enumerate(labels.names[1:], start=1):
        safe_title = _UNSAFE_IN_FILE_NAMES.sub(lambda match: f"%{ord(match[0]):02X}", title)
        names[label] = f"{stem}{PROBABILITIES}/{safe_title}{suffix}"
    return names


def _check_places(folder: Path, all_names: list[list[str]], scans: Sequence[Path]) -> None:
    """Refuse files that would replace a scan, another scan's mask or a user's edits.

    `all_names` has, for each of the `scans`, the names of the files to write into `folder`.
    """
    owners: dict[str, Path] = {}
    for names, scan in zip(all_names, scans, strict=True):
        for name in names:
            path = folder / name
            if path.resolve() == scan.resolve():
                raise UsageError(f"a mask would replace {path}. Choose another --out.")
            first = owners.setdefault(name, scan)
            if first.resolve() != scan.resolve():
                raise UsageError(f"the masks of {first} and {scan} would share a name. Rename one.")
    editable_files.check(folder / name for name in (*owners, review.TABLE, review.PAGE))


def _choose_reading_rules(
    config: Config, weights: Weights, sources: Sequence[Source], log: Log
) -> dict[Source, Rules]:
    """Return the rules to read each scan by, and say if any has its channels reordered."""
    rules = {
        source: weights.choose_reading_rules(
            config, source.channel_names or config.channel_names, source.path
        )
        for source in sources
    }
    reordered = sum(rule.reorders_channels for rule in rules.values())
    if reordered:
        order = ", ".join(weights.modalities)
        log.info(f"The channels of {reordered} scans are put into the network's order: {order}")
    return rules


def _segment_each(
    predictor: Predictor,
    weights: Weights,
    sources: Sequence[Source],
    rules: Mapping[Source, Rules],
    log: Log,
) -> Iterator[tuple[int, Segmentation]]:
    """Yield the index and the result of each sound scan. The next scan is read meanwhile."""

    def read(source: Source) -> list[Volume] | BadFileError:
        try:
            return time_series.read_frames(
                predictor.config, source, weights.modalities, rules[source]
            )
        except BadFileError as error:
            return error

    scans = prefetching.map_ahead(read, sources)
    for index in range(len(sources)):
        with watchdog.suspend_timeout():
            scan = next(scans)
        try:
            if isinstance(scan, BadFileError):
                raise scan
            yield index, segmenter.segment_frames(predictor, weights, scan)
        except BadFileError as error:
            skip_or_raise(predictor.config, error, log.info)
        del scan  # before another one is read


def _write_files(
    config: Config, outputs: _Outputs, names: Sequence[str], result: Segmentation, log: Log
) -> review.Entry | None:
    """Write a scan's files, and return its part of the review, or None if it is skipped."""
    if isinstance(result, SegmentedSeries) and len(names) > 1:
        log.info(
            f"{names[0]} is a time series, which gets no .seg.nrrd. Where structures overlap, "
            "--probabilities shows each one whole."
        )
        names = names[:1]
    try:
        contents = list(map(result.encode, names))
    except BadFileError as error:
        skip_or_raise(config, error, log.info)
        return None
    for name, content in zip(names, contents, strict=True):
        outputs.write(name, content)
    for label, name in _name_maps(config, result.labels, names[0]).items():
        outputs.write(name, result.encode_map(label, name))
    return review.build_entry(volumes.strip_extension(names[0]), result)


def write(
    predictor: Predictor, weights: Weights, places: Sequence[Path], folder: Path, log: Log
) -> None:
    """Segment the scans at `places`, and write their masks and the review into `folder`.

    Under main.py, the masks at the network's input shape are pickled too, as in the reference.
    """
    config = predictor.config
    labels = predictor.labels
    channels = weights.list_wanted_channels(config.channel_entries)
    scans, notes, damaged = search.find_scans(places, channels)
    for note in notes:
        log.info(note)
    for error in damaged:
        skip_or_raise(config, error, log.info)
    all_names = _list_file_names(config, labels, scans)
    if all_names:
        with_maps = [
            [*names, *_name_maps(config, labels, names[0]).values()] for names in all_names
        ]
        _check_places(folder, with_maps, list(scans))
    rules = _choose_reading_rules(config, weights, list(scans.values()), log)

    outputs = _Outputs(folder)
    # For main.py's pickle: each mask at the network's input shape, or None for a skipped scan.
    on_grid: list[NDArray[Any] | None] = [None] * len(scans)
    writings: list[Future[review.Entry | None]] = []
    # A scan's files are written while the network has the next one.
    with log.progress("predicting", len(scans)), ThreadPoolExecutor(max_workers=1) as writer:
        for index, result in _segment_each(predictor, weights, list(scans.values()), rules, log):
            if writings:
                writings[-1].result()  # so that a failure ends the run, and scans do not pile up
            names = all_names[index]
            writings.append(writer.submit(_write_files, config, outputs, names, result, log))
            for text in result.warnings:
                log.info(f"Warning: {text}")
            if config.exec_mode:  # only main.py sets it
                on_grid[index] = labels.paint(result.prediction.on_grid or result.prediction.mask)
            del result  # before the next one is made
            log.advance(1)
            watchdog.heartbeat()

    entries = [entry for writing in writings if (entry := writing.result())]
    if not entries:
        raise UsageError(f"none of the {len(scans)} scans could be read.")
    for name, content in review.encode_files(entries).items():
        outputs.write(name, content)
    if config.exec_mode:
        outputs.write(PICKLE, pickle.dumps(on_grid))
    shown = summaries.shorten_path(folder)
    noun = "mask" if len(entries) == 1 else "masks"
    log.info(f"Wrote {len(entries)} {noun} and {review.TABLE} to {shown}")
    log.info(f"Look at the most doubtful first: {shown / review.PAGE}")
    if outputs.moved:
        log.info(
            f"Moved {outputs.moved} earlier files to {summaries.shorten_path(outputs.earlier)}"
        )
