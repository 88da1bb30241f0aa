"""Data that a recipe can name: the generated sample and public sets; and pretrained weights."""

import math
import shutil
import sys
import tarfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image, ImageDraw

from common import watchdog
from common.errors import UsageError
from common.files import cache_folder
from common.settings import Config

SAMPLE, SUBSET = "sample", "-subset"
PHOTOS = (SAMPLE, "imagenette", "imagenette-subset", "flowers", "flowers-subset")
SUBSET_LISTS = Path(__file__).with_name("subsets")
_SHAPES = ("cross", "disc", "ring", "triangle")


class Archive(NamedTuple):
    url: str
    md5: str
    folder: str  # the data's folder inside it


PUBLIC = {
    "imagenette": Archive(
        "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-160.tgz",
        "e793b78cc4c9e9a4ccc0c1155377a412",
        "imagenette2-160",
    ),
    "cifar10": Archive(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c32a1d4ab5d03f1284b67883e8d87530",
        "cifar-10-batches-bin",
    ),
    "flowers": Archive(
        "https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz",
        "6f87fb78e9cc9ab41eff2015b380011d",
        "flower_photos",
    ),
    "hippocampus": Archive(
        "https://msd-for-monai.s3-us-west-2.amazonaws.com/Task04_Hippocampus.tar",
        "9d24dba78a72977dbd1d2e110310f31b",
        "Task04_Hippocampus",
    ),
}


def locate(name: str) -> Path:
    """Return the folder of a named data set, which is generated or downloaded on first use."""
    if name == SAMPLE:
        return create_once(cache_folder() / "sample-shapes", write_sample)
    if (whole := name.removesuffix(SUBSET)) != name:
        return create_once(cache_folder() / name, lambda into: _copy_subset(whole, into))
    return download(name, cache_folder())


def _copy_subset(name: str, into: Path) -> None:
    """Copy the files that the set's list names. The list divides a set that has no splits."""
    whole = locate(name)
    for line in (SUBSET_LISTS / f"{name}.txt").read_text(encoding="utf-8").splitlines():
        (into / line).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(
            whole / (line.partition("/")[2] if name == "flowers" else line), into / line
        )


def download(name: str, parent: Path) -> Path:
    archive = PUBLIC[name]
    return create_once(parent / archive.folder, lambda into: _unpack(archive, into))


def located(config: Config) -> Config:
    """Return the configuration with --data set, if it names a data set."""
    return replace(config, data=locate(config.dataset)) if config.dataset else config


def create_once(folder: Path, make: Callable[[Path], None]) -> Path:
    """Have one process `make` a folder atomically, while any others wait."""
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    partial = folder.with_name(f".{folder.name}.partial")
    while not folder.is_dir():
        watchdog.heartbeat()
        with suppress(Timeout), lock.acquire(timeout=1):
            shutil.rmtree(partial, ignore_errors=True)
            try:
                if not folder.is_dir():
                    with watchdog.busy():
                        make(partial)
                    partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def _fetch(archive: Archive) -> Path:
    import pooch  # slow to import, and rarely needed

    file = cache_folder() / archive.url.rpartition("/")[2]
    if file.exists():  # someone may have put it there, so it is never replaced
        if pooch.file_hash(file, "md5") != archive.md5:
            raise UsageError(f"{file} fails its checksum. Remove it, or replace it: {archive.url}")
        return file
    pooch.get_logger().setLevel("WARNING")
    print(f"Downloading {archive.url}", file=sys.stderr)
    try:
        checksum, bar = f"md5:{archive.md5}", sys.stderr.isatty()
        pooch.retrieve(archive.url, checksum, file.name, file.parent, progressbar=bar)
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if isinstance(error, ValueError) else type(error).__name__
        raise UsageError(
            f"cannot download {archive.url} ({cause}). Save that file as {file}, or give --data."
        ) from error
    return file


def _unpack(archive: Archive, into: Path) -> None:
    """Only plain files are written, so no link can lead outside."""
    file = _fetch(archive)
    with tarfile.open(file) as tar:
        for member in tar:
            name = PurePosixPath(member.name)
            if name.is_absolute() or ".." in name.parts:
                raise UsageError(f"{file} has a member outside its folder: {name}. Give --data.")
            is_data = member.isfile() and name.is_relative_to(archive.folder)
            if is_data and (content := tar.extractfile(member)):
                path = into / name.relative_to(archive.folder)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.read())


def write_sample(
    root: Path, train: int = 192, val: int = 50, size: tuple[int, int] = (56, 48)
) -> None:
    """JPEG files of four shapes in random colours and places; counts are per class."""
    random = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for shape in _SHAPES:
            (root / split / shape).mkdir(parents=True)
            for number in range(count):
                path = root / split / shape / f"{shape}_{number:03}.jpg"
                _draw(shape, size, random).save(path, quality=90)


def _draw(shape: str, size: tuple[int, int], random: np.random.Generator) -> Image.Image:
    noise = random.normal(random.uniform(20, 100, 3), 12, (size[1], size[0], 3))
    image = Image.fromarray(noise.clip(0, 255).astype(np.uint8))
    pen, colour = ImageDraw.Draw(image), tuple(random.integers(140, 256, 3).tolist())
    x, y = (side * random.uniform(0.42, 0.58) for side in size)
    radius, turn = min(size) * random.uniform(0.24, 0.36), random.uniform(0, math.tau)

    def corners(count: int) -> list[tuple[float, float]]:
        angles = [turn + math.tau * corner / count for corner in range(count)]
        return [(x + radius * math.cos(a), y + radius * math.sin(a)) for a in angles]

    if shape == "triangle":
        pen.polygon(corners(3), colour)
    elif shape == "cross":
        for start in (0, 1):
            pen.line(corners(4)[start::2], colour, round(radius / 3))
    else:
        pen.circle((x, y), radius, colour if shape == "disc" else None, colour, round(radius / 3))
    return image


@watchdog.busy()
def pretrained_file(name: str) -> Path:
    """Return a local safetensors file, or download that of a model on the Hugging Face hub."""
    local = Path(name).expanduser()
    if local.is_file():
        return local
    if local.exists() or name.count("/") != 1 or name.startswith(".") or "safetensors" in name:
        raise UsageError(
            f"--pretrained {name} is neither a safetensors file nor a name on the "
            "Hugging Face hub, such as timm/resnet50.a1_in1k."
        )
    import huggingface_hub as hub

    hub.logging.set_verbosity_error()
    try:
        cached = hub.try_to_load_from_cache(name, "model.safetensors")
        if not isinstance(cached, str):
            print(f"Downloading {name} from huggingface.co", file=sys.stderr)
            cached = hub.hf_hub_download(name, "model.safetensors")
    except Exception as error:  # the client's errors share no base class
        raise UsageError(
            f"cannot download {name} ({type(error).__name__}). Check the name, or save "
            f"https://huggingface.co/{name}/resolve/main/model.safetensors and return its path."
        ) from error
    return Path(cached)
