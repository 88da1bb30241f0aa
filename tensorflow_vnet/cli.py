"""The entry points: read the command line, then run the command here or under a launcher."""

import sys
from collections.abc import Sequence

from common import checkpoints, watchdog
from common.cli import clear_cache, compare, fetch, seeds
from common.cli.self_test import asks_for_self_test
from common.distributed import sizing
from common.distributed.cluster import find_cluster
from common.errors import UsageError
from common.run import resuming
from tensorflow_vnet import APP, FOLDER, arguments
from tensorflow_vnet.arguments import Request
from tensorflow_vnet.commands import doctor, self_test
from tensorflow_vnet.distributed import device, launch


def main(argv: Sequence[str] | None = None, script: str | None = None) -> int:
    """Run a command line and return its exit status.

    `script` is "main.py" or "export.py" if the user started one of these scripts, which take the
    flags of NVIDIA's V-Net.
    """
    words = sys.argv[1:] if argv is None else argv
    status = watchdog.run_as_rank(lambda: _start(words, script), launch.read_rank())
    # A failed rank skips Python's clean-up, which would wait for the other ranks.
    if status and launch.is_launched():
        watchdog.exit_at_once(status)
    return status


def _start(argv: Sequence[str], script: str | None) -> None:
    """Run a command that needs no process group at once, and pass the others on."""
    if asks_for_self_test(argv):
        return self_test.run(argv)
    if compare.is_asked_for(argv):
        from tensorflow_vnet.commands.compare import pair_runs

        return compare.run(argv, pair_runs)
    if clear_cache.is_asked_for(argv):
        return clear_cache.run(argv)
    if fetch.is_asked_for(argv):
        from tensorflow_vnet.dataloading import sample

        # The first word is "fetch". The rest is read as a training's flags, which name the data.
        config = launch.resolve_engine(arguments.read(argv[1:]).config, argv)
        return fetch.run(config, sample.locate)
    request = arguments.read(argv, script)
    if request.command == "doctor":
        return doctor.run(request.config)
    if request.command == "train" and request.config.seeds:
        # --seeds repeats the training with several seeds.
        return seeds.run(FOLDER, request.config, argv, script)
    try:
        _refuse_missing_paths(request)
        _launch_or_run(request, argv, script)
    except ModuleNotFoundError as error:
        raise UsageError(f"{error}: pip install -r {FOLDER / 'requirements.txt'}") from error


def _refuse_missing_paths(request: Request) -> None:
    """Name a mistyped path now, and not after the seconds that TensorFlow takes to load."""
    config = request.config
    if config.checkpoint and request.command in ("eval", "export", "predict"):
        checkpoints.require_existing(config.checkpoint)
    if config.data and request.command in ("train", "eval"):
        from tensorflow_vnet.dataloading import layouts

        layouts.require_existing(config.data)


def _launch_or_run(request: Request, argv: Sequence[str], script: str | None) -> None:
    """Start the ranks if several are wanted, or else run the command in this process."""
    command = request.command
    config = launch.resolve_engine(request.config, [script, *argv] if script else argv)
    if command == "train":
        saved = resuming.read_saved_settings(config, APP)
        config = sizing.resolve_nproc(
            config, saved, launch.count_gpus, is_rank=launch.is_launched()
        )
    if command not in ("export", "predict") and not launch.is_launched():
        # The cluster's size is the number of processes that are wanted, over all machines.
        cluster = find_cluster(config)
        if cluster.size > 1:
            if config.dataset and command != "benchmark":
                from tensorflow_vnet.dataloading import sample

                sample.locate(config.dataset)  # here, where a download can show its progress
            return launch.launch(config, cluster, [str(FOLDER / (script or "__main__.py")), *argv])
    if command == "predict" and not (script or launch.is_launched()):
        from tensorflow_vnet.commands import predict_on_cpu

        if predict_on_cpu.try_to_predict(config, request.files):
            return None
    device.load()
    # This imports TensorFlow, which takes seconds that --help and a wrong flag should not wait for.
    from tensorflow_vnet.commands import dispatch

    dispatch.run(command, config, request.files, request.unused, script)
