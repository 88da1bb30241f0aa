"""A linear probe: an epoch that fits the classifier alone, to features that are computed once.

Without --calibrate it is the logistic regression that the apps share. With it, it is a ridge
regression that is cross-validated. The calibration split is a part of the training images that
gets no gradient steps, so it can still judge a backbone that has been fine-tuned.
"""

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
from pytorch_fixres_npu.modeling.objective import compute_loss_and_top1
from pytorch_fixres_npu.modeling.ridge import Floats


def _make_batch_extractor(
    config: Config, group: ProcessGroup, network: Any, log: Log
) -> linear_probe.FeatureExtractor:
    """Return a function that yields this rank's features of a split, under the test transform."""
    device = group.device
    normalise = Augment(device.layout, config.mean, config.std).to(device.place)
    # Ridge regression does not mind the rounding.
    uses_bfloat16 = config.calibrate and device.dtype(config) == torch.bfloat16

    @torch.no_grad()
    def extract(split: Split) -> Iterator[tuple[list[int], NDArray[Any]]]:
        samples = order.list_evaluation_batches(
            len(split), config.batch_size, group.rank, group.size
        )
        network.eval()
        with (
            networks.record_features(config.model, network) as get_features,
            log.progress("features", len(split)),
        ):
            for batch in Loader(config, group, split).batches(samples):
                with torch.autocast(device.kind, torch.bfloat16, enabled=uses_bfloat16):
                    network(normalise(batch.pixels))
                log.advance(len(batch.items) * group.size)
                yield batch.items.tolist(), get_features().cpu().numpy()

    return extract


def make_extractor(
    config: Config, group: ProcessGroup, network: Any, log: Log
) -> Callable[[Split], Floats]:
    """Return a function from a split to all its features. Every rank must call that function."""
    extract = _make_batch_extractor(config, group, network, log)
    return lambda split: linear_probe.gather_features(group, extract, split).astype(np.float32)


def fit_classifier(state: State, epoch: int, log: Log) -> dict[str, float]:
    """Fit the network's classifier, and return its training scores.

    "check_score" among them is its score on images that it was not fitted to.
    """
    trainer = state.trainer
    if trainer.config.calibrate:
        return _fit_ridge_on_main_rank(state, epoch, log)
    extract = _make_batch_extractor(trainer.config, trainer.group, trainer.network, log)
    probe = linear_probe.fit_to_data(trainer.config, trainer.group, state.data, extract, epoch)
    networks.set_classifier(trainer.config.model, trainer.network, probe.weight, probe.bias)
    return probe.scores


def _fit_ridge_on_main_rank(state: State, epoch: int, log: Log) -> dict[str, float]:
    """Compute the features on all ranks, fit on rank 0, and give every rank the classifier."""
    started = time.perf_counter()
    trainer = state.trainer
    group = trainer.group
    sample = _sample_with_features(state, epoch, log)
    assert sample.features is not None
    # The other ranks leave these at zero, so a sum over the ranks hands on rank 0's values.
    weight_and_bias = np.zeros((len(state.data.classes), sample.features.shape[1] + 1))
    scores: dict[str, float] = {}
    with watchdog.suspend_timeout():
        if group.is_main:
            classifier, scores = _fit_ridge(state, sample, epoch, log)
            weight_and_bias[:] = np.column_stack([classifier.weight, classifier.bias])
        group.barrier()
    weight_and_bias = group.all_reduce_sum(weight_and_bias)
    check_score = group.all_reduce_sum(np.array([scores.get("check_score", 0.0)]))[0]
    networks.set_classifier(
        trainer.config.model, trainer.network, weight_and_bias[:, :-1], weight_and_bias[:, -1]
    )
    speed = len(sample) / (time.perf_counter() - started)
    return scores | {"check_score": float(check_score), "ips": speed}


def _sample_with_features(state: State, epoch: int, log: Log) -> Split:
    """Return the images to fit to, with their features.

    They are all training images or, of a large set, a sample and the calibration split.
    """
    trainer = state.trainer
    train = state.data.train
    if epoch == 0 and train.features is not None:  # the plan has computed them
        return train
    sample = linear_probe.draw_sample(train, trainer.config.seed)
    calibration_split = state.data.calibration_split
    if sample is not train and calibration_split:
        sample = train.subset(np.isin(train.files, [*sample.files, *calibration_split.files]))
    extract = make_extractor(trainer.config, trainer.group, trainer.network, log)
    return replace(sample, features=extract(sample))


def _fit_ridge(
    state: State, sample: Split, epoch: int, log: Log
) -> tuple[ridge.Linear, dict[str, float]]:
    """Return the classifier and its scores.

    A run's first fit also sets `state.suspects`. Its last fit takes in the calibration split, is
    calibrated on held-out outputs, and sets `state.confidence`.
    """
    config = state.trainer.config
    data = state.data
    features = np.asarray(sample.features)
    classes = len(data.classes)
    is_first_fit = epoch == 0
    is_last_fit = epoch + 1 == config.epochs
    calibration_files = data.calibration_split.files if data.calibration_split else []
    is_calibration = np.isin(sample.files, calibration_files)

    if is_first_fit or not is_calibration.any():
        held_out = cross_validation.cross_validate(config, sample, features, classes, log)
    if is_first_fit:
        state.suspects = suspects.find(config, sample, held_out, data.classes)
    if is_calibration.any():  # the backbone has learnt the other images, or is about to
        folds = [is_calibration]
        held_out = cross_validation.predict_folds(config, sample, features, classes, folds, log)

    is_fitted = np.ones(len(sample), bool) if is_last_fit else ~is_calibration
    inputs = features[is_fitted]
    targets = sample.targets(classes)[is_fitted]
    classifier = ridge.fit(inputs, targets, balanced=cross_validation.is_balanced(config))
    if is_last_fit:
        classifier = classifier.rescale(1, held_out.logit_adjustment)
        outputs = held_out.outputs + held_out.logit_adjustment
        scaling = calibration.fit_scaling(outputs, held_out.targets, multi_label=config.multi_label)
        centres = cross_validation.compute_centres(features, sample)
        state.confidence = cross_validation.fit_confidence(config, held_out, centres, scaling)
    else:
        scaling = calibration.choose_default_scaling(classes, multi_label=config.multi_label)
    classifier = classifier.rescale(scaling.scale, scaling.shift)

    logits = torch.from_numpy(classifier(inputs))
    loss, top1 = compute_loss_and_top1(
        logits, torch.from_numpy(targets).float(), multi_label=config.multi_label
    )
    scores = {"loss": float(loss), "top1": float(top1), "check_score": held_out.score(config)}
    return classifier, scores
