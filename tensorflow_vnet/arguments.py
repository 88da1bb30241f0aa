"""From a command line to a checked configuration: flags over the recipe over the defaults.

The *reference* is NVIDIA's V-Net for TensorFlow, whose scripts and flags this app also offers.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from common import settings
from common.cli import command_line, recipes
from common.cli.help import Help
from common.errors import UsageError
from common.settings import flag
from tensorflow_vnet import FOLDER, PACKAGES, flag_checks, upgrade
from tensorflow_vnet.config import Config

_HELP = Help(
    FOLDER,
    PACKAGES,
    summary="V-Net: segment 3-D medical images.",
    examples=[
        "",
        "train --recipe auto --data Task04_Hippocampus",
        "train --recipe auto --images SCANS --masks MASKS",
    ],
    commands={
        "export": "write a SavedModel and ONNX",
        "predict": "write a mask for each scan in FILE_OR_FOLDER...",
    },
    main_flags="recipe data images masks out checkpoint fold budget "
    "epochs batch_size base_lr device nproc",
    titles={
        "fixed": "settings with one choice",
        "misfits": "unusual scans",
        "channels": "channels, where no dataset.json names them",
        "masks": "what is written",
        "pairs": "data without a dataset.json",
        "step": "loss, optimiser and augmentation",
    },
)

_RUNNING = "recipe input device engine data pairs channels grid network plan speed log processes"
# The groups of settings that each command, and each of the reference's scripts, has flags for.
GROUPS = {
    "train": f"{_RUNNING} output weights split training schedule step scores fixed",
    "eval": f"{_RUNNING} output weights ensemble misfits predictions split scores",
    "export": "recipe output weights grid network plan export",
    "predict": "recipe output input device weights ensemble misfits masks channels grid network "
    "plan speed",
    "benchmark": f"{_RUNNING} step benchmark profiling",
    "doctor": "recipe input device engine data pairs channels weights split grid network plan",
}
_SCRIPTS = {
    "main.py": f"{GROUPS['train']} benchmark main.py misfits",
    "export.py": f"{GROUPS['export']} data speed export.py",
}
# The reference's defaults where ours differ. main.py without a recipe has these.
_REFERENCE_DEFAULTS: dict[str, Any] = {
    "train_split": 1.0,
    "shuffle_split": False,
    "gradient_clipping": "none",
}
_COMMAND_BY_MODE = {"predict": "predict", "evaluate": "eval"}  # the other modes train
_DATA_SETTINGS = ("data", "dataset", "images", "masks")
# A window centred above this many Hounsfield units was chosen for CT that has 1024 added.
_OFFSET_WINDOW_CENTRE = 600


class Request(NamedTuple):
    command: str
    config: Config
    files: list[Path]
    unused: list[str]  # flags that only tune what this command does not do


def read(argv: Sequence[str], script: str | None = None) -> Request:
    """Return the command, the config and the files that a command line asks for.

    `script` is "main.py" or "export.py" if the user started one of the reference's scripts.
    """
    if script:
        named_command = None
        words = argv
        groups = _SCRIPTS[script].split()
    else:
        named_command, words = command_line.split_command(argv, GROUPS)
        groups = GROUPS[named_command or "train"].split()
    command = named_command or "train"
    # `flags` has only the settings that the command line gave, and `groups` limits which it may.
    flags, files = command_line.read_flags(Config, _HELP, words, script, command, groups)
    if script:
        command = _choose_script_command(script, flags)
    elif not named_command and flags.keys().isdisjoint({"recipe", "data", "images"}):
        flags["recipe"] = "demo"

    recipe = command_line.load_recipe(
        flags, FOLDER, configure, _read_recipe, trains=command == "train"
    )
    recipe = _drop_overridden(recipe, flags, groups)
    fallback = _REFERENCE_DEFAULTS if script == "main.py" and "recipe" not in flags else {}
    config = configure(flags=flags, recipe=recipe, fallback=fallback)
    config = replace(config, command=(*command_line.get_program_words(script), *argv))
    if command == "train":
        config = replace(config, out=command_line.choose_output_folder(config))
    elif config.predictions:
        # Finished masks are scored, so there is no run, and a recipe's --out is not used.
        config = replace(config, out=flags.get("out"))
    elif command not in ("benchmark", "doctor"):
        config = command_line.resolve_weights(command, config, flags)

    if command in ("train", "benchmark") and not (config.checkpoint or config.uses_patches):
        config.check_network()  # otherwise once the checkpoint or the plan has given its settings
    flag_checks.check(config, command, flags)
    return Request(command, config, files, _describe_unused(config, flags, script))


def _read_recipe(schema: type, path: Path) -> dict[str, Any]:
    """Return a recipe's settings. It may be the config.yaml of an earlier release's run."""
    return recipes.convert_settings(schema, upgrade.upgrade_recipe(recipes.read_yaml(path)), path)


def _choose_script_command(script: str, flags: dict[str, Any]) -> str:
    """Return the command that does what the reference's script would do with these flags."""
    if script == "export.py":
        return "export"
    if not flags.get("exec_mode"):
        raise UsageError("main.py needs --exec_mode. See --help.")
    if flags.get("benchmark"):
        return "benchmark"
    return _COMMAND_BY_MODE.get(flags["exec_mode"], "train")


def _drop_overridden(
    recipe: dict[str, Any], flags: dict[str, Any], groups: list[str]
) -> dict[str, Any]:
    """Return the recipe without the settings that the command lacks or that the flags replace.

    `groups` names the groups of settings that the command has flags for.
    """
    # Only main.py's own flags may set these two.
    dropped = ["exec_mode", "benchmark"]
    if "engine" not in groups:
        dropped.append("engine")
    if any(name in flags for name in _DATA_SETTINGS):
        dropped += _DATA_SETTINGS
    if "labels" in flags or "names_file" in flags:
        dropped += ["labels", "names_file"]
    # Only eval has --predictions. Weights trained on patches know which cases they held out.
    is_evaluation = "predictions" in groups
    run_knows_split = is_evaluation and recipe.get("fit") == "patch"
    if "train_split" in flags or run_knows_split:
        dropped.append("fold")
    return {name: value for name, value in recipe.items() if name not in dropped}


def configure(**offers: dict[str, Any]) -> Config:
    """Return the config made of the given settings, with the settings that these imply.

    Each keyword is an origin, such as `flags` or `recipe`, and holds the values from that origin.
    """
    config = command_line.configure(Config, **offers)
    # `origins` lists the settings that somebody gave. A window this high expects CT with 1024
    # added, so that offset must not be subtracted.
    if "ct_window" in config.origins and sum(config.ct_window) / 2 > _OFFSET_WINDOW_CENTRE:
        config = settings.resolve(config, implied={"correct_ct": False})
    return config


def _describe_unused(config: Config, flags: dict[str, Any], script: str | None) -> list[str]:
    """Return a line for each flag that is accepted, as in the reference, but has no effect."""
    reasons = {}
    # `script` is "main.py" or "export.py" if the user started one of those, and else None.
    if script == "export.py":
        reasons = dict.fromkeys(("data", "use_amp", "use_xla"), "an export is plain float32")
    elif script and not config.benchmark:
        reasons["warmup_steps"] = "it is for --benchmark"
    if not config.shuffle_split:
        reasons["split_seed"] = "cases are split in file order, unless --shuffle-split is given"
    return [f"Unused: {flag(name)}; {reason}." for name, reason in reasons.items() if name in flags]
