"""Scoring the held-out scans of a training in OpenVINO, where that repays converting the network.

In float32 on a CPU, a window takes it about 0.7 of TensorFlow's time.
"""

import math
from dataclasses import replace

import tensorflow as tf

from common import watchdog
from common.logging import silence_output
from common.scratch import scratch_folder
from tensorflow_vnet.deploy import exporting, onnx_engine
from tensorflow_vnet.engine import forecast
from tensorflow_vnet.engine.checkpointing import State
from tensorflow_vnet.imaging.predictor import Predictor
from tensorflow_vnet.modeling.networks import choose_dtype

# Of all windows together. With fewer, the few seconds of a conversion are not won back.
MIN_VOXELS_PER_THREAD = 60_000_000
_MIN_FLAT_PIXELS_PER_THREAD = 15_000_000


def choose_predictor(predictor: Predictor, state: State) -> Predictor:
    """Return `predictor`, or a quicker one on a copy of the network's present weights."""
    config = state.config
    is_float32_cpu = state.group.device == "cpu" and choose_dtype(config) == tf.float32
    if not (config.uses_patches and is_float32_cpu):
        return predictor
    engine = onnx_engine.choose("cpu", tf.config.threading.get_intra_op_parallelism_threads())
    voxels = forecast.count_windows(state) * math.prod(config.input_shape) / state.group.size
    min_voxels = _MIN_FLAT_PIXELS_PER_THREAD if config.flat else MIN_VOXELS_PER_THREAD
    if engine.library != onnx_engine.OPENVINO or voxels < min_voxels * engine.threads:
        return predictor
    with scratch_folder() as scratch, silence_output(), watchdog.suspend_timeout():
        file = scratch / onnx_engine.FILE
        exporting.write_onnx(state.step.network, len(state.data.task.modalities), file)
        return replace(predictor, networks=[onnx_engine.load(file, engine)])
