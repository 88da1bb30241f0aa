"""A ResNet's training pass through cuDNN's fused operators, which take float16 in NHWC.

The operators read the layers of an ordinary `ResNet`, so its checkpoints, evaluation and export
stay as they are. They always normalise by the batch's statistics, so frozen layers are not fused.
"""

import math
from typing import Any, NamedTuple

import paddle
from paddle import nn
from paddle.nn.functional import relu

from paddle_resnet.modeling.architectures import BN_DECAY, BN_EPSILON
from paddle_resnet.modeling.resnet import Block, ResNet

# Paddle 3 has no public function for these operators in a static program.
_OPERATORS: Any = paddle._C_ops
# What the kernel of the residual unit asks of a convolution.
_UNIT_KERNEL_SIZES = (1, 3)
_UNIT_INPUT_MULTIPLE = 8
_UNIT_OUTPUT_MULTIPLE = 32
_UNIT_BRANCH_INPUTS = 6  # the input, the filter, and BN's scale, shift, mean and variance


class _ConvBN(NamedTuple):
    conv: Any
    bn: Any


class _UnitOutputs(NamedTuple):
    """The outputs of `resnet_unit`, in its order. "invstd" is 1 / sqrt(variance + epsilon)."""

    output: paddle.Tensor
    relu_mask: paddle.Tensor
    conv_output: paddle.Tensor
    mean: paddle.Tensor
    invstd: paddle.Tensor
    running_mean: paddle.Tensor
    running_variance: paddle.Tensor
    projection_output: paddle.Tensor
    projection_mean: paddle.Tensor
    projection_invstd: paddle.Tensor
    projection_running_mean: paddle.Tensor
    projection_running_variance: paddle.Tensor


class FusedResNet(nn.Layer):
    """Computes what `network` does in training, with BN, the sum and ReLU in one operator.

    With `residual_units`, that operator also takes in the convolutions whose shapes it supports.
    """

    def __init__(self, network: ResNet, *, residual_units: bool) -> None:
        super().__init__()
        self.network = network
        self.residual_units = residual_units

    def forward(self, data: paddle.Tensor) -> paddle.Tensor:
        network = self.network
        if network.bn1.training:
            x = _fuse_bn_relu(network.conv1(data), network.bn1)
        else:
            x = relu(network.bn1(network.conv1(data)))
        x = network.pool(x)
        for block in network.get_blocks():
            x = self._run_block(block, x) if block.bn1.training else block(x)
        logits: paddle.Tensor = network.fc(network.average(x).flatten(1))
        return logits

    def _run_block(self, block: Block, x: paddle.Tensor) -> paddle.Tensor:
        branch = _list_branch(block)
        y = x
        for layers in branch[:-1]:
            y = self._run_conv_bn_relu(layers, y)
        return self._run_end_of_block(block, branch[-1], y, shortcut=x)

    def _run_end_of_block(
        self, block: Block, last: _ConvBN, y: paddle.Tensor, shortcut: paddle.Tensor
    ) -> paddle.Tensor:
        """Run the block's `last` convolution and BN on `y`, add the shortcut, and apply ReLU."""
        projection = _find_projection(block)
        if not self._takes_unit(last, y):
            return _fuse_bn_add_relu(last.conv(y), last.bn, block.downsample(shortcut))
        # A unit pads both of its branches alike, so the 1 x 1 projection can join only a 1 x 1.
        if block.bottleneck and projection is not None and self._takes_unit(projection, shortcut):
            return _run_residual_unit(last, y, shortcut, projection)
        return _run_residual_unit(last, y, block.downsample(shortcut))

    def _run_conv_bn_relu(self, layers: _ConvBN, x: paddle.Tensor) -> paddle.Tensor:
        if self._takes_unit(layers, x):
            return _run_residual_unit(layers, x)
        return _fuse_bn_relu(layers.conv(x), layers.bn)

    def _takes_unit(self, layers: _ConvBN, x: paddle.Tensor) -> bool:
        """Return whether residual units are on, and their kernel supports this convolution of x.

        Paddle crashes in a unit's backward pass if the input needs no gradient, as after a frozen
        stage.
        """
        outputs, inputs, size, _ = layers.conv.weight.shape
        return bool(
            self.residual_units
            and not x.stop_gradient
            and size in _UNIT_KERNEL_SIZES
            and inputs % _UNIT_INPUT_MULTIPLE == 0
            and outputs % _UNIT_OUTPUT_MULTIPLE == 0
        )


def _list_branch(block: Block) -> list[_ConvBN]:
    """Return the layers of a block's residual branch, in their order."""
    branch = [_ConvBN(block.conv1, block.bn1), _ConvBN(block.conv2, block.bn2)]
    if block.bottleneck:
        branch.append(_ConvBN(block.conv3, block.bn3))
    return branch


