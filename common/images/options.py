"""Settings that mean the same in the classifiers, and the rules between them."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from common import settings
from common.cli import options
from common.errors import UsageError
from common.images.protocols import AnyClassifierConfig
from common.images.sets import NAMES
from common.protocols import RunConfig
from common.settings import setting

COMMANDS = {"prepare": "list a folder of images in index.csv, and show what was understood"}
_HUB_NAMES = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "resnext50_32x4d")

# fmt: off
_SHARED = {
    "dataset": options.reuse("dataset", choices=NAMES),
    "data": options.reuse(
        "data", help="folder with train/ and val/, or with class folders alone; or an index.csv"),
    "model": setting(None, "network architecture", "network", trains=True),
    "image_size": setting(
        224, "side of the network's input, in pixels", "network", trains=True, low=8, high=4096),
    "pretrained": setting(
        None, "pretrained weights: a hub name such as timm/resnet50.a1_in1k, a safetensors file, "
        "or auto for timm's weights of the architecture", "weights", metavar="NAME", trains=True,
        names_weights=True, once=True),
    "classes": setting(
        None, "text file with one class name on each line, in the order of the network's outputs",
        "weights", metavar="FILE"),
    "train_labels": setting(
        None, "table with the class of each training image: CSV, TSV, JSON or Parquet", "data",
        metavar="FILE"),
    "val_labels": setting(
        None, "table that gives the class of each image to evaluate on, as in a flat val/ folder",
        "data", metavar="FILE"),
    "label_column": setting(
        None, "title of the column of classes, in a table or a shard that has several; or the "
        "titles of one column for each class, with commas between", "data", metavar="TITLE"),
    "multi_label": setting(
        None, "whether a cell such as 'hot dog' holds several labels, which only FixRes learns "
        "(default: if its syntax says so)", "data"),
    "uncertain_labels": setting(
        None, "what -1 means in a column for each class: no, yes, or leave the image out", "data",
        choices=("no", "yes", "leave-out")),
    "split_column": setting(
        None, "title of the column that gives the splits, or none (default: one with a usual "
        "title, such as split)", "data", metavar="TITLE", words=("none",)),
    "group_similar": setting(
        True, "keep images that look alike on one side, where a share of them is held out", "data",
        trains=True),
    "eval_split": setting(
        "val", "split of the data to evaluate on", "evaluation", aliases=("split",),
        choices=("val", "test", "train")),
    "alpha": setting(
        None, "show transparent images on white, drop their alpha channel, or with auto drop it if "
        "it is empty or another band (default: as the weights were trained, else auto)", "input",
        choices=("auto", "white", "drop")),
    "pixel_range": setting(
        None, "values of black and white in files of 16 bits or floats, such as 0,4095 for a bit "
        "depth of 12 (default: as the weights were trained, else found from the files)", "input",
        metavar="BLACK,WHITE"),
    "val_fraction": setting(
        None, "share of the images to validate on where there is no val/ (training: 0.2)", "data",
        metavar="FRACTION", trains=True, low=0.001, high=0.9),
    "num_of_class": setting(
        None, "number of outputs of the network (default: the data's classes)", "training",
        trains=True, low=2),
    "crop_scale": setting(
        (0.08, 1.0), "range of the share of an image's area that a training crop covers",
        "training", metavar="LOW,HIGH", trains=True, low=1e-4, high=1),
    "budget": setting(
        None, "plan the training from the size of the data, and scale its length by this; 0 only "
        "fits the classifier", "transfer", metavar="FACTOR", trains=True, low=0, high=1000),
    "fit_classifier": setting(
        None, "spend the first epoch on a linear probe: fit the classifier to features that are "
        "computed once", "transfer", trains=True),
    "frozen_stages": setting(
        0, "number of the ResNet's first stages, with the stem, that are not trained; 4 leaves the "
        "classifier", "transfer", trains=True, low=0, high=4),
    "freeze_bn": setting(
        False, "keep batch normalisation's statistics in the trained stages too", "transfer",
        trains=True),
    "crop_fraction": setting(
        0.875, "share of the resized side that the centre crop keeps", "network",
        metavar="FRACTION", trains=True, low=0.1, high=1),
    "whole_picture": setting(
        False, "resize the whole image to the input's square, instead of cropping its centre",
        "network", trains=True),
    "flip": setting(True, "mirror half of the training crops", "training", trains=True),
    "check_augmentation": setting(
        None, "turn off flips and crops that would destroy the labels; true also overrules the "
        "recipe's (default: on your own data, unless the recipe states a figure)", "training"),
    "keep_probe": setting(
        False, "fine-tune without a part of the training images, and end with the linear probe if "
        "that does better on them", "transfer", trains=True),
    "train_size": setting(
        None, "side of a training crop, in pixels (default: that of the network's input)",
        "regularisation", trains=True, low=8, high=4096),
    "label_smoothing": setting(
        0.0, "amount of label smoothing in the training loss", "regularisation", metavar="FRACTION",
        trains=True, low=0, high=1),
    "mixup": setting(
        0.0, "blend pairs of images; 0.2 is a usual strength", "regularisation", metavar="ALPHA",
        trains=True, low=0),
    "cutmix": setting(
        0.0, "paste a part of each image into another; 1 is usual. With --mixup, each takes half "
        "of the batches", "regularisation", metavar="ALPHA", trains=True, low=0),
    "trivial_augment": setting(
        False, "apply one random operation of TrivialAugment to each training crop",
        "regularisation", trains=True),
    "random_erasing": setting(
        0.0, "probability that a rectangle of a training crop is erased", "regularisation",
        metavar="FRACTION", trains=True, low=0, high=1),
    "ema_decay": setting(
        0.0, "evaluate and export a moving average of the weights, with this decay at each step",
        "regularisation", metavar="FRACTION", trains=True, low=0, high=1),
    "class_balanced": setting(
        False, "draw each class equally often in training", "regularisation", trains=True),
    "int8": setting(
        False, "also write an INT8 ONNX file, calibrated on training images, and score it",
        "calibration"),
}
# fmt: on


def reuse(name: str, **changes: Any) -> Any:
    """Return a dataclass field for the shared setting `name`, to declare it in an app's config.

    `changes` replace parts of its definition, such as `default` or `help`.
    """
    if name in _SHARED:
        return options.copy_setting(_SHARED[name], **changes)
    return options.reuse(name, **changes)


def resolve_pretrained(config: AnyClassifierConfig) -> AnyClassifierConfig:
    """Spell out --pretrained: auto as the hub's name for the model, and a file as its full path."""
    name = config.pretrained
    if name == "auto":
        if config.model.lower() not in _HUB_NAMES:
            raise UsageError(
                f"--pretrained auto has weights for {', '.join(_HUB_NAMES)}, and none for "
                f"{config.model}. Name them with --pretrained, or give --checkpoint."
            )
        name = f"timm/{config.model.lower()}.a1_in1k"
    elif name and os.path.exists(os.path.expanduser(name)):
        name = os.path.abspath(os.path.expanduser(name))
    return dataclasses.replace(config, pretrained=name)


def find_calibration_problems(
    command: str, config: RunConfig, flags: Mapping[str, Any]
) -> list[str]:
    """Return a message for each flag about data that export was given without --int8.

    An export reads images only to calibrate and score an INT8 file.
    """
    if command != "export" or flags.get("int8"):
        return []
    return [
        f"{settings.flag(name)} has no effect on export without --int8"
        for name, rule in settings.get_rules(config).items()
        if name in flags and rule.group == "data"
    ]
