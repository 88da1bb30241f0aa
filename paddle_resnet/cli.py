"""The entry points: read the command line, then run the command here or under the launcher."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from common import watchdog
from common.cli import clear_cache, compare, fetch, seeds
from common.cli.self_test import asks_for_self_test
from common.deploy import int8_commands
from common.distributed import sizing
from common.distributed.cluster import find_cluster
from common.errors import RunError, UsageError
from common.images import early_start, sets
from common.images.index import program
from common.images.tuning.pretrained import fetch_pretrained
from common.run import resuming
from paddle_resnet import APP, FOLDER, arguments
from paddle_resnet.commands import doctor, inference_config, self_test
from paddle_resnet.config import Config
from paddle_resnet.distributed import launch

_FRAMEWORK_GROUPS = (
    "network",
    "precision",
    "processes",
    "log",
)  # flags that an INT8 export has no use for


def main(argv: Sequence[str] | None = None, reference: bool = False) -> int:
    words = sys.argv[1:] if argv is None else argv
    rank = int(os.environ.get("PADDLE_TRAINER_ID", 0))
    return watchdog.run_as_rank(lambda: _start(words, reference), rank)


def reference_main(argv: Sequence[str] | None = None) -> int:
    return main(argv, reference=True)


def _start(argv: Sequence[str], reference: bool) -> None:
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
        if config.loader == "dali":
            launch.require_loader(config, "cuda")
        early_start.read_ahead(config)
        return fetch.run(config, sets.locate, fetch_pretrained, config.pretrained)
    if not reference and list(argv[:1]) == ["inference"]:
        return _serve(inference_config.read(argv[1:]))
    command, config, files = arguments.read(argv, reference)
    if command == "doctor":
        return doctor.run(config)
    if command == "train" and config.seeds:
        return seeds.run(FOLDER, config, argv, reference)
    if int8_commands.is_for_int8_file(command, config):
        return int8_commands.run(APP, command, config, files, _FRAMEWORK_GROUPS)
    is_scored = config.run_scope != "train_only"
    with early_start.prepared_images(command, config, scoring=is_scored):
        _launch_or_run(command, config, files, argv, reference)


def _launch_or_run(
    command: str, config: Config, files: list[Path], argv: Sequence[str], reference: bool
) -> None:
    if command == "train":
        is_rank = launch.is_launched()
        config = sizing.resolve_nproc(
            config, resuming.read_saved_settings(config, APP), launch.count_cards, is_rank=is_rank
        )
    if command not in ("export", "predict") and not launch.is_launched():
        cluster = find_cluster(config)
        if cluster.size > 1:
            if config.dataset and command == "time_scope":
                sets.locate(config.dataset)  # here, where a download can show its progress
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


def _serve(config: inference_config.ServingConfig) -> None:
    launch.import_paddle(config.for_loader())
    from paddle_resnet.commands import inference

    inference.serve(config)


def _run(command: str, config: Config, files: list[Path]) -> None:
    # These import Paddle, which reads its environment once and so must not load any earlier.
    from paddle_resnet.commands import benchmark, evaluate, export, predict, train
    from paddle_resnet.distributed import process_group

    if command == "export":
        return export.export(config)
    group = process_group.init(config)
    if command == "predict":
        return predict.predict(config, group, files)
    commands = {
        "train": train.train,
        "eval": evaluate.evaluate,
        "benchmark": benchmark.run,
        "time_scope": benchmark.time_scope,
    }
    commands[command](config, group)
