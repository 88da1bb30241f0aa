"""From a command line to a checked configuration: flags, the recipe, EPL_* variables, defaults.

EPL is Alibaba's Easy Parallel Library, and "the reference" is its ResNet example.
"""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common import settings
from common.cli import command_line
from common.cli.help import Help
from common.errors import UsageError
from common.images import options
from common.images.tuning import flag_checks
from common.settings import flag
from tensorflow_epl_resnet import FOLDER, PACKAGES
from tensorflow_epl_resnet.config import (
    ARCHITECTURES,
    EPL_KEYS,
    Config,
    name_epl_setting,
    name_epl_variable,
)

_HELP = Help(
    FOLDER,
    PACKAGES,
    summary="Train ResNets on TensorFlow with ZeRO, gradient checkpointing, "
    "AMP, pipelines and a split classifier.",
    examples=[
        "",
        "train --recipe own-data --data CLASS_FOLDERS",
        "train --recipe imagenette --nproc 2 --zero --gc",
    ],
    commands={**options.COMMANDS, "export": "write a SavedModel and ONNX"},
    main_flags="recipe data out checkpoint model epochs batch_size lr device nproc zero gc amp",
)

# Each setting in config.py belongs to a group, and a command takes the flags of its groups.
_GENERAL_GROUPS = "recipe output input device"
_STEP_GROUPS = "network size optimiser split switches processes"
GROUPS = {
    "train": f"{_GENERAL_GROUPS} data weights training transfer regularisation {_STEP_GROUPS}",
    "eval": f"{_GENERAL_GROUPS} data weights network split processes evaluation",
    "export": "recipe output weights network calibration data",
    "predict": f"{_GENERAL_GROUPS} weights",
    "benchmark": f"recipe input device data speed {_STEP_GROUPS} profiling",
    "doctor": "recipe input device data weights",
}
_MOCK_GROUPS = f"input device mock {_STEP_GROUPS}"

# The settings that the reference's --gc, --zero and --amp stand for.
_SHORTHANDS: dict[str, dict[str, Any]] = {
    "gc": {"gradient_checkpoint_type": "auto"},
    "zero": {"zero_level": "v1"},
    "amp": {"amp_level": "o1", "amp_loss_scale": "10000", "amp_debug_log": True},
}


class Request(NamedTuple):
    command: str
    config: Config
    files: list[Path]  # the inputs of predict


def read(argv: Sequence[str], script: str | None = None) -> Request:
    """Parse and check a command line, and return its command, its config and its input files.

    `script` names the reference's entry script, if that was called and not run.sh. Without a
    command and without data, run.sh trains the demo, and a script runs the command "mock", which
    trains on random images.
    """
    named_command: str | None = None
    words = argv
    if not script:
        named_command, words = command_line.split_command(argv, [*GROUPS, "prepare"])
    has_data = any(re.match("--(data|dataset|recipe)(=|$)", word) for word in argv)
    if named_command:
        command = named_command
    elif script and not has_data:
        command = "mock"
    else:
        command = "train"

    groups = GROUPS.get(command, _MOCK_GROUPS).split()
    words = _rename_split_of_data(_expand_negated_flags(words))
    flags, files = command_line.read_flags(Config, _HELP, words, script, command, groups)
    if not named_command and not script and not has_data:
        flags["recipe"] = "demo"
    recipe = command_line.load_recipe(flags, FOLDER, configure, trains=command == "train")
    config = configure(
        flags=flags,
        recipe=recipe,
        # The group "switches" has the settings that EPL_* variables can give.
        environment=_read_epl_variables() if "switches" in groups else {},
        implied={"split": True} if script == "resnet_split.py" else {},
    )
    config = dataclasses.replace(config, command=(*command_line.get_program_words(script), *argv))
    if command == "train":
        config = dataclasses.replace(config, out=command_line.choose_output_folder(config))
    elif command in ("eval", "export", "predict"):
        config = command_line.resolve_weights(command, config, flags)
    _check(config, command, flags)
    return Request(command, config, files)


def configure(**values_by_origin: dict[str, Any]) -> Config:
    """Return the config that the settings from several origins give together.

    Each keyword names an origin, such as `flags` or `recipe`, and holds its settings by name.
    """
    expanded = {origin: _expand_shorthands(values) for origin, values in values_by_origin.items()}
    return options.resolve_pretrained(command_line.configure(Config, **expanded))


def _expand_negated_flags(words: Sequence[str]) -> list[str]:
    """Turn --nogc and its like, which the reference's flag parser accepts, into --gc=false."""
    return [re.sub("^--no(gc|zero|amp|split)$", r"--\1=false", word) for word in words]


