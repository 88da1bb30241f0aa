"""Regions, the ignore label, and structures that nobody drew."""

import json

import numpy as np
import pytest
import tensorflow as tf
from scipy import special

from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, discovery, layouts
from tensorflow_vnet.dataloading.auto import planning, prepared_cases, survey
from tensorflow_vnet.dataloading.targets import Targets
from tensorflow_vnet.engine import scores, surfaces
from tensorflow_vnet.imaging import resampling
from tensorflow_vnet.imaging.label_map import INSIDE, LabelMap
from tensorflow_vnet.imaging.labels import fold_name
from tensorflow_vnet.modeling import losses, partial_losses
from tests.tensorflow_vnet.scans import indexed, labels_of, save

RANDOM = np.random.default_rng(0)
SCAN = RANDOM.integers(0, 900, (12, 12, 6)).astype(np.int16)
REGIONS = {"background": 0, "whole": [1, 2, 3], "core": [1, 3], "enhancing": 3}


def nnunet_case(root, mask, labels, **more):
    save(root / "imagesTr" / "a_0000.nii", SCAN)
    save(root / "labelsTr" / "a.nii", mask.astype(np.uint8))
    (root / "dataset.json").write_text(json.dumps({"labels": labels, **more}))
    found = discovery.complete_task(layouts.read(Config(data=root)))
    return found, cases.read_case(found, found.cases[0])[1]


def organ_task(root, regions=None, **by_case):
    for case, organs in by_case.items():
        save(root / case / "mr.nii", SCAN)
        for name, part in organs.items():
            save(root / case / "segmentations" / f"{name}.nii", part.astype(np.uint8))
    found = discovery.complete_task(layouts.read(Config(data=root)), regions=regions)
    return found, [cases.read_case(found, case)[1] for case in found.cases]


def test_names_differ_in_more_than_case_and_separators():
    assert (
        len(set(map(fold_name, ["SpinalCord", "spinal_cord", "Spinal Cord", "SPINAL-CORD"]))) == 1
    )
    assert fold_name("PTV_70") == fold_name("ptv70") and fold_name("PTV 5.4") != fold_name("PTV 54")


def test_nnunets_regions_nest_and_are_painted_in_order(tmp_path):
    values = SCAN % 5
    found, mask = nnunet_case(
        tmp_path, values, REGIONS | {"ignore": 4}, regions_class_order=[2, 1, 3]
    )
    assert found.labels.outputs == 3 and np.array_equal(mask.is_unknown(2), values == 4)
    for label, members in enumerate(([1, 2, 3], [1, 3], [3]), start=1):
        np.testing.assert_array_equal(mask.is_inside(label), np.isin(values, members))
    logits = np.array([[[[-1, -1, -1], [1, -1, -1], [1, 1, -1], [1, 1, 1], [-1, -1, 1]]]], "f4")
    decided = found.labels.decode([((), found.labels.to_probabilities(logits)[0])], (1, 1, 5))
    assert found.labels.paint(decided).ravel().tolist() == [0, 2, 1, 3, 3]
    assert decided.count_voxels_by_label().tolist() == [1, 4, 3, 2]
    with pytest.raises(UsageError, match="regions_class_order"):
        nnunet_case(tmp_path, values, REGIONS)


def test_files_that_overlap_are_regions_unless_they_only_touch(tmp_path):
    organ, lesion, beside = SCAN > 300, SCAN > 800, SCAN < 302
    found, (mask,) = organ_task(tmp_path / "nested", a={"lesion": lesion, "organ": organ})
    assert found.labels.order == (2, 1) and np.array_equal(mask.is_inside(2), organ)
    np.testing.assert_array_equal(found.labels.paint(mask), 2 * organ - lesion)
    assert not organ_task(tmp_path / "nested", regions=False)[0].labels.are_regions
    assert not organ_task(tmp_path / "b", a={"x": organ, "y": beside})[0].labels.are_regions


