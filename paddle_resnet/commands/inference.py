"""The inference command: an export's speed in each engine, and its accuracy."""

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
from common.logging import Log
from common.metrics import summarise_latency
from common.run import run_folder
from paddle_resnet import APP, FOLDER, resolve
from paddle_resnet.commands.inference_config import TENSORRT_ONLY, ServingConfig
from paddle_resnet.dataloading.loader import Loader
from paddle_resnet.deploy import engines, int8, weight_loader
from paddle_resnet.deploy.engines import Predictor
from paddle_resnet.deploy.weight_loader import Weights
from paddle_resnet.distributed import extras, launch, process_group
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine.meters import log_settings


class Way(NamedTuple):
    engine: str
    precision: str

    def file(self, source: Weights) -> Path:
        suffix = ".pdiparams" if self.engine == "paddle" else ".onnx"
        is_int8 = self.precision == "INT8"
        return source.path / (source.architecture + (int8.SUFFIX if is_int8 else suffix))


ON_CPU = (Way("paddle", "FP32"), Way("onnxruntime", "FP32"), Way("onnxruntime", "INT8"))
ON_GPU = (*(Way("tensorrt", name) for name in ("FP32", "FP16", "INT8")), Way("paddle", "FP32"))


def serve(request: ServingConfig) -> None:
    group, source = _group(request), _export(request.inference_dir)
    reads_images = not (request.use_synthetic or request.compare)
    config = resolve.for_serving(request, group, source, reads_images)
    if (config.image_size,) * 2 != config.image_shape[
        1:
    ] or config.resize_short < config.image_size:
        raise UsageError(
            f"{source.path} takes {config.image_shape[1]} px: --image-size must be that, and "
            "--resize-short no less."
        )
    ways = _ways(config, group, source)
    unused = {"dali_output_fp16", *(() if ways[0].engine == "tensorrt" else TENSORRT_ONLY)}
    if named := sorted(unused & settings.get_given_names(config)):
        group.info("Unused: " + ", ".join(map(settings.flag, named)))
    log = Log(config.report_file)
    log_settings(log, config, start_epoch=0)
    predictors = {way: _open(config, group, source, way) for way in ways}
    log.info(f"Running {source.path} on {group.device_name}")
    log.info(
        f"{'engine':12}{'precision':>10}{'file MB':>9}{'batch':>7}{'images/s':>10}"
        f"{'p50 ms':>9}{'p90 ms':>9}{'p99 ms':>9}"
    )
    if reads_images:
        return _score(config, group, source, log, ways[0], predictors[ways[0]])
    for batch in config.compare or (config.batch_size,):
        loops = {str(way): partial(_steps, config, batch, predictors[way]) for way in ways}
        seconds = timing.time_interleaved(loops, config, wait=lambda: None)
        for way in ways:
            times = seconds[str(way)]
            _report(
                config,
                log,
                source,
                way,
                batch,
                times,
                {"throughput": batch / statistics.fmean(times)},
            )


def _group(config: ServingConfig) -> ProcessGroup:
    if launch.choose_device(config.for_loader()) == "cpu":
        return process_group.init(dataclasses.replace(config.for_loader(), device="cpu"))
    if config.gpu >= launch.gpu_count():
        raise UsageError(f"--device {config.gpu}: only {launch.gpu_count()} GPUs are visible.")
    paddle.set_device(f"gpu:{config.gpu}")
    return ProcessGroup(gpu=config.gpu)


def _export(place: Path) -> Weights:
    for folder in (place / run_folder.EXPORT, place):
        if (folder / checkpoints.MANIFEST).exists():
            source = weight_loader.from_stored(checkpoints.verify(folder, APP))
            if source.is_export:
                return source
    raise UsageError(f"{place} holds no export. Give --inference-dir, or run the export command.")


def _ways(config: ServingConfig, group: ProcessGroup, source: Weights) -> list[Way]:
    offered, device = (ON_CPU, "a CPU") if group.gpu is None else (ON_GPU, "a GPU")
    if config.compare:
        return [way for way in offered if way.precision != "INT8" or source.weight_bits]
    fitting = [w for w in offered if w.precision == config.precision]
    fitting = [way for way in fitting if config.engine in ("auto", way.engine)]
    if not fitting:
        raise UsageError(
            f"--precision {config.precision} with --engine {config.engine} does not run on "
            f"{device}, which has {', '.join(' '.join(way) for way in offered)}."
        )
    if config.precision == "INT8" and not source.weight_bits:
        raise UsageError(
            f"--precision INT8: {source.path} has no trained INT8 file. Train with --qat."
        )
    return fitting[:1]


