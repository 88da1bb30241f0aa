"""From a command line to a checked configuration: flags over the recipe over the defaults."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import settings
from common.cli import command_line
from common.cli.help import Help
from common.images import options
from common.images.tuning import flag_checks
from common.settings import flag
from pytorch_fixres_npu import FOLDER, PACKAGES
from pytorch_fixres_npu.config import (
    ARCHITECTURES,
    BACKBONE,
    FINETUNE_DEFAULTS,
    Config,
    architecture_of,
)
from pytorch_fixres_npu.deploy import original_networks

_HELP = Help(
    FOLDER,
    PACKAGES,
    summary="FixRes: train an image classifier at one size, then fine-tune it for a larger one.",
    examples=[
        "",
        "train --recipe own-data --data CLASS_FOLDERS",
        "finetune --checkpoint runs/own-data --image-size 320",
    ],
    commands={
        **options.COMMANDS,
        "export": "write ONNX and safetensors",
        "finetune": "adapt a --checkpoint or --pretrained weights to the test size",
    },
    main_flags="recipe data out checkpoint pretrained model image_size "
    "epochs batch_size lr device nproc",
    titles={"by_hand": "ranks started by hand"},
)

_SCORING = "recipe output input device data weights network processes by_hand log"
GROUPS = {
    "train": f"{_SCORING} sweep training scratch transfer regularisation speed",
    "finetune": f"{_SCORING} sweep training transform transfer regularisation speed",
    "eval": f"{_SCORING} sweep evaluation",
    "export": "recipe output weights network calibration data",
    "predict": "recipe output input device weights network",
    "benchmark": "recipe input device data network processes scratch speed benchmark log profiling",
    "doctor": "recipe input device data weights",
}
_PORT = {"resize": "height", "data": Path("/opt/npu/imagenet")}
_SCRIPTS: dict[str, tuple[str, dict[str, Any]]] = {
    "main_resnet50_scratch.py": ("train", {**_PORT, "eval_interval": 10}),
    "main_finetune.py": ("finetune", {**_PORT, "eval_interval": 10}),
    "main_evaluate_imnet.py": ("eval", {**_PORT, "image_size": 320}),
    "main_extract.py": ("extract", {"resize": "height", "image_size": 320, "batch_size": 32}),
}
_TRAINS = ("train", "finetune")


def read(argv: Sequence[str], script: str | None = None) -> tuple[str, Config, list[Path]]:
    """Return the command, its config and its files. `script` is one of the reference's."""
    named, rest = (
        (_SCRIPTS[script][0], argv)
        if script
        else command_line.split_command(argv, [*GROUPS, "prepare"])
    )
    command = named or "train"
    groups = GROUPS.get(command, f"{_SCORING} extraction transform").split()
    flags, files = command_line.read_flags(
        Config, _HELP, rest, script, command, [*groups, "reference"] if script else groups
    )
    if not (named or {"recipe", "data"} & flags.keys()):
        command, flags["recipe"] = "demo", "demo"
    if command == "finetune":
        flags["stage"] = "finetune"
    trains = command in (*_TRAINS, "demo")
    recipe = command_line.load_recipe(flags, FOLDER, configure, trains=trains)
    implied = _script_defaults(script, recipe | flags) if script else {}
    config = configure(flags=flags, recipe=recipe, implied=implied)
    config = replace(config, command=(*command_line.get_program_words(script), *argv))
    if trains:
        config = replace(config, out=command_line.choose_output_folder(config))
    elif command not in ("benchmark", "doctor"):
        config = command_line.resolve_weights(command, config, flags)
    check(config, command, flags)
    return "train" if command == "finetune" else command, config, files


def _script_defaults(script: str, values: dict[str, Any]) -> dict[str, Any]:
    command, defaults = _SCRIPTS[script]
    if values.get("dataset"):
        defaults = {name: value for name, value in defaults.items() if name != "data"}
    if command not in _TRAINS:
        return defaults
    if command == "finetune" and not values.keys() & {"model", "checkpoint", "pretrained"}:
        defaults = defaults | {"model": original_networks.DEFAULT}
    shared = values.get("shared_folder_path", Path("train_cache").absolute())
    parent = shared / "finetune" if command == "finetune" else shared
    return defaults | {"out": parent / values.get("job_id", Config.job_id)}


def configure(**offers: dict[str, Any]) -> Config:
    config = command_line.configure(Config, **offers)
    if config.is_finetune:
        config = settings.resolve(config, implied=FINETUNE_DEFAULTS)
    return _with_weights_named(original_networks.resolved(config))


