"""The opening of --help, and --version."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from common import __version__, machine

_COMMANDS = {
    "(none)": "run the demo: train, evaluate and export on a generated sample",
    "train": "train, evaluate and export; run it again to resume",
    "fetch": "install and download all that train needs with the same flags",
    "eval": "evaluate a checkpoint or an export",
    "export": "write the network for inference",
    "predict": "classify FILE_OR_FOLDER... into predictions.jsonl",
    "compare": "put the scores, settings and curves of RUN... side by side",
    "benchmark": "time the input pipeline, the model and both",
    "doctor": "check the installation and the data; with --self-test, the device",
    "clear-cache": "remove what was derived from your data from the cache",
}
_EXAMPLES = {
    "eval": ("eval --checkpoint runs/demo", "eval --checkpoint runs/demo --data DIR --out scores"),
    "export": ("export --checkpoint runs/demo", "export --checkpoint runs/demo --out DIR"),
    "predict": ("predict FILE --checkpoint runs/demo", "predict DIR --checkpoint runs/demo/export"),
    "benchmark": ("benchmark --recipe demo", "benchmark --data DIR --batch-size 8"),
    "doctor": ("doctor", "doctor --data DIR", "doctor --self-test --nproc 2"),
}
_RECIPE_LIST_WIDTH = 78


class Help(NamedTuple):
    """What an app's --help and --version say, besides its flags."""

    folder: Path
    packages: Sequence[str]
    summary: str
    examples: Sequence[str]  # of training
    commands: Mapping[str, str]  # those that the app adds or describes in its own way
    main_flags: str  # the names of the settings to list first, with spaces between
    titles: Mapping[str, str] | None = None  # of the groups of flags whose names say too little

    def format_opening(self, program: str, command: str) -> str:
        """Return the text above the flags: the summary, examples, recipes and commands."""
        lines = [self.summary, "", "examples:"]
        for example in _EXAMPLES.get(command, self.examples):
            lines.append(f"  {program} {example}".rstrip())

        lines += ["", "recipes:"]
        recipes = ", ".join(sorted(file.stem for file in self.folder.glob("recipes/*.yaml")))
        for line in textwrap.wrap(recipes, _RECIPE_LIST_WIDTH, break_on_hyphens=False):
            lines.append(f"  {line}")

        lines += ["", "commands (each has its own --help):"]
        for name, description in {**_COMMANDS, **self.commands}.items():
            lines.append(f"  {name:<13}{description}")
        return "\n".join(lines)

    def format_version(self) -> str:
        versions = machine.find_versions(self.packages)
        listed = ", ".join(f"{package} {version}" for package, version in versions.items())
        return f"reprise {__version__}, {self.folder.name} ({listed})"
