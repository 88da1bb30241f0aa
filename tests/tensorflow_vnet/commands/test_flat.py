"""The auto recipe on colour photos of many sizes, from their folders to PNG masks."""

import csv

import numpy as np
import onnx
import pytest
import tensorflow as tf
from PIL import Image, ImageDraw
from scipy import special

from tensorflow_vnet import Segmenter
from tensorflow_vnet.engine import background_bias
from tensorflow_vnet.imaging.label_map import LabelMap
from tensorflow_vnet.modeling import losses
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


def test_a_patchs_dice_counts_the_false_pixels_of_its_whole_image():
    masks = np.zeros((3, 20, 20, 1), np.int32)
    masks[0, :15] = 1
    masks[1, :2, :2] = 1
    logits = np.random.default_rng(0).normal(size=(*masks.shape, 2)).astype(np.float32)
    chances = special.softmax(logits, -1)
    overlaps = (chances[..., 1] * masks).sum((1, 2, 3))
    sizes = (chances[..., 1] + masks).sum((1, 2, 3))
    dice = (2 * overlaps[:2] + 1) / (sizes[:2] + 5 * sizes[2] + 1)
    cross_entropy = -np.log(np.take_along_axis(chances, masks[..., None], -1)).mean()
    loss = losses.compute_flat_loss(tf.constant(logits), tf.constant(masks), empty_patches=[5.0])
    assert float(loss) == pytest.approx(cross_entropy - np.log(dice).mean() / 2, rel=1e-4)


def test_a_missed_small_structure_is_pulled_up_as_hard_as_a_large_one():
    masks = np.zeros((3, 64, 64, 1), np.int32)
    masks[0, :40] = 1
    masks[1, :8, :8] = 1
    logits = tf.Variable(np.full((*masks.shape, 2), [2, 0], np.float32))
    with tf.GradientTape() as tape:
        loss = losses.compute_flat_loss(logits, tf.constant(masks), empty_patches=[10.0])
    large, small, _ = -(tape.gradient(loss, logits).numpy()[..., 1] * masks).sum((1, 2, 3))
    assert small > large / 2 > 0


@pytest.mark.parametrize(("false_margin", "shift"), [(0.8, 1), (-3, 0)])
def test_the_background_is_shifted_past_faint_false_pixels(false_margin, shift):
    truth = np.zeros((20, 20, 1), np.uint8)
    truth[:3, :3] = 1
    margins = np.where(truth, 8.0, -8.0)
    margins[10:] = false_margin
    logits = np.stack([0 * margins, margins], -1)
    overlaps = list(background_bias.count_overlaps(logits, LabelMap.from_indices(truth, 2)))
    assert background_bias.choose_shift(np.array([overlaps], float)) == shift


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
