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
    return "TORCHELASTIC_RUN_ID" in os.environ or {"RANK", "WORLD_SIZE"} <= os.environ.keys()


def count_cards(config: Config) -> int:
    from pytorch_fixres_npu.distributed import device  # it imports torch

    return device.count(config.device)


def launch(config: Config, cluster: Cluster, argv: Sequence[str], script: str | None) -> None:
    if config.local_rank or config.global_rank or config.addr:
        raise UsageError("--local-rank, --global-rank and --addr are for ranks started by hand.")
    address, interface = find_route(cluster.master)
    threads = str(max(1, machine.count_cores() // cluster.nproc))
    environment = {"GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": threads, **os.environ}
    options = {"nproc-per-node": cluster.nproc, "nnodes": cluster.nnodes, "local-addr": address}

    def command(scratch: Path) -> list[str]:
        if cluster.master:
            host, port = cluster.master.split(":")
            place = {"node-rank": cluster.node_rank, "master-addr": host, "master-port": port}
            variables = []
        else:  # in files, since torch's TCP store listens on every interface
            place = {"rdzv-backend": "c10d", "rdzv-conf": "store_type=file"}
            place["rdzv-endpoint"] = scratch / "rendezvous"
            variables = ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", f"{STORE}={scratch / 'store'}"]
        flags = [f"--{n}={value}" for n, value in {**options, **place, "log-dir": scratch}.items()]
        # The "--" keeps torchrun from taking our flags for abbreviations of its own.
        entry = ["--", str(FOLDER / (script or "__main__.py")), *argv]
        return ["env", *variables, sys.executable, "-m", "torch.distributed.run", *flags, *entry]

    supervisor.supervise(command, environment, cluster, config.rank_timeout, config.out)
