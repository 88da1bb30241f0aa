"""Starting several processes under torchrun."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from common import machine
from common.distributed import supervisor
from common.distributed.cluster import Cluster, find_route
from common.errors import UsageError
from pytorch_fixres_npu import FOLDER
from pytorch_fixres_npu.config import Config

STORE = "REPRISE_STORE"  # the file in which the ranks of one machine rendezvous


def is_launched() -> bool:
    """Whether torchrun, or a launcher that sets the same variables, started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ or {"RANK", "WORLD_SIZE"} <= os.environ.keys()


def count_accelerators(config: Config) -> int:
    from pytorch_fixres_npu.distributed import device  # it imports torch

    return device.count_accelerators(config.device)


def launch(config: Config, cluster: Cluster, argv: Sequence[str], script: str | None) -> None:
    """Run the same command line as this machine's ranks, and supervise them until they end."""
    if config.local_rank or config.global_rank or config.addr:
        raise UsageError("--local-rank, --global-rank and --addr are for ranks started by hand.")
    address, interface = find_route(cluster.master)
    threads = str(max(1, machine.count_cores() // cluster.nproc))
    environment = {"GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": threads, **os.environ}

    def build_command(scratch: Path) -> list[str]:
        """Return torchrun's command line. `scratch` is a temporary folder for its files."""
        flags = [
            f"--nproc-per-node={cluster.nproc}",
            f"--nnodes={cluster.nnodes}",
            f"--local-addr={address}",
        ]
        variables = []
        if cluster.master:
            host, port = cluster.master.split(":")
            flags.append(f"--node-rank={cluster.node_rank}")
            flags.append(f"--master-addr={host}")
            flags.append(f"--master-port={port}")
        else:  # the ranks meet in files, since torch's TCP store listens on every interface
            flags.append("--rdzv-backend=c10d")
            flags.append("--rdzv-conf=store_type=file")
            flags.append(f"--rdzv-endpoint={scratch / 'rendezvous'}")
            variables = ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", f"{STORE}={scratch / 'store'}"]
        flags.append(f"--log-dir={scratch}")
        # The "--" keeps torchrun from taking our flags for abbreviations of its own.
        program = ["--", str(FOLDER / (script or "__main__.py")), *argv]
        return ["env", *variables, sys.executable, "-m", "torch.distributed.run", *flags, *program]

    supervisor.supervise(build_command, environment, cluster, config.rank_timeout, config.out)
