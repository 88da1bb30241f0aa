"""The layers and schedules, against Golden Stick and formulas in NumPy."""

from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn
from mindspore_gs.quantization.slb.slb_fake_quantizer import SlbFakeQuantizerPerLayer
from mindspore_gs.quantization.slb.slb_quant_aware_training import TemperatureScheduler

from common.errors import UsageError
from mindspore_slb.config import QUANT_TYPES, Config
from mindspore_slb.engine import train_step
from mindspore_slb.engine.schedules import Schedule
from mindspore_slb.modeling import layers, networks, slb
from mindspore_slb.modeling.parameters import load_parameters
from mindspore_slb.packed.levels import list_levels
from tests import examples

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, dtype=np.float32)


class Weighted(nn.Cell):
    """The sum of a convolution's current weight times given factors."""

    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def construct(self, factors):
        return (self.conv.select_weight() * factors).sum()


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_weights_and_gradients_are_golden_sticks(bits):
    conv = slb.create_slb(f"W{bits}").apply(nn.Conv2d(6, 4, 3, group=2))
    assert conv.scores.shape == (4, 3, 3, 3, 2**bits)
    oracle = SlbFakeQuantizerPerLayer(bits)
    scores = Tensor(conv.scores.asnumpy())
    factors = Tensor(normal(4, 3, 3, 3))
    ours = Weighted(conv).set_train()
    # As in training: the cell is compiled once, and the temperature changes under it.
    step_cell = nn.TrainOneStepCell(ours, nn.Momentum([conv.scores], 0.0, 0.0), return_grad=True)

    def weighted_by_oracle(given):
        return (oracle(given) * factors).sum()

    for temperature in (1.0, 7.5, 1470.0):
        slb.set_temperature(conv, temperature)
        oracle.set_temperature(temperature)
        soft = oracle.set_train()(scores).asnumpy()
        np.testing.assert_allclose(conv.compute_soft_weight().asnumpy(), soft, atol=1e-4)
        theirs = ms.grad(weighted_by_oracle)(scores).asnumpy()
        (gradient,) = step_cell(factors)[1].values()
        np.testing.assert_allclose(gradient.asnumpy(), theirs, atol=2e-5 * temperature)
    hard = oracle.set_train(False)(scores).asnumpy()
    np.testing.assert_array_equal(conv.set_train(False).select_weight().asnumpy(), hard)


@pytest.mark.parametrize(
    ("epochs", "start", "end", "factor"),
    [(100, 0.2, 0.6, 1.2), (100, 0.4, 0.9, 1.12), (7, 0, 1, 3)],
)
def test_the_temperature_and_end_flag_are_golden_sticks(epochs, start, end, factor):
    times = {"t_start_time": start, "t_end_time": end, "t_factor": float(factor)}
    schedule = Schedule(Config(epochs=epochs, **times), 3)
    oracle = SlbFakeQuantizerPerLayer()
    scheduler = TemperatureScheduler(SimpleNamespace(train_network=oracle), epochs, **times)
    for epoch in range(epochs):
        facts = SimpleNamespace(cur_epoch_num=epoch + 1)
        scheduler.epoch_begin(SimpleNamespace(original_args=lambda facts=facts: facts))
        ours = [schedule.compute_temperature(3 * epoch + index) for index in range(3)]
        assert ours == pytest.approx([oracle.temperature.asnumpy()[0]] * 3, rel=1e-6)
        assert (epoch >= schedule.search_epochs) == bool(oracle.flag_temperature_end_changing)


def test_the_temperature_per_step_is_geometric_between_its_times():
    schedule = Schedule(Config(epochs=10, t_schedule="step", t_end_time=0.9), 10)
    values = np.array([schedule.compute_temperature(step) for step in range(100)])
    np.testing.assert_allclose(values[:20], 1)
    np.testing.assert_allclose(values[20:90] / values[19:89], 1470 ** (1 / 70))
    np.testing.assert_allclose(values[89:], 1470)
    assert schedule.search_epochs == 9


@pytest.mark.parametrize(
    ("settings", "named"), [({"epochs": 3}, "end flag"), ({"epochs": 20000}, "--t-factor")]
)
def test_a_schedule_that_cannot_train_is_refused(settings, named):
    with pytest.raises(UsageError, match=named):
        Schedule(Config(**settings), 1).check()


@pytest.mark.parametrize(
    ("mode", "at_60", "at_85"),
    [
        ("poly", 0.25, 0.03515625),
        ("linear", 0.55, 0.26875),
        ("cosine", 0.273537, 0.024668),
        ("steps", 0.01, 0.001),
    ],
)
def test_learning_rates(mode, at_60, at_85):
    rates = {"lr_init": 0.2, "lr": 1.0, "lr_end": 0.1, "warmup_epochs": 2}
    values = Schedule(Config(epochs=10, schedule=mode, **rates), 10).compute_learning_rates()
    assert values[[0, 10, 20, 60, 85]] == pytest.approx([0.2, 0.6, 1, at_60, at_85], abs=2e-5)


def test_activations_are_rounded_to_256_values_once_active():
    quantiser = layers.ActivationQuantiser()
    x = normal(4, 3, 8, 8) + 1
    for training in (True, False):
        np.testing.assert_allclose(quantiser.set_train(training)(Tensor(9 * x)).asnumpy(), 9 * x)
    slb.quantise_activations(quantiser)
    size = (x.max() - x.min()) / 255
    rounded = quantiser.set_train()(Tensor(x)).asnumpy()
    np.testing.assert_allclose(rounded, np.rint(x / size) * size, atol=1e-5)
    np.testing.assert_array_equal(ms.grad(quantiser)(Tensor(x)).asnumpy(), 1)
    lowest = np.rint(x.min() / size)
    clipped = np.rint(2 * x / size).clip(lowest, lowest + 255) * size
    outputs = quantiser.set_train(False)(Tensor(2 * x)).asnumpy()
    np.testing.assert_allclose(outputs, clipped, atol=1e-5)


