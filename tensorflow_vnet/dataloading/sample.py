"""The data that --dataset names. The sample has noisy volumes with a bright and a dark body."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

from common.data import datasets
from common.files import cache_folder, write_json
from tensorflow_vnet.config import HIPPOCAMPUS


def locate(name: str) -> Path:
    """Return the folder of a named data set, which is generated or downloaded on first use."""
    if name == datasets.SAMPLE:
        return datasets.create_once(cache_folder() / "sample-volumes", write)
    return datasets.download(HIPPOCAMPUS)


def _draw(shape: Sequence[int], random: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any]]:
    places = np.stack(np.meshgrid(*(np.linspace(0, 1, side) for side in shape), indexing="ij"), -1)
    mask = np.zeros(shape, np.uint8)
    for label, height, power, size in ((1, 0.3, 2, 0.26), (2, 0.72, 6, 0.2)):
        centre = np.array([0.5, height, 0.5]) + random.uniform(-1, 1, 3) * (0.15, 0.04, 0.15)
        radii = size * random.uniform(0.8, 1.15, 3)
        mask[(((places - centre) / radii) ** power).sum(-1) < 1] = label
    shading = 1 + (places - 0.5) @ random.uniform(-0.25, 0.25, 3)
    scan = random.normal(np.array([300, 460, 150])[mask] * shading, 55) * random.uniform(0.5, 2)
    return scan.astype(np.int16), mask


def write(
    root: Path, cases: int = 40, tests: int = 4, largest: Sequence[int] = (28, 32, 26)
) -> None:
    random = np.random.default_rng(0)

    def save(values: NDArray[Any], name: str) -> str:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(values, np.diag([1.0, 1.0, 1.25, 1.0])), root / name)
        return f"./{name}"

    training, test = [], []
    for number in range(cases + tests):
        scan, mask = _draw([side - int(random.integers(side // 5 + 1)) for side in largest], random)
        name = f"sample_{number:03}.nii.gz"
        if number < cases:
            image, label = save(scan, f"imagesTr/{name}"), save(mask, f"labelsTr/{name}")
            training.append({"image": image, "label": label})
        else:
            test.append(save(scan, f"imagesTs/{name}"))
    labels = {"0": "background", "1": "ball", "2": "block"}
    index = {"name": "A generated sample", "modality": {"0": "MRI"}, "labels": labels}
    write_json(root / "dataset.json", {**index, "training": training, "test": test})
