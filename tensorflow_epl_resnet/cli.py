"""The entry points: read the command line, then run the command here or in several workers."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from common import watchdog
from common.cli import clear_cache, compare, fetch, seeds
from common.cli.self_test import asks_for_self_test
from common.deploy import float_export, int8_commands
from common.distributed.cluster import find_cluster
from common.images import early_start, sets
from common.images.index import program
from common.images.tuning.pretrained import fetch_pretrained
from tensorflow_epl_resnet import APP, FOLDER, arguments, resolve
from tensorflow_epl_resnet.commands import comparison, doctor, self_test
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.distributed import devices, launch

_FRAMEWORK_GROUPS = ("network", "processes", "split")  # flags that an INT8 export has no use for


def main(argv: Sequence[str] | None = None, script: str | None = None) -> int:
    """Run a command line and return its exit status.

    `script` names the reference's entry script that was called, if one was.
    """
    words = sys.argv[1:] if argv is None else argv
    rank = int(os.getenv("RANK") or 0)
    status = watchdog.run_as_rank(lambda: _dispatch(words, script), rank)
    if status and launch.is_worker():
        # A failed worker skips Python's clean-up, which could wait for the other workers.
        watchdog.exit_at_once(status)
    return status


def _dispatch(argv: Sequence[str], script: str | None) -> None:
    """Run a command that has flags of its own, or else one that takes the app's settings."""
    if asks_for_self_test(argv):
        self_test.run(argv)
    elif program.is_asked_for(argv):  # the prepare command
        program.run(argv, Config.seed)
    elif clear_cache.is_asked_for(argv):
        clear_cache.run(argv)
    elif compare.is_asked_for(argv):
        compare.run(argv)
    elif fetch.is_asked_for(argv):
        # Without the word "fetch", the flags are read as those of a training.
        _, config, _ = arguments.read(argv[1:])
        early_start.read_ahead(config)  # checks the images, and caches the results
        fetch.run(config, sets.locate, fetch_pretrained, config.pretrained)
    else:
        _run_with_settings(argv, script)


def _run_with_settings(argv: Sequence[str], script: str | None) -> None:
    """Read the settings of a command, and run it.

    doctor, --seeds and the commands for an INT8 file are handled without workers. For train and
    eval, the index of the images is prepared before any worker starts.
    """
    command, config, files = arguments.read(argv, script)
    if command == "doctor":
        doctor.run(config)
    elif command == "train" and config.seeds:
        seeds.run(FOLDER, config, argv, script)
    elif int8_commands.is_for_int8_file(command, config):
        int8_commands.run(APP, command, config, files, _FRAMEWORK_GROUPS)
    elif float_export.is_chosen(APP, command, config):
        float_export.predict(config, files)
    else:
        with early_start.prepare_index(command, config):
            _launch_or_run(command, config, files, argv, script)


def _launch_or_run(
    command: str, config: Config, files: list[Path], argv: Sequence[str], script: str | None
) -> None:
    """Start the workers that the command needs, or else run it in this process.

    Each worker repeats the command line `argv`, and so comes here again and runs the command.
    benchmark --compare starts new workers for each row of its table.
    """
    if command == "train":
        config = resolve.resolve_worker_count(config)
    if command in ("export", "predict"):
        os.environ.pop("TF_CONFIG", None)  # which lists the workers; these commands need only one
    elif config.compare and not comparison.is_row_worker():
        comparison.compare(config, argv)
        return
    elif not launch.is_worker():
        cluster = find_cluster(config)
        if cluster.size > 1:
            launch.run_workers(config, cluster, argv, script)
            return
    # This does nothing outside benchmark --compare.
    comparison.pin_row_worker_to_its_cores()
    devices.import_tensorflow()
    _run_in_this_process(command, config, files)


def _run_in_this_process(command: str, config: Config, files: list[Path]) -> None:
    """Join the process group and run the command. `files` are the inputs of predict."""
    # These import TensorFlow, which takes seconds that --help and a wrong flag should not wait for.
    from tensorflow_epl_resnet.commands import (
        benchmark,
        comparison_row,
        evaluate,
        export,
        mock,
        predict,
        train,
    )
    from tensorflow_epl_resnet.distributed import process_group

    commands = {
        "train": train.train,
        "eval": evaluate.evaluate,
        "export": export.export,
        "mock": mock.train,
        "benchmark": comparison_row.measure if config.compare else benchmark.run,
    }
    with process_group.init(resolve.resolve_device(command, config)) as group:
        if command == "predict":
            predict.predict(config, group, files)
        else:
            commands[command](config, group)
