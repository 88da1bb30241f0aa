"""From a command line to a checked configuration: flags over the recipe over the defaults."""

import re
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
from tensorflow_vnet.config import INDEX, NETWORK, SPLIT, Config

_HELP = Help(
    FOLDER,
    PACKAGES,
    summary="V-Net: segment 3-D medical images.",
    examples=[
        "",
        "train --recipe auto --data Task04_Hippocampus",
        "train --recipe auto --images SCANS --masks MASKS",
    ],
    commands={
        "export": "write a SavedModel and ONNX",
        "predict": "write a mask for each scan in FILE_OR_FOLDER...",
    },
    main_flags="recipe data images masks out checkpoint fold budget "
    "epochs batch_size base_lr device nproc",
    titles={
        "fixed": "settings with one choice",
        "misfits": "unusual scans",
        "channels": "channels, where no dataset.json names them",
        "masks": "what is written",
        "pairs": "data without a dataset.json",
        "step": "loss, optimiser and augmentation",
    },
)

_RUNNING = "recipe input device engine data pairs channels grid network plan speed log processes"
GROUPS = {
    "train": f"{_RUNNING} output weights split training schedule step scores fixed",
    "eval": f"{_RUNNING} output weights ensemble misfits predictions split scores",
    "export": "recipe output weights grid network plan export",
    "predict": "recipe output input device weights ensemble misfits masks channels grid network "
    "plan speed",
    "benchmark": f"{_RUNNING} step benchmark profiling",
    "doctor": "recipe input device engine data pairs channels weights split grid network plan",
}
_SCRIPTS = {
    "main.py": f"{GROUPS['train']} benchmark main.py misfits",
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
    named, rest = (None, argv) if script else command_line.split_command(argv, GROUPS)
    groups = (_SCRIPTS[script] if script else GROUPS[named or "train"]).split()
    flags, files = command_line.read_flags(Config, _HELP, rest, script, named or "train", groups)
    command = _command_of(script, flags) if script else named or "train"
    if not (named or script or {"recipe", "data", "images"} & flags.keys()):
        flags["recipe"] = "demo"
    recipe = command_line.load_recipe(flags, FOLDER, configure, trains=command == "train")
    fallback = _REFERENCE if script == "main.py" and "recipe" not in flags else {}
    config = configure(flags=flags, recipe=_under(flags, recipe, groups), fallback=fallback)
    config = replace(config, command=(*command_line.get_program_words(script), *argv))
    if command == "train":
        config = replace(config, out=command_line.choose_output_folder(config))
    elif config.predictions:
        config = replace(config, out=flags.get("out"))
    elif command not in ("benchmark", "doctor"):
        config = command_line.resolve_weights(command, config, flags)
    if command in ("train", "benchmark") and not (config.checkpoint or config.uses_patches):
        config.check_network()  # otherwise once the checkpoint or the plan has given its settings
    _check(config, command, flags)
    _check_plan(config, flags)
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
    if flags.keys() & {"data", "dataset", "images", "masks"}:
        dropped += ["data", "dataset", "images", "masks"]
    is_planned_and_trained = recipe.get("fit") == "patch" and "predictions" in groups
    if "train_split" in flags or is_planned_and_trained:  # its run knows what it held out
        dropped.append("fold")
    return {name: value for name, value in recipe.items() if name not in dropped}


def configure(**offers: dict[str, Any]) -> Config:
    config = command_line.configure(Config, **offers)
    is_moved = sum(config.ct_window) / 2 > 600 and "ct_window" in config.origins
    return settings.resolve(config, implied={"correct_ct": False} if is_moved else {})


def _unused(config: Config, flags: dict[str, Any], script: str | None) -> list[str]:
    reasons = {}
    if script == "export.py":
        reasons = dict.fromkeys(("data", "use_amp", "use_xla"), "an export is plain float32")
    elif script and not config.benchmark:
        reasons["warmup_steps"] = "it is for --benchmark"
    if not config.shuffle_split:
        reasons["split_seed"] = "cases are split in file order, unless --shuffle-split is given"
    return [f"Unused: {flag(name)}; {reason}." for name, reason in reasons.items() if name in flags]


def _lacks_index(data: Path) -> bool:
    return not data.is_file() and not any(path.name.lower() == INDEX for path in data.glob("*"))


def _check(config: Config, command: str, flags: dict[str, Any]) -> None:
    has_data = config.data or config.dataset or config.images
    holds_out = config.train_split < 1 or config.fold is not None
    is_unpaired = bool(config.images) != bool(config.masks)
    problems = {
        "--device npu: this app runs on CPUs and CUDA": config.device == "npu",
        "give --data DIR, --images DIR --masks DIR, or a --recipe that names its data": (
            not has_data and (command == "train" or config.benchmark)
        ),
        "--images and --masks go together": is_unpaired
        and not (config.predictions and config.masks),
        "--data and --images exclude each other. Give one": config.data and config.masks,
        "--predictions are scored instead of a network. Leave out --checkpoint": (
            config.predictions and config.checkpoint
        ),
        "--predictions needs the true masks: give --data DIR or --masks DIR": (
            config.predictions and not (has_data or config.masks)
        ),
        "--fold all is for the train command": (
            flags.get("fold") == "all" and (command != "train" or config.exec_mode)
        ),
        "--regions has no effect on a trained network, whose labels are fixed": (
            "regions" in flags and command == "eval" and not config.predictions
        ),
        "--bfloat16 and --amp exclude each other. Give one": config.bfloat16 and config.use_amp,
        "train_and_evaluate needs cases to score: pass --train_split 0.9, or --fold": (
            config.exec_mode == "train_and_evaluate" and not (holds_out or config.benchmark)
        ),
        "--benchmark is for --exec_mode train or predict": (
            config.benchmark and config.exec_mode == "evaluate"
        ),
        "--ct-window is low,high": config.ct_window[0] >= config.ct_window[1],
        "--momentum is RMSProp's": flags.get("momentum") and config.optimizer != "rmsprop",
        "--weight-decay is AdamW's or Muon's": (
            flags.get("weight_decay") and config.optimizer == "rmsprop"
        ),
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
    for name in flags.keys() & {"labels", "modality"}:
        problems[f"{flag(name)} is for --images; a dataset.json has its own"] = not (
            config.masks
            or (config.data and _lacks_index(config.data))
            or (command == "predict" and not config.exec_mode)
        )
    settings.refuse(problems)


def _check_plan(config: Config, flags: dict[str, Any]) -> None:
    rules, problems = settings.get_rules(Config), dict[str, object]()
    is_known = "fit" in config.origins or not config.checkpoint
    for name, value in settings.to_dict(config).items():
        if rules[name].group in ("plan", "schedule") and is_known and not config.uses_patches:
            is_set = value != settings.to_json_value(getattr(Config, name))
            problems[f"{flag(name)} is for --recipe auto, or --fit patch"] = is_set
        elif name in NETWORK and config.uses_patches:
            problems[f"{flag(name)} is not for --fit patch, which has --widths"] = name in flags
    for name, digits in (("strides", "124"), ("kernels", "135")):
        text = f"each of {flag(name)} is three of the digits {digits}, as in {digits[1] * 2}1"
        problems[text] = not all(re.fullmatch(f"[{digits}]{{3}}", v) for v in getattr(config, name))
    levels = (len(config.widths), len(config.kernels))
    problems |= {
        "--spacing takes three sides in mm": len(config.spacing) not in (0, 3),
        "--input-shape takes three sides": config.uses_patches and len(config.input_shape) != 3,
        "--widths and --kernels need two levels or more": 1 in levels,
        "--ct-statistics is a mean, then a deviation above 0": config.ct_statistics[1] <= 0,
        "--budget has no effect with --epochs": "budget" in flags and "epochs" in config.origins,
        "main.py's --benchmark is for the reference's network": (
            config.benchmark and config.uses_patches
        ),
    }
    settings.refuse(problems)
