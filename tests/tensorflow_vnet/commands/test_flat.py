"""The auto recipe on colour photos of many sizes, from their folders to PNG masks."""

import csv

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw

from tensorflow_vnet import Segmenter
from tests.contract.driver import summary
from tests.devices import DEVICE


def draw_photo(seed):
    """Return noise with thin red lines and green ones, and a red mask of the red lines."""
    random = np.random.default_rng(seed)
    height, width = random.integers(28, 44, 2)
    photo = Image.fromarray(random.integers(90, 140, (height, width, 3), np.uint8))
    mask = Image.new("RGB", photo.size)
    green_line, red_line = (random.random((2, 3, 2)) * photo.size).reshape(2, -1).tolist()
    ImageDraw.Draw(photo).line(green_line, (60, 200, 60), width=2)
    ImageDraw.Draw(photo).line(red_line, (200, 60, 60), width=2)
    ImageDraw.Draw(mask).line(red_line, "red", width=2)
    return photo, mask


@pytest.mark.slow
def test_photos_train_a_flat_network_that_writes_png_masks(run, tmp_path):
    for seed in range(11):
        split = "train" if seed < 8 else "val"
        for kind, image in zip(("images", "masks"), draw_photo(seed), strict=True):
            (tmp_path / kind / split).mkdir(parents=True, exist_ok=True)
            image.save(tmp_path / kind / split / f"{chr(97 + seed)}.png")
    data = "--images images --masks masks --labels line"
    network = f"--widths 8 16 --base-lr 0.03 --bn-decay 0.8 --device {DEVICE}"
    run(f"train --recipe auto {data} {network} --budget 0.04 --out run")
    trained = summary(tmp_path / "run")
    assert trained["examples"] == 3 and trained["metrics"]["dice"]["line"] > 0.9
    assert set(trained["surfaces"]) == {"hd95_px", "tolerance_px", "surface_dice", "unmatched"}
    nodes = onnx.load(tmp_path / "run/export/model.onnx").graph.node
    kernels = [
        field.ints for node in nodes for field in node.attribute if field.name == "kernel_shape"
    ]
    assert set(map(len, kernels)) == {2}

    run(f"predict images/val --checkpoint run --device {DEVICE}")
    run("eval --predictions predictions --masks masks/val --labels line --out scored")
    assert summary(tmp_path / "scored")["metrics"]["dice"] == pytest.approx(
        trained["metrics"]["dice"], abs=0.01
    )
    photo, mask = draw_photo(8)
    with (tmp_path / "scored/cases.csv").open(encoding="utf-8-sig") as file:
        assert float(next(csv.DictReader(file))["true_px"]) == np.count_nonzero(mask)
    written = Image.open(tmp_path / "predictions/i.png")
    assert {colour for _, colour in written.convert("RGB").getcolors()} == {(0, 0, 0), (255, 0, 0)}
    assert np.mean(Segmenter("run").predict(np.asarray(photo)).mask == written) > 0.995
