"""reprise-prepare, which is also each classifier's prepare command."""

import argparse
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from common import __version__
from common.cli.flags import parse_flags
from common.errors import RunError, UsageError, print_ending, run_for_exit_status, show
from common.images.index import storage
from common.images.index.record import SPLITS, Index
from common.signals import Stopped
from prepare_images import preparation
from prepare_images.listing import shard_sets
from prepare_images.options import LOCATE, Options

_ABOUT = """Turn a folder of images into index.csv, which has each image's label, split and group.
index.html shows what was understood. Correct the table if you like, and give it to a classifier:

  bash run.sh prepare --data images --out prepared
  bash run.sh train --recipe own-data --data prepared/index.csv"""
_FLAG_GROUPS = ("data", "labels", "splits", "pixels")


def _read_options(argv: Sequence[str]) -> Options:
    """Parse the command line. The flags that only an app passes are accepted with --for-app."""
    is_for_app = any(word.startswith("--for-app") for word in argv)
    groups = (*_FLAG_GROUPS, "app") if is_for_app else _FLAG_GROUPS
    flags, words = parse_flags(
        Options, argv, "prepare --data DIR --out FOLDER [flags]", _ABOUT, groups
    )
    if words:
        raise UsageError(
            f"unexpected argument {words[0]!r}. The folder of images goes after --data."
        )
    if not (flags.get("data") and flags.get("out")):
        raise UsageError(
            "prepare needs --data DIR, with the images, and --out FOLDER, for the index."
        )
    return Options(**flags)


def _print_result(index: Index, out: Path) -> None:
    """Print the splits' sizes, the notes and warnings, and what to do next."""
    counts = Counter("left out" if row.left_out else row.split for row in index.rows)
    sizes = ", ".join(f"{counts[name]} {name}" for name in (*SPLITS, "left out") if counts[name])
    description = index.description
    warnings = [*preparation.warn_of_pages(index), *description.advice]
    shown = out.relative_to(Path.cwd()) if out.is_relative_to(Path.cwd()) else out
    show(f"{index.root}: {len(description.classes)} classes; {sizes}")
    for line in (*description.notes, *(f"Warning: {text}" for text in warnings)):
        show(line)
    show(f"Look at:  {shown / storage.PAGE}")
    show(f"Train on: --data {shlex.quote(str(shown / storage.TABLE))}")


def _run(argv: Sequence[str]) -> None:
    """Write the index or, for an app that asks only for that, where images lie in their shards."""
    if list(argv) == ["--version"]:
        show(f"reprise {__version__}")
        return
    options = _read_options(argv)
    if options.purpose == LOCATE:
        storage.write_members(options.out, shard_sets.locate_members(options.data))
    else:
        storage.check_folder(options.out)
        index = preparation.prepare(options)
        storage.write(options.out, index)
        if not options.for_app:
            _print_result(index, options.out)
        elif index.members:
            storage.write_members(options.out, index.members)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the program and return its exit status."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--errors-to", type=Path)  # an app reports the error as its own
    known, others = parser.parse_known_args(sys.argv[1:] if argv is None else argv)

    def report(ending: RunError | Stopped) -> None:
        if known.errors_to:
            known.errors_to.write_text(str(ending), encoding="utf-8", errors="backslashreplace")
        else:
            print_ending(ending)

    return run_for_exit_status(lambda: _run(others), report)
