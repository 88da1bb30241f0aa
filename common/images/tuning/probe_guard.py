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


def hold_out_if_needed(config: ClassifierConfig, data: ImageData) -> ImageData:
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
    """Call this after each epoch's training. It may return the checkpoint to go back to.

    `tuned` is the epoch's score on the images that were set aside, if it is known already.
    """
    check, progress = data.calibration_split, run.progress
    if check and progress.next_epoch == 0:
        progress.periodic.append(0)
    if not (check and progress.next_epoch == last_tuned_epoch > 0):
        return None
    tuned = evaluate(check).scores()[score] if tuned is None else tuned
    probe = progress.history[0].get("train.check_score", 0)
    # One image is chance. Fine-tuning seldom helps a small set, so there it must show a gain.
    is_worse = (tuned - probe) * len(check) < (
        1.5 if len(check) < calibration_split.MIN_IMAGES else -1.5
    )
    run.log.info(
        f"On {len(check)} training images that neither was fitted to, {score} is {probe:.3f} for "
        f"the linear probe and {tuned:.3f} after fine-tuning. The run ends with the "
        f"{'probe' if is_worse else 'fine-tuned network'}."
    )
    return run.checkpoint_of(0) if is_worse else None
