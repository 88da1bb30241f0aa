"""Frozen batch normalisation under Paddle's fusion of BN, addition and ReLU."""

import numpy as np
import paddle
import pytest
from paddle.base.libpaddle import pir

from paddle_resnet.config import Config
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import program
from paddle_resnet.modeling import resnet

TRAINING_ONLY = "pd_op.fused_bn_add_activation"
BATCH = 2


def is_feature_map(value):
    is_tensor = value.initialized() and value.is_dense_tensor_type()
    return is_tensor and len(value.shape) == 4 and value.shape[0] == BATCH


def remove_backward_pass(block):
    first = next(i for i, operator in enumerate(block.ops) if operator.name().endswith("_grad"))
    for operator in reversed(block.ops[first:]):
        block.remove_op(operator)


def float16_type(shape):
    with paddle.static.program_guard(paddle.static.Program()):
        return paddle.static.data("images", shape, "float16").type()


def count_fused_in_float16(monkeypatch, **settings):
    """Trace a step, and count what the pass would fuse if the feature maps were float16.

    The CPU build traces no float16 convolution, so a copy of the program is retyped.
    """
    apply_pass, counts = pir.apply_bn_add_act_pass, []

    def count_and_apply(traced):
        copy = traced.clone()
        remove_backward_pass(copy.global_block())
        for operator in copy.global_block().ops:
            for value in filter(is_feature_map, operator.results()):
                value.set_type(float16_type(value.shape))
        names = [operator.name() for operator in apply_pass(copy).global_block().ops]
        counts.append(sum(name.rstrip("_") == TRAINING_ONLY for name in names))
        return apply_pass(traced)

    monkeypatch.setattr(pir, "apply_bn_add_act_pass", count_and_apply)
    config = Config(model="ResNet8", image_shape=(4, 16, 16), data_layout="NHWC", **settings)
    trainer = program.build(config, resnet.create(config, 2), ProcessGroup())
    trainer.set_training_mode()
    images = paddle.to_tensor(np.ones((BATCH, 16, 16, 4), np.float32))
    trainer.objective(images, paddle.to_tensor([0, 1]))
    return max(counts)


@pytest.mark.parametrize(
    ("settings", "trained_blocks"),
    [({}, 3), ({"frozen_stages": 2}, 1), ({"freeze_bn": True}, 0), ({"freeze_backbone": True}, 0)],
)
def test_only_blocks_that_train_their_statistics_are_fused(monkeypatch, settings, trained_blocks):
    assert count_fused_in_float16(monkeypatch, **settings) == trained_blocks
