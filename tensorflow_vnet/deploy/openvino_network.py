"""An exported network in OpenVINO, on the CPU."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import openvino
from numpy.typing import NDArray

from tensorflow_vnet.deploy import winograd

Floats = NDArray[np.float32]


class OpenVinoNetwork:
    """From a batch of volumes to their logits.

    The network is compiled for one volume of the shape that it is given, which is quicker than for
    any shape, and takes less memory than for a batch. If the shapes vary, as those of images do, it
    is compiled once more, for any shape.
    """

    def __init__(self, file: Path, threads: int, *, bfloat16: bool = False) -> None:
        self._core = openvino.Core()
        self._model = self._core.read_model(file.read_bytes())
        self._bfloat16 = bfloat16
        self._properties = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            # Left to itself, OpenVINO takes the lowest precision that the CPU has.
            "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",
            "ENABLE_CPU_PINNING": False,  # other processes may share the cores
        }
        self._lock = threading.Lock()  # a request serves one caller at a time
        self._request: Any = None
        self._outputs = 0  # the channels of the logits
        self._shape: tuple[int, ...] = ()  # of the volumes that `_request` takes, with -1 for any

    def _compile(self, shape: tuple[int, ...]) -> None:
        """Prepare `_request` for one volume (x, y, z, channel) of that shape."""
        model = self._model.clone()
        model.reshape([1, *shape])
        if not (self._bfloat16 or model.is_dynamic()):
            winograd.rewrite(model)
        compiled = self._core.compile_model(model, "CPU", self._properties)
        self._request = compiled.create_infer_request()
        self._shape = shape
        self._outputs = compiled.output().get_partial_shape()[-1].get_length()

    def __call__(self, batch: Floats) -> Floats:
        with self._lock:
            any_shape = (-1, -1, -1, batch.shape[-1])
            if self._shape not in (batch.shape[1:], any_shape):
                self._compile(any_shape if self._shape else batch.shape[1:])
            logits = np.empty((*batch.shape[:-1], self._outputs), np.float32)
            for index, volume in enumerate(batch):
                outputs = self._request.infer(volume[None], share_outputs=True)
                logits[index] = outputs[0][0]  # of the only output, and of the only volume
            return logits
