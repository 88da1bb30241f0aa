"""Drawn pictures, and a classifier's view of them with no framework."""

import os
from dataclasses import replace
from unittest import mock

import numpy as np
from PIL import Image

from common import checkpoints, settings
from common.data import fingerprints, seen
from common.deploy.predict import SingleProcess
from common.images import classification, from_index
from common.images.index import program, request
from common.images.reading.pixels import Reading
from common.scratch import scratch_folder
from paddle_resnet.config import Config
from prepare_images import cli, preparation
from prepare_images.listing import data_set
from prepare_images.options import Options


def picture(seed, size=(64, 48)):
    """Like a photo, it has shapes and grain."""
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(30, 226, (6, 6, 3), np.uint8)).resize(size)
    grain = random.normal(0, 6, (size[1], size[0], 1))
    return Image.fromarray((np.asarray(shapes) + grain).clip(0, 255).astype(np.uint8))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def tree(root, *names):
    """Draw another picture for each name."""
    for name in names:
        save(picture([*f"{root.name}/{name}".encode()]), root / name, format="PNG")
    return root


def list_images(root, training=True, classes=None, **flags):
    """Return the splits as prepare_images lists them, before it reads a file or holds any out."""
    with scratch_folder() as scratch:
        if classes:
            flags["network_classes"] = scratch / "classes"
            flags["network_classes"].write_bytes(os.fsencode("\0".join(classes)))
        options = Options(root, purpose=request.TRAIN if training else request.SCORE, **flags)
        index = preparation.to_index(data_set.list_images(options))
    names = index.description.classes
    return from_index.make_splits(index, names, Reading(), options.split, training=training)


def in_this_process():
    """Spare each of hundreds of loads the start of a Python. Other tests start the program."""
    return mock.patch.object(program, "_run", cli.main)


def load(data, training=True, takes_several=False, **flags):
    config = replace(Config(data=data), **flags, origins=dict.fromkeys(flags, "flags"))
    manifest = checkpoints.find_manifest(config.checkpoint) if config.checkpoint else None
    with in_this_process():
        if not training:
            return classification.load_for_scoring(config, SingleProcess(), manifest)
        return classification.load_for_training(
            config, SingleProcess(), manifest, takes_several=takes_several
        )


def begin(out, data, epochs=2):
    """Leave what the first epoch of a run on this data would, but for its weights."""
    details = {"app": "a", "classes": data.classes, "data": data.identity(), "epoch": 0}
    details["settings"] = settings.to_dict(Config(epochs=epochs), only_training=True)
    checkpoints.save(
        out / "c/0",
        lambda folder: (folder / seen.FILE).write_bytes(data.record.to_bytes()),
        details | data.to_manifest(),
    )
    fingerprints.write_file_list(out, data.list_files())
    data.keep_in(out, is_new=True)
    return out
