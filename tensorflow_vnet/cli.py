"""The entry points: read the command line, then run the command here or under a launcher."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from common import watchdog
from common.cli import clear_cache, compare, fetch, seeds
from common.cli.self_test import asks_for_self_test
from common.distributed import sizing
from common.distributed.cluster import find_cluster
from common.errors import UsageError
from common.run import resuming
from tensorflow_vnet import APP, FOLDER, arguments
from tensorflow_vnet.commands import doctor, self_test
from tensorflow_vnet.config import Config
from tensorflow_vnet.distributed import device, launch


def main(argv: Sequence[str] | None = None, script: str | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    status = watchdog.run_as_rank(lambda: _start(words, script), launch.rank())
    if status and launch.is_launched():
        watchdog.exit_at_once(status)
    return status


def _start(argv: Sequence[str], script: str | None) -> None:
    if asks_for_self_test(argv):
        return self_test.run(argv)
    if compare.is_asked_for(argv):
        return compare.run(argv)
    if clear_cache.is_asked_for(argv):
        return clear_cache.run(argv)
    if fetch.is_asked_for(argv):
        from tensorflow_vnet.dataloading import sample

        return fetch.run(launch.with_engine(arguments.read(argv[1:])[1], argv), sample.locate)
    command, config, files, unused = arguments.read(argv, script)
    if command == "doctor":
        return doctor.run(config)
    if command == "train" and config.seeds:
        return seeds.run(FOLDER, config, argv, script)
    config = launch.with_engine(config, [script, *argv] if script else argv)
    try:
        if command == "train":
            config = sizing.resolve_nproc(
                config,
                resuming.read_saved_settings(config, APP),
                launch.count_cards,
                is_rank=launch.is_launched(),
            )
        if command not in ("export", "predict") and not launch.is_launched():
            cluster = find_cluster(config)
            if cluster.size > 1:
                if config.dataset and command != "benchmark":
                    from tensorflow_vnet.dataloading import sample

                    sample.locate(config.dataset)  # here, where a download can show its progress
                return launch.launch(
                    config, cluster, [str(FOLDER / (script or "__main__.py")), *argv]
                )
        device.load()
        _run(command, config, files, unused, script)
    except ModuleNotFoundError as error:
        raise UsageError(f"{error}: pip install -r {FOLDER / 'requirements.txt'}") from error


def _run(
    command: str, config: Config, files: list[Path], unused: list[str], script: str | None
) -> None:
    # These import TensorFlow, which takes seconds that --help and a wrong flag should not wait for.
    from tensorflow_vnet import resolve
    from tensorflow_vnet.commands import (
        benchmark,
        cross_validate,
        evaluate,
        export,
        predict,
        score_masks,
        train,
    )
    from tensorflow_vnet.dataloading import layouts, task
    from tensorflow_vnet.deploy import predictions
    from tensorflow_vnet.distributed import process_group
    from tensorflow_vnet.engine import evaluation

    with process_group.init(
        replace(config, device="cpu") if command == "export" else config
    ) as group:
        for line in unused:
            group.info(line)
        if command == "train":
            (cross_validate.cross_validate if config.fold == "all" else train.train)(config, group)
        elif command == "eval" and config.predictions:
            score_masks.score_masks(config, group)
        elif command == "eval":
            evaluate.evaluate(config, group)
        elif command == "benchmark":
            (benchmark.as_reference if script else benchmark.run)(config, group)
        if not group.is_main:
            return
        if command == "export":
            is_placed = config.out or not script
            export.export(config, None if is_placed else Path("saved_model").absolute())
        elif command == "predict" and not script:
            folder = config.out or Path(predictions.FOLDER).absolute()
            predict.predict(config, files, folder, group.log())
        elif command == "predict" or (command, config.exec_mode) == ("train", "train_and_predict"):
            home, log = config.out or config.checkpoint, group.log(config.report_file)
            assert home
            if command != "train":
                evaluation.log_settings(log, config)
            tests = task.require_tests(layouts.read(resolve.locate_dataset(config)))
            trained = replace(config, checkpoint=home) if command == "train" else config
            predict.predict(trained, tests, home / predictions.FOLDER, log)
