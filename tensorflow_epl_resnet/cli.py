"""The entry points: read the command line, then run the command here or in several workers."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from common import datasets, processes
from common.self_test import asks_for_self_test
from tensorflow_epl_resnet import arguments, comparison, doctor, launch, self_test
from tensorflow_epl_resnet.config import Config


def main(argv: Sequence[str] | None = None, script: str | None = None) -> int:
    """`script` names the reference's entry script that was called, if one was."""
    words = sys.argv[1:] if argv is None else argv
    status = processes.run_as_rank(lambda: _start(words, script), int(os.getenv("RANK") or 0))
    if status and launch.is_launched():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)  # an orderly exit would wait for the others, which wait for this one
    return status


def _start(argv: Sequence[str], script: str | None) -> None:
    if asks_for_self_test(argv):
        return self_test.run(argv)
    command, config, files = arguments.read(argv, script)
    if command == "doctor":
        return doctor.examine(config)
    if command in ("train", "eval"):
        config = datasets.located(config)
    if command in ("export", "predict"):
        os.environ.pop("TF_CONFIG", None)  # they are one process's work
    elif config.compare and not comparison.is_row():
        return comparison.compare(config, argv)
    elif not launch.is_launched() and (cluster := processes.cluster(config)).size > 1:
        return launch.launch(config, cluster, argv, script)
    launch.import_tensorflow()
    _run(command, config, files)


def _run(command: str, config: Config, files: list[Path]) -> None:
    # These import TensorFlow, which takes seconds that --help and a wrong flag should not wait for.
    from tensorflow_epl_resnet import (
        benchmark,
        evaluation,
        exporting,
        mock,
        prediction,
        runtime,
        training,
    )

    commands = {
        "train": training.train,
        "eval": evaluation.eval_command,
        "export": exporting.export_command,
        "mock": mock.train,
        "benchmark": benchmark.measure_row if config.compare else benchmark.measure,
    }
    with runtime.join(replace(config, device="cpu") if command == "export" else config) as group:
        if command == "predict":
            return prediction.predict(config, group, files)
        commands[command](config, group)
