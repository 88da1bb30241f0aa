"""The doctor command's checks. Each prints what it found and returns the problems."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from tqdm import tqdm

from common import machine
from common.data import images
from common.data.image_folders import VAL_NAMES, list_images, walk_images
from common.data.labels import read_classes
from common.errors import UsageError
from common.protocols import ClassifierConfig


def check_packages(files: list[Path], also_called: Mapping[str, str] | None = None) -> list[str]:
    """Check installed versions.

    Later files override earlier ones; `also_called` names other builds.
    """
    print("\n".join(machine.describe()))
    print(f"python {machine.versions(())['python']} (tested: 3.11)")
    problems = []
    pins = {name: pin for file in files for name, pin in machine.pinned(file).items()}
    for package, needed in pins.items():
        other = (also_called or {}).get(package, package)
        found = machine.installed(package) or machine.installed(other)
        print(f"{package} {found or 'is missing'} (needed: {needed})")
        if needed not in (found, (found or "").partition("+")[0]):
            problems.append(f"{package} is {found or 'missing'}: pip install {package}=={needed}")
    return problems


def check_images(config: ClassifierConfig) -> list[str]:
    """Check the layout of --data, and decode every image in it even if the layout is wrong."""
    assert config.data
    problems = []
    try:
        classes = read_classes(config.classes) if config.classes else None
        has_train = any(path.name.lower() == "train" for path in config.data.glob("*"))
        has_val = any(path.name.lower() in VAL_NAMES for path in config.data.glob("*"))
        data = list_images(
            config.data,
            classes=classes,
            val_labels=config.val_labels,
            val_fraction=config.val_fraction,
            training=has_train or not has_val,
        )
        sizes = f"{len(data.train)} training and {len(data.val)} validation images"
        print("\n".join([f"{config.data}: {sizes} of {len(data.classes)} classes", *data.notes]))
    except UsageError as error:
        problems.append(str(error))
    if config.data.is_dir():
        paths = [config.data / file for file in walk_images(config.data, Counter())]
        with tqdm(total=len(paths), desc="decoding", disable=None, leave=False) as bar:
            unreadable = images.find_unreadable(paths, machine.cores(), bar.update)
        remedy = "Replace or remove it, or pass --skip-bad-files."
        problems += [f"{problem}. {remedy}" for problem in unreadable.values()]
    return problems


def conclude(problems: list[str]) -> None:
    if problems:
        count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
        raise UsageError("\n- ".join([f"{count}:", *problems]))
    print("No problems found.")
