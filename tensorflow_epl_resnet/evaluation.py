"""Scoring a network on the validation images, each exactly once, also with a split classifier."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from common import classification, order, report, runs, settings
from common.checkpoints import Stored
from common.errors import UsageError
from common.image_folders import Split
from common.log import Log
from common.metrics import Tally
from common.order import Sample
from tensorflow_epl_resnet import APP, PACKAGES, exporting, loader, model, parallel, sources, state
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.parallel import shards
from tensorflow_epl_resnet.runtime import Group

Rank = Callable[[tf.Tensor, tf.Tensor], Any]  # from images and labels to best classes and losses


def _ranking(backbone: model.Backbone, classifier: parallel.Classifier) -> Rank:
    def rank(images: tf.Tensor, labels: tf.Tensor) -> Any:
        return classifier.best_and_losses(backbone(images), labels)

    compiled: Rank = tf.function(rank, autograph=False)
    return compiled


def of_trainer(config: Config, trainer: parallel.Trainer) -> Callable[[], Rank]:
    """Gives a function for the weights that the trainer has at that time."""
    backbone = model.in_float32(config) if config.amp_level else trainer.model
    rank = _ranking(backbone, trainer.loss)

    def current() -> Rank:
        if backbone is not trainer.model:
            backbone.set_weights(trainer.model.get_weights())
        return rank

    return current


def _of_source(config: Config, source: Stored) -> Rank:
    if not sources.is_export(source):
        network = model.create(config, len(source.manifest["classes"]))
        shards.restore(sources.prefix(source), shards.weight_entries(*network))
        return _ranking(*network)
    if config.split:
        raise UsageError("--split has no effect on an export, which is whole. Leave it out.")
    classify = exporting.open_export(source.folder)

    def rank(images: tf.Tensor, labels: tf.Tensor) -> Any:
        logits = classify(images)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        return tf.math.top_k(logits, min(5, logits.shape[1])).indices, losses

    return rank


def in_step(config: Config, group: Group, split: Split) -> Iterator[tuple[list[int], Any, Any]]:
    """This worker's items, pixels and labels. Filling makes all workers' batches alike."""
    size = min(config.batch_size, len(split))
    plan = order.evaluation_batches(len(split), size, group.rank, group.size)
    plan += [[]] * (order.steps_per_epoch(len(split), size, group.size) - len(plan))
    filled = [sample for own in plan for sample in own + [Sample(0)] * (size - len(own))]
    for own, (pixels, labels) in zip(
        plan, loader.batches(config, split, filled, size), strict=True
    ):
        yield [sample.item for sample in own], pixels, labels


def score(config: Config, group: Group, rank: Rank, val: Split, log: Log) -> Tally:
    tally = Tally(val.labels)
    with log.progress("evaluating", len(val)):
        for items, pixels, labels in in_step(config, group, val):
            best, losses = (part.numpy()[: len(items)] for part in rank(pixels, labels))
            if not np.isfinite(losses).all():
                raise state.diverged("the network's outputs are")
            if items:
                log.advance(len(items) * group.size, tally.add_ranked(items, best, losses)["loss"])
    tally.table = group.sum(tally.table)
    return tally


def eval_command(config: Config, group: Group) -> None:
    started = time.perf_counter()
    config, source = sources.load(config, group.say)
    manifest = source.manifest
    config = classification.with_data_of_run(config, group, sources.prefix(source), manifest)
    images = classification.load_for_scoring(config, group, manifest, len(manifest["classes"]))
    with runs.scoring(config, APP, group.leads) as out:
        log = Log(out / runs.LOG if out else None, active=group.leads)
        log.record("PARAMETER", settings.plain(config), line="")
        log.say(f"Evaluating {source.folder} on {len(images.val)} images of {images.val.root}")
        tally = score(config, group, _of_source(config, source), images.val, log)
        log.record([], {f"val.{name}": value for name, value in tally.scores().items()})
        summary = runs.summarise(
            config,
            APP,
            PACKAGES,
            device=group.device,
            processes=group.size,
            warnings=group.warnings,
            sizes={"val": len(images.val)},
            metrics=tally.scores(),
            samples=len(images.val),
            seconds=time.perf_counter() - started,
            weights_sha256=manifest["weights_sha256"],
            trained=False,
        )
        if out:
            sections = report.classifier_sections(tally, images.val, images.classes)
            runs.write_result(out, summary, None, sections)
    log.say(runs.describe(summary))
