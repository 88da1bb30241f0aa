"""An epoch that fits the classifier alone, to features that are computed once."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from common import watchdog
from common.data import order
from common.images.splits import Split
from common.images.tuning import linear_probe
from common.logging import Log
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.augment import Augment
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import cross_validation, suspects
from pytorch_fixres_npu.engine.checkpointing import State
from pytorch_fixres_npu.modeling import calibration, networks, ridge
from pytorch_fixres_npu.modeling.objective import loss_and_top1
from pytorch_fixres_npu.modeling.ridge import Floats


def _batches(
    config: Config, group: ProcessGroup, network: Any, log: Log
) -> linear_probe.FeatureExtractor:
    """Take the features under the test transform. Ridge regression does not mind bfloat16."""
    device = group.device
    normalise = Augment(device.layout, config.mean, config.std).to(device.place)
    is_halved = config.calibrate and device.dtype(config) == torch.bfloat16

    @torch.no_grad()
    def features_of(split: Split) -> Iterator[tuple[list[int], NDArray[Any]]]:
        plan = order.evaluation_batches(len(split), config.batch_size, group.rank, group.size)
        recording = networks.recording_features(config.model, network.eval())
        with recording as latest, log.progress("features", len(split)):
            for batch in Loader(config, group, split).batches(plan):
                with torch.autocast(device.kind, torch.bfloat16, enabled=is_halved):
                    network(normalise(batch.pixels))
                log.advance(len(batch.items) * group.size)
                yield batch.items.tolist(), latest().cpu().numpy()

    return features_of


def extractor(
    config: Config, group: ProcessGroup, network: Any, log: Log
) -> Callable[[Split], Floats]:
    """Every rank calls the result, and gets the same."""
    batches = _batches(config, group, network, log)
    return lambda split: linear_probe.gather_features(group, batches, split).astype(np.float32)


def fit_classifier(state: State, epoch: int, log: Log) -> dict[str, float]:
    """Fit it, and return its training scores."""
    config, group, network = state.engine.config, state.engine.group, state.engine.network
    if not config.calibrate:
        batches = _batches(config, group, network, log)
        probe = linear_probe.fit_to_data(config, group, state.data, batches, epoch)
        networks.set_classifier(config.model, network, probe.weight, probe.bias)
        return probe.scores
    started, sample = time.perf_counter(), _with_features(state, epoch, log)
    assert sample.features is not None
    fitted = np.zeros((len(state.data.classes), sample.features.shape[1] + 1))
    scores: dict[str, float] = {}
    with watchdog.suspend_timeout():
        if group.is_main:
            classifier, scores = _cross_validated(state, sample, epoch, log)
            fitted[:] = np.column_stack(classifier)
        group.barrier()
    fitted = group.all_reduce_sum(fitted)
    check = group.all_reduce_sum(np.array([scores.get("check_score", 0.0)]))[0]
    networks.set_classifier(config.model, network, fitted[:, :-1], fitted[:, -1])
    speed = len(sample) / (time.perf_counter() - started)
    return scores | {"check_score": float(check), "ips": speed}


def _with_features(state: State, epoch: int, log: Log) -> Split:
    """Return the training pictures or, of a large set, a sample and those that are set aside."""
    trainer, train = state.engine, state.data.train
    if epoch == 0 and train.features is not None:
        return train
    sample = linear_probe.draw_sample(train, trainer.config.seed)
    if sample is not train and (check := state.data.calibration_split):
        sample = train.subset(np.isin(train.files, [*sample.files, *check.files]))
    features = extractor(trainer.config, trainer.group, trainer.network, log)(sample)
    return replace(sample, features=features)


def _cross_validated(
    state: State, sample: Split, epoch: int, log: Log
) -> tuple[ridge.Linear, dict[str, float]]:
    """The first fit finds the suspect labels, and the last one is calibrated."""
    config, data, features = state.engine.config, state.data, np.asarray(sample.features)
    classes, is_last = len(data.classes), epoch + 1 == config.epochs
    is_aside = np.isin(sample.files, data.calibration_split.files if data.calibration_split else [])
    if epoch == 0 or not is_aside.any():
        held = cross_validation.out_of_fold(config, sample, features, classes, log)
    if epoch == 0:
        state.suspects = suspects.find(config, sample, held, data.classes)
    if is_aside.any():  # the backbone has learnt the other pictures, or is about to
        held = cross_validation.held_out(config, sample, features, classes, [is_aside], log)
    rows, targets = is_last | ~is_aside, sample.targets(classes)
    classifier = ridge.fit(features[rows], targets[rows], cross_validation.balances(config))
    scaling = calibration.usual_scaling(classes, config.multi_label)
    if is_last:
        classifier = classifier.scaled(1, held.handicaps)
        outputs = held.outputs + held.handicaps
        scaling = calibration.scaling(outputs, held.targets, config.multi_label)
        centres = cross_validation.centres_of(features, sample)
        state.confidence = cross_validation.confidence_of(config, held, centres, scaling)
    logits = torch.from_numpy((classifier := classifier.scaled(*scaling))(features[rows]))
    loss, top1 = loss_and_top1(logits, torch.from_numpy(targets[rows]).float(), config.multi_label)
    return classifier, {"loss": float(loss), "top1": float(top1), "check_score": held.score(config)}
