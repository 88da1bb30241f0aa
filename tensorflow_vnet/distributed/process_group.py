"""The process group: this rank's device, and its collectives with the other ranks."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from common import signals
from common.distributed import accelerators, loopback
from common.errors import RunError, UsageError
from common.logging import Log, silence_output
from tensorflow_vnet.config import Config
from tensorflow_vnet.distributed import launch
from tensorflow_vnet.distributed.device import Gpu, describe_build, describe_gpu, select_device

LOG_STYLE: dict[str, Any] = {"step_text": lambda step: str(tuple(step)), "unit": "vol"}


@dataclass(frozen=True)
class ProcessGroup:
    """This rank among all. The defaults are those of one process on a CPU."""

    device: str = "cpu"
    engine: str = "strategy"
    rank: int = 0
    size: int = 1
    all_reduce: Callable[[tf.Tensor], tf.Tensor] = tf.identity
    warnings: tuple[str, ...] = ()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def device_name(self) -> str:
        return self.device

    def all_reduce_sum(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return the sum over all ranks. Every rank must call this, and each collective below."""
        return np.asarray(self.all_reduce(tf.constant(values, tf.float64)))

    def barrier(self) -> None:
        self.all_reduce_sum(np.zeros(1))

    def find_smallest_gpu(self) -> Gpu | None:
        """Return what every rank's device can do, so that all of them make the same plan.

        That is the least memory of any rank's GPU, and tensor cores only if all have them. The
        result is None if any rank has no GPU.
        """
        # Each rank fills in its own row, so the sum gathers all rows.
        rows = np.zeros((self.size, 2))
        rows[self.rank] = describe_gpu() or (0, 0)
        memory, has_tensor_cores = self.all_reduce_sum(rows).min(0)
        return Gpu(int(memory), bool(has_tensor_cores)) if memory else None

    def average(self, tensors: Sequence[tf.Tensor], weight: float = 1) -> list[tf.Tensor]:
        """Return the means over the ranks, from one all-reduce. Usable inside tf.function.

        This rank's tensors are multiplied by `weight` first.
        """
        if self.size == 1:
            return list(tensors)
        joined = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], axis=0)
        total = self.all_reduce(joined * (weight / self.size))
        parts = tf.split(total, [tensor.shape.num_elements() for tensor in tensors])
        return [tf.reshape(part, like.shape) for part, like in zip(parts, tensors, strict=True)]

    def average_variables(self, variables: Sequence[tf.Variable], weight: float = 1) -> None:
        """Give the variables their mean over the ranks, each rank's times its `weight`."""
        if self.size > 1:
            for variable, value in zip(variables, self.average(variables, weight), strict=True):
                variable.assign(value)

    def broadcast(self, variables: Sequence[tf.Variable]) -> None:
        """Give every rank the main rank's values, as a mean in which only that rank counts."""
        self.average_variables(variables, weight=self.size if self.is_main else 0)

    def info(self, text: str) -> None:
        Log(active=self.is_main).info(text)

    def open_log(self, file: Path | None = None) -> Log:
        """Return a log that writes only on the main rank."""
        return Log(file, None, active=self.is_main, **LOG_STYLE)


def _join_horovod(config: Config) -> ProcessGroup:
    """Start Horovod, select this rank's device, and return the group of Horovod's ranks."""
    import horovod.tensorflow as hvd

    if launch.is_under_mpirun() and not hvd.mpi_built():
        raise UsageError(
            "this Horovod was built without MPI. Use --nproc or horovodrun, or install "
            "libopenmpi-dev and remove .venv-horovod, so that it is built again."
        )
    problems = [] if launch.is_under_mpirun() else launch.find_gloo_problems()
    if problems:
        raise UsageError(problems[0])
    os.environ.setdefault("HOROVOD_STALL_CHECK_DISABLE", "1")  # ranks wait while rank 0 exports
    hvd.init()
    device = select_device(config.device, hvd.local_rank(), hvd.local_size())
    return ProcessGroup(
        device, "horovod", hvd.rank(), hvd.size(), lambda t: hvd.allreduce(t, op=hvd.Sum)
    )


def _read_tf_config() -> tuple[int, int]:
    """Return this process's rank, and the number of ranks. A chief comes before the workers."""
    try:
        tf_config = json.loads(os.environ["TF_CONFIG"])
        cluster = tf_config["cluster"]
        size = sum(len(cluster.get(job, ())) for job in ("chief", "worker"))
        rank = int(tf_config["task"]["index"])
        if tf_config["task"]["type"] == "worker" and "chief" in cluster:
            rank += 1
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            'TF_CONFIG must be {"cluster": {"worker": ["HOST:PORT", ...]}, '
            '"task": {"type": "worker", "index": N}}. Mend or unset it.'
        ) from error
    return rank, size


def _join_strategy(config: Config) -> ProcessGroup:
    """Join the ranks of TF_CONFIG, or return a group of one where no launcher has set it."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = select_device(config.device, local_rank, local_size)
    if not launch.is_launched():
        return ProcessGroup(device)
    rank, size = _read_tf_config()
    all_reduce = build_all_reduce(tf.distribute.MultiWorkerMirroredStrategy(), device)
    return ProcessGroup(device, "strategy", rank, size, all_reduce)


def build_all_reduce(strategy: Any, device: str) -> Any:
    """Return a function that sums a tensor over the ranks, which is all the strategy is used for.

    Variables stay outside its scope, so a checkpoint is the same under any engine.
    """
    ways = tf.distribute.experimental.CommunicationImplementation
    # Left to itself, the strategy takes the gRPC ring on GPUs too.
    way = ways.RING if device == "cpu" else ways.NCCL
    options = tf.distribute.experimental.CommunicationOptions(implementation=way)

    def all_reduce(tensor: tf.Tensor) -> tf.Tensor:
        def reduce_in_replica() -> tf.Tensor:
            placed = tf.identity(tensor)  # the strategy refuses a tensor with no device
            return tf.distribute.get_replica_context().all_reduce("SUM", placed, options)

        return strategy.experimental_local_results(strategy.run(reduce_in_replica))[0]

    return tf.function(all_reduce, autograph=False)


@contextmanager
def init(config: Config) -> Iterator[ProcessGroup]:
    """Select the device and join the process group."""
    with silence_output():
        group = _join_horovod(config) if config.engine == "horovod" else _join_strategy(config)
        # If all ranks are on one machine, bind this rank's listening sockets to loopback.
        loopback.confine_this_process()
        group.barrier()
    if group.device == "cpu":
        group = replace(
            group, warnings=accelerators.warn_if_unused(config.device, describe_build())
        )
    signals.stop_on_signals()  # the strategy takes SIGTERM for itself
    try:
        yield group
        group.barrier()  # a rank that left early would be taken for dead
    except tf.errors.ResourceExhaustedError as error:
        raise UsageError(
            f"{group.device} is out of memory. Lower --batch-size or --input-shape."
        ) from error
    except tf.errors.OpError as error:
        message = error.message.lower()  # a failed collective has no exception class of its own
        if group.size > 1 and ("collective" in message or "horovod" in message):
            raise RunError("lost contact with another rank; see its output.") from error
        raise