def test_a_missing_file_is_not_scored_and_an_empty_one_is(tmp_path):
    eye, cord = SCAN > 800, SCAN < 100
    by_case = {"a": {"spinal_cord": cord}, "b": {"Eye": eye * 0, "SpinalCord": cord}}
    found, (undrawn, absent) = organ_task(tmp_path, **by_case)
    assert (
        found.labels.names[1:] == ("Eye", "SpinalCord")
        and "Eye in 1" in discovery.describe_labels(found)[0]
    )
    predicted = indexed(eye + 2 * cord, 3)
    assert scores.count_overlaps(predicted, undrawn)[:, 1].tolist() == [0, 0]
    assert scores.count_overlaps(predicted, absent)[:, 1].tolist() == [0, eye.sum()]
    np.testing.assert_equal(
        surfaces.score_labels(predicted, undrawn, (10, 10, 10), 2),
        [[np.nan, np.nan, np.nan, eye.sum()], [0, 1, cord.sum(), cord.sum()]],
    )


@pytest.mark.parametrize("is_scribbled", [True, False], ids=["scribbles", "one slice"])
def test_ignored_voxels_are_neither_scored_nor_sampled(tmp_path, is_scribbled):
    values = np.full(SCAN.shape, 2)
    if is_scribbled:
        values[5, 3:9, 2], values[0, :, 2] = 1, 0
    else:
        values[..., 2], values[3:8, 3:9, 2] = 0, 1
    found, mask = nnunet_case(tmp_path, values, {"background": 0, "organ": 1, "ignore": 2})
    assert found.labels.names == ("background", "organ")
    assert (
        scores.count_overlaps(indexed(values > 0, 2), mask)[:, 1].tolist()
        == [2 * (values == 1).sum()] * 2
    )
    prepared_cases.write_case(
        Config(spacing=(1, 1, 1), normalization=("zscore",)),
        SCAN[..., None] / 1,
        (1, 1, 1),
        mask,
        tmp_path,
    )
    label, *place = prepared_cases.open_case(tmp_path)[2].T
    assert set(label) == {0, 1} and np.array_equal(values[tuple(place)], label)
    assert planning.are_scribbles([survey.measure(found, found.cases[0])]) == is_scribbled
    assert resampling.prepare_mask(mask, (6, 12, 6)).count_voxels_by_label()[1] > 0


def test_masks_that_cannot_teach_a_label_or_the_background(tmp_path):
    found, mask = nnunet_case(tmp_path, 1 + (SCAN > 99), {"background": 0, "organ": 1, "ignore": 2})
    with pytest.raises(UsageError, match="labels any background"):
        discovery.check_presence(found.labels, [mask.find_presence()])
    labels, mask = labels_of("drawn", "undrawn"), indexed(SCAN > 99, 3)
    mask.mark_unknown(2)
    assert "has undrawn" in discovery.check_presence(labels, [mask.find_presence()])[0]
    targets = Targets(labels, [mask.table])
    assert targets.build_training_table()[targets.translate_codes(0, [0, 1])].tolist() == [
        [1, 0, 0],
        [0, 1, 0],
    ]
    assert discovery.find_usual_labels([[1, 1, 1, 1], [1, 1, -1, 0]]) == [1, 2]
    assert discovery.find_usual_labels([[1, 1, 1]] * 39 + [[1, 1, 0]]) == [1]


def test_a_label_keeps_its_largest_part_and_the_others_are_untouched():
    mask, line = indexed(np.zeros((1, 1, 8)), 3), np.arange(8).reshape(1, 1, 8)
    mask.set(line < 7, 1, INSIDE)
    mask.set(np.isin(line, (1, 4, 5, 7)), 2, INSIDE)
    mask.keep_largest_part(2)
    assert [np.flatnonzero(mask.is_inside(n)).tolist() for n in range(3)] == [
        [7],
        [*range(7)],
        [4, 5],
    ]


