"""The measurements behind the plan of --budget, which the main rank makes alone.

The *heads* are two small classifiers on the backbone: one reads pooled features, and one reads each
patch. A *trial* is their cross-validation at one size, and their *error* is 1 minus its score,
without the images that seem to be labelled wrongly.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from PIL.Image import Transpose

from common import settings
from common.images.splits import ImageData
from common.images.tuning import calibration_split, invariance
from common.logging import Log
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import head_fitting, plan_rules, scores, suspects
from pytorch_fixres_npu.engine.extraction import Extractor, can_grow
from pytorch_fixres_npu.engine.head_fitting import Trial

_LEAST_GAIN = 0.1  # the share of the loss that a larger size must remove, for the next to be tried


@dataclass
class Plan:
    """What planning has found, besides the settings. Only the main rank has it all."""

    reasons: list[str] = field(default_factory=list)  # the decisions and their causes, as sentences
    trial: Trial | None = None  # of the heads at the chosen size

    def note(self, group: ProcessGroup, reason: str) -> None:
        self.reasons.append(reason)
        group.info(reason)

    def take_trial(self) -> Trial | None:
        """Return the trial and forget it, since its features may take gigabytes."""
        trial = self.trial
        self.trial = None
        return trial


class Findings(NamedTuple):
    """What the main rank has measured, as numbers that it can send to the others."""

    size: float = 0
    error: float = 0
    is_local: float = 0  # whether the patch head has beaten the pooled head
    can_spare_images: float = 0  # whether some can be kept out of fine-tuning, to judge it by
    may_flip: float = 0
    may_flip_vertically: float = 0
    may_crop: float = 0

    @property
    def error_to_mend(self) -> float:
        """The error that fine-tuning may go after. It is not tried where it cannot be judged."""
        return self.error if self.can_spare_images else 0


class Search:
    """Tries the heads at rising sizes, and notes what it finds in the plan `outcome`."""

    def __init__(
        self, config: Config, group: ProcessGroup, data: ImageData, backbone: Any, outcome: Plan
    ) -> None:
        self._config = config
        self._group = group
        self._data = data
        self._backbone = backbone
        self._outcome = outcome
        self._has_accelerator = group.device.kind != "cpu"

    def _make_extractor(self, size: int) -> Extractor:
        config = replace(self._config, image_size=size)
        return Extractor(config, self._group, self._backbone, Log(), uses_cache=True)

    def _try_size(self, size: int) -> Trial:
        """Cross-validate the heads on images of that size, and note their scores."""
        config = self._config
        train = self._data.train
        extractor = self._make_extractor(size)
        sample = extractor.draw_affordable_sample(train)
        features = extractor.extract(sample)
        widths = extractor.measure_pooled_widths()
        classes = len(self._data.classes)
        trial = head_fitting.try_heads(config, sample, features, widths, classes, Log())
        images = "the" if sample is train else f"{len(sample)} of the"
        listed = ", ".join(f"{score:.3f} with {mix.name}" for mix, score in trial.scores.items())
        self._outcome.note(
            self._group,
            f"At {size} px, cross-validation on {images} training images gives a "
            f"{scores.name_lead_score(config)} of {listed}.",
        )
        return trial

    def _choose_size(self, sizes: list[int]) -> tuple[int, Trial]:
        """Return the size to train at, and the heads' trial at that size.

        The `sizes` are tried from the smallest up, while the error is high and each step gains.
        """
        config = self._config
        note = partial(self._outcome.note, self._group)
        budget = max(1, plan_rules.scale_budget(config, has_accelerator=self._has_accelerator))
        size = sizes[0]
        trial = self._try_size(size)
        for larger_size in sizes[1:]:
            error = suspects.measure_error_without_slips(config, trial.held_out)
            if error * budget <= plan_rules.ERROR_FOR_LARGER_SIZE:
                note("Apart from doubtful labels, that leaves little for a larger size to gain.")
                break
            if not can_grow(trial.features, len(self._data.classes), (larger_size / size) ** 2):
                note("With so many classes, the features of a larger size would not fit in memory.")
                break
            note("The error is still high and the images have the pixels for a larger size.")
            larger_trial = self._try_size(larger_size)
            # The loss decides, since on few images a score is too coarse.
            loss = trial.held_out.measure_loss(config)
            gain = loss - larger_trial.held_out.measure_loss(config)
            if gain <= 0:
                note(f"The larger size gains nothing, so the run keeps {size} px.")
                break
            size = larger_size
            trial = larger_trial
            if gain < _LEAST_GAIN * loss:
                note("The gain is too small to try a still larger size.")
                break
        note(f"At {size} px, the probabilities are best with {trial.mix.name}.")
        return size, trial

    def _test_augmentation(self, size: int, trial: Trial) -> dict[str, bool]:
        """Return which flips and crops keep the labels. What the user has chosen is not tested."""
        config = self._config
        given = settings.get_given_names(config)
        # The images, their features in the backbone's last layer, and a function that computes
        # those features for altered images.
        inputs = (
            trial.sample,
            trial.features.last.numpy(),
            self._make_extractor(size).compute_last,
        )
        self._group.info("Trying whether mirrored and cropped images keep their classes")
        results = {}
        if "flip" not in given:
            results["may_flip"] = invariance.may_mirror(*inputs)
        if "flip_vertical" not in given:
            upside_down = Transpose.FLIP_TOP_BOTTOM
            results["may_flip_vertically"] = invariance.may_mirror(*inputs, flip=upside_down)
        if "crop_scale" in given:
            # The user's smallest crop, as a share of the image's area, says whether there are
            # crops.
            results["may_crop"] = config.crop_scale[0] < 1
        elif not config.multi_label:  # a crop could cut one of several labelled things away
            results["may_crop"] = invariance.may_crop(*inputs)
        return results

    def run(self, sizes: list[int]) -> Findings:
        """Choose one of the `sizes` and, if fine-tuning will follow, test its augmentations."""
        size, trial = self._choose_size(sizes)
        self._outcome.trial = trial
        is_local = trial.scores.get(head_fitting.PATCHES, 0) > trial.scores[head_fitting.POOLED]
        spared = calibration_split.hold_out(self._config, self._data).is_calibration
        error = suspects.measure_error_without_slips(self._config, trial.held_out)
        findings = Findings(size, error, is_local, can_spare_images=spared is not None)
        effort = plan_rules.choose_effort(
            self._config,
            len(self._data.train),
            findings.error_to_mend,
            has_accelerator=self._has_accelerator,
            is_local=is_local,
        )
        if not settings.resolve(self._config, plan=effort).gradient_epochs:
            return findings
        return findings._replace(**self._test_augmentation(size, trial))
