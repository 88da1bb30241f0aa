"""Export to the packed file, MindIR, and float and integer ONNX, each read back and checked."""

import json
import multiprocessing
import shutil
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn
from numpy.typing import NDArray

from common import checkpoints
from common.data import seen
from common.deploy import int8
from common.deploy.inference import INT8_SUFFIX, Inference
from common.errors import RunError
from common.images.sources import pick_data_details
from common.images.splits import Split
from common.logging import silence_output
from common.run import exports
from common.scratch import scratch_folder
from mindspore_slb.config import FLOAT, QUANT_TYPES, Config
from mindspore_slb.deploy import integer_file, packing, weight_loader
from mindspore_slb.deploy.integer_file import Ranges
from mindspore_slb.deploy.weight_loader import Weights
from mindspore_slb.distributed import launch
from mindspore_slb.modeling import resnet
from mindspore_slb.packed import slb_file

SUFFIXES = {"SLB": slb_file.SUFFIX, "MINDIR": ".mindir", "ONNX": ".onnx"}
# Of the largest logit. With A8, another runtime's last bit can move a value by a whole step.
TOLERANCE, TOLERANCE_WITH_A8 = 1e-3, 5e-2


def file_names(config: Config) -> list[str]:
    suffixes = list(SUFFIXES.values())
    if config.quant_type != FLOAT:
        suffixes.append(INT8_SUFFIX)
    return [config.model + suffix for suffix in suffixes]


def describe(sizes: Mapping[str, int]) -> str:
    smaller = sizes["float_network"] / sizes["packed_file"]
    return f"{sizes['packed_file'] / 1000:,.0f} kB, {smaller:.1f} times smaller than in float32"


def _through_mindir(network: nn.Cell, probe: NDArray[Any], path: Path) -> NDArray[Any]:
    any_batch = Tensor(shape=(None, *probe.shape[1:]), dtype=ms.float32)
    ms.export(network, any_batch, file_name=str(path), file_format="MINDIR")
    return np.asarray(nn.GraphCell(ms.load(str(path)))(Tensor(probe)).asnumpy())


def _through_onnx(network: nn.Cell, probe: NDArray[Any], path: Path) -> NDArray[Any]:
    import onnxruntime

    names = {"input_names": ["images"], "output_names": ["logits"]}
    any_batch = {"images": {0: "batch"}, "logits": {0: "batch"}}
    ms.onnx.export(network, Tensor(probe[:1]), file_name=str(path), dynamic_axes=any_batch, **names)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return np.asarray(session.run(None, {"images": probe})[0])


def _write_graphs(config: Config, source: Weights, prefix: Path) -> None:
    shape = (config.height or config.eval_image_size, config.width or config.eval_image_size)
    probe = np.random.default_rng(0).standard_normal((2, 3, *shape), dtype=np.float32)
    expected = resnet.for_inference(config, source.weights)(Tensor(probe)).asnumpy()
    tolerance = TOLERANCE_WITH_A8 if QUANT_TYPES[config.quant_type].activations else TOLERANCE
    for kind, through in (("MINDIR", _through_mindir), ("ONNX", _through_onnx)):
        network = resnet.for_export(config, source.weights)  # an instance exports only once
        # MindSpore refuses paths with spaces, and makes its files readable by their owner alone.
        with scratch_folder() as scratch, silence_output():
            path = Path(scratch, prefix.name + SUFFIXES[kind])
            outputs = through(network, probe, path)
            shutil.copyfile(path, prefix.with_name(path.name))
        exports.check_outputs(f"the {kind} file", outputs, expected, tolerance)


def _write_graphs_on_cpu(config: Config, source: Weights, prefix: Path) -> None:
    """Export in a CPU child process, since a card's convolutions round by about TOLERANCE."""
    if ms.get_context("device_target") == "CPU":
        return _write_graphs(config, source, prefix)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), launch.as_child) as child:
        child.submit(ms.set_device, "CPU").result()
        child.submit(_write_graphs, config, source, prefix).result()


def activation_ranges(config: Config, source: Weights, train: Split | None) -> Ranges | None:
    """Return A8's ranges, or calibrate on `train`, or take those that were calibrated before."""
    if config.quant_type == FLOAT:
        return None
    if QUANT_TYPES[config.quant_type].activations:
        return integer_file.ranges_of_a8(source.weights)
    if train is None:
        return source.stored.get("activation_ranges")
    inference = Inference(**vars(config.test_transform))
    return integer_file.calibrate(source.weights, int8.draw_calibration_images(inference, train))


def _write_integer_file(source: Weights, ranges: Ranges, path: Path) -> None:
    """Rounded activations have no fixed tolerance, so training and --int8 score this file."""
    import onnxruntime

    path.write_bytes(integer_file.build(source.weights, source.stored["bits"], ranges))
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    if not np.isfinite(session.run(None, {"images": np.zeros((1, 3, 32, 32), np.float32)})).all():
        raise RunError("the integer file's outputs are not finite, so the export was not kept.")


def export(
    config: Config,
    source: Weights,
    classes: list[str],
    folder: Path,
    ranges: Ranges | None = None,
    val: Split | None = None,
) -> dict[str, float]:
    """With the activations' `ranges`, the integer file is written too.

    It becomes the default if it keeps the accuracy on `val`. Returns its scores there.
    """
    exports.check_folder(folder, file_names(config))
    details = weight_loader.describe(config, classes, source.weights)
    details |= pick_data_details(source.manifest)
    details |= {"activation_ranges": ranges} if ranges else {}
    integer, scores = config.model + INT8_SUFFIX, dict[str, float]()
    earlier = checkpoints.find_manifest(folder) or source.manifest
    if (
        ranges
        and earlier
        and earlier.stored.get("activation_ranges") == json.loads(json.dumps(ranges))
    ):
        details["inference"]["file"] = earlier.stored["inference"]["file"]

    def write(staging: Path) -> None:
        packed = staging / f"{config.model}{slb_file.SUFFIX}"
        packing.write(packed, source.weights, details)
        unpacked = weight_loader.read_packed(packed)
        _write_graphs_on_cpu(config, unpacked, staging / config.model)
        if ranges:
            _write_integer_file(unpacked, ranges, staging / integer)
        if ranges and val:
            inference = Inference(**details["inference"])
            before = int8.score(staging / f"{config.model}.onnx", inference, val).scores()["top1"]
            scores.update(int8.score(staging / integer, inference, val).scores())
            details["inference"]["file"] = int8.choose_default_file(integer, before, scores["top1"])
        seen.carry(source.path, staging)

    exports.save(folder, write, details)
    return scores
