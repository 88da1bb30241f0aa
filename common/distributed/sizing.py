"""How many processes a training has, and how many replicas they stand for.

A replica is a copy of the network with a batch of its own, so their number decides the result.
Fewer processes give the same result, by gradient accumulation.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from common import settings
from common.distributed.cluster import find_cluster
from common.errors import UsageError, show
from common.settings import Config

_NPROC_VARIABLE = "REPRISE_NPROC"  # tells the ranks what their launcher has decided


def resolve_nproc(
    config: Config,
    resumed: Mapping[str, Any],
    count_gpus: Callable[[Config], int],
    *,
    is_rank: bool,
    processes_per_replica: int = 1,
) -> Config:
    """Return the config with a training's --nproc decided, unless the user has given it.

    A run that resumes keeps its number if it can. Otherwise it is the most GPUs among which the
    replicas divide evenly.

    `resumed` has the saved settings of a run that resumes, and is empty for a new one. `is_rank`
    says that a launcher has started this process, which then takes the launcher's decision.
    `processes_per_replica` is above 1 if one copy of the network is split over several processes.
    """
    if "nproc" in settings.get_given_names(config):
        return config
    # A `fallback` is a default that yields to a value from any other source.
    if is_rank:
        return settings.resolve(config, fallback={"nproc": os.environ.get(_NPROC_VARIABLE, 1)})
    original_environment = dict(os.environ)
    gpus = 0 if config.device == "cpu" else count_gpus(config)
    machines = find_cluster(config).nnodes
    replicas = config.replicas or resumed.get("replicas")
    # A recipe always gives the run's name.
    has_recipe = config.origins.get("name") == "recipe"  # `origins` has each value's source
    if not replicas and has_recipe:
        replicas = 1  # a recipe that states no replicas is written for one

    def shares_evenly(nproc: int) -> bool:
        """Return whether the processes make whole networks, each for equally many replicas."""
        network_copies, left_over = divmod(nproc * machines, processes_per_replica)
        if left_over:
            return False
        return not replicas or replicas % network_copies == 0

    # Try the resumed run's number first if it fits, and then from all GPUs down to one.
    candidates = list(range(gpus, 0, -1))
    earlier_nproc = resumed.get("nproc")
    if earlier_nproc and (earlier_nproc <= gpus or not gpus):
        candidates.insert(0, earlier_nproc)
    nproc = next(filter(shares_evenly, candidates), 1)

    if nproc == earlier_nproc and max(nproc, gpus) > 1:
        show(f"Going on with --nproc {nproc}, as this run did before")
    elif nproc < gpus:
        most_replicas = gpus * machines // processes_per_replica
        show(
            f"Using {nproc} of {gpus} GPUs, since the recipe's batch is for {replicas}. "
            f"--nproc {gpus} --replicas {most_replicas} changes the batch to use all"
        )
    elif gpus > 1:
        show(f"Using all {gpus} GPUs. --nproc chooses another number")
    if nproc * machines > 1:
        # Counting GPUs has set the framework's variables for this process, and not for ranks.
        os.environ.clear()
        os.environ.update(original_environment | {_NPROC_VARIABLE: str(nproc)})
    return settings.resolve(config, fallback={"nproc": nproc})


def resolve_replicas(
    config: Config, resumed: Mapping[str, Any], processes: int, *, accumulates: bool = True
) -> Config:
    """Return the config with --replicas decided. By default it is the number of `processes`.

    If the app `accumulates` gradients, it may be any multiple of that number. If not, each process
    is one replica, and a run must resume with as many as its saved settings `resumed` have.
    """
    config = settings.resolve(config, fallback={"replicas": processes})
    if not accumulates:
        before = resumed.get("replicas", processes)
        if before != processes:
            raise UsageError(
                f"{config.out} holds a run of {before} processes. Resume it with as many "
                f"(--nproc), or choose another --out (with --checkpoint {config.out} to start from "
                "its weights)."
            )
        return dataclasses.replace(config, replicas=processes)
    replicas = config.replicas or processes
    if replicas % processes:
        raise UsageError(
            f"this training is for {replicas} replicas, which {processes} processes cannot share. "
            f"Use a --nproc that divides {replicas}, or start a run with --replicas {processes}."
        )
    return dataclasses.replace(config, replicas=replicas)
