"""Checking a back end's step against the eager one on one batch, before a run relies on it.

No fixed limit would do, since rounding alone moves a gradient by a share that depends on the
network and its weights. So a second eager step, with every weight off by float16's rounding,
measures that *noise* for each tensor, and the back end must stay within a multiple of it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from common import watchdog
from common.errors import RunError
from paddle_resnet.dataloading.loader import Batch
from paddle_resnet.engine import backends, precision
from paddle_resnet.engine.program import Trainer
from paddle_resnet.modeling.architectures import BN_DECAY
from paddle_resnet.modeling.resnet import ResNet

# A step's loss, gradients and BN statistics, each under the words that a message uses for it.
Results = dict[str, NDArray[np.float32]]

_ROUNDING = 2**-10  # the relative distance between numbers in float16, and in a GPU's TF32
# A tensor may be off by this many times its noise, and by this share of its norm besides.
_NOISE_MULTIPLE = 2
_NORM_SHARE = 0.05
_BRANCH_DAMPING = 0.1
# The loss is scaled until the largest gradient has this size, far from both ends of float16.
_SCALED_GRADIENT = 256
_MAX_LOSS_SCALE = 4096
_ERROR_CHARACTERS = 400  # how much to quote of Paddle's long messages
_SEED = 0


def is_needed(trainer: Trainer) -> bool:
    """Return whether the step may be fused or compiled, as any static program on a GPU may."""
    return trainer.group.has_gpu and trainer.backend != "eager"


def require_agreement(trainer: Trainer, batch: Batch) -> None:
    """Stop all ranks, and name the flag to use, if the back end's step is wrong on any of them."""
    if problem := find_problem(trainer, batch):
        raise RunError(
            f"{backends.FLAGS[trainer.backend]} {problem}\n"
            f"Run the command again with {backends.WAY_AROUND[trainer.backend]}."
        )


def find_problem(trainer: Trainer, batch: Batch) -> str:
    """Return how the back end's step is wrong, or "" if it is right on every rank.

    Every rank must call it, each with its own batch. It leaves the trainer's state as it was.
    """
    trainer.set_training_mode()
    with _preserve([*trainer.network.parameters(), *trainer.network.buffers()]):
        _make_errors_visible(trainer)
        problem = _compare_steps(trainer, batch)

    group = trainer.group
    has_problem = np.zeros(group.size)
    has_problem[group.rank] = bool(problem)
    ranks_with_problem = np.flatnonzero(group.all_reduce_sum(has_problem))
    if len(ranks_with_problem) and not problem:
        return f"did not pass its check against the eager step on rank {ranks_with_problem[0]}."
    return problem


@contextmanager
def _preserve(tensors: list[paddle.Tensor]) -> Iterator[None]:
    """Give the tensors their present values back at the end."""
    copies = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.set_value(copy)


def _make_errors_visible(trainer: Trainer) -> None:
    """Change the network so that a wrong step stands out from the noise."""
    # Where BN trains, full residual branches amplify rounding: a new ResNet-50's gradients then
    # move by about their own size, and with damped branches by about an eighth of it.
    for block in trainer.network.get_blocks():
        last_bn: Any = block.bn3 if block.bottleneck else block.bn2
        if last_bn.training:
            last_bn.weight.set_value(last_bn.weight.detach() * _BRANCH_DAMPING)
    # Running statistics that already match the batch's would hide that they are not updated.
    for statistic in trainer.trained_statistics:
        statistic.set_value(2 * statistic.abs() + 1)


def _compare_steps(trainer: Trainer, batch: Batch) -> str:
    """Return how the back end's step differs from the eager one on this rank, or ""."""
    eager = backends.create_objective("eager", trainer.network, trainer.config.label_smoothing)
    unscaled = _run_step(trainer, eager, batch, loss_scale=1)
    if not all(np.isfinite(values).all() for values in unscaled.values()):
        return "cannot be checked, since the eager step is not finite with these weights."
    loss_scale = _choose_loss_scale(unscaled)
    expected = _run_step(trainer, eager, batch, loss_scale)
    with _preserve(trainer.network.parameters()):
        _perturb_weights(trainer.network)
        noisy = _run_step(trainer, eager, batch, loss_scale)

    try:
        actual = _run_step(trainer, trainer.local_objective, batch, loss_scale)
    except MemoryError:
        raise  # the batch is too large, whatever the back end
    except Exception as error:  # Paddle's kernels and its compiler raise errors of many classes
        return f"failed in its first step: {' '.join(str(error).split())[-_ERROR_CHARACTERS:]}"
    return _describe_mismatch(actual, expected, noisy)


