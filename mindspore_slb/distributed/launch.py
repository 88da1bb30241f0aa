"""Starting several processes under `msrun`, MindSpore's launcher.

msrun starts the same script once for each rank, and once more as the *scheduler*, through which the
ranks find each other.
"""

import os
import shlex
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from common import machine, watchdog
from common.distributed import supervisor
from common.distributed.cluster import Cluster, find_route
from mindspore_slb import FOLDER
from mindspore_slb.config import Config
from mindspore_slb.distributed import devices, framework

_NODE_RANK_VARIABLE = "REPRISE_NODE_RANK"


def is_under_msrun() -> bool:
    """Return whether msrun started this process, as a rank or as the scheduler."""
    return bool(os.environ.get("MS_ROLE"))


def is_scheduler() -> bool:
    return os.environ.get("MS_ROLE") == "MS_SCHED"


def run_scheduler(config: Config) -> None:
    """Serve the ranks' rendezvous, in the extra process that msrun starts for it."""
    watchdog.die_with_parent()
    if os.environ.get(_NODE_RANK_VARIABLE, "0") != "0":
        return  # a second launcher on the master's machine starts a scheduler too
    framework.import_mindspore()
    import mindspore

    mindspore.set_device(devices.DEVICE_TARGETS[devices.choose_device(config)])
    mindspore.communication.init()


def launch(config: Config, cluster: Cluster, argv: Sequence[str], script: str) -> None:
    """Run the app's `script` with `argv` on this machine's ranks, and wait for them to end."""
    # This machine's IP address towards --master, or the loopback address if there is no master.
    address, _ = find_route(cluster.master)
    master = cluster.master or f"{address}:{_find_free_port()}"

    def build_command(scratch: Path) -> list[str]:
        """Return msrun's command line. `scratch` is a folder for its logs and its `python`."""
        _write_python_wrapper(scratch / "python")
        search_path = f"{scratch}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        msrun = [sys.executable, "-m", "mindspore.parallel.cluster.run"]
        flags = _list_msrun_flags(cluster, master, log_folder=scratch)
        return ["env", f"PATH={search_path}", *msrun, *flags, "--", str(FOLDER / script), *argv]

    environment = _build_environment(cluster, address)
    supervisor.supervise(build_command, environment, cluster, config.rank_timeout, config.out)


def _build_environment(cluster: Cluster, address: str) -> dict[str, str]:
    """Return the ranks' environment variables. Those that the user has set win over our defaults.

    `address` is this machine's IP address. MindSpore's timeouts are made long, since the process
    that supervises the ranks is what notices one that hangs.
    """
    timeout = str(watchdog.PATIENCE_SECONDS)
    defaults = {
        "OMP_NUM_THREADS": str(max(1, machine.count_cores() // cluster.nproc)),
        "MS_WORKER_IP": address,
        "MS_NODE_TIMEOUT": timeout,
        "MS_RECEIVE_MSG_TIMEOUT": timeout,
        "MS_CPU_COMM_OP_TIMEOUT": timeout,
    }
    return {**defaults, **os.environ, _NODE_RANK_VARIABLE: str(cluster.node_rank)}


def _list_msrun_flags(cluster: Cluster, master: str, log_folder: Path) -> list[str]:
    """Return msrun's flags for this machine's ranks. `master` is the scheduler's HOST:PORT."""
    host, _, port = master.partition(":")
    options = {
        "worker_num": cluster.size,
        "local_worker_num": cluster.nproc,
        "node_rank": cluster.node_rank,
        "master_addr": host,
        "master_port": port,
        "cluster_time_out": watchdog.PATIENCE_SECONDS,
        "join": True,
        # No rank has this number, so msrun starts no `tail`, which would outlive a killed run.
        "tail_worker_log": cluster.size,
        "log_dir": log_folder,
    }
    return [f"--{name}={value}" for name, value in options.items()]


def _write_python_wrapper(path: Path) -> None:
    """Write a script that runs this interpreter, since msrun starts the `python` on the PATH."""
    path.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    path.chmod(0o700)


def _find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])
