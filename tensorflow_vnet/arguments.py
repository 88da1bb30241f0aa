"""From a command line to a checked configuration: flags over the recipe over the defaults."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from common import settings
from common.cli import command_line
from common.cli.help import Help
from common.errors import UsageError
from common.settings import flag
from tensorflow_vnet import FOLDER, PACKAGES
from tensorflow_vnet.config import PLACES, SPLIT, Config

_HELP = Help(
    FOLDER,
    PACKAGES,
    summary="V-Net: segment 3-D medical images.",
    examples=[
        "",
        "train --recipe fast --data Task04_Hippocampus",
        "train --recipe fast --images SCANS --masks MASKS",
    ],
    commands={
        "export": "write a SavedModel and ONNX",
        "predict": "write a NIfTI mask for each scan in FILE_OR_FOLDER...",
    },
    main_flags="recipe data images masks out checkpoint input_shape "
    "epochs batch_size base_lr device nproc",
)

_RUNNING = "recipe input device engine data pairs grid network speed log processes"
GROUPS = {
    "train": f"{_RUNNING} output weights split training step fixed",
    "eval": f"{_RUNNING} output weights split",
    "export": "recipe output weights grid network export",
    "predict": "recipe output input device weights grid network speed",
    "benchmark": f"{_RUNNING} step benchmark",
    "doctor": "recipe input device engine data pairs weights grid network",
}
_SCRIPTS = {
    "main.py": f"{GROUPS['train']} benchmark main.py",
    "export.py": f"{GROUPS['export']} data speed export.py",
}
_REFERENCE: dict[str, Any] = {
    "train_split": 1.0,
    "shuffle_split": False,
    "gradient_clipping": "none",
}
_MODES = {"predict": "predict", "evaluate": "eval"}  # the others train


class Request(NamedTuple):
    command: str
    config: Config
    files: list[Path]
    unused: list[str]  # flags that only tune what this command does not do


def read(argv: Sequence[str], script: str | None = None) -> Request:
    """`script` is one of the reference's."""
    named, rest = (None, argv) if script else command_line.split(argv, GROUPS)
    groups = (_SCRIPTS[script] if script else GROUPS[named or "train"]).split()
    flags, files = command_line.read_flags(Config, _HELP, rest, script, named or "train", groups)
    command = _command_of(script, flags) if script else named or "train"
    if not (named or script or {"recipe", "data", "images"} & flags.keys()):
        flags["recipe"] = "demo"
    recipe = command_line.recipe_under(flags, FOLDER, complete, trains=command == "train")
    config = complete(_under(flags, recipe, groups) | flags)
    if script == "main.py" and "recipe" not in flags:
        config = replace(config, **{n: v for n, v in _REFERENCE.items() if n not in config.given})
    config = replace(config, command=(*command_line.program(script), *argv))
    if command == "train":
        config = replace(config, out=command_line.output_folder(config))
    elif command not in ("benchmark", "doctor"):
        config = command_line.with_weights_to_read(command, config, flags)
    if command in ("train", "benchmark") and not config.checkpoint:
        config.check_network()  # otherwise once the checkpoint has given its settings
    _check(config, command, flags)
    return Request(command, config, files, _unused(config, flags, script))


def _command_of(script: str, flags: dict[str, Any]) -> str:
    if script == "export.py":
        return "export"
    if not flags.get("exec_mode"):
        raise UsageError("main.py needs --exec_mode. See --help.")
    return "benchmark" if flags.get("benchmark") else _MODES.get(flags["exec_mode"], "train")


def _under(flags: dict[str, Any], recipe: dict[str, Any], groups: list[str]) -> dict[str, Any]:
    """What flags choose in one way, the recipe must not also choose in another."""
    dropped = ["exec_mode", "benchmark"] + ([] if "engine" in groups else ["engine"])
    if flags.keys() & {"data", "dataset", "images"}:
        dropped += [name for name in PLACES if name != "skip_bad_files"]
    if "train_split" in flags:
        dropped.append("fold")
    return {name: value for name, value in recipe.items() if name not in dropped}


def complete(values: dict[str, Any]) -> Config:
    return command_line.configure(Config, values)


def _unused(config: Config, flags: dict[str, Any], script: str | None) -> list[str]:
    reasons = {}
    if script == "export.py":
        reasons = dict.fromkeys(("data", "use_amp", "use_xla"), "an export is plain float32")
    elif script and not config.benchmark:
        reasons["warmup_steps"] = "it is for --benchmark"
    if not config.shuffle_split:
        reasons["split_seed"] = "cases are split in file order, unless --shuffle-split is given"
    return [f"Unused: {flag(name)}; {reason}." for name, reason in reasons.items() if name in flags]


def _check(config: Config, command: str, flags: dict[str, Any]) -> None:
    has_data = config.data or config.dataset or config.images
    holds_out = config.train_split < 1 or config.fold is not None
    problems = {
        "--device npu: this app runs on CPUs and CUDA": config.device == "npu",
        "give --data DIR, --images DIR --masks DIR, or a --recipe that names its data": (
            not has_data and (command == "train" or config.benchmark)
        ),
        "--images and --masks go together": bool(config.images) != bool(config.masks),
        "--data and --images exclude each other. Give one": config.data and config.images,
        "train_and_evaluate needs cases to score: pass --train_split 0.9, or --fold": (
            config.exec_mode == "train_and_evaluate" and not (holds_out or config.benchmark)
        ),
        "--benchmark is for --exec_mode train or predict": (
            config.benchmark and config.exec_mode == "evaluate"
        ),
        "--ct-window is low,high": config.ct_window[0] >= config.ct_window[1],
        "--momentum is RMSProp's": flags.get("momentum") and config.optimizer != "rmsprop",
        "--weight-decay is AdamW's": flags.get("weight_decay") and config.optimizer != "adamw",
        "--flip-axes has no effect without --augment": "flip_axes" in flags and not config.augment,
        "--to tftrt: TF-TRT has left TensorFlow. Use --to onnx, which TensorRT reads": (
            config.to == "tftrt"
        ),
        "--precision FP16 and INT8 were TF-TRT's. Use --to onnx, and choose them in TensorRT": (
            config.precision != "FP32"
        ),
    }
    for name in SPLIT:
        problems[f"{flag(name)} has no effect with --fold"] = (
            name != "fold" and name in flags and config.fold is not None
        )
    for name in ("labels", "modality"):
        problems[f"{flag(name)} is for --images; a dataset.json has its own"] = (
            name in flags and not config.images
        )
    settings.refuse(problems)
