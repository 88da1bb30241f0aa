"""One stage's share of a step: its micro-batches forward and backward, in a schedule's order."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from tensorflow_epl_resnet.parallel.cluster import Cluster, Group

# Collectives lack these types, so they travel as others. The first has the same bits.
_SENT_AS = {tf.bfloat16: tf.float16, tf.uint8: tf.int32, tf.int8: tf.int32, tf.int16: tf.int32}
Specs = tuple[tf.TensorSpec, ...]


def schedule(strategy: str, stage: int, stages: int, micro_batches: int) -> str:
    """Return a stage's passes: F for its next forward one, and B for its oldest backward one."""
    ahead = {
        "preferforward": micro_batches,
        "preferbackward": stages - stage,
        "preferbackwardoptimizer": stages - stage + (stage < stages - 1),
    }[strategy.lower()]
    ahead = min(ahead, micro_batches)
    return "F" * ahead + "BF" * (micro_batches - ahead) + "B" * ahead


def _converted(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.bitcast(x, dtype) if x.dtype.is_floating else tf.cast(x, dtype)


def _specs(tensors: Sequence[tf.Tensor]) -> Specs:
    return tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors)


def _floats(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [tensor for tensor in tensors if tensor.dtype.is_floating]


class _Link:
    """Tensors on their way to and from a neighbouring stage."""

    def __init__(self, cluster: Cluster, step: int) -> None:
        own, other = cluster.worker_index, cluster.worker_index + step
        self._out: Group = cluster.group(range(own, other + step, step))
        self._in: Group = cluster.group(range(other, own - step, -step))
        # A send waits for its receiver, which may be sending to this stage at that moment.
        self._sender, self._sent = ThreadPoolExecutor(1), list[Future[None]]()
        self._send = tf.function(self._send_now, autograph=False)
        self._receivers = functools.cache(self._receiver)

    def _send_now(self, tensors: list[tf.Tensor]) -> None:
        for tensor in tensors:
            self._out.send(_converted(tensor, _SENT_AS.get(tensor.dtype, tensor.dtype)))

    def _receiver(self, specs: Specs) -> Any:
        def receive() -> list[tf.Tensor]:
            raw = (
                self._in.receive(s.shape.as_list(), _SENT_AS.get(s.dtype, s.dtype)) for s in specs
            )
            return [_converted(x, spec.dtype) for x, spec in zip(raw, specs, strict=True)]

        return tf.function(receive, autograph=False)

    def send(self, tensors: list[tf.Tensor]) -> None:
        self._sent.append(self._sender.submit(self._send, tensors))

    def receive(self, specs: Specs) -> list[tf.Tensor]:
        return list(self._receivers(specs)())

    def wait(self) -> None:
        while self._sent:
            self._sent.pop().result()


class Pipeline:
    """Worker p runs stage p mod S of copy p div S.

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
        self.index, self.count = cluster.worker_index % len(stages), len(stages)
        self.most_in_flight = 0  # micro-batches whose activations were held at once
        self._variables, self._forward = list(variables), tf.function(forward, autograph=False)
        self._earlier = _Link(cluster, -1) if self.index else None
        self._later = _Link(cluster, 1) if self.index + 1 < self.count else None
        self._before = tf.function(self._through_earlier, autograph=False)  # traced for its shapes
        self._earlier_stages = stages[: self.index]
        self._sums = [tf.Variable(tf.zeros_like(variable)) for variable in variables]
        self._add = tf.function(self._add_to_sums, autograph=False)

    def _through_earlier(self, inputs: Any) -> Any:
        for stage in self._earlier_stages:
            inputs = stage(inputs, training=True)
        return inputs

    def _add_to_sums(self, gradients: list[tf.Tensor], is_first: bool) -> None:
        for total, gradient in zip(self._sums, map(tf.convert_to_tensor, gradients), strict=True):
            (total.assign if is_first else total.assign_add)(gradient)

    def _go_forward(self, inputs: Any, labels: Any) -> tuple[Any, ...]:
        arrived = []
        if self._earlier:
            shapes = self._before.get_concrete_function(inputs).structured_outputs
            inputs = arrived = self._earlier.receive(_specs(shapes))
        with tf.GradientTape() as tape:
            tape.watch(_floats(arrived))
            outputs, loss = self._forward(inputs, labels)
        if self._later:
            self._later.send(outputs)
        return tape, _floats(arrived), _floats(outputs), loss

    def _go_backward(self, held: tuple[Any, ...], weight: tf.Tensor, is_first: bool) -> tf.Tensor:
        tape, arrived, outputs, loss = held
        given = self._later.receive(_specs(outputs)) if self._later else []
        sources, zero = [arrived, self._variables], tf.UnconnectedGradients.ZERO
        back, own = tape.gradient([*outputs, loss], sources, [*given, weight], zero)
        if self._earlier:
            self._earlier.send(back)
        self._add(own, is_first)
        return loss

    def run(
        self, micro_batches: list[Any], strategy: str, scale: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Variable]]:
        """Return the stage's share of the mean loss, and that loss's gradients times `scale`."""
        count, waiting, in_flight, losses = (
            len(micro_batches),
            iter(micro_batches),
            deque[Any](),
            list[Any](),
        )
        for turn in schedule(strategy, self.index, self.count, count):
            if turn == "F":
                in_flight.append(self._go_forward(*next(waiting)))
                self.most_in_flight = max(self.most_in_flight, len(in_flight))
            else:
                losses.append(self._go_backward(in_flight.popleft(), scale / count, not losses))
        for link in filter(None, (self._earlier, self._later)):
            link.wait()
        return tf.add_n(losses) / count, self._sums
