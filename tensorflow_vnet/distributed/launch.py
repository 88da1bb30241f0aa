"""Choosing the engine, and starting several processes under its launcher.

The *engine* is the library that sums gradients over the ranks: Horovod, or "strategy", which is
TensorFlow's MultiWorkerMirroredStrategy.
"""

import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

from common.distributed import supervisor
from common.distributed.cluster import Cluster, find_route
from common.errors import UsageError
from tensorflow_vnet import FOLDER
from tensorflow_vnet.config import Config
from tensorflow_vnet.distributed import device, spawn

_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID")


def is_under_mpirun() -> bool:
    return any(name in os.environ for name in _MPI_RANKS)


def _is_under_horovod() -> bool:
    return "HOROVOD_RANK" in os.environ or is_under_mpirun()


def is_launched() -> bool:
    """Whether this process is a rank that a launcher has started."""
    return _is_under_horovod() or bool(os.environ.get("TF_CONFIG"))


def read_rank() -> int:
    return int(os.environ.get("HOROVOD_RANK") or os.environ.get("RANK") or 0)


def count_gpus(_config: Config) -> int:
    return len(device.load().config.list_physical_devices("GPU"))


def resolve_engine(config: Config, words: Sequence[str]) -> Config:
    """Return the config with --engine settled as "strategy" or "horovod".

    If Horovod is wanted and run.sh chose an environment without it, this process is replaced by a
    new run.sh with the same arguments, `words`, which then chooses Horovod's environment.
    """
    if config.engine == "strategy" and _is_under_horovod():
        raise UsageError("--engine strategy cannot run under horovodrun or mpirun. Use --nproc.")
    if config.engine != "horovod" and not _is_under_horovod():
        return replace(config, engine="strategy")
    if (config.nnodes or 1) > 1:
        raise UsageError("Horovod reaches other machines through horovodrun -H, not --nnodes.")
    if find_spec("horovod"):
        return replace(config, engine="horovod")
    environment = os.environ.get("REPRISE_VENV")  # run.sh sets it, if it chose the environment
    if environment is not None and not environment.endswith("-horovod"):
        os.execvp("bash", ["bash", str(FOLDER / "run.sh"), *words, "--engine", "horovod"])
    raise UsageError(
        "Horovod is not in this environment. Start with run.sh and no PYTHON, or install "
        f"{FOLDER / 'requirements-horovod.txt'} as its first lines say."
    )


def find_gloo_problems() -> list[str]:
    """Return a message if this machine's name has no address. Horovod's Gloo would crash."""
    name = socket.gethostname()
    try:
        socket.getaddrinfo(name, None)
    except (OSError, UnicodeError):
        return [
            f"Horovod needs an address for this machine's name, {name}, and there is none. "
            "Add the name to /etc/hosts, or pass --engine strategy."
        ]
    return []


def launch(config: Config, cluster: Cluster, words: Sequence[str]) -> None:
    """Start the ranks under the engine's launcher.

    `words` are a rank's script and its arguments.
    """
    # This machine's address and network interface towards the first machine, or else loopback.
    address, interface = find_route(cluster.master)
    if config.engine == "horovod":
        if cluster.nnodes > 1:
            raise UsageError("start Horovod on several machines with horovodrun, or --nnodes 1.")
        launcher = ["-m", "horovod.runner.launch", "--gloo", "--network-interface", interface]
        launcher += ["-np", str(cluster.nproc), "-H", f"{address}:{cluster.nproc}"]
        launcher += ["--start-timeout", str(round(config.rank_timeout))]
        command = [sys.executable, *launcher, sys.executable, *words]
    else:
        command = spawn.build_command(address, cluster, words)
    # Ranks arrive seconds apart, and Gloo would wait only 30.
    environment = {"HOROVOD_GLOO_TIMEOUT_SECONDS": str(round(config.rank_timeout)), **os.environ}
    # The supervisor ends the ranks if one fails or none makes progress. It offers the command a
    # scratch folder, which neither launcher needs.
    supervisor.supervise(lambda _: command, environment, cluster, config.rank_timeout, config.out)
