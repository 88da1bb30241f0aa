from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from common.deploy import int8
from common.deploy.predict import SingleProcess
from common.errors import UsageError
from common.images import options
from common.images.splits import ImageData, Split
from common.images.transform import draw_random_view
from common.images.tuning import invariance, linear_probe, plan, probe_guard
from paddle_resnet.config import Config


def test_the_probe_finds_the_known_boundary_between_two_gaussians():
    """With unit noise and means m apart, the log-odds have the slope m."""
    random, apart = np.random.default_rng(0), np.array([1.0, -0.5, 0, 0])
    labels = (random.random(20_000) < 0.2).astype(np.int64)
    scales = np.array([1, 10, 3, 1])
    features = (random.standard_normal((20_000, 4)) + (labels[:, None] - 0.5) * apart) * scales
    for balanced, prior in ((False, np.log(0.2 / 0.8)), (True, 0)):
        first, second = linear_probe.fit(features, labels, 2, balanced=balanced)
        assert (second - first) * [*scales, 1] == pytest.approx([*apart, prior], abs=0.06)


def test_dead_features_and_a_class_without_images_stay_finite_and_are_never_chosen():
    features = np.column_stack([np.eye(2).repeat(3, 0), np.zeros(6)])
    fitted = linear_probe.fit(features, np.repeat([0, 1], 3), 3)
    assert (features @ fitted[:, :-1].T + fitted[:, -1]).argmax(1).tolist() == [0, 0, 0, 1, 1, 1]
    assert np.isfinite(linear_probe.fit(np.zeros((4, 3)), np.array([0, 1, 0, 1]), 2)).all()


def test_a_large_set_is_sampled_with_every_class(monkeypatch):
    monkeypatch.setattr(linear_probe, "MAX_IMAGES", 10)
    labels = np.repeat([0, 1, 2], [69, 30, 1])
    sample = linear_probe.draw_sample(Split(Path(), list(map(str, range(100))), labels), seed=0)
    assert np.bincount(sample.labels).tolist() == [6, 3, 1]


def test_more_images_train_more_stages_and_the_budget_scales_the_epochs():
    plans = [plan.choose_for_size(images, 224, 1) for images in (50, 500, 5_000, 50_000)]
    assert [own["frozen_stages"] for own in plans] == [3, 3, 2, 1]
    assert [own["epochs"] for own in plans] == [11, 6, 5, 5]
    assert [plan.choose_for_size(500, 224, b)["epochs"] for b in (0, 1, 2)] == [1, 6, 11]


def test_auto_names_the_hubs_weights_or_says_that_it_has_none():
    config = options.resolve_pretrained(Config(model="ResNet18", pretrained="auto"))
    assert config.pretrained == "timm/resnet18.a1_in1k"
    with pytest.raises(UsageError, match="none for ResNet8"):
        options.resolve_pretrained(Config(model="ResNet8", pretrained="auto"))


def marked(root, place):
    """Two classes of noisy pictures, with a bright mark at `place(label, random)`."""
    random, labels = np.random.default_rng(0), np.arange(80) % 2
    for number, label in enumerate(labels):
        pixels = random.integers(60, 90, (32, 96, 3), np.uint8)
        pixels[place(label, random)] = 255
        Image.fromarray(pixels).save(root / f"{number}.png")
    return Split(root, [f"{number}.png" for number in range(80)], labels)


def coarse_pixels(split):
    return np.array([np.ravel(split.image(i).resize((6, 2))) / 255 for i in range(len(split))])


@pytest.mark.parametrize(
    ("place", "may_mirror", "may_crop"),
    [
        (lambda label, _: np.s_[:, :48] if label else np.s_[:, 48:], False, None),
        (lambda label, random: np.s_[..., label], True, True),
        (lambda label, _: np.s_[: 32 * label, [*range(4), *range(92, 96)]], True, False),
    ],
    ids=["left or right", "colour", "a spot near the ends"],
)
def test_flips_and_crops_are_used_only_where_they_keep_the_label(
    tmp_path, place, may_mirror, may_crop
):
    train = marked(tmp_path, place)
    features = coarse_pixels(train)
    assert invariance.may_mirror(train, features, coarse_pixels) == may_mirror
    assert may_crop in (None, invariance.may_crop(train, features, coarse_pixels))


def test_the_whole_of_a_long_picture_is_seen_in_training_and_in_the_test():
    pixels = np.zeros((20, 200, 3), np.uint8)
    pixels[:, -12:] = 255
    config, image = (
        Config(whole_picture=True, crop_scale=(1, 1), flip=False),
        Image.fromarray(pixels),
    )
    views = [
        config.test_transform.view(image),
        draw_random_view(image, 32, np.random.default_rng(0), config),
    ]
    assert all(view[:, -1].min() == 255 and not view[:, 0].any() for view in views)


@pytest.mark.parametrize(
    ("images", "tuned", "kept"),
    [
        (400, 0.6, "epoch 0"),
        (400, 0.89, None),
        (400, 1.0, None),
        (120, 0.9, "epoch 0"),
        (120, 0.94, "epoch 0"),
        (120, 1.0, None),
    ],
)
def test_training_groups_set_aside_decide_between_the_probe_and_fine_tuning(images, tuned, kept):
    units = np.arange(images) // 4
    train = Split(Path(), list(map(str, range(images))), units % 2, group_ids=units)
    config = Config(keep_probe=True, fit_classifier=True, epochs=3)
    data = probe_guard.hold_out_if_needed(config, ImageData(["a", "b"], train, train.take([])))
    assert len(data.calibration_split) == {400: 40, 120: 24}[images]
    assert not set(data.calibration_split.group_ids) & set(data.finetune_split.group_ids)
    progress = SimpleNamespace(next_epoch=2, history=[{"train.check_score": 0.9}])
    run = SimpleNamespace(progress=progress, log=SingleProcess(), checkpoint_of="epoch {}".format)
    meter = SimpleNamespace(scores=lambda: {"top1": tuned})
    assert (
        probe_guard.find_better_probe(
            run, data, 2, lambda split: split is data.calibration_split and meter
        )
        == kept
    )


def test_an_int8_file_that_loses_more_than_a_point_is_not_the_default():
    assert [int8.choose_default_file("a.int8.onnx", 0.9, top1) for top1 in (0.89, 0.88)] == [
        "a.int8.onnx",
        "a.onnx",
    ]
