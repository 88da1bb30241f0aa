"""export --int8: calibrating an export's ONNX file, and scoring the result."""

import dataclasses
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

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
NOTABLE_LOSS = 0.01

# From a config, a process group, the weights' file, their manifest and their number of outputs.
Load = Callable[[Any, Any, Path, Any, int], tuple[Any, ImageData]]


def load_splits(
    config: Any,
    weights: Path,
    manifest: Manifest | None,
    outputs: int,
    load: Load = sources.load_for_evaluation,
) -> tuple[Split, Split]:
    """Return the images to calibrate on and those to score, of --data or the weights' run."""
    group = SingleProcess()
    val = load(config, group, weights, manifest, outputs)[1].val
    of_training = dataclasses.replace(config, eval_split="train")
    try:
        train = load(of_training, SingleProcess(is_quiet=True), weights, manifest, outputs)[1].val
    except UsageError as error:
        raise UsageError(f"--int8 needs training images to calibrate on, and {error}") from error
    return train, val


def draw_calibration_images(inference: Inference, train: Split) -> Iterator[NDArray[np.float32]]:
    chosen = np.random.default_rng(0).permutation(len(train))[:CALIBRATION_IMAGES].tolist()
    return (inference.tensor(train.image(item)) for item in chosen)


def _write(source: Path, target: Path, inference: Inference, train: Split, bits: int) -> None:
    import onnx
    import onnxruntime
    from onnxruntime import quantization

    feeds = ({inference.input: image[None]} for image in draw_calibration_images(inference, train))
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    with scratch_folder() as scratch:
        options = onnxruntime.SessionOptions()  # its basic level folds BN into the convolutions
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath, options.log_severity_level = str(scratch / "a.onnx"), 3
        onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        model = onnx.load(scratch / "a.onnx")
    (opset,) = (entry for entry in model.opset_import if not entry.domain)
    if opset.version < 13:  # scales by channel came with it
        model = onnx.version_converter.convert_version(model, 13)
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it advises the preprocessing that has just been done
    try:
        quantization.quantize_static(
            model,
            target,
            reader,
            per_channel=True,
            reduce_range=bits == 7,
            activation_type=quantization.QuantType.QUInt8,
        )
    finally:
        logging.disable(level)


def score(path: Path, inference: Inference, val: Split) -> ClassificationMetrics:
    from common.deploy.classifier import Session

    session, meter = Session(path, inference), ClassificationMetrics(val.labels)
    for start in range(0, len(val), 256):
        watchdog.heartbeat()
        items = range(start, min(start + 256, len(val)))
        meter.add(items, np.array(session.logits(map(val.image, items))))
    return meter


def _calibrate(
    source: Path, target: Path, inference: Inference, train: Split, val: Split, top1: float
) -> tuple[Inference, int, dict[str, float]]:
    """Take 7-bit weights, which are fast on every x86 CPU, unless they fall below `top1`."""
    for bits in (7, 8):
        options = dict(FULL_RANGE_OPTIONS) if bits == 8 else {}
        own = dataclasses.replace(inference, file=target.name, session_options=options)
        _write(source, target, own, train, bits)
        after = score(target, own, val).scores()
        if top1 - after["top1"] <= NOTABLE_LOSS / 2:
            break
    return own, bits, after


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
    is_worse = round(float_top1 - int8_top1, 9) > NOTABLE_LOSS
    return name.replace(INT8_SUFFIX, ".onnx") if is_worse else name


def add_to_export(folder: Path, train: Split, val: Split, own_bits: int | None = None) -> None:
    """Write the INT8 file beside the float one, score both, and say what was lost.

    With `own_bits`, the app has written that file itself, with weights of as many bits.
    """
    export = checkpoints.open_export(folder)
    part = export.manifest.read_part(ClassifierPart)
    inference = part.inference
    if inference.file not in export.manifest.files:
        raise UsageError("this network is too large for an ONNX file, which --int8 needs.")
    source = folder / inference.file.replace(INT8_SUFFIX, ".onnx")
    target = source.with_name(source.stem + INT8_SUFFIX)
    before = (in_float := score(source, inference, val).scores())["top1"]
    with scratch_folder() as scratch:
        if own_bits:
            bits, scores = own_bits, score(target, inference, val).scores()
        else:
            new = scratch / target.name
            inference, bits, scores = _calibrate(source, new, inference, train, val, before)
            _require_accuracy(folder, before, scores["top1"], len(val))

        def write(staging: Path) -> None:
            for name in export.manifest.files:
                (staging / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(folder / name, staging / name)
            shutil.copytree(scratch, staging, copy_function=shutil.copyfile, dirs_exist_ok=True)

        result = {"weight_bits": bits, "metrics": scores, "float_metrics": in_float}
        result |= {"examples": len(val), "calibration_images": min(CALIBRATION_IMAGES, len(train))}
        after, is_calibrated = scores["top1"], part.confidence is not None
        default = source.name if is_calibrated else choose_default_file(target.name, before, after)
        inference = dataclasses.replace(inference, file=default)
        details = export.details | {
            "inference": export.details["inference"] | vars(inference),
            "int8": result,
        }
        exports.save(folder, write, details)
    show(
        f"Wrote {target}, with {bits}-bit weights: "
        f"{target.stat().st_size / 1e6:.1f} MB, "
        f"against {source.stat().st_size / 1e6:.1f} in float.\n"
        f"top1 {after:.4f} in INT8 and {before:.4f} in float, on {len(val)} images: it "
        f"{'lost' if before >= after else 'gained'} {abs(before - after):.4f}."
    )
    if inference.file != target.name:
        cause = "INT8 cannot tell unknown pictures" if is_calibrated else "That is too much"
        show(f"{cause}, so predict stays in float. To run the INT8 file, give its path.")
