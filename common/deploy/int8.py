"""export --int8: calibrating an export's ONNX file, and scoring the result.

To calibrate is to measure each activation's range on some training images, and to quantise by it.
"""

import dataclasses
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common import checkpoints
from common.deploy import int8_loss
from common.deploy.classifier_part import ClassifierPart
from common.deploy.inference import FULL_RANGE_OPTIONS, INT8_SUFFIX, Inference
from common.deploy.int8_loss import NOTABLE_LOSS, Answers, MakeMeter
from common.deploy.predict import SingleProcess
from common.errors import RunError, UsageError, show
from common.images import sources
from common.images.results.scoring import ClassificationMetrics
from common.images.splits import ImageData, Split
from common.manifests import Manifest
from common.run import exports
from common.scratch import scratch_folder

CALIBRATION_IMAGES = 100
_FULL_BITS = 8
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
    """Return the images to calibrate on and those to score, of --data or the weights' run.

    `outputs` is the network's number of outputs. An app that finds its images in another way gives
    its `load`.
    """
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


def score(
    path: Path, inference: Inference, val: Split, make_meter: MakeMeter = ClassificationMetrics
) -> ClassificationMetrics:
    """Run an ONNX file on a split, and return the meter that holds its results."""
    return int8_loss.collect_answers(path, inference, val, make_meter).meter


class _Int8File(NamedTuple):
    inference: Inference
    weight_bits: int


def _write_candidates(
    source: Path, target: Path, inference: Inference, train: Split, float_scopes: Collection[str]
) -> Iterator[_Int8File]:
    """Write `target` by each method that suits the float file `source`, the fastest first.

    Each method overwrites the file and then yields how to run it, so the caller can stop at one
    that is accurate enough. Nodes whose names contain one of the `float_scopes` are the heads,
    which stay in float.

    A network of mostly linear layers has one method. A convolutional one is tried with 7-bit
    weights, which are fast on every CPU, and then with 8-bit ones.
    """
    import onnx

    from common.deploy import int8_linear, int8_static

    model = onnx.load(source)
    inference = dataclasses.replace(inference, file=target.name, session_options={})
    if int8_linear.is_mostly_linear(model, float_scopes):
        images = draw_calibration_images(inference, train)
        onnx.save(int8_linear.quantise(model, images, float_scopes), target)
        yield _Int8File(inference, _FULL_BITS)
        return
    for bits, options in ((int8_static.FAST_BITS, {}), (_FULL_BITS, FULL_RANGE_OPTIONS)):
        images = draw_calibration_images(inference, train)
        int8_static.quantise(model, images, target, bits, keep_heads_in_float=bool(float_scopes))
        yield _Int8File(dataclasses.replace(inference, session_options=dict(options)), bits)


def _require_accuracy(folder: Path, in_float: Answers, in_int8: Answers) -> None:
    """Raise an error if the INT8 file has lost too much. `folder` holds the float export."""
    if faults := int8_loss.find_faults(in_float, in_int8):
        raise RunError(
            f"no method of INT8 keeps this network's accuracy. On {len(in_float.meter.labels)} "
            f"images, {'; '.join(faults)}. The INT8 file was not kept. Use the float export in "
            f"{folder}, or train another model: INT8 usually suits a ResNet or a ConvNeXt."
        )


def choose_default_file(name: str, float_top1: float, int8_top1: float) -> str:
    """Return the INT8 file's `name` if it keeps the accuracy, and else the float file's."""
    loss = round(float_top1 - int8_top1, 9)  # without the subtraction's rounding error
    is_worse = loss > NOTABLE_LOSS
    return name.replace(INT8_SUFFIX, ".onnx") if is_worse else name


def _describe_for_manifest(
    result: _Int8File, in_float: Answers, in_int8: Answers, train: Split
) -> dict[str, Any]:
    """Return the manifest's `int8` entry: how the file was made, and both files' scores.

    `in_float` and `in_int8` are the two files' answers on the validation images. If the export also
    outputs probabilities and flags unknown images, the entry says how far the probabilities have
    moved, and which share of the images each file calls unknown.
    """
    entry = {
        "weight_bits": result.weight_bits,
        "metrics": in_int8.meter.scores(),
        "float_metrics": in_float.meter.scores(),
        "examples": len(in_float.meter.labels),
        "calibration_images": min(CALIBRATION_IMAGES, len(train)),
    }
    if in_float.is_calibrated:
        entry["probability_shift"] = int8_loss.measure_probability_shift(in_float, in_int8)
        entry["unknown"] = float(in_int8.are_unknown.mean())
        entry["float_unknown"] = float(in_float.are_unknown.mean())
    return entry


def add_to_export(
    folder: Path,
    train: Split,
    val: Split,
    written_bits: int | None = None,
    *,
    float_scopes: Collection[str] = (),
    make_meter: MakeMeter = ClassificationMetrics,
) -> None:
    """Write the INT8 file beside the float one, score both, and say what was lost.

    With `written_bits`, the app has written that file itself, with weights of as many bits.
    A network with heads that must stay in float gives `float_scopes`, the parts of their nodes'
    names. An app that has more scores gives its `make_meter`.
    """
    export = checkpoints.open_export(folder)
    part = export.manifest.read_part(ClassifierPart)
    if part.inference.file not in export.manifest.files:
        raise UsageError("this network is too large for an ONNX file, which --int8 needs.")
    source = folder / part.inference.file.replace(INT8_SUFFIX, ".onnx")
    target = source.with_name(source.stem + INT8_SUFFIX)

    def collect_answers(path: Path, inference: Inference) -> Answers:
        return int8_loss.collect_answers(path, inference, val, make_meter)

    in_float = collect_answers(source, part.inference)
    with scratch_folder() as scratch:
        if written_bits:
            result = _Int8File(part.inference, written_bits)
            in_int8 = collect_answers(target, part.inference)
        else:
            new_file = scratch / target.name
            for result in _write_candidates(source, new_file, part.inference, train, float_scopes):
                in_int8 = collect_answers(new_file, result.inference)
                if int8_loss.is_next_to_nothing(in_float, in_int8):
                    break
            _require_accuracy(folder, in_float, in_int8)
        default_file = choose_default_file(target.name, in_float.top1, in_int8.top1)

        # The manifest's entries, which are saved again with the new default file and the scores.
        details = export.details
        inference = dataclasses.replace(result.inference, file=default_file)
        details["inference"] = details["inference"] | dataclasses.asdict(inference)
        details["int8"] = _describe_for_manifest(result, in_float, in_int8, train)
        _rewrite_export(export, folder, scratch, details)

    # To compare sizes, take the float file that holds the weights. If the export has a second file
    # for calibrated probabilities, which `confidence` names, it is that one.
    float_file = folder / part.confidence.file if part.confidence else source
    show(_describe_files(float_file, target, result.weight_bits))
    show(int8_loss.describe(in_float, in_int8))
    if default_file != target.name:
        show("That is too much, so predict stays in float. To run the INT8 file, give its path.")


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


def _describe_files(source: Path, target: Path, weight_bits: int) -> str:
    """Return the line that compares the sizes of the INT8 `target` and the float `source`."""
    return (
        f"Wrote {target}, with {weight_bits}-bit weights: "
        f"{target.stat().st_size / _BYTES_PER_MB:.1f} MB, "
        f"against {source.stat().st_size / _BYTES_PER_MB:.1f} in float."
    )
