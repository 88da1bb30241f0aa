"""An export's files in the programs that serve them, each as a function from images to logits.

A `prefix` is the path of an export's files without their suffixes, such as export/ResNet50.
An engine reads a batch where it lies: copying 256 images to a GPU takes about as long as TensorRT
needs to classify them.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from common import machine
from common.deploy.inference import FULL_RANGE_OPTIONS
from common.errors import UsageError
from common.logging import silence_output

Predictor = Callable[[paddle.Tensor], NDArray[Any]]

_INPUT = "data"  # the name of an export's input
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

    def predict(images: paddle.Tensor) -> NDArray[Any]:
        images = images.contiguous()  # the predictor gets only the address and the shape
        predictor.get_input_handle(_INPUT).share_external_data(images)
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
    return lambda images: _run_session(session, images.cpu())


def create_tensorrt_session_options() -> Any:
    """Return the session options with which TensorRT gets the whole graph, as it is written."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # onnxruntime's optimiser would turn the float biases of an INT8 graph into int32, which
    # TensorRT does not take. TensorRT optimises the graph itself.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Otherwise the nodes that TensorRT does not take would run on the CPU, under its name.
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return options


def open_in_tensorrt(onnx_model: bytes, provider_options: dict[str, Any]) -> Predictor:
    """Load a model into onnxruntime's TensorRT provider, which compiles it."""
    import onnxruntime
    import tensorrt  # noqa: F401  loads the libraries that the provider needs

    onnxruntime.preload_dlls()
    session = start_tensorrt_session(onnx_model, provider_options)
    return partial(_run_session, session)


def start_tensorrt_session(onnx_model: bytes, provider_options: dict[str, Any]) -> Any:
    """Return a session that runs the whole model in TensorRT, or refuse."""
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import EPFail, Fail

    providers = [("TensorrtExecutionProvider", provider_options)]
    try:
        return onnxruntime.InferenceSession(
            onnx_model, create_tensorrt_session_options(), providers, enable_fallback=0
        )
    except (EPFail, Fail, RuntimeError) as error:
        raise UsageError(
            f"TensorRT did not start, or does not take the whole network: {error}\n"
            "Check the driver with nvidia-smi, or use --engine paddle."
        ) from error


def _run_session(session: Any, images: paddle.Tensor) -> NDArray[Any]:
    """Return an onnxruntime session's outputs for images that it reads from Paddle's memory."""
    images = images.contiguous()
    assert images.dtype == paddle.float32  # onnxruntime gets only the address
    device_type = "cpu"
    device_id = 0
    if images.place.is_gpu_place():
        device_type = "cuda"
        device_id = images.place.gpu_device_id()
        paddle.device.current_stream().synchronize()  # onnxruntime works on another stream
    binding = session.io_binding()
    binding.bind_input(_INPUT, device_type, device_id, np.float32, images.shape, images.data_ptr())
    binding.bind_output(session.get_outputs()[0].name)
    session.run_with_iobinding(binding)
    return np.asarray(binding.copy_outputs_to_cpu()[0])
