"""Starting Paddle: in this process, or in several under `paddle.distributed.launch`."""

import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from common import datasets, machine, processes
from common.errors import UsageError, stop_on_signals
from common.log import quiet
from paddle_resnet import FOLDER
from paddle_resnet.config import Config


def is_launched() -> bool:
    return "PADDLE_TRAINER_ID" in os.environ


def _tune_cpu() -> None:
    ranks_here = int(os.environ.get("PADDLE_LOCAL_SIZE", 1))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, machine.cores() // ranks_here)))
    # Paddle's MKL 2019 uses its slowest kernels on AMD processors unless it is told of AVX2.
    is_amd = machine.cpu_fact("vendor_id") == "AuthenticAMD"
    if is_amd and machine.cpu_has("avx2", "fma"):
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")


def import_paddle(config: Config) -> str:
    """Load Paddle quietly, with the settings that it reads only once; give the device to use."""
    if not find_spec("paddle"):
        raise UsageError(f"Paddle is not installed: pip install -r {FOLDER / 'requirements.txt'}")
    _tune_cpu()
    is_verbose = bool(os.environ.get("REPRISE_VERBOSE"))
    if not is_verbose:
        os.environ.setdefault("GLOG_minloglevel", "2")
    with quiet():
        import paddle
        import paddle.distributed.fleet
    if not is_verbose:
        warnings.filterwarnings("ignore", module=r"paddle|nvidia")
        logging.disable(logging.WARNING)
    paddle.disable_signal_handler()  # it answers SIGTERM with a C++ stack dump
    stop_on_signals()
    return choose_device(config)


def gpu_count() -> int:
    import paddle

    return paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0


def choose_device(config: Config) -> str:
    import paddle

    gpus = gpu_count()
    if config.device == "cuda" and not gpus:
        missing = "no GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES"
        if not paddle.is_compiled_with_cuda():
            missing = "this is Paddle's CPU build. It needs an NVIDIA GPU and requirements-gpu.txt"
        raise UsageError(f"--device cuda: {missing}.")
    device = "cuda" if gpus and config.device != "cpu" else "cpu"
    if config.amp and device == "cpu":
        raise UsageError("--amp needs a GPU: on a CPU Paddle would stay in float32. Leave it out.")
    if device == "cuda" and config.nproc > gpus:
        raise UsageError(f"--nproc {config.nproc} needs as many GPUs, and {gpus} are visible.")
    return device


def require_loader(config: Config, device: str) -> str:
    """The loader to use, installed if need be."""
    if config.loader == "plain" or (config.loader == "auto" and device == "cpu"):
        return "plain"
    if not (find_spec("nvidia") and find_spec("nvidia.dali")):
        machine.require(FOLDER / "requirements-dali.txt", "--loader dali")
    return "dali"


def launch(
    config: Config, cluster: processes.Cluster, argv: Sequence[str], reference: bool
) -> None:
    environment = dict(os.environ)  # before Paddle is tuned for a single process
    device = import_paddle(config)
    require_loader(config, device)
    if config.pretrained:
        datasets.pretrained_file(config.pretrained)  # downloaded once, and with no time limit
    address, interface = processes.route_to(cluster.master)
    environment.setdefault("GLOO_SOCKET_IFNAME", interface)
    environment.pop("POD_IP", None)  # the launcher would prefer it to --host
    if device == "cpu":
        environment["PADDLE_DISTRI_BACKEND"] = "gloo"
        # With this set, even to nothing, the launcher would hand a GPU to each rank.
        environment.pop("CUDA_VISIBLE_DEVICES", None)
    options = {"nproc_per_node": cluster.nproc, "host": address, "log_level": "ERROR"}
    if cluster.master:
        options |= {"nnodes": cluster.nnodes, "rank": cluster.node_rank, "master": cluster.master}

    def command(scratch: Path) -> list[str]:
        # The launcher's logs hold the whole environment, so they stay out of the run's folder.
        flags = [f"--{name}={value}" for name, value in {**options, "log_dir": scratch}.items()]
        script = FOLDER / ("train.py" if reference else "__main__.py")
        return [sys.executable, "-m", "paddle.distributed.launch", *flags, str(script), *argv]

    processes.supervise(command, environment, cluster, config.rank_timeout)