def _find_projection(block: Block) -> _ConvBN | None:
    """Return the layers of a block's shortcut, or None if that is the identity."""
    if isinstance(block.downsample, nn.Sequential):
        return _ConvBN(block.downsample[0], block.downsample[1])
    return None


def _keep_types() -> Any:
    """Return a context without AMP's casts, which would give all of an operator's inputs one type.

    The fused operators need float16 activations together with BN's float32 tensors.
    """
    return paddle.amp.auto_cast(enable=False)


def _list_bn_tensors(bn: Any) -> list[paddle.Tensor]:
    return [bn.weight, bn.bias, bn._mean, bn._variance]


def _fuse_bn_relu(x: paddle.Tensor, bn: nn.Layer) -> paddle.Tensor:
    """Return relu(bn(x)), and update BN's running statistics."""
    with _keep_types():
        outputs = _OPERATORS.fused_batch_norm_act(
            x, *_list_bn_tensors(bn), BN_DECAY, BN_EPSILON, "relu"
        )
    output: paddle.Tensor = outputs[0]
    return output


def _fuse_bn_add_relu(x: paddle.Tensor, bn: nn.Layer, shortcut: paddle.Tensor) -> paddle.Tensor:
    """Return relu(bn(x) + shortcut), and update BN's running statistics."""
    with _keep_types():
        outputs = _OPERATORS.fused_bn_add_activation(
            x, shortcut, *_list_bn_tensors(bn), BN_DECAY, BN_EPSILON, "relu"
        )
    output: paddle.Tensor = outputs[0]
    return output


def _list_unit_inputs(layers: _ConvBN, x: paddle.Tensor) -> list[Any]:
    """Return one branch's inputs in the unit's layout, where the channels always come last."""
    weight = layers.conv.weight.astype(x.dtype).transpose([0, 2, 3, 1])
    scale = layers.bn.weight.reshape([1, 1, 1, -1])
    shift = layers.bn.bias.reshape([1, 1, 1, -1])
    return [x, weight, scale, shift, layers.bn._mean, layers.bn._variance]


def _run_residual_unit(
    layers: _ConvBN,
    x: paddle.Tensor,
    shortcut: paddle.Tensor | None = None,
    projection: _ConvBN | None = None,
) -> paddle.Tensor:
    """Return relu(bn(conv(x)) + shortcut), and update BN's running statistics.

    The shortcut, if there is one, first goes through any `projection`.
    """
    with _keep_types():
        shortcut_inputs = [shortcut] + [None] * (_UNIT_BRANCH_INPUTS - 1)
        projection_stride = 1
        if shortcut is not None and projection is not None:
            shortcut_inputs = _list_unit_inputs(projection, shortcut)
            projection_stride = projection.conv._stride[0]
        # The operator takes no keywords, so these are passed in their order.
        attributes = {
            "stride": layers.conv._stride[0],
            "stride_z": projection_stride,
            "padding": layers.conv._padding,
            "dilation": 1,
            "group": 1,
            "momentum": BN_DECAY,
            "epsilon": BN_EPSILON,
            "data_format": "NHWC",
            "fuse_add": shortcut is not None and projection is None,
            "has_shortcut": projection is not None,
            "use_global_stats": False,
            "is_test": False,
            "use_addto": False,
            "act_type": "relu",
        }
        inputs = _list_unit_inputs(layers, x) + shortcut_inputs
        unit = _UnitOutputs(*_OPERATORS.resnet_unit(*inputs, *attributes.values()))

        count = math.prod(unit.output.shape[:-1])
        _update_statistics(layers.bn, unit.mean, unit.invstd, count)
        if projection is not None:
            _update_statistics(projection.bn, unit.projection_mean, unit.projection_invstd, count)
    return unit.output


def _update_statistics(bn: Any, mean: paddle.Tensor, invstd: paddle.Tensor, count: int) -> None:
    """Move BN's running statistics towards those of a batch with `count` values in a channel.

    The unit's own running statistics are of no use: it updates them in fresh memory, which never
    held the old ones. The variance is the unbiased one, as in cuDNN's other operators.
    """
    variance = invstd.detach().flatten().pow(-2) - BN_EPSILON
    unbiased_variance = variance * (count / max(count - 1, 1))
    batch_mean = mean.detach().flatten()
    paddle.assign(BN_DECAY * bn._mean + (1 - BN_DECAY) * batch_mean, bn._mean)
    paddle.assign(BN_DECAY * bn._variance + (1 - BN_DECAY) * unbiased_variance, bn._variance)
