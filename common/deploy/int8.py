"""export --int8: calibrating an export's ONNX file, and scoring the result.

To calibrate is to measure each activation's range on some training images, and to quantise by it.
"""

import dataclasses
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common import checkpoints, watchdog
from common.deploy.classifier_part import ClassifierPart
from common.deploy.inference import FULL_RANGE_OPTIONS, INT8_SUFFIX, Inference
from common.deploy.predict import SingleProcess
from common.errors import RunError, UsageError, show
from common.images import sources
from common.images.results.scoring import ClassificationMetrics, is_clearly_below
from common.images.splits import ImageData, Split
from common.manifests import Manifest
from common.run import exports
from common.scratch import scratch_folder

CALIBRATION_IMAGES = 100
NOTABLE_LOSS = 0.01  # of top-1; an INT8 file that loses more does not become the default
_FAST_BITS = 7  # such weights are fast on every x86 CPU
_FULL_BITS = 8
_PER_CHANNEL_OPSET = 13  # the first one that has a scale for each channel
_LOG_ERRORS_ONLY = 3
_IMAGES_PER_HEARTBEAT = 256
_BYTES_PER_MB = 1e6

# Loads the images to score. It takes a config, a process group, the weights' file, their manifest
# and their number of outputs, and returns a config and the data.
Load = Callable[[Any, Any, Path, Any, int], tuple[Any, ImageData]]


def load_splits(
    config: Any,
    weights: Path,
    manifest: Manifest | None,
    outputs: int,
    load: Load = sources.load_for_evaluation,
) -> tuple[Split, Split]:
    """Return the images to calibrate on and those to score, of --data or the weights' run."""
    _, to_score = load(config, SingleProcess(), weights, manifest, outputs)
    # Asked to score the training split, `load` returns that split as `val`.
    on_training_split = dataclasses.replace(config, eval_split="train")
    quiet_group = SingleProcess(is_quiet=True)
    try:
        _, to_calibrate = load(on_training_split, quiet_group, weights, manifest, outputs)
    except UsageError as error:
        raise UsageError(f"--int8 needs training images to calibrate on, and {error}") from error
    return to_calibrate.val, to_score.val


def draw_calibration_images(inference: Inference, train: Split) -> Iterator[NDArray[np.float32]]:
    """Yield the network's input for a random sample of the images, which is always the same."""
    chosen = np.random.default_rng(0).permutation(len(train))[:CALIBRATION_IMAGES].tolist()
    return (inference.tensor(train.image(item)) for item in chosen)


def _load_for_quantising(source: Path) -> Any:
    """Return an ONNX model with batch normalisation folded into its convolutions."""
    import onnx
    import onnxruntime

    with scratch_folder() as scratch:
        folded_file = scratch / "folded.onnx"
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded_file)
        options.log_severity_level = _LOG_ERRORS_ONLY
        onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])  # writes that file
        model = onnx.load(folded_file)
    (standard_opset,) = (entry for entry in model.opset_import if not entry.domain)
    if standard_opset.version < _PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    return model


def _quantise(source: Path, target: Path, inference: Inference, train: Split, bits: int) -> None:
    """Write `target`, which is the float file `source` in integers, with weights of these bits."""
    from onnxruntime import quantization

    model = _load_for_quantising(source)
    feeds = ({inference.input: image[None]} for image in draw_calibration_images(inference, train))
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it advises the folding that has just been done
    try:
        quantization.quantize_static(
            model,
            target,
            reader,
            per_channel=True,
            reduce_range=bits == _FAST_BITS,
            activation_type=quantization.QuantType.QUInt8,
        )
    finally:
        logging.disable(level)


def score(path: Path, inference: Inference, val: Split) -> ClassificationMetrics:
    """Run an ONNX file on a split, and return the meter that holds its results."""
    from common.deploy.classifier import Session

    session = Session(path, inference)
    meter = ClassificationMetrics(val.labels)
    for start in range(0, len(val), _IMAGES_PER_HEARTBEAT):
        watchdog.heartbeat()
        items = range(start, min(start + _IMAGES_PER_HEARTBEAT, len(val)))
        meter.add(items, np.array(session.logits(map(val.image, items))))
    return meter


class _Int8File(NamedTuple):
    inference: Inference
    weight_bits: int
    scores: dict[str, float]


