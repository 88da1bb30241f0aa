"""The process group: this rank's device, and its collectives with the other ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from common import machine, signals
from common.distributed import accelerators, loopback
from common.errors import RunError, UsageError
from common.logging import Log, silence_output
from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.distributed import launch


class ProcessGroup:
    def __init__(self, device: str, warnings: tuple[str, ...] = ()) -> None:
        cluster = parallel.Env.get().cluster
        self.device, self.rank, self.size = device, cluster.worker_index, cluster.worker_num
        self.device_name, self.warnings = device, warnings
        self._sum = tf.function(cluster.sum, autograph=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return the sum over all workers. Every worker must call it."""
        if self.size == 1:
            return values.astype(np.float64)
        return np.asarray(self._sum(tf.constant(values, tf.float64)))

    def barrier(self) -> None:
        self.all_reduce_sum(np.zeros(1))

    def info(self, text: str) -> None:
        Log(active=self.is_main).info(text)

    def device_bytes(self) -> int | None:
        """The most that the GPU has held."""
        is_cpu = self.device == "cpu"
        return None if is_cpu else tf.config.experimental.get_memory_info("GPU:0")["peak"]

    def peak_mb(self) -> float:
        return machine.peak_memory_mb() if (held := self.device_bytes()) is None else held / 2**20


@contextmanager
def init(config: Config) -> Iterator[ProcessGroup]:
    """Select the device and join the process group."""
    with silence_output():
        device = launch.select_device(config)
    warnings = accelerators.warn_if_unused(config.device, launch.build()) if device == "cpu" else ()
    # A little later than the supervisor, whose message knows more.
    parallel.init(parallel.Config({"amp.level": ""}), config.rank_timeout + 5)
    loopback.confine_this_process()
    signals.stop_on_signals()  # tf.distribute takes SIGTERM for itself
    group = ProcessGroup(device, warnings)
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
