"""The entry points: read the command line, then run the command here or in several workers."""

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
from common.images import early_start, sets
from common.images.index import program
from common.images.tuning.pretrained import fetch_pretrained
from common.run import resuming
from tensorflow_epl_resnet import APP, FOLDER, arguments
from tensorflow_epl_resnet.commands import comparison, doctor, self_test
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.distributed import launch

_FRAMEWORK_GROUPS = ("network", "processes", "split")  # flags that an INT8 export has no use for


def main(argv: Sequence[str] | None = None, script: str | None = None) -> int:
    """`script` names the reference's entry script that was called, if one was."""
    words = sys.argv[1:] if argv is None else argv
    status = watchdog.run_as_rank(lambda: _start(words, script), int(os.getenv("RANK") or 0))
    if status and launch.is_launched():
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
        early_start.read_ahead(config)
        return fetch.run(config, sets.locate, fetch_pretrained, config.pretrained)
    command, config, files = arguments.read(argv, script)
    if command == "doctor":
        return doctor.run(config)
    if command == "train" and config.seeds:
        return seeds.run(FOLDER, config, argv, script)
    if int8_commands.is_for_int8_file(command, config):
        return int8_commands.run(APP, command, config, files, _FRAMEWORK_GROUPS)
    with early_start.prepared_images(command, config):
        _launch_or_run(command, config, files, argv, script)


def _launch_or_run(
    command: str, config: Config, files: list[Path], argv: Sequence[str], script: str | None
) -> None:
    if command == "train":
        is_rank = launch.is_launched()
        config = sizing.resolve_nproc(
            config,
            resuming.read_saved_settings(config, APP),
            launch.count_cards,
            is_rank=is_rank,
            processes_per_replica=config.stages,
        )
    if command in ("export", "predict"):
        os.environ.pop("TF_CONFIG", None)  # they are one process's work
    elif config.compare and not comparison.is_row():
        return comparison.compare(config, argv)
    elif not launch.is_launched() and (cluster := find_cluster(config)).size > 1:
        return launch.launch(config, cluster, argv, script)
    comparison.take_own_cores()
    launch.import_tensorflow()
    _run(command, config, files)


def _run(command: str, config: Config, files: list[Path]) -> None:
    # These import TensorFlow, which takes seconds that --help and a wrong flag should not wait for.
    from tensorflow_epl_resnet.commands import benchmark, evaluate, export, mock, predict, train
    from tensorflow_epl_resnet.distributed import process_group

    commands = {
        "train": train.train,
        "eval": evaluate.evaluate,
        "export": export.export,
        "mock": mock.train,
        "benchmark": benchmark.measure_row if config.compare else benchmark.run,
    }
    with process_group.init(
        replace(config, device="cpu") if command == "export" else config
    ) as group:
        if command == "predict":
            return predict.predict(config, group, files)
        commands[command](config, group)
