"""make benchmark: runs the named comparisons, or all, and writes each to results/NAME.json."""

import argparse
import os
import shlex
import signal
import sys
from pathlib import Path

from common import errors, machine
from common.data import datasets
from common.files import write_json
from common.images import sets
from tensorflow_vnet.config import HIPPOCAMPUS
from tools.benchmark import page, sides
from tools.benchmark.comparisons import COMPARISONS
from tools.benchmark.turns import ROOT, Result, Side


def _data(folder: str, download: str) -> Path:
    if not (given := os.environ.get("REPRISE_DATA")):
        return (
            datasets.download(HIPPOCAMPUS) if download == "hippocampus" else sets.locate(download)
        )
    if not Path(given, folder).is_dir():
        raise errors.UsageError(f"{given} has no folder {folder}. Without DATA, it is downloaded.")
    return Path(given, folder).resolve()


def _command(side: Side, data: Path) -> str:
    """Return the command without local paths."""
    words = [str(word).replace(str(data), data.name) for word in side.command]
    words = [word.removeprefix(f"{ROOT}/") for word in words]
    return shlex.join(["python" if word.endswith("/bin/python") else word for word in words])


def _write(name: str, result: Result, data: Path) -> None:
    flags = [flag for flag in ("avx2", "avx512f", "avx512_bf16") if machine.cpu_has(flag)]
    content = {
        "rows": result.rows,
        "measured": result.measured,
        "commands": {title: _command(side, data) for title, side in result.sides.items()},
        "peers": machine.read_pins(ROOT / sides.PEERS / "requirements.txt"),
        "hardware": machine.describe_hardware() | {"instructions": flags},
    }
    write_json(page.RESULTS / f"{name}.json", content)


def main() -> None:
    parser = argparse.ArgumentParser("make benchmark", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(COMPARISONS))
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in COMPARISONS]:
        parser.error(f"there is no {unknown[0]}. Choose from {', '.join(COMPARISONS)}.")
    for number in (signal.SIGTERM, signal.SIGHUP):  # a frozen loader would never end by itself
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    for name in names or COMPARISONS:
        if name.endswith("bfloat16") and not (names or machine.cpu_has("avx512_bf16")):
            errors.show(f"\nLeft out: {name}, since this CPU has no instructions for it.")
            continue
        errors.show(f"\n{name}")
        compare, source = COMPARISONS[name]
        data = _data(*source)
        _write(name, compare(data), data)


if __name__ == "__main__":
    try:
        main()
    except errors.RunError as error:
        sys.exit(f"error: {error}")
