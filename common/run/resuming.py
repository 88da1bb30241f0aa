"""What a run takes from its own checkpoint when it resumes, and what must not have changed."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from common import checkpoints, settings
from common.distributed.cluster import find_cluster
from common.errors import UsageError, show
from common.protocols import RunConfig
from common.run import run_folder
from common.settings import Config

_NPROC = "REPRISE_NPROC"  # tells the ranks what their launcher has decided


def own_settings(config: RunConfig, app: str) -> dict[str, Any]:
    """Return the settings of the run in --out, or {} if that has no checkpoint of this app."""
    assert config.out
    manifest = checkpoints.newest_manifest(config.out)
    if manifest.get("app") != app or "settings" not in manifest:
        return {}
    return {**(run_folder.stored_settings(config.out, app) or {}), **manifest["settings"]}


def resumed(config: Config, own: Mapping[str, Any], of_start: Iterable[str]) -> Config:
    """Take the `kept` settings from the run's `own`.

    After a warm start, the names `of_start` are taken too, since those weights are not read again.
    """
    names = [name for name, rule in settings.rules(config).items() if rule.kept]
    if settings.starts(config):
        names += of_start
    return settings.resolve(config, checkpoint=settings.pick(own, names))


def with_processes(
    config: Config, app: str, is_rank: bool, count_cards: Callable[[Config], int], unit: int = 1
) -> Config:
    """Decide a training's --nproc: as it was, or the most cards that its replicas can share.

    A replica takes `unit` processes. A recipe that states no replicas is written for one.
    """
    if "nproc" in settings.given(config):
        return config
    if is_rank:
        return settings.resolve(config, fallback={"nproc": os.environ.get(_NPROC, 1)})
    own, environment = own_settings(config, app), dict(os.environ)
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


def with_replicas(
    config: Config, own: Mapping[str, Any], processes: int, accumulates: bool = True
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


def check_same_training(
    config: RunConfig,
    manifest: Mapping[str, Any],
    data: Mapping[str, Any],
    describe: Callable[[str], str] = lambda _split: "",
) -> None:
    """Refuse to resume a checkpoint with settings or data that would train something else.

    `describe` says how the files of a split have changed.
    """
    # A setting that is newer than the checkpoint had its default then.
    before = settings.to_dict(type(config)(), only_training=True) | manifest["settings"]
    changes = [
        f"{settings.flag(name)} {before[name]} (now {value})"
        for name, value in settings.to_dict(config, only_training=True).items()
        if before[name] != value
    ]
    changes += _data_changes(manifest, data, describe, config.epochs)
    if changes:
        raise UsageError(
            f"{config.out} holds a run with {'; '.join(changes)}. Restore that to resume it, or "
            f"choose another --out (with --checkpoint {config.out} to start from its weights)."
        )


def _data_changes(
    manifest: Mapping[str, Any], now: Mapping[str, Any], describe: Callable[[str], str], epochs: int
) -> list[str]:
    before, changes = manifest["data"], []
    changed = {key for key in before if before[key] != now.get(key)}
    if "reading" in changed:
        changes.append(f"{before['reading']} (now {now['reading']})")
    if changed - {"reading", "val_contents"}:
        detail = describe("train") or f"{before['train']} files, now {now['train']}"
        changes.append(f"other training files or classes ({detail})")
    # With no epoch left, the new validation files are scored and nothing is mixed.
    if "val_contents" in changed and manifest["epoch"] + 1 < epochs:
        changes.append(f"other validation files ({describe('val') or 'their contents differ'})")
    return changes
