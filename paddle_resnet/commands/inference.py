"""The inference command: an export's speed in each engine, and its accuracy.

An `export` is a `WeightSource` whose `path` is the export's folder, and whose `architecture`, such
as ResNet50, is the stem of its files' names. It has `weight_bits`, and an INT8 file, only if it was
trained with --qat. A `Predictor` is a function from a batch of images to their logits.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

import dataclasses
import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import paddle

from common import cache, checkpoints, machine, settings
from common.cli import timing
from common.data import order
from common.errors import UsageError
from common.images import classification
from common.images.results.scoring import ClassificationMetrics
from common.logging import SUMMARY_STEP, Log
from common.metrics import summarise_latency
from common.run import run_folder
from paddle_resnet import APP, FOLDER, resolve
from paddle_resnet.commands.inference_config import TENSORRT_ONLY, ServingConfig
from paddle_resnet.dataloading.loader import Loader
from paddle_resnet.deploy import engines, int8, weight_loader
from paddle_resnet.deploy.engines import Predictor
from paddle_resnet.deploy.weight_loader import WeightSource
from paddle_resnet.distributed import devices, extras, process_group
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine.meters import log_settings

_TURING = (7, 5)  # the lowest compute capability that TensorRT supports
_TENSORRT_CUDA = 13
_TABLE_HEADING = (
    f"{'engine':12}{'precision':>10}{'file MB':>9}{'batch':>7}{'images/s':>10}"
    f"{'p50 ms':>9}{'p90 ms':>9}{'p99 ms':>9}"
)


class Backend(NamedTuple):
    """An inference engine at one precision."""

    engine: str
    precision: str

    def get_weights_file(self, export: WeightSource) -> Path:
        """Return the export's file from which this backend takes the weights."""
        if self.precision == "INT8":
            suffix = int8.SUFFIX
        elif self.engine == "paddle":
            suffix = ".pdiparams"
        else:
            suffix = ".onnx"
        return export.path / (export.architecture + suffix)


# --engine auto takes the first backend with the precision that is asked for.
CPU_BACKENDS = (
    Backend("paddle", "FP32"),
    Backend("onnxruntime", "FP32"),
    Backend("onnxruntime", "INT8"),
)
GPU_BACKENDS = (
    Backend("tensorrt", "FP32"),
    Backend("tensorrt", "FP16"),
    Backend("tensorrt", "INT8"),
    Backend("paddle", "FP32"),
)


class _Measurement(NamedTuple):
    backend: Backend
    batch_size: int
    seconds: list[float]  # of each batch, in the engine alone
    throughput: float  # images a second
    accuracy: float | None = None  # top-1, on real images


def serve(request: ServingConfig) -> None:
    """Time an export and print a table: on real images, which it also scores, or on random ones."""
    group = _select_device(request)
    export = _find_export(request.inference_dir)
    config = resolve.resolve_serving(request, group, export, reads_images=request.reads_images)
    _check_image_size(config, export)
    backends = _choose_backends(config, group, export)
    _report_unused_flags(config, group, backends[0])
    log = Log(config.report_file)
    log_settings(log, config, start_epoch=0)
    predictors = {backend: _open_backend(config, group, export, backend) for backend in backends}

    log.info(f"Running {export.path} on {group.device_name}")
    log.info(_TABLE_HEADING)
    if config.reads_images:
        (backend,) = backends  # only --compare has several
        _time_on_real_images(config, group, export, log, backend, predictors[backend])
    else:
        for batch_size in config.batch_sizes:
            for measurement in _time_on_random_images(config, batch_size, predictors):
                _log_measurement(config, log, export, measurement)


def _select_device(config: ServingConfig) -> ProcessGroup:
    """Make Paddle use the device that --device names, and return a group of this one process."""
    plain_config = config.to_plain_config()
    if devices.choose_device(plain_config) == "cpu":
        return process_group.init(dataclasses.replace(plain_config, device="cpu"))
    if config.gpu >= devices.count_gpus():
        raise UsageError(f"--device {config.gpu}: only {devices.count_gpus()} GPUs are visible.")
    paddle.set_device(f"gpu:{config.gpu}")
    return ProcessGroup(gpu=config.gpu)


def _find_export(place: Path) -> WeightSource:
    """Return the export in `place`, which is a run's folder or the export's."""
    for folder in (place / run_folder.EXPORT, place):
        if (folder / checkpoints.MANIFEST).exists():
            source = weight_loader.read_stored(checkpoints.verify(folder, APP))
            if source.is_export:
                return source
    raise UsageError(f"{place} holds no export. Give --inference-dir, or run the export command.")


