"""From a command line to a checked configuration: flags over the recipe over the defaults."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import settings
from common.cli import command_line
from common.cli.help import Help
from common.errors import UsageError
from common.images import options
from common.images.tuning import flag_checks
from common.settings import flag
from paddle_resnet import FOLDER, PACKAGES
from paddle_resnet.config import Config

_HELP = Help(
    FOLDER,
    PACKAGES,
    summary="Train, evaluate and export ResNet image classifiers on PaddlePaddle.",
    examples=[
        "",
        "train --recipe own-data --data CLASS_FOLDERS",
        "train --recipe imagenet-amp --data DIR --nproc 8",
    ],
    commands={
        **options.COMMANDS,
        "export": "write Paddle's inference format and ONNX",
        "inference": "time an export in Paddle, onnxruntime or TensorRT",
    },
    main_flags="recipe data out checkpoint pretrained model image_size "
    "epochs batch_size lr device nproc",
)

_RUNNING = "recipe output input device"
GROUPS = {
    "train": f"{_RUNNING} data weights network training transfer regularisation precision "
    "processes speed log export",
    "eval": f"{_RUNNING} data weights network precision processes log evaluation",
    "export": "recipe output weights network export calibration data",
    "predict": f"{_RUNNING} weights",
    "benchmark": "recipe input device data network precision processes speed log profiling",
    "doctor": "recipe input device data weights",
}
_DEPENDENTS = {
    "amp": ("scale_loss", "use_dynamic_loss_scaling", "use_pure_fp16", "dali_output_fp16"),
    "asp": ("prune_model",),
    "prune_model": ("mask_algo",),
    "qat": ("weight_bits",),
}


def read(argv: Sequence[str], reference: bool = False) -> tuple[str, Config, list[Path]]:
    """Return the command, its config and its files. `reference` is for train.py."""
    named, rest = (
        (None, argv)
        if reference
        else command_line.split_command(argv, [*GROUPS, "inference", "prepare"])
    )
    command, script = named or "train", "train.py" if reference else None
    groups = GROUPS[command].split()
    flags, files = command_line.read_flags(Config, _HELP, rest, script, command, groups)
    if not (named or reference or {"recipe", "data"} & flags.keys()):
        flags["recipe"] = "demo"
    recipe = command_line.load_recipe(flags, FOLDER, configure, trains=command == "train")
    recipe = _resized(recipe, flags)
    implied = _reference_defaults(recipe | flags, argv) if reference else {}
    config = configure(flags=flags, recipe=recipe, implied=implied)
    config = dataclasses.replace(config, command=(*command_line.get_program_words(script), *argv))
    command, config = _place(command, config, flags)
    _check(config, command, flags)
    return command, config, files


def _resized(recipe: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """The recipe at the size that a flag gives, with its own channels and margin."""
    size = flags.get("image_size") or flags.get("image_shape", (0, 0))[1]
    if not (recipe and size):
        return recipe
    before = configure(recipe=recipe)
    resize_short = round(before.resize_short * size / before.image_size)
    shape = (before.channels, size, size)
    return recipe | {"image_shape": shape, "image_size": size, "resize_short": resize_short}


def _reference_defaults(values: dict[str, Any], argv: Sequence[str]) -> dict[str, Any]:
    defaults: dict[str, Any] = {"data": Path("/imagenet")} if "dataset" not in values else {}
    if not any(word.partition("=")[0] == "--out" for word in argv):
        places = {"out": "checkpoint", "report_file": "train.json", "inference_dir": "inference"}
        defaults |= {name: Path(place).absolute() for name, place in places.items()}
    if {"image_size", "image_shape"} & values.keys():
        defaults["resize_short"] = Config.resize_short
    return defaults


def configure(**offers: dict[str, Any]) -> Config:
    """Derive the sizes that were left open from the one that was given."""
    config = command_line.configure(Config, **offers)
    if named := config.origins.keys() & {"image_size", "image_shape"}:
        size = config.image_size if "image_size" in named else config.image_shape[1]
        sizes = {"image_size": size, "image_shape": (Config.image_shape[0], size, size)}
        sizes["resize_short"] = round(size * Config.resize_short / Config.image_size)
        config = settings.resolve(
            config, implied=settings.pick(sizes, sizes.keys() - config.origins.keys())
        )
    return options.resolve_pretrained(config)


def _place(command: str, config: Config, flags: dict[str, Any]) -> tuple[str, Config]:
    """Decide what is read and where results go; the reference's scopes become commands."""
    run = command_line.choose_output_folder(config)
    if command == "train" and config.benchmark:
        if config.run_scope == "train_eval":
            raise UsageError("--benchmark needs --run-scope train_only or eval_only.")
        return "time_scope", dataclasses.replace(config, out=None)
    if command == "train" and config.run_scope == "eval_only":
        return "eval", dataclasses.replace(
            config,
            checkpoint=config.checkpoint if settings.get_starting_weights(config) else run,
            out=None,
            inference_dir=flags.get("inference_dir"),
        )
    if command == "train":
        return command, dataclasses.replace(config, out=run)
    if command == "eval":
        config = dataclasses.replace(config, inference_dir=None)
    if command in ("benchmark", "doctor"):
        return command, config
    return command, command_line.resolve_weights(command, config, flags)


