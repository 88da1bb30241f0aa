"""Evaluating a network on the validation images, each exactly once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from common.data import order
from common.errors import RunError, UsageError
from common.images.results.scoring import ClassificationMetrics
from common.images.splits import Split
from common.logging import Log
from paddle_resnet.config import Config
from paddle_resnet.dataloading.loader import Loader
from paddle_resnet.deploy import engines, exporting, int8, weight_loader
from paddle_resnet.deploy.weight_loader import WeightSource
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import precision
from paddle_resnet.engine.meters import EpochTimer, format_for_log
from paddle_resnet.engine.profiler import Profiler
from paddle_resnet.modeling import resnet

# From a batch of images to its logits or, if it was made with `features`, to its pooled features.
Classifier = Callable[[paddle.Tensor], NDArray[Any]]


def _wrap_network(config: Config, network: resnet.ResNet, *, features: bool) -> Classifier:
    """Return a classifier that runs the network itself, in evaluation mode."""

    def classify(images: paddle.Tensor) -> NDArray[Any]:
        network.eval()
        with paddle.no_grad(), precision.autocast(config):
            outputs = network.forward_features(images) if features else network(images)
            return np.asarray(outputs.astype("float32").numpy())

    return classify


def create_classifier(
    config: Config, group: ProcessGroup, network: resnet.ResNet, *, features: bool = False
) -> Classifier:
    """Return a classifier with the network's present weights, for one pass over a split.

    With --fit-classifier such passes take most of the time. On a CPU they then go through Paddle
    Inference, which is faster since only it has oneDNN.

    With `features`, the classifier returns the pooled features instead of the logits.
    """
    if config.fit_classifier and not group.has_gpu and group.size == 1:
        return exporting.create_cpu_predictor(config, network.copy_weights(), features=features)
    return _wrap_network(config, network, features=features)


def open_classifier(config: Config, group: ProcessGroup, source: WeightSource) -> Classifier:
    """Return a classifier with stored weights. An export runs in the engine that serves it."""
    if not source.is_export:
        weights = weight_loader.fit_input_channels(config, source.weights)
        network = resnet.create(config, source.output_count, weights)
        precision.cast_network(config, network)
        return _wrap_network(config, network, features=False)

    if config.amp:
        raise UsageError(
            "--amp has no effect on an export, whose precision is fixed. Leave it out."
        )
    prefix = source.path / source.architecture
    # Only a network that was trained with --qat has `weight_bits`, and an INT8 file.
    if source.weight_bits:
        group.info(f"Using {prefix.name}{int8.SUFFIX}, in onnxruntime on the CPU")
        return engines.open_in_onnxruntime(prefix, int8.SUFFIX, source.weight_bits)
    return engines.open_in_paddle(prefix, group.gpu)


def evaluate(
    config: Config,
    group: ProcessGroup,
    classify: Classifier,
    loader: Loader,
    split: Split,
    log: Log,
    epoch: int = 0,
) -> tuple[ClassificationMetrics, dict[str, float]]:
    """Classify a split, which the ranks share among them, and log its scores as "val".

    Return each image's result, and the scores together with the speed.
    """
    meter = ClassificationMetrics(split.labels)
    timer = EpochTimer()
    profiler = Profiler(on_gpu=group.has_gpu)
    samples = order.list_evaluation_batches(len(split), config.batch_size, group.rank, group.size)
    batches = timer.time_batches(loader.load_batches(split, samples))
    with log.progress("evaluating", len(split)):
        for step, batch in enumerate(batches):
            with profiler.mark_step(step, "Evaluation"):
                logits = classify(batch.images)
            if not np.isfinite(logits).all():
                raise RunError(
                    "the network's outputs are not finite, so its training has diverged; earlier "
                    "checkpoints are kept. Start a run with a lower --lr."
                )
            batch_scores = meter.add(batch.items, logits)
            log.advance(len(batch.items) * group.size, batch_scores["loss"])
            steps_done = step + 1
            if steps_done % config.print_interval == 0:
                times = timer.end_lap(steps_done, config.batch_size * group.size)
                log.record([epoch, steps_done], format_for_log("val", batch_scores | times))
    meter.table = group.all_reduce_sum(meter.table)  # each rank has filled its own images' rows
    scores = meter.scores() | timer.end_epoch(len(split))
    log.record([epoch], format_for_log("val", scores))
    return meter, scores
