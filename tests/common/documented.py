"""The commands and flags that the docs show, and those that the programs take.

At a release, this adds what its docs show to released.yaml: python -m tests.common.documented
"""

import importlib
import re
import textwrap
from pathlib import Path

import yaml

import common
from common import settings

ROOT = Path(common.__file__).parents[1]
APPS = sorted(script.parent.name for script in ROOT.glob("*/run.sh"))
RELEASED = Path(__file__).with_name("released.yaml")
_HEADER = (
    "# What each release's docs have shown. documented.py adds to it, and nothing leaves it.\n"
)

_FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*\w")
_COMMAND = re.compile(r"run\.sh +([a-z][a-z-]*)(?![\w.])")
_FENCED_BLOCK = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
_OUR_PROGRAM = re.compile(r"run\.sh|reprise-\w+ |\.py ")
_OUR_OPENING = re.compile(r"--|(train|finetune|eval|export|predict|benchmark|doctor|prepare)\b")


def shared_pages():
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def our_code_in(text):
    """Yield the code of a page that is for our programs, and not for pip, Docker or Slurm."""
    blocks = "\n".join(_FENCED_BLOCK.findall(text))
    lines = blocks.replace("\\\n", " ").splitlines()
    spans = re.findall(r"`([^`]+)`", _FENCED_BLOCK.sub("", text))
    for code in (*lines, *spans):
        program = _OUR_PROGRAM.search(code)
        if program:
            yield code[program.start() :]
        elif _OUR_OPENING.match(code):
            yield code


def flags_in(text):
    return {flag.replace("_", "-") for code in our_code_in(text) for flag in _FLAG.findall(code)}


def commands_in(text):
    return {command for code in our_code_in(text) for command in _COMMAND.findall(code)}


def flags_of(schema):
    return {settings.flag(name) for name in settings.get_spellings(schema)}


def flags_of_app(app):
    return flags_of(importlib.import_module(f"{app}.config").Config)


def commands_of_app(app):
    return set(importlib.import_module(f"{app}.arguments").GROUPS)


def read_released():
    """Return each app's released `commands` and `flags`, as sets."""
    apps = yaml.safe_load(RELEASED.read_text())
    return {app: {kind: set(text.split()) for kind, text in apps[app].items()} for app in apps}


def add_to_released():
    released = read_released()
    lines = []
    for app in APPS:
        pages = [*shared_pages(), ROOT / app / "README.md"]
        text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
        released[app]["commands"] |= commands_in(text) & commands_of_app(app)
        released[app]["flags"] |= flags_in(text) & flags_of_app(app)
        lines.append(f"{app}:")
        for kind, words in released[app].items():
            wrapped = textwrap.wrap(" ".join(sorted(words)), 96, break_on_hyphens=False)
            lines += [f"  {kind}: >", *(f"    {line}" for line in wrapped)]
    RELEASED.write_text(_HEADER + "\n".join(lines) + "\n")


if __name__ == "__main__":
    add_to_released()
