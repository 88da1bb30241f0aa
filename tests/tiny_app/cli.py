"""Read the command line, then run the command here or in several ranks."""

from dataclasses import replace
from functools import partial

from common import watchdog
from common.cli import command_line, compare, doctor, seeds, self_test, trials
from common.cli.help import Help
from common.distributed import accelerators, sizing
from common.distributed.cluster import find_cluster
from common.images import early_start, generated
from common.images.doctor import check_images
from common.images.index import program
from common.run import resuming
from tests.tiny_app import APP, FOLDER, PACKAGES, commands, distributed
from tests.tiny_app.config import Config
from tests.tiny_app.network import WEIGHTS_FILE, Network

_HELP = Help(FOLDER, PACKAGES, "Train a linear classifier.", ["train --data DIR"], {}, "recipe")
_RUNNING = "recipe output input device data weights"
GROUPS = {
    "train": f"{_RUNNING} network training regularisation processes",
    "eval": f"{_RUNNING} processes evaluation",
    "doctor": _RUNNING,
}
_configure = partial(command_line.configure, Config)


def main(argv):
    return watchdog.run_as_rank(lambda: _start(argv), distributed.read_rank())


def _start(argv):
    if self_test.asks_for_self_test(argv):
        return self_test.run(_plan_self_test(), argv)
    if program.is_asked_for(argv):
        return program.run(argv, Config.seed)
    if compare.is_asked_for(argv):
        return compare.run(argv)
    command, config = _read(argv)
    distributed.check_device(config)
    if command == "doctor":
        return _run_doctor(config)
    if config.seeds:
        return seeds.run(FOLDER, config, argv)
    with early_start.prepare_index(command, config):
        _launch_or_run(command, config, argv)


def _read(argv):
    command, words = command_line.split_command(argv, GROUPS)
    groups = GROUPS[command].split()
    flags, _ = command_line.read_flags(Config, _HELP, words, None, command, groups)
    recipe = command_line.load_recipe(flags, FOLDER, _configure, trains=command == "train")
    config = _configure(flags=flags, recipe=recipe)
    config = replace(config, command=(*command_line.get_program_words(None), *argv))
    if command == "train":
        config = replace(config, out=command_line.choose_output_folder(config))
    elif command == "eval":
        config = command_line.resolve_weights(command, config, flags)
    return command, config


def _launch_or_run(command, config, argv):
    is_rank = distributed.is_launched()
    if command == "train":
        saved_settings = resuming.read_saved_settings(config, APP)
        config = sizing.resolve_nproc(config, saved_settings, lambda _: 0, is_rank=is_rank)
    if not is_rank:
        cluster = find_cluster(config)
        if cluster.size > 1:
            return distributed.launch(config, cluster, argv)
    run = commands.train if command == "train" else commands.evaluate
    run(config, distributed.ProcessGroup(config))


def _run_doctor(config):
    problems = list(accelerators.describe_unused(config.device, distributed.BUILD))
    if config.data:
        problems += check_images(config)
    doctor.conclude(problems)


def _plan_self_test():
    def read_weights(checkpoint):
        return Network.load(checkpoint.file(WEIGHTS_FILE)).weights

    switches = [trials.Switch("defaults")]
    return trials.Plan(
        FOLDER, PACKAGES, "", "", switches, read_weights, generated.write_self_test_images
    )
