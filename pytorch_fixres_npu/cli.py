"""The entry points: read the command line, then run the command here or under torchrun."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from common import watchdog
from common.cli import clear_cache, compare, fetch, seeds
from common.cli.self_test import asks_for_self_test
from common.deploy import float_export, int8_commands
from common.distributed import sizing
from common.distributed.cluster import find_cluster
from common.errors import UsageError
from common.images import early_start, sets
from common.images.index import program
from common.run import resuming
from pytorch_fixres_npu import APP, FOLDER, arguments
from pytorch_fixres_npu.commands import doctor, onnx_commands, self_test
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.deploy import original_networks
from pytorch_fixres_npu.distributed import launch


def main(argv: Sequence[str] | None = None, script: str | None = None) -> int:
    """Run a command line and return its exit status. `script` names one of the reference's."""
    words = sys.argv[1:] if argv is None else argv
    rank = int(os.environ.get("RANK", 0))
    status = watchdog.run_as_rank(lambda: start(words, script), rank)
    has_failed = status in (1, 2)  # a signal gives another status
    if has_failed and script and not launch.is_launched():
        with suppress(BrokenPipeError):
            print("Job failed", flush=True)  # the reference's last line
    return status


def start(argv: Sequence[str], script: str | None = None) -> None:
    """Run a command line, and raise if it fails. Commands that need no PyTorch come first."""
    if asks_for_self_test(argv):
        return self_test.run(argv)
    if program.is_asked_for(argv):  # prepare
        return program.run(argv, Config.seed)
    if clear_cache.is_asked_for(argv):
        return clear_cache.run(argv)
    if compare.is_asked_for(argv):
        return compare.run(argv)
    if fetch.is_asked_for(argv):
        config = arguments.read(argv[1:]).config
        # This indexes the images too. `takes_several` accepts several labels for an image.
        early_start.read_ahead(config, takes_several=True)
        return fetch.run(config, sets.locate, original_networks.fetch_weights, config.pretrained)
    command, config, files = arguments.read(argv, script)
    if command == "doctor":
        return doctor.run(config)
    if command in ("train", "demo") and config.seeds:
        return seeds.run(FOLDER, config, argv, script)
    if int8_commands.is_for_int8_file(command, config):
        return onnx_commands.run_in_int8(command, config, files)
    if float_export.is_chosen(APP, command, config):
        return onnx_commands.predict_images(config, files, float_export.predict)
    first_command = "train" if command == "demo" else command
    # The images are indexed before PyTorch loads. This app takes several labels for an image.
    with early_start.prepare_index(first_command, config, takes_several=True):
        _launch_or_run(command, config, files, argv, script)


def _launch_or_run(
    command: str, config: Config, files: list[Path], argv: Sequence[str], script: str | None
) -> None:
    """Run a command in this process, or start its ranks if it needs several.

    A process that is itself a rank, started by torchrun or by hand, never starts others.
    """
    is_rank = launch.is_launched() or bool(config.num_tasks)
    try:
        if command == "train":
            saved_settings = resuming.read_saved_settings(config, APP)
            config = sizing.resolve_nproc(
                config, saved_settings, launch.count_accelerators, is_rank=is_rank
            )
        if command not in ("export", "predict") and not is_rank:
            cluster = find_cluster(config)
            if cluster.size > 1:
                if config.pretrained:  # download them once, and with no time limit
                    original_networks.fetch_weights(config.pretrained)
                return launch.launch(config, cluster, argv, script)
        _run(command, config, files)
    except ModuleNotFoundError as error:
        raise UsageError(f"{error}: pip install -r {FOLDER / 'requirements.txt'}") from error


def _run(command: str, config: Config, files: list[Path]) -> None:
    """Run a command in this process, which may be one of several ranks."""
    # These import torch, which takes seconds that --help and a wrong flag should not wait for.
    from pytorch_fixres_npu.commands import benchmark, evaluate, export, extract, predict, train
    from pytorch_fixres_npu.distributed import process_group

    if command == "export":
        return export.export(config)
    with process_group.init(config, title="train" if command == "demo" else command) as group:
        if command == "demo":
            train.train(config, group, is_last_stage=False)
            group.barrier()
            train.train(arguments.configure_demo_finetuning(config), group)
        elif command == "train":
            train.train(config, group)
        elif command == "eval":
            evaluate.evaluate(config, group)
        elif command == "extract":
            extract.extract(config, group)
        elif command == "predict":
            predict.predict(config, group, files)
        else:
            benchmark.run(config, group)
