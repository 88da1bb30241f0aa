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
from paddle_resnet.deploy.weight_loader import Weights
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import precision
from paddle_resnet.engine.meters import Clock, keyed
from paddle_resnet.engine.profiler import Profiler
from paddle_resnet.modeling import resnet

Classifier = Callable[[paddle.Tensor], NDArray[Any]]  # from images to logits


def classifier(config: Config, network: resnet.ResNet, features: bool = False) -> Classifier:
    def classify(images: paddle.Tensor) -> NDArray[Any]:
        network.eval()
        with paddle.no_grad(), precision.autocast(config):
            outputs = network.features(images) if features else network(images)
            return np.asarray(outputs.astype("float32").numpy())

    return classify


def frozen(
    config: Config, group: ProcessGroup, network: resnet.ResNet, features: bool = False
) -> Classifier:
    """Return the network as it is now, for one pass over a split.

    Such passes are most of a transfer's time on a CPU, where only Paddle's inference has oneDNN.
    """
    if not (config.fit_classifier and group.gpu is None and group.size == 1):
        return classifier(config, network, features)
    predictor = exporting.as_predictor(config, network.weights(), features)
    return lambda images: predictor(images.numpy())


def open_classifier(config: Config, group: ProcessGroup, source: Weights) -> Classifier:
    if source.is_export:
        if config.amp:
            raise UsageError(
                "--amp has no effect on an export, whose precision is fixed. Leave it out."
            )
        prefix = source.path / source.architecture
        if source.weight_bits:
            group.info(f"Using {prefix.name}{int8.SUFFIX}, in onnxruntime on the CPU")
            predictor = engines.onnx_predictor(prefix, int8.SUFFIX, source.weight_bits)
        else:
            predictor = engines.paddle_predictor(prefix, group.gpu)
        return lambda images: predictor(images.numpy())
    network = resnet.create(config, source.outputs, weight_loader.fit(config, source.weights))
    precision.cast_network(config, network)
    return classifier(config, network)


def evaluate(
    config: Config,
    group: ProcessGroup,
    classify: Classifier,
    loader: Loader,
    val: Split,
    log: Log,
    epoch: int = 0,
) -> tuple[ClassificationMetrics, dict[str, float]]:
    """Evaluate on the validation split.

    Returns each example's result, and the scores with the speed.
    """
    meter, clock, profiler = (
        ClassificationMetrics(val.labels),
        Clock(),
        Profiler(group.gpu is not None),
    )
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
            latest = meter.add(batch.items, logits)
            log.advance(len(batch.items) * group.size, latest["loss"])
            if step % config.print_interval == 0:
                times = clock.lap(step, config.batch_size * group.size)
                log.record([epoch, step], keyed("val", latest | times))
    meter.table = group.all_reduce_sum(meter.table)
    scores = meter.scores() | clock.total(len(val))
    log.record([epoch], keyed("val", scores))
    return meter, scores
