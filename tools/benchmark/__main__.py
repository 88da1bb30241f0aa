"""make benchmark: runs the named comparisons, or all, and writes each to results/NAME.json."""

import argparse
import os
import shlex
import signal
import sys
from pathlib import Path

from common import errors, machine
from common.data import datasets
from common.distributed import accelerators
from common.files import write_json
from common.images import sets
from tensorflow_vnet.config import HIPPOCAMPUS
from tools.benchmark import own_data, page
from tools.benchmark.commands import find_peer_versions
from tools.benchmark.comparisons import COMPARISONS, GENERATED, SCANS, Dataset
from tools.benchmark.programs import ROOT, Command
from tools.benchmark.result import Result

_NOTED_INSTRUCTIONS = ("avx2", "avx512f", "avx512_bf16")


def _locate_data(dataset: Dataset) -> Path:
    """Return the data's folder under REPRISE_DATA or, if that is not set, download the data.

    `make benchmark DATA=...` sets that variable, so messages call it DATA.
    """
    if dataset == GENERATED:
        return Path(dataset.folder)
    data_root = os.environ.get("REPRISE_DATA")
    if not data_root:
        if not dataset.download:
            raise errors.UsageError(f"{dataset.folder} has no download. Give its parent as DATA.")
        if dataset == SCANS:
            return datasets.download(HIPPOCAMPUS)
        return sets.locate(dataset.download)
    folder = Path(data_root, dataset.folder)
    if not folder.is_dir():
        remedy = "Without DATA, it is downloaded." if dataset.download else "Add it."
        raise errors.UsageError(f"{data_root} has no folder {dataset.folder}. {remedy}")
    return folder.resolve()


def _is_available(dataset: Dataset) -> bool:
    """Return whether the data can be downloaded, or has its folder under REPRISE_DATA."""
    if dataset == GENERATED:
        return True
    data_root = os.environ.get("REPRISE_DATA")
    return bool(dataset.download or (data_root and Path(data_root, dataset.folder).is_dir()))


def _format_command(command: Command, data: Path) -> str:
    """Return the command line without this machine's paths."""
    earlier_checkout = own_data.find_earlier_checkout()
    words = []
    for word in map(str, command.words):
        portable = word.replace(str(data), data.name)
        if earlier_checkout:
            portable = portable.replace(f"{earlier_checkout}/", "EARLIER/")
        portable = portable.removeprefix(f"{ROOT}/")
        # A program of an environment, such as its Python, is given by its name alone.
        words.append(Path(portable).name if Path(portable).parent.name == "bin" else portable)
    return shlex.join(words)


def _write_result(name: str, result: Result, data: Path) -> None:
    """Store a comparison's result, with the commands, versions and hardware behind it."""
    instructions = [flag for flag in _NOTED_INSTRUCTIONS if machine.cpu_has(flag)]
    hardware = machine.describe_hardware() | {"instructions": instructions}
    if gpus := accelerators.list_gpus():
        hardware["gpus"] = [gpu._asdict() for gpu in gpus]
    commands = {title: _format_command(command, data) for title, command in result.commands.items()}
    content = {
        "rows": result.rows,
        "measured": result.measured,
        "commands": commands,
        "peers": find_peer_versions(),
        "hardware": hardware,
    }
    write_json(page.RESULTS / f"{name}.json", content)


def _exit_on_signal(number: int, _frame: object) -> None:
    """Exit by an exception, so that the clean-up kills the programs that are being timed.

    They are paused with SIGSTOP between their turns, and a paused one would never end.
    """
    sys.exit(128 + number)  # the status that a shell gives for that signal


def main() -> None:
    """Run the comparisons that the command line names, or else all that this machine can."""
    parser = argparse.ArgumentParser("make benchmark", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(COMPARISONS))
    requested = parser.parse_args().names
    for name in requested:
        if name not in COMPARISONS:
            parser.error(f"there is no {name}. Choose from {', '.join(COMPARISONS)}.")
    own_data.find_earlier_checkout()  # a wrong one is refused before the first comparison
    find_peer_versions()  # it installs the peers, and a failure should come before any timing
    signal.signal(signal.SIGTERM, _exit_on_signal)
    signal.signal(signal.SIGHUP, _exit_on_signal)

    for name in requested or COMPARISONS:
        lacks_instructions = name.endswith("bfloat16") and not machine.cpu_has("avx512_bf16")
        if lacks_instructions and not requested:
            errors.show(f"\nLeft out: {name}, since this CPU has no instructions for it.")
            continue
        if name.endswith("cuda") and not (requested or accelerators.list_gpus()):
            errors.show(f"\nLeft out: {name}, since this machine has no GPU.")
            continue
        compare, dataset = COMPARISONS[name]
        if not (requested or _is_available(dataset)):
            errors.show(f"\nLeft out: {name}, since DATA has no folder {dataset.folder}.")
            continue
        errors.show(f"\n{name}")
        data = _locate_data(dataset)
        _write_result(name, compare(data), data)


if __name__ == "__main__":
    try:
        main()
    except errors.RunError as error:
        sys.exit(f"error: {error}")
