"""What a warm start takes from its parent, and when it counts as worse. Nothing here trains."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from common import settings
from tensorflow_vnet import arguments
from tensorflow_vnet.dataloading.auto import planning
from tensorflow_vnet.dataloading.task import Task, parse_labels
from tensorflow_vnet.deploy.inherited_plan import Inheritance, inherit
from tensorflow_vnet.engine import parent_comparison
from tensorflow_vnet.modeling.known_outputs import carry_last_layer, match_labels
from tests.tensorflow_vnet.dataloading.test_plan import case
from tests.tensorflow_vnet.scans import labels_of

RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(size=(500, 8))
KERNEL = RANDOM.normal(size=(8, 3)).astype(np.float32)
BIAS = RANDOM.normal(size=3).astype(np.float32)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("LEFT_KIDNEY,liver", {1: 2, 2: 1}),
        ("5=liver,7=tumour", {1: 1}),
        ("right kidney,spleen", {}),
        ("2=label 2,3=label 3", {1: 2}),
    ],
)
def test_labels_are_matched_by_name_or_without_names_by_value(text, expected):
    assert match_labels(labels_of("liver", "left kidney"), parse_labels(text)) == expected


def test_reordered_and_added_labels_leave_every_voxel_its_name():
    parent = labels_of("a", "b")
    labels = labels_of("new", "b", "a")
    kernel, bias = carry_last_layer(KERNEL, BIAS, parent, labels)
    before = np.array(parent.names)[(FEATURES @ KERNEL + BIAS).argmax(1)]
    after = np.array(labels.names)[(FEATURES @ kernel + bias).argmax(1)]
    assert len(set(before)) == 3 and after.tolist() == before.tolist()


@pytest.mark.parametrize("is_parent_of_regions", [False, True])
def test_a_label_keeps_its_probability_as_a_region(is_parent_of_regions):
    parent = replace(labels_of("a"), order=(1,) if is_parent_of_regions else ())
    labels = replace(labels_of("new", "a"), order=(2, 1))
    old_kernel = KERNEL[:, : parent.outputs]
    old_bias = BIAS[: parent.outputs]
    kernel, bias = carry_last_layer(old_kernel, old_bias, parent, labels)
    after = labels.to_probabilities(FEATURES @ kernel + bias)
    before = parent.to_probabilities(FEATURES @ old_kernel + old_bias)
    np.testing.assert_allclose(after[:, 1], before[:, -1], atol=1e-5)
    assert after[:, 0].max() < 0.05


@pytest.mark.parametrize(
    ("dice", "new_labels", "factor"),
    [([0.97, 0.95], 0, 0.1), ([0.6, 0.8], 0, 0.3), ([0.9, 0.9], 1, 0.4), ([np.nan], 1, 1)],
)
def test_the_rate_follows_what_is_left_to_learn(dice, new_labels, factor):
    assert parent_comparison.choose_rate_factor(np.array([dice]), new_labels) == factor


@pytest.mark.parametrize(
    ("changes", "lost"),
    [
        (np.full((6, 3), -0.03), "mean_dice"),
        (np.full((6, 3), -0.01), None),
        (np.array([[-0.4], [0.1], [0.1], [-0.2], [0.1], [0.1]]), None),  # within chance
        (np.array([[0.1, -0.15, 0.1]]), "dice.b"),
    ],
)
def test_only_a_clear_loss_counts(changes, lost):
    parent = np.full((6, 4), 0.8)
    parent[:, 3] = np.nan  # a new label, whose low score is no loss
    trained = np.zeros((6, 4))
    trained[:, :3] = 0.8 + changes
    comparisons = parent_comparison.compare(parent, trained, list("uvwxyz"), list("abcd"))
    assert list(comparisons) == ["mean_dice", "dice.a", "dice.b", "dice.c"]
    assert comparisons["mean_dice"].trained == pytest.approx(trained[:, :3].mean())
    loss = parent_comparison.find_clear_loss(comparisons)
    assert (loss and loss.split()[0]) == lost


def plan_warm_start(measures, labels="organ", modalities=("MRI",), flags="", useful=True, **stored):
    stored = {
        "spacing": [1, 1, 1],
        "input_shape": [40, 56, 40],
        "normalization": ["nonzero"],
        "mirror": True,
        "flip_axes": ["x"],
        "twins": [],
    } | stored
    source = SimpleNamespace(
        record=SimpleNamespace(plan=None),
        manifest=SimpleNamespace(preprocessing=stored),
        labels=stored.pop("parent_labels", labels_of("organ")),
        modalities=stored.pop("parent_modalities", ["MRI"]),
    )
    config = arguments.read(f"train --recipe auto --data D {flags}".split()).config
    config = settings.resolve(config, weights={"strides": ["222"] * 3, "widths": [4] * 4})
    task = Task("", parse_labels(labels), list(modalities), [])
    notes = []
    config = inherit(config, Inheritance(source, task, measures, useful), None, notes.append)
    return planning.plan(config, task, measures), notes


FINE = case([58, 84, 60], [0.6, 0.6, 0.6])


def test_the_parents_grid_and_intensities_stay_unless_a_flag_gives_others():
    config, notes = plan_warm_start([FINE])
    assert (config.spacing, config.input_shape) == ((1, 1, 1), (40, 56, 40))
    assert config.normalization == ("nonzero",) and not notes
    config, _ = plan_warm_start([FINE], flags="--spacing 2,2,2")
    assert (config.spacing, config.input_shape) == ((2, 2, 2), (24, 32, 24))


def test_the_grid_is_planned_anew_only_for_a_reason():
    coarse = case([100, 100, 100], [4, 4, 4])
    assert plan_warm_start([coarse])[0].spacing == (1, 1, 1)
    assert plan_warm_start([FINE], useful=False)[0].spacing == (1, 1, 1)
    config, (note,) = plan_warm_start([coarse], useful=False)
    assert config.spacing == (4, 4, 4) and "does not find these labels" in note
    assert config.normalization == ("zscore",)

    thin = case([100, 100, 100], [0.3, 0.3, 0.3], thickness=0.12)
    thin = thin._replace(labels=[*FINE.labels, *thin.labels])
    config, (note,) = plan_warm_start([thin], labels="organ,wall")
    assert config.spacing == (0.3, 0.3, 0.3) and "wall is too thin" in note


def test_a_gpus_patch_is_cut_for_a_cpu():
    config, _ = plan_warm_start([FINE], input_shape=[160, 160, 160])
    assert (config.spacing, config.input_shape) == ((1, 1, 1), (40, 56, 40))


def test_a_channel_keeps_its_normalisation_and_twins_follow_their_names():
    two_channels = FINE._replace(foreground=FINE.foreground * 2, quartiles=[[[0, 50, 100]] * 2])
    config, _ = plan_warm_start(
        [two_channels],
        labels="4=right,7=left",
        modalities=("PET", "CT"),
        parent_labels=labels_of("left", "right"),
        parent_modalities=["CT"],
        normalization=["ct_asinh"],
        ct_window=[-200, 300],
        ct_statistics=[40, 80],
        twins=[1, 2],
    )
    assert config.normalization == ("zscore", "ct_asinh")
    assert (config.ct_window, config.ct_statistics) == ((-200, 300), (40, 80))
    assert config.twins == (7, 4)
    unmirrored, _ = plan_warm_start([FINE], mirror=False)
    assert not unmirrored.mirror and not unmirrored.flipped_axes


def test_false_positives_count_where_the_parent_rightly_finds_nothing():
    parent = np.array([[0.9], [0.9], [np.nan], [np.nan], [np.nan]])
    # The last case has the label, so the parent could not read it.
    trained = np.array([[0.9], [0.9], [0.0], [np.nan], [0.9]])
    mean = parent_comparison.compare(parent, trained, list("abcde"), ["lesion"])["mean_dice"]
    assert (mean.parent, mean.trained) == pytest.approx((0.9, 0.6))