def _check_image_size(config: ServingConfig, export: WeightSource) -> None:
    """Refuse a crop of another size than the export's input."""
    _, height, width = config.image_shape
    size = config.image_size
    # `image_shape` is the export's, and `image_size` and `resize_short` may come from flags.
    if (height, width) != (size, size) or config.resize_short < size:
        raise UsageError(
            f"{export.path} takes {height} px: --image-size must be that, and "
            "--resize-short no less."
        )


def _report_unused_flags(config: ServingConfig, group: ProcessGroup, backend: Backend) -> None:
    """Tell the user which of the given flags have no effect with this backend."""
    without_effect = {"dali_output_fp16"}
    if backend.engine != "tensorrt":
        without_effect.update(TENSORRT_ONLY)
    unused = sorted(without_effect & settings.get_given_names(config))
    if unused:
        group.info("Unused: " + ", ".join(map(settings.flag, unused)))


def _choose_backends(
    config: ServingConfig, group: ProcessGroup, export: WeightSource
) -> list[Backend]:
    """Return the one backend that the flags name or, with --compare, all that fit the export."""
    available = GPU_BACKENDS if group.has_gpu else CPU_BACKENDS
    has_int8_file = bool(export.weight_bits)
    if config.compare:
        return [backend for backend in available if backend.precision != "INT8" or has_int8_file]

    matching = [
        backend
        for backend in available
        if backend.precision == config.precision and config.engine in ("auto", backend.engine)
    ]
    if not matching:
        device = "a GPU" if group.has_gpu else "a CPU"
        names = ", ".join(f"{backend.engine} {backend.precision}" for backend in available)
        raise UsageError(
            f"--precision {config.precision} with --engine {config.engine} does not run on "
            f"{device}, which has {names}."
        )
    if config.precision == "INT8" and not has_int8_file:
        raise UsageError(
            f"--precision INT8: {export.path} has no trained INT8 file. Train with --qat."
        )
    return [matching[0]]


def _open_backend(
    config: ServingConfig, group: ProcessGroup, export: WeightSource, backend: Backend
) -> Predictor:
    """Load the export into the backend's engine."""
    prefix = export.path / export.architecture
    is_int8 = backend.precision == "INT8"
    if backend.engine == "paddle":
        return engines.open_in_paddle(prefix, group.gpu)
    if backend.engine == "onnxruntime" and is_int8:
        assert export.weight_bits
        return engines.open_in_onnxruntime(prefix, int8.SUFFIX, export.weight_bits)
    if backend.engine == "onnxruntime":
        return engines.open_in_onnxruntime(prefix)

    _require_tensorrt(group)
    model = onnx.load(backend.get_weights_file(export))
    if is_int8:
        model = int8.convert_for_tensorrt(model)
    options = build_tensorrt_options(config, backend.precision, export.sha256)
    return engines.open_in_tensorrt(model.SerializeToString(), options)


def _require_tensorrt(group: ProcessGroup) -> None:
    """Install TensorRT if it is missing, or refuse if this GPU or this CUDA cannot run it."""
    if paddle.device.cuda.get_device_capability(group.gpu) < _TURING:
        raise UsageError(f"TensorRT needs Turing or later, not {group.device_name}. Use Paddle.")
    if machine.find_version("onnxruntime-gpu"):
        return
    if devices.describe_build().cuda != _TENSORRT_CUDA:
        raise UsageError("TensorRT needs the CUDA 13 build, and so driver 580. Use Paddle.")
    extras.install(FOLDER / "requirements-tensorrt.txt", "TensorRT")


def build_tensorrt_options(
    config: ServingConfig, precision: str, weights_digest: str
) -> dict[str, Any]:
    """Return the options of onnxruntime's TensorRT provider.

    `weights_digest` identifies the export's weights, in the cache of built engines.
    """

    def format_input_shape(batch_size: int) -> str:
        # Such as "data:16x4x224x224", where "data" is the name of the model's input.
        return "data:" + "x".join(map(str, config.batch_shape(batch_size)))

    largest_batch = max(config.batch_sizes)
    options = {
        "device_id": config.gpu,
        "trt_max_workspace_size": config.workspace_size,
        "trt_min_subgraph_size": config.min_subgraph_size,
        "trt_fp16_enable": precision != "FP32",
        "trt_int8_enable": precision == "INT8",
        "trt_sparsity_enable": True,
        # One engine for every batch size, so that a short last batch builds no other.
        "trt_profile_min_shapes": format_input_shape(1),
        "trt_profile_opt_shapes": format_input_shape(largest_batch),
        "trt_profile_max_shapes": format_input_shape(largest_batch),
    }
    # --use-static caches the built engines between runs.
    if config.use_static:
        # The key has the digest, since onnxruntime would reuse the engine of other weights.
        key = (weights_digest, precision, largest_batch)
        folder = cache.open_entry("tensorrt", key, lambda _folder: None)  # TensorRT fills it later
        options |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(folder)}
    return options


