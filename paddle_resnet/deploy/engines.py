"""An export's files in the programs that serve them, each as a function from images to logits.

A `prefix` is the path of an export's files without their suffixes, such as export/ResNet50.
"""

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

_FIRST_GPU_POOL_MB = 256  # Paddle's memory pool grows from there
_ONNXRUNTIME_ERRORS_ONLY = 3


def open_in_paddle(prefix: Path, gpu: int | None = None) -> Predictor:
    """Load an export into Paddle Inference, on that GPU or else on the CPU."""
    options = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    options.disable_glog_info()
    if gpu is None:
        options.disable_gpu()
        options.set_cpu_math_library_num_threads(machine.count_cores())
    else:
        options.enable_use_gpu(_FIRST_GPU_POOL_MB, gpu)
    with silence_output():
        predictor = paddle.inference.create_predictor(options)

    def predict(images: NDArray[Any]) -> NDArray[Any]:
        # "data" is the name of an export's input.
        predictor.get_input_handle("data").copy_from_cpu(images)
        predictor.run()
        output = predictor.get_output_handle(predictor.get_output_names()[0])
        return np.asarray(output.copy_to_cpu())

    return predict


def open_in_onnxruntime(prefix: Path, suffix: str = ".onnx", weight_bits: int = 0) -> Predictor:
    """Load an ONNX file into onnxruntime on the CPU. `weight_bits` is 0 for a float file."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONNXRUNTIME_ERRORS_ONLY  # it warns of unused constants
    options.intra_op_num_threads = machine.count_cores()
    # Idle threads would spin, on the cores that the loader or another engine needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if weight_bits == 8:  # the fastest kernels for x86 without VNNI are exact only up to 7 bits
        for key, value in FULL_RANGE_OPTIONS.items():
            options.add_session_config_entry(key, value)
    session = onnxruntime.InferenceSession(f"{prefix}{suffix}", options, ["CPUExecutionProvider"])
    return lambda images: np.asarray(session.run(None, {"data": images})[0])


def open_in_tensorrt(onnx_model: bytes, options: dict[str, Any]) -> Predictor:
    """Load a model into onnxruntime's TensorRT provider, which compiles it at the first call."""
    import onnxruntime
    import tensorrt  # noqa: F401  loads the libraries that the provider needs

    onnxruntime.preload_dlls()
    provider = "TensorrtExecutionProvider"
    session = onnxruntime.InferenceSession(
        onnx_model, providers=[(provider, options)], enable_fallback=0
    )
    if provider not in session.get_providers():
        raise UsageError("TensorRT did not start; see above. Check the driver with nvidia-smi.")
    return lambda images: np.asarray(session.run(None, {"data": images})[0])
