"""The latent search, the layer-wise fit and the teacher, against formulas in NumPy."""

import itertools

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn

from common.images.results.scoring import log_softmax
from mindspore_slb.config import Config
from mindspore_slb.engine import train_step
from mindspore_slb.engine.schedules import Schedule
from mindspore_slb.modeling import layerwise, networks, rounding, slb
from mindspore_slb.modeling.parameters import assign, load_parameters
from mindspore_slb.packed.levels import list_levels
from mindspore_slb.packed.structure import is_convolution
from tests.mindspore_slb.files import float_weights, smooth_images
from tests.mindspore_slb.modeling.test_algorithm import Weighted, normal


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_a_latent_weight_is_the_softmax_over_its_two_nearest_levels(bits):
    conv = slb.create_slb(f"W{bits}", search="latent").apply(nn.Conv2d(6, 4, 3))
    latent = np.random.default_rng(bits).uniform(-1, 2**bits, conv.latent.shape).astype("f4")
    assign(conv.latent, latent)
    distances = np.abs(latent[..., None] - np.arange(2**bits))
    is_near = distances <= np.sort(distances)[..., 1:2]

    def soft(values, temperature):
        scores = -((values[..., None].astype("f8") - np.arange(2**bits)) ** 2) / 2 * temperature
        shares = np.exp(scores - scores.max(-1, keepdims=True)) * is_near
        return shares @ list_levels(bits) / shares.sum(-1)

    factors = normal(*latent.shape)
    optimizer = nn.Momentum([conv.latent], 0.0, 0.0)
    step = nn.TrainOneStepCell(Weighted(conv).set_train(), optimizer, return_grad=True)
    for temperature in (4.0, 64.0):
        slb.set_temperature(conv, temperature)
        soft_weight = conv.compute_soft_weight().asnumpy()
        np.testing.assert_allclose(soft_weight, soft(latent, temperature), atol=1e-4)
        ends = [soft(latent.astype("f8") + shift, temperature) for shift in (-1e-6, 1e-6)]
        (gradient,) = step(Tensor(factors))[1].values()
        expected = factors * (ends[1] - ends[0]) / 2e-6
        np.testing.assert_allclose(gradient.asnumpy(), expected, atol=1e-4 * temperature)
    np.testing.assert_array_equal(
        conv.compute_hard_weight().asnumpy(), list_levels(bits)[distances.argmin(-1)]
    )


@pytest.mark.parametrize("search", ["scores", "latent"])
def test_a_search_starts_at_the_given_levels(search):
    network = slb.create_slb("W4", search=search).apply(nn.SequentialCell(nn.Conv2d(3, 4, 3)))
    weights = {"0.weight": np.random.default_rng(0).choice(list_levels(4), (4, 3, 3, 3))}
    slb.start_search_at(network, weights)
    np.testing.assert_array_equal(slb.hard_weights(network)["0.weight"], weights["0.weight"])


def test_plain_rounding_takes_the_scale_with_the_least_error():
    on_levels = np.float32([[-3, -1, 1, 3, 1, -1, 1, -1, 1, 1]]) * np.float32([[0.01], [7]])
    np.testing.assert_allclose(
        rounding.round_to_nearest(on_levels, 2), [on_levels[1] / 21] * 2, rtol=1e-6
    )
    np.testing.assert_array_equal(rounding.round_to_nearest(on_levels, 1), np.sign(on_levels))


def test_the_fit_comes_near_the_best_of_all_signs_where_rounding_does_not():
    random = np.random.default_rng(0)
    inputs = (random.standard_normal((400, 3)) @ random.standard_normal((3, 10))).astype("f4")
    inputs += 0.2 * random.standard_normal(inputs.shape, np.float32)
    weights = random.standard_normal((40, 10), np.float32)
    target = inputs @ weights.T

    def explained(rows):
        outputs = inputs @ rows.T
        return (outputs.T @ target) ** 2 / np.outer((outputs**2).sum(0), (target**2).sum(0))

    best = explained(np.float32(list(itertools.product((-1, 1), repeat=10)))).max(0).mean()
    ours = explained(rounding.fit_levels(inputs.T @ inputs, inputs.T @ target, 1)).diagonal().mean()
    plain = explained(rounding.round_to_nearest(weights, 1)).diagonal().mean()
    assert best - ours < (best - plain) / 3