def _predict_forever(
    config: ServingConfig, batch_size: int, predict: Predictor
) -> Iterator[object]:
    """Run one batch of random images through the engine for each item that the caller takes.

    The batch stays on the device, as in NVIDIA's reference.
    """
    random = np.random.default_rng(config.seed)
    noise = random.standard_normal(config.batch_shape(batch_size), dtype=np.float32)
    images = paddle.to_tensor(noise)
    while True:
        yield predict(images)


def _time_on_random_images(
    config: ServingConfig, batch_size: int, predictors: dict[Backend, Predictor]
) -> list[_Measurement]:
    """Time the backends in turns, so that a change in the machine's load meets them all."""
    loops = {
        str(backend): partial(_predict_forever, config, batch_size, predict)
        for backend, predict in predictors.items()
    }
    # A predictor returns only when its result is there, so there is no device to wait for.
    seconds_by_loop = timing.time_interleaved(loops, config, wait=lambda: None)
    measurements = []
    for backend in predictors:
        seconds = seconds_by_loop[str(backend)]
        throughput = batch_size / statistics.fmean(seconds)
        measurements.append(_Measurement(backend, batch_size, seconds, throughput))
    return measurements


def _time_on_real_images(
    config: ServingConfig,
    group: ProcessGroup,
    export: WeightSource,
    log: Log,
    backend: Backend,
    predict: Predictor,
) -> None:
    """Score and time a backend on the validation split, and log the result.

    The latency is that of the engine alone. The throughput includes the wait for images.
    """
    val = classification.load_for_scoring(config, group, export.manifest, export.output_count).val
    warm_up_steps = _predict_forever(config, config.batch_size, predict)
    timing.time_steps(warm_up_steps, config.benchmark_warmup_steps, wait=lambda: None)

    samples = order.list_evaluation_batches(len(val), config.batch_size, rank=0, world=1)
    loader = Loader(config.to_plain_config(), group)
    meter = ClassificationMetrics(val.labels)
    seconds = []
    with log.progress("scoring", len(val)):
        pass_start = time.perf_counter()
        for batch in loader.load_batches(val, samples):
            batch_start = time.perf_counter()
            logits = predict(batch.images)
            seconds.append(time.perf_counter() - batch_start)
            meter.add(batch.items, logits)
            log.advance(len(batch.items))
        throughput = len(val) / (time.perf_counter() - pass_start)

    accuracy = meter.scores()["top1"]
    full_batches = max(1, len(val) // config.batch_size)  # a short last one would lower the latency
    measurement = _Measurement(
        backend, config.batch_size, seconds[:full_batches], throughput, accuracy
    )
    _log_measurement(config, log, export, measurement)
    log.info(f"top1 {accuracy:.4f} on {len(val)} images of {val.root}")


def _log_measurement(
    config: ServingConfig, log: Log, export: WeightSource, measurement: _Measurement
) -> None:
    """Print a row of the table, and write it to the log with the keys of NVIDIA's reference."""
    backend = measurement.backend
    latency = summarise_latency(measurement.seconds)
    file_bytes = backend.get_weights_file(export).stat().st_size
    log.info(
        f"{backend.engine:12}{backend.precision:>10}{file_bytes / 1e6:9.1f}"
        f"{measurement.batch_size:7}{measurement.throughput:10.1f}"
        f"{latency['latency_p50']:9.1f}{latency['latency_p90']:9.1f}{latency['latency_p99']:9.1f}"
    )
    record: dict[str, Any] = {
        "engine": backend.engine,
        "precision": backend.precision,
        "batch_size": measurement.batch_size,
        "file_bytes": file_bytes,
        "throughput": measurement.throughput,
    }
    if measurement.accuracy is not None:
        record["accuracy"] = measurement.accuracy
    record |= {f"eval_{name}": value for name, value in latency.items()}
    printed_line = "" if config.compare else None  # None prints the record, and "" nothing
    log.record(SUMMARY_STEP, record, line=printed_line)
