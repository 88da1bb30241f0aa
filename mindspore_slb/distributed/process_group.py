"""The process group: this rank's device, and its collectives with the other ranks."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, communication, nn, ops
from numpy.typing import NDArray

from common import machine
from common.distributed import accelerators, loopback
from common.errors import RunError, UsageError
from common.logging import Log, silence_output
from mindspore_slb.config import Config
from mindspore_slb.distributed import devices, launch

_MAX_CAUSE_LENGTH = 200  # characters of MindSpore's message that ours quotes


class _AllReduceSum(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.all_reduce = ops.AllReduce()

    def construct(self, values: Tensor) -> Any:
        return self.all_reduce(values)


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place among the ranks. Every rank must call each collective method."""

    rank: int = 0
    size: int = 1
    device: str = "cpu"
    warnings: tuple[str, ...] = ()  # about an accelerator that is present and not used

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def device_name(self) -> str:
        return self.device

    @cached_property
    def _sum_cell(self) -> _AllReduceSum:
        return _AllReduceSum()

    def all_reduce_sum(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return the sum over all ranks, taken in float32."""
        if self.size > 1:
            values = self._sum_cell(Tensor(values.astype(np.float32))).asnumpy()
        return values.astype(np.float64)

    def all_reduce_mean(self, values: NDArray[Any]) -> NDArray[np.float64]:
        return self.all_reduce_sum(values) / self.size

    def barrier(self) -> None:
        """Wait until every rank has arrived here."""
        self.all_reduce_sum(np.zeros(1))

    def info(self, text: str) -> None:
        """Print a line once for the whole group."""
        Log(active=self.is_main).info(text)


def flatten_arrays(arrays: dict[str, NDArray[Any]]) -> NDArray[Any]:
    """Join the arrays into one vector, so that a single collective can take them all."""
    return np.concatenate([values.ravel() for values in arrays.values()])


def unflatten_arrays(
    vector: NDArray[Any], like: dict[str, NDArray[Any]]
) -> dict[str, NDArray[np.float32]]:
    """Undo `flatten_arrays`: cut a vector into float32 arrays of the names and shapes of `like`."""
    arrays = {}
    start = 0
    for name, template in like.items():
        end = start + template.size
        arrays[name] = vector[start:end].astype(np.float32).reshape(template.shape)
        start = end
    return arrays


def init(config: Config) -> ProcessGroup:
    """Select the device and the execution mode and, under msrun, join the other ranks."""
    device = devices.choose_device(config)
    if config.data_sink and device == "cpu":
        raise UsageError("--data-sink needs a GPU or an NPU. Leave it out.")
    ms.set_context(mode=ms.GRAPH_MODE if config.mode_name == "GRAPH" else ms.PYNATIVE_MODE)
    ms.set_device(devices.DEVICE_TARGETS[device])
    warnings: tuple[str, ...] = ()
    if device == "cpu":
        _tune_cpu()
        warnings = accelerators.warn_if_unused(config.device, devices.describe_build())
    if launch.is_under_msrun():
        _join_ranks()
        rank = communication.get_rank()
        group = ProcessGroup(rank, communication.get_group_size(), device, warnings)
    else:
        group = ProcessGroup(device=device, warnings=warnings)
    if config.unused:  # flags and recipe keys that were accepted and have no effect
        group.info(f"Unused: {', '.join(config.unused)}")
    return group


def _tune_cpu() -> None:
    """Keep freed memory for the next step, and use OMP_NUM_THREADS threads or else all cores."""
    machine.keep_freed_memory()
    requested_threads = os.environ.get("OMP_NUM_THREADS", "")
    threads = int(requested_threads) if requested_threads.isdecimal() else machine.count_cores()
    ms.device_context.cpu.op_tuning.threads_num(max(threads, 1))


def _join_ranks() -> None:
    """Wait for the other ranks, and make MindSpore average the gradients over all of them."""
    try:
        with silence_output():
            communication.init()
    except RuntimeError as error:
        # The rest of the message points to a temporary folder, whose files go to the run's logs/.
        first_line = str(error).strip().splitlines()[0]
        first_sentence = first_line.partition(". ")[0]
        raise RunError(
            f"the ranks could not meet ({first_sentence[:_MAX_CAUSE_LENGTH]}). "
            "Each machine needs its own --node-rank."
        ) from error
    # MindSpore listens on all interfaces. A run on one machine must be reachable from no other.
    loopback.confine_this_process()
    ms.set_auto_parallel_context(
        parallel_mode=ms.ParallelMode.DATA_PARALLEL,
        gradients_mean=True,
        device_num=communication.get_group_size(),
    )
