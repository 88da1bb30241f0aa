"""benchmark --checkpoint: the size and speed of the integer file, beside the float network's."""

import itertools
import statistics
from functools import partial
from typing import Any

import numpy as np
import onnxruntime

from common import machine
from common.cli import timing
from common.errors import UsageError
from common.logging import Log
from common.metrics import summarise_latency
from mindspore_slb import resolve
from mindspore_slb.config import FLOAT, QUANT_TYPES, Config
from mindspore_slb.deploy import integer_file, packing
from mindspore_slb.packed.slb_graph import FloatGraph


def _session(model: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = machine.count_cores()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # they take turns
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _steps(session: Any, images: Any) -> Any:
    return (session.run(None, {"images": images}) for _ in itertools.count())


def run(request: Config, log: Log) -> None:
    config, source = resolve.for_inference(request, log.info)
    if config.quant_type == FLOAT:
        raise UsageError(f"{source.path} holds a float network. Give a run with low-bit weights.")
    side, bits = config.eval_image_size, QUANT_TYPES[config.quant_type].bits
    noise = np.random.default_rng(0).standard_normal((config.batch_size, 3, side, side), np.float32)
    plain = {name: values for name, values in source.weights.items() if "_range." not in name}
    models = {  # the ranges do not change the speed
        "float ONNX": FloatGraph(plain).build().SerializeToString(),
        "integer ONNX": integer_file.build(plain, bits, integer_file.calibrate(plain, noise[:1])),
    }
    sessions = {name: _session(model) for name, model in models.items()}
    packed = packing.size_of(source.weights, bits) / 1e6
    log.info(
        f"Timing {config.model} ({config.quant_type}) at {side} px in onnxruntime, on "
        f"{machine.count_cores()} cores. The packed file has {packed:.1f} MB.\n"
        f"{'':14}{'MB':>8}{'batch':>8}{'images/s':>10}{'p50 ms':>10}{'p90 ms':>10}{'speed-up':>10}"
    )
    for batch in sorted({1, config.batch_size}):
        loops = {name: partial(_steps, own, noise[:batch]) for name, own in sessions.items()}
        seconds = timing.time_interleaved(loops, config, lambda: None)
        medians = {name: statistics.median(times) for name, times in seconds.items()}
        for name, times in seconds.items():
            latency, speed = summarise_latency(times), batch / statistics.fmean(times)
            log.info(
                f"{name:14}{len(models[name]) / 1e6:8.1f}{batch:8}{speed:10.1f}"
                f"{latency['latency_p50']:10.1f}{latency['latency_p90']:10.1f}"
                f"{medians['float ONNX'] / medians[name]:10.2f}"
            )