def _choose_loss_scale(unscaled: Results) -> float:
    """Return a scale at which the gradients neither overflow nor vanish in float16."""
    gradients = [values for name, values in unscaled.items() if name.startswith("the gradient")]
    largest = max(float(np.abs(values).max()) for values in gradients)
    return _SCALED_GRADIENT / max(largest, _SCALED_GRADIENT / _MAX_LOSS_SCALE)


def _perturb_weights(network: ResNet) -> None:
    """Move each weight up or down by float16's rounding, without Paddle's random numbers."""
    generator = np.random.default_rng(_SEED)
    factors = np.array([1 - _ROUNDING, 1 + _ROUNDING], np.float32)
    for name, parameter in network.named_parameters():
        if name.endswith(("weight", "bias")):
            values = parameter.numpy()
            perturbed = values * generator.choice(factors, values.shape)
            parameter.set_value(perturbed.astype(values.dtype))


def _run_step(trainer: Trainer, objective: Any, batch: Batch, loss_scale: float) -> Results:
    """Run a forward and a backward pass, and return their results without keeping any of them.

    It goes past the optimiser and the exchange of gradients, so no rank waits for another.
    """
    network = trainer.network
    statistics_before = _copy_statistics(network)
    with _preserve(network.get_bn_statistics()):
        with precision.autocast(trainer.config):
            loss, _ = objective(batch.images, *batch.targets)
        (loss * loss_scale).backward()
        results = {"the loss": _to_array(loss)} | _take_gradients(network)
        for name, values in _copy_statistics(network).items():
            # What is left without the old value is the batch's part.
            results[f"the statistic {name}"] = values - BN_DECAY * statistics_before[name]
    watchdog.heartbeat()
    return results


def _take_gradients(network: ResNet) -> Results:
    """Return the trained weights' gradients, and clear them. One that is missing counts as zero."""
    gradients = {}
    for name, parameter in network.named_parameters():
        if not parameter.stop_gradient:
            gradient = paddle.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients[f"the gradient of {name}"] = _to_array(gradient)
            parameter.clear_gradient(False)  # noqa: FBT003  (it takes no keyword; False frees it)
    # With few classes, the gradient of the classifier's bias can cancel to less than its rounding.
    parts = [gradients.pop(f"the gradient of fc.{name}").ravel() for name in ("weight", "bias")]
    gradients["the gradient of fc"] = np.concatenate(parts)
    return gradients


def _copy_statistics(network: ResNet) -> Results:
    """Return the running means and variances of all BN layers, also of the frozen ones."""
    return {
        name: _to_array(tensor)
        for name, tensor in network.state_dict().items()
        if name.endswith(("_mean", "_variance"))
    }


def _to_array(tensor: paddle.Tensor) -> NDArray[np.float32]:
    return np.array(tensor.numpy(), np.float32)


def _describe_mismatch(actual: Results, expected: Results, noisy: Results) -> str:
    """Return a sentence on the first tensor that is further off than rounding explains, or ""."""
    for name, values in expected.items():
        norm = np.linalg.norm(values)
        error = np.linalg.norm(actual[name] - values)
        noise = np.linalg.norm(noisy[name] - values)
        limit = _NOISE_MULTIPLE * noise + _NORM_SHARE * norm
        if not np.isfinite([error, limit]).all() or error > limit:
            return (
                f"disagrees with the eager step: {name}, whose norm is {norm:.3g}, is off by "
                f"{error:.3g}, and rounding explains at most {limit:.3g}."
            )
    return ""
