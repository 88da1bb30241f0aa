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
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, grid, task, volumes
from tensorflow_vnet.dataloading.volumes import BadFileError, Volume
from tensorflow_vnet.deploy import weight_loader
from tensorflow_vnet.deploy.inference import Predictor

FOLDER, PICKLE, EARLIER = "predictions", "predictions.pkl", "earlier"


def find_scans(places: Sequence[Path], log: Log) -> list[Path]:
    files: list[Path] = []
    others: Counter[str] = Counter()
    for place in places:
        if not place.exists():
            raise UsageError(f"{place} does not exist. Give NIfTI files or folders of them.")
        if not place.is_dir():
            files.append(place)
            continue
        for name in walk(place, volumes.SUFFIXES, others):
            if volumes.is_predicted_mask(place / name):
                others["predicted masks"] += 1
            else:
                files.append(place / name)
    for note in describe_others(others, "NIfTI scans"):
        log.info(note)
    if not files:
        raise UsageError("predict found no scans. Give NIfTI files or folders of them.")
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
    names = task.relative_names(files)
    names = [
        name if name.lower().endswith(volumes.SUFFIXES) else f"{name}.nii.gz" for name in names
    ]
    owners: dict[str, Path] = {}
    for name, file in zip(names, files, strict=True):
        path = folder / name
        if path.exists() and (path.samefile(file) or not volumes.is_predicted_mask(path)):
            raise UsageError(f"a mask would replace {path}. Choose another --out.")
        if (first := owners.setdefault(name, file)).resolve() != file.resolve():
            raise UsageError(f"the masks of {first} and {file} would share a name. Rename one.")
    return names


def _scans(
    config: Config, files: Sequence[Path], modalities: list[str], log: Log
) -> Iterator[tuple[int, Volume]]:
    for index, file in enumerate(files):
        try:
            scan = cases.read_scan(file, modalities)
        except BadFileError as error:
            if not config.skip_bad_files:
                raise
            log.info(f"Skipped {error.path}: {error.cause}")
            continue
        grid.check_fit(config, {str(file): scan.shape})
        yield index, scan


def predict(config: Config, files: Sequence[Path], folder: Path, log: Log) -> None:
    """Write a mask for each scan and, under main.py, the reference's list of masks on the grid."""
    names, outputs = _mask_names(files, folder), _Outputs(folder)
    require_writable(folder / names[0])
    source = weight_loader.load(config, log.info)
    config = weight_loader.adopt(config, source)
    predictor = Predictor.load(config, source, log.info)
    scans = _scans(config, files, source.modalities, log)
    values = np.array(list(source.labels), np.min_scalar_type(max(source.labels)))
    on_grid: list[NDArray[Any] | None] = [None] * len(files)
    written = 0
    with log.progress("predicting", len(files)):
        while batch := list(itertools.islice(scans, config.batch_size)):
            inputs = [
                grid.scan_to_grid(config, scan.voxels, source.modalities) for _, scan in batch
            ]
            for (index, scan), chances in zip(batch, predictor(np.stack(inputs))[1], strict=True):
                mask, name = values[grid.mask_from_grid(config, chances, scan.shape)], names[index]
                outputs.write(name, volumes.encode_mask(mask, scan, name.lower().endswith(".gz")))
                on_grid[index] = values[chances.argmax(-1)] if config.exec_mode else None
            written += len(batch)
            log.advance(len(batch))
            watchdog.heartbeat()
    if not written:
        raise UsageError(f"none of the {len(files)} scans could be read.")
    if config.exec_mode:
        outputs.write(PICKLE, pickle.dumps(on_grid))
    log.info(f"Wrote {written} masks to {summaries.shown(folder)}")
    if outputs.moved:
        log.info(f"Moved {outputs.moved} earlier files to {summaries.shown(outputs.earlier)}")
