"""An epoch that fits the classifier or the heads alone, to features that are computed once.

A network without heads gets a linear classifier: the logistic regression that the apps share or,
with --calibrate, a ridge regression that is cross-validated. The calibration split is a part of
the training images that gets no gradient steps, so it can still judge a fine-tuned backbone.

The *heads* are two small classifiers on the backbone's features. *Held-out* outputs come from a
classifier that was not fitted to those images, and a *scaling* turns them into calibrated logits.
*Suspects* are training images whose labels are probably wrong.
"""

import time
from collections.abc import Iterator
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
from pytorch_fixres_npu.engine import cross_validation, head_fitting, suspects
from pytorch_fixres_npu.engine.checkpointing import State
from pytorch_fixres_npu.engine.cross_validation import HeldOut
from pytorch_fixres_npu.engine.extraction import Extractor
from pytorch_fixres_npu.engine.head_fitting import Trial
from pytorch_fixres_npu.engine.out_of_fold import OutOfFold
from pytorch_fixres_npu.modeling import calibration, networks, ridge
from pytorch_fixres_npu.modeling.objective import compute_loss_and_top1
from pytorch_fixres_npu.modeling.ridge import Floats, Mask


def fit_classifier(state: State, epoch: int, log: Log) -> dict[str, float]:
    """Fit the network's classifier and any heads, and return the training scores.

    "check_score" among those is the score on images that were left out of the fit.
    """
    trainer = state.trainer
    if trainer.config.calibrate:
        return _fit_on_main_rank(state, epoch, log)
    extract = _make_batch_extractor(trainer.config, trainer.group, trainer.network, log)
    probe = linear_probe.fit_to_data(trainer.config, trainer.group, state.data, extract, epoch)
    networks.set_classifier(trainer.config.model, trainer.network, probe.weight, probe.bias)
    return probe.scores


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


def _fit_on_main_rank(state: State, epoch: int, log: Log) -> dict[str, float]:
    """Fit on rank 0, and give every rank the result.

    The features for heads are too large to send, so rank 0 also computes those alone.
    """
    started = time.perf_counter()
    trainer = state.trainer
    config = trainer.config
    group = trainer.group
    sample = state.data.train
    if not config.heads:
        sample = _add_calibration_split(state, linear_probe.draw_sample(sample, config.seed))
        extract = _make_batch_extractor(config, group, trainer.network, log)
        features = linear_probe.gather_features(group, extract, sample).astype(np.float32)
    scores: dict[str, float] = {}
    with watchdog.suspend_timeout():
        if group.is_main and config.heads:
            scores = _fit_heads(state, epoch, log)
        elif group.is_main:
            scores = _fit_ridge(state, sample, features, epoch, log)
        group.barrier()
    fitted_modules = networks.get_classifiers(config.model, trainer.network)
    if config.heads:
        fitted_modules.append(trainer.network.heads)
    for module in fitted_modules:
        group.broadcast_from_main(module.state_dict().values())
    # The other ranks add 0, so the sum hands on the main rank's score.
    check_score = group.all_reduce_sum(np.array([scores.get("check_score", 0.0)]))[0]
    speed = len(sample) / (time.perf_counter() - started)
    return scores | {"check_score": float(check_score), "ips": speed}


def _add_calibration_split(state: State, sample: Split) -> Split:
    """Return a sample of the training images together with the whole calibration split."""
    train = state.data.train
    calibration_split = state.data.calibration_split
    if sample is train or not calibration_split:
        return sample
    return train.subset(np.isin(train.files, [*sample.files, *calibration_split.files]))


def _mark_calibration_split(state: State, sample: Split) -> Mask:
    """Return whether each image of the `sample` belongs to the calibration split."""
    calibration_split = state.data.calibration_split
    return np.isin(sample.files, calibration_split.files if calibration_split else [])


def _calibrate(
    state: State, sample: Split, held_out: HeldOut
) -> tuple[calibration.Scaling, OutOfFold]:
    """Return the scaling that calibrates the held-out outputs, and their probabilities under it."""
    scaling, probabilities = held_out.calibrate(state.trainer.config)
    # From positions in the sample to positions in the whole training split.
    items = np.flatnonzero(np.isin(state.data.train.files, sample.files))[held_out.items]
    return scaling, OutOfFold(items, held_out.targets, probabilities)


def _keep_calibration(
    state: State, sample: Split, features: Floats, held_out: HeldOut
) -> calibration.Scaling:
    """Calibrate on the `held_out` outputs, and return the scaling from outputs to logits.

    The state keeps their probabilities, and the `Confidence` that tells unknown images.
    """
    scaling, state.out_of_fold = _calibrate(state, sample, held_out)
    centres = cross_validation.compute_centres(features, sample)
    config = state.trainer.config
    state.confidence = cross_validation.fit_confidence(config, held_out, centres, scaling)
    return scaling


def _set_classifier(
    state: State, classifier: ridge.Linear, inputs: Floats, targets: Mask
) -> dict[str, float]:
    """Give the backbone this classifier, and return its loss and top-1 on those images."""
    config = state.trainer.config
    networks.set_classifier(config.model, state.trainer.network, *classifier)
    return _score_logits(config, torch.from_numpy(classifier(inputs)), targets)