def _with_weights_named(config: Config) -> Config:
    """Leave an architecture in --model, and a file's path or a name on the hub in --pretrained."""
    named, start = config.model.removeprefix("hf-hub:"), config.pretrained
    is_open = start == "auto" or not settings.get_starting_weights(config)
    if os.path.isfile(os.path.expanduser(named)):
        settings.refuse({"--model names a file of weights, so give no others": not is_open})
        return _with_weights_named(
            settings.overrule(config, default={"model": Config.model}, flags={"pretrained": named})
        )
    config = replace(config, model=architecture_of(named))
    if (
        start == "auto"
        and config.budget is not None
        and "model" not in settings.get_given_names(config)
    ):
        return settings.overrule(config, fallback={"pretrained": BACKBONE})
    if is_open and "." in named:  # as in resnet50.tv2_in1k, a tag names weights
        start = named
    elif start == "auto" and config.model not in ARCHITECTURES[:6]:
        start = config.model.lower()
    if start and re.fullmatch(r"[\w.]+", start) and not (start == "auto" or os.path.exists(start)):
        start = start if start.endswith((".safetensors", ".pth", ".pt")) else f"timm/{start}"
    start = start and start.removeprefix("hf-hub:")
    return options.resolve_pretrained(replace(config, pretrained=start))


def second_stage_of_demo(first: Config) -> Config:
    """Fine-tune the demo's run where and how that ran."""
    assert first.out
    recipe = command_line.load_recipe({"recipe": "demo-finetune"}, FOLDER, configure, trains=True)
    rules = settings.get_rules(Config)
    shared = ("data", "device", "processes", "by_hand", "speed")
    kept = {
        name: getattr(first, name)
        for name in settings.get_given_names(first)
        if rules[name].group in shared or name in ("replicas", "workers")
    }
    places = {"checkpoint": first.out, "out": first.out / "finetune"}
    return replace(configure(flags=kept | places, recipe=recipe), command=first.command)


def check(config: Config, command: str, flags: dict[str, Any]) -> None:
    starts, trains = settings.get_starting_weights(config), command in (*_TRAINS, "demo")
    rank = config.global_rank or config.local_rank
    problems: dict[str, object] = {
        f"{' and '.join(starts)} exclude each other. Give one": len(starts) > 1,
        "finetune needs --checkpoint (a trained run), or --pretrained timm/resnet50.tv_in1k": (
            trains and config.is_finetune and not starts
        ),
        "train needs --data DIR, or a --recipe that names its data": (
            trains and not (config.is_finetune or config.data or config.dataset)
        ),
        "--batch-size must be 2 or more in training, for batch normalisation": (
            (trains or command == "benchmark") and config.batch_size < 2
        ),
        "--EfficientNet-models is for --architecture EfficientNet": (
            "efficientnet_models" in flags and flags.get("model", "").lower() != "efficientnet"
        ),
        "--crop-scale is low,high": config.crop_scale[0] > config.crop_scale[1],
        f"--step-epochs has no effect with --schedule {config.schedule}": (
            "step_epochs" in flags and config.schedule != "step"
        ),
        "--warmup-epochs has no effect with --schedule triangle": (
            "warmup_epochs" in flags and config.schedule == "triangle"
        ),
        "--num-tasks is for ranks started by hand; leave it out with --nproc or --nnodes": (
            config.num_tasks and (config.nproc > 1 or (config.nnodes or 1) > 1)
        ),
        f"rank {rank} needs a --num-tasks above it": config.num_tasks and rank >= config.num_tasks,
        "extraction needs --save-path DIR": command == "extract" and not config.save_path,
    }
    for name in ("cache_dir", "cache_size"):
        problems[f"{flag(name)} has no effect without --cache"] = (
            trains and getattr(config, name) and not config.cache
        )
    if trains:
        problems |= dict.fromkeys(
            flag_checks.find_problems(config, flags, has_weights=bool(starts)), True
        )
        for name in ("train_size", "frozen_stages", "adapt", "budget"):
            problems[f"{flag(name)} has no effect in finetune. Leave it out"] = (
                config.is_finetune and name in flags
            )
        if config.optimizer == "muon":
            problems["Muon rescales the kernels, so it trains only from scratch"] = starts
            for name in {"layer_decay", "bn_weight_decay"} & flags.keys():
                problems[f"{flag(name)} has no effect on Muon"] = True
        problems["--momentum has no effect on AdamW"] = (
            config.optimizer == "adamw" and "momentum" in flags
        )
    problems |= dict.fromkeys(options.find_calibration_problems(command, config, flags), True)
    settings.refuse(problems)
