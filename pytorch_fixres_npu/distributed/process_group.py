"""The process group: this rank's device, and its collectives with the other ranks."""

import gc
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, its default arguments would keep the group alive
from numpy.typing import NDArray

from common import machine
from common.distributed import accelerators, loopback
from common.errors import RunError, UsageError
from common.logging import Log, silence_output
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.distributed import device as devices
from pytorch_fixres_npu.distributed import rendezvous
from pytorch_fixres_npu.distributed.device import Device


@dataclass(frozen=True)
class ProcessGroup:
    """This process as one of `size` ranks. With a single rank, torch.distributed is not used."""

    device: Device
    rank: int = 0
    size: int = 1
    ranks_on_machine: int = 1  # they share its cores
    warnings: tuple[str, ...] = ()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def device_name(self) -> str:
        return self.device.name

    @property
    def cores(self) -> int:
        """This rank's share of the machine's cores."""
        return max(1, machine.count_cores() // self.ranks_on_machine)

    def all_reduce_sum(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return the sum over all ranks. Every rank must call it."""
        if self.size == 1:
            return values.astype(np.float64)
        dtype = torch.float32 if self.device.kind == "npu" else torch.float64  # HCCL has no double
        total = torch.tensor(values, dtype=dtype).to(self.device.place)
        dist.all_reduce(total)
        return total.cpu().double().numpy()

    def broadcast_from_main(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite tensors on this rank's device with rank 0's. Every rank must call it."""
        if self.size == 1:
            return
        for tensor in tensors:
            received = tensor.contiguous()
            dist.broadcast(received, src=0)
            tensor.copy_(received)

    def barrier(self) -> None:
        self.all_reduce_sum(np.zeros(1))

    def info(self, text: str) -> None:
        """Print a line, on rank 0 only."""
        Log(active=self.is_main).info(text)


def _set_process_title(title: str) -> None:
    if sys.platform == "linux":
        os.environ.setdefault("SPT_NOENV", "1")  # or the title overwrites /proc/<pid>/environ
    from setproctitle import setproctitle

    setproctitle(f"FIXRES - {title}")


def _is_lost_contact(error: RuntimeError) -> bool:
    """Whether a collective failed. Gloo raises a plain RuntimeError, so only its text can tell."""
    return isinstance(error, dist.DistError) or "gloo" in str(error).lower()


@contextmanager
def init(config: Config, title: str) -> Iterator[ProcessGroup]:
    """Name the process, select the device, and join the other ranks for the length of the block.

    A lack of memory or a lost rank inside the block becomes an error that states the remedy.
    """
    _set_process_title(title)
    position = rendezvous.find_position(config)
    device = devices.select(config.device, position.local_rank)
    device.check_precision(config)
    warnings: tuple[str, ...] = ()
    if device.kind == "cpu":  # the machine may have an accelerator that this build cannot use
        warnings = accelerators.warn_if_unused(config.device, devices.describe_build())
    group = ProcessGroup(
        device, position.rank, position.world_size, position.ranks_on_machine, warnings
    )
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), group.cores))
    if config.node is not None:
        group.info("Unused: --node, as in the reference.")
    try:
        if group.size > 1:
            with silence_output():
                backend = devices.BACKENDS[device.kind]
                dist.init_process_group(backend, **rendezvous.meet(config, position))
        loopback.confine_this_process()
        yield group
    except torch.OutOfMemoryError as error:
        raise UsageError(
            f"{device.name} is out of memory. Halve --batch-size and double --replicas."
        ) from error
    except RuntimeError as error:
        if group.size > 1 and _is_lost_contact(error):
            cause = " ".join(str(error).split())[:300]
            raise RunError(f"lost contact with another rank; see its output. {cause}") from error
        raise
    if group.size > 1:
        # Gloo's threads end with the last reference to the group, and DDP holds one in a cycle.
        # A thread that is left can abort the process while Python exits.
        gc.collect()
        dist.destroy_process_group()
