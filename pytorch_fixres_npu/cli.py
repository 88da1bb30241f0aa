"""The entry points: read the command line, then run the command here or under torchrun."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from common import datasets, processes
from common.errors import UsageError
from common.self_test import asks_for_self_test
from pytorch_fixres_npu import FOLDER, arguments, doctor, launch, self_test
from pytorch_fixres_npu.config import Config


def main(argv: Sequence[str] | None = None, script: str | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    status = processes.run_as_rank(lambda: _start(words, script), int(os.environ.get("RANK", 0)))
    if status and script and not launch.is_launched():
        with suppress(BrokenPipeError):
            print("Job failed", flush=True)
    return status


def _start(argv: Sequence[str], script: str | None) -> None:
    if asks_for_self_test(argv):
        return self_test.run(argv)
    command, config, files = arguments.read(argv, script)
    if command == "doctor":
        return doctor.examine(config)
    if command in ("train", "demo", "eval", "extract"):
        config = datasets.located(config)
    try:
        if command not in ("export", "predict") and not (launch.is_launched() or config.num_tasks):
            cluster = processes.cluster(config)
            if cluster.size > 1:
                return launch.launch(config, cluster, argv, script)
        _run(command, config, files)
    except ModuleNotFoundError as error:
        raise UsageError(f"{error}: pip install -r {FOLDER / 'requirements.txt'}") from error


def _run(command: str, config: Config, files: list[Path]) -> None:
    # These import torch, which takes seconds that --help and a wrong flag should not wait for.
    from pytorch_fixres_npu import benchmark, evaluation, exporting, prediction, runtime, training

    if command == "export":
        return exporting.export_command(config)
    with runtime.join(config, title="train" if command == "demo" else command) as group:
        if command == "demo":
            training.train(config, group, is_last_stage=False)
            group.barrier()
            training.train(arguments.second_stage_of_demo(config), group)
        elif command == "train":
            training.train(config, group)
        elif command == "eval":
            evaluation.eval_command(config, group)
        elif command == "extract":
            prediction.extract(config, group)
        elif command == "predict":
            prediction.predict(config, group, files)
        else:
            benchmark.compare(config, group)
