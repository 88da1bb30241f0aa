"""Export to Paddle's inference format and ONNX, each checked in its runtime.

A `prefix` is the path of an export's files without their suffixes, such as export/ResNet50.
`config.qat` says that the network was trained to be quantised, so that it also gets an INT8 file.
"""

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
from paddle_resnet.deploy.engines import Predictor, open_in_onnxruntime, open_in_paddle
from paddle_resnet.deploy.weight_loader import WeightSource
from paddle_resnet.modeling import resnet

TOLERANCE = 1e-3  # of the largest logit
INT8_TOLERANCE = 0.1  # a value on a boundary may round the other way, and the change spreads
_FLOAT_SUFFIXES = (".json", ".pdiparams", ".onnx")  # Paddle's graph, its weights, and ONNX
_BYTES_PER_WEIGHT_BYTE = 2.4  # an export has two float copies, perhaps an INT8 one, and the graphs


def list_file_names(config: Config) -> list[str]:
    """Return the names of the model files that an export with this config has."""
    suffixes = list(_FLOAT_SUFFIXES)
    if config.qat:
        suffixes.append(int8.SUFFIX)
    return [config.model + suffix for suffix in suffixes]


class _Exported(paddle.nn.Layer):
    """Takes the configured layout but computes in NCHW, since paddle2onnx aborts on any other."""

    def __init__(
        self, config: Config, classes: int, weights: resnet.StateDict, *, features: bool = False
    ) -> None:
        """Build the network from `weights`. With `features`, it returns features and no logits."""
        super().__init__()
        self.returns_features = features
        self.is_channels_last = config.data_layout == "NHWC"
        self.network = resnet.create(replace(config, data_layout="NCHW"), classes, weights)

    def forward(self, data: paddle.Tensor) -> Any:
        images = data.transpose([0, 3, 1, 2]) if self.is_channels_last else data
        if self.returns_features:
            return self.network.forward_features(images)
        return self.network(images)


def _save_static_graph(config: Config, network: _Exported, prefix: Path) -> None:
    """Write Paddle's inference format, for batches of any size."""
    network.eval()
    # The batch size -1 stands for any, and "data" is the input's name.
    input_spec = paddle.static.InputSpec(config.batch_shape(-1), "float32", "data")
    static = paddle.jit.to_static(network, [input_spec], full_graph=True, backend=None)
    paddle.jit.save(static, str(prefix))


def create_cpu_predictor(config: Config, weights: resnet.StateDict, *, features: bool) -> Predictor:
    """Load weights into Paddle Inference on the CPU, with no export left behind.

    With `features`, the predictor returns the pooled features instead of the logits.
    """
    with scratch_folder() as scratch, silence_output():
        # The classifier, "fc", has one bias for each class.
        network = _Exported(config, len(weights["fc.bias"]), weights, features=features)
        prefix = Path(scratch, "network")
        _save_static_graph(config, network, prefix)
        return open_in_paddle(prefix)


def _run_on_noise(config: Config, network: _Exported) -> tuple[paddle.Tensor, NDArray[Any]]:
    """Return two random images, and the logits that an exported file must give for them."""
    network.eval()
    noise = np.random.default_rng(0).standard_normal(config.batch_shape(2), dtype=np.float32)
    images = paddle.to_tensor(noise)
    with paddle.no_grad():
        return images, network(images).numpy()


def _write_float_files(config: Config, network: _Exported, prefix: Path) -> None:
    """Write Paddle's format and ONNX, and check both against the network."""
    images, expected = _run_on_noise(config, network)
    with silence_output():
        import paddle2onnx

        _save_static_graph(config, network, prefix)
        files = [f"{prefix}{suffix}" for suffix in _FLOAT_SUFFIXES]
        # Any other optimize_tool installs packages by itself.
        paddle2onnx.export(*files, opset_version=13, optimize_tool="None")
        predictors = {"Paddle": open_in_paddle(prefix), "ONNX": open_in_onnxruntime(prefix)}
    for name, predict in predictors.items():
        exports.check_outputs(f"the {name} file", predict(images), expected, TOLERANCE)


def _write_int8_file(config: Config, exported: _Exported, prefix: Path) -> None:
    """Write the INT8 ONNX file, and check it against the network that simulates INT8."""
    model = int8.build(config, exported.network.copy_weights())
    Path(f"{prefix}{int8.SUFFIX}").write_bytes(model.SerializeToString())
    predict = open_in_onnxruntime(prefix, int8.SUFFIX, config.weight_bits)
    images, expected = _run_on_noise(config, exported)
    exports.check_outputs("the INT8 file", predict(images), expected, INT8_TOLERANCE)


def _check_free_space(folder: Path, weights: resnet.StateDict) -> None:
    """Raise the error of a full disk beforehand, since Paddle's writers do not report it."""
    weight_bytes = sum(array.nbytes for array in weights.values())
    if shutil.disk_usage(folder).free < _BYTES_PER_WEIGHT_BYTE * weight_bytes:
        raise OSError(errno.ENOSPC, "No space left on device")


def export(config: Config, source: WeightSource, classes: list[str], folder: Path) -> None:
    """Write and check an export, on the CPU and without AMP so that no GPU's rounding enters."""
    if source.is_export:
        raise UsageError(f"{source.path} is an export already. Give its run or a checkpoint.")
    exports.check_folder(folder, list_file_names(config))

    def write_files(staging: Path) -> None:
        _check_free_space(staging, source.weights)
        weights = weight_loader.fit_input_channels(config, source.weights)
        prefix = staging / config.model
        float_network = _Exported(replace(config, qat=False), len(classes), weights)
        _write_float_files(config, float_network, prefix)
        if config.qat:
            _write_int8_file(config, _Exported(config, len(classes), weights), prefix)
        seen.carry(source.path, staging)  # copies the record of the images that were trained on

    manifest = weight_loader.describe_weights(config, classes, source.weights)
    # The export also records how the run's images were split and read.
    manifest |= pick_data_details(source.manifest)
    previous_device = paddle.get_device()
    paddle.set_device("cpu")
    try:
        # `write_files` fills a staging folder, whose files reach `folder` only if all went well.
        exports.save(folder, write_files, manifest)
    finally:
        paddle.set_device(previous_device)
