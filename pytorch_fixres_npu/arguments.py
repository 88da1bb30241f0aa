"""From a command line to a checked configuration: flags over the recipe over the defaults."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import commands, runs, settings
from common.errors import UsageError
from common.settings import flag
from pytorch_fixres_npu import FOLDER
from pytorch_fixres_npu.config import FINETUNE_DEFAULTS, Config

_ABOUT = """FixRes: train an image classifier at one size, then fine-tune it for a larger one.

commands (each has its own --help):
  (none)     the demo: both stages on a generated sample
  train      train from scratch, evaluate and export; run it again to resume
  finetune   adapt a --checkpoint or --pretrained weights to the test size
  eval       score a checkpoint, an export or pretrained weights, at any --sizes
  export     write ONNX and safetensors
  predict    classify FILE_OR_FOLDER... into predictions.jsonl
  benchmark  time the input, the model and both; with --baseline, the original too
  doctor     check the installation and, with --data, every image;
             doctor --self-test checks that the device computes correctly"""

_SCORING = "recipe output input device data weights network processes by_hand log"
GROUPS = {
    "train": f"{_SCORING} sweep training scratch speed",
    "finetune": f"{_SCORING} sweep training transform speed",
    "eval": f"{_SCORING} sweep",
    "export": "recipe output weights network",
    "predict": "recipe output input device weights network",
    "benchmark": "recipe input device data network processes scratch speed benchmark log",
    "doctor": "recipe input device data weights",
}
_PORT = {"resize": "height", "data": Path("/opt/npu/imagenet")}
_SCRIPTS: dict[str, tuple[str, dict[str, Any]]] = {
    "main_resnet50_scratch.py": ("train", {**_PORT, "eval_interval": 10}),
    "main_finetune.py": ("finetune", {**_PORT, "eval_interval": 10}),
    "main_evaluate_imnet.py": ("eval", {**_PORT, "input_size": 320}),
    "main_extract.py": ("extract", {"resize": "height", "input_size": 320, "batch_size": 32}),
}
_NOT_OFFERED = ("pnasnet", "igam_resnext101_32x48d", "efficientnet", "efficientnet_models")
_TRAINS = ("train", "finetune")


def read(argv: Sequence[str], script: str | None = None) -> tuple[str, Config, list[Path]]:
    """The command, its configuration and its files. `script` is one of the reference's."""
    named, rest = (_SCRIPTS[script][0], argv) if script else commands.split(argv, GROUPS)
    command = named or "train"
    for word in argv:
        for part in word.lstrip("-").split("="):
            if part.lower().replace("-", "_") in _NOT_OFFERED:
                raise UsageError(f"{part} is not offered. Use a ResNet or ResNeXt; see --help.")
    groups = GROUPS.get(command, f"{_SCORING} extraction transform").split()
    program = ("python", script) if script else tuple(runs.program().split())
    usage = " ".join(program) + ("" if script else " [COMMAND]") + " [flags]"
    flags, words = settings.parse_flags(
        Config, rest, usage, _ABOUT, [*groups, "reference"] if script else groups
    )
    if words and command != "predict":
        raise UsageError(f"unexpected argument {words[0]!r}. A folder of images goes after --data.")
    if not (named or {"recipe", "data"} & flags.keys()):
        command, flags["recipe"] = "demo", "demo"
    if command == "finetune":
        flags["stage"] = "finetune"
    trains = command in (*_TRAINS, "demo")
    values = commands.recipe_under(flags, FOLDER, complete, trains) | flags
    if script:
        values = _script_defaults(script, values) | values
    config = replace(complete(values), command=(*program, *argv))
    if trains:
        config = replace(config, out=commands.run_folder(config))
    elif command not in ("benchmark", "doctor"):
        config = commands.reading_weights(command, config, flags)
    check(config, command, flags)
    return "train" if command == "finetune" else command, config, [Path(w) for w in words]


def _script_defaults(script: str, values: dict[str, Any]) -> dict[str, Any]:
    command, defaults = _SCRIPTS[script]
    if values.get("dataset"):
        defaults = {name: value for name, value in defaults.items() if name != "data"}
    if command not in _TRAINS:
        return defaults
    shared = values.get("shared_folder_path", Path("train_cache").absolute())
    parent = shared / "finetune" if command == "finetune" else shared
    return defaults | {"out": parent / values.get("job_id", Config.job_id)}


def complete(values: dict[str, Any]) -> Config:
    is_finetune = values.get("stage") == "finetune"
    return commands.configure(Config, FINETUNE_DEFAULTS | values if is_finetune else values)


def second_stage_of_demo(first: Config) -> Config:
    """Fine-tune the demo's run where and how that ran."""
    assert first.out
    recipe = commands.recipe_under({"recipe": "demo-finetune"}, FOLDER, complete, trains=True)
    rules = settings.rules(Config)
    shared = ("data", "device", "processes", "by_hand", "speed")
    kept = {name: getattr(first, name) for name in first.given if name in rules}
    kept = {
        n: v for n, v in kept.items() if rules[n].group in shared or n in ("replicas", "workers")
    }
    places = {"checkpoint": first.out, "out": first.out / "finetune"}
    return replace(complete(recipe | kept | places), command=first.command)


def check(config: Config, command: str, flags: dict[str, Any]) -> None:
    starts, trains = commands.starts(config), command in (*_TRAINS, "demo")
    rank = config.global_rank or config.local_rank
    problems = {
        f"{' and '.join(starts)} exclude each other. Give one": len(starts) > 1,
        "finetune needs --checkpoint (a trained run) or --pretrained": (
            trains and config.is_finetune and not starts
        ),
        "train needs --data DIR, or a --recipe that names its data": (
            trains and not (config.is_finetune or config.data or config.dataset)
        ),
        "--batch-size must be 2 or more in training, for batch normalisation": (
            (trains or command == "benchmark") and config.batch_size < 2
        ),
        "--crop-scale is low,high": config.crop_scale[0] > config.crop_scale[1],
        "--step-epochs has no effect with --schedule cosine": (
            "step_epochs" in flags and config.schedule == "cosine"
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
    commands.refuse(problems)