@pytest.mark.parametrize(
    ("name", "side"), [("resnet8", 16), pytest.param("resnet18", 32, marks=pytest.mark.release)]
)
def test_the_layerwise_fit_follows_the_float_network_better_than_rounding(name, side):
    # Each CPU rounds to other levels, so only an error over many outputs is steady.
    weights = float_weights(name, classes=256)
    images = smooth_images(256, side)
    network = networks.build_for_inference(Config(model=name, quant_type="float"), weights)
    exact = network(Tensor(images[128:])).asnumpy()
    errors = []
    for convert in (layerwise.fit, layerwise.round_plainly):
        low_bit = convert(weights, images[:128], 2)
        kernels = [values for key, values in low_bit.items() if is_convolution(key, values)]
        assert all(np.isin(kernel, list_levels(2)).all() for kernel in kernels)
        load_parameters(network, low_bit)
        errors.append(np.square(network(Tensor(images[128:])).asnumpy() - exact).mean())
    assert errors[0] < errors[1] / 2 and errors[0] < exact.var(0).mean() / 2


def test_adamw_has_its_bias_correction_and_the_search_its_own_rate():
    layers = [nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Dense(16, 3)]
    network = slb.create_slb("W2", search="latent").apply(nn.SequentialCell(layers))
    before = {p.name: p.asnumpy().copy() for p in network.trainable_params()}
    config = Config(optimizer="AdamW", lr=0.01, search_lr=0.05, weight_decay=0)
    train = train_step.build_model(config, network, [0.002, 0.01]).train_network.set_train()
    train(Tensor(normal(4, 3, 2, 2)), Tensor(np.int32([0, 1, 2, 0])))
    moved = {p.name: np.abs(p.asnumpy() - before[p.name]).max() for p in network.trainable_params()}
    # Adam's first step is its learning rate, whatever the gradient.
    assert moved == pytest.approx({"0.latent": 0.01, "2.weight": 0.002, "2.bias": 0.002}, rel=1e-3)


def test_frozen_statistics_give_the_gradient_of_an_affine_layer():
    norm = nn.BatchNorm2d(3, use_batch_statistics=False)
    x = normal(2, 3, 4, 4)
    factors = normal(2, 3, 4, 4)
    assign(norm.moving_variance, np.float32([4, 1, 0.25]))
    assign(norm.moving_mean, np.float32([1, 2, 3]))
    norm.set_train()

    def weighted(values):
        return (norm(values) * Tensor(factors)).sum()

    by_x, (by_gamma,) = ms.grad(weighted, 0, [norm.gamma])(Tensor(x))
    gains = np.float32([[[0.5]], [[1]], [[2]]])
    means = np.float32([[[1]], [[2]], [[3]]])
    np.testing.assert_allclose(by_x.asnumpy(), factors * gains, rtol=1e-4)
    expected = (factors * (x - means) * gains).sum((0, 2, 3))
    np.testing.assert_allclose(by_gamma.asnumpy(), expected, rtol=1e-3)


def test_the_teacher_adds_its_probabilities_and_stages_to_the_loss_and_never_moves():
    config = Config(model="resnet8", quant_type="float", freeze_bn=True, use_label_smooth=False)
    student = networks.build_for_training(config, 4)
    teacher = networks.build_teacher("resnet8", float_weights())
    images = Tensor(smooth_images(4, 16))
    labels = np.int32([0, 1, 2, 3])
    ours, theirs = (log_softmax(network(images).asnumpy()) for network in (student, teacher))
    expected = -(ours[range(4), labels] + (np.exp(theirs) * ours).sum(1)).mean() / 2
    for output, target in zip(student.run_stages(images), teacher.run_stages(images), strict=True):
        expected += np.square((output - target).asnumpy()).mean() / target.asnumpy().var()
    train = train_step.build_model(config, student, 0.1, teacher=teacher).train_network.set_train()
    assert train(images, Tensor(labels)).asnumpy() == pytest.approx(expected, rel=1e-3)
    np.testing.assert_array_equal(log_softmax(teacher(images).asnumpy()), theirs)


@pytest.mark.parametrize("t_schedule", ["step", "epoch"])
def test_under_pretrained_the_schedule_begins_after_the_first_epoch(t_schedule):
    plain = Schedule(Config(epochs=10, t_schedule=t_schedule), 3)
    later = Schedule(Config(epochs=11, t_schedule=t_schedule, pretrained="auto"), 3)
    np.testing.assert_array_equal(
        later.compute_learning_rates()[3:], plain.compute_learning_rates()
    )
    assert [later.compute_temperature(n + 3) for n in range(30)] == [
        plain.compute_temperature(n) for n in range(30)
    ]
    assert later.search_epochs == plain.search_epochs + 1