def _rename_split_of_data(words: Sequence[str]) -> list[str]:
    """Turn `--split test` into `--eval-split test`, so that it means what it does in other apps.

    Without the name of a split after it, --split divides the classifier.
    """
    split_names = settings.get_rules(Config)["eval_split"].choices
    renamed = list(words)
    for index, word in enumerate(words):
        name, equals_sign, value = word.partition("=")
        if not equals_sign and index + 1 < len(words):
            value = words[index + 1]
        if name == "--split" and value in split_names:
            renamed[index] = word.replace("--split", "--eval-split", 1)
    return renamed


def _read_epl_variables() -> dict[str, Any]:
    """Return the EPL_* variables as settings, so that the run's folder records them."""
    values = {}
    for key in EPL_KEYS:
        variable = name_epl_variable(key)
        if variable in os.environ:
            name = name_epl_setting(key)
            values[name] = settings.convert(Config, name, os.environ[variable], variable)
    return values


def _expand_shorthands(values: dict[str, Any]) -> dict[str, Any]:
    """Replace gc, zero and amp by the settings that they stand for, unless those are given too.

    A shorthand that is false sets its settings to their defaults.
    """
    expanded: dict[str, Any] = {}
    for shorthand, meaning in _SHORTHANDS.items():
        if shorthand not in values:
            continue
        if values[shorthand]:
            expanded |= meaning
        else:
            expanded |= {name: getattr(Config, name) for name in meaning}
    other_values = {name: value for name, value in values.items() if name not in _SHORTHANDS}
    return expanded | other_values


def _check(config: Config, command: str, flags: Mapping[str, Any]) -> None:
    """Refuse settings that do not fit together, and name all problems at once."""
    problems = [
        *_find_general_problems(config, command, flags),
        *_find_pipeline_problems(config),
        *_find_flags_without_effect(config, flags),
    ]
    if command == "train":
        has_weights = bool(settings.get_starting_weights(config))
        problems += flag_checks.find_problems(config, flags, has_weights=has_weights)
    problems += options.find_calibration_problems(command, config, flags)
    if problems:
        raise UsageError(".\n".join(problems) + ".")


def _find_general_problems(config: Config, command: str, flags: Mapping[str, Any]) -> list[str]:
    """Return a message for each problem with the weights, data, device, batch or benchmark."""
    problems = []
    starting_weights = settings.get_starting_weights(config)
    if len(starting_weights) > 1:
        problems.append(f"{' and '.join(starting_weights)} exclude each other. Give one")
    if "pretrained" in flags and command != "train":
        problems.append(f"--pretrained only starts a training here. Give {command} a --checkpoint")
    # `units` has an entry for each of the ResNet's stages, so this would freeze them all.
    if config.split and config.frozen_stages >= len(ARCHITECTURES[config.model].units):
        problems.append(
            "--split needs a trained stage besides the classifier. Lower --frozen-stages"
        )
    if config.device == "npu":
        problems.append("--device npu: this app runs on cpu or cuda")
    if command == "train" and not (config.data or config.dataset):
        problems.append("train needs --data DIR, or a --recipe that names its data")
    low, high = config.crop_scale
    if low > high:
        problems.append(f"--crop-scale is low,high; not {low},{high}")
    micro_batches = config.pipeline_num_micro_batch
    if command in ("train", "mock", "benchmark") and config.batch_size % micro_batches:
        problems.append(
            f"--batch-size {config.batch_size} cannot be divided into {micro_batches} micro-batches"
        )
    if config.compare and config.profile:
        problems.append("--profile traces one network. Leave out --compare")
    if config.compare and config.nnodes:
        problems.append("--compare runs on one machine. Leave out --nnodes")
    return problems


def _find_pipeline_problems(config: Config) -> list[str]:
    """Return a message for each setting that does not go with a pipeline of several stages."""
    if config.stages == 1:  # no pipeline
        return []
    problems = []
    if not config.auto_auto_parallel:
        problems.append("--pipeline-num-stages has no effect without --auto-auto-parallel true")
    if config.split:
        problems.append("a pipeline's stages cannot be combined with --split")
    if config.zero_level:
        problems.append("a pipeline's stages cannot be combined with --zero")
    # --rows chooses among the switches that benchmark --compare measures.
    if config.rows:
        problems.append(
            "--rows are switches, and --compare of a pipeline has its schedules instead"
        )
    return problems


def _find_flags_without_effect(config: Config, flags: Mapping[str, Any]) -> list[str]:
    """Return a problem for each given flag that only tunes something that is off."""
    missing_flag_by_setting = {}
    if not config.amp_level:
        for name in ("amp_loss_scale", "amp_debug_log", "amp_dtype"):
            missing_flag_by_setting[name] = "--amp"
    if not config.communication_fp16:
        missing_flag_by_setting["communication_fp16_scale"] = "--communication-fp16"
    if config.stages == 1:
        missing_flag_by_setting["pipeline_strategy"] = "--pipeline-num-stages"
    if not config.compare:
        missing_flag_by_setting["rows"] = "--compare"
    return [
        f"{flag(name)} has no effect without {missing_flag}"
        for name, missing_flag in missing_flag_by_setting.items()
        if flags.get(name)
    ]
