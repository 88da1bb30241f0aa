"""Refusing settings that contradict each other, or that could have no effect.

`flags` holds only what the command line gave, while `config` has the recipe's values too. Only
main.py, which has the reference's command line, sets `config.exec_mode`. The *plan* is the settings
of --fit patch, such as the spacing and the strides, which are otherwise derived from the data.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from common import settings
from common.errors import raise_problems
from common.settings import flag
from tensorflow_vnet.config import INDEX, NETWORK, SPLIT, Config

_SPLIT_WITHOUT_FOLDS = [name for name in SPLIT if name != "fold"]


def check(config: Config, command: str, flags: Mapping[str, Any]) -> None:
    """Raise one UsageError with the general problems, or else with those of the plan."""
    raise_problems(
        [
            *_find_data_problems(config, command, flags),
            *_find_split_problems(config, command, flags),
            *_find_run_problems(config, flags),
        ]
    )
    raise_problems(
        [*_find_settings_of_other_fit(config, flags), *_find_plan_problems(config, flags)]
    )


def list_unused(config: Config) -> list[str]:
    """Return the settings that a fold or a network for patches takes the place of."""
    unused = list(NETWORK) if config.uses_patches else []
    if config.fold is not None:
        unused += _SPLIT_WITHOUT_FOLDS
    return unused


def _has_dataset_json(data: Path) -> bool:
    """Whether --data names a dataset.json, or a folder with one."""
    return data.is_file() or any(path.name.lower() == INDEX for path in data.glob("*"))


def _needs_names(config: Config, command: str) -> bool:
    """Whether the data comes without a dataset.json that names its labels and channels.

    That is always so for --masks, and for predict unless main.py has started it.
    """
    if config.masks:
        return True
    if config.data and not _has_dataset_json(config.data):
        return True
    is_from_main_py = bool(config.exec_mode)
    return command == "predict" and not is_from_main_py


def _find_data_problems(config: Config, command: str, flags: Mapping[str, Any]) -> Iterator[str]:
    """Yield a message for each flag about the data that is missing or contradicts another."""
    has_data = config.data or config.dataset or config.images
    if not has_data and (command == "train" or config.benchmark):
        yield "give --data DIR, --images DIR --masks DIR, or a --recipe that names its data"
    scores_masks_alone = config.predictions and config.masks
    if bool(config.images) != bool(config.masks) and not scores_masks_alone:
        yield "--images and --masks go together"
    if config.data and config.masks:
        yield "--data and --images exclude each other. Give one"
    if config.predictions and config.checkpoint:
        yield "--predictions are scored instead of a network. Leave out --checkpoint"
    if config.predictions and not (has_data or config.masks):
        yield "--predictions needs the true masks: give --data DIR or --masks DIR"
    if "regions" in flags and command == "eval" and not config.predictions:
        yield "--regions has no effect on a trained network, whose labels are fixed"
    if config.labels and config.names_file:
        yield "--labels and --names-file exclude each other. List the labels in the file"
    for name in ("labels", "modality", "mask_name"):
        if name in flags and not _needs_names(config, command):
            yield f"{flag(name)} is for --images; a dataset.json has its own"


def _find_split_problems(config: Config, command: str, flags: Mapping[str, Any]) -> Iterator[str]:
    """Yield a message for each flag about the split that does not suit the command."""
    is_train_command = command == "train" and not config.exec_mode  # and not main.py's training
    if flags.get("fold") == "all" and not is_train_command:
        yield "--fold all is for the train command"
    holds_out = config.train_split < 1 or config.fold is not None
    if config.exec_mode == "train_and_evaluate" and not (holds_out or config.benchmark):
        yield "train_and_evaluate needs cases to score: pass --train_split 0.9, or --fold"
    if config.fold is not None:
        for name in _SPLIT_WITHOUT_FOLDS:
            if name in flags:
                yield f"{flag(name)} has no effect with --fold"


def _find_run_problems(config: Config, flags: Mapping[str, Any]) -> Iterator[str]:
    """Yield the problems of the device, the precision, the training step and the export."""
    if config.device == "npu":
        yield "--device npu: this app runs on CPUs and CUDA"
    if config.bfloat16 and config.use_amp:
        yield "--bfloat16 and --amp exclude each other. Give one"
    if config.benchmark and config.exec_mode == "evaluate":
        yield "--benchmark is for --exec_mode train or predict"
    ct_low, ct_high = config.ct_window
    if ct_low >= ct_high:
        yield "--ct-window is low,high"
    if flags.get("momentum") and config.optimizer != "rmsprop":
        yield "--momentum is RMSProp's"
    if flags.get("weight_decay") and config.optimizer == "rmsprop":
        yield "--weight-decay is AdamW's or Muon's"
    if "flip_axes" in flags and not config.augment:
        yield "--flip-axes has no effect without --augment"
    if flags.get("allow_worse") and not config.checkpoint:
        yield "--allow-worse is for a warm start, with --checkpoint"
    if config.to == "tftrt":
        yield "--to tftrt: TF-TRT has left TensorFlow. Use --to onnx, which TensorRT reads"
    if config.precision != "FP32":
        yield "--precision FP16 and INT8 were TF-TRT's. Use --to onnx, and choose them in TensorRT"


def _find_settings_of_other_fit(config: Config, flags: Mapping[str, Any]) -> Iterator[str]:
    """Yield a message for each setting of patches without --fit patch, or the other way round."""
    if config.uses_patches:
        for name in NETWORK:
            if name in flags:
                yield f"{flag(name)} is not for --fit patch, which has --widths"
        return
    # `origins` lists the settings that somebody gave.
    if config.checkpoint and "fit" not in config.origins:
        return  # the weights may yet turn out to be for patches
    for name, rule in settings.get_rules(Config).items():
        # These groups of settings are for patches only. The class attribute is the default.
        if rule.group in ("plan", "schedule") and getattr(config, name) != getattr(Config, name):
            yield f"{flag(name)} is for --recipe auto, or --fit patch"


def _find_plan_problems(config: Config, flags: Mapping[str, Any]) -> Iterator[str]:
    """Yield a message for each setting of the plan that is malformed or can have no effect."""
    if not all(re.fullmatch("[124]{3}", stride) for stride in config.strides):
        yield "each of --strides is three of the digits 124, as in 221"
    if not all(re.fullmatch("[135]{3}", kernel) for kernel in config.kernels):
        yield "each of --kernels is three of the digits 135, as in 331"
    if len(config.spacing) not in (0, 3):
        yield "--spacing takes three sides in mm"
    if config.uses_patches and len(config.input_shape) != 3:
        yield "--input-shape takes three sides"
    if len(config.widths) == 1 or len(config.kernels) == 1:
        yield "--widths and --kernels need two levels or more"
    _, ct_deviation = config.ct_statistics
    if ct_deviation <= 0:
        yield "--ct-statistics is a mean, then a deviation above 0"
    if "budget" in flags and "epochs" in config.origins:
        yield "--budget has no effect with --epochs"
    if config.benchmark and config.uses_patches:
        yield "main.py's --benchmark is for the reference's network"
