"""What the apps' command lines share: the command, the recipe and where results go."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from common import settings
from common.cli import recipes
from common.cli.flags import parse_flags
from common.cli.help import Help
from common.errors import UsageError
from common.manifests import Manifest
from common.protocols import RunConfig
from common.run import run_folder, summaries
from common.run.verdict import read_expected
from common.settings import Config


def split_command(argv: Sequence[str], known: Collection[str]) -> tuple[str | None, Sequence[str]]:
    """Return the command, or None if `argv` starts with a flag, and the other words.

    `known` has the app's commands. Any other first word is refused.
    """
    if not argv or argv[0].startswith("-"):
        return None, argv
    if argv[0] not in known:
        names = ", ".join(dict.fromkeys([*known, "fetch", "compare", "clear-cache"]))
        raise UsageError(f"unknown command {argv[0]!r}. Use one of: {names}.")
    return argv[0], argv[1:]


def get_program_words(script: str | None) -> tuple[str, ...]:
    """Return the words that the user typed before the command, such as `bash run.sh`.

    `script` is the name of the script, such as main.py, if the app was started through one that
    imitates the reference implementation's.
    """
    return ("python", script) if script else tuple(summaries.find_program_name().split())


def read_flags(
    schema: type,
    manual: Help,
    argv: Sequence[str],
    script: str | None,
    command: str,
    groups: Collection[str],
) -> tuple[dict[str, Any], list[Path]]:
    """Return a command's flags and its files, or exit after --help or --version.

    `schema` is the app's dataclass of settings, and `groups` are the groups of flags that the
    `command` takes. `script` is as for `get_program_words`. Only predict takes files.
    """
    # It must be the last word, since an app may also have a setting --version that takes a value.
    if list(argv[-1:]) == ["--version"]:
        print(manual.format_version())
        raise SystemExit(0)
    program = " ".join(get_program_words(script))
    usage = f"{program} [flags]" if script else f"{program} [COMMAND] [flags]"
    opening = manual.format_opening(summaries.find_program_name(), command)
    main_flags = manual.main_flags.split()
    flags, words = parse_flags(schema, argv, usage, opening, groups, main_flags, manual.titles)
    if words and command != "predict":
        raise UsageError(
            f"unexpected argument {words[0]!r}. A folder of data goes after --data, and the values "
            "of a list are joined by commas, without spaces."
        )
    return flags, [Path(word) for word in words]


def load_recipe(
    flags: Mapping[str, Any],
    app: Path,
    configure: Callable[..., Any],
    read: Callable[[type, Path], dict[str, Any]] = recipes.read_recipe,
    *,
    trains: bool,
) -> dict[str, Any]:
    """Return the settings of the recipe that --recipe names, for `flags` to override.

    `app` is the app's folder. `configure` is the app's function that builds a config: without
    arguments it gives the defaults. `read` reads a recipe's file for a dataclass of settings.
    `trains` says whether the command is a training; if not, the recipe's starting weights and log
    file are dropped, unless the recipe is the config.yaml of an earlier evaluation.
    """
    if not flags.get("recipe"):
        return {}
    path = recipes.find_recipe(flags["recipe"], app / "recipes")
    schema = type(configure())
    written = {name: value for name, value in read(schema, path).items() if value is not None}
    if "recipe" in written:
        raise UsageError(f"{path}: a recipe cannot name another. Copy its lines instead.")
    recipe = {"name": path.stem} | written
    # A recipe's `expected` block states the scores that a run of it should reach.
    expected_block = recipe.pop("expected", None)
    # The expected scores hold for the recipe alone, which is for one replica unless it says so.
    recipe_config = configure(recipe={"replicas": 1} | recipe)
    recipe["expected"] = read_expected(expected_block, recipe_config, path)

    weight_settings = [
        name for name, rule in settings.get_rules(schema).items() if rule.names_weights
    ]
    dropped: list[str] = []
    # Several settings can name the starting weights, and two can name the data.
    for alternatives in (weight_settings, ["data", "dataset"]):
        # What a flag chooses in one way, the recipe must not also choose in another.
        if any(name in flags for name in alternatives):
            dropped += alternatives
    if not trains and not run_folder.read_settings(path.parent, app.name, "eval"):
        dropped += [*weight_settings, "report_file"]  # they are about the training, not its result
    return {name: value for name, value in recipe.items() if name not in dropped}


def configure(schema: type[Config], **offers: Mapping[str, Any]) -> Config:
    """Build a config of the dataclass `schema` from the settings that several sources offer.

    Each keyword names a source, such as `recipe` or `flags`, and has its values by setting.
    `settings.resolve` decides which source wins.
    """
    config_class: Any = schema
    # `expected` has the scores that the recipe should reach. It is no setting, so it is set here.
    config: Config = config_class(expected=offers.get("recipe", {}).get("expected"))
    for origin, offered in offers.items():
        values = {name: value for name, value in offered.items() if name != "recipe"}
        if values.get("data"):
            values["dataset"] = None  # a folder of data takes the place of a named data set
        config = settings.resolve(config, **{origin: values})
    return config


def choose_output_folder(config: RunConfig) -> Path:
    """Return --out, or else the folder under runs/ that has the run's name."""
    return Path(config.out or Path("runs", config.name)).absolute()


def resolve_weights(command: str, config: Config, flags: Mapping[str, Any]) -> Config:
    """Return the config with the weights that a command such as eval is to read.

    If a setting names weights, they are used, and `out` is kept only if a flag gave it. Otherwise
    the weights are those of the run that --out or --recipe points to, and `out` is cleared.
    """
    if settings.get_starting_weights(config):
        return dataclasses.replace(config, out=flags.get("out"))
    if not {"out", "recipe"} & flags.keys():
        raise UsageError(f"{command} needs weights, such as --checkpoint runs/demo.")
    return dataclasses.replace(config, checkpoint=choose_output_folder(config), out=None)


def choose_export_folder(config: RunConfig, weights: Path, manifest: Manifest | None) -> Path:
    """Return the folder into which the export command writes the file `weights`.

    It is export/ in --out, if that is given; else in the run or checkpoint that --checkpoint names;
    else in a folder under runs/ that is named after the weights. `manifest` is None for weights
    that come without one.
    """
    if config.out:
        parent = Path(config.out)
    elif manifest and config.checkpoint:
        is_run = run_folder.read_settings(config.checkpoint, manifest.app) is not None
        parent = config.checkpoint if is_run else weights.parent
    elif config.checkpoint:
        parent = Path("runs", weights.name).absolute()
    else:
        # The weights were named by another flag than --checkpoint, or by none.
        named_weights = next(iter(settings.get_starting_weights(config).values()), weights)
        parent = Path("runs", Path(named_weights).name).absolute()
    return parent / run_folder.EXPORT
