"""The entry points: read the command line, then run the command here or under msrun."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from common import datasets, processes
from common.errors import RunError, Stopped
from common.self_test import asks_for_self_test
from mindspore_slb import arguments, doctor, launch, self_test
from mindspore_slb.config import Config


def main(argv: Sequence[str] | None = None, script: str | None = None) -> int:
    """`script` names the reference's entry script that was called, if one was."""
    words = sys.argv[1:] if argv is None else argv
    if launch.role() == "MS_SCHED":
        launch.schedule_ranks(arguments.read(words, script)[1])
        return 0
    status = processes.run_as_rank(lambda: _start(words, script), int(os.getenv("MS_NODE_ID", 0)))
    if status and launch.role():
        sys.stdout.flush()
        os._exit(status)  # an orderly exit would wait for the other ranks, which wait for this one
    return status


def _start(argv: Sequence[str], script: str | None) -> None:
    if asks_for_self_test(argv):
        return self_test.run(argv)
    command, config, files = arguments.read(argv, script)
    if command == "doctor":
        return doctor.examine(config)
    if command in ("train", "eval"):
        config = datasets.located(config)
    if command not in ("export", "predict") and not launch.role():
        cluster = processes.cluster(config)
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
        if isinstance(error, Stopped) or any(word in cause for word in ("AllReduce", "cluster")):
            raise RunError(f"lost contact with another rank; see its machine ({cause})") from error
        raise


def _run(command: str, config: Config, files: list[Path]) -> None:
    # These import MindSpore, which reads its environment once and so must not load any earlier.
    from mindspore_slb import benchmark, evaluation, exporting, prediction, runtime, training

    is_export = command == "export" and config.device == "auto"
    group = runtime.join(replace(config, device="cpu") if is_export else config)
    if command == "predict":
        return prediction.predict(config, group, files)
    commands = {
        "train": training.train,
        "eval": evaluation.eval_command,
        "export": exporting.export_command,
        "benchmark": benchmark.measure,
    }
    commands[command](config, group)
