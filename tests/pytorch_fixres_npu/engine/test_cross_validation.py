"""The probe and its calibration, on features and scores with known answers."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from common.images.splits import Split
from common.logging import Log
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.engine import cross_validation, scores, suspects
from pytorch_fixres_npu.engine.out_of_fold import OutOfFold
from pytorch_fixres_npu.modeling import calibration, ridge


def clouds(count, noise, seed=0, classes=4):
    random, labels = np.random.default_rng(seed), np.arange(count) % classes
    features = (np.eye(32)[labels] + random.normal(0, noise, (count, 32))).astype(np.float32)
    return Split(Path(), [f"{n}.jpg" for n in range(count)], labels), features


def out_of_fold(split, features):
    return cross_validation.cross_validate(Config(), split, features, 4, Log())


def find_suspects(split, features):
    held = out_of_fold(split, features)
    scale = calibration.fit_scaling(held.outputs, held.targets, multi_label=False).scale
    probabilities = torch.tensor(scale * held.outputs).softmax(1).numpy()
    return suspects.find(
        Config(), split, OutOfFold(held.items, held.targets, probabilities), "abcd"
    )


def test_a_weak_model_doubts_few_of_the_labels_that_it_gets_wrong():
    split, features = clouds(400, 1.0)
    assert out_of_fold(split, features).score(Config()) < 0.6
    assert len(find_suspects(split, features)) < 0.1 * 400


def test_flipped_labels_are_the_first_suspects():
    split, features = clouds(200, 0.1)
    split.labels[:8] = (split.labels[:8] + 1) % 4
    listed = find_suspects(split, features)
    assert {suspect[:3] for suspect in listed} == {
        (f"{n}.jpg", "abcd"[(n + 1) % 4], "abcd"[n % 4]) for n in range(8)
    }
    assert [suspect.score for suspect in listed] == sorted(
        (suspect.score for suspect in listed), reverse=True
    )


def test_a_balanced_model_needs_more_reason_to_suggest_a_rare_class():
    labels = np.repeat([0, 1], [100, 10])
    targets = np.eye(2, dtype=bool)[labels]
    probabilities = targets.astype("f")
    probabilities[[0, 1, 100]] = [[0.1, 0.9], [0.01, 0.99], [0.9, 0.1]]
    split = Split(Path(), list(map(str, range(110))), labels)
    held_out = OutOfFold(np.arange(110), targets, probabilities)

    def list_files(config):
        return {suspect.file for suspect in suspects.find(config, split, held_out, "ab")}

    assert list_files(Config(class_balanced=True)) == {"1", "100"}
    assert list_files(Config(class_balanced=False)) == {"0", "1", "100"}


def test_repeated_shots_and_groups_do_not_vouch_for_themselves():
    split, features = clouds(24, 50)
    shots = np.arange(192) % 24
    repeated = Split(Path(), split.files * 8, split.labels[shots])
    features = features[shots] + clouds(192, 10)[1]
    by_image = ridge.draw_folds(repeated.labels, np.arange(192), 0)
    leaky = cross_validation.predict_folds(Config(), repeated, features, 4, by_image, Log())
    assert leaky.score(Config()) > 0.9
    assert out_of_fold(repeated, features).score(Config()) < 0.6
    patients = replace(repeated, group_ids=shots % 12)
    assert len(set(cross_validation.group_look_alikes(patients, features))) == 12


def test_new_images_get_true_probabilities_and_foreign_ones_are_unknown():
    (split, features), (fresh, others) = clouds(800, 0.35), clouds(4000, 0.35, seed=1)
    held = out_of_fold(split, features)
    scaling = calibration.fit_scaling(held.outputs, held.targets, multi_label=False)
    logits = ridge.fit(features, split.targets(4), balanced=False).rescale(*scaling)(others)
    meter = scores.SingleLabelMeter(fresh.labels)
    meter.add(range(4000), logits)
    assert meter.scores()["calibration_error"] < 0.03 and 0.8 < meter.scores()["top1"] < 0.97
    centres = cross_validation.compute_centres(features, split)
    confidence = cross_validation.fit_confidence(Config(), held, centres, scaling)
    familiar, foreign = (
        confidence.predict(torch.tensor(logits), torch.tensor(values))[1].float().mean()
        for values in (others, others - 2)
    )
    assert 0.01 < familiar < 0.05 and foreign == 1


def test_small_classes_get_their_share_of_new_images():
    def drawn(counts, seed):
        labels = np.repeat(range(4), counts)
        features = np.eye(256)[labels] + np.random.default_rng(seed).normal(
            0, 0.3, (len(labels), 256)
        )
        return Split(Path(), [""] * len(labels), labels), features.astype(np.float32)

    (split, features), (fresh, others) = drawn([400, 15, 15, 15], 0), drawn([500] * 4, 1)
    held = cross_validation.cross_validate(Config(class_balanced=True), split, features, 4, Log())
    outputs = ridge.fit(features, split.targets(4), balanced=True)(others)
    plain, adjusted = (
        (values.argmax(1) == fresh.labels).mean()
        for values in (outputs, outputs + held.logit_adjustment)
    )
    assert adjusted > plain + 0.1
    assert not out_of_fold(split, features).logit_adjustment.any()


def test_no_stored_centre_is_the_mean_of_a_few_images():
    split, features = clouds(12, 0.1)
    assert len(cross_validation.compute_centres(features, split)) == 1
    assert not cross_validation.compute_centres(features[:4], split.take(np.arange(4))).any()


def test_scores_follow_their_definitions():
    is_set = np.array([1, 0, 1, 0], bool)
    assert scores.average_precision(np.array([4, 3, 2, 1]), is_set) == pytest.approx(5 / 6)
    assert scores.average_precision(np.ones(4), is_set) == 0.5
    assert scores.calibration_error(np.array([1, 1, 0.6, 0.6]), is_set) == pytest.approx(0.3)
    meter = scores.SingleLabelMeter(np.array([0] * 9 + [1]))
    meter.add(range(10), np.tile([1.0, 0], (10, 1)))
    assert list(meter.scores().items())[:2] == [("balanced_accuracy", 0.5), ("top1", 0.9)]
