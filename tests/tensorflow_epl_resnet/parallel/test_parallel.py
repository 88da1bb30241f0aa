"""The strategies' parts, in one process."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from common.errors import UsageError
from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.engine import strategies
from tensorflow_epl_resnet.modeling import resnet
from tensorflow_epl_resnet.parallel import gradients, recomputation_plan
from tensorflow_epl_resnet.parallel.loss_scale import LossScale
from tests import examples, mixed_loss
from tests.tensorflow_epl_resnet import problem

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@pytest.fixture(autouse=True)
def _plain_keys():
    parallel.init()
    yield
    parallel.init(parallel.Config({"amp.level": ""}))


def flat_model():
    """Residual connections with no layer for a block, as in keras.applications."""
    x = inputs = keras.Input((5, 5, 3))
    for _ in range(4):
        branch = keras.layers.BatchNormalization()(keras.layers.Conv2D(3, 1)(x))
        x = keras.layers.ReLU()(x + keras.layers.Dropout(0.3)(branch))
    return keras.Model(inputs, keras.layers.Dense(problem.CLASSES)(keras.layers.Flatten()(x)))


def nested_model():
    def block():
        dense = keras.layers.Dense(4, kernel_regularizer="l2")
        return keras.Sequential(
            [dense, keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
        )

    head = [keras.layers.Flatten(), keras.layers.Dense(problem.CLASSES)]
    return keras.Sequential([keras.Input((5, 5, 3)), block(), block(), *head])


@pytest.mark.parametrize("make", [flat_model, nested_model])
def test_recomputation_is_exact_with_dropout_and_moves_bn_once(make):
    weights, products = {}, {}
    for kind in ("", "auto"):
        parallel.init(parallel.Config({"gradient_checkpoint.type": kind}))
        keras.utils.set_random_seed(0)
        model = make()
        trainer = parallel.Trainer(model, problem.sgd(), LOSS)
        for step in range(problem.STEPS):
            trainer.step(*problem.batch(step, 0))
        graph = trainer.step.get_concrete_function(*problem.batch(0, 0)).graph
        products[kind] = sum(op.type == "Rsqrt" for op in graph.get_operations())
        weights[kind] = model.get_weights()
    assert products["auto"] > products[""] > 0  # BN's forward pass is in the graph again
    for plain, recomputed in zip(*weights.values(), strict=True):
        np.testing.assert_allclose(recomputed, plain, atol=1e-6)


def test_variables_set_keys_and_code_wins(monkeypatch):
    monkeypatch.setenv("EPL_ZERO_LEVEL", "V0")
    monkeypatch.setenv("EPL_PIPELINE_NUM_MICRO_BATCH", "4")
    config = parallel.Config({"zero.level": "v1"})
    assert (config["zero.level"], config["pipeline.num_micro_batch"]) == ("v1", 4)
    monkeypatch.setenv("EPL_OFFLOAD_LEVEL", "v0")
    with pytest.raises(UsageError, match="EPL_OFFLOAD_LEVEL is not implemented"):
        parallel.Config()
    monkeypatch.undo()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("pipeline.strategy", "fastest"),
        ("io.slicing", True),
        ("zero.level", "v2"),
        ("amp.loss_scale", -1),
        ("zero.levle", "v0"),
    ],
)
def test_keys_and_values_that_are_not_implemented_are_refused_by_name(key, value):
    with pytest.raises(UsageError, match=key):
        parallel.Config({key: value})


def test_keys_that_change_no_number_are_reported(capsys):
    parallel.init(parallel.Config({"communication.num_communicators": 4, "offload.level": ""}))
    assert capsys.readouterr().out.endswith("no number: communication.num_communicators\n")


def test_what_would_silently_do_nothing_is_refused():
    with pytest.raises(UsageError, match="Classifier"), parallel.split(1):
        keras.layers.Dense(3)
    with pytest.raises(UsageError, match=r"replicate\(4\)"):
        parallel.replicate(4)
    built_too_early = problem.network()
    for keys, named in (
        ({"amp.level": "O1"}, "after init"),
        ({"gradient_checkpoint.type": "collection"}, "mark_for"),
    ):
        parallel.init(parallel.Config(keys))
        with pytest.raises(UsageError, match=named):
            parallel.Trainer(built_too_early, problem.sgd(), LOSS)


def test_the_dynamic_scale_doubles_after_2000_clean_steps_and_a_fixed_one_stays():
    dynamic, fixed = LossScale("dynamic"), LossScale(10000.0)
    dynamic.clean_steps.assign(1998)
    seen = []
    for is_finite in (True, True, True, False):
        for scale in (dynamic, fixed):
            scale.update(tf.constant(is_finite))
        seen.append(float(dynamic.scale))
    assert seen == [2**15, 2**16, 2**16, 2**15]
    assert (float(fixed.scale), int(fixed.skipped_steps)) == (10000, 1)


def test_dealing_and_grouping_cover_each_variable_once_and_balance():
    random = np.random.default_rng(0)
    for _ in range(100):
        sizes, count = random.integers(1, 1000, random.integers(1, 40)), int(random.integers(1, 7))
        groups, shares = (
            gradients.divide_into_buckets(sizes, count),
            gradients.assign_owners(sizes, count),
        )
        assert len(groups) <= count and np.concatenate(groups).tolist() == list(range(len(sizes)))
        assert sorted(index for indices in shares for index in indices) == list(range(len(sizes)))
        assert np.ptp([sizes[indices].sum() for indices in shares]) <= sizes.max()


def test_the_loss_of_mixed_images_follows_its_definition():
    classifier = parallel.Classifier(features=4, classes=5, smoothing=0.1)
    features = tf.constant(np.random.default_rng(0).standard_normal((3, 4), np.float32))
    labels = (np.array([0, 1, 4]), np.array([2, 1, 0]), np.array([0, 0.3, 0.8], np.float32))
    expected = mixed_loss.expected(classifier.compute_logits(features), *labels, smoothing=0.1)
    assert float(classifier(features, labels)) == pytest.approx(expected, rel=1e-5)


def test_a_resnet_in_bfloat16_moves_its_weights_as_in_float32():
    random = np.random.default_rng(0)
    batch = random.integers(256, size=(16, 16, 16, 3), dtype=np.uint8), np.arange(16) % 4
    moves = {}
    for level in (None, "o1"):
        config = Config(model="resnet8", optimizer="sgd", amp_level=level, amp_dtype="bfloat16")
        trainer = strategies.build_trainer(config, 4)
        before = np.concatenate([v.numpy().ravel() for v in trainer.replicated_variables])
        trainer.step(*batch)
        after = np.concatenate([v.numpy().ravel() for v in trainer.replicated_variables])
        moves[trainer.model.compute_dtype] = after - before
    error = np.linalg.norm(moves["bfloat16"] - moves["float32"]) / np.linalg.norm(moves["float32"])
    assert 0 < error < 0.2


def test_resnet50_recomputes_all_but_its_last_five_units():
    backbone = resnet.Backbone(Config(resnet_version="torchvision"))
    images = tf.zeros((1, 64, 64, 3))
    plan = recomputation_plan.plan_for_model(backbone, "auto")
    recomputed = recomputation_plan.drop_small_last_blocks(plan, images)
    assert recomputed == [backbone.stem, *backbone.units[:-5]]


@pytest.mark.slow
def test_the_example_of_the_readme():
    images = np.random.default_rng(0).random((2, 32, 32, 3), np.float32)
    batches = [(images, np.array([7, 99_999]))]
    names = examples.run("tensorflow_epl_resnet/README.md", this_workers_batches=batches)
    assert float(names["loss"]) == pytest.approx(np.log(100_000), abs=1)
