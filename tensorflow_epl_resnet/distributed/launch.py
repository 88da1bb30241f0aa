"""Starting several workers, as `epl-launch` did."""

import os
from collections.abc import Mapping, Sequence

from common.distributed import supervisor
from common.distributed.cluster import Cluster, find_route
from common.images.tuning.pretrained import fetch_pretrained
from tensorflow_epl_resnet import FOLDER
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.distributed import spawn


def is_worker() -> bool:
    """Tell whether a launcher, ours or the user's, has started this process as a worker."""
    return bool(os.environ.get("TF_CONFIG"))


def run_workers(
    config: Config,
    cluster: Cluster,
    argv: Sequence[str],
    script: str | None = None,
    extra_environment: Mapping[str, str] | None = None,
) -> None:
    """Run the app, or one of its scripts, in each of this machine's workers, and wait for them."""
    if config.pretrained:
        # Downloaded before the workers start: only once, and outside their time limit.
        fetch_pretrained(config.pretrained)
    host, _ = find_route(cluster.master)  # this machine's address on the way to the master
    entry_script = FOLDER / (script or "__main__.py")
    command = spawn.build_command(host, cluster, [str(entry_script), *argv])
    environment = {**os.environ, **(extra_environment or {})}
    # The supervisor offers a scratch folder for building the command, which needs none.
    supervisor.supervise(lambda _: command, environment, cluster, config.rank_timeout, config.out)
