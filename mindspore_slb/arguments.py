"""From a command line to a checked configuration: flags over the recipe over the defaults."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import checkpoints, settings, upgrade
from common.cli import command_line
from common.cli.help import Help
from common.deploy.classifier_part import is_classifier
from common.errors import UsageError, raise_problems
from common.images import options
from common.run import run_folder
from common.settings import flag
from mindspore_slb import APP, FOLDER, PACKAGES, reference_files
from mindspore_slb.config import ARCHITECTURES, FLOAT, QUANT_TYPES, Config, with_defaults

_HELP = Help(
    FOLDER,
    PACKAGES,
    summary="Train ResNets with 1-, 2- or 4-bit weights on MindSpore, and pack them at that size.",
    examples=[
        "",
        "train --recipe own-data --data CLASS_FOLDERS --quant-type W2",
        "train --recipe cifar10-short --quant-type W2",
    ],
    commands={
        **options.COMMANDS,
        "export": "write the packed file, MindIR, and ONNX in float and in integers",
        "benchmark": "time training; with --checkpoint, the exported files",
    },
    main_flags="recipe data out checkpoint pretrained quant_type model image_size "
    "epochs batch_size lr device nproc",
)

_RUNNING = "recipe output input device"
GROUPS = {
    "train": f"{_RUNNING} data weights network training transfer form search saving processes",
    "eval": f"{_RUNNING} data weights reading network processes evaluation",
    "export": "recipe output device weights reading network export calibration data",
    "predict": f"{_RUNNING} weights reading",
    "benchmark": "recipe input device data weights network form processes speed profiling",
    "doctor": "recipe input device data weights",
}
_FOR_FILES = {"checkpoint", "device", "batch_size", "benchmark_steps", "benchmark_warmup_steps"}


def read(argv: Sequence[str], script: str | None = None) -> tuple[str, Config, list[Path]]:
    """Return the command, its config and its files."""
    named, rest = (
        (Path(script).stem, argv)
        if script
        else command_line.split_command(argv, [*GROUPS, "prepare"])
    )
    command = named or "train"
    groups = GROUPS[command].split()
    if script == "export.py":  # it reads no data, and passes over the keys that name some
        groups = [group for group in groups if group not in ("calibration", "data")]
    rest, unused = _without_unused(rest, groups if script else None)
    flags, files = command_line.read_flags(Config, _HELP, rest, script, command, groups)
    raise_problems(options.find_calibration_problems(command, Config(), flags))
    if command == "train" and flags.keys() & {"pretrained", "teacher"}:
        flags.setdefault("recipe", "own-data")  # the reference's defaults would wreck the weights
    if not (named or {"recipe", "data"} & flags.keys()):
        flags["recipe"] = "demo"
    flags = reference_files.with_transforms(flags)
    is_training = command == "train"
    recipe = command_line.load_recipe(
        flags, FOLDER, configure, reference_files.read, trains=is_training
    )
    if "image_size" in flags:
        recipe.pop("eval_image_size", None)
    config = dataclasses.replace(
        configure(flags=flags, recipe=_for_command(recipe, command, script)),
        unused=(*recipe.get("unused", ()), *unused),
        command=(*command_line.get_program_words(script), *argv),
    )
    config = _place(command, config, flags, script)
    _check(config, command, flags)
    return command, config, files


def _without_unused(argv: Sequence[str], groups: list[str] | None) -> tuple[list[str], list[str]]:
    """The reference's scripts take every key of its file as a flag, also those for the others."""
    if groups is None:
        return list(argv), []
    rules = settings.get_rules(Config).items()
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


def configure(**offers: dict[str, Any]) -> Config:
    offers = {origin: _with_checkpoint(values) for origin, values in offers.items()}
    config = command_line.configure(Config, **offers)
    if "image_size" in config.origins:
        config = settings.resolve(config, implied={"eval_image_size": config.image_size})
    if config.run_distribute:
        config = settings.resolve(config, implied={"nproc": config.device_num})
    config = dataclasses.replace(config, checkpoint_path=os.path.normpath(config.checkpoint_path))
    return with_defaults(options.resolve_pretrained(_with_teacher(config)))


def _with_teacher(config: Config) -> Config:
    """An export that is none of this app's networks teaches one, which starts from the hub's."""
    place = Path(config.pretrained or "").expanduser()
    if config.teacher or not (config.pretrained and place.is_dir()):
        return config
    manifest = checkpoints.find_manifest(place)
    if manifest is None or manifest.app == APP or not is_classifier(manifest):
        return config
    if upgrade.lacks_rules_for(manifest.stored):
        raise UsageError(
            f"{place} is of an earlier release of {manifest.app}, whose folder is not beside "
            "common/. Put it there, or export the run again with that app."
        )
    own = ARCHITECTURES.get(manifest.network["model"].lower())
    if own and own.has_large_stem:
        return config
    return settings.overrule(config, implied={"teacher": place, "pretrained": "auto"})


