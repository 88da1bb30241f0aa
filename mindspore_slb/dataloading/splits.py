"""The images that --data names: CIFAR-10's files, or folders of classes."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from common import checkpoints
from common.data import datasets, fingerprints
from common.data.seen import Seen
from common.errors import UsageError
from common.images import class_lists, classification, sets, sources, unseen
from common.images.index.plain_folders import VAL_NAMES
from common.images.splits import ImageData
from common.manifests import Manifest
from common.protocols import ProcessGroup
from common.run.weights import find_seen_record
from mindspore_slb.config import Config
from mindspore_slb.dataloading import cifar


def locate(name: str) -> Path:
    """Return the folder of a named data set, which is generated or downloaded on first use."""
    if name == "cifar10-subset":
        return datasets.create_subset(name, cifar.ARCHIVE, Path(__file__).with_name(f"{name}.txt"))
    return datasets.download(cifar.ARCHIVE) if name == "cifar10" else sets.locate(name)


def load_for_training(
    config: Config,
    group: ProcessGroup,
    scoring: bool = True,
    manifest: Manifest | None = None,
) -> ImageData:
    assert config.data
    if cifar.is_in(config.data):
        return _cifar(config, group, config.class_num, training=True)
    return classification.load_for_training(
        _with_both_splits(config), group, manifest, scoring=scoring
    )


def _with_both_splits(config: Config) -> Config:
    """The reference is given train/ itself, and finds the validation images beside it."""
    if config.data and config.data.name.lower() == "train" and config.data.is_dir():
        siblings = {path.name.lower() for path in config.data.parent.iterdir() if path.is_dir()}
        if siblings & set(VAL_NAMES):
            return replace(config, data=config.data.parent)
    return config


def for_early_start(command: str, config: Config) -> Config:
    """Return the config under which a command asks for an index. CIFAR-10's files need none."""
    config = sources.resolve_data_folder(config, locate) if command in ("train", "eval") else config
    if config.data and cifar.is_in(config.data):
        return replace(config, data=None, dataset=None)
    if command == "train" and config.teacher:
        config = replace(config, pretrained=str(checkpoints.open_export(config.teacher).folder))
    return _with_both_splits(config) if command == "train" else config


def for_evaluation(
    config: Config, group: ProcessGroup, weights: Path, manifest: Manifest | None, outputs: int
) -> tuple[Config, ImageData]:
    """Return the images to score weights on, and the config that names them."""
    config = sources.resolve_data_of_run(config, weights, manifest, locate)
    assert config.data
    if config.class_num not in (None, outputs):
        raise UsageError(f"--class-num is {config.class_num}; the network has {outputs} outputs.")
    if cifar.is_in(config.data):
        return config, _cifar(config, group, outputs, training=False)
    return config, classification.load_for_scoring(config, group, manifest, outputs)


def _cifar(config: Config, group: ProcessGroup, outputs: int | None, training: bool) -> ImageData:
    assert config.data
    if config.train_labels or config.val_labels or config.val_fraction or config.classes:
        flags = "--train-labels, --val-labels, --val-fraction and --classes"
        raise UsageError(f"{flags} have no effect on CIFAR-10's files. Leave them out.")
    is_train = config.eval_split == "train"
    images = cifar.read(config.data, training or is_train, config.skip_bad_files)
    resumes = bool(training and config.out and checkpoints.find_manifest(config.out))
    if resumes and config.out and (began_with := fingerprints.read_file_list(config.out)):
        is_scored = np.isin(images.val.files, list(began_with["val"]))
        images = replace(images, val=images.val.subset(is_scored))
    record = find_seen_record(config, resumes=resumes) or Seen()
    if not training:
        images = unseen.for_scoring(config, images, record)
    elif config.out:  # a benchmark keeps no weights
        images = unseen.for_training(config, images, record, resumes=resumes)
    for note in images.notes:
        group.info(note)
    count = len(images.classes)
    if (outputs or count) < count:
        raise UsageError(
            f"the network has {outputs} outputs and {config.data} has {count} classes."
        )
    return replace(images, classes=class_lists.add_unused(images.classes, outputs or count))
