"""From a command line to a checked configuration: flags over the recipe over the defaults."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import commands, runs, settings
from common.errors import UsageError
from common.settings import flag
from mindspore_slb import FOLDER, reference_files
from mindspore_slb.config import Config
from mindspore_slb.quant_types import FLOAT, QUANT_TYPES

_ABOUT = """Train ResNets with 1-, 2- or 4-bit weights on MindSpore, and pack them at that size.

commands (each has its own --help):
  (none)     the demo: train, evaluate and export on a generated sample
  train      train, evaluate and export; run it again to resume
  eval       score a checkpoint, an export or a packed file
  export     write the packed file, MindIR and ONNX
  predict    classify FILE_OR_FOLDER... into predictions.jsonl
  benchmark  time the input, the model and both; with --compare, each number of bits
  doctor     check the installation and, with --data, every file;
             doctor --self-test checks that the device computes correctly"""

_RUNNING = "recipe output input device"
GROUPS = {
    "train": f"{_RUNNING} data weights network training search saving processes",
    "eval": f"{_RUNNING} data weights reading network processes",
    "export": "recipe output device weights reading network export",
    "predict": f"{_RUNNING} weights reading",
    "benchmark": "recipe input device data network processes speed",
    "doctor": "recipe input device data weights",
}
_DEVICES = {"GPU": "cuda", "Ascend": "npu"}


def read(argv: Sequence[str], script: str | None = None) -> tuple[str, Config, list[Path]]:
    """The command, its configuration and its files."""
    named, rest = (Path(script).stem, argv) if script else commands.split(argv, GROUPS)
    command = named or "train"
    program = ("python", script) if script else tuple(runs.program().split())
    usage = " ".join(program) + ("" if script else " [COMMAND]") + " [flags]"
    rest, unused = _without_unused(rest, GROUPS[command].split() if script else None)
    flags, words = settings.parse_flags(Config, rest, usage, _ABOUT, GROUPS[command].split())
    if words and command != "predict":
        raise UsageError(f"unexpected argument {words[0]!r}. A folder of images goes after --data.")
    if not (named or {"recipe", "data"} & flags.keys()):
        flags["recipe"] = "demo"
    flags = reference_files.with_transforms(flags)
    is_training = command == "train"
    recipe = commands.recipe_under(flags, FOLDER, _complete, is_training, reference_files.read)
    if "train_image_size" in flags:
        recipe.pop("eval_image_size", None)
    values = _for_command(recipe, command, script) | flags
    values["unused"] = (*recipe.get("unused", ()), *unused)
    config = dataclasses.replace(_complete(values), command=(*program, *argv))
    config = _place(command, config, flags, script)
    _check(config, command, flags)
    return command, config, [Path(word) for word in words]


def _without_unused(argv: Sequence[str], groups: list[str] | None) -> tuple[list[str], list[str]]:
    """The reference's scripts take every key of its file as a flag, also those for the others."""
    if groups is None:
        return list(argv), []
    rules = settings.rules(Config).items()
    others = {a for name, r in rules if r.group not in groups for a in (name, *r.aliases)}
    kept, unused, words = [], [], iter(argv)
    for word in words:
        key, equals, _ = word.removeprefix("--").replace("-", "_").partition("=")
        if not (word.startswith("--") and key in others | reference_files.UNREAD):
            kept.append(word)
            continue
        unused.append(key)
        if not equals and (value := next(words, "")).startswith("--"):
            raise UsageError(f"{word} takes a value, not {value}.")
    return kept, unused


def _for_command(recipe: dict[str, Any], command: str, script: str | None) -> dict[str, Any]:
    """One file serves all of the reference's scripts; each takes its own part."""
    dropped = ["checkpoint_file_path", "height", "width"] if command == "train" else []
    dropped += [] if script == "export.py" else ["file_name"]
    return {name: value for name, value in recipe.items() if name not in dropped}


def _complete(values: dict[str, Any]) -> Config:
    values = dict(values)
    if "train_image_size" in values:
        values.setdefault("eval_image_size", values["train_image_size"])
    if values.get("run_distribute"):
        values.setdefault("nproc", values.get("device_num", 1))
    if values.get("device") in _DEVICES:
        values["device"] = _DEVICES[values["device"]]
    if "checkpoint_path" in values:
        values["checkpoint_path"] = os.path.normpath(values["checkpoint_path"])
    if file := values.pop("checkpoint_file_path", None):
        values.setdefault("checkpoint", file)
    return commands.configure(Config, values)


def _place(command: str, config: Config, flags: dict[str, Any], script: str | None) -> Config:
    """Decide what is read and where results go."""
    if command == "train":
        return dataclasses.replace(config, out=commands.run_folder(config))
    if command in ("benchmark", "doctor"):
        return config
    if script == "export.py" and not config.file_name:
        config = dataclasses.replace(config, file_name=Path(config.net_name).absolute())
    if script and config.checkpoint:  # there output_path is the training's, and is not written
        flags = {name: value for name, value in flags.items() if name != "out"}
    return commands.reading_weights(command, config, flags)


def _check(config: Config, command: str, flags: dict[str, Any]) -> None:
    starts, folder = commands.starts(config), config.checkpoint_path
    problems = {
        f"{' and '.join(starts)} exclude each other. Give one": len(starts) > 1,
        "train needs --data DIR, or a --recipe that names data to download": (
            command == "train" and not (config.data or config.dataset)
        ),
        f"--t-start-time {config.t_start_time} must come before --t-end-time": (
            config.t_start_time >= config.t_end_time
        ),
        f"--checkpoint-path is one folder's name, not {folder}. Its place is --output-path": (
            "/" in folder or folder.startswith(".") or folder in (runs.EXPORT, "tensorboard")
        ),
        "--replicas follows the number of processes here. Use --nproc": "replicas" in flags,
        "--compare times one process. Leave out --nproc": config.compare and config.nproc > 1,
    }
    for name, reason in _without_effect(config).items():
        is_changed = name in flags and flags[name] != getattr(Config, name)
        problems[f"{flag(name)} has no effect {reason}. Leave it out"] = is_changed
    commands.refuse(problems)


def _without_effect(config: Config) -> dict[str, str]:
    """Settings that a recipe may hold for other variants, but that make no sense as a flag."""
    is_float = config.quant_type == FLOAT
    search = [name for name, rule in settings.rules(Config).items() if rule.group == "search"]
    cases = [
        ("with --quant-type float", is_float, [*search, "score_init"]),
        ("without A8", not QUANT_TYPES[config.quant_type].activations, ["act_quant_delay"]),
        (
            "on scores without --score-init conv_init",
            not is_float and config.score_init == "normal",
            ["conv_init"],
        ),
        ("with --t-schedule step", config.t_schedule == "step", ["t_factor"]),
        ("with --t-schedule epoch", config.t_schedule == "epoch", ["t_end_val"]),
        ("without --pre-trained", not config.pre_trained, ["has_trained_epoch"]),
        ("without weights to start from", not commands.starts(config), ["filter_weight"]),
        ("without --file-name", not config.file_name, ["file_format"]),
    ]
    return {name: reason for reason, applies, names in cases if applies for name in names}
