"""Starting several processes under torchrun."""

import os
import sys
from collections.abc import Sequence

from common import datasets, machine, processes
from common.errors import UsageError
from pytorch_fixres_npu import FOLDER
from pytorch_fixres_npu.config import Config


def is_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or {"RANK", "WORLD_SIZE"} <= os.environ.keys()


def launch(
    config: Config, cluster: processes.Cluster, argv: Sequence[str], script: str | None
) -> None:
    if config.local_rank or config.global_rank or config.addr:
        raise UsageError("--local-rank, --global-rank and --addr are for ranks started by hand.")
    if config.pretrained:
        datasets.pretrained_file(config.pretrained)  # downloaded once, and with no time limit
    address, interface = processes.route_to(cluster.master)
    host, port = (cluster.master or f"127.0.0.1:{processes.free_port()}").split(":")
    threads = str(max(1, machine.cores() // cluster.nproc))
    environment = {"GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": threads, **os.environ}
    options = {
        "nproc-per-node": cluster.nproc,
        "nnodes": cluster.nnodes,
        "node-rank": cluster.node_rank,
        "master-addr": host,
        "master-port": port,
        "local-addr": address,
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    torchrun += [f"--{name}={value}" for name, value in options.items()]
    # The "--" keeps torchrun from taking our flags for abbreviations of its own.
    entry = ["--", str(FOLDER / (script or "__main__.py")), *argv]
    processes.supervise(
        lambda scratch: [*torchrun, f"--log-dir={scratch}", *entry],
        environment,
        cluster,
        config.rank_timeout,
    )