def _with_checkpoint(values: dict[str, Any]) -> dict[str, Any]:
    """Take the reference's name for --checkpoint."""
    others = {name: value for name, value in values.items() if name != "checkpoint_file_path"}
    file = values.get("checkpoint_file_path")
    return {"checkpoint": file, **others} if file else others


def _place(command: str, config: Config, flags: dict[str, Any], script: str | None) -> Config:
    """Decide what is read and where results go."""
    if command == "train":
        return dataclasses.replace(config, out=command_line.choose_output_folder(config))
    if command in ("benchmark", "doctor"):
        return config
    if script == "export.py" and not config.file_name:
        config = dataclasses.replace(config, file_name=Path(config.model).absolute())
    if script and config.checkpoint:  # there output_path is the training's, and is not written
        flags = {name: value for name, value in flags.items() if name != "out"}
    return command_line.resolve_weights(command, config, flags)


def _check(config: Config, command: str, flags: dict[str, Any]) -> None:
    starts, folder = settings.get_starting_weights(config), config.checkpoint_path
    problems = {
        f"{' and '.join(starts)} exclude each other. Give one": len(starts) > 1,
        "train needs --data DIR, or a --recipe that names data to download": (
            command == "train" and not (config.data or config.dataset)
        ),
        f"--t-start-time {config.t_start_time} must come before --t-end-time": (
            config.t_start_time >= config.t_end_time
        ),
        f"--checkpoint-path is one folder's name, not {folder}. Its place is --output-path": (
            "/" in folder or folder.startswith(".") or folder in (run_folder.EXPORT, "tensorboard")
        ),
        "--checkpoint-path float is where the float stage goes. Choose another": (
            folder == FLOAT and config.pretrained
        ),
        "--compare times one process. Leave out --nproc": config.compare and config.nproc > 1,
        "benchmark times a checkpoint's files in one process on the CPU. Give --checkpoint with "
        "no more than --batch-size and the numbers of steps": (
            command == "benchmark"
            and flags.keys() & {"checkpoint", "pretrained", "classes"}
            and (
                "checkpoint" not in flags
                or flags.keys() - _FOR_FILES
                or config.device not in ("auto", "cpu")
            )
        ),
        "--profile traces one network. Leave out --compare": config.compare and config.profile,
        "--search latent needs --optimizer AdamW": (
            config.search == "latent" and config.quant_type != FLOAT and config.optimizer != "AdamW"
        ),
        "--boost-mode takes neither AdamW nor --pretrained. Leave it out": (
            config.boost_mode != "O0" and (config.optimizer == "AdamW" or config.pretrained)
        ),
        "the recipe's budget plans a training under --pretrained alone. Give that, or --epochs": (
            command == "train"
            and config.origins.get("budget") == "recipe"
            and not (config.pretrained or "epochs" in config.origins)
        ),
        "--budget chooses the number of epochs. Leave out either it or --epochs": (
            "budget" in flags and "epochs" in config.origins
        ),
    }
    for name, reason in _without_effect(config).items():
        is_changed = name in flags and flags[name] != getattr(Config, name)
        problems[f"{flag(name)} has no effect {reason}. Leave it out"] = is_changed
    settings.refuse(problems)


def _without_effect(config: Config) -> dict[str, str]:
    """Settings that a recipe may hold for other variants, but that make no sense as a flag."""
    is_float = config.quant_type == FLOAT
    search = [name for name, rule in settings.get_rules(Config).items() if rule.group == "search"]
    cases = [
        ("with --quant-type float", is_float, [*search, "score_init", "search", "float_epochs"]),
        (
            "without --pretrained",
            not config.pretrained,
            ["budget", "float_epochs", "distill", "teacher"],
        ),
        ("with --pretrained", config.pretrained, ["score_init", "conv_init", "dense_init"]),
        ("with --search latent", config.search == "latent", ["score_init"]),
        ("with Momentum", config.optimizer == "Momentum", ["search_lr"]),
        ("with AdamW", config.optimizer == "AdamW", ["momentum"]),
        ("with --transforms cifar10", config.transforms == "cifar10", ["crop_fraction"]),
        (
            "without trained float weights",
            not (config.pretrained or (is_float and settings.get_starting_weights(config))),
            ["frozen_stages", "freeze_bn"],
        ),
        ("without A8", not QUANT_TYPES[config.quant_type].activations, ["act_quant_delay"]),
        (
            "on scores without --score-init conv_init",
            not is_float and config.score_init == "normal" and config.search == "scores",
            ["conv_init"],
        ),
        ("with --t-schedule step", config.t_schedule == "step", ["t_factor"]),
        ("with --t-schedule epoch", config.t_schedule == "epoch", ["t_end_val"]),
        ("without --pre-trained", not config.pre_trained, ["has_trained_epoch"]),
        (
            "without weights to start from",
            not settings.get_starting_weights(config),
            ["filter_weight"],
        ),
        ("without --file-name", not config.file_name, ["file_format"]),
    ]
    return {name: reason for reason, applies, names in cases if applies for name in names}
