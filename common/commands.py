"""What the apps' command lines mean alike: the command, the recipe and where results go."""

import dataclasses
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from common import runs, settings
from common.errors import UsageError
from common.settings import Config
from common.verdict import read_expected

STARTS = ("checkpoint", "pretrained", "from_checkpoint", "pre_trained")  # ways to name weights


def split(argv: Sequence[str], known: Collection[str]) -> tuple[str | None, Sequence[str]]:
    """The command, if the first word is one, and the other words."""
    if not argv or argv[0].startswith("-"):
        return None, argv
    if argv[0] not in known:
        raise UsageError(f"unknown command {argv[0]!r}. Use one of: {', '.join(known)}.")
    return argv[0], argv[1:]


def recipe_under(
    flags: Mapping[str, Any],
    app: Path,
    complete: Callable[[dict[str, Any]], Any],
    trains: bool,
    read: Callable[[type, Path], dict[str, Any]] = settings.read_recipe,
) -> dict[str, Any]:
    """The settings of --recipe that go under `flags`. `complete` makes a configuration."""
    if not flags.get("recipe"):
        return {}
    path = settings.find_recipe(flags["recipe"], app / "recipes")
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
    if not trains and not runs.stored_settings(path.parent, app.name, "eval"):
        dropped += [*STARTS, "report_file"]  # they are about the training, not its result
    return {name: value for name, value in recipe.items() if name not in dropped}


def configure(schema: type[Config], values: Mapping[str, Any]) -> Config:
    given = {name: value for name, value in values.items() if name != "recipe"}
    if given.get("data"):
        given["dataset"] = None
    if given.get("pretrained") and os.path.isfile(file := os.path.expanduser(given["pretrained"])):
        given["pretrained"] = os.path.abspath(file)
    config: Config = schema(**given, given=frozenset(given))
    return config


def starts(config: Any) -> list[str]:
    """The flags that name weights."""
    return [settings.flag(name) for name in STARTS if getattr(config, name, None)]


def run_folder(config: Any) -> Path:
    return Path(config.out or Path("runs", config.name)).absolute()


def reading_weights(command: str, config: Config, flags: Mapping[str, Any]) -> Config:
    """With named weights, --out is for results; without, it or the recipe names the run to read."""
    if starts(config):
        return dataclasses.replace(config, out=flags.get("out"))
    if not {"out", "recipe"} & flags.keys():
        other = " or --pretrained" if hasattr(config, "pretrained") else ""
        raise UsageError(f"{command} needs --checkpoint (such as runs/demo){other}.")
    return dataclasses.replace(config, checkpoint=run_folder(config), out=None)


def export_folder(config: Any, weights: Path, manifest: Mapping[str, Any]) -> Path:
    """In --out; else in the run or the one checkpoint that was named; else in runs/."""
    home = Path("runs", Path(getattr(config, "pretrained", None) or weights).name).absolute()
    if manifest:
        is_run = runs.stored_settings(config.checkpoint, manifest["app"]) is not None
        home = config.checkpoint if is_run else weights.parent
    return Path(config.out or home) / runs.EXPORT


def refuse(problems: Mapping[str, object]) -> None:
    """Raise with every message whose condition holds."""
    if found := [message for message, applies in problems.items() if applies]:
        raise UsageError(".\n".join(found) + ".")
