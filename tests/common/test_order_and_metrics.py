import math

import numpy as np
import pytest

from common import metrics, order


def epoch(world, number=0):
    """The batches of 4 replicas, in the order in which one process would take them."""
    ranks = [list(order.training_batches(50, 3, 4, 7, number, r, world)) for r in range(world)]
    return [batch for together in zip(*ranks, strict=True) for batch in together]


def test_order_and_draws_do_not_depend_on_the_process_count():
    assert epoch(1) == epoch(2) == epoch(4)
    samples = [sample for batch in epoch(1) for sample in batch]
    assert len(samples) == 60 and sorted(s.item for s in samples[:50]) == list(range(50))
    assert len({sample.generator().random() for sample in samples}) == 60
    assert [s.item for s in epoch(1, number=1)[0]] != [s.item for s in samples[:3]]


def test_imagenet_has_the_references_626_steps():
    assert order.steps_per_epoch(1281167, 256, 8) == 626


@pytest.mark.parametrize(("batch", "world"), [(1, 1), (4, 3), (64, 2)])
def test_each_validation_example_is_dealt_once(batch, world):
    dealt = [b for rank in range(world) for b in order.evaluation_batches(11, batch, rank, world)]
    assert sorted(sample.item for samples in dealt for sample in samples) == list(range(11))


def test_scores_of_a_known_case():
    probabilities = np.array([0.3, 0.25, 0.2, 0.15, 0.06, 0.04])
    tally = metrics.Tally(np.array([0, 4, 5]))
    tally.add([2], np.log([probabilities]) + 1000)
    with pytest.raises(AssertionError, match="exactly once"):
        tally.scores()
    tally.add([0, 1], np.log([probabilities] * 2))
    loss = -math.log(0.3 * 0.06 * 0.04) / 3
    assert tally.scores() == pytest.approx({"top1": 1 / 3, "top5": 2 / 3, "loss": loss})


def test_latency_quantiles():
    latency = metrics.latency_ms([n / 1000 for n in range(101)])
    assert [latency[f"latency_{k}"] for k in ("avg", "p90", "p99")] == pytest.approx([50, 90, 99])
