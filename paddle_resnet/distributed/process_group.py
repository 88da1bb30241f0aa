"""The process group: this rank's device, and its collectives with the other ranks."""

import itertools
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.distributed import fleet

from common import machine
from common.distributed import accelerators, loopback
from common.errors import UsageError
from common.logging import Log, silence_output
from paddle_resnet.config import Config
from paddle_resnet.distributed import devices

_BARRIER_NUMBERS = itertools.count()
_BARRIER_POLL_SECONDS = 0.01
_TRAINING_BYTES_PER_PIXEL = {"ResNet50": 1700, "ResNet18": 450}  # on a CPU; ResNet8 needs little
_USABLE_MEMORY_FRACTION = 0.85
_PCI_ADDRESS_LENGTH = len("0000:00:00.0")  # as /sys spells it; nvidia-smi has more leading zeros


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    gpu: int | None = None  # this rank's; None on a CPU
    warnings: tuple[str, ...] = ()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def has_gpu(self) -> bool:
        return self.gpu is not None

    @property
    def device_name(self) -> str:
        return "cpu" if self.gpu is None else str(paddle.device.cuda.get_device_name(self.gpu))

    def all_reduce_sum(self, values: NDArray[Any] | paddle.Tensor) -> NDArray[np.float64]:
        """Return the sum over all ranks. Every rank must call it."""
        total = paddle.to_tensor(values).astype("float64")
        if self.size > 1:
            paddle.distributed.all_reduce(total)
        return np.asarray(total.numpy())

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        if self.size > 1 and not self.has_gpu:
            _wait_in_store(self.size)  # a CPU's collective would time out on a long wait
        self.all_reduce_sum(np.zeros(1))  # a sum ends only when every rank has given its part

    def wait_for_device(self) -> None:
        if self.has_gpu:
            paddle.device.synchronize()

    def info(self, text: str) -> None:
        """Print a line, on the main rank only."""
        Log(active=self.is_main).info(text)


def _wait_in_store(ranks: int) -> None:
    """Wait, with no time limit, until all ranks have counted themselves in the TCP store.

    Paddle's gloo gives up after 30 s, which listing a large data set can outlast.
    """
    store = paddle.base.core.create_or_get_global_tcp_store()
    key = f"barrier {next(_BARRIER_NUMBERS)}"
    store.add(key, 1)
    while store.add(key, 0) < ranks:  # adding 0 reads the count
        time.sleep(_BARRIER_POLL_SECONDS)


def _create_strategy() -> fleet.DistributedStrategy:
    """Return the settings with which Paddle exchanges gradients between the ranks."""
    strategy = fleet.DistributedStrategy()
    strategy.fuse_all_reduce_ops = True
    strategy.fuse_grad_size_in_MB = 16
    strategy.nccl_comm_num = 1
    return strategy


def _set_gpu_flags(*, amp: bool) -> None:
    """Set the Paddle flags of NVIDIA's reference, except those that the user has exported."""
    flags = {"FLAGS_cudnn_exhaustive_search": True, "FLAGS_conv_workspace_size_limit": 4096}
    if amp:
        flags["FLAGS_cudnn_batchnorm_spatial_persistent"] = True
        flags["FLAGS_max_inplace_grad_add"] = 8
    paddle.set_flags({name: value for name, value in flags.items() if name not in os.environ})


def init(config: Config) -> ProcessGroup:
    """Select the device and, under a launcher, join the process group."""
    rank = int(os.environ.get("PADDLE_TRAINER_ID", 0))
    size = int(os.environ.get("PADDLE_TRAINERS_NUM", 1))
    if devices.choose_device(config) == "cuda":
        # Paddle's launcher names each rank's GPU in this variable.
        gpu = int(os.environ.get("FLAGS_selected_gpus", "0").split(",")[0])
        _set_gpu_flags(amp=config.amp)
        paddle.set_device(f"gpu:{gpu}")
        group = ProcessGroup(rank, size, gpu)
        if config.enable_cpu_affinity:
            _pin_to_cores_near(gpu, group)
    else:
        machine.keep_freed_memory()
        # Otherwise a static program runs in the executor's own threads, which use one core each.
        paddle.set_flags({"FLAGS_enable_pir_in_executor_trace_run": True})
        paddle.set_device("cpu")
        warnings = accelerators.warn_if_unused(config.device, devices.describe_build())
        group = ProcessGroup(rank, size, warnings=warnings)

    if size > 1:
        with silence_output():
            fleet.init(is_collective=True, strategy=_create_strategy())
    # If all ranks are on this machine, other machines must not reach Paddle's ports.
    loopback.confine_this_process()
    _report_unused_flags(config, group)
    return group


def _report_unused_flags(config: Config, group: ProcessGroup) -> None:
    """Tell the user about flags of NVIDIA's reference that have no effect in this run."""
    # The flag is on by default, so only the words of the command line show that it was given.
    is_affinity_on_command_line = any("affinity" in word for word in config.command)
    if is_affinity_on_command_line and not group.has_gpu:
        group.info("Unused: --enable-cpu-affinity, which places a rank near its GPU.")


def check_memory(config: Config, group: ProcessGroup) -> None:
    """Refuse a training batch too large for a CPU's memory, since Linux would kill it silently."""
    if group.has_gpu or config.freeze_backbone:
        return
    pixels = config.image_size**2 * config.batch_size * devices.count_local_ranks()
    needed = _TRAINING_BYTES_PER_PIXEL.get(config.model, 0) * pixels
    installed = machine.read_memory_bytes()
    if needed > _USABLE_MEMORY_FRACTION * installed:
        raise UsageError(
            f"--batch-size {config.batch_size} needs over {needed / 2**30:.0f} GB of memory, and "
            f"there are {installed / 2**30:.0f}. Lower it, or try --recipe transfer."
        )


def _pin_to_cores_near(gpu: int, group: ProcessGroup) -> None:
    """Confine this process to the cores that Linux lists as local to the GPU's PCI slot."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
    gpu_id = str(gpu) if visible == "all" else visible.split(",")[gpu]  # as nvidia-smi counts
    query = ["nvidia-smi", "--query-gpu=pci.bus_id", "--format=csv,noheader", f"--id={gpu_id}"]
    try:
        bus_id = subprocess.check_output(query, text=True).strip().lower()
        pci_device = Path("/sys/bus/pci/devices", bus_id[-_PCI_ADDRESS_LENGTH:])
        # The file has a bit for each core, as in "0000ffff,0000ffff".
        hexadecimal = (pci_device / "local_cpus").read_text().replace(",", "")
        core_mask = int(hexadecimal, 16)
        if sys.platform == "linux":
            near_cores = {core for core in os.sched_getaffinity(0) if core_mask & (1 << core)}
            os.sched_setaffinity(0, near_cores)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        group.info(
            f"Unused: --enable-cpu-affinity. The cores near GPU {gpu_id} are unknown: {error}"
        )
