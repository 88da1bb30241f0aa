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
from tensorflow_epl_resnet.distributed import devices

BYTES_PER_MB = 2**20
_EXTRA_TIMEOUT_SECONDS = 5  # so that the supervisor, whose message says more, gives up first


class ProcessGroup:
    """The workers of `parallel.init`, in the form that `common` expects."""

    def __init__(self, device: str, warnings: tuple[str, ...] = ()) -> None:
        cluster = parallel.Env.get().cluster
        self.rank = cluster.worker_index
        self.size = cluster.worker_num
        self.device = device
        self.device_name = device
        self.warnings = warnings
        self._traced_sum = tf.function(cluster.sum, autograph=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return the sum over all workers. Every worker must call it."""
        if self.size == 1:
            return values.astype(np.float64)
        return np.asarray(self._traced_sum(tf.constant(values, tf.float64)))

    def barrier(self) -> None:
        """Wait until every worker has arrived here."""
        self.all_reduce_sum(np.zeros(1))  # a sum ends only when every worker has given its part

    def info(self, text: str) -> None:
        """Print on the main rank only."""
        Log(active=self.is_main).info(text)

    def read_peak_gpu_bytes(self) -> int | None:
        """Return the most memory that the GPU has held, or None on a CPU."""
        if self.device == "cpu":
            return None
        return int(tf.config.experimental.get_memory_info("GPU:0")["peak"])

    def read_peak_memory_mb(self) -> float:
        """Return the most memory that the GPU has held, or on a CPU the process."""
        gpu_bytes = self.read_peak_gpu_bytes()
        if gpu_bytes is None:
            return machine.read_peak_memory_mb()
        return gpu_bytes / BYTES_PER_MB


@contextmanager
def init(config: Config) -> Iterator[ProcessGroup]:
    """Select the device, join the other workers, and yield the process group.

    Inside the `with` block, TensorFlow's errors for a lack of memory and for a lost worker are
    turned into our own, with plain messages.
    """
    with silence_output():
        device = devices.select_device(config)
    warnings: tuple[str, ...] = ()
    if device == "cpu":
        warnings = accelerators.warn_if_unused(config.device, devices.describe_build())
    # Only a trainer turns AMP on, whatever EPL_AMP_LEVEL says.
    parallel.init(parallel.Config({"amp.level": ""}), config.rank_timeout + _EXTRA_TIMEOUT_SECONDS)
    # If all workers are on this machine, other machines must not reach TensorFlow's ports.
    loopback.confine_this_process()
    signals.stop_on_signals()  # again, since tf.distribute takes SIGTERM for itself
    group = ProcessGroup(device, warnings)
    try:
        yield group
        group.barrier()  # a worker that left early would be taken for dead
    except tf.errors.ResourceExhaustedError as error:
        remedy = "Lower --batch-size, or try --gc, --zero and --split."
        raise UsageError(f"{device} is out of memory. {remedy}") from error
    except tf.errors.OpError as error:
        # TensorFlow has no class of error for a failed collective.
        if group.size > 1 and "collective" in error.message.lower():
            raise RunError("lost contact with another rank; see its output.") from error
        raise
