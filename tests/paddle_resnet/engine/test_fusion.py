"""The fused operators: where a traced program has them, and what they compute."""

from collections import Counter
from contextlib import ExitStack

import numpy as np
import paddle
import pytest

from paddle_resnet.config import Config
from paddle_resnet.dataloading.loader import Batch
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import precision, program
from paddle_resnet.modeling import resnet
from paddle_resnet.modeling.architectures import ARCHITECTURES, Architecture
from tests.paddle_resnet.engine import fused_kernels

pytestmark = pytest.mark.skipif(
    paddle.is_compiled_with_cuda(), reason="the self-test runs the real kernels"
)

RELEASE = pytest.mark.release
BN_RELU = "fused_batch_norm_act"
BN_ADD_RELU = "fused_bn_add_activation"
UNIT = "resnet_unit"
FUSED = (BN_RELU, BN_ADD_RELU, UNIT)
PUBLISHED = {"amp": True, "data_layout": "NHWC"}
# Its first stage is too narrow for a unit until its blocks' last convolution.
SMALL_BOTTLENECKS = Architecture((2, 2), bottleneck=True, width=16, small_stem=True)


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    fused_kernels.register_all()
    monkeypatch.setitem(ARCHITECTURES, "small", SMALL_BOTTLENECKS)


def build(**settings):
    config = Config(image_shape=(4, 16, 16), replicas=1, **settings)
    trainer = program.build(config, resnet.create(config, 3), ProcessGroup())
    trainer.set_training_mode()
    trainer.optimizer.set_lr(0.01)
    return trainer


def create_batch():
    images = np.random.default_rng(0).standard_normal((4, 16, 16, 4), dtype=np.float32)
    return Batch([], paddle.to_tensor(images), paddle.to_tensor([0, 1, 2, 1]))


def trace_in_float16(trainer):
    """Return the operators of a step's program, with the casts that AMP makes on a GPU."""
    batch = create_batch()
    with ExitStack() as stack:
        with paddle.base.framework._dygraph_guard(None):  # in static mode, AMP asks for no GPU
            stack.enter_context(precision.autocast(trainer.config))
        _, layer = trainer.objective.forward.get_concrete_program(batch.images, batch.labels)
    return layer.train_program.program.global_block().ops


def get_name(operator):
    return operator.name().removeprefix("pd_op.").rstrip("_")


def count_fused(operators):
    counts = Counter(get_name(operator) for operator in operators)
    for name in FUSED:
        assert counts[f"{name}_grad"] == counts[name]
    return tuple(counts[name] for name in FUSED)


def count_frozen_norms(operators):
    norms = [operator for operator in operators if get_name(operator) == "batch_norm"]
    return sum(norm.attrs()["use_global_stats"] for norm in norms)


@pytest.mark.parametrize(
    ("settings", "fused", "frozen"),
    [
        ({"frozen_stages": 2}, (18, 9, 0), 24),
        pytest.param({}, (33, 16, 0), 0, marks=RELEASE),
        pytest.param({"fuse_resunit": True}, (1, 0, 48), 0, marks=RELEASE),
        pytest.param({"frozen_stages": 2, "fuse_resunit": True}, (1, 0, 26), 24, marks=RELEASE),
    ],
)
def test_resnet50_has_its_fused_operators_and_none_where_it_is_frozen(settings, fused, frozen):
    operators = trace_in_float16(build(**PUBLISHED, **settings))
    assert count_fused(operators) == fused
    assert count_frozen_norms(operators) == frozen


@pytest.mark.parametrize("settings", [{}, pytest.param({"use_pure_fp16": True}, marks=RELEASE)])
def test_fused_operators_get_float16_activations_and_float32_statistics(settings):
    operators = trace_in_float16(build(model="small", fuse_resunit=True, **PUBLISHED, **settings))
    assert count_fused(operators) == (5, 0, 8)
    for operator in operators:
        if get_name(operator) not in FUSED:
            continue
        for name, value in zip(operator.get_input_names(), operator.operands_source(), strict=True):
            if value.initialized():
                is_half = name in ("x", "z", "filter_x", "filter_z")
                assert value.dtype.name == ("FLOAT16" if is_half else "FLOAT32"), name


@pytest.mark.parametrize(
    ("settings", "trained_blocks", "frozen"),
    [
        ({}, 3, 0),
        ({"frozen_stages": 2}, 1, 6),
        ({"freeze_bn": True}, 0, 9),
        ({"freeze_backbone": True}, 0, 9),
    ],
)
def test_paddles_own_fusion_leaves_frozen_layers_alone(settings, trained_blocks, frozen):
    operators = trace_in_float16(build(model="ResNet8", backend="static", **PUBLISHED, **settings))
    assert count_fused(operators) == (0, trained_blocks, 0)
    assert count_frozen_norms(operators) == frozen


@pytest.mark.parametrize(
    ("model", "backend", "frozen_stages"),
    [
        ("small", {"fuse_resunit": True}, 0),
        ("ResNet8", {"fuse_resunit": True}, 0),
        pytest.param("small", {"backend": "fused"}, 0, marks=RELEASE),
        pytest.param("small", {"fuse_resunit": True}, 1, marks=RELEASE),
    ],
)
def test_fused_steps_train_the_eager_steps_checkpoint(model, backend, frozen_stages):
    shared = {"model": model, "data_layout": "NHWC", "frozen_stages": frozen_stages}
    fused = build(**shared, **backend)
    eager = build(**shared, eager=True)
    start = eager.network.copy_weights()
    for trainer in (fused, eager):
        for _ in range(2):
            trainer.step(iter([create_batch()]))

    actual = fused.network.copy_weights()
    expected = eager.network.copy_weights()
    assert list(actual) == list(expected)
    assert list(fused.optimizer.state_dict()) == list(eager.optimizer.state_dict())
    for name, values in expected.items():
        if not name.endswith("_variance"):  # a CPU's is biased, and cuDNN's is not
            error = np.linalg.norm(actual[name] - values)
            assert error <= 0.01 * np.linalg.norm(values - start[name]), name


@pytest.mark.release
@pytest.mark.parametrize("backend", [{"backend": "fused"}, {"fuse_resunit": True}])
def test_running_variances_are_unbiased_as_cudnns_are(backend):
    trainer = build(model="small", data_layout="NHWC", **backend)
    eager = build(model="small", data_layout="NHWC", eager=True)
    inputs = {}
    for name, layer in eager.network.named_sublayers():
        if isinstance(layer, paddle.nn.BatchNorm2D) and "downsample" not in name:
            layer.register_forward_pre_hook(lambda _, x, name=name: inputs.update({name: x[0]}))
    batch = create_batch()
    eager.network(batch.images)
    trainer.step(iter([batch]))
    weights = trainer.network.copy_weights()
    assert len(inputs) == 13
    for name, values in inputs.items():
        expected = 0.9 + 0.1 * values.numpy().var((0, 1, 2), ddof=1)
        np.testing.assert_allclose(weights[f"{name}._variance"], expected, rtol=1e-4, err_msg=name)
