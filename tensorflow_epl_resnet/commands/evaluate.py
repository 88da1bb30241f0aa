"""The eval command."""

from functools import partial
from typing import Any

import tensorflow as tf

from common import settings
from common.checkpoints import Checkpoint
from common.errors import UsageError
from common.images.results import class_report
from common.run.evaluation_run import EvaluationRun
from tensorflow_epl_resnet import APP, PACKAGES, resolve
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.deploy import exporting, weight_loader
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup
from tensorflow_epl_resnet.engine import evaluation
from tensorflow_epl_resnet.engine.evaluation import Rank
from tensorflow_epl_resnet.modeling import resnet
from tensorflow_epl_resnet.parallel import shards


def _of_source(config: Config, source: Checkpoint) -> Rank:
    if not weight_loader.is_export(source):
        network = resnet.create(config, len(source.manifest.classes))
        shards.restore(weight_loader.prefix(source), shards.weight_entries(*network))
        return evaluation.ranking_function(*network, with_confidence=True)
    if config.split:
        raise UsageError("--split has no effect on an export, which is whole. Leave it out.")
    classify = exporting.open_export(source.folder)

    def rank(images: tf.Tensor, labels: tf.Tensor) -> Any:
        logits = classify(images)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        best = tf.math.top_k(logits, min(5, logits.shape[1])).indices
        return best, losses, tf.reduce_max(tf.nn.softmax(logits), 1)

    return rank


def evaluate(request: Config, group: ProcessGroup) -> None:
    run = EvaluationRun(APP, PACKAGES, group)
    config, images, source = resolve.for_evaluation(request, group)
    manifest = source.manifest
    run.note(images)
    with run.open(config) as log:
        log.record("PARAMETER", settings.to_dict(config), line="")
        log.info(f"Evaluating {source.folder} on {len(images.val)} images of {images.val.root}")
        meter = evaluation.evaluate(config, group, _of_source(config, source), images.val, log)
        log.record([], {f"val.{name}": value for name, value in meter.scores().items()})
        sections = partial(class_report.build_sections, meter, images.val, images.classes)
        result = run.finish(meter.scores(), len(images.val), manifest.weights_sha256, sections)
    log.info(result)
