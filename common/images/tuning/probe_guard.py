"""--keep-probe: a run ends with its linear probe if fine-tuning has made the network worse.

A part of the training images decides, so that the validation score stays unbiased.
"""

from collections.abc import Callable

from common.checkpoints import Checkpoint
from common.images.protocols import ClassifierConfig
from common.images.results.scoring import ClassificationMetrics
from common.images.splits import ImageData, Split
from common.images.tuning import calibration_split
from common.run.training_run import TrainingRun

_MARGIN_IMAGES = 1.5  # a difference of one image is chance


def hold_out_if_needed(config: ClassifierConfig, data: ImageData) -> ImageData:
    """Return the data with a calibration split, if --keep-probe will have something to decide."""
    is_guarded = config.keep_probe and config.fit_classifier and config.epochs > 1
    return calibration_split.hold_out(config, data) if is_guarded else data


def find_better_probe(
    run: TrainingRun,
    data: ImageData,
    last_tuned_epoch: int,
    evaluate: Callable[[Split], ClassificationMetrics],
    score: str = "top1",
    tuned: float | None = None,
) -> Checkpoint | None:
    """Return the linear probe's checkpoint if fine-tuning has ended and has done worse.

    Call this after each epoch's training. Epoch 0 is the probe. `tuned` is the present network's
    `score` on the calibration split, if the caller has it; otherwise `evaluate` computes it.

    The calibration split is the training images that neither network was fitted to.
    """
    calibration = data.calibration_split
    if not calibration:
        return None
    progress = run.progress
    if progress.next_epoch == 0:
        progress.periodic.append(0)  # so that the probe's checkpoint is not deleted
        return None
    if progress.next_epoch != last_tuned_epoch:
        return None
    if tuned is None:
        tuned = evaluate(calibration).scores()[score]
    # The probe's score on the calibration split, as epoch 0 recorded it.
    probe = progress.history[0].get("train.check_score", 0)
    gained_images = (tuned - probe) * len(calibration)
    if len(calibration) < calibration_split.MIN_IMAGES:
        # Fine-tuning seldom helps a small set, so there it must show a gain.
        is_worse = gained_images < _MARGIN_IMAGES
    else:
        is_worse = gained_images < -_MARGIN_IMAGES
    run.log.info(
        f"On {len(calibration)} training images that neither was fitted to, {score} is "
        f"{probe:.3f} for the linear probe and {tuned:.3f} after fine-tuning. "
        f"The run ends with the {'probe' if is_worse else 'fine-tuned network'}."
    )
    return run.checkpoint_of(0) if is_worse else None
