"""Any classifier app's export, in onnxruntime on the CPU."""

import itertools
import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from PIL import Image, ImageOps

from common import checkpoints, machine, upgrade
from common.deploy import plugins
from common.deploy.classifier_part import ClassifierPart, is_classifier
from common.deploy.inference import INT8_SUFFIX, Inference
from common.errors import UsageError
from common.images.reading import decoding, pixels
from common.images.reading.contents import InMemory
from common.images.results import scoring
from common.manifests import Manifest

Picture = str | bytes | os.PathLike[str] | Image.Image | NDArray[np.uint8]
_BATCH_SIZE = 8


class Prediction(NamedTuple):
    classes: list[str]  # the best five, the best first
    scores: list[float]  # their probabilities
    unknown: bool = False  # whether it is like no training picture; only calibrated exports tell
    labels: list[str] | None = None  # all that apply, where a picture may have several

    @property
    def label(self) -> str:
        return self.classes[0]


def _find_reader(path: Path) -> Any:
    """Return the module that reads an app's own format of file, or None for any other path."""
    suffix = path.suffix.lower().removeprefix(".")
    if suffix in ("", "onnx") or not path.is_file():
        return None
    return plugins.load("reprise.formats", suffix)


def read_manifest(path: Path) -> Manifest:
    reader = _find_reader(path)
    manifest: Manifest = (
        reader.read_manifest(path) if reader else checkpoints.open_export(path).manifest
    )
    if not is_classifier(manifest) and upgrade.lacks_rules_for(manifest.stored):
        raise UsageError(
            f"this export is of an earlier release of {manifest.app}, whose folder is not beside "
            "common/. Put it there, or export the run again with that app."
        )
    if not is_classifier(manifest):
        raise UsageError(
            f"this export is of {manifest.app}, which is no classifier. Use that app's predict."
        )
    return manifest


class Session:
    """One ONNX file, from upright RGB images to logits. A packed file is turned into one."""

    def __init__(
        self,
        path: Path,
        inference: Inference,
        threads: int | None = None,
        quick_start: bool = False,
    ) -> None:
        options, self._inference = onnxruntime.SessionOptions(), inference
        options.log_severity_level = 3  # it warns of paddle2onnx's unused constants
        options.intra_op_num_threads = threads or machine.count_cores()
        if quick_start and not path.name.endswith(INT8_SUFFIX):
            # Reordering the weights for faster kernels takes as long as it saves on five images.
            options.graph_optimization_level = (
                onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            )
        # Idle threads would spin, on the cores that decode the next images.
        entries = {"session.force_spinning_stop": "1", **inference.session_options}
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        reader = _find_reader(path)
        model = reader.to_onnx(path) if reader else path
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        first = self._session.get_inputs()[0]
        is_planar = inference.layout == "NCHW" and first.name != "pixels"
        sides = first.shape[2:] if is_planar else first.shape[1:3]
        if any(isinstance(side, int) and side != inference.size for side in sides):
            raise UsageError(
                f"{path} takes {sides[0]} x {sides[1]} pixels, and its preprocessing gives "
                f"{inference.size}. Export it again at that size."
            )

    def logits(self, upright: Iterable[Image.Image]) -> list[NDArray[Any]]:
        tensors, rows = map(self._inference.tensor, upright), list[NDArray[Any]]()
        while batch := list(itertools.islice(tensors, _BATCH_SIZE)):
            rows.extend(self._session.run(None, {self._inference.input: np.stack(batch)})[0])
        return rows

    def answers(self, upright: Image.Image) -> list[NDArray[Any]]:
        """Return the outputs of a calibrated file, which prepares a picture itself."""
        return list(self._session.run(None, {"pixels": np.asarray(upright)[None]}))


class Classifier:
    """Loads an export, the export of a run's folder, or a packed file.

    It uses an INT8 file that has kept the accuracy, or whose path is given, unless `int8` is false.
    `quick_start` loads sooner and runs slower. A damaged export, or a file that is no image, raises
    `common.errors.UsageError`.
    """

    def __init__(
        self,
        export: str | os.PathLike[str],
        int8: bool = True,
        threads: int | None = None,
        quick_start: bool = False,
    ) -> None:
        self.manifest = read_manifest(path := Path(export))
        part = self.manifest.read_part(ClassifierPart)
        self.inference = part.inference
        self._thresholds = part.confidence.thresholds if part.confidence else None
        self.file = path if _find_reader(path) else self._file_of_export(path, int8)
        self.classes: list[str] = list(self.manifest.classes)
        self.reading = pixels.stored_reading(self.manifest)
        self._open = cache(lambda file: Session(file, self.inference, threads, quick_start))
        self._calibrated = None
        if part.confidence and not self.file.name.endswith(INT8_SUFFIX):
            name = part.confidence.file
            self._calibrated = checkpoints.verify_file(checkpoints.open_export(path), name)
        self._open(self._calibrated or self.file)

    @property
    def is_calibrated(self) -> bool:
        return self._calibrated is not None

    def _file_of_export(self, path: Path, int8: bool) -> Path:
        stored = checkpoints.open_export(path)
        name = path.name if path.name.endswith(INT8_SUFFIX) else self.inference.file
        name = name if int8 else name.replace(INT8_SUFFIX, ".onnx")
        if name not in self.manifest.files:
            raise UsageError(f"{stored.folder} has no {name}. Export its run again.")
        return checkpoints.verify_file(stored, name)

    def logits(self, pictures: Picture | Iterable[Picture]) -> NDArray[np.float32]:
        """Return a row for each picture: a path, a file's bytes, a Pillow image or RGB pixels."""
        rows = self._open(self.file).logits(self._each(pictures))
        return np.array(rows, np.float32).reshape(-1, len(self.classes))

    def predict(self, pictures: Picture | Iterable[Picture]) -> list[Prediction]:
        """Return a prediction for each picture."""
        if self._calibrated:
            thresholds = self._thresholds
            outputs = map(self._open(self._calibrated).answers, self._each(pictures))
            records = [
                scoring.list_calibrated_predictions(
                    [""], shares, unknown, self.classes, thresholds
                )[0]
                for shares, unknown in outputs
            ]
        else:
            logits = self.logits(pictures)
            records = scoring.list_predictions([""] * len(logits), logits, self.classes)
        return [Prediction(**{k: v for k, v in own.items() if k != "file"}) for own in records]

    def _each(self, pictures: Picture | Iterable[Picture]) -> Iterator[Image.Image]:
        is_pixels = isinstance(pictures, np.ndarray) and pictures.ndim < 4
        is_one = is_pixels or isinstance(pictures, str | bytes | os.PathLike | Image.Image)
        several: Any = [pictures] if is_one else pictures
        return map(self._upright, several)

    def _upright(self, picture: Picture) -> Image.Image:
        if isinstance(picture, bytes):
            return decoding.decode(InMemory(picture, "a picture's bytes"), self.reading)
        if isinstance(picture, np.ndarray):
            if picture.dtype != np.uint8:
                raise UsageError(f"pixels are uint8, not {picture.dtype}. Scale them to 0 to 255.")
            picture = Image.fromarray(picture)
        if not isinstance(picture, Image.Image):
            return decoding.decode(Path(picture), self.reading)
        picture = ImageOps.exif_transpose(picture)
        if picture.mode == "F" or picture.mode.startswith("I"):
            try:
                picture = pixels.scale_deep_values(np.asarray(picture), self.reading)
            except ValueError as error:
                raise UsageError(f"cannot read a picture: {error}.") from error
        return pixels.to_rgb(picture, self.reading.alpha)
