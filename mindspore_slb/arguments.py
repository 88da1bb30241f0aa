"""From a command line to a checked configuration: flags over the recipe over the defaults.

`script` is None under the app's own commands. Otherwise it is the entry script of the reference,
Huawei's SLB example, that was called: train.py, eval.py or export.py.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from common import checkpoints, settings, upgrade
from common.cli import command_line
from common.cli.help import Help
from common.deploy.classifier_part import ClassifierPart, is_classifier
from common.errors import UsageError, raise_problems
from common.images import options
from mindspore_slb import APP, FOLDER, PACKAGES, flag_checks, reference_files
from mindspore_slb.config import ARCHITECTURES, Config, choose_search_defaults

_HELP = Help(
    FOLDER,
    PACKAGES,
    summary="Train ResNets with 1-, 2- or 4-bit weights on MindSpore, and pack them at that size.",
    examples=[
        "",
        "train --recipe own-data --data CLASS_FOLDERS --quant-type W2",
        "train --recipe cifar10-short --quant-type W2",
    ],
    commands={
        **options.COMMANDS,
        "export": "write the packed file, MindIR, and ONNX in float and in integers",
        "benchmark": "time training; with --checkpoint, the exported files",
    },
    main_flags="recipe data out checkpoint pretrained quant_type model image_size "
    "epochs batch_size lr device nproc",
)

# The groups of settings whose flags each command takes. config.py gives each setting its group.
_BASIC = "recipe output input device"
GROUPS = {
    "train": f"{_BASIC} data weights network training transfer form search saving processes",
    "eval": f"{_BASIC} data weights reading network processes evaluation",
    "export": "recipe output device weights reading network export calibration data",
    "predict": f"{_BASIC} weights reading",
    "benchmark": "recipe input device data weights network form processes speed profiling",
    "doctor": "recipe input device data weights",
}


class Arguments(NamedTuple):
    command: str
    config: Config
    files: list[Path]  # to predict


def read(argv: Sequence[str], script: str | None = None) -> Arguments:
    """Read a command line, and the recipe that it names."""
    if script:
        named_command: str | None = Path(script).stem
        words = argv
    else:
        named_command, words = command_line.split_command(argv, [*GROUPS, "prepare"])
    command = named_command or "train"
    groups = _list_groups(command, script)
    unused_flags: list[str] = []
    if script:
        words, unused_flags = reference_files.drop_unused_flags(words, groups)

    flags, files = command_line.read_flags(Config, _HELP, words, script, command, groups)
    raise_problems(options.find_calibration_problems(command, Config(), flags))
    if command == "train" and ("pretrained" in flags or "teacher" in flags):
        flags.setdefault("recipe", "own-data")  # the reference's defaults would wreck the weights
    # A command line that names no command, recipe or data trains the demo.
    if not named_command and "recipe" not in flags and "data" not in flags:
        flags["recipe"] = "demo"
    flags = reference_files.translate_dataset(flags)

    recipe = _load_recipe(flags, command, script)
    config = replace(
        configure(flags=flags, recipe=recipe),
        unused=(*recipe.get("unused", ()), *unused_flags),
        command=(*command_line.get_program_words(script), *argv),
    )
    config = _choose_paths(config, command, flags, script)
    flag_checks.check(config, command, flags)
    return Arguments(command, config, files)


def configure(**values_by_origin: dict[str, Any]) -> Config:
    """Build a config from the values of `flags` and of a `recipe`, and add what they imply."""
    translated = {
        origin: reference_files.translate_checkpoint(values)
        for origin, values in values_by_origin.items()
    }
    config = command_line.configure(Config, **translated)
    # `origins` lists the settings that a flag or the recipe has given. `settings.resolve` sets an
    # `implied` value only where they have given none.
    if "image_size" in config.origins:
        config = settings.resolve(config, implied={"eval_image_size": config.image_size})
    # --run-distribute with --device-num is the reference's way to say --nproc.
    if config.run_distribute:
        config = settings.resolve(config, implied={"nproc": config.device_num})
    config = replace(config, checkpoint_path=os.path.normpath(config.checkpoint_path))
    if config.pretrained and not config.teacher:
        path = Path(config.pretrained).expanduser()
        if _is_export_of_other_architecture(path):
            # This app cannot load that network, so it becomes the teacher. The student starts from
            # the hub's weights for --model, which is what "auto" names.
            config = settings.overrule(config, implied={"teacher": path, "pretrained": "auto"})
    config = options.resolve_pretrained(config)
    return settings.resolve(config, fallback=choose_search_defaults(config))


def _list_groups(command: str, script: str | None) -> list[str]:
    """Return the groups of settings whose flags the command takes."""
    groups = GROUPS[command].split()
    if script == "export.py":  # it reads no data, and passes over the keys that name some
        return [group for group in groups if group not in ("calibration", "data")]
    return groups


def _load_recipe(flags: dict[str, Any], command: str, script: str | None) -> dict[str, Any]:
    """Return the values that the recipe gives this command, or {} if the flags name none."""
    recipe = command_line.load_recipe(
        flags, FOLDER, configure, reference_files.read_recipe, trains=command == "train"
    )
    if "image_size" in flags:
        recipe.pop("eval_image_size", None)  # so that it follows the flag
    return reference_files.drop_keys_of_other_scripts(recipe, command, script)


def _is_export_of_other_architecture(path: Path) -> bool:
    """Return whether `path` holds another app's classifier that is no ResNet-18, -34 or -50."""
    manifest = checkpoints.find_manifest(path) if path.is_dir() else None
    if manifest is None or manifest.app == APP or not is_classifier(manifest):
        return False
    if upgrade.lacks_rules_for(manifest.stored):
        raise UsageError(
            f"{path} is of an earlier release of {manifest.app}, whose folder is not beside "
            "common/. Put it there, or export the run again with that app."
        )
    # Heads are further classifiers on top of the backbone, which a plain ResNet cannot reproduce.
    if manifest.read_part(ClassifierPart).has_heads:
        return True
    architecture = ARCHITECTURES.get(manifest.network["model"].lower())
    # Of this app's networks, just those three have ImageNet's large stem.
    return architecture is None or not architecture.has_large_stem


def _choose_paths(
    config: Config, command: str, flags: dict[str, Any], script: str | None
) -> Config:
    """Decide which weights the command reads, and where its results go."""
    if command == "train":
        return replace(config, out=command_line.choose_output_folder(config))
    if command in ("benchmark", "doctor"):
        return config
    if script == "export.py" and not config.file_name:
        config = replace(config, file_name=Path(config.model).absolute())
    if script and config.checkpoint:
        # In the reference, output_path is the training's folder, and other scripts leave it alone.
        flags = {name: value for name, value in flags.items() if name != "out"}
    return command_line.resolve_weights(command, config, flags)
