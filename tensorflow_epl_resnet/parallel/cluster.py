"""The workers that TF_CONFIG names, and TensorFlow's collectives between them."""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable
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


class Cluster:
    """Each worker has one device: its first visible GPU, or else its CPU.

    All workers must call the collectives in the same order, and inside `tf.function` if they
    call them often: each eager call leaves an entry in TensorFlow's tables.
    """

    gpu_num_per_worker = 1

    def __init__(self, timeout: float) -> None:
        self.worker_index, self.worker_num = _place_in_tf_config()
        self.total_gpu_num = self.worker_num
        self._keys = itertools.count(_GROUP_KEY)
        self._has_gpu = bool(tf.config.get_visible_devices("GPU"))
        if self.worker_num == 1:
            return
        self._strategy = _rendezvous(timeout)  # variables stay outside its scope
        self._device = self._strategy.extended.worker_devices[0]
        with tf.device(self._device):
            self._order = tf.Variable(0.0)  # ops that share it run in the order of the code

    def _run(self, collective: Callable[..., tf.Tensor], x: tf.Tensor, **options: Any) -> tf.Tensor:
        with tf.device(self._device):
            return collective(
                input=tf.identity(x),
                group_size=self.worker_num,
                group_key=_GROUP_KEY,
                instance_key=next(self._keys),
                ordering_token=[self._order.handle],
                communication_hint="nccl" if self._has_gpu else "ring",
                **options,
            )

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
