"""Any classifier app's export, in onnxruntime on the CPU.

An export is a folder of ONNX files with a *manifest*, which describes them. A *calibrated* export
also gives probabilities that match its accuracy, and says if an image is *unknown*: like no
training image.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from PIL import Image, ImageOps

from common import checkpoints, machine, upgrade
from common.data.threads import MAX_THREADS, map_ahead
from common.deploy import plugins
from common.deploy.classifier_part import ClassifierPart, is_classifier
from common.deploy.inference import HEAT_MAP, INT8_SUFFIX, PROBABILITIES, UNKNOWN, Inference
from common.errors import UsageError
from common.images.reading import decoding, pixels
from common.images.reading.contents import InMemory
from common.images.results import scoring
from common.images.results.heat_maps import NO_HEAT_MAPS, find_peak, merge_classes
from common.manifests import Manifest

ImageInput = str | bytes | os.PathLike[str] | Image.Image | NDArray[np.uint8]
ImageLoader = Callable[[], Image.Image]  # gives an upright RGB image, in any thread
_BATCH_SIZE = 8
_LOG_ERRORS_ONLY = 3  # onnxruntime warns of the unused constants that some converters leave
_RAW_INPUT = "pixels"  # of a file that resizes and normalises an image itself

Outputs = dict[str, NDArray[Any]]  # one image's, by name
Size = tuple[int, int]  # an image's width and height


class Prediction(NamedTuple):
    classes: list[str]  # the best five, the best first
    scores: list[float]  # their probabilities
    unknown: bool = False  # whether it is like no training image; only calibrated exports tell
    labels: list[str] | None = None  # all that apply, where an image may have several
    flagged: list[str] | None = None  # the classes that reach the threshold of their target recall
    # Only where heat maps are asked for:
    heat_map: NDArray[np.float32] | None = None  # the evidence in each patch, in rows
    peak: list[int] | None = None  # its strongest point as [x, y], in the upright image's pixels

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
    """Return the manifest of a classifier's export or packed file, and refuse any other."""
    reader = _find_reader(path)
    manifest: Manifest = (
        reader.read_manifest(path) if reader else checkpoints.open_export(path).manifest
    )
    # An old manifest is converted by its app's code. Without that code, it looks like no
    # classifier's.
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


