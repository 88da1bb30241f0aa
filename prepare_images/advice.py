"""Finding what the owner of a data set would want to know before a training."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from prepare_images.entries import Entry

_IMBALANCE = 10  # the largest class over the smallest
_CONFLICTS_SHOWN = 50
_FILES_SHOWN = 3  # of one conflict


def describe_imbalance(training: Sequence[Entry]) -> list[str]:
    """Return a warning if the largest class is many times the smallest, and else none."""
    by_size = Counter(label for entry in training for label in entry.labels).most_common()
    if not by_size:
        return []
    largest, most = by_size[0]
    smallest, fewest = by_size[-1]
    if most < _IMBALANCE * fewest:
        return []
    return [
        f"the classes are strongly imbalanced: {largest} has {most} training images and {smallest} "
        f"has {fewest}. Top-1 hides the small classes, so read the report's balanced accuracy."
    ]


def describe_conflicts(root: Path, entries: Sequence[Entry], originals: Sequence[int]) -> list[str]:
    """Describe the images whose copies have other labels.

    `originals` has, for each entry, the position of the first entry with the same image.
    """
    files_by_labels: dict[int, dict[tuple[str, ...], str]] = defaultdict(dict)
    for item, (entry, original) in enumerate(zip(entries, originals, strict=True)):
        if original != item:
            first = entries[original]
            files_by_labels[original].setdefault(first.labels, first.file)
            files_by_labels[original].setdefault(entry.labels, entry.file)
    conflicts = [files for files in files_by_labels.values() if len(files) > 1]
    texts = []
    for files in conflicts[:_CONFLICTS_SHOWN]:
        places = [f"{root / file} ({', '.join(labels)})" for labels, file in files.items()]
        shown = " and ".join(places[:_FILES_SHOWN])
        texts.append(f"the same image has different labels: {shown}. Keep one.")
    if len(conflicts) > _CONFLICTS_SHOWN:
        texts.append(f"{len(conflicts) - _CONFLICTS_SHOWN} more images have different labels.")
    return texts
