"""From a command line to a checked configuration: flags, the recipe, EPL_* variables, defaults."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import commands, runs, settings
from common.errors import UsageError
from common.settings import flag
from tensorflow_epl_resnet import FOLDER
from tensorflow_epl_resnet.config import EPL_KEYS, Config

_ABOUT = """Train ResNets on TensorFlow with EPL's strategies: replicate, split, ZeRO,
recomputation and AMP.

commands (each has its own --help):
  (none)     the demo: train, evaluate and export on a generated sample
  train      train, evaluate and export; run it again to resume
  eval       score a checkpoint or an export
  export     write a SavedModel
  predict    classify FILE_OR_FOLDER... into predictions.jsonl
  benchmark  time the input, the model and both; with --compare, each switch
  doctor     check the installation and, with --data, every image;
             doctor --self-test checks that the device computes correctly"""

_RUNNING = "recipe output input device"
_STEP = "network size optimiser split switches processes"
GROUPS = {
    "train": f"{_RUNNING} data weights training {_STEP}",
    "eval": f"{_RUNNING} data weights network split processes",
    "export": "recipe output weights network",
    "predict": f"{_RUNNING} weights",
    "benchmark": f"recipe input device data speed {_STEP}",
    "doctor": "recipe input device data weights",
}
_MOCK = f"input device mock {_STEP}"
_SWITCHES: dict[str, dict[str, Any]] = {
    "gc": {"gradient_checkpoint_type": "auto"},
    "zero": {"zero_level": "v1"},
    "amp": {"amp_level": "o1", "amp_loss_scale": "10000", "amp_debug_log": True},
}


def read(argv: Sequence[str], script: str | None = None) -> tuple[str, Config, list[Path]]:
    """The command, its configuration and its files. A script without data has the command mock."""
    named, rest = (None, argv) if script else commands.split(argv, GROUPS)
    has_data = any(re.match("--(data|dataset|recipe)(=|$)", word) for word in argv)
    command = named or ("train" if has_data or not script else "mock")
    program = ("python", script) if script else tuple(runs.program().split())
    usage = " ".join(program) + ("" if script else " [COMMAND]") + " [flags]"
    groups = GROUPS.get(command, _MOCK).split()
    rest = [re.sub("^--no(gc|zero|amp|split)$", r"--\1=false", word) for word in rest]  # as absl
    flags, words = settings.parse_flags(Config, rest, usage, _ABOUT, groups)
    if words and command != "predict":
        raise UsageError(f"unexpected argument {words[0]!r}. A folder of images goes after --data.")
    if not (named or script or has_data):
        flags["recipe"] = "demo"
    recipe = commands.recipe_under(flags, FOLDER, _complete, trains=command == "train")
    values = _from_variables() if "switches" in groups else {}
    values |= {"split": True} if script == "resnet_split.py" else {}
    values |= _spelled_out(recipe) | _spelled_out(flags)
    config = dataclasses.replace(commands.configure(Config, values), command=(*program, *argv))
    if command == "train":
        config = dataclasses.replace(config, out=commands.run_folder(config))
    elif command in ("eval", "export", "predict"):
        config = commands.reading_weights(command, config, flags)
    _check(config, command, flags)
    return command, config, [Path(word) for word in words]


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


def _complete(values: dict[str, Any]) -> Config:
    return commands.configure(Config, _spelled_out(values))


def _check(config: Config, command: str, flags: dict[str, Any]) -> None:
    low, high = config.rand_crop_scale
    parts = config.pipeline_num_micro_batch
    problems = {
        "--device npu: this app runs on cpu or cuda": config.device == "npu",
        "train needs --data DIR, or a --recipe that names its data": (
            command == "train" and not (config.data or config.dataset)
        ),
        f"--rand-crop-scale is low,high; not {low},{high}": low > high,
        f"--batch-size {config.batch_size} cannot be divided into {parts} micro-batches": (
            command in ("train", "mock", "benchmark") and config.batch_size % parts
        ),
        "--compare runs on one machine. Leave out --nnodes": config.compare and config.nnodes,
    }
    needs = {
        "amp_loss_scale": ("--amp", config.amp_level),
        "amp_debug_log": ("--amp", config.amp_level),
        "communication_fp16_scale": ("--communication-fp16", config.communication_fp16),
        "rows": ("--compare", config.compare),
    }
    for name, (other, is_on) in needs.items():
        problems[f"{flag(name)} has no effect without {other}"] = flags.get(name) and not is_on
    commands.refuse(problems)
