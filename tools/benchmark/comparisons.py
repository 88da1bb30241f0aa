"""The comparisons by name, in the order in which they are run and shown, each with its data."""

from typing import NamedTuple

from tools.benchmark import accuracy, speed


class Dataset(NamedTuple):
    folder: str  # under the folder that `make benchmark DATA=...` names
    download: str  # what is downloaded without DATA


FLOWERS = Dataset("flowers", "flowers-subset")
IMAGENETTE = Dataset("imagenette", "imagenette-subset")
SCANS = Dataset("Task04_Hippocampus", "hippocampus")

COMPARISONS = {
    "resnet50": (speed.compare_resnet50, FLOWERS),
    "resnet50-bfloat16": (speed.compare_resnet50_bfloat16, FLOWERS),
    "vnet": (speed.compare_vnet, SCANS),
    "gc": (speed.compare_gradient_checkpointing, FLOWERS),
    "own-data": (accuracy.compare_own_data, FLOWERS),
    "imagenette-fast": (accuracy.compare_imagenette_fast, IMAGENETTE),
    "auto": (accuracy.compare_auto, SCANS),
}
