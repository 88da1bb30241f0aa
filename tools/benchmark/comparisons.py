"""The comparisons by name, in the order in which they are run and shown, each with its data."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tools.benchmark import (
    accuracy,
    classification,
    flat_images,
    gpu_speed,
    own_data,
    prediction,
    speed,
)
from tools.benchmark.result import Result


class Dataset(NamedTuple):
    folder: str  # under the folder that `make benchmark DATA=...` names
    download: str = ""  # what is downloaded without DATA, if there is a download


GENERATED = Dataset("generated")  # by the programs themselves
FLOWERS = Dataset("flowers", "flowers-subset")
EUROSAT = Dataset("eurosat")
PCB = Dataset("pcb")
MEMBRANES = Dataset("membranes")
TILES = Dataset("tiles")  # with tiles-masks and tiles-groups.csv beside it
IMAGENETTE = Dataset("imagenette", "imagenette-subset")
SCANS = Dataset("Task04_Hippocampus", "hippocampus")

COMPARISONS: dict[str, tuple[Callable[[Path], Result], Dataset]] = {
    "resnet50": (speed.compare_resnet50, FLOWERS),
    "resnet50-bfloat16": (speed.compare_resnet50_bfloat16, FLOWERS),
    "resnet50-cuda": (lambda _: gpu_speed.compare_resnet50(), GENERATED),
    "vnet": (speed.compare_vnet, SCANS),
    "gc": (speed.compare_gradient_checkpointing, FLOWERS),
    "own-data": (partial(own_data.compare, own_data.FLOWERS), FLOWERS),
    "own-data-eurosat": (partial(own_data.compare, own_data.EUROSAT), EUROSAT),
    "own-data-pcb": (partial(own_data.compare, own_data.PCB), PCB),
    "predict-photos": (classification.compare, FLOWERS),
    "imagenette-fast": (accuracy.compare_imagenette_fast, IMAGENETTE),
    "auto": (accuracy.compare_auto, SCANS),
    "predict": (prediction.compare, SCANS),
    "auto-membranes": (partial(flat_images.compare, flat_images.MEMBRANES), MEMBRANES),
    "auto-tiles": (partial(flat_images.compare, flat_images.TILES), TILES),
}