def _check(config: Config, command: str, flags: dict[str, Any]) -> None:
    _, height, width = config.image_shape
    starts = settings.get_starting_weights(config)
    last_epoch = config.last_epoch_of_checkpoint
    problems: dict[str, object] = {
        f"--image-shape is C,H,W with 3 or 4 channels, not {config.channels}": (
            config.channels not in (3, 4)
        ),
        f"--image-shape must be square and agree with --image-size {config.image_size}": (
            not height == width == config.image_size >= 8
        ),
        f"--resize-short {config.resize_short} must be at least the crop, {config.image_size}": (
            config.resize_short < config.image_size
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
        "--qat keeps its weights in float32: leave out --use-pure-fp16": (
            config.qat and config.use_pure_fp16
        ),
        "AdamW and --ema-decay need float32 weights: leave out --use-pure-fp16": (
            config.use_pure_fp16 and (config.optimizer == "AdamW" or config.ema_decay)
        ),
        "--momentum has no effect on AdamW": config.optimizer == "AdamW" and "momentum" in flags,
        "--from-checkpoint takes over momentum, so with AdamW give --checkpoint": (
            config.optimizer == "AdamW" and config.from_checkpoint
        ),
        "--asp and --qat need a trained classifier: leave out --fit-classifier": (
            config.fit_classifier and (config.asp or config.qat)
        ),
        "--model-prefix is a file name, without folders": "/" in config.model_prefix,
        "--device npu: this app runs on cpu or cuda": config.device == "npu",
        "train needs --data DIR, or a --recipe that names its data": (
            command in ("train", "time_scope") and not (config.data or config.dataset)
        ),
    }
    for name in ("crop_scale", "rand_crop_ratio"):
        low, high = getattr(config, name)
        problems[f"{flag(name)} is low,high; not {low},{high}"] = low > high
    for switch, names in _DEPENDENTS.items():
        for name in names:
            is_changed = getattr(config, name) != getattr(Config, name)
            problems[f"{flag(name)} has no effect without {flag(switch)}"] = (
                is_changed and not getattr(config, switch)
            )
    for name in [name for name in ("asp", "qat") if getattr(config, name)]:
        problems[f"{flag(name)} starts from trained weights: give --checkpoint or --pretrained"] = (
            command == "train" and not starts
        )
    if command == "train":
        problems |= dict.fromkeys(
            flag_checks.find_problems(config, flags, has_weights=bool(starts)), True
        )
    problems |= dict.fromkeys(options.find_calibration_problems(command, config, flags), True)
    settings.refuse(problems)