def _open(config: ServingConfig, group: ProcessGroup, source: Weights, way: Way) -> Predictor:
    prefix, is_int8 = source.path / source.architecture, way.precision == "INT8"
    if way.engine == "paddle":
        return engines.paddle_predictor(prefix, group.gpu)
    if way.engine == "onnxruntime" and is_int8:
        return engines.onnx_predictor(prefix, int8.SUFFIX, source.weight_bits or 8)
    if way.engine == "onnxruntime":
        return engines.onnx_predictor(prefix)
    if paddle.device.cuda.get_device_capability(group.gpu) < (7, 5):
        raise UsageError(f"TensorRT needs Turing or later, not {group.device_name}. Use Paddle.")
    if not machine.find_version("onnxruntime-gpu"):
        if launch.build().cuda != 13:
            raise UsageError("TensorRT needs the CUDA 13 build, and so driver 580. Use Paddle.")
        extras.require(FOLDER / "requirements-tensorrt.txt", "TensorRT")
    graph = onnx.load(way.file(source))
    graph = int8.for_tensorrt(graph) if is_int8 else graph
    options = tensorrt_options(config, way.precision, source.sha256)
    return engines.tensorrt_predictor(graph.SerializeToString(), options)


def tensorrt_options(config: ServingConfig, precision: str, digest: str) -> dict[str, Any]:
    largest = max(config.compare or (config.batch_size,))
    shapes = {n: "data:" + "x".join(map(str, config.batch_shape(n))) for n in (1, largest)}
    options = {
        "device_id": config.gpu,
        "trt_max_workspace_size": config.workspace_size,
        "trt_min_subgraph_size": config.min_subgraph_size,
        "trt_fp16_enable": precision != "FP32",
        "trt_int8_enable": precision == "INT8",
        "trt_sparsity_enable": True,
        # One engine for every batch, so that a short last one builds no other.
        "trt_profile_min_shapes": shapes[1],
        "trt_profile_opt_shapes": shapes[largest],
        "trt_profile_max_shapes": shapes[largest],
    }
    if config.use_static:  # onnxruntime would reuse the engine of other weights
        # TensorRT fills the folder itself, when it builds the engine.
        folder = cache.entry("tensorrt", (digest, precision, largest), lambda _folder: None)
        options |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(folder)}
    return options


def _steps(config: ServingConfig, batch: int, predict: Predictor) -> Iterator[object]:
    images = np.random.default_rng(config.seed).standard_normal(
        config.batch_shape(batch), dtype=np.float32
    )
    while True:
        yield predict(images)


def _score(
    config: ServingConfig,
    group: ProcessGroup,
    source: Weights,
    log: Log,
    way: Way,
    predict: Predictor,
) -> None:
    """Evaluate and time an engine. Latency is its own; throughput includes the wait for images."""
    val = classification.load_for_scoring(config, group, source.manifest, source.outputs).val
    warming = _steps(config, config.batch_size, predict)
    timing.time_steps(warming, config.benchmark_warmup_steps, wait=lambda: None)
    plan = order.evaluation_batches(len(val), config.batch_size, rank=0, world=1)
    loader, meter, seconds = (
        Loader(config.for_loader(), group),
        ClassificationMetrics(val.labels),
        [],
    )
    with log.progress("scoring", len(val)):
        started = time.perf_counter()
        for batch in loader.batches(val, plan):
            images, before = batch.images.numpy(), time.perf_counter()
            logits = predict(images)
            seconds.append(time.perf_counter() - before)
            meter.add(batch.items, logits)
            log.advance(len(images))
        throughput = len(val) / (time.perf_counter() - started)
    accuracy = meter.scores()["top1"]
    full = seconds[: max(1, len(val) // config.batch_size)]
    _report(
        config,
        log,
        source,
        way,
        config.batch_size,
        full,
        {"throughput": throughput, "accuracy": accuracy},
    )
    log.info(f"top1 {accuracy:.4f} on {len(val)} images of {val.root}")


def _report(
    config: ServingConfig,
    log: Log,
    source: Weights,
    way: Way,
    batch: int,
    seconds: list[float],
    found: dict[str, float],
) -> None:
    latency, size = summarise_latency(seconds), way.file(source).stat().st_size
    log.info(
        f"{way.engine:12}{way.precision:>10}{size / 1e6:9.1f}{batch:7}{found['throughput']:10.1f}"
        + "".join(f"{latency[f'latency_p{q}']:9.1f}" for q in (50, 90, 99))
    )
    record = {**way._asdict(), "batch_size": batch, "file_bytes": size, **found}
    record |= {f"eval_{name}": value for name, value in latency.items()}
    log.record([], record, line="" if config.compare else None)
