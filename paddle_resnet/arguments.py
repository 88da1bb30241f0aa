"""From a command line to a checked configuration: flags over the recipe over the defaults."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import runs, settings
from common.errors import UsageError
from common.settings import flag
from common.verdict import read_expected
from paddle_resnet import APP, FOLDER
from paddle_resnet.config import Config

_ABOUT = """Train, evaluate and export ResNet image classifiers on PaddlePaddle.

commands (each has its own --help):
  (none)     the demo: train, evaluate and export on a generated sample
  train      train, evaluate and export; run it again to resume
  eval       score a checkpoint, an export or pretrained weights
  export     write Paddle's inference format and ONNX
  predict    classify FILE_OR_FOLDER... into predictions.jsonl
  benchmark  time the input, the model and both
  doctor     check the installation and, with --data, every image"""

_RUNNING = "recipe output input device"
GROUPS = {
    "train": f"{_RUNNING} data weights network training precision processes speed log export",
    "eval": f"{_RUNNING} data weights network precision processes log",
    "export": "recipe output weights network export",
    "predict": f"{_RUNNING} weights",
    "benchmark": "recipe input device data network precision processes speed log",
    "doctor": "recipe input device data weights",
}
_STARTS = ("checkpoint", "pretrained", "from_checkpoint")
_NEED_AMP = ("scale_loss", "use_dynamic_loss_scaling", "use_pure_fp16", "dali_output_fp16")
_COMPRESSION = ("asp", "prune_model", "mask_algo", "qat")


def read(argv: Sequence[str], reference: bool = False) -> tuple[str, Config, list[Path]]:
    """The command, its configuration and its files. `reference` is for train.py."""
    named = not reference and bool(argv) and not argv[0].startswith("-")
    command = argv[0] if named else "train"
    if command not in GROUPS:
        raise UsageError(f"unknown command {command!r}. Use one of: {', '.join(GROUPS)}.")
    for word in argv:
        if word.startswith("--") and word[2:].partition("=")[0].replace("-", "_") in _COMPRESSION:
            raise UsageError(f"{word}: this release has no sparsity or quantisation. Leave it out.")
    program = ("python", "train.py") if reference else ("bash", "run.sh")
    usage = " ".join(program) + ("" if reference else " [COMMAND]") + " [flags]"
    groups = GROUPS[command].split()
    flags, words = settings.parse_flags(Config, argv[named:], usage, _ABOUT, groups)
    if words and command != "predict":
        raise UsageError(f"unexpected argument {words[0]!r}. A folder of images goes after --data.")
    if not (named or reference or {"recipe", "data"} & flags.keys()):
        flags["recipe"] = "demo"
    values = _with_recipe(flags, command)
    if reference:
        values = _reference_defaults(values, argv) | values
    config = dataclasses.replace(_complete(values), command=(*program, *argv))
    command, config = _place(command, config, flags)
    _check(config, command)
    return command, config, [Path(word) for word in words]


def _with_recipe(flags: dict[str, Any], command: str) -> dict[str, Any]:
    if not flags.get("recipe"):
        return flags
    path = settings.find_recipe(flags["recipe"], FOLDER / "recipes")
    recipe = {"name": path.stem} | settings.read_recipe(Config, path)
    if recipe.pop("recipe", None):
        raise UsageError(f"{path}: a recipe cannot name another. Copy its lines instead.")
    block = recipe.pop("expected", None)
    recipe = {name: value for name, value in recipe.items() if value is not None}
    recipe["expected"] = read_expected(block, _complete({"replicas": 1} | recipe), path)
    # What a flag chooses in one way, the recipe must not also choose in another.
    overridden: list[str] = []
    for alternatives in (_STARTS, ("data", "dataset"), ("image_shape", "crop_size")):
        if flags.keys() & alternatives:
            overridden += alternatives
    if "image_shape" in overridden:
        size = flags.get("crop_size") or flags["image_shape"][1]
        before = _complete(recipe)
        recipe["resize_short"] = round(before.resize_short * size / before.crop_size)
        flags = {"image_shape": (before.channels, size, size)} | flags
    if command != "train" and not runs.stored_settings(path.parent, APP, "eval"):
        overridden += [*_STARTS, "report_file"]  # they are about the training, not its result
    return {name: value for name, value in recipe.items() if name not in overridden} | flags


def _reference_defaults(values: dict[str, Any], argv: Sequence[str]) -> dict[str, Any]:
    defaults: dict[str, Any] = {"data": Path("/imagenet")} if "dataset" not in values else {}
    if not any(word.partition("=")[0] == "--out" for word in argv):
        places = {"out": "checkpoint", "report_file": "train.json", "inference_dir": "inference"}
        defaults |= {name: Path(place).absolute() for name, place in places.items()}
    if {"crop_size", "image_shape"} & values.keys():
        defaults["resize_short"] = Config.resize_short
    return defaults


def _complete(values: dict[str, Any]) -> Config:
    """Derive the sizes that were left open from the one that was given."""
    values = dict(values)
    if "image_shape" in values:
        values.setdefault("crop_size", values["image_shape"][1])
    if size := values.get("crop_size"):
        values.setdefault("image_shape", (Config.image_shape[0], size, size))
        values.setdefault("resize_short", round(size * Config.resize_short / Config.crop_size))
    if values.get("data"):
        values["dataset"] = None
    if values.get("pretrained") and Path(values["pretrained"]).expanduser().is_file():
        values["pretrained"] = str(Path(values["pretrained"]).expanduser().absolute())
    values.pop("recipe", None)
    return Config(**values, given=frozenset(values))


def _place(command: str, config: Config, flags: dict[str, Any]) -> tuple[str, Config]:
    """Decide what is read and where results go; the reference's scopes become commands."""
    run = config.out or Path("runs", config.name).absolute()
    has_weights = any(getattr(config, name) for name in _STARTS)
    if command == "train" and config.benchmark:
        if config.run_scope == "train_eval":
            raise UsageError("--benchmark needs --run-scope train_only or eval_only.")
        return "time_scope", dataclasses.replace(config, out=None)
    if command == "train" and config.run_scope == "eval_only":
        return "eval", dataclasses.replace(
            config,
            checkpoint=config.checkpoint if has_weights else run,
            out=None,
            inference_dir=flags.get("inference_dir"),
        )
    if command == "train":
        return command, dataclasses.replace(config, out=run)
    if command == "eval":
        config = dataclasses.replace(config, inference_dir=None)
    if has_weights or command in ("benchmark", "doctor"):
        return command, dataclasses.replace(config, out=flags.get("out"))
    if not {"out", "recipe"} & flags.keys():
        raise UsageError(f"{command} needs --checkpoint (such as runs/demo) or --pretrained.")
    return command, dataclasses.replace(config, checkpoint=run, out=None)


