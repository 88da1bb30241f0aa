"""benchmark --checkpoint: the size and speed of the integer ONNX file, beside the float one's.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

import itertools
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from common import machine
from common.cli import timing
from common.errors import UsageError
from common.logging import Log
from common.metrics import summarise_latency
from mindspore_slb import resolve
from mindspore_slb.config import Config
from mindspore_slb.deploy import integer_file, packing
from mindspore_slb.packed.slb_graph import FloatGraph
from mindspore_slb.packed.structure import Arrays

_FLOAT_ROW = "float ONNX"
_INTEGER_ROW = "integer ONNX"
_BYTES_PER_MB = 1e6


def run(request: Config, log: Log) -> None:
    """Print a table of both files' speeds on noise, for one image and for a whole batch."""
    config, source = resolve.resolve_inference(request, log.info)
    if config.is_float:
        raise UsageError(f"{source.path} holds a float network. Give a run with low-bit weights.")
    side = config.eval_image_size
    noise = np.random.default_rng(0).standard_normal((config.batch_size, 3, side, side), np.float32)
    models = _build_models(source.inference_weights, config.bits, noise[:1])
    sessions = {name: _open_session(model) for name, model in models.items()}
    packed_mb = packing.estimate_bytes(source.inference_weights, config.bits) / _BYTES_PER_MB
    log.info(
        f"Timing {config.model} ({config.quant_type}) at {side} px in onnxruntime, on "
        f"{machine.count_cores()} cores. The packed file has {packed_mb:.1f} MB.\n"
        f"{'':14}{'MB':>8}{'batch':>8}{'images/s':>10}{'p50 ms':>10}{'p90 ms':>10}{'speed-up':>10}"
    )
    for batch_size in sorted({1, config.batch_size}):
        images = noise[:batch_size]
        loops = {name: partial(_run_forever, session, images) for name, session in sessions.items()}
        # The last argument waits for the device, which on a CPU is not needed.
        seconds_by_row = timing.time_interleaved(loops, config, lambda: None)
        float_median = statistics.median(seconds_by_row[_FLOAT_ROW])
        for name, seconds in seconds_by_row.items():
            megabytes = len(models[name]) / _BYTES_PER_MB
            images_per_second = batch_size / statistics.fmean(seconds)
            latency = summarise_latency(seconds)
            speed_up = float_median / statistics.median(seconds)
            log.info(
                f"{name:14}{megabytes:8.1f}{batch_size:8}{images_per_second:10.1f}"
                f"{latency['latency_p50']:10.1f}{latency['latency_p90']:10.1f}{speed_up:10.2f}"
            )


def _build_models(weights: Arrays, bits: int, images: NDArray[Any]) -> dict[str, bytes]:
    """Return the serialised float and integer ONNX models, by the name of their row in the table.

    The integer model is calibrated on `images`. Any will do, since ranges do not affect speed.
    """
    # Without the trained ranges of 8-bit activations, the float file does not round them.
    weights = {name: values for name, values in weights.items() if "_range." not in name}
    ranges = integer_file.calibrate(weights, images)
    return {
        _FLOAT_ROW: FloatGraph(weights).build().SerializeToString(),
        _INTEGER_ROW: integer_file.build(weights, bits, ranges),
    }


def _open_session(model: bytes) -> Any:
    """Return an onnxruntime session that runs a serialised ONNX model on all cores of the CPU."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = machine.count_cores()
    # The sessions take turns, so one's idle threads must not take the other's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _run_forever(session: Any, images: NDArray[Any]) -> Iterator[Any]:
    return (session.run(None, {"images": images}) for _ in itertools.count())
