"""The images that a command works on."""

import numpy as np

from common import images, processes
from common.errors import UsageError
from common.image_folders import ImageData, Split, list_images
from common.labels import read_classes
from paddle_resnet.config import Config
from paddle_resnet.runtime import Group


def load(
    config: Config, group: Group, classes: list[str] | None = None, training: bool = True
) -> ImageData:
    """List the data, with the classes of --classes, else `classes`, else its own folders."""
    assert config.data
    data = list_images(
        config.data,
        classes=read_classes(config.classes) if config.classes else classes,
        val_labels=config.val_labels,
        val_fraction=config.val_fraction,
        seed=config.seed,
        training=training,
        scoring=config.run_scope != "train_only",
    )
    for note in data.notes:
        group.say(note)
    outputs = config.num_of_class or len(data.classes)
    if outputs < len(data.classes):
        raise UsageError(f"--num-of-class is {outputs}, but there are {len(data.classes)} classes.")
    unused = [f"(unused {index})" for index in range(len(data.classes), outputs)]
    train = readable(config, group, data.train) if training else data.train
    val = readable(config, group, data.val)
    skipped = len(data.train) + len(data.val) - len(train) - len(val)
    return ImageData(data.classes + unused, train, val, data.notes, data.held_out, skipped)


def readable(config: Config, group: Group, split: Split) -> Split:
    """With --skip-bad-files, decode everything first, so that the order does not depend on luck."""
    if not (config.skip_bad_files and len(split)):
        return split
    share = range(group.rank, len(split), group.size)
    paths = [split.path(item) for item in share]
    bad = np.zeros(len(split))
    for index in images.find_unreadable(
        paths, config.dali_num_threads, lambda _: processes.heartbeat()
    ):
        bad[share[index]] = 1
    bad = group.sum(bad)
    if bad.all():
        raise UsageError(f"no image in {split.root} can be read. The doctor command says why.")
    if bad.any():
        names = ", ".join(split.files[item] for item in np.flatnonzero(bad)[:5])
        group.say(f"Skipped {int(bad.sum())} unreadable files in {split.root}, such as {names}")
    return split.subset(bad == 0)