def test_twins_swap_in_a_mirror_image_also_where_one_is_unknown():
    labels, half_drawn = labels_of("left", "middle", "right"), indexed([[[0, 1, 2]]], 4)
    plain = Targets(labels, [np.eye(4, dtype=int)], twins=(1, 3))
    assert plain.table is None and plain.translate_codes(
        0, np.arange(4), is_mirrored=True
    ).tolist() == [
        0,
        3,
        2,
        1,
    ]
    half_drawn.mark_unknown(3)
    targets = Targets(labels, [half_drawn.table], twins=(1, 3))
    mirrored = LabelMap(
        targets.translate_codes(0, half_drawn.codes, is_mirrored=True), targets.table
    )
    assert mirrored.is_unknown(1).all() and mirrored.is_inside(3).ravel().tolist() == [0, 1, 0]


@pytest.mark.parametrize("kind", ["dice", "dice_ce", "batch_dice_ce"])
def test_a_table_of_known_labels_gives_the_plain_loss_and_ignored_voxels_no_gradient(kind):
    logits = tf.constant(RANDOM.standard_normal((2, 4, 3, 5, 3), np.float32))
    codes, table = RANDOM.integers(3, size=(2, 4, 3, 5)), np.vstack([np.eye(3), [-1] * 3])
    codes[:, 3:] = 3
    with tf.GradientTape() as tape:
        tape.watch(logits)
        found = losses.compute_case_losses(kind, logits, codes, table)
    np.testing.assert_allclose(
        found, losses.compute_case_losses(kind, logits[:, :3], codes[:, :3]), rtol=1e-5
    )
    assert np.abs(tape.gradient(found, logits)[:, 3:]).max() < 1e-7


@pytest.mark.parametrize("are_regions", [False, True])
def test_an_undrawn_label_may_lie_in_the_background(are_regions):
    mask = indexed(RANDOM.integers(2, size=(2, 3, 4, 5)), 3)
    mask.mark_unknown(2)
    logits, t = RANDOM.standard_normal((2, 3, 4, 5, 3 - are_regions), np.float32), mask.codes
    p = special.expit(logits[..., 0]) if are_regions else special.softmax(logits, -1)[..., 1]
    dice = (2 * (p * t).sum() + 1) / (p.sum() + t.sum() + 1)
    expected = (1 - dice) / 2 - np.log(np.where(t, p, 1 - p)).mean()
    found = losses.compute_case_losses("batch_dice_ce", tf.constant(logits), t, mask.table)
    np.testing.assert_allclose(found, [expected] * 2, rtol=1e-4)
    assert np.isnan(losses.compute_soft_dice(tf.constant(logits), t, mask.table)[:, 2]).all()


def test_roughness_is_the_chance_that_like_neighbours_differ():
    logits, scan = (RANDOM.standard_normal((2, 8, 7, 3, n), np.float32) for n in (3, 1))
    p, pairs = special.softmax(logits, -1), []
    for axis, reach in ((axis, reach) for axis in (1, 2) for reach in (1, 3, 5)):
        alike = np.exp(-2 * (scan - np.roll(scan, reach, axis))[..., 0] ** 2)
        pairs.append(alike * (1 - (p * np.roll(p, reach, axis)).sum(-1)))
    found = partial_losses.compute_roughness(
        tf.constant(logits), tf.constant(scan), [0, 1], are_regions=False
    )
    assert float(found) == pytest.approx(np.mean(pairs), rel=1e-4)


def test_the_dice_of_scribbled_voxels_has_a_name_of_its_own():
    found = {"mean_dice": 0.98, "dice": {"organ": 0.98}}
    assert list(scores.rename_for_scribbles(found, are_scribbles=True)) == [
        "mean_scribble_dice",
        "scribble_dice",
    ]
    assert scores.rename_for_scribbles(found, are_scribbles=False) == found
