"""The images that --data names: CIFAR-10's files, or folders of classes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from common import checkpoints
from common.data import datasets
from common.errors import UsageError
from common.images import classification, sets, sources
from common.images.listing.layout import VAL_NAMES
from common.images.splits import ImageData
from common.protocols import ProcessGroup
from mindspore_slb.config import Config
from mindspore_slb.dataloading import cifar


def locate(name: str) -> Path:
    """Return the folder of a named data set, which is generated or downloaded on first use."""
    if name == "cifar10-subset":
        return datasets.subset(name, cifar.ARCHIVE, Path(__file__).with_name(f"{name}.txt"))
    return datasets.download(cifar.ARCHIVE) if name == "cifar10" else sets.locate(name)


def load_for_training(
    config: Config,
    group: ProcessGroup,
    scoring: bool = True,
    manifest: dict[str, Any] | None = None,
) -> ImageData:
    assert config.data
    if cifar.is_in(config.data):
        return _cifar(config, group, config.class_num, training=True)
    # The reference is given one split's folder.
    if config.data.name.lower() == "train" and config.data.is_dir():
        siblings = {path.name.lower() for path in config.data.parent.iterdir() if path.is_dir()}
        if siblings & set(VAL_NAMES):
            config = replace(config, data=config.data.parent)
    return classification.load_images(config, group, scoring=scoring, manifest=manifest)


def for_evaluation(
    config: Config, group: ProcessGroup, weights: Path, manifest: dict[str, Any], outputs: int
) -> tuple[Config, ImageData]:
    """Return the images to score weights on, and the config that names them."""
    config = sources.with_data_of_run(config, weights, manifest, locate)
    assert config.data
    if config.class_num not in (None, outputs):
        raise UsageError(f"--class-num is {config.class_num}; the network has {outputs} outputs.")
    if cifar.is_in(config.data):
        return config, _cifar(config, group, outputs, training=False)
    return config, classification.load_validation_images(config, group, manifest, outputs)


def _cifar(config: Config, group: ProcessGroup, outputs: int | None, training: bool) -> ImageData:
    assert config.data
    if config.train_labels or config.val_labels or config.val_fraction or config.classes:
        flags = "--train-labels, --val-labels, --val-fraction and --classes"
        raise UsageError(f"{flags} have no effect on CIFAR-10's files. Leave them out.")
    is_train = config.eval_split == "train"
    images = cifar.read(config.data, training or is_train, config.skip_bad_files)
    resumes = bool(training and config.out and checkpoints.newest_manifest(config.out))
    images = classification.divided(config, images, {}, training, len(images.val) > 0, resumes)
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
