"""Choosing the library that runs an exported network, and opening the ONNX file in it.

On an x86 CPU that is OpenVINO, whose 3-D convolutions are far quicker. onnxruntime serves GPUs, and
the other CPUs, on which OpenVINO has not been measured.
"""

import platform
from pathlib import Path
from typing import NamedTuple

from common import machine
from common.distributed import accelerators
from common.errors import UsageError
from tensorflow_vnet.distributed.device import count_threads
from tensorflow_vnet.imaging.predictor import Forward

FILE = "model.onnx"
DEVICES = ("auto", "cpu", "cuda")
OPENVINO = "OpenVINO"
ONNXRUNTIME = "onnxruntime"
_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


class Engine(NamedTuple):
    library: str
    device: str = "cpu"
    threads: int = 1

    def __str__(self) -> str:
        if self.device == "cuda":
            return f"{self.library} on the GPU"
        return f"{self.library} on {self.threads} of the CPU's threads"

    @property
    def has_bfloat16(self) -> bool:
        return self.library == OPENVINO and machine.cpu_has("avx512_bf16")


def _has_usable_gpu() -> bool:
    """Return whether the machine has a GPU, and the installed onnxruntime is built for CUDA."""
    if not accelerators.list_gpus():
        return False
    import onnxruntime

    return _PROVIDERS["cuda"] in onnxruntime.get_available_providers()


def choose(device: str = "auto", threads: int | None = None) -> Engine:
    """Return the quickest engine for a device, by default with a thread for each core."""
    if device not in DEVICES:
        raise UsageError(f"the device is one of {', '.join(DEVICES)}, and not {device}.")
    if threads is None:
        threads = count_threads()
    elif not isinstance(threads, int) or threads < 1:
        raise UsageError(f"the number of threads is a whole number from 1 on, and not {threads!r}.")
    if device != "cpu" and _has_usable_gpu():
        return Engine(ONNXRUNTIME, "cuda", threads)
    if device == "cuda":
        raise UsageError("the device cuda needs a GPU, and the package onnxruntime-gpu.")
    # The requirements install OpenVINO on this platform alone.
    has_openvino = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    return Engine(OPENVINO if has_openvino else ONNXRUNTIME, "cpu", threads)


def load_in_onnxruntime(file: Path, device: str = "cpu", threads: int | None = None) -> Forward:
    """Return a function from a batch of volumes to logits, which runs on that device or fails."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or count_threads()
    session = onnxruntime.InferenceSession(file, options, [_PROVIDERS[device]])
    session.disable_fallback()
    if _PROVIDERS[device] not in session.get_providers():
        raise UsageError(
            "onnxruntime cannot start on the GPU. Install the CUDA and cuDNN that it names, or "
            "choose the device cpu."
        )
    return lambda batch: session.run(None, {"volumes": batch})[0]


def load(file: Path, engine: Engine, *, bfloat16: bool = False) -> Forward:
    """Return a function from a batch of volumes to logits, which runs an ONNX file.

    It computes in float32, or with `bfloat16` in that, which `engine.has_bfloat16` must allow.
    """
    if engine.library == ONNXRUNTIME:
        return load_in_onnxruntime(file, engine.device, engine.threads)
    try:
        from tensorflow_vnet.deploy.openvino_network import OpenVinoNetwork
    except ModuleNotFoundError as error:
        raise UsageError(f'{error}: pip install "reprise[segment]"') from error
    return OpenVinoNetwork(file, engine.threads, bfloat16=bfloat16)
