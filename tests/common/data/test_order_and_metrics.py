import math

import numpy as np
import pytest

from common import metrics
from common.data import order
from common.images.results import scoring


def epoch(*training, world=1):
    """The batches of all ranks, in the order in which one process would take them."""
    ranks = [list(order.draw_training_batches(*training, rank, world)) for rank in range(world)]
    return [batch for together in zip(*ranks, strict=True) for batch in together]


def test_for_any_training_the_order_does_not_depend_on_the_process_count():
    drawn = np.random.default_rng(0).integers(1, [200, 20, 13, 2**31, 100], (100, 5)).tolist()
    for training in drawn:
        size, batch, replicas = training[:3]
        alone = epoch(*training)
        for world in [count for count in range(2, 13) if replicas % count == 0]:
            assert epoch(*training, world=world) == alone, (training, world)
        samples = [sample for samples in alone for sample in samples]
        assert {len(samples) for samples in alone} == {batch}, training
        assert size <= len(samples) < size + batch * replicas, training
        assert sorted(sample.item for sample in samples[:size]) == list(range(size)), training
        assert len({sample.draw for sample in samples}) == len(samples), training


def test_seed_and_epoch_each_change_the_order_and_the_draws():
    firsts = [epoch(50, 8, 1, seed, number)[0] for seed, number in ((0, 0), (0, 1), (1, 0))]
    assert len({tuple(sample.item for sample in batch) for batch in firsts}) == 3
    assert len({sample.generator().random() for batch in firsts for sample in batch}) == 24


def test_imagenet_has_the_references_626_steps():
    assert order.count_steps_per_epoch(1281167, 256, 8) == 626


def test_for_any_sharding_each_validation_example_is_dealt_once_in_the_same_batch():
    for case in np.random.default_rng(0).integers([0, 1, 1], [120, 70, 10], (200, 3)).tolist():
        size, batch, world = case
        shares = [order.list_evaluation_batches(size, batch, rank, world) for rank in range(world)]
        dealt = sorted(samples for share in shares for samples in share)
        assert dealt == order.list_evaluation_batches(size, batch, 0, 1), case
        assert [sample.item for samples in dealt for sample in samples] == list(range(size)), case
        assert max(map(len, shares)) - min(map(len, shares)) <= 1, case


def test_scores_of_a_known_case():
    probabilities = np.array([0.3, 0.25, 0.2, 0.15, 0.06, 0.04])
    meter = scoring.ClassificationMetrics(np.array([0, 4, 5]))
    meter.add([2], np.log([probabilities]) + 1000)
    with pytest.raises(AssertionError, match="exactly once"):
        meter.scores()
    meter.add([0, 1], np.log([probabilities] * 2))
    loss = -math.log(0.3 * 0.06 * 0.04) / 3
    assert meter.scores() == pytest.approx({"top1": 1 / 3, "top5": 2 / 3, "loss": loss})


def test_latency_quantiles():
    latency = metrics.summarise_latency([n / 1000 for n in range(101)])
    assert [latency[f"latency_{k}"] for k in ("avg", "p90", "p99")] == pytest.approx([50, 90, 99])