def _make_session_options(
    path: Path, inference: Inference, threads: int, *, quick_start: bool
) -> onnxruntime.SessionOptions:
    """Return onnxruntime's options for the file at `path`.

    With `quick_start`, a float file is optimised less, so that it loads sooner and runs slower.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ERRORS_ONLY
    options.intra_op_num_threads = threads
    if quick_start and not path.name.endswith(INT8_SUFFIX):
        # Reordering the weights for faster kernels takes as long as it saves on five images.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    # Idle threads would spin, on the cores that decode the next images.
    entries = {"session.force_spinning_stop": "1", **inference.session_options}
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options


class Session:
    """Runs one ONNX file on upright RGB images.

    A packed file, which is a network in an app's own format such as .slb, is converted to ONNX.
    """

    def __init__(
        self,
        path: Path,
        inference: Inference,
        threads: int | None = None,
        *,
        quick_start: bool = False,
        weights_file: Path | None = None,
    ) -> None:
        """Open the file at `path`. `inference` says how to turn an image into its input.

        By default it takes a thread for each core. With `quick_start`, it loads sooner and runs
        slower. If the file's weights are stored in another file, `weights_file` is that one.
        """
        self._inference = inference
        self._threads = threads or machine.count_cores()
        options = _make_session_options(path, inference, self._threads, quick_start=quick_start)
        if weights_file and weights_file.is_symlink():  # onnxruntime would refuse to follow it
            content = weights_file.read_bytes()
            options.add_external_initializers_from_files_in_memory(
                [weights_file.name], [content], [len(content)]
            )
        reader = _find_reader(path)
        model = reader.to_onnx(path) if reader else path
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self.output_names = [output.name for output in self._session.get_outputs()]
        self._takes_raw_pixels = self._session.get_inputs()[0].name == _RAW_INPUT
        self._check_input_size(path)

    def _check_input_size(self, path: Path) -> None:
        """Refuse a file whose input has a fixed size that the test transform does not give."""
        model_input = self._session.get_inputs()[0]
        if self._inference.layout == "NCHW" and not self._takes_raw_pixels:
            # [images, channels, height, width]
            lengths = model_input.shape[2:]
        else:
            # [images, height, width, channels]
            lengths = model_input.shape[1:3]
        height, width = self._inference.shape
        pairs = zip(lengths, (height, width), strict=True)
        # An axis of free length has a name or None in place of a number.
        if any(isinstance(length, int) and length != side for length, side in pairs):
            raise UsageError(
                f"{path} takes {lengths[0]} x {lengths[1]} pixels, and its preprocessing gives "
                f"{height} x {width}. Export it again at that size."
            )

    def run(self, loaders: Iterable[ImageLoader]) -> Iterator[tuple[Outputs, Size]]:
        """Yield each image's outputs and its size. Threads load the next batch meanwhile."""
        # Raw images differ in size, so each is a batch of its own.
        batch_size = 1 if self._takes_raw_pixels else _BATCH_SIZE
        input_name = _RAW_INPUT if self._takes_raw_pixels else self._inference.input
        if self._threads == 1:
            prepared: Iterator[tuple[NDArray[Any], Size]] = map(self._prepare, loaders)
        else:
            threads = min(self._threads, MAX_THREADS)
            prepared = map_ahead(self._prepare, loaders, threads, ahead=batch_size)
        while batch := list(itertools.islice(prepared, batch_size)):
            inputs, sizes = zip(*batch, strict=True)
            arrays = self._session.run(None, {input_name: np.stack(inputs)})
            for position, size in enumerate(sizes):
                rows = (array[position] for array in arrays)
                yield dict(zip(self.output_names, rows, strict=True)), size

    def _prepare(self, load: ImageLoader) -> tuple[NDArray[Any], Size]:
        """Return an image as one row of the file's input, and its size."""
        image = load()
        row = np.asarray(image) if self._takes_raw_pixels else self._inference.tensor(image)
        return row, image.size

    def logits(self, loaders: Iterable[ImageLoader]) -> list[NDArray[Any]]:
        """Return the logits of each image, which are the file's first output."""
        return [outputs[self.output_names[0]] for outputs, _size in self.run(loaders)]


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
        path = Path(export)
        self.manifest = read_manifest(path)
        part = self.manifest.read_part(ClassifierPart)
        self.inference = part.inference
        self._thresholds = part.confidence.thresholds if part.confidence else None
        self._recall_thresholds = part.confidence.recall_thresholds if part.confidence else None
        self.file = path if _find_reader(path) else self._choose_file(path, int8=int8)
        self.classes: list[str] = list(self.manifest.classes)
        # How the training decoded its images: their transparency, and pixels of over 8 bits.
        self.reading = pixels.get_stored_reading(self.manifest)
        # `confidence` describes a second ONNX file, which gives calibrated probabilities.
        predicting_file = self.file
        weights_file = None
        if part.confidence and not self.file.name.endswith(INT8_SUFFIX):
            stored = checkpoints.open_export(path)
            calibrated_file = checkpoints.verify_file(stored, part.confidence.file)
            if part.confidence.holds_weights:  # the float file reads its weights from that one
                weights_file = calibrated_file
            else:  # then no other file has the probabilities
                predicting_file = calibrated_file
        # Each file is opened once. `logits` may need another file than `predict`.
        self._open_session = cache(
            lambda file: Session(
                file, self.inference, threads, quick_start=quick_start, weights_file=weights_file
            )
        )
        self._session = self._open_session(predicting_file)

    @property
    def is_calibrated(self) -> bool:
        """Whether `predict` gives calibrated probabilities, and tells unknown images."""
        return PROBABILITIES in self._session.output_names

    @property
    def has_heat_maps(self) -> bool:
        return HEAT_MAP in self._session.output_names

    def _choose_file(self, path: Path, *, int8: bool) -> Path:
        """Return the verified ONNX file: the INT8 one that `path` names, or else the default."""
        stored = checkpoints.open_export(path)
        name = path.name if path.name.endswith(INT8_SUFFIX) else self.inference.file
        if not int8:
            name = name.replace(INT8_SUFFIX, ".onnx")
        if name not in self.manifest.files:
            raise UsageError(f"{stored.folder} has no {name}. Export its run again.")
        return checkpoints.verify_file(stored, name)

    def logits(self, pictures: ImageInput | Iterable[ImageInput]) -> NDArray[np.float32]:
        """Return the logits as [images, classes].

        An image is a path, a file's bytes, a Pillow image or an array of RGB pixels.
        """
        rows = self._open_session(self.file).logits(self._make_loaders(pictures))
        return np.array(rows, np.float32).reshape(-1, len(self.classes))

    def predict(
        self, pictures: ImageInput | Iterable[ImageInput], *, heat_maps: bool = False
    ) -> list[Prediction]:
        """Return a prediction for each image. With `heat_maps`, it has a map and its peak."""
        return self.load_and_predict(self._make_loaders(pictures), heat_maps=heat_maps)

    def load_and_predict(
        self, loaders: Iterable[ImageLoader], *, heat_maps: bool = False
    ) -> list[Prediction]:
        """Do as `predict`, for a caller that reads the images in its own way."""
        if heat_maps and not self.has_heat_maps:
            raise UsageError(NO_HEAT_MAPS)
        predictions = []
        for outputs, size in self._session.run(loaders):
            prediction = self._to_prediction(outputs)
            if heat_maps:
                logits = outputs[self._session.output_names[0]]
                heat_map = merge_classes(outputs[HEAT_MAP], logits)
                peak = find_peak(heat_map, self.inference, size)
                prediction = prediction._replace(heat_map=heat_map, peak=peak)
            predictions.append(prediction)
        return predictions

    def _to_prediction(self, outputs: Outputs) -> Prediction:
        """Turn one image's outputs into its prediction, by the rules of predictions.jsonl."""
        # These functions take a batch with its files' names, so they get a batch of one, unnamed.
        if self.is_calibrated:
            probabilities = outputs[PROBABILITIES][None]
            unknown = outputs[UNKNOWN][None]
            (record,) = scoring.list_calibrated_predictions(
                [""],
                probabilities,
                unknown,
                self.classes,
                self._thresholds,
                self._recall_thresholds,
            )
        else:
            logits = outputs[self._session.output_names[0]][None]
            (record,) = scoring.list_predictions([""], logits, self.classes)
        del record["file"]  # it was made for predictions.jsonl, with an empty name
        return Prediction(**record)

    def _make_loaders(self, images: ImageInput | Iterable[ImageInput]) -> Iterator[ImageLoader]:
        """Return a loader for one image, or for each of several."""
        is_one_array = isinstance(images, np.ndarray) and images.ndim < 4  # 4 would be a batch
        is_one = is_one_array or isinstance(images, str | bytes | os.PathLike | Image.Image)
        inputs: Any = [images] if is_one else images
        return map(self._make_loader, inputs)

    def _make_loader(self, image: ImageInput) -> ImageLoader:
        """Return a function that reads the image as the training's images were read."""
        if isinstance(image, bytes):
            return partial(decoding.decode, InMemory(image, "an image's bytes"), self.reading)
        if isinstance(image, np.ndarray | Image.Image):
            # Copied now, since a caller's generator may overwrite or close it for the next image.
            copy = self._copy_as_rgb(image)
            return lambda: copy
        return partial(decoding.decode, Path(image), self.reading)

    def _copy_as_rgb(self, image: Image.Image | NDArray[np.uint8]) -> Image.Image:
        if isinstance(image, np.ndarray):
            if image.dtype != np.uint8:
                raise UsageError(f"pixels are uint8, not {image.dtype}. Scale them to 0 to 255.")
            image = Image.fromarray(image)
        image = ImageOps.exif_transpose(image)
        has_more_than_8_bits = image.mode == "F" or image.mode.startswith("I")
        if has_more_than_8_bits:
            try:
                image = pixels.scale_deep_values(np.asarray(image), self.reading)
            except ValueError as error:
                raise UsageError(f"cannot read an image: {error}.") from error
        return pixels.to_rgb(image, self.reading.alpha)
