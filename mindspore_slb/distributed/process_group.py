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
from mindspore_slb.distributed import launch


class _Sum(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.all_reduce = ops.AllReduce()

    def construct(self, values: Tensor) -> Any:
        return self.all_reduce(values)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    device: str = "cpu"
    warnings: tuple[str, ...] = ()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def device_name(self) -> str:
        return self.device

    @cached_property
    def _sum(self) -> _Sum:
        return _Sum()

    def all_reduce_sum(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return the sum over all ranks, taken in float32. Every rank must call it."""
        if self.size > 1:
            values = self._sum(Tensor(values.astype(np.float32))).asnumpy()
        return values.astype(np.float64)

    def mean(self, arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Return the mean of each vector over all ranks."""
        joined = (self.all_reduce_sum(np.concatenate(list(arrays.values()))) / self.size).astype(
            np.float32
        )
        ends = np.cumsum([len(values) for values in arrays.values()])
        return dict(zip(arrays, np.split(joined, ends[:-1]), strict=True))

    def barrier(self) -> None:
        self.all_reduce_sum(np.zeros(1))

    def info(self, text: str) -> None:
        Log(active=self.is_main).info(text)


def _rendezvous() -> None:
    try:
        with silence_output():
            communication.init()
    except RuntimeError as error:
        # The rest points to a temporary folder; what was there is kept in the run's logs/.
        cause = str(error).strip().splitlines()[0].partition(". ")[0][:200]
        raise RunError(
            f"the ranks could not meet ({cause}). Each machine needs its own --node-rank."
        ) from error


def init(config: Config) -> ProcessGroup:
    """Select the device and the mode and, under msrun, join the process group."""
    device = launch.choose_device(config)
    if config.data_sink and device == "cpu":
        raise UsageError("--data-sink needs a GPU or an NPU. Leave it out.")
    ms.set_context(mode=ms.GRAPH_MODE if config.mode_name == "GRAPH" else ms.PYNATIVE_MODE)
    ms.set_device(launch.TARGETS[device])
    if device == "cpu":
        machine.keep_freed_memory()
        threads = os.environ.get("OMP_NUM_THREADS", "")
        count = int(threads) if threads.isdecimal() else machine.count_cores()
        ms.device_context.cpu.op_tuning.threads_num(max(count, 1))
    warnings = accelerators.warn_if_unused(config.device, launch.build()) if device == "cpu" else ()
    group = ProcessGroup(device=device, warnings=warnings)
    if launch.role():
        _rendezvous()
        loopback.confine_this_process()
        group = ProcessGroup(
            communication.get_rank(), communication.get_group_size(), device, warnings
        )
        ms.set_auto_parallel_context(
            parallel_mode=ms.ParallelMode.DATA_PARALLEL, gradients_mean=True, device_num=group.size
        )
    if config.unused:
        group.info(f"Unused: {', '.join(config.unused)}")
    return group
