"""Drawn pictures, and a classifier's view of them with no framework."""

from dataclasses import replace

import numpy as np
from PIL import Image

from common import checkpoints
from common.data import fingerprints, seen
from common.deploy.predict import SingleProcess
from common.images import classification
from paddle_resnet.config import Config


def picture(seed, size=(64, 48)):
    """Like a photo, it has shapes and grain."""
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(30, 226, (6, 6, 3), np.uint8)).resize(size)
    grain = random.normal(0, 6, (size[1], size[0], 1))
    return Image.fromarray((np.asarray(shapes) + grain).clip(0, 255).astype(np.uint8))


def tree(root, *names):
    """Draw another picture for each name."""
    for name in names:
        (file := root / name).parent.mkdir(parents=True, exist_ok=True)
        picture([*f"{root.name}/{name}".encode()]).save(file, "PNG")
    return root


def load(data, training=True, **flags):
    config = replace(Config(data=data), **flags)
    manifest = checkpoints.newest_manifest(config.checkpoint) if config.checkpoint else {}
    classes = None if training else manifest.get("classes")
    return classification.load_images(config, SingleProcess(), classes, training, manifest=manifest)


def begin(out, data):
    """Leave what a run on this data would, but for its weights."""
    details = {"app": "a", "classes": data.classes, "data": data.identity()} | data.to_manifest()
    checkpoints.save(
        out / "c/0", lambda to: (to / seen.FILE).write_bytes(data.record.to_bytes()), details
    )
    fingerprints.write_index(out, data.index())
    return out
