from pathlib import Path

import numpy as np
import pytest

from common.errors import UsageError
from common.images import options
from common.images.splits import Split
from common.images.tuning import linear_probe, plan
from paddle_resnet.config import Config


def test_the_probe_finds_the_known_boundary_between_two_gaussians():
    """With unit noise and means m apart, the log-odds have the slope m."""
    random, apart = np.random.default_rng(0), np.array([1.0, -0.5, 0, 0])
    labels = (random.random(20_000) < 0.2).astype(np.int64)
    scales = np.array([1, 10, 3, 1])
    features = (random.standard_normal((20_000, 4)) + (labels[:, None] - 0.5) * apart) * scales
    for balanced, prior in ((False, np.log(0.2 / 0.8)), (True, 0)):
        first, second = linear_probe.fit(features, labels, 2, balanced)
        assert (second - first) * [*scales, 1] == pytest.approx([*apart, prior], abs=0.06)


def test_dead_features_and_a_class_without_images_stay_finite_and_are_never_chosen():
    features = np.column_stack([np.eye(2).repeat(3, 0), np.zeros(6)])
    fitted = linear_probe.fit(features, np.repeat([0, 1], 3), 3)
    assert (features @ fitted[:, :-1].T + fitted[:, -1]).argmax(1).tolist() == [0, 0, 0, 1, 1, 1]
    assert np.isfinite(linear_probe.fit(np.zeros((4, 3)), np.array([0, 1, 0, 1]), 2)).all()


def test_a_large_set_is_sampled_with_every_class(monkeypatch):
    monkeypatch.setattr(linear_probe, "MAX_IMAGES", 10)
    labels = np.repeat([0, 1, 2], [69, 30, 1])
    sample = linear_probe.sample_of(Split(Path(), list(map(str, range(100))), labels), seed=0)
    assert np.bincount(sample.labels).tolist() == [6, 3, 1]


def test_more_images_train_more_stages_and_the_budget_scales_the_epochs():
    plans = [plan.for_size(images, 224, 1) for images in (50, 500, 5_000, 50_000)]
    assert [own["frozen_stages"] for own in plans] == [3, 3, 2, 1]
    assert [own["epochs"] for own in plans] == [11, 6, 5, 5]
    assert [plan.for_size(500, 224, b, adapts=True)["epochs"] for b in (0, 1, 2)] == [1, 7, 12]


def test_auto_names_the_hubs_weights_or_says_that_it_has_none():
    config = options.with_pretrained_located(Config(model="ResNet18", pretrained="auto"))
    assert config.pretrained == "timm/resnet18.a1_in1k"
    with pytest.raises(UsageError, match="none for ResNet8"):
        options.with_pretrained_located(Config(model="ResNet8", pretrained="auto"))
