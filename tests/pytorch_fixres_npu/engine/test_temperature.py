"""--fit-temperature, with which the recipe fast calibrates its probabilities."""

import json

import numpy as np
import pytest
from PIL import Image

from pytorch_fixres_npu import arguments, resolve
from pytorch_fixres_npu.distributed.device import Device
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from tests.devices import DEVICE

# With this smoothing, the network learns to give the right one of two classes about 0.7.
RECIPE = """
model: ResNet8
image_size: 16
batch_size: 40
epochs: 3
repeats: 1
lr: 0.1
schedule: cosine
label_smoothing: 0.6
jitter: 0
check_augmentation: false
"""


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """Noisy red and green pictures, which are easy to tell apart."""
    root = tmp_path_factory.mktemp("colours")
    random = np.random.default_rng(0)
    for split, count in (("train", 120), ("val", 20)):
        for channel, name in enumerate(("red", "green")):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.integers(0, 128, (24, 24, 3), np.uint8)
                pixels[..., channel] += 127
                Image.fromarray(pixels).save(root / split / name / f"{number}.png")
    return root


def read_metrics(run_folder):
    return json.loads((run_folder / "summary.json").read_text())["metrics"]


def test_modest_probabilities_are_calibrated_also_in_the_export(run, colours, tmp_path):
    (tmp_path / "smooth.yaml").write_text(RECIPE)
    train = f"train --recipe smooth.yaml --data {colours} --device {DEVICE}"
    run(f"{train} --out plain")
    printed = run(f"{train} --out scaled --fit-temperature")
    assert "Calibrated on 40 held-out images" in printed
    assert read_metrics(tmp_path / "plain")["calibration_error"] > 0.2
    assert read_metrics(tmp_path / "scaled")["calibration_error"] < 0.05
    predicted = run(f"predict {colours}/val/red/0.png --checkpoint scaled/export")
    assert "red (0.9" in predicted


def test_a_run_that_began_without_it_resumes_under_a_recipe_that_has_it(run, colours, tmp_path):
    recipe = tmp_path / "smooth.yaml"
    train = f"train --recipe smooth.yaml --data {colours} --device {DEVICE} --out run"
    train += " --epochs 1"
    recipe.write_text(RECIPE)
    run(train)
    recipe.write_text(RECIPE + "fit_temperature: true")
    assert "Calibrated" not in run(train)
    assert "--fit-temperature False (now True)" in run(f"{train} --fit-temperature", status=2)


def resolve_fast(data, out, flags=""):
    words = f"train --recipe fast --data {data} --out {out} --check-augmentation false {flags}"
    return resolve.resolve_training(arguments.read(words.split())[1], ProcessGroup(Device("cpu")))


def test_the_held_out_images_take_no_steps_and_add_no_epoch(colours, tmp_path):
    config, data, *_ = resolve_fast(colours, tmp_path, "--batch-size 40")
    assert (len(data.finetune_split), len(data.calibration_split)) == (200, 40)
    assert config.epochs == 34  # as 240 images need for the recipe's 200 steps


def test_a_small_set_keeps_all_its_images(sample, tmp_path):
    assert resolve_fast(sample, tmp_path).data.calibration_split is None
