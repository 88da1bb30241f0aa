"""Segmenting scans with an export's ONNX file. Nothing here needs TensorFlow.

Label 0 is the background, so the labels from 1 on are the foreground.

`whole_labels` are the labels of which a prediction keeps only the largest connected component.
"""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from common import checkpoints
from common.errors import UsageError
from tensorflow_vnet import APP
from tensorflow_vnet.config import Config
from tensorflow_vnet.deploy import onnx_engine, stored_settings, weight_loader
from tensorflow_vnet.deploy.onnx_engine import Engine
from tensorflow_vnet.deploy.segmentation import Segmentation
from tensorflow_vnet.deploy.segmented_series import SegmentedSeries
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.imaging.files import profiles, search, volumes
from tensorflow_vnet.imaging.files.reading import Source
from tensorflow_vnet.imaging.files.volumes import Volume
from tensorflow_vnet.imaging.predictor import Predictor
from tensorflow_vnet.imaging.sequences import Channel
from tensorflow_vnet.imaging.time_series import read_frames, split_frames

Place = str | os.PathLike[str]

_FULL_DOUBT = 1


def segment(predictor: Predictor, weights: Weights, scan: Volume) -> Segmentation:
    """Return a scan's segmentation, or refuse a scan that is too unlike the training scans.

    It comes with remarks for the user, and with each label's *doubt*: one minus its expected Dice.
    """
    profile = profiles.measure_scan(scan)  # its spacing and intensities
    # A large difference from the training scans raises here, and a small one gives a remark.
    remarks = weights.check_fit(predictor.config, scan.path, profile)
    # `mended` counts reading's repairs. Some scanners add the number OFFSET to a CT's values.
    if "offset" in scan.mended:
        remarks.append(f"{scan.path.name}: {profiles.OFFSET} had been added, and is subtracted.")
    if "colour" in scan.mended:
        remarks.append(f"{scan.path.name}: it is read as grey, as the network's images were.")
    prediction = predictor.segment(scan, weights.modalities)
    remarks += [f"{scan.path.name}: {text}." for text in prediction.remarks]
    usual_labels = weights.record.usual_labels  # those that nearly all training scans had
    if usual_labels is None:  # not recorded, so all but the background count
        usual_labels = list(range(1, len(predictor.labels)))
    voxel_counts = prediction.mask.count_voxels_by_label()
    # However sure the network is, it is suspect to miss a label that nearly all scans have.
    for label in usual_labels:
        if not voxel_counts[label]:
            prediction.doubt[label - 1] = _FULL_DOUBT  # the background has no entry
    return Segmentation(scan, predictor.labels, prediction, remarks)


def segment_frames(predictor: Predictor, weights: Weights, frames: list[Volume]) -> Segmentation:
    """Return the segmentation of a single frame, or of a time series frame by frame."""
    results = [segment(predictor, weights, frame) for frame in frames]
    return results[0] if len(results) == 1 else SegmentedSeries.from_frames(results)


def _open_export(place: Path) -> Weights:
    """Return the V-Net export at `place`, after checking its ONNX file."""
    stored = checkpoints.open_export(place)
    if stored.manifest.app != APP:
        raise UsageError(f"{stored.folder} is an export of {stored.manifest.app}, not of V-Net.")
    if onnx_engine.FILE not in stored.manifest.files:
        raise UsageError(f"{stored.folder} has no {onnx_engine.FILE}. Export it with --to onnx.")
    checkpoints.verify_file(stored, onnx_engine.FILE)
    return Weights(stored.folder, stored.manifest)


def build_predictor(
    config: Config, first: Weights, files: Sequence[Path], engine: Engine
) -> Predictor:
    """Return a predictor that averages the networks in ONNX `files`, with the labels of `first`."""
    networks = [onnx_engine.load(file, engine) for file in files]
    bfloat16_networks = []
    if engine.has_bfloat16 and config.uses_patches and config.bfloat16 is not False:
        bfloat16_networks = [onnx_engine.load(file, engine, bfloat16=True) for file in files]
    whole_labels = first.choose_whole_labels(config)
    return Predictor(config, first.labels, networks, whole_labels, bfloat16_networks)


def load(
    config: Config, exports: Sequence[Path], engine: Engine, warn: Callable[[str], None]
) -> tuple[Predictor, Weights]:
    """Return a predictor that averages the exports' ONNX networks, and the first export.

    `warn` is called with a message if a run of all folds is unfinished.
    """
    sources = [_open_export(place) for place in weight_loader.list_ensemble(exports, warn)]
    config = stored_settings.adopt_from_ensemble(config, sources)
    files = [source.folder / onnx_engine.FILE for source in sources]
    return build_predictor(config, sources[0], files, engine), sources[0]


