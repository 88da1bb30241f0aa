"""Starting Paddle: in this process, or in several under `paddle.distributed.launch`."""

import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from common import machine
from common.distributed import accelerators, supervisor
from common.distributed.cluster import Cluster, find_route
from common.errors import UsageError
from common.images.tuning.augmentation import Augmentation
from common.images.tuning.pretrained import fetch_pretrained
from common.logging import silence_output
from common.signals import stop_on_signals
from paddle_resnet import FOLDER
from paddle_resnet.config import Config
from paddle_resnet.distributed import extras


def is_launched() -> bool:
    return "PADDLE_TRAINER_ID" in os.environ


def _tune_cpu() -> None:
    ranks_here = int(os.environ.get("PADDLE_LOCAL_SIZE", 1))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, machine.count_cores() // ranks_here)))
    # Paddle's MKL 2019 uses its slowest kernels on AMD processors unless it is told what they have.
    is_amd = machine.read_cpu_info("vendor_id") == "AuthenticAMD"
    if is_amd and machine.cpu_has("avx2", "fma"):
        has_avx512 = machine.cpu_has("avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl")
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "7" if has_avx512 else "5")


def import_paddle(config: Config) -> str:
    """Load Paddle quietly, with the settings that it reads only once; return the device to use."""
    if not find_spec("paddle"):
        raise UsageError(f"Paddle is not installed: pip install -r {FOLDER / 'requirements.txt'}")
    # CINN would take its headers from there, and a cluster's module may name another CUDA.
    os.environ.pop("CUDA_PATH", None)
    _tune_cpu()
    is_verbose = bool(os.environ.get("REPRISE_VERBOSE"))
    if not is_verbose:
        os.environ.setdefault("GLOG_minloglevel", "2")
    with silence_output():
        import paddle
        import paddle.distributed.fleet
    if not is_verbose:
        warnings.filterwarnings("ignore", module=r"paddle|nvidia")
        logging.disable(logging.WARNING)
    paddle.disable_signal_handler()  # it answers SIGTERM with a C++ stack dump
    stop_on_signals()
    return choose_device(config)


def build() -> accelerators.Build:
    import paddle

    if paddle.is_compiled_with_cuda():
        cause = "its CUDA runtime counts no device. Check CUDA_VISIBLE_DEVICES and LD_LIBRARY_PATH"
        return accelerators.Build("Paddle", int(str(paddle.version.cuda()).split(".")[0]), cause)
    cause = (
        "this is its CPU build. Install requirements-gpu.txt (driver 580 or later) or "
        "requirements-cu126.txt (up to Hopper), as run.sh does"
    )
    return accelerators.Build("Paddle", None, cause)


def gpu_count() -> int:
    """The GPUs that this build has kernels for."""
    import paddle

    count = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    is_fit = count and accelerators.has_kernels_for(
        build().cuda, paddle.device.cuda.get_device_capability(0)
    )
    return count if is_fit else 0


def count_cards(config: Config) -> int:
    return gpu_count() if import_paddle(config) == "cuda" else 0


def choose_device(config: Config) -> str:
    gpus = 0 if config.device == "cpu" else gpu_count()
    if config.device == "cuda" and not gpus:
        raise UsageError(f"--device cuda: {accelerators.explain_missing_gpu(build())}")
    device = "cuda" if gpus else "cpu"
    if config.amp and device == "cpu":
        refusal = "--amp needs a GPU: on a CPU Paddle would stay in float32. Leave it out."
        raise UsageError(
            "\n".join([refusal, *accelerators.describe_unused(config.device, build())])
        )
    if device == "cuda" and config.nproc > gpus:
        raise UsageError(f"--nproc {config.nproc} needs as many GPUs, and {gpus} are visible.")
    return device


def require_loader(config: Config, device: str) -> str:
    """The loader to use, installed if need be."""
    needs_pillow = config.train_size or Augmentation(config, config.image_size).is_on
    if needs_pillow and config.loader == "dali":
        raise UsageError(
            "--train-size, mixup, CutMix, TrivialAugment and random erasing need --loader plain."
        )
    if config.loader == "plain" or (config.loader == "auto" and (device == "cpu" or needs_pillow)):
        return "plain"
    if not (find_spec("nvidia") and find_spec("nvidia.dali")):
        extras.require(FOLDER / "requirements-dali.txt", "--loader dali")
    return "dali"


def launch(config: Config, cluster: Cluster, argv: Sequence[str], reference: bool) -> None:
    environment = dict(os.environ)  # before Paddle is tuned for a single process
    device = import_paddle(config)
    require_loader(config, device)
    if config.pretrained:
        fetch_pretrained(config.pretrained)  # downloaded once, and with no time limit
    address, interface = find_route(cluster.master)
    environment.setdefault("GLOO_SOCKET_IFNAME", interface)
    environment.pop("CUDA_PATH", None)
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

    supervisor.supervise(command, environment, cluster, config.rank_timeout, config.out)
