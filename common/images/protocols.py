"""What the code for images needs of a classifier's configuration."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from common.images.transform import Transform
from common.protocols import RunConfig


@dataclass(frozen=True, init=False, match_args=False)
class ClassifierConfig(RunConfig, Protocol):
    model: str
    image_size: int
    pretrained: str | None
    classes: Path | None
    train_labels: Path | None
    val_labels: Path | None
    label_column: str | None
    val_fraction: float | None
    eval_split: str
    split_column: str | None
    uncertain_labels: str | None
    group_similar: bool
    alpha: str | None
    pixel_range: tuple[float, float] | None
    seed: int
    int8: bool
    flip: bool
    check_augmentation: bool | None
    whole_picture: bool
    keep_probe: bool
    crop_scale: tuple[float, float]

    @property
    def multi_label(self) -> bool | None: ...

    @property
    def num_of_class(self) -> int | None: ...

    @property
    def fit_classifier(self) -> bool | None: ...

    @property
    def class_balanced(self) -> bool: ...

    @property
    def test_transform(self) -> Transform: ...


@dataclass(frozen=True, init=False, match_args=False)
class TuningConfig(ClassifierConfig, Protocol):
    batch_size: int
    lr: float
    budget: float | None
    frozen_stages: int
    freeze_bn: bool
    train_size: int | None
    mixup: float
    cutmix: float
    trivial_augment: bool
    random_erasing: float
    ema_decay: float

    @property
    def gradient_epochs(self) -> range:
        """The epochs that the optimiser runs. In the others, the classifier alone is fitted."""


AnyClassifierConfig = TypeVar("AnyClassifierConfig", bound=ClassifierConfig)
