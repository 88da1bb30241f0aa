from types import SimpleNamespace

import numpy as np
import pytest

from common.data.order import Sample, draw_epoch_order
from common.images.tuning.augmentation import Augmentation

OFF = {"mixup": 0, "cutmix": 0, "trivial_augment": False, "random_erasing": 0}
NOISE = np.random.default_rng(0).integers(40, 100, (32, 32, 3), np.uint8)


def having(**settings):
    return Augmentation(SimpleNamespace(**OFF | settings), 32)


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_the_weight_of_the_second_label_is_its_images_share_of_the_pixels(kind):
    labels, more, weights = np.array([0, 1]), having(**{kind: 1}), []
    batch = np.stack([np.full((32, 32, 3), 255 * label, np.uint8) for label in labels])
    for position in range(200):
        samples = [Sample(0, (0, 0, position))] * 2
        mixed, targets = more.mix(batch, samples), more.targets(labels, samples)
        assert targets.second.tolist() == [1, 0]
        assert mixed[0].mean() / 255 == pytest.approx(targets.weights[0], abs=0.002)
        assert len(np.unique(mixed[0])) == 1 or kind == "cutmix"
        weights.append(targets.weights[0])
    # Beta(1, 1) is uniform. A side s of CutMix's box keeps s - s * s / 4 inside the image.
    assert np.mean(weights) == pytest.approx({"mixup": 0.5, "cutmix": 0.3}[kind], abs=0.05)


def test_erasing_has_its_probability_and_its_range_of_areas():
    crops = [having(random_erasing=0.25).apply(NOISE, Sample(0, (0, 0, p))) for p in range(400)]
    areas = np.array([(crop != NOISE).all(axis=2).mean() for crop in crops])
    assert (areas > 0).mean() == pytest.approx(0.25, abs=0.06)
    assert areas[areas > 0].min() > 0.01 and 0.25 < areas.max() < 0.36


def test_trivial_augment_follows_the_draw_and_spares_evaluation():
    more = having(trivial_augment=True, mixup=1, random_erasing=0)
    first, again = ([more.apply(NOISE, Sample(0, (0, 0, p))) for p in range(99)] for _ in "ab")
    assert np.array_equal(first, again) and len({crop.tobytes() for crop in first}) > 60
    assert more.apply(NOISE, Sample(0)) is NOISE and more.targets([0], [Sample(0)]) is None


def test_balanced_sampling_gives_each_class_its_share_and_repeats_evenly():
    labels = np.repeat([0, 1, 3], [90, 6, 3])
    order = draw_epoch_order(99, seed=1, epoch=2, balance=labels)
    assert np.bincount(labels[order]).tolist() == [33, 33, 0, 33]
    seen = np.bincount(order, minlength=99)
    assert seen[:90].max() == 1 and set(seen[90:96]) == {5, 6} and set(seen[96:]) == {11}
    assert set(order) != set(draw_epoch_order(99, 1, 3, labels))
