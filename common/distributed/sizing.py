"""How many processes a training has, and how many replicas they stand for."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from common import settings
from common.distributed.cluster import find_cluster
from common.errors import UsageError, show
from common.settings import Config

_NPROC = "REPRISE_NPROC"  # tells the ranks what their launcher has decided


def resolve_nproc(
    config: Config,
    own: Mapping[str, Any],
    count_cards: Callable[[Config], int],
    *,
    is_rank: bool,
    processes_per_replica: int = 1,
) -> Config:
    """Decide a training's --nproc: as it was, or the most cards that its replicas can share.

    `own` has the settings of a run that resumes. A replica takes `unit` processes, and a recipe
    that states no replicas is written for one.
    """
    if "nproc" in settings.get_given_names(config):
        return config
    if is_rank:
        return settings.resolve(config, fallback={"nproc": os.environ.get(_NPROC, 1)})
    unit = processes_per_replica
    environment = dict(os.environ)
    cards = 0 if config.device == "cpu" else count_cards(config)
    machines = find_cluster(config).nnodes
    replicas = config.replicas or own.get("replicas")
    if config.origins.get("name") == "recipe":
        replicas = replicas or 1
    wanted = [n for n in [own.get("nproc")] if n and (n <= cards or not cards)]
    totals = ((count, count * machines) for count in (*wanted, *range(cards, 0, -1)))
    fitting = (n for n, size in totals if size % unit == 0 and (replicas or 0) * unit % size == 0)
    nproc = next(fitting, 1)
    if nproc in wanted and max(nproc, cards) > 1:
        show(f"Going on with --nproc {nproc}, as this run did before")
    elif nproc < cards:
        show(
            f"Using {nproc} of {cards} cards, since the recipe's batch is for {replicas}. "
            f"--nproc {cards} --replicas {cards * machines // unit} changes the batch to use all"
        )
    elif cards > 1:
        show(f"Using all {cards} cards. --nproc chooses another number")
    if nproc * machines > 1:  # the framework has been tuned for this process, and not for ranks
        os.environ.clear()
        os.environ.update(environment | {_NPROC: str(nproc)})
    return settings.resolve(config, fallback={"nproc": nproc})


def resolve_replicas(
    config: Config, own: Mapping[str, Any], processes: int, *, accumulates: bool = True
) -> Config:
    """Decide --replicas. Unless an app `accumulates` gradients, each process is one of them."""
    config = settings.resolve(config, fallback={"replicas": processes})
    if not accumulates:
        if (before := own.get("replicas", processes)) != processes:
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
