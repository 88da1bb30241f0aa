"""Sending tensors between the workers of two neighbouring stages."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from tensorflow_epl_resnet.parallel.cluster import Cluster

# Collectives lack these types, so they travel as others. bfloat16 keeps its bits.
_WIRE_DTYPES = {tf.bfloat16: tf.float16, tf.uint8: tf.int32, tf.int8: tf.int32, tf.int16: tf.int32}


class Link:
    """The connection to the previous worker (`direction` -1) or to the next (`direction` 1)."""

    def __init__(self, cluster: Cluster, direction: int) -> None:
        worker = cluster.worker_index
        neighbour = worker + direction
        # The ranges are [worker, neighbour] and [neighbour, worker]: the sender comes first.
        self._outgoing = cluster.get_subgroup(range(worker, neighbour + direction, direction))
        self._incoming = cluster.get_subgroup(range(neighbour, worker - direction, -direction))
        # A send waits for its receiver, which may be sending to this stage at that moment.
        self._sending_thread = ThreadPoolExecutor(max_workers=1)
        self._pending_sends: list[Future[None]] = []
        self._traced_send = tf.function(self._send_and_wait, autograph=False)
        self._get_receiver = functools.cache(self._make_receiver)

    def send(self, tensors: list[tf.Tensor]) -> None:
        """Start sending the tensors, and return at once."""
        self._pending_sends.append(self._sending_thread.submit(self._traced_send, tensors))

    def receive(self, like: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Wait for the neighbour's next tensors, which have the shapes and types of `like`."""
        specs = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in like)
        receiver = self._get_receiver(specs)
        return list(receiver())

    def finish_sends(self) -> None:
        """Wait until all has been sent, and raise the error of a send that failed."""
        while self._pending_sends:
            self._pending_sends.pop().result()

    def _send_and_wait(self, tensors: list[tf.Tensor]) -> None:
        """Send each tensor in a type that collectives take, and wait until it is received."""
        for tensor in tensors:
            wire_dtype = _WIRE_DTYPES.get(tensor.dtype, tensor.dtype)
            self._outgoing.send(_convert(tensor, wire_dtype))

    def _make_receiver(self, specs: tuple[tf.TensorSpec, ...]) -> Any:
        """Return a traced function that receives one tensor for each spec."""

        def receive() -> list[tf.Tensor]:
            tensors = []
            for spec in specs:
                wire_dtype = _WIRE_DTYPES.get(spec.dtype, spec.dtype)
                received = self._incoming.receive(spec.shape.as_list(), wire_dtype)
                tensors.append(_convert(received, spec.dtype))
            return tensors

        return tf.function(receive, autograph=False)


def _convert(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Change the type without loss: a float keeps its bits, and an integer its value."""
    return tf.bitcast(x, dtype) if x.dtype.is_floating else tf.cast(x, dtype)
