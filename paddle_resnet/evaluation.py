"""Scoring a network on the validation images, each exactly once."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from common import classification, order, report, runs
from common.errors import RunError, UsageError
from common.image_folders import Split
from common.log import Log
from common.metrics import Tally
from paddle_resnet import (
    APP,
    PACKAGES,
    engines,
    exporting,
    int8,
    model,
    precision,
    runtime,
    sources,
)
from paddle_resnet.config import Config
from paddle_resnet.loader import Loader
from paddle_resnet.meters import Clock, keyed, log_settings
from paddle_resnet.profiler import Profiler
from paddle_resnet.runtime import Group
from paddle_resnet.sources import Source

Classifier = Callable[[paddle.Tensor], NDArray[Any]]  # from images to logits


def classifier(config: Config, network: model.ResNet) -> Classifier:
    def classify(images: paddle.Tensor) -> NDArray[Any]:
        network.eval()
        with paddle.no_grad(), precision.autocast(config):
            return np.asarray(network(images).astype("float32").numpy())

    return classify


def open_classifier(config: Config, group: Group, source: Source) -> Classifier:
    if source.is_export:
        if config.amp:
            raise UsageError(
                "--amp has no effect on an export, whose precision is fixed. Leave it out."
            )
        prefix = source.path / source.architecture
        if source.weight_bits:
            group.say(f"Using {prefix.name}{int8.SUFFIX}, in onnxruntime on the CPU")
            predictor = engines.onnx_predictor(prefix, int8.SUFFIX, source.weight_bits)
        else:
            predictor = engines.paddle_predictor(prefix, group.gpu)
        return lambda images: predictor(images.numpy())
    network = model.create(config, source.outputs, sources.fit(config, source.weights))
    precision.cast_network(config, network)
    return classifier(config, network)


def evaluate(
    config: Config,
    group: Group,
    classify: Classifier,
    loader: Loader,
    val: Split,
    log: Log,
    epoch: int = 0,
) -> tuple[Tally, dict[str, float]]:
    """Every example's result, and the scores with the speed."""
    tally, clock, profiler = Tally(val.labels), Clock(), Profiler(group.gpu is not None)
    plan = order.evaluation_batches(len(val), config.batch_size, group.rank, group.size)
    with log.progress("evaluating", len(val)):
        for step, batch in enumerate(clock.waiting_for(loader.batches(val, plan)), start=1):
            with profiler.step(step - 1, "Evaluation"):
                logits = classify(batch.images)
            if not np.isfinite(logits).all():
                raise RunError(
                    "the network's outputs are not finite, so its training has diverged; earlier "
                    "checkpoints are kept. Start a run with a lower --lr."
                )
            latest = tally.add(batch.items, logits)
            log.advance(len(batch.items) * group.size, latest["loss"])
            if step % config.print_interval == 0:
                times = clock.lap(step, config.batch_size * group.size)
                log.record([epoch, step], keyed("val", latest | times))
    tally.table = group.sum(tally.table)
    scores = tally.scores() | clock.total(len(val))
    log.record([epoch], keyed("val", scores))
    return tally, scores


def eval_command(config: Config, group: Group) -> None:
    started = time.perf_counter()
    source = sources.require(config, group.say)
    config = sources.as_trained(config, source)
    config = classification.with_data_of_run(config, group, source.path, source.manifest)
    config = runtime.with_cpu_defaults(config, group, batch_size=16)
    images = classification.load_for_scoring(config, group, source.manifest, source.outputs)
    with runs.scoring(config, APP, group.leads) as out:
        log = Log(config.report_file or (out / runs.LOG if out else None), active=group.leads)
        log_settings(log, config, start_epoch=0)
        log.say(f"Evaluating {source.path} on {len(images.val)} images of {images.val.root}")
        classify = open_classifier(config, group, source)
        tally, scores = evaluate(config, group, classify, Loader(config, group), images.val, log)
        log.record([], keyed("val", scores))
        summary = runs.summarise(
            config,
            APP,
            PACKAGES,
            device=group.device_name,
            processes=group.size,
            warnings=group.warnings,
            sizes={"val": len(images.val)},
            metrics=tally.scores(),
            samples=len(images.val),
            seconds=time.perf_counter() - started,
            weights_sha256=source.sha256,
            trained=False,
        )
        if out:
            sections = report.classifier_sections(tally, images.val, images.classes)
            runs.write_result(out, summary, None, sections)
    if config.inference_dir and group.leads:
        exporting.export(config, source, images.classes, config.inference_dir)
    log.say(runs.describe(summary))
