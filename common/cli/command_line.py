"""What the apps' command lines share: the command, the recipe and where results go."""

import dataclasses
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from common import settings
from common.cli import recipes
from common.cli.flags import STARTS, parse_flags
from common.cli.help import Help
from common.errors import UsageError
from common.protocols import RunConfig
from common.run import run_folder, summaries
from common.run.verdict import read_expected
from common.settings import Config


def split(argv: Sequence[str], known: Collection[str]) -> tuple[str | None, Sequence[str]]:
    """Return the command, if the first word is one, and the other words."""
    if not argv or argv[0].startswith("-"):
        return None, argv
    if argv[0] not in known:
        names = ", ".join([*known, "compare"])
        raise UsageError(f"unknown command {argv[0]!r}. Use one of: {names}.")
    return argv[0], argv[1:]


def program(script: str | None) -> tuple[str, ...]:
    """Return the words that the user typed before the command; `script` is the reference's."""
    return ("python", script) if script else tuple(summaries.program().split())


def read_flags(
    schema: type,
    manual: Help,
    argv: Sequence[str],
    script: str | None,
    command: str,
    groups: Collection[str],
) -> tuple[dict[str, Any], list[Path]]:
    """Return a command's flags and its files, or exit after --help or --version."""
    if list(argv[-1:]) == ["--version"]:  # with a value, it is a flag of the FixRes reference
        print(manual.version())
        raise SystemExit(0)
    usage = " ".join(program(script)) + ("" if script else " [COMMAND]") + " [flags]"
    opening = manual.opening(summaries.program(), command)
    flags, words = parse_flags(schema, argv, usage, opening, groups, manual.main_flags.split())
    if words and command != "predict":
        raise UsageError(f"unexpected argument {words[0]!r}. A folder of data goes after --data.")
    return flags, [Path(word) for word in words]


def recipe_under(
    flags: Mapping[str, Any],
    app: Path,
    complete: Callable[[dict[str, Any]], Any],
    trains: bool,
    read: Callable[[type, Path], dict[str, Any]] = recipes.read_recipe,
) -> dict[str, Any]:
    """Return the settings of --recipe, for `flags` to override. `complete` builds a config."""
    if not flags.get("recipe"):
        return {}
    path = recipes.find_recipe(flags["recipe"], app / "recipes")
    written = read(type(complete({})), path)
    recipe = {"name": path.stem} | {name: v for name, v in written.items() if v is not None}
    if "recipe" in recipe:
        raise UsageError(f"{path}: a recipe cannot name another. Copy its lines instead.")
    block = recipe.pop("expected", None)
    recipe["expected"] = read_expected(block, complete({"replicas": 1} | recipe), path)
    # What a flag chooses in one way, the recipe must not also choose in another.
    dropped = [
        name for ways in (STARTS, ("data", "dataset")) if flags.keys() & ways for name in ways
    ]
    if not trains and not run_folder.stored_settings(path.parent, app.name, "eval"):
        dropped += [*STARTS, "report_file"]  # they are about the training, not its result
    return {name: value for name, value in recipe.items() if name not in dropped}


def configure(schema: type[Config], values: Mapping[str, Any]) -> Config:
    given = {name: value for name, value in values.items() if name != "recipe"}
    if given.get("data"):
        given["dataset"] = None
    if given.get("pretrained") and os.path.exists(file := os.path.expanduser(given["pretrained"])):
        given["pretrained"] = os.path.abspath(file)
    fields: dict[str, Any] = {**given, "given": frozenset(given)}
    return schema(**fields)


def weight_flags(config: RunConfig) -> list[str]:
    """Return those flags that name weights and were given."""
    return [settings.flag(name) for name in STARTS if getattr(config, name, None)]


def calibration_problems(
    command: str, config: RunConfig, flags: Mapping[str, Any]
) -> dict[str, object]:
    """Return the rule that export reads data only for --int8, for `settings.refuse`."""
    is_unused = command == "export" and not flags.get("int8")
    return {
        f"{settings.flag(name)} has no effect on export without --int8": is_unused
        for name, rule in settings.rules(config).items()
        if name in flags and rule.group == "data"
    }


def output_folder(config: RunConfig) -> Path:
    return Path(config.out or Path("runs", config.name)).absolute()


def with_weights_to_read(command: str, config: Config, flags: Mapping[str, Any]) -> Config:
    """Decide what a command reads: the named weights, or else the run of --out or the recipe."""
    if weight_flags(config):
        return dataclasses.replace(config, out=flags.get("out"))
    if not {"out", "recipe"} & flags.keys():
        other = " or --pretrained" if hasattr(config, "pretrained") else ""
        raise UsageError(f"{command} needs --checkpoint (such as runs/demo){other}.")
    return dataclasses.replace(config, checkpoint=output_folder(config), out=None)


def export_folder(config: RunConfig, weights: Path, manifest: Mapping[str, Any]) -> Path:
    """Return export/ in --out; else in the run or checkpoint that was named; else under runs/."""
    home = Path("runs", Path(getattr(config, "pretrained", None) or weights).name).absolute()
    if manifest and config.checkpoint:
        is_run = run_folder.stored_settings(config.checkpoint, manifest["app"]) is not None
        home = config.checkpoint if is_run else weights.parent
    return Path(config.out or home) / run_folder.EXPORT
