"""The entry points: read the command line, then run the command here or under the launcher."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from common import datasets, processes
from common.errors import RunError, UsageError
from common.self_test import asks_for_self_test
from paddle_resnet import arguments, doctor, launch, self_test, serving_config
from paddle_resnet.config import Config


def main(argv: Sequence[str] | None = None, reference: bool = False) -> int:
    words = sys.argv[1:] if argv is None else argv
    rank = int(os.environ.get("PADDLE_TRAINER_ID", 0))
    return processes.run_as_rank(lambda: _start(words, reference), rank)


def reference_main(argv: Sequence[str] | None = None) -> int:
    return main(argv, reference=True)


def _start(argv: Sequence[str], reference: bool) -> None:
    if asks_for_self_test(argv):
        return self_test.run(argv)
    if not reference and list(argv[:1]) == ["inference"]:
        return _serve(serving_config.read(argv[1:]))
    command, config, files = arguments.read(argv, reference)
    if command == "doctor":
        return doctor.examine(config)
    if command in ("train", "eval", "time_scope"):
        config = datasets.located(config)
    if command not in ("export", "predict") and not launch.is_launched():
        cluster = processes.cluster(config)
        if cluster.size > 1:
            return launch.launch(config, cluster, argv, reference)
    launch.import_paddle(config)
    try:
        _run(command, config, files)
    except (OSError, RuntimeError, ValueError) as error:
        # Paddle has no exception class for its compiler's failures, or for a broken connection.
        if re.search("cinn|nvrtc", str(error), re.IGNORECASE):
            raise UsageError(
                f"Paddle's compiler, CINN, failed: {' '.join(str(error).split())[-400:]}\n"
                "Set ENABLE_CINN_IN_DY2ST=0, which keeps the static graph without it."
            ) from error
        if launch.is_launched() and any(word in str(error) for word in ("gloo", "NCCL", "TCP")):
            cause = " ".join(str(error).split())[:300]
            raise RunError(f"lost contact with another rank; see its machine. {cause}") from error
        raise


def _serve(config: serving_config.ServingConfig) -> None:
    launch.import_paddle(config.for_loader())
    from paddle_resnet import serving

    serving.serve(config)


def _run(command: str, config: Config, files: list[Path]) -> None:
    # These import Paddle, which reads its environment once and so must not load any earlier.
    from paddle_resnet import benchmark, evaluation, exporting, prediction, runtime, training

    if command == "export":
        return exporting.export_command(config)
    group = runtime.join(config)
    if command == "predict":
        return prediction.predict(config, group, files)
    commands = {
        "train": training.train,
        "eval": evaluation.eval_command,
        "benchmark": benchmark.compare,
        "time_scope": benchmark.time_scope,
    }
    commands[command](config, group)
