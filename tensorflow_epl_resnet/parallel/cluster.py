"""The workers that TF_CONFIG names, and TensorFlow's collectives between them."""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from common.errors import RunError, UsageError

_GROUP_KEY = 1 << 20  # clear of those that tf.distribute gives out

# TensorFlow waits for ever and holds the interpreter's lock, so only another process can end it.
_WATCHDOG = """
import os, select, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
if not select.select([sys.stdin], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr, flush=True)
    os.kill(os.getppid(), signal.SIGKILL)
"""


def _place_in_tf_config() -> tuple[int, int]:
    if not os.environ.get("TF_CONFIG"):
        return 0, 1
    try:
        described = json.loads(os.environ["TF_CONFIG"])
        jobs, task = described["cluster"], described["task"]
        addresses = [*jobs.get("chief", ()), *jobs.get("worker", ())]
        index = addresses.index(jobs[task["type"]][range(len(addresses)).index(int(task["index"]))])
        if len(set(addresses)) < sum(map(len, jobs.values())):
            raise ValueError("an address comes twice, or a job is neither chief nor worker")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(
            'TF_CONFIG must be {"cluster": {"worker": ["HOST:PORT", ...]}, "task": {"type": '
            '"worker", "index": N}}, with different addresses and N from 0. Mend or unset it.'
        ) from error
    return index, len(addresses)


def _rendezvous(timeout: float) -> Any:
    """Start the server and wait for the other workers."""
    late = f"not every worker arrived in {timeout:g} s. Start each index of TF_CONFIG once."
    watchdog = [sys.executable, "-I", "-c", _WATCHDOG, str(timeout), f"error: {late}"]
    try:
        with subprocess.Popen(watchdog, stdin=subprocess.PIPE):
            return tf.distribute.MultiWorkerMirroredStrategy()
    except tf.errors.OpError as error:
        cause = error.message.splitlines()[0][:200]
        raise RunError(f"cannot join the other workers ({cause}). Check TF_CONFIG.") from error
    except RuntimeError as error:
        if "program startup" not in str(error):
            raise
        raise UsageError("call init() before making any tensor, layer or optimiser.") from error


class Group:
    """Workers that run collectives together. `key` tells the group from all others.

    All of them must call the collectives in the same order, and inside `tf.function` if they
    call them often: each eager call leaves an entry in TensorFlow's tables.
    """

    def __init__(self, key: int, index: int, size: int, device: str) -> None:
        self.worker_index, self.worker_num = index, size
        self._key, self._keys, self._device = _GROUP_KEY + key, itertools.count(_GROUP_KEY), device
        if size > 1:
            with tf.device(device):
                self._order = tf.Variable(0.0)  # ops that share it run in the order of the code

    def _call(self, collective: Callable[..., tf.Tensor], **options: Any) -> tf.Tensor:
        with tf.device(self._device):
            return collective(
                group_size=self.worker_num,
                group_key=self._key,
                instance_key=next(self._keys),
                **options,
            )

    def _run(self, collective: Callable[..., tf.Tensor], x: tf.Tensor, **options: Any) -> tf.Tensor:
        hint = "nccl" if tf.config.get_visible_devices("GPU") else "ring"
        options |= {"ordering_token": [self._order.handle], "communication_hint": hint}
        return self._call(collective, input=tf.identity(x), **options)

    def send(self, x: tf.Tensor) -> tf.Tensor:
        """Give `x` to the others, which `receive` it. Two at once could deadlock on NCCL."""
        return self._call(tf.raw_ops.CollectiveBcastSendV2, input=x, communication_hint="ring")

    def receive(self, shape: Sequence[int], dtype: tf.DType) -> tf.Tensor:
        options = {"shape": tf.constant(shape, tf.int32), "T": dtype, "communication_hint": "ring"}
        return tf.ensure_shape(self._call(tf.raw_ops.CollectiveBcastRecvV2, **options), shape)

    def _reduce(self, x: tf.Tensor, how: str) -> tf.Tensor:
        if self.worker_num == 1:
            return x
        return self._run(tf.raw_ops.CollectiveReduceV2, x, merge_op=how, final_op="Id")

    def sum(self, x: tf.Tensor) -> tf.Tensor:
        return self._reduce(x, "Add")

    def max(self, x: tf.Tensor) -> tf.Tensor:
        return self._reduce(x, "Max")

    def gather(self, x: tf.Tensor) -> tf.Tensor:
        """Every worker's `x`, joined along the first axis."""
        return x if self.worker_num == 1 else self._run(tf.raw_ops.CollectiveGatherV2, x)

    def sum_own_row(self, rows: tf.Tensor) -> tf.Tensor:
        """Worker i gets the sum of all workers' row i.

        Reduce-scatter has no CPU kernel, and NCCL's all-to-all stays within one process.
        """
        return tf.ensure_shape(self.sum(rows), rows.shape)[self.worker_index]


class Cluster(Group):
    """All workers. Each has one device: its first visible GPU, or else its CPU."""

    gpu_num_per_worker = 1

    def __init__(self, timeout: float) -> None:
        index, self.total_gpu_num = _place_in_tf_config()
        self._groups: dict[int, Group] = {}
        device = ""
        if self.total_gpu_num > 1:
            self._strategy = _rendezvous(timeout)  # variables stay outside its scope
            device = self._strategy.extended.worker_devices[0]
        super().__init__(0, index, self.total_gpu_num, device)

    def group(self, members: range) -> Group:
        """Return the group of some workers, this one among them. Their order is a direction.

        The members are two neighbours, or every so-manyth worker, so start and step identify them.
        """
        kind = members.step + 2 if members.step > 1 else int(members.step > 0)
        key = 1 + kind * self.worker_num + members.start
        if key not in self._groups:
            index = members.index(self.worker_index)
            self._groups[key] = Group(key, index, len(members), self._device)
        return self._groups[key]
