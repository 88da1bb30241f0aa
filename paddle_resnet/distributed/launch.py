"""Starting several ranks under `paddle.distributed.launch`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from common.distributed import supervisor
from common.distributed.cluster import Cluster, find_route
from common.images.tuning.pretrained import fetch_pretrained
from paddle_resnet import FOLDER
from paddle_resnet.config import Config
from paddle_resnet.distributed import devices


def is_launched() -> bool:
    """Return whether Paddle's launcher started this process as a rank."""
    return "PADDLE_TRAINER_ID" in os.environ


def launch(config: Config, cluster: Cluster, argv: Sequence[str], *, reference: bool) -> None:
    """Run the command line `argv` again on each of this machine's ranks, and wait for them.

    With `reference` the ranks start train.py, the script with the reference's default paths.
    """
    environment = dict(os.environ)  # copied before import_paddle tunes it for a single process
    device = devices.import_paddle(config)
    # Install and download here: once for all ranks, and without their time limit.
    devices.require_loader(config, device)
    if config.pretrained:
        fetch_pretrained(config.pretrained)

    # The address and the network interface by which this machine reaches the master.
    address, interface = find_route(cluster.master)
    environment.setdefault("GLOO_SOCKET_IFNAME", interface)
    environment.pop("CUDA_PATH", None)  # Paddle's compiler might take another CUDA's headers
    environment.pop("POD_IP", None)  # the launcher would prefer it to --host
    if device == "cpu":
        environment["PADDLE_DISTRI_BACKEND"] = "gloo"
        # With this set, even to nothing, the launcher would hand a GPU to each rank.
        environment.pop("CUDA_VISIBLE_DEVICES", None)

    options = {"nproc_per_node": cluster.nproc, "host": address, "log_level": "ERROR"}
    if cluster.master:
        options |= {"nnodes": cluster.nnodes, "rank": cluster.node_rank, "master": cluster.master}
    script = FOLDER / ("train.py" if reference else "__main__.py")

    def build_command(scratch: Path) -> list[str]:
        flags = [f"--{name}={value}" for name, value in options.items()]
        # The launcher's logs hold the whole environment, so they stay out of the run's folder.
        flags.append(f"--log_dir={scratch}")
        return [sys.executable, "-m", "paddle.distributed.launch", *flags, str(script), *argv]

    supervisor.supervise(build_command, environment, cluster, config.rank_timeout, config.out)
