"""Settings that mean the same in the apps that have them."""

from typing import Any

from common.data import datasets
from common.settings import setting

# fmt: off
_SHARED = {
    "name": setting(
        "default", "name of the run, and of its folder under runs/; a recipe gives its own",
        "training", metavar="NAME"),
    "out": setting(None, "folder for the results; training defaults to runs/<recipe>", "output"),
    "report_file": setting(
        None, "write the log here instead of to log.json", "log", metavar="FILE"),
    "print_interval": setting(10, "number of steps between log lines", "log", low=1),
    "checkpoint": setting(
        None, "a run folder, a checkpoint or an export; training takes its weights as a warm start",
        "weights", metavar="PATH", trains=True),
    "pretrained": setting(
        None, "pretrained weights: a hub name such as timm/resnet50.a1_in1k, a safetensors file, "
        "or auto for timm's weights of the architecture", "weights", metavar="NAME", trains=True),
    "classes": setting(
        None, "text file with one class name on each line, in the order of the network's outputs",
        "weights", metavar="FILE"),
    "data": setting(
        None,
        "folder with train/ and val/, each with a folder per class; or with class folders alone",
        "data"),
    "dataset": setting(
        None, "data set to generate or download when --data is not given", "data",
        choices=datasets.PHOTOS),
    "train_labels": setting(
        None, "CSV or TSV table that gives the class of each training image", "data",
        metavar="FILE"),
    "val_labels": setting(
        None, "table that gives the class of each image to evaluate on, as in a flat val/ folder",
        "data", metavar="FILE"),
    "eval_split": setting(
        "val", "split of the data to evaluate on", "evaluation", aliases=("split",),
        choices=("val", "test", "train")),
    "alpha": setting(
        None, "show transparent images on white, or drop their alpha channel (default: as the "
        "weights were trained, else white)", "input", choices=("white", "drop")),
    "pixel_range": setting(
        None, "values of black and white in files of 16 bits or floats, such as 0,4095 for a bit "
        "depth of 12 (default: as the weights were trained, else 0,65535)", "input",
        metavar="BLACK,WHITE"),
    "recalibrate_bn": setting(
        None, "recompute batch normalisation's statistics for the final weights (default: after a "
        "training too short for their running averages)", "training", trains=True),
    "val_fraction": setting(
        None, "share of the images to validate on where there is no val/ (training: 0.2)", "data",
        metavar="FRACTION", trains=True, low=0.001, high=0.9),
    "seed": setting(
        0, "random seed of the initial weights, the sample order, the augmentation and the "
        "validation split", "data", trains=True, low=0, high=2**31 - 1),
    "seeds": setting(
        None, "train with this many seeds, from --seed on, and give their mean and spread",
        "training", low=2, high=100),
    "batch_size": setting(
        32, "number of images in each replica's batch", "input", trains=True, low=1),
    "skip_bad_files": setting(
        False, "skip and count unreadable files instead of stopping at the first", "input"),
    "epochs": setting(
        90, "number of passes over the training data", "training", trains=True, low=1),
    "replicas": setting(
        None, "number of devices that the recipe is for; fewer processes use gradient accumulation "
        "(default: the number of processes)", "training", trains=True, low=1),
    "num_of_class": setting(
        None, "number of outputs of the network (default: the data's classes)", "training",
        trains=True, low=2),
    "momentum": setting(0.9, "momentum of SGD", "training", trains=True, low=0, high=1),
    "rand_crop_scale": setting(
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
    "eval_interval": setting(1, "number of epochs between evaluations", "training", low=1),
    "save_interval": setting(
        0, "keep every Nth checkpoint (0: none) besides the last two and the best", "training",
        low=0),
    "device": setting(
        "auto", "device to run on; auto takes an accelerator if there is one", "device",
        choices=("auto", "cpu", "cuda", "npu")),
    "nproc": setting(
        1, "number of processes on this machine, one for each device", "processes", low=1),
    "nnodes": setting(None, "number of machines (default: from srun, or 1)", "processes", low=1),
    "node_rank": setting(None, "index of this machine, from 0", "processes", low=0),
    "master": setting(
        None, "address of machine 0, where the ranks rendezvous", "processes", metavar="HOST:PORT"),
    "rank_timeout": setting(
        600.0, "stop all ranks after this long without progress", "processes", metavar="SECONDS",
        low=1),
    "profile": setting(
        False, "write the framework's trace under profiles/, and list where a step's time goes",
        "profiling"),
    "benchmark_steps": setting(100, "number of timed steps", "speed", low=1),
    "benchmark_warmup_steps": setting(
        100, "number of untimed steps before the timed ones", "speed", low=0),
    "recipe": setting(
        None, "a recipe from the list above, or a YAML file whose keys are flag names", "recipe",
        metavar="NAME"),
}
# fmt: on


def shared(name: str, **changes: Any) -> Any:
    """Return the field of a shared setting. `changes` are arguments of `setting`."""
    field = _SHARED[name]
    return setting(**{"default": field.default, **vars(field.metadata["rule"]), **changes})
