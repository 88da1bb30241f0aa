"""Starting MindSpore: in this process, or in several under `msrun`."""

import logging
import os
import shlex
import shutil
import socket
import subprocess
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from common import machine, watchdog
from common.distributed import accelerators, supervisor
from common.distributed.cluster import Cluster, find_route
from common.errors import UsageError
from common.logging import silence_output
from mindspore_slb import FOLDER
from mindspore_slb.config import Config

TARGETS = {"npu": "Ascend", "cuda": "GPU", "cpu": "CPU"}  # in the order that auto prefers
_NODE_RANK = "REPRISE_NODE_RANK"


def role() -> str | None:
    """MS_WORKER or MS_SCHED in a process that msrun started."""
    return os.environ.get("MS_ROLE")


def _find_cuda_11() -> Path | None:
    """MindSpore loads its GPU back end only if $CUDA_HOME/bin/nvcc says that it is CUDA 11."""
    named = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    on_path = [Path(nvcc).resolve().parents[1]] if (nvcc := shutil.which("nvcc")) else []
    for home in (*named, *on_path, *sorted(Path("/usr/local").glob("cuda-11*"), reverse=True)):
        with suppress(OSError, subprocess.CalledProcessError):
            if b"release 11." in subprocess.check_output([home / "bin/nvcc", "--version"]):
                return home
    return None


def import_mindspore() -> None:
    """Load MindSpore quietly, with the settings that it reads only once."""
    if not find_spec("mindspore"):
        raise UsageError(f"MindSpore is missing: pip install -r {FOLDER / 'requirements.txt'}")
    if "mindspore" not in sys.modules and (home := _find_cuda_11()):
        os.environ["CUDA_HOME"] = str(home)
    if not os.environ.get("REPRISE_VERBOSE"):
        os.environ.setdefault("GLOG_v", "4")  # its errors also arrive as exceptions
        logging.disable(logging.ERROR)
    with silence_output():
        import mindspore  # noqa: F401
    if not os.environ.get("REPRISE_VERBOSE"):
        warnings.simplefilter("ignore")


def as_child() -> None:
    """Load MindSpore in a child process, which is none of msrun's ranks even if its parent is."""
    watchdog.die_with_parent()
    for name in ("MS_ROLE", "MS_WORKER_NUM", "MS_SCHED_HOST", "RANK_ID", "RANK_SIZE"):
        os.environ.pop(name, None)
    import_mindspore()


def build() -> accelerators.Build:
    from mindspore._c_expression import MSContext

    said = MSContext.get_instance().load_plugin_error().splitlines()  # a line for each library
    failures = {
        kind: next((f" ({line.strip()})" for line in said if f"libmindspore_{kind}.so" in line), "")
        for kind in ("gpu", "ascend")
    }
    gpu_cause = "it needs CUDA 11.6 to 11.8 with nvcc, and cuDNN 8. Install them, and set CUDA_HOME"
    if home := _find_cuda_11():
        gpu_cause = (
            f"its GPU back end does not load{failures['gpu']}. "
            f"Put {home / 'lib64'} and cuDNN 8 on LD_LIBRARY_PATH"
        )
    npu_cause = (
        f"its Ascend back end does not load{failures['ascend']}. "
        "Install CANN 9.1 and source its set_env.sh, as run.sh does"
    )
    return accelerators.Build("MindSpore", 11, gpu_cause, npu_cause)


def available_devices() -> list[str]:
    from mindspore import device_context

    found = {"npu": device_context.ascend, "cuda": device_context.gpu, "cpu": device_context.cpu}
    with silence_output():
        return [name for name in TARGETS if found[name].is_available()]


def choose_device(config: Config) -> str:
    available = available_devices()
    if config.device not in ("auto", *available):
        why = (
            accelerators.explain_missing_gpu
            if config.device == "cuda"
            else accelerators.explain_missing_npu
        )
        named = f"--device {config.device} (device_target {TARGETS[config.device]})"
        raise UsageError(f"{named}: {why(build())}")
    return available[0] if config.device == "auto" else config.device


def count_cards(config: Config) -> int:
    import_mindspore()
    from mindspore import device_context

    kinds = {"npu": device_context.ascend, "cuda": device_context.gpu}
    return int(kinds[device].device_count()) if (device := choose_device(config)) in kinds else 0


def schedule_ranks(config: Config) -> None:
    """Act as the scheduler, an extra process that msrun starts for the ranks' rendezvous."""
    watchdog.die_with_parent()
    if os.environ.get(_NODE_RANK, "0") != "0":  # a second launcher on the master's machine
        return
    import_mindspore()
    import mindspore

    mindspore.set_device(TARGETS[choose_device(config)])
    mindspore.communication.init()


def silence_native_errors() -> None:
    """Ranks log their connections whatever GLOG_v says. Python's own stderr stays."""
    if not os.environ.get("REPRISE_VERBOSE"):
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
        os.dup2(watchdog.open_log(), 2)


def launch(config: Config, cluster: Cluster, argv: Sequence[str], script: str) -> None:
    address, _ = find_route(cluster.master)
    host, _, port = (cluster.master or f"{address}:{_free_port()}").partition(":")
    patience = watchdog.PATIENCE_SECONDS
    environment = {
        "OMP_NUM_THREADS": str(max(1, machine.count_cores() // cluster.nproc)),
        "MS_WORKER_IP": address,
        "MS_NODE_TIMEOUT": str(patience),
        "MS_RECEIVE_MSG_TIMEOUT": str(patience),
        "MS_CPU_COMM_OP_TIMEOUT": str(patience),
        **os.environ,
        _NODE_RANK: str(cluster.node_rank),
    }
    options = {
        "worker_num": cluster.size,
        "local_worker_num": cluster.nproc,
        "node_rank": cluster.node_rank,
        "master_addr": host,
        "master_port": port,
        "cluster_time_out": patience,
        "join": True,
        "tail_worker_log": cluster.size,  # no such rank: a tail would outlive a killed run
    }

    def command(scratch: Path) -> list[str]:
        # msrun starts whatever `python` is on the path.
        (scratch / "python").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
        (scratch / "python").chmod(0o700)
        path = f"PATH={scratch}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        flags = [f"--{name}={value}" for name, value in {**options, "log_dir": scratch}.items()]
        msrun = [sys.executable, "-m", "mindspore.parallel.cluster.run"]
        return ["env", path, *msrun, *flags, "--", str(FOLDER / script), *argv]

    supervisor.supervise(command, environment, cluster, config.rank_timeout, config.out)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
