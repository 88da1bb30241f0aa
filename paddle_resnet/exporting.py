"""Export to Paddle's inference format and ONNX, each checked in its own runtime."""

import errno
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from common import checkpoints, classification, commands
from common.errors import RunError, UsageError
from common.log import quiet
from paddle_resnet import int8, model, sources
from paddle_resnet.config import Config
from paddle_resnet.engines import Predictor, onnx_predictor, paddle_predictor
from paddle_resnet.sources import Source

TOLERANCE = 1e-3  # of the largest logit
INT8_TOLERANCE = 0.1  # a value on a boundary may round the other way, and the change spreads


def file_names(config: Config) -> list[str]:
    suffixes = [".json", ".pdiparams", ".onnx"] + [int8.SUFFIX] * config.qat
    return [config.model_arch_name + suffix for suffix in suffixes]


class _Exported(paddle.nn.Layer):
    """Takes the configured layout but computes in NCHW, since paddle2onnx aborts on any other."""

    def __init__(self, config: Config, classes: int, weights: model.Weights) -> None:
        super().__init__()
        self.channels_last = config.data_layout == "NHWC"
        self.network = model.create(replace(config, data_layout="NCHW"), classes, weights)

    def forward(self, data: paddle.Tensor) -> Any:
        return self.network(data.transpose([0, 3, 1, 2]) if self.channels_last else data)


def _known_answer(config: Config, network: _Exported) -> tuple[NDArray[Any], NDArray[Any]]:
    network.eval()
    probe = np.random.default_rng(0).standard_normal(config.batch_shape(2), dtype=np.float32)
    with paddle.no_grad():
        return probe, network(paddle.to_tensor(probe)).numpy()


def _check(
    name: str, predict: Predictor, probe: NDArray[Any], expected: NDArray[Any], tolerance: float
) -> None:
    error = float(np.abs(predict(probe) - expected).max())
    if not error <= tolerance * max(1.0, np.abs(expected).max()):
        raise RunError(f"the {name} export is {error:.2g} from the network, so it was not kept.")


def _write(config: Config, network: _Exported, prefix: Path) -> None:
    known = _known_answer(config, network)
    feed = paddle.static.InputSpec(config.batch_shape(-1), "float32", "data")
    with quiet():
        import paddle2onnx

        static = paddle.jit.to_static(network, [feed], full_graph=True, backend=None)
        paddle.jit.save(static, str(prefix))
        files = [f"{prefix}{suffix}" for suffix in (".json", ".pdiparams", ".onnx")]
        # Any other optimize_tool installs packages by itself.
        paddle2onnx.export(*files, opset_version=13, optimize_tool="None")
        runtimes = {"Paddle": paddle_predictor(prefix), "ONNX": onnx_predictor(prefix)}
    for name, predict in runtimes.items():
        _check(name, predict, *known, TOLERANCE)


def _write_int8(config: Config, network: _Exported, prefix: Path) -> None:
    graph = int8.build(config, network.network.weights())
    Path(f"{prefix}{int8.SUFFIX}").write_bytes(graph.SerializeToString())
    predict = onnx_predictor(prefix, int8.SUFFIX, config.weight_bits)
    _check("INT8", predict, *_known_answer(config, network), INT8_TOLERANCE)


def export(config: Config, source: Source, classes: list[str], folder: Path) -> None:
    """On the CPU and without AMP, so that the check does not depend on a card's rounding."""
    if source.is_export:
        raise UsageError(f"{source.path} is an export already. Give its run or a checkpoint.")
    checkpoints.check_export_folder(folder, file_names(config))

    def write(staging: Path) -> None:
        # Paddle's writers do not report a full disk.
        if shutil.disk_usage(staging).free < 2.4 * sum(w.nbytes for w in source.weights.values()):
            raise OSError(errno.ENOSPC, "No space left on device")
        weights, prefix = sources.fit(config, source.weights), staging / config.model_arch_name
        _write(config, _Exported(replace(config, qat=False), len(classes), weights), prefix)
        if config.qat:
            _write_int8(config, _Exported(config, len(classes), weights), prefix)

    details = sources.describe(config, classes, source.weights)
    device = paddle.get_device()
    paddle.set_device("cpu")
    try:
        checkpoints.save_export(
            folder, write, details | {"held_out": source.manifest.get("held_out")}
        )
    finally:
        paddle.set_device(device)


def export_command(config: Config) -> None:
    source = sources.require(config, print)
    config = sources.as_trained(config, source)
    folder = config.inference_dir or commands.export_folder(config, source.path, source.manifest)
    classes = classification.names_or_numbers(config, source.manifest, source.outputs)
    export(config, source, classes, folder)
    print(f"Exported {source.path} to {folder}, and checked it in Paddle and onnxruntime.")