def _check(config: Config, command: str) -> None:
    _, height, width = config.image_shape
    starts = [flag(name) for name in _STARTS if getattr(config, name)]
    last_epoch = config.last_epoch_of_checkpoint
    problems = {
        f"--image-shape is C,H,W with 3 or 4 channels, not {config.channels}": (
            config.channels not in (3, 4)
        ),
        f"--image-shape must be square and agree with --crop-size {config.crop_size}": (
            not height == width == config.crop_size >= 8
        ),
        f"--resize-short {config.resize_short} must be at least the crop, {config.crop_size}": (
            config.resize_short < config.crop_size
        ),
        f"{' and '.join(starts)} exclude each other. Give one": len(starts) > 1,
        "--last-epoch-of-checkpoint needs --from-checkpoint": (
            last_epoch and not config.from_checkpoint
        ),
        f"--last-epoch-of-checkpoint takes an epoch or auto, not {last_epoch!r}": (
            last_epoch not in (None, "auto", "-1") and not str(last_epoch).isdecimal()
        ),
        "--freeze-backbone needs weights to freeze: give --pretrained or --checkpoint": (
            config.freeze_backbone and command == "train" and not starts
        ),
        "--model-prefix is a file name, without folders": "/" in config.model_prefix,
        "--device npu: this app runs on cpu or cuda": config.device == "npu",
        "train needs --data DIR, or a --recipe that names its data": (
            command in ("train", "time_scope") and not (config.data or config.dataset)
        ),
    }
    for name in ("rand_crop_scale", "rand_crop_ratio"):
        low, high = getattr(config, name)
        problems[f"{flag(name)} is low,high; not {low},{high}"] = low > high
    for name in _NEED_AMP:
        is_changed = getattr(config, name) != getattr(Config, name)
        problems[f"{flag(name)} has no effect without --amp"] = is_changed and not config.amp
    if found := [message for message, applies in problems.items() if applies]:
        raise UsageError(".\n".join(found) + ".")
