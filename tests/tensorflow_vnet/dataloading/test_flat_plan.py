"""The plan for images and single slices, and its patches."""

import ast
import threading
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK
from PIL import Image

from tensorflow_vnet import arguments, upgrade
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, discovery, layouts
from tensorflow_vnet.dataloading.auto import (
    capacity,
    flat_augmentation,
    patches,
    planning,
    prepared_cases,
    survey,
)


def draw_disc(shape, diameter, seed):
    centre = np.multiply(shape, np.random.default_rng(seed).uniform(0.35, 0.65, 2))
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    return np.hypot(rows - centre[0], columns - centre[1]) < diameter / 2


def write(folder, masks, colour=(250, 100, 20), suffix=".png"):
    for kind in ("images", "masks"):
        (folder / kind).mkdir()
    for number, mask in enumerate(masks):
        image = np.uint8(mask[..., None] * colour + 5)
        for kind, values in (("images", image.squeeze()), ("masks", np.uint8(mask))):
            path = folder / kind / f"{chr(97 + number)}{suffix}"
            if suffix == ".png":
                Image.fromarray(values).save(path, compress_level=1)
            else:  # a coronal slice
                nibabel.save(nibabel.Nifti1Image(values[:, None], np.diag([0.5, 2, 0.5, 1])), path)


def plan(folder, *flags):
    data = ["--images", str(folder / "images"), "--masks", str(folder / "masks")]
    config = arguments.read(["doctor", "--recipe", "auto", *data, *flags]).config
    task = cases.add_digests(discovery.complete_task(layouts.read(config)))
    surveyed = survey.survey(config, task, task.cases, print, show_progress=False)
    return planning.plan(config, task, surveyed.measures), task, surveyed


@pytest.mark.parametrize(("suffix", "colour"), [(".png", (250, 100, 20)), (".nii", (250,))])
def test_patches_turn_in_their_plane_and_show_their_masks(tmp_path, suffix, colour):
    write(tmp_path, [draw_disc((48, 64), 20, seed) for seed in range(3)], colour, suffix)
    config, task, surveyed = plan(tmp_path)
    assert config.flat and config.input_shape[2] == 1
    assert set(config.kernels) == {"331"} and set(config.strides) == {"221"}
    train = survey.prepare_cases(config, task, surveyed, show_progress=False)
    hues = set()
    for seed in range(30):
        patch, mask = patches.read_patch(config, train, 0, np.random.default_rng(seed))
        is_bright = patch[..., 0] > (patch[..., 0].max() + patch[..., 0].min()) / 2
        assert 2 * (is_bright & (mask > 0)).sum() / (is_bright.sum() + mask.sum()) > 0.85
        hues.add(round(float(patch[mask > 0, 0].mean() / patch[mask > 0, -1].mean()), 2))
    assert len(hues) > 10 if suffix == ".png" else hues == {1}


def test_large_images_are_shrunk_unless_a_label_is_thin(tmp_path_factory):
    discs = [draw_disc((600, 600), 250, seed) for seed in range(2)]
    rings = [disc & ~draw_disc((600, 600), 244, seed) for seed, disc in enumerate(discs)]
    plans = []
    for masks in (discs, rings):
        folder = tmp_path_factory.mktemp("large")
        write(folder, masks, colour=(250,))
        plans.append(plan(folder)[0])
    assert plans[0].spacing[0] > 2 and plans[1].spacing[0] == 1
    assert plans[0].input_shape > plans[1].input_shape
    # Thin labels get more steps of a narrower network.
    assert [config.epochs * config.epoch_steps / capacity.STEPS for config in plans] == [1, 3]
    assert plans[0].widths[-1] > plans[1].widths[-1]


@pytest.mark.parametrize("interpolator", [SimpleITK.sitkLinear, SimpleITK.sitkNearestNeighbor])
def test_a_slice_is_warped_as_simpleitk_does_it(interpolator):
    config = Config(flat=True, spacing=(1, 1, 1))
    random = np.random.default_rng(0)
    values = random.random((30, 20, 3), np.float32)
    for _ in range(10):
        matrix, _ = flat_augmentation.draw_pose(config, random)
        warp = (values, matrix, np.array([12.2, 9.3, 2]), (16, 12, 1), interpolator)
        assert np.isclose(patches._warp_slice(*warp), patches._warp(*warp), atol=1e-4).mean() > 0.99


def test_empty_patches_are_counted_by_label_in_the_cases_that_have_it(tmp_path):
    masks = np.zeros((3, 64, 64), np.uint8)
    masks[0, ::4] = 1  # in all 16 patches
    masks[:2, 1:3, 1:3] = 2
    masks[1, 41:43, 41:43] = 2
    write(tmp_path, masks, colour=(100,))
    config, task, surveyed = plan(tmp_path, "--input-shape", "16", "16", "1")
    train = survey.prepare_cases(config, task, surveyed, show_progress=False)
    assert train.targets.empty_patches == [0, (15 + 7) / 2]


def test_random_patches_show_an_images_edge_at_least_a_third_as_often_as_its_middle():
    config = Config(flat=True, input_shape=(64, 64, 1))
    random = np.random.default_rng(0)
    no_points = np.zeros((0, 4), int)
    centres = [patches._draw_centre(config, (256, 256, 1), no_points, random) for _ in range(600)]
    edge, middle = (np.sum(np.abs(np.array(centres)[:, 0] - x) < 32) for x in (0, 128))
    assert edge > middle / 3


@pytest.mark.parametrize("do_labels_grow", [True, False])
def test_images_are_brought_to_one_size_only_if_their_labels_grow_with_them(
    tmp_path, do_labels_grow
):
    sides = [40, 40, 60, 80, 80, 120, 160]
    diameters = [side / 3 if do_labels_grow else 14 for side in sides]
    masks = map(draw_disc, zip(sides, sides, strict=True), diameters, range(len(sides)))
    write(tmp_path, masks, colour=(250,))
    assert plan(tmp_path)[0].image_side == (80 if do_labels_grow else 0)


def test_a_label_that_keeps_to_the_top_keeps_the_images_upright(tmp_path):
    masks = [np.roll(draw_disc((96, 48), 12, seed), -30, axis=0) for seed in range(5)]
    write(tmp_path, masks, colour=(250,))
    assert plan(tmp_path)[0].flip_axes == ("x",)


def test_a_run_from_before_flat_plans_keeps_its_own(tmp_path):
    write(tmp_path, [draw_disc((48, 64), 20, seed) for seed in range(2)], (250,), ".nii")
    config, task, surveyed = plan(tmp_path, "--flat", "false")
    assert config.kernels[-1] == "333"
    stored = upgrade.upgrade_manifest({"settings": {}, "preprocessing": {}}, version=2)
    assert stored["settings"]["flat"] is False
    # A warm start has its parent's kernels, which reach across slices.
    warm = replace(config, origins={})
    assert not planning.plan(warm, task, surveyed.measures).flat


def test_the_threads_that_cut_patches_parse_no_headers(tmp_path, monkeypatch):
    write(tmp_path, [draw_disc((48, 64), 20, seed) for seed in range(3)], (250,), ".nii")
    config, task, surveyed = plan(tmp_path)
    train = survey.prepare_cases(config, task, surveyed, show_progress=False)
    prepared_cases.read_headers.cache_clear()
    parse = ast.literal_eval
    threads = set()
    monkeypatch.setattr(
        ast, "literal_eval", lambda text: threads.add(threading.current_thread()) or parse(text)
    )
    list(patches.load_training_batches(replace(config, epoch_steps=4), train, 0, 0, 1))
    assert threads == {threading.main_thread()}
