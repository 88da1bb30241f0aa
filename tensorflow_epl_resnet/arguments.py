"""From a command line to a checked configuration: flags, the recipe, EPL_* variables, defaults."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import settings
from common.cli import command_line
from common.cli.help import Help
from common.images import options
from common.images.tuning import flag_checks
from common.settings import flag
from tensorflow_epl_resnet import FOLDER, PACKAGES
from tensorflow_epl_resnet.config import ARCHITECTURES, EPL_KEYS, Config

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

_RUNNING = "recipe output input device"
_STEP = "network size optimiser split switches processes"
GROUPS = {
    "train": f"{_RUNNING} data weights training transfer regularisation {_STEP}",
    "eval": f"{_RUNNING} data weights network split processes evaluation",
    "export": "recipe output weights network calibration data",
    "predict": f"{_RUNNING} weights",
    "benchmark": f"recipe input device data speed {_STEP} profiling",
    "doctor": "recipe input device data weights",
}
_MOCK = f"input device mock {_STEP}"
_SWITCHES: dict[str, dict[str, Any]] = {
    "gc": {"gradient_checkpoint_type": "auto"},
    "zero": {"zero_level": "v1"},
    "amp": {"amp_level": "o1", "amp_loss_scale": "10000", "amp_debug_log": True},
}


def read(argv: Sequence[str], script: str | None = None) -> tuple[str, Config, list[Path]]:
    """Return the command, its config and its files. A script without data has the command mock."""
    named, rest = (None, argv) if script else command_line.split_command(argv, [*GROUPS, "prepare"])
    has_data = any(re.match("--(data|dataset|recipe)(=|$)", word) for word in argv)
    command = named or ("train" if has_data or not script else "mock")
    groups = GROUPS.get(command, _MOCK).split()
    rest = [re.sub("^--no(gc|zero|amp|split)$", r"--\1=false", word) for word in rest]  # as absl
    rest = _with_eval_split(rest)
    flags, files = command_line.read_flags(Config, _HELP, rest, script, command, groups)
    if not (named or script or has_data):
        flags["recipe"] = "demo"
    recipe = command_line.load_recipe(flags, FOLDER, configure, trains=command == "train")
    config = configure(
        flags=flags,
        recipe=recipe,
        environment=_from_variables() if "switches" in groups else {},
        implied={"split": True} if script == "resnet_split.py" else {},
    )
    config = dataclasses.replace(config, command=(*command_line.get_program_words(script), *argv))
    if command == "train":
        config = dataclasses.replace(config, out=command_line.choose_output_folder(config))
    elif command in ("eval", "export", "predict"):
        config = command_line.resolve_weights(command, config, flags)
    _check(config, command, flags)
    return command, config, files


def _with_eval_split(words: list[str]) -> list[str]:
    """Take `--split test` as the other apps do. Alone, --split divides the classifier."""
    names = "|".join(settings.get_rules(Config)["eval_split"].choices)
    line = re.sub(f"(?<![^\0])--split(?=[=\0]({names})(\0|$))", "--eval-split", "\0".join(words))
    return line.split("\0") if words else []


def _from_variables() -> dict[str, Any]:
    """They become settings, so that the run's folder records them."""
    names = {"EPL_" + key.replace(".", "_").upper(): key.replace(".", "_") for key in EPL_KEYS}
    return {
        name: settings.convert(Config, name, os.environ[variable], variable)
        for variable, name in names.items()
        if variable in os.environ
    }


def _spelled_out(values: dict[str, Any]) -> dict[str, Any]:
    """With the keys that --gc, --zero and --amp stand for, in place of those three."""
    meant: dict[str, Any] = {}
    for switch, keys in _SWITCHES.items():
        if switch in values:
            meant |= keys if values[switch] else {name: getattr(Config, name) for name in keys}
    return meant | {name: value for name, value in values.items() if name not in _SWITCHES}


def configure(**offers: dict[str, Any]) -> Config:
    spelled = {origin: _spelled_out(values) for origin, values in offers.items()}
    return options.resolve_pretrained(command_line.configure(Config, **spelled))


def _check(config: Config, command: str, flags: dict[str, Any]) -> None:
    low, high = config.crop_scale
    parts = config.pipeline_num_micro_batch
    starts = settings.get_starting_weights(config)
    problems: dict[str, object] = {
        f"{' and '.join(starts)} exclude each other. Give one": len(starts) > 1,
        f"--pretrained only starts a training here. Give {command} a --checkpoint": (
            "pretrained" in flags and command != "train"
        ),
        "--split needs a trained stage besides the classifier. Lower --frozen-stages": (
            config.split and config.frozen_stages >= len(ARCHITECTURES[config.model].units)
        ),
        "--device npu: this app runs on cpu or cuda": config.device == "npu",
        "train needs --data DIR, or a --recipe that names its data": (
            command == "train" and not (config.data or config.dataset)
        ),
        f"--crop-scale is low,high; not {low},{high}": low > high,
        f"--batch-size {config.batch_size} cannot be divided into {parts} micro-batches": (
            command in ("train", "mock", "benchmark") and config.batch_size % parts
        ),
        "--pipeline-num-stages has no effect without --auto-auto-parallel true": (
            config.stages > 1 and not config.auto_auto_parallel
        ),
        "a pipeline's stages cannot be combined with --split": config.stages > 1 and config.split,
        "a pipeline's stages cannot be combined with --zero": config.stages > 1
        and config.zero_level,
        "--rows are switches, and --compare of a pipeline has its schedules instead": (
            config.stages > 1 and config.rows
        ),
        "--profile traces one network. Leave out --compare": config.compare and config.profile,
        "--compare runs on one machine. Leave out --nnodes": config.compare and config.nnodes,
    }
    needs = {
        "amp_loss_scale": ("--amp", config.amp_level),
        "amp_debug_log": ("--amp", config.amp_level),
        "amp_dtype": ("--amp", config.amp_level),
        "communication_fp16_scale": ("--communication-fp16", config.communication_fp16),
        "pipeline_strategy": ("--pipeline-num-stages", config.stages > 1),
        "rows": ("--compare", config.compare),
    }
    for name, (other, is_on) in needs.items():
        problems[f"{flag(name)} has no effect without {other}"] = flags.get(name) and not is_on
    if command == "train":
        problems |= dict.fromkeys(
            flag_checks.find_problems(config, flags, has_weights=bool(starts)), True
        )
    problems |= dict.fromkeys(options.find_calibration_problems(command, config, flags), True)
    settings.refuse(problems)