def _score_logits(config: Config, logits: torch.Tensor, targets: Mask) -> dict[str, float]:
    """Return the loss and the top-1 of logits against targets, both [images, classes]."""
    rows = torch.from_numpy(targets).float()
    loss, top1 = compute_loss_and_top1(logits, rows, multi_label=config.multi_label)
    return {"loss": float(loss), "top1": float(top1)}


def _try_heads(state: State, epoch: int, log: Log) -> Trial:
    """Return a cross-validation of the heads on the backbone as it now is.

    The one that planning made is used again if it still holds. Where the backbone has learnt the
    other training images, only the calibration split is held out.
    """
    trainer = state.trainer
    config = trainer.config
    data = state.data
    # Whether this run has fine-tuned the backbone by now. The weights of --checkpoint may have been
    # fine-tuned by an earlier run.
    is_tuned = epoch >= config.gradient_epochs.stop and bool(config.gradient_epochs)
    has_learnt_images = data.calibration_split is not None and (is_tuned or bool(config.checkpoint))
    planned_trial = state.trial
    state.trial = None  # its features may take gigabytes
    if planned_trial and not is_tuned and not has_learnt_images:
        return planned_trial
    extractor = Extractor(config, trainer.group, trainer.backbone, log, uses_cache=not is_tuned)
    sample = _add_calibration_split(state, extractor.draw_affordable_sample(data.train))
    is_unseen = _mark_calibration_split(state, sample) if has_learnt_images else None
    features = extractor.extract(sample)
    widths = extractor.measure_pooled_widths()
    classes = len(data.classes)
    return head_fitting.try_heads(config, sample, features, widths, classes, log, is_unseen)


def _fit_heads(state: State, epoch: int, log: Log) -> dict[str, float]:
    """Fit and calibrate the heads, so that the network is complete even if fine-tuning follows."""
    config = state.trainer.config
    data = state.data
    classes = len(data.classes)
    trial = _try_heads(state, epoch, log)
    sample = trial.sample
    # [images, features], the input of the backbone's own classifier.
    last = trial.features.last.numpy()
    scaling = _keep_calibration(state, sample, last, trial.held_out)
    head_fitting.set_heads(config, state.trainer.network.heads, trial, scaling)
    if epoch == 0 and state.out_of_fold:
        state.suspects = suspects.find(config, data.train, state.out_of_fold, data.classes)

    # Fine-tuning starts from the backbone's own classifier, and must not learn the calibration
    # split through it. So that classifier is fitted to the other images.
    is_calibration = _mark_calibration_split(state, sample)
    inputs = last[~is_calibration]
    targets = sample.targets(classes)[~is_calibration]
    classifier = ridge.fit(inputs, targets, balanced=cross_validation.is_balanced(config))
    default_scaling = calibration.choose_default_scaling(classes, multi_label=config.multi_label)
    scores = _set_classifier(state, classifier.rescale(*default_scaling), inputs, targets)

    held_out = trial.held_out
    if is_calibration.any():  # the images on which fine-tuning will be compared with this
        held_out = held_out.select(is_calibration[held_out.items])
    return scores | {"check_score": held_out.score(config)}


def _fit_ridge(
    state: State, sample: Split, features: Floats, epoch: int, log: Log
) -> dict[str, float]:
    """Fit the classifier of a network without heads.

    A run's first fit also sets `state.suspects`. Its last fit takes in the calibration split, and
    is calibrated on held-out outputs.
    """
    config = state.trainer.config
    data = state.data
    classes = len(data.classes)
    is_first_fit = epoch == 0
    is_last_fit = epoch + 1 == config.epochs
    is_calibration = _mark_calibration_split(state, sample)

    if is_first_fit or not is_calibration.any():
        held_out = cross_validation.cross_validate(config, sample, features, classes, log)
    if is_first_fit:
        _scaling, out_of_fold = _calibrate(state, sample, held_out)
        state.suspects = suspects.find(config, data.train, out_of_fold, data.classes)
    if is_calibration.any():  # the backbone has learnt the other images, or is about to
        folds = [is_calibration]
        held_out = cross_validation.predict_folds(config, sample, features, classes, folds, log)

    is_fitted = np.ones(len(sample), bool) if is_last_fit else ~is_calibration
    inputs = features[is_fitted]
    targets = sample.targets(classes)[is_fitted]
    classifier = ridge.fit(inputs, targets, balanced=cross_validation.is_balanced(config))
    if is_last_fit:
        # A scale of 1 and a shift: this adds to each class's output the bonus for rare classes.
        classifier = classifier.rescale(1, held_out.logit_adjustment)
        scaling = _keep_calibration(state, sample, features, held_out)
    else:
        scaling = calibration.choose_default_scaling(classes, multi_label=config.multi_label)
    scores = _set_classifier(state, classifier.rescale(*scaling), inputs, targets)
    return scores | {"check_score": held_out.score(config)}