def _calibrate(
    source: Path, target: Path, inference: Inference, train: Split, val: Split, float_top1: float
) -> _Int8File:
    """Write the INT8 file `target`, with 7-bit weights or, if those cost accuracy, with 8."""
    for bits in (_FAST_BITS, _FULL_BITS):
        options = dict(FULL_RANGE_OPTIONS) if bits == _FULL_BITS else {}
        int8_inference = dataclasses.replace(inference, file=target.name, session_options=options)
        _quantise(source, target, int8_inference, train, bits)
        scores = score(target, int8_inference, val).scores()
        if float_top1 - scores["top1"] <= NOTABLE_LOSS / 2:
            break
    return _Int8File(int8_inference, bits, scores)


def _require_accuracy(folder: Path, float_top1: float, int8_top1: float, examples: int) -> None:
    """Raise if INT8 has lost more top-1 than the validation images' noise explains."""
    if is_clearly_below(int8_top1, examples, float_top1):
        raise RunError(
            f"INT8 ruins this network: top1 is {int8_top1:.4f}, against {float_top1:.4f} in float, "
            f"on {examples} images. The INT8 file was not kept. Use the float export in {folder}, "
            "or train a ResNet, which usually keeps its accuracy."
        )


def choose_default_file(name: str, float_top1: float, int8_top1: float) -> str:
    """Return the INT8 file's `name` if it keeps the accuracy, and else the float file's."""
    loss = round(float_top1 - int8_top1, 9)  # without the subtraction's rounding error
    is_worse = loss > NOTABLE_LOSS
    return name.replace(INT8_SUFFIX, ".onnx") if is_worse else name


def add_to_export(folder: Path, train: Split, val: Split, written_bits: int | None = None) -> None:
    """Write the INT8 file beside the float one, score both, and say what was lost.

    With `written_bits`, the app has written that file itself, with weights of as many bits.
    """
    export = checkpoints.open_export(folder)
    part = export.manifest.read_part(ClassifierPart)
    if part.inference.file not in export.manifest.files:
        raise UsageError("this network is too large for an ONNX file, which --int8 needs.")
    source = folder / part.inference.file.replace(INT8_SUFFIX, ".onnx")
    target = source.with_name(source.stem + INT8_SUFFIX)
    float_scores = score(source, part.inference, val).scores()
    float_top1 = float_scores["top1"]

    with scratch_folder() as scratch:
        if written_bits:
            scores = score(target, part.inference, val).scores()
            result = _Int8File(part.inference, written_bits, scores)
        else:
            new_file = scratch / target.name
            result = _calibrate(source, new_file, part.inference, train, val, float_top1)
            _require_accuracy(folder, float_top1, result.scores["top1"], len(val))
        default_file = source.name
        if part.confidence is None:
            default_file = choose_default_file(target.name, float_top1, result.scores["top1"])

        details = export.details
        inference = dataclasses.replace(result.inference, file=default_file)
        details["inference"] = details["inference"] | dataclasses.asdict(inference)
        details["int8"] = {
            "weight_bits": result.weight_bits,
            "metrics": result.scores,
            "float_metrics": float_scores,
            "examples": len(val),
            "calibration_images": min(CALIBRATION_IMAGES, len(train)),
        }
        _rewrite_export(export, folder, scratch, details)

    show(_describe_result(source, target, result, float_top1, len(val)))
    if default_file != target.name:
        cause = "INT8 cannot tell unknown images" if part.confidence else "That is too much"
        show(f"{cause}, so predict stays in float. To run the INT8 file, give its path.")


def _rewrite_export(
    export: checkpoints.Checkpoint, folder: Path, new_files: Path, details: dict[str, Any]
) -> None:
    """Save an export again, with these `details` and with the files of the folder `new_files`."""

    def write(staging: Path) -> None:
        for name in export.manifest.files:
            (staging / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, staging / name)
        shutil.copytree(new_files, staging, copy_function=shutil.copyfile, dirs_exist_ok=True)

    exports.save(folder, write, details)


def _describe_result(
    source: Path, target: Path, result: _Int8File, float_top1: float, examples: int
) -> str:
    int8_top1 = result.scores["top1"]
    change = "lost" if float_top1 >= int8_top1 else "gained"
    return (
        f"Wrote {target}, with {result.weight_bits}-bit weights: "
        f"{target.stat().st_size / _BYTES_PER_MB:.1f} MB, "
        f"against {source.stat().st_size / _BYTES_PER_MB:.1f} in float.\n"
        f"top1 {int8_top1:.4f} in INT8 and {float_top1:.4f} in float, on {examples} images: it "
        f"{change} {abs(float_top1 - int8_top1):.4f}."
    )
