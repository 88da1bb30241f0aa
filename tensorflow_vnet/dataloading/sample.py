"""The data that --dataset names. The sample has noisy volumes with a bright and a dark body."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
from numpy.typing import NDArray

from common.data import datasets
from common.files import locate_cache, write_json
from tensorflow_vnet.config import HIPPOCAMPUS


class _Body(NamedTuple):
    """A superellipsoid. Places and lengths are shares of the scan's sides."""

    label: int
    centre_y: float
    power: int  # 2 gives a ball, and a higher one a block
    radius: float


_BODIES = (
    _Body(1, centre_y=0.3, power=2, radius=0.26),
    _Body(2, centre_y=0.72, power=6, radius=0.2),
)
_MAX_SHIFTS = (0.15, 0.04, 0.15)  # of a body's centre
_RADIUS_FACTORS = (0.8, 1.15)
_INTENSITIES = (300, 460, 150)  # by label
_MAX_SHADING = 0.25  # the change of brightness across the scan, along each axis
_NOISE_DEVIATION = 55
_GAINS = (0.5, 2)
_AFFINE = np.diag([1.0, 1.0, 1.25, 1.0])


def locate(name: str) -> Path:
    """Return the folder of a named data set, which is generated or downloaded on first use."""
    if name == datasets.SAMPLE:
        return datasets.create_once(locate_cache() / "sample-volumes", write)
    return datasets.download(HIPPOCAMPUS)


def _draw(shape: Sequence[int], random: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return a random scan and its mask."""
    axes = [np.linspace(0, 1, side) for side in shape]
    places = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    mask = np.zeros(shape, np.uint8)
    for body in _BODIES:
        centre = np.array([0.5, body.centre_y, 0.5]) + random.uniform(-1, 1, 3) * _MAX_SHIFTS
        radii = body.radius * random.uniform(*_RADIUS_FACTORS, 3)
        # A superellipsoid holds the points whose scaled offsets, each to its power, sum to under 1.
        mask[(((places - centre) / radii) ** body.power).sum(-1) < 1] = body.label
    shading = 1 + (places - 0.5) @ random.uniform(-_MAX_SHADING, _MAX_SHADING, 3)
    scan = random.normal(np.array(_INTENSITIES)[mask] * shading, _NOISE_DEVIATION)
    return (scan * random.uniform(*_GAINS)).astype(np.int16), mask


def write(
    root: Path, cases: int = 40, tests: int = 4, largest: Sequence[int] = (28, 32, 26)
) -> None:
    """Write a generated task in the Decathlon's layout, with `cases` cases and `tests` test scans.

    Each side of a scan is up to a fifth shorter than in `largest`.
    """
    random = np.random.default_rng(0)

    def save(values: NDArray[Any], name: str) -> str:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(values, _AFFINE), root / name)
        return f"./{name}"

    training = []
    test = []
    for number in range(cases + tests):
        shape = [side - int(random.integers(side // 5 + 1)) for side in largest]
        scan, mask = _draw(shape, random)
        name = f"sample_{number:03}.nii.gz"
        if number < cases:
            image = save(scan, f"imagesTr/{name}")
            label = save(mask, f"labelsTr/{name}")
            training.append({"image": image, "label": label})
        else:
            test.append(save(scan, f"imagesTs/{name}"))
    labels = {"0": "background", "1": "ball", "2": "block"}
    index = {"name": "A generated sample", "modality": {"0": "MRI"}, "labels": labels}
    write_json(root / "dataset.json", {**index, "training": training, "test": test})
