"""Settings that mean the same in the apps that have them."""

from pathlib import Path
from typing import Any

from common.data.datasets import SAMPLE
from common.settings import STORED, setting

# fmt: off
_SHARED = {
    "name": setting(
        "default", "name of the run, and of its folder under runs/; a recipe gives its own",
        "training", metavar="NAME"),
    "out": setting(None, "folder for the results; training defaults to runs/<recipe>", "output"),
    "report_file": setting(
        None, "write the log here instead of to log.json", "log", metavar="FILE", writes=True),
    "print_interval": setting(10, "number of steps between log lines", "log", low=1),
    "checkpoint": setting(
        None, "a run folder, a checkpoint or an export; training takes its weights as a warm start",
        "weights", metavar="PATH", trains=True, names_weights=True, once=True),
    "data": setting(
        None,
        "folder with train/ and val/, each with a folder per class; or with class folders alone",
        "data"),
    "dataset": setting(
        None, "data set to generate or download when --data is not given", "data"),
    "group_by": setting(
        None, "what must stay on one side of the split: a column's title, a .csv file of names and "
        "groups, a regular expression such as 'patient[0-9]+', or none (default: found from "
        "columns, subfolders and names)", "data", metavar="COLUMN|FILE|PATTERN", trains=True,
        words=("none",)),
    "score_seen": setting(
        False, "also score examples that the weights have trained on, their copies and their "
        "groups; the summary then says so", "data", trains=True, kept_on_resume=True),
    "recalibrate_bn": setting(
        None, "recompute batch normalisation's statistics for the final weights (default: after a "
        "training too short for their running averages)", "training", trains=True),
    "recalibrate_short": setting(
        True, "whether --recalibrate-bn is the default after a short training", STORED, trains=True,
        kept_on_resume=True),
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
        "(default: the number of processes)", "training", trains=True, low=1, kept_on_resume=True),
    "momentum": setting(0.9, "momentum of SGD", "training", trains=True, low=0, high=1),
    "eval_interval": setting(1, "number of epochs between evaluations", "training", low=1),
    "save_interval": setting(
        0, "keep every Nth checkpoint (0: none) besides the last two and the best", "training",
        low=0, kept_on_resume=True),
    "save_minutes": setting(
        15.0, "time between checkpoints inside an epoch", "training", metavar="MINUTES", low=0),
    "device": setting(
        "auto", "device to run on; auto takes an accelerator if there is one", "device",
        choices=("auto", "cpu", "cuda", "npu")),
    "nproc": setting(
        1, "number of processes on this machine, one for each device; a training takes all GPUs "
        "that its recipe's batch allows", "processes", low=1),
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


def copy_setting(field: Any, **changes: Any) -> Any:
    """Return a copy of a setting's field. `changes` are arguments of `setting`."""
    # `setting` stores its other arguments, such as the help and the limits, as the field's rule.
    return setting(**{"default": field.default, **vars(field.metadata["rule"]), **changes})


def reuse(name: str, **changes: Any) -> Any:
    """Return the field of a setting that all apps share, with an app's `changes` to it."""
    return copy_setting(_SHARED[name], **changes)


def name_data(dataset: str | None, folder: Path | None) -> str:
    """Return the data's name for a summary: the data set's name, or else the folder's.

    A user's folder that is called like the generated sample gets "./" before its name, so that the
    two cannot be confused.
    """
    if dataset:
        return dataset
    if folder is None:
        return ""
    return f"./{SAMPLE}" if folder.name == SAMPLE else folder.name
