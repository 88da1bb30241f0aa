"""An export's files in the programs that serve them, each as a function from images to logits."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from common import machine
from common.deploy.inference import FULL_RANGE_OPTIONS
from common.errors import UsageError
from common.logging import silence_output

Predictor = Callable[[NDArray[Any]], NDArray[Any]]


def paddle_predictor(prefix: Path, gpu: int | None = None) -> Predictor:
    options = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    options.disable_glog_info()
    if gpu is None:
        options.disable_gpu()
        options.set_cpu_math_library_num_threads(machine.count_cores())
    else:
        options.enable_use_gpu(256, gpu)
    with silence_output():
        predictor = paddle.inference.create_predictor(options)

    def predict(images: NDArray[Any]) -> NDArray[Any]:
        predictor.get_input_handle("data").copy_from_cpu(images)
        predictor.run()
        return np.asarray(
            predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
        )

    return predict


def onnx_predictor(prefix: Path, suffix: str = ".onnx", weight_bits: int = 0) -> Predictor:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # it warns of paddle2onnx's unused constants
    options.intra_op_num_threads = machine.count_cores()
    # Idle threads would spin, on the cores that the loader or another engine needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for key, value in FULL_RANGE_OPTIONS.items() if weight_bits == 8 else ():
        options.add_session_config_entry(key, value)
    session = onnxruntime.InferenceSession(f"{prefix}{suffix}", options, ["CPUExecutionProvider"])
    return lambda images: np.asarray(session.run(None, {"data": images})[0])


def tensorrt_predictor(model: bytes, options: dict[str, Any]) -> Predictor:
    """Through onnxruntime's provider, which compiles an engine at the first call."""
    import onnxruntime
    import tensorrt  # noqa: F401  loads the libraries that the provider needs

    onnxruntime.preload_dlls()
    name = "TensorrtExecutionProvider"
    session = onnxruntime.InferenceSession(model, providers=[(name, options)], enable_fallback=0)
    if name not in session.get_providers():
        raise UsageError("TensorRT did not start; see above. Check the driver with nvidia-smi.")
    return lambda images: np.asarray(session.run(None, {"data": images})[0])
