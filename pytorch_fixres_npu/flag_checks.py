"""Refusing settings that contradict one another, or that would have no effect."""

from typing import Any

from common import settings
from common.errors import UsageError
from common.images import options
from common.images.tuning import flag_checks
from common.settings import flag
from pytorch_fixres_npu.config import Config

TRAINING_COMMANDS = ("train", "finetune", "demo")


def check(config: Config, command: str, flags: dict[str, Any]) -> None:
    """Refuse a command line with all its problems at once. `flags` are those that were typed."""
    problems = _find_missing_inputs(config, command)
    problems += _find_conflicts(config, command, flags)
    if command in TRAINING_COMMANDS:
        problems += _find_training_problems(config, flags)
    problems += options.find_calibration_problems(command, config, flags)
    refuse_if_any(problems)


def refuse_if_any(problems: list[str]) -> None:
    if problems:
        raise UsageError(".\n".join(problems) + ".")


def _find_missing_inputs(config: Config, command: str) -> list[str]:
    """Return a message for any weights, data or output that the command needs and lacks."""
    problems = []
    weights_flags = settings.get_starting_weights(config)
    if len(weights_flags) > 1:
        problems.append(f"{' and '.join(weights_flags)} exclude each other. Give one")
    if command in TRAINING_COMMANDS:
        if config.is_finetune and not weights_flags:
            problems.append(
                "finetune needs --checkpoint (a trained run), or --pretrained timm/resnet50.tv_in1k"
            )
        if not (config.is_finetune or config.data or config.dataset):
            problems.append("train needs --data DIR, or a --recipe that names its data")
    if command == "extract" and not config.save_path:
        problems.append("extraction needs --save-path DIR")
    return problems


def _find_conflicts(config: Config, command: str, flags: dict[str, Any]) -> list[str]:
    """Return a message for each setting that contradicts another. `flags` are those typed."""
    problems = []
    if command in (*TRAINING_COMMANDS, "benchmark") and config.batch_size < 2:
        problems.append("--batch-size must be 2 or more in training, for batch normalisation")
    if "efficientnet_models" in flags and flags.get("model", "").lower() != "efficientnet":
        problems.append("--EfficientNet-models is for --architecture EfficientNet")
    if config.loader == "nvjpeg" and config.cache:
        problems.append("--loader nvjpeg decodes the files each time, so give --cache false")
    if config.crop_scale[0] > config.crop_scale[1]:
        problems.append("--crop-scale is low,high")
    if "step_epochs" in flags and config.schedule != "step":
        problems.append(f"--step-epochs has no effect with --schedule {config.schedule}")
    if "warmup_epochs" in flags and config.schedule == "triangle":
        problems.append("--warmup-epochs has no effect with --schedule triangle")
    if config.num_tasks:
        if config.nproc > 1 or (config.nnodes or 1) > 1:
            problems.append(
                "--num-tasks is for ranks started by hand; leave it out with --nproc or --nnodes"
            )
        rank = config.global_rank or config.local_rank
        if rank >= config.num_tasks:
            problems.append(f"rank {rank} needs a --num-tasks above it")
    return problems


def _find_training_problems(config: Config, flags: dict[str, Any]) -> list[str]:
    """Return a message for each setting that this kind of training cannot follow."""
    problems = []
    has_weights = bool(settings.get_starting_weights(config))
    for name in ("cache_dir", "cache_size"):
        if getattr(config, name) and not config.cache:
            problems.append(f"{flag(name)} has no effect without --cache")
    problems += flag_checks.find_problems(config, flags, has_weights=has_weights)
    if config.is_finetune:
        for name in ("train_size", "frozen_stages", "adapt", "budget"):
            if name in flags:
                problems.append(f"{flag(name)} has no effect in finetune. Leave it out")
    if flags.get("max_batch_size"):
        if "batch_size" in flags:
            problems.append("--max-batch-size has no effect with --batch-size. Give one")
        elif flags["max_batch_size"] < config.batch_size:
            problems.append(f"a batch below the recipe's {config.batch_size} needs --batch-size")
    if config.optimizer == "muon":
        if has_weights:
            problems.append("Muon rescales the kernels, so it trains only from scratch")
        for name in ("layer_decay", "bn_weight_decay"):
            if name in flags:
                problems.append(f"{flag(name)} has no effect on Muon")
    if config.optimizer == "adamw" and "momentum" in flags:
        problems.append("--momentum has no effect on AdamW")
    return problems
