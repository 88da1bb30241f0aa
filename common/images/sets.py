"""The images that --dataset can name."""

from pathlib import Path

from common.data import datasets
from common.data.datasets import SAMPLE, Archive
from common.files import locate_cache
from common.images import generated

NAMES = (SAMPLE, "imagenette", "imagenette-subset", "flowers", "flowers-subset")
SUBSET_LISTS = Path(__file__).with_name("subsets")
ARCHIVES = {
    "imagenette": Archive(
        "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-160.tgz",
        "e793b78cc4c9e9a4ccc0c1155377a412",
        "imagenette2-160",
    ),
    "flowers": Archive(
        "https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz",
        "6f87fb78e9cc9ab41eff2015b380011d",
        "flower_photos",
    ),
}


def locate(name: str) -> Path:
    """Return the folder of a named data set, which is generated or downloaded on first use."""
    if name == SAMPLE:
        return datasets.create_once(locate_cache() / "sample-shapes", generated.write_sample)
    if name in ARCHIVES:
        return datasets.download(ARCHIVES[name])
    full_name = name.removesuffix("-subset")
    listing = SUBSET_LISTS / f"{full_name}.txt"
    lacks_splits = full_name == "flowers"  # its archive has class folders alone
    return datasets.create_subset(name, ARCHIVES[full_name], listing, divides=lacks_splits)
