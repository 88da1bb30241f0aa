"""Our recipes for whole scans do not flip what tells a user's labels apart."""

import numpy as np
import pytest

from common import settings
from tensorflow_vnet import arguments
from tensorflow_vnet.dataloading import discovery, flips, layouts
from tests.tensorflow_vnet.scans import save

LEFT_AND_RIGHT = [(2, 8, 8), (14, 8, 8)]
BACK_AND_FRONT = [(8, 2, 8), (8, 14, 8)]


@pytest.mark.parametrize(
    ("corners", "flags", "axes", "mirror"),
    [
        (LEFT_AND_RIGHT, "--recipe fast", ("none",), False),
        (LEFT_AND_RIGHT, "--recipe demo", ("y",), False),
        (LEFT_AND_RIGHT, "--augment", ("y",), False),
        (BACK_AND_FRONT, "--augment", ("x",), False),
        (BACK_AND_FRONT, "--recipe native", ("x",), True),
        (LEFT_AND_RIGHT, "--recipe published", ("x", "y"), False),
        (LEFT_AND_RIGHT, "--augment --flip-axes x --mirror", ("x",), True),
    ],
)
def test_only_harmless_or_chosen_flips_remain(tmp_path, corners, flags, axes, mirror):
    mask = np.zeros((20, 20, 20), np.uint8)
    for label, corner in enumerate(corners, start=1):
        mask[tuple(slice(start, start + 4) for start in corner)] = label
    for number in range(4):
        save(tmp_path / f"scans/{number}.nii", (mask > 0) * np.float32(100 + number))
        save(tmp_path / f"masks/{number}.nii", mask)
    line = f"train --images {tmp_path}/scans --masks {tmp_path}/masks {flags}"
    config = arguments.read(line.split()).config
    task = discovery.complete_task(layouts.read(config))
    config = settings.overrule(config, plan=flips.find_safe_flips(config, task, task.cases, print))
    assert (config.flip_axes, config.mirror) == (axes, mirror)
