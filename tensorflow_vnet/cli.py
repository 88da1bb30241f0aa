"""The entry points: read the command line, then run the command here or under a launcher."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from common import processes
from common.errors import UsageError
from common.self_test import asks_for_self_test
from tensorflow_vnet import FOLDER, arguments, device, doctor, launch, self_test
from tensorflow_vnet.config import Config


def main(argv: Sequence[str] | None = None, script: str | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    status = processes.run_as_rank(lambda: _start(words, script), launch.rank())
    if status and launch.is_launched():
        # An orderly exit would wait for the other ranks, which wait for this one.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status


def _start(argv: Sequence[str], script: str | None) -> None:
    if asks_for_self_test(argv):
        return self_test.run(argv)
    command, config, files, unused = arguments.read(argv, script)
    if command == "doctor":
        return doctor.examine(config)
    config = launch.with_engine(config, [script, *argv] if script else argv)
    try:
        from tensorflow_vnet import sample

        if command in ("train", "eval") or config.exec_mode:
            config = sample.located(config)
        if command not in ("export", "predict") and not launch.is_launched():
            cluster = processes.cluster(config)
            if cluster.size > 1:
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
    from tensorflow_vnet import (
        benchmark,
        evaluation,
        exporting,
        prediction,
        runtime,
        task,
        training,
    )

    with runtime.join(replace(config, device="cpu") if command == "export" else config) as group:
        for line in unused:
            group.say(line)
        if command == "train":
            training.train(config, group)
        elif command == "eval":
            evaluation.eval_command(config, group)
        elif command == "benchmark":
            (benchmark.as_reference if script else benchmark.compare)(config, group)
        if not group.leads:
            return
        if command == "export":
            is_placed = config.out or not script
            exporting.export_command(config, None if is_placed else Path("saved_model").absolute())
        elif command == "predict" and not script:
            folder = config.out or Path(prediction.FOLDER).absolute()
            prediction.predict(
                config, prediction.find_scans(files, group.log()), folder, group.log()
            )
        elif command == "predict" or (command, config.exec_mode) == ("train", "train_and_predict"):
            home, log = config.out or config.checkpoint, group.log(config.report_file)
            assert home
            if command == "train":
                config = replace(config, checkpoint=home)
            else:
                evaluation.log_settings(log, config)
            tests = task.require_tests(task.read(config))
            prediction.predict(config, tests, home / prediction.FOLDER, log)
