"""The images that --data names: CIFAR-10's files, or folders of classes."""

from dataclasses import replace
from typing import Any

from common.data import classification
from common.data.image_folders import VAL_NAMES, ImageData
from common.errors import UsageError
from common.protocols import ProcessGroup
from mindspore_slb.config import Config
from mindspore_slb.dataloading import cifar


def with_transforms(config: Config) -> Config:
    """Resolve --transforms auto by the kind of data."""
    if config.transforms != "auto":
        return config
    is_cifar = config.data is not None and cifar.is_in(config.data)
    chosen, expected = "cifar10" if is_cifar else "imagenet", config.expected
    if expected and expected.settings["transforms"] == "auto":  # so that this is no departure
        expected = replace(expected, settings=expected.settings | {"transforms": chosen})
    return replace(config, transforms=chosen, expected=expected)


def load_for_training(config: Config, group: ProcessGroup, scoring: bool = True) -> ImageData:
    assert config.data
    if cifar.is_in(config.data):
        return _cifar(config, group, config.class_num, training=True)
    # The reference is given one split's folder.
    if config.data.name.lower() == "train" and config.data.is_dir():
        siblings = {path.name.lower() for path in config.data.parent.iterdir() if path.is_dir()}
        if siblings & set(VAL_NAMES):
            config = replace(config, data=config.data.parent)
    return classification.load_images(config, group, scoring=scoring)


def load_for_evaluation(
    config: Config, group: ProcessGroup, manifest: dict[str, Any], outputs: int
) -> ImageData:
    assert config.data
    if config.class_num not in (None, outputs):
        raise UsageError(f"--class-num is {config.class_num}; the network has {outputs} outputs.")
    if cifar.is_in(config.data):
        return _cifar(config, group, outputs, training=False)
    return classification.load_validation_images(config, group, manifest, outputs)


def _cifar(config: Config, group: ProcessGroup, outputs: int | None, training: bool) -> ImageData:
    assert config.data
    if config.train_labels or config.val_labels or config.val_fraction or config.classes:
        flags = "--train-labels, --val-labels, --val-fraction and --classes"
        raise UsageError(f"{flags} have no effect on CIFAR-10's files. Leave them out.")
    is_train = config.eval_split == "train"
    images = cifar.read(config.data, training or is_train, config.skip_bad_files)
    images = replace(images, val=images.train) if is_train else images
    for note in images.notes:
        group.info(note)
    count = len(images.classes)
    if (outputs or count) < count:
        raise UsageError(
            f"the network has {outputs} outputs and {config.data} has {count} classes."
        )
    unused = [f"(unused {index})" for index in range(count, outputs or count)]
    return replace(images, classes=images.classes + unused)
