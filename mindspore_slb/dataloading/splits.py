"""The images that --data names: CIFAR-10's files, or whatever `common` reads through an index.

An index is the table of a data set's images, labels and splits, which `prepare_images` writes.
"""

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
    if name == "cifar10":
        return datasets.download(cifar.ARCHIVE)
    if name == "cifar10-subset":
        return datasets.create_subset(name, cifar.ARCHIVE, Path(__file__).with_name(f"{name}.txt"))
    return sets.locate(name)


def load_for_training(
    config: Config, group: ProcessGroup, manifest: Manifest | None = None, *, scoring: bool = True
) -> ImageData:
    """Return the training split and, if `scoring`, the validation split to score on.

    `manifest` is that of the weights to start from. It says how their images were split and read.
    """
    if cifar.has_cifar_files(config.data):
        return _load_cifar(config, group, config.class_num, training=True)
    return classification.load_for_training(
        _point_at_both_splits(config), group, manifest, scoring=scoring
    )


def load_for_evaluation(
    config: Config, group: ProcessGroup, weights: Path, manifest: Manifest | None, output_count: int
) -> tuple[Config, ImageData]:
    """Return the images to score `weights` on, and the config that names them.

    Without --data, they are those of the run that wrote the weights.
    """
    config = sources.resolve_data_of_run(config, weights, manifest, locate)
    if config.class_num is not None and config.class_num != output_count:
        raise UsageError(
            f"--class-num is {config.class_num}; the network has {output_count} outputs."
        )
    if cifar.has_cifar_files(config.data):
        return config, _load_cifar(config, group, output_count, training=False)
    return config, classification.load_for_scoring(config, group, manifest, output_count)


def build_index_request(command: str, config: Config) -> Config:
    """Return the config with which a command will later ask for its index of the images.

    With it, the index can be made early, before MindSpore starts. CIFAR-10's files need no index,
    so for them the returned config names no data.
    """
    if command in ("train", "eval"):
        config = sources.resolve_data_folder(config, locate)
    if cifar.has_cifar_files(config.data):
        return replace(config, data=None, dataset=None)
    if command != "train":
        return config
    if config.teacher:  # the images are split and read as the teacher's were
        config = replace(config, pretrained=str(checkpoints.open_export(config.teacher).folder))
    return _point_at_both_splits(config)


def _point_at_both_splits(config: Config) -> Config:
    """If --data is a train/ folder with a validation folder beside it, name their parent instead.

    Users of Huawei's reference give train/ itself.
    """
    folder = config.data
    if folder is None or folder.name.lower() != "train" or not folder.is_dir():
        return config
    sibling_names = {path.name.lower() for path in folder.parent.iterdir() if path.is_dir()}
    if sibling_names.isdisjoint(VAL_NAMES):
        return config
    return replace(config, data=folder.parent)


def _load_cifar(
    config: Config, group: ProcessGroup, output_count: int | None, *, training: bool
) -> ImageData:
    """Read CIFAR-10's files for a training, or else for an evaluation.

    Images that the weights have been trained on are not scored. `output_count` is the network's
    number of outputs, or None for one per class. Any outputs beyond the classes get spare names.
    """
    assert config.data
    if config.train_labels or config.val_labels or config.val_fraction or config.classes:
        flags = "--train-labels, --val-labels, --val-fraction and --classes"
        raise UsageError(f"{flags} have no effect on CIFAR-10's files. Leave them out.")
    needs_train_split = training or config.eval_split == "train"
    data = cifar.read_splits(
        config.data, training=needs_train_split, skip_bad_files=config.skip_bad_files
    )
    if not training:
        # A `Seen` records the images that weights have been trained on. An empty one excludes none.
        data = unseen.select_for_scoring(
            config, data, find_seen_record(config, resumes=False) or Seen()
        )
    elif config.out:  # a benchmark has none, and keeps no weights
        data = _choose_validation_images(config, config.out, data)
    for note in data.notes:
        group.info(note)

    class_count = len(data.classes)
    if output_count is None:
        output_count = class_count
    if output_count < class_count:
        raise UsageError(
            f"the network has {output_count} outputs and {config.data} has {class_count} classes."
        )
    return replace(data, classes=class_lists.add_unused(data.classes, output_count))


def _choose_validation_images(config: Config, run_folder: Path, data: ImageData) -> ImageData:
    """Leave out of a training's validation split the images that its weights have been trained on.

    A run that resumes is scored only on the images that it began with.
    """
    resumes = checkpoints.find_manifest(run_folder) is not None
    # The run's list of its images' names by split, which it wrote when it began.
    first_files = fingerprints.read_file_list(run_folder) if resumes else None
    if first_files:
        was_scored = np.isin(data.val.files, list(first_files["val"]))
        data = replace(data, val=data.val.subset(was_scored))
    # A `Seen` records the images that weights have been trained on. An empty one excludes none.
    seen = find_seen_record(config, resumes=resumes) or Seen()
    return unseen.exclude_seen_from_validation(config, data, seen, resumes=resumes)