def _locate_scan(scan: Place | Sequence[Place], channels: Sequence[Channel]) -> Source:
    """Return the source of a file, of the one scan in a folder, or of a path for each channel."""
    if not isinstance(scan, str | os.PathLike):
        if len(scan) != len(channels):
            raise UsageError(f"give a path for each of {len(channels)} channels, not {len(scan)}.")
        first, *later = map(Path, scan)
        names = tuple(channel.name for channel in channels)
        return Source(first, tuple(later), channel_names=names)
    if not Path(scan).is_dir():
        return Source(Path(scan))
    scans, _, errors = search.find_scans([Path(scan)], channels)
    if len(channels) == 1 and Path(scan).absolute() in scans:  # a series' own folder
        return Source(Path(scan))
    if errors:
        raise errors[0]
    if len(scans) > 1:
        raise UsageError(f"{scan} holds {len(scans)} scans. Give one, such as {next(iter(scans))}.")
    (source,) = scans.values()
    return source


class Segmenter:
    """Segments scans with an export, or with a finished run's.

    Several of them, or a run of all folds, form an ensemble. A scan that is far from those of the
    training raises `UsageError`, unless `allow_misfits` is set. So does one whose channels do not
    seem to be aligned, unless `assume_aligned` is set.

    The network runs on `threads`, by default one for each core. The `device` "auto" is a GPU if
    onnxruntime can use one. `bfloat16` allows that precision where it is quicker and does no harm.
    """

    def __init__(
        self,
        export: Place | Sequence[Place],
        *,
        allow_misfits: bool = False,
        threads: int | None = None,
        device: str = "auto",
        bfloat16: bool = True,
        assume_aligned: bool = False,
    ) -> None:
        places = [export] if isinstance(export, str | os.PathLike) else export
        if not places:
            raise UsageError("give at least one export.")
        config = Config(
            allow_misfits=allow_misfits, assume_aligned=assume_aligned, bfloat16=bfloat16
        )
        self._engine = onnx_engine.choose(device, threads)
        exports = list(map(Path, places))
        self._predictor, self._weights = load(config, exports, self._engine, warnings.warn)

    @property
    def engine(self) -> str:
        """The library and the device that run the network."""
        return str(self._engine)

    @property
    def labels(self) -> dict[str, int]:
        """Each label's value in a mask."""
        labels = self._predictor.labels
        return dict(zip(labels.names[1:], labels.values[1:], strict=True))

    @property
    def channels(self) -> list[str]:
        """The names of the channels that the network takes, in its order."""
        return self._weights.modalities

    def predict(
        self,
        scan: Place | Sequence[Place] | NDArray[Any],
        affine: ArrayLike | None = None,
        *,
        channels: Sequence[str] = (),
        probabilities: bool = False,
        time_series: bool = False,
    ) -> Segmentation:
        """Segment a file, a folder with one scan, a path for each channel, or an array.

        A folder holds a DICOM series or study, or a file for each channel. An array is (x, y, z) or
        (x, y, z, channel), and needs its `affine`: the 4 x 4 matrix from indices to RAS in mm, as
        in nibabel. For a network that trained on images, one without is (row, column[, colour]).
        `channels` names the scan's channels as --modality does, if they are not the network's.
        With `probabilities`, the result can give each label's map of them.
        A time series is segmented frame by frame, and `time_series` says that a scan is one.
        """
        config = replace(
            self._predictor.config, probabilities=probabilities, time_series=time_series
        )
        predictor = replace(self._predictor, config=config)
        modalities = self._weights.modalities
        entries = channels.split(",") if isinstance(channels, str) else channels
        wanted = self._weights.list_wanted_channels(entries)
        names = [channel.name for channel in wanted] if entries else []
        is_array = isinstance(scan, np.ndarray)
        has_affine = affine is not None
        is_image = is_array and not has_affine and self._predictor.config.flat
        if is_array != has_affine and not is_image:
            raise UsageError("give a path alone, or an array with its affine.")
        try:
            if isinstance(scan, np.ndarray):
                rules = self._weights.choose_reading_rules(config, names)
                if is_image:
                    volume = volumes.create_from_image_array(scan, len(modalities))
                else:
                    volume = volumes.create_from_array(scan, np.asarray(affine, np.float64))
                frames = split_frames(config, volume, modalities, rules)
            else:
                source = _locate_scan(scan, wanted)
                rules = self._weights.choose_reading_rules(
                    config, source.channel_names or names, source.path
                )
                frames = read_frames(config, source, modalities, rules)
            return segment_frames(predictor, self._weights, frames)
        except volumes.BadFileError as error:  # its remedy is a flag, which a program does not have
            cause = error.cause.replace("--assume-aligned", "assume_aligned=True")
            cause = cause.replace("--time-series", "time_series=True")
            cause = cause.replace("--modality", "`channels`")
            raise UsageError(f"{error.path}: {cause}.") from error
