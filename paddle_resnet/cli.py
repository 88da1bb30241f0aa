"""The entry points: read the command line, then run the command here or under the launcher.

`reference` is True for train.py, which has the flags and default paths of NVIDIA's reference.
Paddle reads its environment once, on import, so modules that need it are imported late.
"""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from common import watchdog
from common.cli import clear_cache, compare, fetch, seeds
from common.cli.self_test import asks_for_self_test
from common.deploy import float_export, int8_commands
from common.distributed import sizing
from common.distributed.cluster import find_cluster
from common.errors import RunError
from common.images import early_start, sets
from common.images.index import program
from common.images.tuning.pretrained import fetch_pretrained
from common.run import resuming
from paddle_resnet import APP, FOLDER, arguments
from paddle_resnet.commands import doctor, inference_config, self_test
from paddle_resnet.config import Config
from paddle_resnet.distributed import devices, launch

# The groups of flags that an INT8 export has no use for, since it runs without Paddle.
_FRAMEWORK_GROUPS = ("network", "precision", "processes", "log")
_SINGLE_PROCESS_COMMANDS = ("export", "predict")
_CONNECTION_ERROR_CHARACTERS = 300  # how much to quote of Paddle's long message


def main(argv: Sequence[str] | None = None, *, reference: bool = False) -> int:
    """Run a command line, and return the exit status."""
    words = sys.argv[1:] if argv is None else argv
    rank = int(os.environ.get("PADDLE_TRAINER_ID", 0))
    return watchdog.run_as_rank(lambda: _dispatch(words, reference=reference), rank)


def _dispatch(argv: Sequence[str], *, reference: bool) -> None:
    """Start the command that `argv` names. The first ones here read their own flags."""
    if asks_for_self_test(argv):
        return self_test.run(argv)
    if program.is_asked_for(argv):  # prepare
        return program.run(argv, Config.seed)
    if clear_cache.is_asked_for(argv):
        return clear_cache.run(argv)
    if compare.is_asked_for(argv):
        return compare.run(argv)
    if fetch.is_asked_for(argv):
        # Without the word "fetch", the flags are read as those of a training.
        return _fetch(arguments.read(argv[1:]).config)
    if not reference and list(argv[:1]) == ["inference"]:
        return _run_inference(inference_config.read(argv[1:]))

    command, config, files = arguments.read(argv, reference=reference)
    if command == "doctor":
        return doctor.run(config)
    # --seeds N repeats the training with N seeds.
    if command == "train" and config.seeds:
        return seeds.run(FOLDER, config, argv, reference)
    if int8_commands.is_for_int8_file(command, config):
        return int8_commands.run(APP, command, config, files, _FRAMEWORK_GROUPS)
    if float_export.is_chosen(APP, command, config):
        float_export.predict(config, files)
        return None
    # For train and eval, the images are indexed once here, before any rank starts.
    with early_start.prepare_index(command, config, scoring=config.is_evaluated):
        _launch_or_run(command, config, files, argv, reference=reference)


def _fetch(config: Config) -> None:
    """Install and download now all that the config's run would need."""
    if config.loader == "dali":
        devices.require_loader(config, "cuda")
    # Checks the images and caches the results, so that the run need not.
    early_start.read_ahead(config)
    fetch.run(config, sets.locate, fetch_pretrained, config.pretrained)


def _run_inference(config: inference_config.ServingConfig) -> None:
    """Run the inference command, whose module can be imported only after Paddle."""
    devices.import_paddle(config.to_plain_config())
    from paddle_resnet.commands import inference

    inference.serve(config)


def _launch_or_run(
    command: str, config: Config, files: list[Path], argv: Sequence[str], *, reference: bool
) -> None:
    """Start the ranks if the command needs several. A rank, or a single process, does the work."""
    is_rank = launch.is_launched()
    if command == "train":
        saved = resuming.read_saved_settings(config, APP)
        # Decides --nproc from the GPUs and from `saved`, the settings of a run that resumes.
        config = sizing.resolve_nproc(config, saved, devices.count_gpus_for, is_rank=is_rank)
    if command not in _SINGLE_PROCESS_COMMANDS and not is_rank:
        cluster = find_cluster(config)
        if cluster.size > 1:
            # "time_scope" is the reference's --benchmark, and `dataset` names data to download.
            if config.dataset and command == "time_scope":
                sets.locate(config.dataset)  # here, where a download can show its progress
            return launch.launch(config, cluster, argv, reference=reference)
    devices.import_paddle(config)
    with _explain_paddle_errors():
        _run_in_this_process(command, config, files)


@contextmanager
def _explain_paddle_errors() -> Iterator[None]:
    """Turn a broken connection between the ranks into an error with a remedy.

    Paddle has no exception class for it, so only its message tells it from other errors.
    """
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        message = " ".join(str(error).split())
        if launch.is_launched() and re.search("gloo|NCCL|TCP", message):
            cause = message[:_CONNECTION_ERROR_CHARACTERS]
            raise RunError(f"lost contact with another rank; see its machine. {cause}") from error
        raise


def _run_in_this_process(command: str, config: Config, files: list[Path]) -> None:
    """Run a command here, as one rank or as the only process. `files` are those to predict."""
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
