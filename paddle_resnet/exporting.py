"""Export to Paddle's inference format and ONNX, each checked in its own runtime."""

import errno
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from common import checkpoints, classification, commands, machine
from common.errors import RunError, UsageError
from common.log import quiet
from paddle_resnet import model, sources
from paddle_resnet.config import Config
from paddle_resnet.sources import Source

Predictor = Callable[[NDArray[Any]], NDArray[Any]]
TOLERANCE = 1e-3  # of the largest logit


def file_names(config: Config) -> list[str]:
    return [config.model_arch_name + suffix for suffix in (".json", ".pdiparams", ".onnx")]


def paddle_predictor(prefix: Path, gpu: int | None = None) -> Predictor:
    options = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    options.disable_glog_info()
    if gpu is None:
        options.disable_gpu()
        options.set_cpu_math_library_num_threads(machine.cores())
    else:
        options.enable_use_gpu(256, gpu)
    with quiet():
        predictor = paddle.inference.create_predictor(options)

    def predict(images: NDArray[Any]) -> NDArray[Any]:
        predictor.get_input_handle("data").copy_from_cpu(images)
        predictor.run()
        return np.asarray(
            predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
        )

    return predict


def onnx_predictor(prefix: Path) -> Predictor:
    import onnxruntime

    session = onnxruntime.InferenceSession(f"{prefix}.onnx", providers=["CPUExecutionProvider"])
    return lambda images: np.asarray(session.run(None, {"data": images})[0])


class _Exported(paddle.nn.Layer):
    """Takes the configured layout but computes in NCHW, since paddle2onnx aborts on any other."""

    def __init__(self, config: Config, classes: int, weights: model.Weights) -> None:
        super().__init__()
        self.channels_last = config.data_layout == "NHWC"
        self.network = model.create(replace(config, data_layout="NCHW"), classes, weights)

    def forward(self, data: paddle.Tensor) -> Any:
        return self.network(data.transpose([0, 3, 1, 2]) if self.channels_last else data)


def _write(config: Config, network: _Exported, prefix: Path) -> None:
    network.eval()
    probe = np.random.default_rng(0).standard_normal(config.batch_shape(2), dtype=np.float32)
    with paddle.no_grad():
        expected = network(paddle.to_tensor(probe)).numpy()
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
        error = float(np.abs(predict(probe) - expected).max())
        if not error <= TOLERANCE * max(1.0, np.abs(expected).max()):
            raise RunError(
                f"the {name} export is {error:.2g} from the network, so it was not kept."
            )


def export(config: Config, source: Source, classes: list[str], folder: Path) -> None:
    """Always in float32 and on the CPU, so that the check does not depend on a card's rounding."""
    if source.is_export:
        raise UsageError(f"{source.path} is an export already. Give its run or a checkpoint.")
    checkpoints.check_export_folder(folder, file_names(config))

    def write(staging: Path) -> None:
        # Paddle's writers do not report a full disk.
        if shutil.disk_usage(staging).free < 2.1 * sum(w.nbytes for w in source.weights.values()):
            raise OSError(errno.ENOSPC, "No space left on device")
        network = _Exported(config, len(classes), sources.fit(config, source.weights))
        _write(config, network, staging / config.model_arch_name)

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
    config = sources.adopt(config, source)
    folder = config.inference_dir or commands.export_folder(config, source.path, source.manifest)
    classes = classification.names_or_numbers(config, source.manifest, source.outputs)
    export(config, source, classes, folder)
    print(f"Exported {source.path} to {folder}, and checked it in Paddle and onnxruntime.")
