"""The entry points: read the command line, then run the command here or under msrun.

msrun, MindSpore's launcher, starts the same command line again for each rank and for a scheduler.
"""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace

from common import watchdog
from common.cli import clear_cache, compare, fetch, seeds
from common.cli.self_test import asks_for_self_test
from common.deploy import float_export, int8_commands
from common.distributed import sizing
from common.distributed.cluster import find_cluster
from common.errors import RunError
from common.images import early_start
from common.images.index import program
from common.images.tuning.pretrained import fetch_pretrained
from common.run import resuming
from common.signals import Stopped
from mindspore_slb import APP, FOLDER, arguments
from mindspore_slb.arguments import Arguments
from mindspore_slb.commands import doctor, self_test
from mindspore_slb.config import Config
from mindspore_slb.dataloading import splits
from mindspore_slb.distributed import devices, framework, launch

_FRAMEWORK_GROUPS = ("network", "processes")  # flags that an INT8 export has no use for
_SINGLE_PROCESS_COMMANDS = ("export", "predict")
_MAX_CAUSE_LENGTH = 300  # characters of MindSpore's message that ours quotes


def main(argv: Sequence[str] | None = None, script: str | None = None) -> int:
    """Run a command line and return its exit status.

    `script` names the entry script of Huawei's reference that was called, if one was.
    """
    words = sys.argv[1:] if argv is None else argv
    if launch.is_scheduler():
        launch.run_scheduler(arguments.read(words, script).config)
        return 0
    rank = int(os.getenv("MS_NODE_ID", "0"))
    status = watchdog.run_as_rank(lambda: _dispatch(words, script), rank)
    if status != 0 and launch.is_under_msrun():
        watchdog.exit_at_once(status)  # MindSpore's own exit would wait for the other ranks
    return status


def _dispatch(argv: Sequence[str], script: str | None) -> None:
    """Run one of the commands that read their own flags, or else one that takes a config."""
    if asks_for_self_test(argv):
        self_test.run(argv)
    elif program.is_asked_for(argv):  # prepare
        program.run(argv, Config.seed)
    elif clear_cache.is_asked_for(argv):
        clear_cache.run(argv)
    elif compare.is_asked_for(argv):
        compare.run(argv)
    elif fetch.is_asked_for(argv):
        config = arguments.read(argv[1:]).config
        early_start.read_ahead(splits.build_index_request("train", config))
        fetch.run(config, splits.locate, fetch_pretrained, config.pretrained)
    else:
        _dispatch_with_config(argv, script)


def _dispatch_with_config(argv: Sequence[str], script: str | None) -> None:
    """Read the settings of a command, and run it.

    doctor, --seeds and the commands for an INT8 file are handled without a process group. For train
    and eval, the index of the images is prepared before MindSpore or any rank starts.
    """
    parsed = arguments.read(argv, script)
    command, config, files = parsed
    if command == "doctor":
        doctor.run(config)
    elif command == "train" and config.seeds:
        seeds.run(FOLDER, config, argv, script)
    elif int8_commands.is_for_int8_file(command, config):
        load_data = splits.load_for_evaluation
        int8_commands.run(APP, command, config, files, _FRAMEWORK_GROUPS, load_data)
    elif float_export.is_chosen(APP, command, config):
        float_export.predict(config, files)
    else:
        index_request = splits.build_index_request(command, config)
        with early_start.prepare_index(command, index_request, splits.locate):
            _launch_or_run(parsed, argv, script)


def _launch_or_run(parsed: Arguments, argv: Sequence[str], script: str | None) -> None:
    """Start msrun if the command needs several processes, and otherwise run it in this one.

    A training's --nproc is settled first, since it may depend on the run that is resumed and on the
    number of accelerators.
    """
    is_rank = launch.is_under_msrun()
    if parsed.command == "train":
        saved_settings = resuming.read_saved_settings(parsed.config, APP)
        config = sizing.resolve_nproc(
            parsed.config, saved_settings, devices.count_accelerators, is_rank=is_rank
        )
        parsed = parsed._replace(config=config)
    if not is_rank and parsed.command not in _SINGLE_PROCESS_COMMANDS:
        cluster = find_cluster(parsed.config)
        if cluster.size > 1:
            launch.launch(parsed.config, cluster, argv, script or "__main__.py")
            return
    framework.import_mindspore()
    if is_rank:
        _run_as_rank(parsed)
    else:
        _run_command(parsed)


def _run_as_rank(parsed: Arguments) -> None:
    """Run the command as one of msrun's ranks, and say so plainly if another rank is lost."""
    framework.silence_native_errors()
    try:
        _run_command(parsed)
    except (RuntimeError, Stopped) as error:
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
        # When a rank is lost, MindSpore signals the others, or raises a plain RuntimeError that
        # only its text tells from any other.
        is_signal_of_mindspore = isinstance(error, Stopped) and not watchdog.is_requested(error)
        is_failed_collective = "AllReduce" in cause or "cluster" in cause
        if is_signal_of_mindspore or is_failed_collective:
            raise RunError(f"lost contact with another rank; see its machine ({cause})") from error
        raise


def _run_command(parsed: Arguments) -> None:
    """Join the process group, and run the command in this process.

    An export is made on the CPU, unless --device asks for another device.
    """
    # These import MindSpore, which reads its environment once and so must not load any earlier.
    from mindspore_slb.commands import benchmark, evaluate, export, predict, train
    from mindspore_slb.distributed import process_group

    command, config, files = parsed
    if command == "export" and config.device == "auto":
        group = process_group.init(replace(config, device="cpu"))
    else:
        group = process_group.init(config)
    if command == "train":
        train.train(config, group)
    elif command == "eval":
        evaluate.evaluate(config, group)
    elif command == "export":
        export.export(config, group)
    elif command == "predict":
        predict.predict(config, group, files)
    else:
        benchmark.run(config, group)
