"""The comparisons by name, in the order in which they are run and shown, each with its data."""

from tools.benchmark import accuracy, speed

# The folder under DATA, and the download that is taken without DATA.
PHOTOS, SCANS = ("flowers", "flowers-subset"), ("Task04_Hippocampus", "hippocampus")
COMPARISONS = {
    "resnet50": (speed.resnet50, PHOTOS),
    "resnet50-bfloat16": (speed.resnet50_bfloat16, PHOTOS),
    "vnet": (speed.vnet, SCANS),
    "gc": (speed.gc, PHOTOS),
    "own-data": (accuracy.own_data, PHOTOS),
    "imagenette-fast": (accuracy.imagenette_fast, ("imagenette", "imagenette-subset")),
    "auto": (accuracy.auto, SCANS),
}