def test_any_networks_convolutions_are_replaced_and_the_rest_stays():
    inner = nn.SequentialCell(nn.Conv2d(4, 4, 3, stride=2, dilation=1, has_bias=True), nn.ReLU())
    first = nn.Conv2d(3, 4, (1, 3), pad_mode="valid")
    network = slb.create_slb("W2").apply(nn.SequentialCell(first, nn.BatchNorm2d(4), inner))
    names = [parameter.name for parameter in network.trainable_params()]
    assert sorted(names) == ["0.scores", "1.beta", "1.gamma", "2.0.bias", "2.0.scores"]
    weights = slb.hard_weights(network)
    assert set(weights["2.0.weight"].flat) == set(list_levels(2))
    plain = nn.SequentialCell(
        nn.Conv2d(3, 4, (1, 3), pad_mode="valid"),
        nn.BatchNorm2d(4),
        nn.SequentialCell(nn.Conv2d(4, 4, 3, stride=2, has_bias=True), nn.ReLU()),
    )
    load_parameters(plain, weights)
    x = Tensor(normal(2, 3, 9, 9))
    np.testing.assert_array_equal(network.set_train(False)(x).asnumpy(), plain(x).asnumpy())


@pytest.mark.parametrize("quant_type", [name for name in QUANT_TYPES if name != "float"])
def test_each_type_learns_and_the_scores_stop_at_the_end_flag(quant_type):
    """Stripes of two directions, which a random first layer cannot tell apart well."""
    labels = np.arange(64, dtype=np.int32) % 2
    stripes = np.tile(np.float32([1, -1]), (8, 4))
    images = np.stack([stripes, stripes.T])[labels][:, None] + 2 * normal(64, 3, 8, 8)
    ms.set_seed(0)
    layers_ = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AvgPool2d(8), nn.Flatten()]
    network = slb.create_slb(quant_type).apply(nn.SequentialCell([*layers_, nn.Dense(4, 2)]))
    slb.quantise_activations(network)
    batch = (Tensor(images), Tensor(labels))
    first = slb.hard_weights(network)["0.weight"]
    train = train_step.build_model(Config(), network, 0.1).train_network.set_train()
    for temperature in np.geomspace(1, 1470, 120):
        slb.set_temperature(network, temperature)
        train(*batch)
    slb.end_search(network)
    scores = network[0].scores.asnumpy().copy()
    dense = network[5].weight.asnumpy().copy()
    train = train_step.build_model(Config(), network, 0.1).train_network.set_train()
    for _ in range(30):
        train(*batch)
    np.testing.assert_array_equal(network[0].scores.asnumpy(), scores)
    assert (network[5].weight.asnumpy() != dense).all()
    assert (slb.hard_weights(network)["0.weight"] != first).mean() > 0.2
    assert (network.set_train(False)(batch[0]).asnumpy().argmax(1) == labels).mean() >= 0.95


@pytest.mark.parametrize("decay_bn", [True, False])
def test_a_step_is_momentum_sgd_on_the_smoothed_loss(decay_bn):
    network = nn.Dense(5, 3)
    x = normal(4, 5)
    labels = np.int32([0, 2, 1, 2])
    values = {"weight": network.weight.asnumpy().copy(), "bias": network.bias.asnumpy().copy()}
    velocity = dict.fromkeys(values, 0)
    rates = [0.5, 0.2]
    train = train_step.build_model(
        Config(weight_decay=0.1, decay_bn=decay_bn), network, rates
    ).train_network
    for rate in rates:
        exponentials = np.exp(x @ values["weight"].T + values["bias"])
        shares = exponentials / exponentials.sum(1)[:, None]
        targets = 0.05 + 0.85 * np.eye(3)[labels]
        loss = train(Tensor(x), Tensor(labels)).asnumpy()
        assert loss == pytest.approx(-(targets * np.log(shares)).sum() / 4, rel=1e-5)
        errors = (shares - targets) / 4
        gradients = {"weight": errors.T @ x + 0.1 * values["weight"]}
        gradients["bias"] = errors.sum(0) + 0.1 * decay_bn * values["bias"]
        velocity = {name: 0.9 * velocity[name] + gradients[name] for name in values}
        values = {name: values[name] - rate * velocity[name] for name in values}
    for name, expected in values.items():
        np.testing.assert_allclose(getattr(network, name).asnumpy(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "name", "deviation"),
    [
        ({"quant_type": "float"}, "weight", (2 / (128 * 9)) ** 0.5),
        ({"quant_type": "float", "conv_init": "TruncatedNormal"}, "weight", (1 / (64 * 9)) ** 0.5),
        ({"quant_type": "W2"}, "scores", (2 / (64 * 9 * 4)) ** 0.5),
        ({"quant_type": "W2", "score_init": "conv_init"}, "scores", (2 / (128 * 9)) ** 0.5),
    ],
)
def test_first_weights(settings, name, deviation):
    network = networks.build_for_training(Config(model="resnet8", **settings), 100)
    values = getattr(network.blocks[2].conv2, name).asnumpy()
    assert values.std() == pytest.approx(deviation, rel=0.02)
    assert network.end_point.weight.asnumpy().std() == pytest.approx(0.01, rel=0.05)


def test_the_example_of_the_readme():
    names = examples.run("mindspore_slb/README.md", network=nn.SequentialCell(nn.Conv2d(3, 8, 3)))
    assert set(names["weights"]["0.weight"].flat) == set(list_levels(2))
