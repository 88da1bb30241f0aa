"""Masks for new scans, each on its scan's own grid."""

import itertools
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import watchdog
from common.errors import UsageError
from common.files import describe_others, require_writable, walk, write_bytes
from common.logging import Log
from common.run import summaries
from tensorflow_vnet import resolve
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, dicom, grid, profiles, task, volumes
from tensorflow_vnet.dataloading.volumes import BadFileError, Volume
from tensorflow_vnet.deploy.inference import Predictor
from tensorflow_vnet.deploy.weight_loader import Weights

FOLDER, PICKLE, EARLIER = "predictions", "predictions.pkl", "earlier"
_GIVE = "Give NIfTI, NRRD or MHA files, DICOM series, or folders of them."


def _in_folder(folder: Path, others: Counter[str]) -> Iterator[Path]:
    """The scans below a folder: files, and folders that hold a DICOM series."""
    series: dict[Path, None] = {}
    for name in walk(folder, ("",), others):
        path = folder / name
        if not name.lower().endswith(volumes.SUFFIXES):
            if path.parent in series or dicom.is_dicom(path):
                series[path.parent] = None
            else:
                others[path.suffix.lower() or "no extension"] += 1
        elif volumes.is_predicted_mask(path):
            others["predicted masks"] += 1
        else:
            yield path
    yield from series


def find_scans(places: Sequence[Path], log: Log) -> list[Path]:
    files: list[Path] = []
    others: Counter[str] = Counter()
    for place in places:
        if not place.exists():
            raise UsageError(f"{place} does not exist. {_GIVE}")
        if place.is_dir():
            files += _in_folder(place, others)
        elif not dicom.is_dicom(place):
            files.append(place)
        elif place.parent not in files:  # a slice stands for its series
            files.append(place.parent)
    for note in describe_others(others, "scans"):
        log.info(note)
    if not files:
        raise UsageError(f"predict found no scans. {_GIVE}")
    return files


@dataclass
class _Outputs:
    """A folder where a file that would be replaced is moved to earlier/N/ instead."""

    folder: Path
    moved: int = 0
    earlier: Path = field(init=False)

    def __post_init__(self) -> None:
        places = (self.folder / EARLIER / str(number) for number in itertools.count(1))
        self.earlier = next(place for place in places if not place.exists())

    def write(self, name: str, content: bytes) -> None:
        path = self.folder / name
        if path.exists():
            if path.read_bytes() == content:
                return
            (self.earlier / name).parent.mkdir(parents=True, exist_ok=True)
            path.rename(self.earlier / name)
            self.moved += 1
        write_bytes(path, content)


def _mask_names(files: Sequence[Path], folder: Path) -> list[str]:
    names = list(map(volumes.mask_name, task.relative_names(files)))
    owners: dict[str, Path] = {}
    for name, file in zip(names, files, strict=True):
        path = folder / name
        if path.exists() and (path.samefile(file) or not volumes.is_predicted_mask(path)):
            raise UsageError(f"a mask would replace {path}. Choose another --out.")
        if (first := owners.setdefault(name, file)).resolve() != file.resolve():
            raise UsageError(f"the masks of {first} and {file} would share a name. Rename one.")
    return names


def _without_later_channels(files: Sequence[Path], channels: int) -> list[Path]:
    later = {path for file in files for path in task.channel_files(file, channels)[1:]}
    if later and _has_channels(min(later)):  # then they are scans of their own
        return list(files)
    return [file for file in files if file not in later]


def _has_channels(file: Path) -> bool:
    try:
        return bool(volumes.read(file, True).voxels.shape[3] > 1)
    except BadFileError:
        return False  # reading its scan reports it


def _scans(
    config: Config, files: Sequence[Path], source: Weights, log: Log
) -> Iterator[tuple[int, Volume]]:
    for index, file in enumerate(files):
        try:
            with watchdog.busy():
                scan = cases.read_scan(file, source.modalities, task.Rules.of(config))
            warnings = source.check_fit(config, file, profile := profiles.of_scan(scan))
        except BadFileError as error:
            cases.skip_or_raise(config, error, log.info)
            continue
        grid.check_fit(config, {str(file): scan.shape})
        if profile.mended:
            log.info(f"{file}: {profiles.OFFSET} had been added to its values, and is subtracted")
        for text in warnings:
            log.info(f"Warning: {text}")
        yield index, scan


def _masks(
    predictor: Predictor, scans: Iterator[tuple[int, Volume]], modalities: list[str]
) -> Iterator[tuple[int, Volume, NDArray[np.uint8], NDArray[Any]]]:
    """Each scan with its mask, and with the mask on the network's grid if there is one grid."""
    config = predictor.config
    if config.uses_patches:
        for index, scan in scans:
            mask = predictor.segment(scan, modalities)
            yield index, scan, mask, mask
    while batch := list(itertools.islice(scans, config.batch_size)):
        inputs = [grid.scan_to_grid(config, scan.voxels, modalities) for _, scan in batch]
        for (index, scan), chances in zip(batch, predictor(np.stack(inputs))[1], strict=True):
            yield index, scan, grid.mask_from_grid(config, chances, scan.shape), chances.argmax(-1)


def predict(request: Config, files: Sequence[Path], folder: Path, log: Log) -> None:
    """Write a mask for each scan and, under main.py, the reference's list of masks on the grid."""
    require_writable(folder / _mask_names(files, folder)[0])
    config, sources = resolve.for_inference(request, log.info)
    source = sources[0]
    predictor = Predictor.load_ensemble(config, sources, log.info)
    files = _without_later_channels(files, len(source.modalities))
    names, outputs = _mask_names(files, folder), _Outputs(folder)
    values = np.array(list(source.labels), np.min_scalar_type(max(source.labels)))
    on_grid: list[NDArray[Any] | None] = [None] * len(files)
    written = 0
    with log.progress("predicting", len(files)):
        scans = _scans(config, files, source, log)
        for index, scan, mask, small in _masks(predictor, scans, source.modalities):
            outputs.write(names[index], volumes.encode_mask_as(names[index], values[mask], scan))
            on_grid[index] = values[small] if config.exec_mode else None
            written += 1
            log.advance(1)
            watchdog.heartbeat()
    if not written:
        raise UsageError(f"none of the {len(files)} scans could be read.")
    if config.exec_mode:
        outputs.write(PICKLE, pickle.dumps(on_grid))
    log.info(f"Wrote {written} masks to {summaries.shown(folder)}")
    if outputs.moved:
        log.info(f"Moved {outputs.moved} earlier files to {summaries.shown(outputs.earlier)}")
