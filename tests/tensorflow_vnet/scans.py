"""Drawn scans, and the sides that a task's cases get."""

from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

from common.data.seen import Seen
from tensorflow_vnet.dataloading import hold_out, task
from tensorflow_vnet.imaging.label_map import LabelMap
from tensorflow_vnet.imaging.labels import Labels


def named(names):
    return [task.Case(name, Path(name), Path(name)) for name in names]


def split(config, cases):
    """Divide cases that have no files."""
    return hold_out.divide_for_training(config, task.Task("", Labels(), [], cases), Seen())[:2]


def save(path, values, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4) if affine is None else affine), path)
    return path


def write_cases(root, names):
    """Write another scan for each name, and return the flags that name the folders."""
    for name in names:
        random = np.random.default_rng([*name.encode()])
        shapes = ndimage.zoom(random.normal(0, 100, (4, 4, 4)), 4)
        scan = shapes + random.normal(500, 10, shapes.shape)
        save(root / "scans" / f"{name}.nii.gz", scan.astype(np.int16))
        save(root / "masks" / f"{name}.nii.gz", (shapes > 50).astype(np.uint8))
    return f"--images {root}/scans --masks {root}/masks"


def labels_of(*names):
    return Labels.from_pairs(enumerate(names, start=1), "a test")


def indexed(indices, labels):
    return LabelMap.from_indices(np.array(indices, np.uint8), labels)
