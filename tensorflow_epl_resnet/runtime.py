"""This worker's device, and its place in the cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from common import accelerators, errors, machine
from common.errors import RunError, UsageError
from common.log import Log, quiet
from tensorflow_epl_resnet import launch, parallel
from tensorflow_epl_resnet.config import Config


class Group:
    def __init__(self, device: str, warnings: tuple[str, ...] = ()) -> None:
        cluster = parallel.Env.get().cluster
        self.device, self.rank, self.size = device, cluster.worker_index, cluster.worker_num
        self.leads, self.warnings = self.rank == 0, warnings
        self._sum = tf.function(cluster.sum, autograph=False)

    def sum(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """The sum over all workers. Every worker must call it."""
        if self.size == 1:
            return values.astype(np.float64)
        return np.asarray(self._sum(tf.constant(values, tf.float64)))

    def barrier(self) -> None:
        self.sum(np.zeros(1))

    def say(self, text: str) -> None:
        Log(active=self.leads).say(text)

    def device_bytes(self) -> int | None:
        """The most that the GPU has held."""
        is_cpu = self.device == "cpu"
        return None if is_cpu else tf.config.experimental.get_memory_info("GPU:0")["peak"]

    def peak_mb(self) -> float:
        return machine.peak_memory_mb() if (held := self.device_bytes()) is None else held / 2**20


@contextmanager
def join(config: Config) -> Iterator[Group]:
    """Select the device and meet the other workers."""
    with quiet():
        device = launch.select_device(config)
    warnings = accelerators.warn_if_unused(config.device, launch.build()) if device == "cpu" else ()
    # A little later than the supervisor, whose message knows more.
    parallel.init(parallel.Config({"amp.level": ""}), config.rank_timeout + 5)
    errors.stop_on_signals()  # tf.distribute takes SIGTERM for itself
    group = Group(device, warnings)
    try:
        yield group
        group.barrier()  # a worker that left early would be taken for dead
    except tf.errors.ResourceExhaustedError as error:
        remedy = "Lower --batch-size, or try --gc, --zero and --split."
        raise UsageError(f"{device} is out of memory. {remedy}") from error
    except tf.errors.OpError as error:
        if group.size > 1 and "collective" in error.message.lower():
            raise RunError("lost contact with another rank; see its output.") from error
        raise
