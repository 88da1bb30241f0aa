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
from paddle_resnet.distributed import launch

_BARRIERS = itertools.count()


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    gpu: int | None = None
    warnings: tuple[str, ...] = ()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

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
        if self.size > 1 and self.gpu is None:
            _wait_for_all(self.size)
        self.all_reduce_sum(np.zeros(1))

    def wait_for_device(self) -> None:
        if self.gpu is not None:
            paddle.device.synchronize()

    def info(self, text: str) -> None:
        Log(active=self.is_main).info(text)


def _wait_for_all(size: int) -> None:
    """Paddle's gloo gives up after 30 s, which listing a large data set can outlast."""
    store, key = paddle.base.core.create_or_get_global_tcp_store(), f"barrier {next(_BARRIERS)}"
    store.add(key, 1)
    while store.add(key, 0) < size:
        time.sleep(0.01)


def create_strategy() -> fleet.DistributedStrategy:
    strategy = fleet.DistributedStrategy()
    strategy.fuse_all_reduce_ops = True
    strategy.fuse_grad_size_in_MB = 16
    strategy.nccl_comm_num = 1
    return strategy


def gpu_flags(amp: bool) -> dict[str, bool | int]:
    flags = {"FLAGS_cudnn_exhaustive_search": True, "FLAGS_conv_workspace_size_limit": 4096}
    if amp:
        flags["FLAGS_cudnn_batchnorm_spatial_persistent"] = True
        flags["FLAGS_max_inplace_grad_add"] = 8
    return flags


def init(config: Config) -> ProcessGroup:
    """Select the device and, under a launcher, join the process group."""
    gpu = None
    if launch.choose_device(config) == "cuda":
        gpu = int(os.environ.get("FLAGS_selected_gpus", "0").split(",")[0])
        paddle.set_flags({k: v for k, v in gpu_flags(config.amp).items() if k not in os.environ})
    else:
        machine.keep_freed_memory()
        # Otherwise a static program runs in the executor's own threads, which use one core each.
        paddle.set_flags({"FLAGS_enable_pir_in_executor_trace_run": True})
    paddle.set_device("cpu" if gpu is None else f"gpu:{gpu}")
    size = int(os.environ.get("PADDLE_TRAINERS_NUM", 1))
    warnings = accelerators.warn_if_unused(config.device, launch.build()) if gpu is None else ()
    group = ProcessGroup(int(os.environ.get("PADDLE_TRAINER_ID", 0)), size, gpu, warnings)
    if config.enable_cpu_affinity and gpu is not None:
        _pin_near(gpu, group)
    if size > 1:
        with silence_output():
            fleet.init(is_collective=True, strategy=create_strategy())
    loopback.confine_this_process()
    _report_unused(config, group)
    return group


def _report_unused(config: Config, group: ProcessGroup) -> None:
    if config.fuse_resunit:
        group.info("Unused: --fuse-resunit. Paddle 3 leaves fusion to its compiler.")
    if group.gpu is None and any("affinity" in word for word in config.command):
        group.info("Unused: --enable-cpu-affinity, which places a rank near its GPU.")


def check_memory(config: Config, group: ProcessGroup) -> None:
    """Refuse a training batch that would get the process killed with no message."""
    bytes_per_pixel = {"ResNet50": 1700, "ResNet18": 450}.get(config.model, 0)
    ranks_here = int(os.environ.get("PADDLE_LOCAL_SIZE", 1))
    needed = bytes_per_pixel * config.image_size**2 * config.batch_size * ranks_here
    if group.gpu is None and not config.freeze_backbone and needed > 0.85 * machine.memory_bytes():
        raise UsageError(
            f"--batch-size {config.batch_size} needs over {needed / 2**30:.0f} GB of memory, and "
            f"there are {machine.memory_bytes() / 2**30:.0f}. Lower it, or try --recipe transfer."
        )


def _pin_near(gpu: int, group: ProcessGroup) -> None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
    card = str(gpu) if visible == "all" else visible.split(",")[gpu]
    query = ["nvidia-smi", "--query-gpu=pci.bus_id", "--format=csv,noheader", f"--id={card}"]
    try:
        bus = subprocess.check_output(query, text=True).strip().lower()[-12:]
        mask = int(Path(f"/sys/bus/pci/devices/{bus}/local_cpus").read_text().replace(",", ""), 16)
        if sys.platform == "linux":
            os.sched_setaffinity(0, {c for c in os.sched_getaffinity(0) if mask >> c & 1})
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        group.info(f"Unused: --enable-cpu-affinity. The cores near GPU {card} are unknown: {error}")
