"""One stage's share of a step: its micro-batches forward and backward, in a schedule's order.

A micro-batch is in flight from its forward to its backward pass, while its activations are held.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tensorflow_epl_resnet.parallel.cluster import Cluster
from tensorflow_epl_resnet.parallel.pipelines.links import Link

_FORWARD = "F"
_BACKWARD = "B"


class _ForwardPass(NamedTuple):
    """What the backward pass needs of a micro-batch. Only floating-point tensors are listed."""

    tape: tf.GradientTape
    received: list[tf.Tensor]  # from the previous stage
    sent: list[tf.Tensor]  # to the next stage
    loss: tf.Tensor


def order_passes(strategy: str, stage: int, stage_count: int, micro_batch_count: int) -> str:
    """Return the order of a stage's passes in one step, as a string such as "FFBFBB".

    F is the forward pass of the next micro-batch, and B the backward pass of the oldest in flight.
    `stage` counts from 0, and `strategy` is the name of the schedule.

    A stage first runs some micro-batches forward, then alternates, and then runs the rest
    backward. The strategies differ in the length of that warm-up.
    """
    stages_from_here = stage_count - stage
    is_last_stage = stages_from_here == 1
    warm_up_by_strategy = {
        "preferforward": micro_batch_count,  # GPipe
        "preferbackward": stages_from_here,  # 1F1B
        "preferbackwardoptimizer": 1 if is_last_stage else stages_from_here + 1,
    }
    warm_up = min(warm_up_by_strategy[strategy.lower()], micro_batch_count)
    alternating = (_BACKWARD + _FORWARD) * (micro_batch_count - warm_up)
    return _FORWARD * warm_up + alternating + _BACKWARD * warm_up


def _select_floats(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [tensor for tensor in tensors if tensor.dtype.is_floating]


class Pipeline:
    """This worker's stage. With S stages, worker p runs stage p % S of the model's copy p // S.

    `forward` takes a micro-batch's inputs to this stage and its labels. It gives the tensors for
    the next stage, and this stage's share of the loss.
    """

    def __init__(
        self,
        cluster: Cluster,
        stages: Sequence[Any],
        forward: Callable[..., Any],
        variables: Sequence[tf.Variable],
    ) -> None:
        self.most_in_flight = 0  # the largest number of micro-batches so far
        self._stage_count = len(stages)
        self._stage_index = cluster.worker_index % self._stage_count
        self._earlier_stages = stages[: self._stage_index]
        self._variables = list(variables)

        is_first = self._stage_index == 0
        is_last = self._stage_index == self._stage_count - 1
        self._previous_link = None if is_first else Link(cluster, direction=-1)
        self._next_link = None if is_last else Link(cluster, direction=1)

        self._gradient_sums = [tf.Variable(tf.zeros_like(variable)) for variable in variables]
        self._traced_forward = tf.function(forward, autograph=False)
        self._traced_earlier_stages = tf.function(self._call_earlier_stages, autograph=False)
        self._traced_accumulate = tf.function(self._accumulate, autograph=False)

    def run(
        self, micro_batches: list[Any], strategy: str, loss_scale: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Variable]]:
        """Run the micro-batches forward and backward, in the order of the schedule `strategy`.

        Each micro-batch is a pair of inputs and labels. It returns this stage's share of their mean
        loss, and the gradients of the stage's variables times `loss_scale`.
        """
        count = len(micro_batches)
        waiting = deque(micro_batches)
        in_flight: deque[_ForwardPass] = deque()
        losses: list[tf.Tensor] = []
        for direction in order_passes(strategy, self._stage_index, self._stage_count, count):
            if direction == _FORWARD:
                inputs, labels = waiting.popleft()
                in_flight.append(self._run_forward(inputs, labels))
                self.most_in_flight = max(self.most_in_flight, len(in_flight))
            else:
                is_first = not losses  # the step's first backward pass
                losses.append(in_flight[0].loss)
                self._run_backward(in_flight.popleft(), loss_scale / count, is_first=is_first)
        for link in (self._previous_link, self._next_link):
            if link is not None:
                link.finish_sends()
        return tf.add_n(losses) / count, self._gradient_sums

    def _run_forward(self, model_inputs: Any, labels: Any) -> _ForwardPass:
        """Run a micro-batch through this stage, and send the outputs to the next one.

        The first stage takes `model_inputs`. Any other receives its inputs from the stage before.
        """
        stage_inputs = model_inputs
        received = []
        if self._previous_link:
            # The earlier stages are traced and never run, to learn the shapes that will arrive.
            traced = self._traced_earlier_stages.get_concrete_function(model_inputs)
            received = self._previous_link.receive(like=traced.structured_outputs)
            stage_inputs = received
        with tf.GradientTape() as tape:
            tape.watch(_select_floats(received))
            outputs, loss = self._traced_forward(stage_inputs, labels)
        if self._next_link:
            self._next_link.send(outputs)
        return _ForwardPass(tape, _select_floats(received), _select_floats(outputs), loss)

    def _run_backward(
        self, forward: _ForwardPass, loss_weight: tf.Tensor, *, is_first: bool
    ) -> None:
        """Run a micro-batch's backward pass through this stage.

        It receives the gradients of the outputs from the next stage, sends those of the inputs to
        the previous one, and adds those of the variables to their sums. `loss_weight` multiplies
        the loss, and `is_first` marks the step's first backward pass, which starts the sums anew.
        """
        output_gradients = []
        if self._next_link:
            output_gradients = self._next_link.receive(like=forward.sent)
        input_gradients, variable_gradients = forward.tape.gradient(
            target=[*forward.sent, forward.loss],
            sources=[forward.received, self._variables],
            output_gradients=[*output_gradients, loss_weight],
            unconnected_gradients=tf.UnconnectedGradients.ZERO,
        )
        if self._previous_link:
            self._previous_link.send(input_gradients)
        self._traced_accumulate(variable_gradients, is_first=is_first)

    def _call_earlier_stages(self, x: Any) -> Any:
        """Return what the stages before this one make of the model's inputs `x`."""
        for stage in self._earlier_stages:
            x = stage(x, training=True)
        return x

    def _accumulate(self, gradients: list[tf.Tensor], *, is_first: bool) -> None:
        """Add a micro-batch's gradients to the sums. A step's first one replaces the old sums."""
        for total, gradient in zip(self._gradient_sums, gradients, strict=True):
            dense_gradient = tf.convert_to_tensor(gradient)
            if is_first:
                total.assign(dense_gradient)
            else:
                total.assign_add(dense_gradient)
