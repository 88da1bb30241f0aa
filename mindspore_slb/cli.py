"""The entry points: read the command line, then run the command here or under msrun."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from common import watchdog
from common.cli import clear_cache, compare, fetch, seeds
from common.cli.self_test import asks_for_self_test
from common.deploy import int8_commands
from common.distributed import sizing
from common.distributed.cluster import find_cluster
from common.errors import RunError
from common.images import early_start
from common.images.index import program
from common.images.tuning.pretrained import fetch_pretrained
from common.run import resuming
from common.signals import Stopped
from mindspore_slb import APP, FOLDER, arguments
from mindspore_slb.commands import doctor, self_test
from mindspore_slb.config import Config
from mindspore_slb.dataloading import splits
from mindspore_slb.distributed import launch

_FRAMEWORK_GROUPS = ("network", "processes")  # flags that an INT8 export has no use for


def main(argv: Sequence[str] | None = None, script: str | None = None) -> int:
    """`script` names the reference's entry script that was called, if one was."""
    words = sys.argv[1:] if argv is None else argv
    if launch.role() == "MS_SCHED":
        launch.schedule_ranks(arguments.read(words, script)[1])
        return 0
    status = watchdog.run_as_rank(lambda: _start(words, script), int(os.getenv("MS_NODE_ID", 0)))
    if status and launch.role():
        watchdog.exit_at_once(status)
    return status


def _start(argv: Sequence[str], script: str | None) -> None:
    if asks_for_self_test(argv):
        return self_test.run(argv)
    if program.is_asked_for(argv):
        return program.run(argv, Config.seed)
    if clear_cache.is_asked_for(argv):
        return clear_cache.run(argv)
    if compare.is_asked_for(argv):
        return compare.run(argv)
    if fetch.is_asked_for(argv):
        config = arguments.read(argv[1:])[1]
        early_start.read_ahead(splits.for_early_start("train", config))
        return fetch.run(config, splits.locate, fetch_pretrained, config.pretrained)
    command, config, files = arguments.read(argv, script)
    if command == "doctor":
        return doctor.run(config)
    if command == "train" and config.seeds:
        return seeds.run(FOLDER, config, argv, script)
    if int8_commands.is_for_int8_file(command, config):
        return int8_commands.run(
            APP, command, config, files, _FRAMEWORK_GROUPS, splits.for_evaluation
        )
    with early_start.prepared_images(
        command, splits.for_early_start(command, config), splits.locate
    ):
        _launch_or_run(command, config, files, argv, script)


def _launch_or_run(
    command: str, config: Config, files: list[Path], argv: Sequence[str], script: str | None
) -> None:
    if command == "train":
        is_rank = bool(launch.role())
        config = sizing.resolve_nproc(
            config, resuming.read_saved_settings(config, APP), launch.count_cards, is_rank=is_rank
        )
    if command not in ("export", "predict") and not launch.role():
        cluster = find_cluster(config)
        if cluster.size > 1:
            return launch.launch(config, cluster, argv, script or "__main__.py")
    launch.import_mindspore()
    if not launch.role():
        return _run(command, config, files)
    launch.silence_native_errors()
    try:
        _run(command, config, files)
    except (RuntimeError, Stopped) as error:
        # When a rank is lost, MindSpore signals the others or raises a plain RuntimeError.
        cause = " ".join(str(error).split())[:300]
        is_lost = isinstance(error, Stopped) and not watchdog.is_requested(error)
        if is_lost or any(word in cause for word in ("AllReduce", "cluster")):
            raise RunError(f"lost contact with another rank; see its machine ({cause})") from error
        raise


def _run(command: str, config: Config, files: list[Path]) -> None:
    # These import MindSpore, which reads its environment once and so must not load any earlier.
    from mindspore_slb.commands import benchmark, evaluate, export, predict, train
    from mindspore_slb.distributed import process_group

    is_export = command == "export" and config.device == "auto"
    group = process_group.init(replace(config, device="cpu") if is_export else config)
    if command == "predict":
        return predict.predict(config, group, files)
    commands = {
        "train": train.train,
        "eval": evaluate.evaluate,
        "export": export.export,
        "benchmark": benchmark.run,
    }
    commands[command](config, group)
