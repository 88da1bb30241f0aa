"""Writing an export: the packed file, MindIR, and ONNX in float and in integers.

The *integer file* is the ONNX file whose activations have 8 bits, and it needs each one's range.
An export's *default file* is the ONNX file that reprise-predict runs.
"""

from pathlib import Path

import numpy as np

from common import checkpoints
from common.data import seen
from common.deploy import inference, int8
from common.deploy.classifier_part import ClassifierPart
from common.deploy.inference import INT8_SUFFIX, Inference
from common.errors import RunError
from common.images.sources import pick_data_details
from common.images.splits import Split
from common.run import exports
from mindspore_slb.config import Config
from mindspore_slb.deploy import graph_files, integer_file, packing, records, weight_loader
from mindspore_slb.deploy.records import ExportPart, Ranges
from mindspore_slb.deploy.saved_weights import SavedWeights, describe_weights
from mindspore_slb.packed import slb_file
from mindspore_slb.packed.structure import Arrays

SUFFIXES = {"SLB": slb_file.SUFFIX, **graph_files.SUFFIXES}  # by --file-format


def list_file_names(config: Config) -> list[str]:
    """Return the files that an export of this network may have, besides its manifest."""
    suffixes = list(SUFFIXES.values())
    if not config.is_float:
        suffixes.append(INT8_SUFFIX)
    return [config.model + suffix for suffix in suffixes]


def find_activation_ranges(
    config: Config, source: SavedWeights, train: Split | None
) -> Ranges | None:
    """Return the ranges for the integer file, or None if there can be no such file.

    A network that was trained with 8-bit activations has them in its weights. Others are calibrated
    on `train` or, without that, keep those of the export that they came from.
    """
    if config.is_float:
        return None
    if config.has_a8:
        return integer_file.read_trained_ranges(source.inference_weights)
    if train is None:
        return source.export_part.activation_ranges
    images = int8.draw_calibration_images(_get_inference(config), train)
    return integer_file.calibrate(source.inference_weights, images)


def export(
    config: Config,
    source: SavedWeights,
    classes: list[str],
    folder: Path,
    ranges: Ranges | None = None,
    val: Split | None = None,
) -> float | None:
    """Write the export into `folder`, and return the integer file's top-1 if that was scored.

    The integer file is written if there are `ranges`, and scored if there is `val` too. It becomes
    the default file if it keeps the float file's accuracy.
    """
    exports.check_folder(folder, list_file_names(config))
    float_name = config.model + SUFFIXES["ONNX"]
    integer_name = config.model + INT8_SUFFIX
    default_name = _find_earlier_default(folder, source, ranges) or float_name
    manifest_entries = {
        **describe_weights(config, classes, source.inference_weights),
        # How the run's images were split and decoded.
        **pick_data_details(source.manifest),
        **records.to_entries(ExportPart(activation_ranges=ranges)),
        **inference.to_manifest(config.test_transform, file=default_name),
    }
    integer_top1 = None

    def write_files(staging: Path) -> None:
        nonlocal integer_top1
        packed_path = staging / (config.model + slb_file.SUFFIX)
        packing.write(packed_path, source.inference_weights, config.bits, manifest_entries)
        # The other files are made from the packed one, which is thereby checked.
        weights = weight_loader.load_packed(packed_path).inference_weights
        graph_files.write_graphs(config, weights, staging)
        if ranges:
            _write_integer_file(weights, config.bits, ranges, staging / integer_name)
        if ranges and val:
            float_top1 = _score_top1(config, staging / float_name, val)
            integer_top1 = _score_top1(config, staging / integer_name, val)
            best_name = int8.choose_default_file(integer_name, float_top1, integer_top1)
            # `exports.save` writes the manifest after the files, so it gets this change.
            manifest_entries.update(inference.to_manifest(config.test_transform, file=best_name))
        seen.carry(source.path, staging)  # copies the record of the images that were trained on

    # `write_files` fills a temporary folder, so that a failure leaves `folder` as it was.
    exports.save(folder, write_files, manifest_entries)
    return integer_top1


def _find_earlier_default(folder: Path, source: SavedWeights, ranges: Ranges | None) -> str | None:
    """Return the name of the default file of an earlier export with the same ranges, or None.

    The earlier export is the one in `folder`, or else the one that the weights came from. Keeping
    its choice between the float and the integer file spares scoring both again.
    """
    earlier = checkpoints.find_manifest(folder) or source.manifest
    if ranges and earlier and earlier.read_part(ExportPart).activation_ranges == ranges:
        return earlier.read_part(ClassifierPart).inference.file
    return None


def _write_integer_file(weights: Arrays, bits: int, ranges: Ranges, path: Path) -> None:
    """Write the integer file, and check only that its outputs for a blank image are finite.

    Rounded activations have no fixed tolerance, so training and --int8 score this file instead.
    """
    import onnxruntime

    path.write_bytes(integer_file.build(weights, bits, ranges))
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    blank_image = np.zeros((1, 3, 32, 32), np.float32)
    if not np.isfinite(session.run(None, {"images": blank_image})).all():
        raise RunError("the integer file's outputs are not finite, so the export was not kept.")


def _score_top1(config: Config, onnx_file: Path, val: Split) -> float:
    return int8.score(onnx_file, _get_inference(config), val).scores()["top1"]


def _get_inference(config: Config) -> Inference:
    """Return how to turn an image into the input of this network's ONNX files."""
    return Inference(**vars(config.test_transform))
