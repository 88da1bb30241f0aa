"""TensorFlow's collective operations between a group of workers."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

_FIRST_KEY = 1 << 20  # clear of the group and instance keys that tf.distribute gives out


class Group:
    """Workers that run collectives together. `key` tells the group from all others.

    All of them must call the collectives in the same order, and inside `tf.function` if they
    call them often: each eager call leaves an entry in TensorFlow's tables.
    """

    def __init__(self, key: int, index: int, size: int, device: str) -> None:
        """`index` is this worker's place among the group's `size` workers, and `device` its own."""
        self.worker_index = index
        self.worker_num = size
        self._group_key = _FIRST_KEY + key
        self._instance_keys = itertools.count(_FIRST_KEY)
        self._device = device
        if size > 1:
            with tf.device(device):
                # Collectives that share this variable run in the order of the code.
                self._ordering_token = tf.Variable(0.0)

    def sum(self, x: tf.Tensor) -> tf.Tensor:
        """Return the element-wise sum of all workers' `x`."""
        return self._all_reduce(x, "Add")

    def max(self, x: tf.Tensor) -> tf.Tensor:
        """Return the element-wise maximum of all workers' `x`."""
        return self._all_reduce(x, "Max")

    def gather(self, x: tf.Tensor) -> tf.Tensor:
        """Return all workers' `x`, joined along the first axis."""
        if self.worker_num == 1:
            return x
        return self._run_in_order(tf.raw_ops.CollectiveGatherV2, x)

    def reduce_scatter(self, rows: tf.Tensor) -> tf.Tensor:
        """Return, on worker i, the sum of all workers' row i.

        This sums all rows and takes one, because TensorFlow's reduce-scatter has no CPU kernel,
        and NCCL's all-to-all stays within one process.
        """
        return tf.ensure_shape(self.sum(rows), rows.shape)[self.worker_index]

    def send(self, x: tf.Tensor) -> tf.Tensor:
        """Broadcast `x` to the other workers, which call `receive`.

        It always uses the ring implementation, since two broadcasts at once could deadlock NCCL.
        """
        return self._run(tf.raw_ops.CollectiveBcastSendV2, input=x, communication_hint="ring")

    def receive(self, shape: Sequence[int], dtype: tf.DType) -> tf.Tensor:
        """Return the tensor that another worker gives to `send`."""
        received = self._run(
            tf.raw_ops.CollectiveBcastRecvV2,
            shape=tf.constant(shape, tf.int32),
            T=dtype,
            communication_hint="ring",
        )
        return tf.ensure_shape(received, shape)

    def _all_reduce(self, x: tf.Tensor, merge_op: str) -> tf.Tensor:
        """Combine all workers' `x` element-wise by `merge_op`, which is "Add" or "Max"."""
        if self.worker_num == 1:
            return x
        return self._run_in_order(
            tf.raw_ops.CollectiveReduceV2, x, merge_op=merge_op, final_op="Id"
        )

    def _run_in_order(
        self, collective: Callable[..., tf.Tensor], x: tf.Tensor, **options: Any
    ) -> tf.Tensor:
        """Run a collective on `x` after the earlier ones, through NCCL if there is a GPU."""
        return self._run(
            collective,
            input=tf.identity(x),
            ordering_token=[self._ordering_token.handle],
            communication_hint="nccl" if tf.config.get_visible_devices("GPU") else "ring",
            **options,
        )

    def _run(self, collective: Callable[..., tf.Tensor], **options: Any) -> tf.Tensor:
        """Run one of TensorFlow's raw collective ops in this group, with `options` as arguments.

        Each call takes the next instance key, by which TensorFlow pairs up the workers' n-th calls.
        """
        with tf.device(self._device):
            return collective(
                group_size=self.worker_num,
                group_key=self._group_key,
                instance_key=next(self._instance_keys),
                **options,
            )
