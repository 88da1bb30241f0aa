"""Export to Paddle's inference format and ONNX, each checked in its own runtime."""

import errno
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from common.data import seen
from common.errors import UsageError
from common.images.sources import pick_data_details
from common.logging import silence_output
from common.run import exports
from common.scratch import scratch_folder
from paddle_resnet.config import Config
from paddle_resnet.deploy import int8, weight_loader
from paddle_resnet.deploy.engines import Predictor, onnx_predictor, paddle_predictor
from paddle_resnet.deploy.weight_loader import Weights
from paddle_resnet.modeling import resnet

TOLERANCE = 1e-3  # of the largest logit
INT8_TOLERANCE = 0.1  # a value on a boundary may round the other way, and the change spreads


def file_names(config: Config) -> list[str]:
    suffixes = [".json", ".pdiparams", ".onnx"]
    if config.qat:
        suffixes.append(int8.SUFFIX)
    return [config.model + suffix for suffix in suffixes]


class _Exported(paddle.nn.Layer):
    """Takes the configured layout but computes in NCHW, since paddle2onnx aborts on any other."""

    def __init__(
        self, config: Config, classes: int, weights: resnet.StateDict, features: bool = False
    ) -> None:
        super().__init__()
        self.ends_at_features = features
        self.channels_last = config.data_layout == "NHWC"
        self.network = resnet.create(replace(config, data_layout="NCHW"), classes, weights)

    def forward(self, data: paddle.Tensor) -> Any:
        planes = data.transpose([0, 3, 1, 2]) if self.channels_last else data
        return self.network.features(planes) if self.ends_at_features else self.network(planes)


def _save_program(config: Config, network: _Exported, prefix: Path) -> None:
    network.eval()
    feed = paddle.static.InputSpec(config.batch_shape(-1), "float32", "data")
    static = paddle.jit.to_static(network, [feed], full_graph=True, backend=None)
    paddle.jit.save(static, str(prefix))


def as_predictor(config: Config, weights: resnet.StateDict, features: bool) -> Predictor:
    """Return weights in Paddle's inference engine on the CPU, with no export left behind."""
    with scratch_folder() as scratch, silence_output():
        network = _Exported(config, len(weights["fc.bias"]), weights, features)
        _save_program(config, network, Path(scratch, "network"))
        return paddle_predictor(Path(scratch, "network"))


def _known_answer(config: Config, network: _Exported) -> tuple[NDArray[Any], NDArray[Any]]:
    network.eval()
    probe = np.random.default_rng(0).standard_normal(config.batch_shape(2), dtype=np.float32)
    with paddle.no_grad():
        return probe, network(paddle.to_tensor(probe)).numpy()


def _write(config: Config, network: _Exported, prefix: Path) -> None:
    probe, expected = _known_answer(config, network)
    with silence_output():
        import paddle2onnx

        _save_program(config, network, prefix)
        files = [f"{prefix}{suffix}" for suffix in (".json", ".pdiparams", ".onnx")]
        # Any other optimize_tool installs packages by itself.
        paddle2onnx.export(*files, opset_version=13, optimize_tool="None")
        runtimes = {"Paddle": paddle_predictor(prefix), "ONNX": onnx_predictor(prefix)}
    for name, predict in runtimes.items():
        exports.check_outputs(f"the {name} file", predict(probe), expected, TOLERANCE)


def _write_int8(config: Config, network: _Exported, prefix: Path) -> None:
    graph = int8.build(config, network.network.weights())
    Path(f"{prefix}{int8.SUFFIX}").write_bytes(graph.SerializeToString())
    predict = onnx_predictor(prefix, int8.SUFFIX, config.weight_bits)
    probe, expected = _known_answer(config, network)
    exports.check_outputs("the INT8 file", predict(probe), expected, INT8_TOLERANCE)


def export(config: Config, source: Weights, classes: list[str], folder: Path) -> None:
    """Write and check an export, on the CPU and without AMP so that no card's rounding enters."""
    if source.is_export:
        raise UsageError(f"{source.path} is an export already. Give its run or a checkpoint.")
    exports.check_folder(folder, file_names(config))

    def write(staging: Path) -> None:
        # Paddle's writers do not report a full disk.
        if shutil.disk_usage(staging).free < 2.4 * sum(w.nbytes for w in source.weights.values()):
            raise OSError(errno.ENOSPC, "No space left on device")
        weights, prefix = (
            weight_loader.fit(config, source.weights),
            staging / config.model,
        )
        _write(config, _Exported(replace(config, qat=False), len(classes), weights), prefix)
        if config.qat:
            _write_int8(config, _Exported(config, len(classes), weights), prefix)
        seen.carry(source.path, staging)

    details = weight_loader.describe(config, classes, source.weights)
    device = paddle.get_device()
    paddle.set_device("cpu")
    try:
        exports.save(folder, write, details | pick_data_details(source.manifest))
    finally:
        paddle.set_device(device)
